//! The parts of multi-head latent attention that ordinary attention lacks.
//!
//! A token's latent and rotated key are stored once, as the key of the layer's only KV head. The latents also serve
//! as the values. Keys and values have different layouts, so a task copies each block of latents into the layout of
//! values, and all rows of the task read that copy.

use baton_model::PAGE_TOKENS;
use baton_model::program::KvLayer;

use super::BLOCK_PAGES;
use super::cache::{HeadPage, KvCache};
use super::write::write_key;
use crate::CpuError;
use crate::batch::Batch;
use crate::kernels::Threads;
use crate::kernels::rows::{Rows, for_rows};
use crate::lanes::{LANES, Lanes, prefetch_far};
use crate::memory::Buffer;

/// Writes one layer's latents and rotated keys of one step to their pages.
pub(crate) struct LatentWrite<'a> {
    pub(crate) batch: &'a Batch,
    pub(crate) layer: KvLayer,
    pub(crate) latents: Rows<'a>,
    pub(crate) rotated_keys: Rows<'a>,
}

impl LatentWrite<'_> {
    pub(crate) fn run<L: Lanes>(&self, lanes: L, threads: &mut Threads, cache: &mut KvCache) {
        let Self { batch, layer, latents, rotated_keys } = self;
        assert!(latents.width == layer.head_size && Some(rotated_keys.width) == layer.rotated_size);
        let cache = &*cache;
        for_rows(
            lanes,
            threads,
            latents.count,
            #[inline(always)]
            |_, rows| {
                for row in rows {
                    let token = batch.token_of(row);
                    let page = cache.head_page(batch.page(token, layer.group), layer, 0);
                    let place = token.position % PAGE_TOKENS;
                    // SAFETY: `Batch::begin` has checked that no two tokens share a place, and nothing reads the
                    // cache until this job ends.
                    unsafe {
                        write_key(lanes, page, place, latents.row(row));
                        write_key(
                            lanes,
                            page.skip::<false>(layer.head_size / 2),
                            place,
                            rotated_keys.row(row),
                        );
                    }
                }
            },
        );
    }
}

/// Two neighbouring elements of two neighbouring tokens, in bf16. Converting keys to values moves and transposes
/// whole quads.
type Quad = u64;
const VECTOR_QUADS: usize = LANES / 2;

/// One thread's copy of a block of latents, as values.
pub(super) struct LatentValues(Buffer);

impl LatentValues {
    pub(super) fn new(largest_latent: usize) -> Result<Self, CpuError> {
        Ok(Self(Buffer::new(BLOCK_PAGES * Self::page_words(largest_latent))?))
    }

    fn page_words(latent_size: usize) -> usize {
        PAGE_TOKENS * latent_size / 2
    }

    /// Copies the latents of `pages` into this buffer, and points `copies` at the results. Only the values of those
    /// copies may be read.
    ///
    /// # Safety
    /// `pages` hold latents of this size, and nothing is writing them.
    #[inline(always)]
    pub(super) unsafe fn fill(&mut self, latent_size: usize, pages: &[HeadPage], copies: &mut [HeadPage]) {
        let panels = latent_size / LANES;
        let page_words = Self::page_words(latent_size);
        assert!(pages.len() * page_words <= self.0.len());
        let start = self.0.as_mut_ptr();
        for (index, (page, copy)) in pages.iter().zip(copies).enumerate() {
            *copy = HeadPage::of_values(start.wrapping_add(index * page_words), latent_size);
            let next = pages.get(index + 1).unwrap_or(page);
            for panel in 0..panels {
                let first = panel * VECTOR_QUADS;
                (first..first + VECTOR_QUADS).for_each(|vector| prefetch_far(next.bf16_vector(vector)));
                // SAFETY: guaranteed by the caller.
                let keys =
                    unsafe { &*page.bf16_vector(first).cast::<[[Quad; VECTOR_QUADS]; VECTOR_QUADS]>() };
                for pair in 0..PAGE_TOKENS / 2 {
                    let mut values = [0; VECTOR_QUADS];
                    for (value, key) in values.iter_mut().zip(keys) {
                        *value = transpose(key[pair]);
                    }
                    let to = copy.bf16_vector(HeadPage::value_index(latent_size, pair, panel));
                    // SAFETY: the assertion puts it in this buffer.
                    unsafe { to.cast::<[Quad; VECTOR_QUADS]>().write(values) };
                }
            }
        }
    }
}

/// Transposes a quad, so that neighbouring bf16 belong to two tokens instead of to two elements of one token.
#[inline(always)]
fn transpose(quad: Quad) -> Quad {
    const SECOND: Quad = 0xffff << 16;
    const THIRD: Quad = 0xffff << 32;
    quad & !(SECOND | THIRD) | (quad & SECOND) << 16 | (quad & THIRD) >> 16
}
