//! The pool of KV pages.
//!
//! A page is contiguous over the layers of a cache group, so memory becomes resident a page at a time. In a
//! layer's part, each KV head has a [`HeadPage`]. Recurrent states lie in pages of the same pool.
//!
//! A page may hold what any group left in it earlier, so kernels never use the places of unseen tokens.

use baton_core::PageId;
use baton_model::program::{Cache, KvLayer};
use baton_model::{PAGE_TOKENS, RankCopies};

use crate::CpuError;
use crate::lanes::{Int8Pairs, LANES, Line};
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

    pub(crate) fn copy_with_host(&mut self, copies: RankCopies) {
        let page_bytes = 4 * self.page_words;
        // SAFETY: these are the cache's own pages, and `self` is not shared.
        let pool = unsafe { std::slice::from_raw_parts_mut(self.start.cast(), self.pages * page_bytes) };
        copies.copy_with(pool, page_bytes);
    }

    #[inline(always)]
    fn page(&self, page: PageId) -> *mut f32 {
        assert!(page.index() < self.pages);
        self.start.wrapping_add(page.index() * self.page_words)
    }

    /// What lies `offset` bytes into a page.
    #[inline(always)]
    pub(crate) fn part<T>(&self, page: PageId, offset: usize) -> *mut T {
        assert!(offset + size_of::<T>() <= 4 * self.page_words);
        self.page(page).wrapping_byte_add(offset).cast()
    }

    #[inline(always)]
    pub(super) fn head_page(&self, page: PageId, layer: &KvLayer, head: usize) -> HeadPage {
        let head_words = HeadPage::words(layer);
        let within = layer.offset / 4 + head * head_words;
        assert!(head < layer.kv_heads && within + head_words <= self.page_words);
        HeadPage(self.page(page).wrapping_add(within))
    }
}

/// One KV head's part of a page: as many vectors of pairs as the head has elements.
///
/// The first half are the keys, where a vector is two elements of all sixteen tokens. The rest are the values,
/// where it is sixteen elements of two tokens. Int8 vectors are followed by a line of scales. A layer that keeps a
/// latent has only keys, each of which is a latent and then a rotated key.
#[derive(Clone, Copy)]
pub(super) struct HeadPage(*mut f32);

impl HeadPage {
    /// Stands for a page that is never read.
    pub(super) const NONE: Self = Self(std::ptr::null_mut());

    /// A bf16 page whose values begin at `values`, and whose keys are never read.
    #[inline(always)]
    pub(super) fn of_values(values: *mut f32, head_size: usize) -> Self {
        Self(values.wrapping_sub(Self::value_index(head_size, 0, 0) * LANES))
    }

    /// Its size, which is a whole number of lines.
    #[inline(always)]
    fn words(layer: &KvLayer) -> usize {
        KvLayer { kv_heads: 1, ..*layer }.page_bytes() / 4
    }

    /// The vector that has elements `16 × panel` and on of the values of token pair number `pair`.
    #[inline(always)]
    pub(super) fn value_index(head_size: usize, pair: usize, panel: usize) -> usize {
        head_size / 2 + pair * (head_size / LANES) + panel
    }

    #[inline(always)]
    pub(super) fn keys(self) -> *const Line {
        self.0.cast()
    }

    #[inline(always)]
    pub(super) fn values(self, layer: &KvLayer) -> *const Line {
        self.keys().wrapping_byte_add(PAGE_TOKENS * layer.head_size * layer.encoding.element_bytes())
    }

    /// Counts the vectors from a later one, so that the compiler can fold constant indices into addresses.
    #[inline(always)]
    pub(super) fn skip<const INT8: bool>(self, vectors: usize) -> Self {
        Self(if INT8 { self.int8_vector(vectors).cast() } else { self.bf16_vector(vectors).cast() })
    }

    #[inline(always)]
    pub(super) fn bf16_vector(self, index: usize) -> *mut Line {
        self.0.cast::<Line>().wrapping_add(index)
    }

    #[inline(always)]
    pub(super) fn int8_vector(self, index: usize) -> *mut Int8Pairs {
        self.0.cast::<Int8Pairs>().wrapping_add(index)
    }

    /// Of an int8 page: a pair of bf16 for each token, the scale of its key and that of its value.
    #[inline(always)]
    pub(super) fn scales(self, head_size: usize) -> *mut Line {
        self.int8_vector(head_size).cast()
    }
}
