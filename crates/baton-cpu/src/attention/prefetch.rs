//! Fetching keys and values just ahead of their use.
//!
//! Pages lie scattered, so the processor cannot foresee them. A *piece* is the keys or the values of one head in
//! one page, and a *run* is eight of its vectors. A block reads all its key pieces and then all its value pieces,
//! and for each run that it reads, it asks for a later one.
//!
//! The lead is short, so that lines are still in the first-level cache when they are read. A core can wait for
//! just so many lines at once, and one that comes from the second level counts among them.

use std::cell::Cell;

use baton_model::PAGE_TOKENS;
use baton_model::program::KvLayer;
use baton_quant::KvEncoding;

use super::BLOCK_PAGES;
use super::cache::HeadPage;
use crate::lanes::{LANES, prefetch_near};

/// Memory delivers several pieces side by side faster than one by one.
pub(super) const STREAMS: usize = 4;
const LINE_BYTES: usize = 64;

/// The pieces from the one that is read to the one that is asked for.
#[inline(always)]
fn lead(layer: &KvLayer) -> usize {
    let is_small = layer.head_size * layer.encoding.element_bytes() < 128;
    if is_small { 2 * STREAMS } else { STREAMS }
}

/// The addresses of runs, in the order in which they are asked for. They are never read through.
pub(super) struct Runs(Vec<usize>);

impl Runs {
    pub(super) fn new(largest_head: usize) -> Self {
        Self(vec![0; 2 * BLOCK_PAGES * largest_head / LANES])
    }

    /// What to ask for during a block's `pages`: the rest of them, and the first of the `next` block's.
    #[inline(always)]
    pub(super) fn during(
        &mut self,
        layer: &KvLayer,
        pages: &[HeadPage],
        next: &[HeadPage],
    ) -> Prefetcher<'_> {
        if layer.encoding == KvEncoding::Int8 {
            next.iter().for_each(|page| prefetch_near(page.scales(layer.head_size)));
        }
        let (mut starts, mut count, lead) = ([0; 2 * BLOCK_PAGES], 0, lead(layer));
        pieces(layer, pages).skip(lead).chain(pieces(layer, next).take(lead)).for_each(|start| {
            starts[count] = start;
            count += 1;
        });
        // The last piece fills up its group.
        for index in count..count.next_multiple_of(STREAMS) {
            starts[index] = starts[index - 1];
        }
        let (runs, run_bytes) =
            (layer.head_size / LANES, LANES * PAGE_TOKENS * layer.encoding.element_bytes());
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

/// Where the pieces of a block's `pages` start, in the order of their reading.
#[inline(always)]
fn pieces(layer: &KvLayer, pages: &[HeadPage]) -> impl Iterator<Item = usize> {
    let keys = pages.iter().map(|page| page.keys().addr());
    keys.chain(pages.iter().map(|page| page.values(layer).addr()))
}

/// The runs that are still to be asked for.
pub(super) struct Prefetcher<'a>(Cell<&'a [usize]>);

impl Prefetcher<'_> {
    /// One that asks for nothing.
    #[inline(always)]
    pub(super) fn idle() -> Self {
        Self(Cell::new(&[]))
    }

    /// To be called before a product reads `RUNS` runs.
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
