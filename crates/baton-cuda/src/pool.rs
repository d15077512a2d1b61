//! The pages that hold keys and values. `kernels/pages.cuh` lays out one layer's part of a page.
//!
//! Pages are never cleared. Attention reads only the positions that its sequence has written, so it does not
//! matter what a page held before, or for which cache group.

use std::sync::Arc;

use baton_core::PageId;
use baton_model::PAGE_TOKENS;
use baton_model::program::{Cache, KvLayer};
use half::bf16;

use crate::driver::{Address, Buffer, Gpu};
use crate::{Result, arguments};

/// The two halves of a head's part of a page.
#[derive(Clone, Copy)]
pub(crate) enum KvHalf {
    Keys,
    Values,
}

/// The bytes of one head's keys and values in a page.
fn head_bytes(layer: &KvLayer) -> usize {
    layer.page_bytes() / layer.kv_heads
}

/// The bytes of a page on the card. Attention counts them in heads, which saves it a register that it cannot
/// spare. So where heads differ in size, a page is padded to a whole number of each.
pub(crate) fn page_bytes(cache: &Cache) -> usize {
    let holds_whole_heads =
        |bytes: usize| cache.layers.iter().all(|layer| bytes.is_multiple_of(head_bytes(layer)));
    let mut bytes = cache.page_bytes;
    while !holds_whole_heads(bytes) {
        bytes += PAGE_TOKENS * size_of::<bf16>();
    }
    bytes
}

pub(crate) struct Pool {
    values: Buffer<bf16>,
    pub(crate) page_bytes: usize,
}

impl Pool {
    pub(crate) fn new(gpu: &Arc<Gpu>, cache: &Cache, pages: usize) -> Result<Self> {
        let page_bytes = page_bytes(cache);
        Ok(Self { values: Buffer::new(gpu, pages * page_bytes / size_of::<bf16>())?, page_bytes })
    }

    pub(crate) fn pages(&self, layer: &KvLayer) -> arguments::Pages {
        let start = self.values.at(layer.offset / size_of::<bf16>());
        arguments::Pages { start, pitch: (self.page_bytes / head_bytes(layer)) as u32 }
    }

    pub(crate) fn page(&self, page: PageId) -> Address {
        self.values.at(self.start_of(page))
    }

    /// Waits for the card, and returns a row of all heads' keys or values for each page and position.
    pub(crate) fn read(
        &self,
        layer: &KvLayer,
        half: KvHalf,
        tokens: impl Iterator<Item = (PageId, usize)>,
    ) -> Result<Vec<bf16>> {
        let pool = self.values.to_vec(0..self.values.len())?;
        let mut rows = Vec::new();
        for (page, position) in tokens {
            let part = &pool[self.start_of(page) + layer.offset / size_of::<bf16>()..];
            for head in 0..layer.kv_heads {
                let row = (2 * head + half as usize) * PAGE_TOKENS + position % PAGE_TOKENS;
                rows.extend(&part[row * layer.head_size..][..layer.head_size]);
            }
        }
        Ok(rows)
    }

    fn start_of(&self, page: PageId) -> usize {
        page.index() * self.page_bytes / size_of::<bf16>()
    }
}
