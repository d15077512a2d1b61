//! One attention task: it prepares the queries of a token run, walks their blocks of keys, and folds the results.
//!
//! A row is one query head of one token.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use baton_model::Program;
use baton_model::program::Op;

use super::block::{Block, BlockScratch, Queries};
use super::cache::HeadPage;
use super::heads::HeadScratch;
use super::latent::LatentValues;
use super::partials::{BlockResults, SharedPartials};
use super::prefetch::{PrefetchList, Prefetcher};
use super::schedule::{KeyBlock, Keys, Schedule, Split, Task, TokenRun};
use super::softmax::Softmax;
use super::{Attention, BLOCK_PAGES, TASK_QUERIES, key_size};
use crate::CpuError;
use crate::kernels::Scratch;
use crate::kernels::rows::Writer;
use crate::kernels::tile::row_tiles;
use crate::lanes::{LANES, Lanes, TILE_ROWS, lines};
use crate::memory::Buffer;

/// One thread's working space.
pub(crate) struct AttentionScratch {
    queries: Buffer,
    /// The key positions that each row sees. The starts and the ends of these ranges never decrease from row to
    /// row.
    visible: Vec<Range<usize>>,
    block: BlockScratch,
    /// A tile's results for one block of keys, until they are folded.
    tile_sums: Buffer,
    tile_softmaxes: [Option<Softmax>; TILE_ROWS],
    folded: Folded,
    prefetch_list: PrefetchList,
    latent_values: LatentValues,
}

impl AttentionScratch {
    pub(crate) fn new(program: &Program) -> Result<Self, CpuError> {
        let mut rows = TASK_QUERIES;
        let mut head_size = 0;
        let mut latent_size = 0;
        for op in &program.ops {
            let (queries, layer) = match op {
                Op::Attend(attend) => (attend.queries, program[attend.layer]),
                Op::AttendLatent(attend) => (attend.queries, program[attend.layer]),
                _ => continue,
            };
            rows = rows.max(program[queries].width / layer.head_size / layer.kv_heads);
            head_size = head_size.max(key_size(&layer));
            latent_size = latent_size.max(layer.rotated_size.map_or(0, |_| layer.head_size));
        }
        Ok(Self {
            queries: Buffer::new(rows * head_size)?,
            visible: Vec::with_capacity(rows),
            block: BlockScratch::new()?,
            tile_sums: Buffer::new(TILE_ROWS * head_size)?,
            prefetch_list: PrefetchList::new(head_size),
            latent_values: LatentValues::new(latent_size)?,
            tile_softmaxes: [None; TILE_ROWS],
            folded: Folded { softmaxes: Vec::with_capacity(rows), sums: Buffer::new(rows * head_size)? },
        })
    }
}

/// What all the tasks of one layer share.
pub(super) struct AttentionJob<'a> {
    pub(super) attention: &'a Attention<'a>,
    pub(super) schedule: &'a Schedule,
    pub(super) partials: SharedPartials<'a>,
    pub(super) output: &'a Writer<'a>,
}

