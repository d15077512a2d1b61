//! The pool of KV pages.
//!
//! A page is contiguous over all layers, so memory becomes resident a page at a time. Within it, each
//! KV head of each layer has its keys and then its values, both as vectors of bf16 pairs. A vector of
//! keys is two elements of all sixteen tokens. A vector of values is sixteen elements of two tokens.

use baton_core::PageId;
use baton_model::{PAGE_TOKENS, Shape};

use crate::CpuError;
use crate::lanes::{LANES, prefetch_near};
use crate::memory::Buffer;

const _: () = assert!(PAGE_TOKENS == LANES, "a lane owns one key of a page");

pub(crate) struct KvCache {
    /// Reached only through `start`.
    _memory: Buffer,
    start: *mut f32,
    pages: usize,
    page_words: usize,
    layers: usize,
    kv_heads: usize,
    head_size: usize,
}

// SAFETY: `start` points into the cache's own memory, and writing through it is `unsafe`.
unsafe impl Sync for KvCache {}
// SAFETY: as for `Sync`.
unsafe impl Send for KvCache {}

impl KvCache {
    /// The bytes from one page to the next. Large pages are an odd number of 4 KiB apart, or one
    /// head's parts of all pages would compete for the same few cache sets.
    pub(crate) fn page_stride(shape: &Shape) -> usize {
        let bytes = shape.page_bytes();
        if bytes < 64 << 10 { bytes } else { (bytes.div_ceil(4096) | 1) * 4096 }
    }

    pub(crate) fn new(shape: &Shape, pages: usize) -> Result<Self, CpuError> {
        let page_words = Self::page_stride(shape) / 4;
        let mut memory = Buffer::new(pages.saturating_mul(page_words))?;
        let Shape { kv_heads, head_size, .. } = *shape;
        Ok(Self {
            start: memory.as_mut_ptr(),
            _memory: memory,
            pages,
            page_words,
            layers: shape.layers(),
            kv_heads,
            head_size,
        })
    }

    pub(crate) fn copy_page(&mut self, from: PageId, to: PageId) {
        let (from, to) = (self.keys(from, 0, 0), self.keys(to, 0, 0));
        // SAFETY: `keys` has checked that both pages lie in the pool, and `self` is not shared.
        unsafe { to.copy_from(from, self.page_words) };
    }

    /// The words of one head's keys in a page, which is also how far on its values are.
    #[inline(always)]
    pub(super) fn half_words(head_size: usize) -> usize {
        PAGE_TOKENS * head_size / 2
    }

    #[inline(always)]
    pub(super) fn keys(&self, page: PageId, layer: usize, head: usize) -> *mut f32 {
        assert!(page.index() < self.pages && layer < self.layers && head < self.kv_heads);
        let within = (layer * self.kv_heads + head) * 2 * Self::half_words(self.head_size);
        self.start.wrapping_add(page.index() * self.page_words + within)
    }

    /// Rounds one head's key and value, and writes them as those of `position`, which lies in `page`.
    ///
    /// # Safety
    /// No other thread is reading the page, or writing this head at this position.
    #[inline(always)]
    pub(super) unsafe fn write(
        &self,
        (page, position): (PageId, usize),
        (layer, head): (usize, usize),
        key: &[f32],
        value: &[f32],
    ) {
        let (keys, token) = (self.keys(page, layer, head), position % PAGE_TOKENS);
        let values = keys.wrapping_add(Self::half_words(self.head_size) + token / 2 * self.head_size);
        // Stores that miss the cache would wait one after another.
        (0..self.head_size / 2).for_each(|pair| prefetch_near(keys.wrapping_add(pair * LANES)));
        let stretches = key[..self.head_size].as_chunks().0.iter().zip(value.as_chunks().0);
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

/// Rounds to nearest, ties to even, without a branch.
#[inline(always)]
fn to_bf16(values: &[f32; LANES]) -> [u16; LANES] {
    let mut rounded = [0; LANES];
    for (rounded, value) in rounded.iter_mut().zip(values) {
        let bits = value.to_bits();
        let bits = if value.is_nan() { 0x7fc0_0000 } else { bits + 0x7fff + (bits >> 16 & 1) };
        *rounded = (bits >> 16) as u16;
    }
    rounded
}
