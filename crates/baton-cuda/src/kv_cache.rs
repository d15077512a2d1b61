//! The pages that hold keys and values, latents and recurrent states. `kernels/pages.cuh` lays out one layer's
//! part of a page, and `kernels/state.cuh` finds a state's blocks.
//!
//! Pages are never cleared. Attention reads only the positions that its sequence has written, and a state is
//! written whole. So it does not matter what a page held before, or for which cache group.

use std::sync::Arc;

use baton_core::PageId;
use baton_model::PAGE_TOKENS;
use baton_model::program::{Cache, KvLayer};
use baton_quant::KvEncoding;
use half::bf16;

use crate::driver::{Address, Buffer, Gpu};
use crate::{Result, arguments};

/// The two halves of a head's part of a page. In latent attention, the latents count as the values, and the rotated
/// keys as the keys.
#[derive(Clone, Copy)]
pub(crate) enum KvHalf {
    Keys,
    Values,
}

/// The bytes of one head's keys and values in a page.
fn head_bytes(layer: &KvLayer) -> usize {
    layer.page_bytes() / layer.kv_heads
}

/// The unit, in bytes, in which the kernels count the distance between two pages. For bf16 keys and values it is
/// one head's part of a page, which saves the attention kernels a register that they cannot spare.
fn pitch_unit(layer: &KvLayer) -> usize {
    if layer.encoding == KvEncoding::Bf16 && layer.rotated_size.is_none() { head_bytes(layer) } else { 1 }
}

/// The size of a page on the card. It is padded until it is a multiple of every layer's [`pitch_unit`].
pub(crate) fn page_bytes(cache: &Cache) -> usize {
    let holds_whole_units =
        |bytes: usize| cache.layers.iter().all(|layer| bytes.is_multiple_of(pitch_unit(layer)));
    let mut bytes = cache.page_bytes;
    while !holds_whole_units(bytes) {
        bytes += PAGE_TOKENS * size_of::<bf16>();
    }
    bytes
}

/// Decodes one token's key or value from a head's part of an int8 page.
fn widen(head: &[bf16], head_size: usize, half: KvHalf, token: usize) -> impl Iterator<Item = bf16> {
    /// The columns of a token that lie together.
    const PIECE: usize = 16;
    let (codes, scales) = head.split_at(PAGE_TOKENS * head_size);
    let scale = scales[2 * token + half as usize].to_f32();
    let codes: &[i8] =
        &bytemuck::cast_slice(codes)[half as usize * PAGE_TOKENS * head_size..][..PAGE_TOKENS * head_size];
    codes
        .chunks(PIECE)
        .skip(token)
        .step_by(PAGE_TOKENS)
        .flatten()
        .map(move |&code| bf16::from_f32(f32::from(code) * scale))
}

pub(crate) struct KvCache {
    values: Buffer<bf16>,
    pub(crate) page_bytes: usize,
}

impl KvCache {
    pub(crate) fn new(gpu: &Arc<Gpu>, cache: &Cache, pages: usize) -> Result<Self> {
        let page_bytes = page_bytes(cache);
        Ok(Self { values: Buffer::new(gpu, pages * page_bytes / size_of::<bf16>())?, page_bytes })
    }

    pub(crate) fn pages(&self, layer: &KvLayer) -> arguments::Pages {
        let start = self.values.at(layer.offset / size_of::<bf16>());
        arguments::Pages { start, pitch: (self.page_bytes / pitch_unit(layer)) as u32 }
    }

    pub(crate) fn start(&self) -> Address {
        self.values.address()
    }

    pub(crate) fn page(&self, page: PageId) -> Address {
        self.values.at(self.start_of(page))
    }

    /// Waits for the card, and reads the keys or the values of `tokens`, each given as a page and a position. It
    /// returns a row with all heads for each token, decoded as attention sees it. Only checks use this.
    pub(crate) fn read(
        &self,
        layer: &KvLayer,
        half: KvHalf,
        tokens: impl Iterator<Item = (PageId, usize)>,
    ) -> Result<Vec<bf16>> {
        let kv_cache = self.values.to_vec(0..self.values.len())?;
        let mut rows = Vec::new();
        for (page, position) in tokens {
            let part = &kv_cache[self.start_of(page) + layer.offset / size_of::<bf16>()..];
            let token = position % PAGE_TOKENS;
            if let Some(rotated_size) = layer.rotated_size {
                let entry = &part[token * (layer.head_size + rotated_size)..];
                rows.extend(match half {
                    KvHalf::Values => &entry[..layer.head_size],
                    KvHalf::Keys => &entry[layer.head_size..][..rotated_size],
                });
                continue;
            }
            for head in part.chunks(head_bytes(layer) / size_of::<bf16>()).take(layer.kv_heads) {
                match layer.encoding {
                    KvEncoding::Bf16 => rows.extend(
                        &head[(half as usize * PAGE_TOKENS + token) * layer.head_size..][..layer.head_size],
                    ),
                    KvEncoding::Int8 => rows.extend(widen(head, layer.head_size, half, token)),
                }
            }
        }
        Ok(rows)
    }

    fn start_of(&self, page: PageId) -> usize {
        page.index() * self.page_bytes / size_of::<bf16>()
    }
}