impl AttentionJob<'_> {
    /// Runs task number `index` of the schedule.
    ///
    /// # Safety
    /// No other thread runs the same task, or folds a split.
    #[inline(always)]
    pub(super) unsafe fn run_task<L: Lanes>(&self, lanes: L, index: usize, scratch: &mut Scratch) {
        let Self { attention, schedule, .. } = *self;
        let Scratch { attention: scratch, head: head_scratch, .. } = scratch;
        let task = &schedule.tasks[index];
        let token_run = &schedule.token_runs[task.token_run];
        let head_size = attention.layer.head_size;
        let rows = token_run.rows.len() * attention.queries_per_kv_head();
        let mut pages = [HeadPage::NONE; BLOCK_PAGES];
        let mut next_pages = [HeadPage::NONE; BLOCK_PAGES];
        self.locate(&schedule.blocks[task.blocks.start], task.kv_head, &mut pages);
        if task.first_partial.is_none() {
            scratch.folded.begin(attention, rows, task.kv_head);
        }
        let key_size = key_size(&attention.layer);
        let is_latent = attention.layer.rotated_size.is_some();
        let mut copies = [HeadPage::NONE; BLOCK_PAGES];
        let mut prepared = None;
        for block_index in task.blocks.clone() {
            let key_block = &schedule.blocks[block_index];
            if prepared.replace(key_block.keys) != Some(key_block.keys) {
                self.prepare_queries(lanes, task, key_block.keys, scratch, head_scratch);
            }
            let next = match schedule.block_after(index, block_index) {
                Some((block, kv_head)) => self.locate(block, kv_head, &mut next_pages),
                None => &[],
            };
            let seen = &pages[key_block.first_page..][..key_block.pages.len()];
            let (value_pages, prefetcher) = if is_latent {
                // SAFETY: these are the layer's pages, and nothing writes the cache during this job.
                unsafe { scratch.latent_values.fill(head_size, seen, &mut copies[key_block.first_page..]) };
                // Copying the latents has just brought the keys into the cache, so nothing needs prefetching.
                (&copies, Prefetcher::idle())
            } else {
                (&pages, scratch.prefetch_list.plan(&attention.layer, seen, next))
            };
            let block = Block {
                start: key_block.start,
                pages: &pages,
                value_pages,
                prefetcher: &prefetcher,
                key_size,
                head_size,
                encoding: attention.layer.encoding,
                soft_cap: attention.soft_cap,
            };
            for tile in row_tiles(rows) {
                let queries = Queries {
                    values: &scratch.queries[tile.start * key_size..tile.end * key_size],
                    visible: &scratch.visible[tile.clone()],
                };
                let mut results = match task.first_partial {
                    // SAFETY: each task has partial results of its own.
                    Some(first) => unsafe { self.partials.rows(first + tile.start, tile.len()) },
                    None => BlockResults {
                        softmaxes: &mut scratch.tile_softmaxes[..tile.len()],
                        sums: &mut scratch.tile_sums[..tile.len() * head_size],
                    },
                };
                block.attend(lanes, queries, &mut scratch.block, &mut results);
                if task.first_partial.is_none() {
                    scratch.folded.add(lanes, tile.start, head_size, &results);
                }
            }
            pages = next_pages;
        }
        if task.first_partial.is_none() {
            // SAFETY: the work is not split, so this is the only task for this token run and KV head.
            unsafe { self.write(lanes, token_run, task.kv_head, &scratch.folded) };
        }
    }

    /// Folds the partial results of a split in order, and writes the output.
    ///
    /// # Safety
    /// The split's tasks are done, and no other thread folds it.
    #[inline(always)]
    pub(super) unsafe fn fold_split<L: Lanes>(
        &self,
        lanes: L,
        split: &Split,
        scratch: &mut AttentionScratch,
    ) {
        let attention = self.attention;
        let token_run = &self.schedule.token_runs[split.token_run];
        let rows = token_run.rows.len() * attention.queries_per_kv_head();
        scratch.folded.begin(attention, rows, split.kv_head);
        for first in split.partials.clone().step_by(rows) {
            // SAFETY: guaranteed by the caller.
            let results = unsafe { self.partials.rows(first, rows) };
            scratch.folded.add(lanes, 0, attention.layer.head_size, &results);
        }
        // SAFETY: guaranteed by the caller.
        unsafe { self.write(lanes, token_run, split.kv_head, &scratch.folded) };
    }

    /// Fills in the entries of `pages` that the task's tokens see of `block`, and returns those entries.
    #[inline(always)]
    fn locate<'a>(
        &self,
        block: &KeyBlock,
        kv_head: usize,
        pages: &'a mut [HeadPage; BLOCK_PAGES],
    ) -> &'a [HeadPage] {
        let Attention { batch, cache, layer, .. } = self.attention;
        let seen = &mut pages[block.first_page..][..block.pages.len()];
        for (to, &page) in seen.iter_mut().zip(&batch.pages[block.pages.clone()]) {
            *to = cache.head_page(page, layer, kv_head);
        }
        seen
    }

    /// Writes the scaled queries that score `keys` to `scratch`, with the positions that each query sees.
    #[inline(always)]
    fn prepare_queries<L: Lanes>(
        &self,
        lanes: L,
        task: &Task,
        keys: Keys,
        scratch: &mut AttentionScratch,
        head_scratch: &mut HeadScratch,
    ) {
        let attention = self.attention;
        let token_run = &self.schedule.token_runs[task.token_run];
        let key_size = key_size(&attention.layer);
        let group = attention.queries_per_kv_head();
        let rotated_size = key_size - attention.layer.head_size;
        let queries = if keys == Keys::Sinks { &attention.sink_queries } else { &attention.queries };
        let scale = lanes.splat(LOG2_E / attention.score_divisor);
        scratch.visible.clear();
        for (row, position) in token_run.rows.clone().zip(token_run.position..) {
            let visible = attention.visible(token_run, keys, position);
            for head in task.kv_head * group..(task.kv_head + 1) * group {
                let query = queries.read(lanes, row, head, head_scratch);
                let to = &mut scratch.queries[scratch.visible.len() * key_size..];
                scale_query(lanes, query, scale, to);
                if let Some(rotated_queries) = attention.rotated_queries {
                    let rotated = &rotated_queries.row(row)[head * rotated_size..][..rotated_size];
                    scale_query(lanes, rotated, scale, &mut to[L::words(query.len())..]);
                }
                scratch.visible.push(visible.clone());
            }
        }
    }

    /// Normalizes the folded sums, and writes them to the output.
    ///
    /// # Safety
    /// No other thread writes the output of this token run and KV head.
    #[inline(always)]
    unsafe fn write<L: Lanes>(&self, lanes: L, token_run: &TokenRun, kv_head: usize, folded: &Folded) {
        let head_size = self.attention.layer.head_size;
        let group = self.attention.queries_per_kv_head();
        let mut row = 0;
        for token in token_run.rows.clone() {
            for head in kv_head * group..(kv_head + 1) * group {
                let normalizer = folded.softmaxes[row].normalizer(lanes);
                for (line, sums) in lines(&folded.sums[row * head_size..][..head_size]).iter().enumerate() {
                    let values = lanes.mul(lanes.load(sums), normalizer);
                    // SAFETY: guaranteed by the caller.
                    unsafe { self.output.write(lanes, token, head * head_size + line * LANES, values) };
                }
                row += 1;
            }
        }
    }
}

