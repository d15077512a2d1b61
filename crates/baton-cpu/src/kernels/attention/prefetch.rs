//! Fetching keys and values just ahead of their use.
//!
//! Pages are scattered in memory, so the hardware prefetcher cannot predict them. A *piece* is the keys or the
//! values of one head in one page, and a *run* is eight vectors of a piece. Attention reads all key pieces of a
//! block and then all its value pieces. For each run that it reads, it prefetches a later run.
//!
//! The prefetch distance is short, so that lines are still in the first-level cache when they are read. A line that
//! had fallen back to the second level would miss again, and a core can have only a few misses in flight.

use std::cell::Cell;

use baton_model::PAGE_TOKENS;
use baton_model::program::KvLayer;
use baton_quant::KvEncoding;

use super::BLOCK_PAGES;
use super::cache::HeadPage;
use crate::lanes::{LANES, prefetch_near};

/// The pieces that are prefetched side by side. Memory delivers several streams faster than one.
pub(super) const STREAMS: usize = 4;
const LINE_BYTES: usize = 64;

/// The prefetch distance, in pieces.
#[inline(always)]
fn distance(layer: &KvLayer) -> usize {
    let is_small = layer.head_size * layer.encoding.element_bytes() < 128;
    if is_small { 2 * STREAMS } else { STREAMS }
}

/// The addresses of the runs to prefetch, in order. They are never dereferenced.
pub(super) struct PrefetchList(Vec<usize>);

impl PrefetchList {
    pub(super) fn new(largest_head: usize) -> Self {
        Self(vec![0; 2 * BLOCK_PAGES * largest_head / LANES])
    }

    /// Plans the prefetches to make while one block's `pages` are read: the later pieces of this block, and then
    /// the first pieces of the `next` block.
    #[inline(always)]
    pub(super) fn plan(&mut self, layer: &KvLayer, pages: &[HeadPage], next: &[HeadPage]) -> Prefetcher<'_> {
        if layer.encoding == KvEncoding::Int8 {
            next.iter().for_each(|page| prefetch_near(page.scales(layer.head_size)));
        }
        let mut starts = [0; 2 * BLOCK_PAGES];
        let mut count = 0;
        let distance = distance(layer);
        pieces(layer, pages).skip(distance).chain(pieces(layer, next).take(distance)).for_each(|start| {
            starts[count] = start;
            count += 1;
        });
        // Pieces are prefetched in groups of `STREAMS`, so the last piece is repeated to fill its group.
        for index in count..count.next_multiple_of(STREAMS) {
            starts[index] = starts[index - 1];
        }
        let runs = layer.head_size / LANES;
        let run_bytes = LANES * PAGE_TOKENS * layer.encoding.element_bytes();
        let groups = &starts.as_chunks::<STREAMS>().0[..count.div_ceil(STREAMS)];
        let list = &mut self.0.as_chunks_mut::<STREAMS>().0[..groups.len() * runs];
        for (index, group) in groups.iter().enumerate() {
            for (run, to) in list[index * runs..][..runs].iter_mut().enumerate() {
                *to = group.map(|start| start + run * run_bytes);
            }
        }
        Prefetcher(Cell::new(list.as_flattened()))
    }
}

/// The addresses of the pieces of a block's `pages`, in the order in which attention reads them.
#[inline(always)]
fn pieces(layer: &KvLayer, pages: &[HeadPage]) -> impl Iterator<Item = usize> {
    let keys = pages.iter().map(|page| page.keys().addr());
    keys.chain(pages.iter().map(|page| page.values(layer).addr()))
}

/// The runs that have not been prefetched yet.
pub(super) struct Prefetcher<'a>(Cell<&'a [usize]>);

impl Prefetcher<'_> {
    /// A prefetcher with nothing to fetch.
    #[inline(always)]
    pub(super) fn idle() -> Self {
        Self(Cell::new(&[]))
    }

    /// Prefetches the next `RUNS` runs. A product calls it just before it reads that many.
    #[inline(always)]
    pub(super) fn advance<const RUNS: usize, const INT8: bool>(&self) {
        let Some((runs, rest)) = self.0.get().split_first_chunk::<RUNS>() else { return };
        self.0.set(rest);
        for line in 0..if INT8 { 4 } else { 8 } {
            for start in runs {
                prefetch_near(std::ptr::without_provenance::<u8>(start + line * LINE_BYTES));
            }
        }
    }

    #[inline(always)]
    pub(super) fn is_done(&self) -> bool {
        self.0.get().is_empty()
    }
}
