//! The pool of KV pages.
//!
//! A page is contiguous over the layers of a cache group, so memory becomes resident a page at a time. In a
//! layer's part, each KV head has its keys and then its values, both as vectors of bf16 pairs. A vector of
//! keys is two elements of all sixteen tokens. A vector of values is sixteen elements of two tokens.
//!
//! A page may hold what any group left in it earlier, so kernels never use the places of unseen tokens.

use baton_core::PageId;
use baton_model::PAGE_TOKENS;
use baton_model::program::{Cache, KvLayer};

use crate::CpuError;
use crate::lanes::{LANES, operand, prefetch_near};
use crate::memory::Buffer;

const _: () = assert!(PAGE_TOKENS == LANES, "a lane owns one key of a page");

pub(crate) struct KvCache {
    /// Reached only through `start`.
    _memory: Buffer,
    start: *mut f32,
    pages: usize,
    page_words: usize,
}

// SAFETY: `start` points into the cache's own memory, and writing through it is `unsafe`.
unsafe impl Sync for KvCache {}
// SAFETY: as for `Sync`.
unsafe impl Send for KvCache {}

impl KvCache {
    /// The bytes from one page to the next. Large pages are an odd number of 4 KiB apart, or one
    /// head's parts of all pages would compete for the same few cache sets.
    pub(crate) fn page_stride(cache: &Cache) -> usize {
        let bytes = cache.page_bytes;
        if bytes < 64 << 10 { bytes } else { (bytes.div_ceil(4096) | 1) * 4096 }
    }

    pub(crate) fn new(cache: &Cache, pages: usize) -> Result<Self, CpuError> {
        let page_words = Self::page_stride(cache) / 4;
        let mut memory = Buffer::new(pages.saturating_mul(page_words))?;
        Ok(Self { start: memory.as_mut_ptr(), _memory: memory, pages, page_words })
    }

    pub(crate) fn copy_page(&mut self, from: PageId, to: PageId) {
        let (from, to) = (self.page(from), self.page(to));
        // SAFETY: `page` has checked that both pages lie in the pool, and `self` is not shared.
        unsafe { to.copy_from(from, self.page_words) };
    }

    /// The words of one head's keys in a page, which is also how far on its values are.
    #[inline(always)]
    pub(super) fn half_words(head_size: usize) -> usize {
        PAGE_TOKENS * head_size / 2
    }

    #[inline(always)]
    fn page(&self, page: PageId) -> *mut f32 {
        assert!(page.index() < self.pages);
        self.start.wrapping_add(page.index() * self.page_words)
    }

    #[inline(always)]
    pub(super) fn keys(&self, page: PageId, layer: &KvLayer, head: usize) -> *mut f32 {
        let head_words = 2 * Self::half_words(layer.head_size);
        let within = layer.offset / 4 + head * head_words;
        assert!(head < layer.kv_heads && within + head_words <= self.page_words);
        self.page(page).wrapping_add(within)
    }

    /// Rounds one head's key and value, and writes them as those of `position`, which lies in `page`.
    ///
    /// # Safety
    /// No other thread is reading the page, or writing this head at this position.
    #[inline(always)]
    pub(super) unsafe fn write(
        &self,
        (page, position): (PageId, usize),
        (layer, head): (&KvLayer, usize),
        key: &[f32],
        value: &[f32],
    ) {
        let (keys, token) = (self.keys(page, layer, head), position % PAGE_TOKENS);
        let values = keys.wrapping_add(Self::half_words(layer.head_size) + token / 2 * layer.head_size);
        // Stores that miss the cache would wait one after another.
        (0..layer.head_size / 2).for_each(|pair| prefetch_near(keys.wrapping_add(pair * LANES)));
        let stretches = key[..layer.head_size].as_chunks().0.iter().zip(value.as_chunks().0);
        for (stretch, (key, value)) in stretches.enumerate() {
            for (index, pair) in bytemuck::cast::<_, [u32; 8]>(to_bf16(key)).into_iter().enumerate() {
                // SAFETY: `keys` has checked the bounds; the rest is the caller's promise.
                unsafe { keys.cast::<u32>().add((8 * stretch + index) * LANES + token).write(pair) };
            }
            for (index, element) in to_bf16(value).into_iter().enumerate() {
                // SAFETY: as above. The other half of the word is another token's, and is not touched.
                unsafe { values.cast::<u16>().add(2 * (LANES * stretch + index) + token % 2).write(element) };
            }
        }
    }
}

#[inline(always)]
fn to_bf16(values: &[f32; LANES]) -> [u16; LANES] {
    let mut rounded = [0; LANES];
    for (rounded, value) in rounded.iter_mut().zip(values) {
        *rounded = operand::round(*value);
    }
    rounded
}