/// Writes `query` × `scale` as [`Lanes::store_inputs`] does.
#[inline(always)]
fn scale_query<L: Lanes>(lanes: L, query: &[f32], scale: L::Vector, to: &mut [f32]) {
    for (line, to) in lines(query).iter().zip(to.chunks_exact_mut(L::words(LANES))) {
        lanes.store_inputs(to, lanes.mul(lanes.load(line), scale));
    }
}

/// Each row's softmax and weighted values, over the blocks that have been folded so far.
struct Folded {
    softmaxes: Vec<Softmax>,
    sums: Buffer,
}

impl Folded {
    #[inline(always)]
    fn begin(&mut self, attention: &Attention<'_>, rows: usize, kv_head: usize) {
        let group = attention.queries_per_kv_head();
        self.sums[..rows * attention.layer.head_size].fill(0.0);
        self.softmaxes.clear();
        self.softmaxes.extend((0..rows).map(|row| match attention.null_logits {
            Some(logits) => Softmax::of_key(LOG2_E * logits[kv_head * group + row % group]),
            None => Softmax::EMPTY,
        }));
    }

    /// Folds the next block into the rows from `first_row` on.
    #[inline(always)]
    fn add<L: Lanes>(&mut self, lanes: L, first_row: usize, head_size: usize, block: &BlockResults<'_>) {
        for (index, softmax) in block.softmaxes.iter().enumerate() {
            let Some(softmax) = softmax else { continue };
            let row = first_row + index;
            let sums = &mut self.sums[row * head_size..][..head_size];
            self.softmaxes[row].fold(lanes, sums, softmax, &block.sums[index * head_size..][..head_size]);
        }
    }
}
