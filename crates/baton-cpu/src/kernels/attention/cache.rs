//! The pool of KV pages.
//!
//! One page holds all layers of a cache group in one piece of memory, so memory becomes resident a page at a time.
//! Within a layer's part of the page, each KV head has a [`HeadPage`]. Recurrent states use pages of the same pool.
//!
//! Pages are never cleared, so a kernel must not use the entries of tokens that its query does not see.

use baton_core::PageId;
use baton_model::program::{Cache, KvLayer};
use baton_model::{PAGE_TOKENS, RankCopies};

use crate::CpuError;
use crate::lanes::{Int8Pairs, LANES, Line};
use crate::memory::Buffer;

const _: () = assert!(PAGE_TOKENS == LANES, "a lane owns one key of a page");

/// The memory of one rank's pages.
pub(crate) struct KvCache {
    /// Keeps the pages mapped. All access goes through `start`.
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
        let from = self.page(from);
        let to = self.page(to);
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

    /// A pointer to the `T` that lies `offset` bytes into `page`.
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

/// One KV head's part of a page: `head_size` vectors, each of sixteen pairs of elements.
///
/// The first half of the vectors are the keys: a vector has two neighbouring elements of each of the sixteen
/// tokens. The second half are the values: a vector has sixteen elements of each of two tokens. In an int8 page,
/// one line of scales follows. A latent attention layer has only keys, each made of the latent followed by the
/// rotated key.
#[derive(Clone, Copy)]
pub(super) struct HeadPage(*mut f32);

impl HeadPage {
    /// A placeholder for a page that is never read.
    pub(super) const NONE: Self = Self(std::ptr::null_mut());

    /// Treats `values` as the second half of a bf16 page. The page has no keys, so only its values may be read.
    #[inline(always)]
    pub(super) fn of_values(values: *mut f32, head_size: usize) -> Self {
        Self(values.wrapping_sub(Self::value_index(head_size, 0, 0) * LANES))
    }

    /// The size of one head's part of a page, in words. It is always a whole number of lines.
    #[inline(always)]
    fn words(layer: &KvLayer) -> usize {
        KvLayer { kv_heads: 1, ..*layer }.page_bytes() / 4
    }

    /// The index of the vector that holds elements `16 × panel` to `16 × panel + 15` of the values of tokens
    /// `2 × pair` and `2 × pair + 1`.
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

    /// The same page without its first `vectors`. Indices into the result can be constants, which the compiler
    /// folds into addresses.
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

    /// The line of scales in an int8 page. Each token has two bf16: the scale of its key, and the scale of its
    /// value.
    #[inline(always)]
    pub(super) fn scales(self, head_size: usize) -> *mut Line {
        self.int8_vector(head_size).cast()
    }
}
