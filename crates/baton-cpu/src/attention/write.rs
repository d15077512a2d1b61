//! Writes a step's keys and values to their pages.

use baton_model::program::KvLayer;

use super::{Heads, KvCache};
use crate::batch::Batch;
use crate::lanes::Lanes;
use crate::rows::{Rows, for_rows};
use crate::scratch::Threads;

/// One layer's keys and values in one step.
pub(crate) struct KvWrite<'a> {
    pub(crate) batch: &'a Batch,
    pub(crate) layer: KvLayer,
    pub(crate) keys: Heads<'a>,
    pub(crate) values: Rows<'a>,
}

impl KvWrite<'_> {
    pub(crate) fn run<L: Lanes>(&self, lanes: L, threads: &mut Threads, cache: &mut KvCache) {
        let Self { batch, layer, keys, values } = self;
        let cache = &*cache;
        for_rows(
            lanes,
            threads,
            values.count,
            #[inline(always)]
            |scratch, rows| {
                for row in rows {
                    let token = batch.token_of(row);
                    let page = batch.page(token, layer.group);
                    for (head, value) in values.row(row).chunks_exact(layer.head_size).enumerate() {
                        let key = keys.read(lanes, row, head, &mut scratch.head);
                        // SAFETY: `Batch::begin` has checked that no two tokens share a place, and
                        // nothing reads the cache until this job ends.
                        unsafe { cache.write((page, token.position), (layer, head), key, value) };
                    }
                }
            },
        );
    }
}
