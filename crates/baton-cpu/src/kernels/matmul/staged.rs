//! The bf16 matmul for many rows, which is bound by arithmetic. A chunk of weights is decoded once into a *staging*
//! buffer that stays in the cache. Every tile of rows is multiplied by it while the next chunk is prefetched.

use std::ops::Range;

use super::panels::{Bf16Matrix, Patches, block_bytes, read_block};
use super::{BLOCK_INPUTS, PrefetchQueue, TASK_PANELS};
use crate::kernels::matmul_inputs::{CHUNK_INPUTS, InputView};
use crate::kernels::tile::{Strided, Tile, TileRun, Tiled, for_each_tile, tile_runs, widen};
use crate::lanes::{LANES, Lanes, Line, TILE_ROWS, lines_mut, prefetch_far, prefetch_near};

/// The words that `multiply` needs for staging.
pub(super) const STAGING_WORDS: usize = TASK_PANELS * CHUNK_INPUTS * LANES;

/// The pairs of inputs that a tile multiplies between two calls of [`PrefetchQueue::issue_some`].
const TURN_PAIRS: usize = 16;

/// Some `panels` of a bf16 `matrix`, and the `rows` of `inputs` to multiply by them.
pub(super) struct Bf16Task<'a> {
    pub(super) matrix: &'a Bf16Matrix,
    pub(super) panels: Range<usize>,
    pub(super) inputs: &'a InputView<'a>,
    pub(super) rows: Range<usize>,
}

/// Sets `sums` to the products of the task's rows and panels. With `WIDE`, the weights are widened to
/// f32 as they are staged, which takes twice the stores but spares every tile the work.
///
/// # Safety
/// `sums` has a line for each row and panel, and the rows exist and are as wide as the matrix.
pub(super) unsafe fn multiply<L: Lanes, const WIDE: bool>(
    lanes: L,
    task: Bf16Task<'_>,
    sums: Strided,
    staging: &mut [f32],
    prefetch_queue: &PrefetchQueue,
) {
    let Bf16Task { matrix, panels, inputs, rows } = task;
    let together = L::TILE_PANELS[TILE_ROWS - 1];
    let runs = tile_runs(rows.len());
    let tiles = rows.len().div_ceil(TILE_ROWS);
    let chunks = matrix.inputs.div_ceil(CHUNK_INPUTS);
    let chunk_bytes = CHUNK_INPUTS / BLOCK_INPUTS * block_bytes(matrix.is_coded());
    let mut patches: [_; TASK_PANELS] =
        std::array::from_fn(|panel| matrix.patches((panels.start + panel).min(panels.end - 1)));
    prefetch_queue
        .spread_over(panels.len().div_ceil(together) * tiles * (matrix.inputs / 2).div_ceil(TURN_PAIRS));
    for chunk in 0..chunks {
        let columns = chunk * CHUNK_INPUTS..matrix.inputs.min((chunk + 1) * CHUNK_INPUTS);
        let pairs = columns.len() / 2;
        let prefetch_step = chunk_bytes.div_ceil(tiles * pairs);
        for first in panels.clone().step_by(together) {
            let count = together.min(panels.end - first);
            for (panel, to) in
                (first..first + count).zip(lines_mut(staging).chunks_mut(pair_lines(WIDE) * CHUNK_INPUTS / 2))
            {
                stage_chunk::<L, WIDE>(
                    lanes,
                    matrix,
                    panel,
                    &mut patches[panel - panels.start],
                    columns.clone(),
                    to,
                );
            }
            let next = if chunk + 1 < chunks {
                matrix.panel_start(first).wrapping_add((chunk + 1) * chunk_bytes)
            } else {
                matrix.panel_start(first + panels.len())
            };
            let mut row = 0;
            let mut prefetch = next;
            for TileRun { height, tiles } in runs.into_iter().filter(|run| run.tiles > 0) {
                let work = Staged::<WIDE> {
                    staged: staging.as_mut_ptr(),
                    inputs: inputs.chunk(chunk).skip(rows.start + row, 0),
                    sums: sums.skip(row, (first - panels.start) * LANES),
                    tiles,
                    fresh: chunk == 0,
                    pairs,
                    prefetch,
                    prefetch_step,
                    panel_bytes: matrix.panel_bytes(),
                    prefetch_queue,
                };
                // SAFETY: `count` panels of `pairs` pairs are staged; the rest is guaranteed by the caller.
                unsafe { for_each_tile(lanes, &work, height, 0..count) };
                row += height * tiles;
                prefetch = prefetch.wrapping_add(tiles * pairs * prefetch_step);
            }
        }
    }
}

/// The staged lines for one pair of inputs.
const fn pair_lines(wide: bool) -> usize {
    if wide { 2 } else { 1 }
}

fn stage_chunk<L: Lanes, const WIDE: bool>(
    lanes: L,
    matrix: &Bf16Matrix,
    panel: usize,
    patches: &mut Patches,
    columns: Range<usize>,
    to: &mut [Line],
) {
    assert!(panel < matrix.panels && columns.end <= matrix.inputs);
    lanes.enter(
        #[inline(always)]
        move || {
            let start = matrix.panel_start(panel);
            let table = matrix.table();
            let coded = matrix.is_coded();
            let mut left = *patches;
            let blocks = columns.start / BLOCK_INPUTS..columns.end / BLOCK_INPUTS;
            for (block, to) in blocks.zip(to.chunks_exact_mut(2 * pair_lines(WIDE))) {
                // SAFETY: the assertion puts the block inside the matrix.
                let vectors = unsafe {
                    if coded {
                        left.patch_vectors(
                            lanes,
                            block,
                            read_block::<L, true>(lanes, start.add(block * block_bytes(true)), &table),
                        )
                    } else {
                        read_block::<L, false>(lanes, start.add(block * block_bytes(false)), &table)
                    }
                };
                for (pairs, to) in vectors.into_iter().zip(to.chunks_exact_mut(pair_lines(WIDE))) {
                    if WIDE { widen(lanes, pairs, to) } else { lanes.store(&mut to[0], pairs) }
                }
            }
            *patches = left;
        },
    );
}

/// Multiplies the staged chunk by a number of `tiles` of rows, all of one height.
struct Staged<'a, const WIDE: bool> {
    staged: *mut f32,
    inputs: Strided,
    sums: Strided,
    tiles: usize,
    /// Whether the sums start from zero.
    fresh: bool,
    pairs: usize,
    /// Where these tiles start prefetching the first panel's next chunk. The address advances by `prefetch_step`
    /// bytes for each pair of inputs.
    prefetch: *const u8,
    prefetch_step: usize,
    panel_bytes: usize,
    prefetch_queue: &'a PrefetchQueue,
}

impl<const WIDE: bool> Tiled for Staged<'_, WIDE> {
    #[inline(always)]
    unsafe fn tile<L: Lanes, const R: usize, const P: usize>(&self, lanes: L, first: usize) {
        let chunk_words = L::words(CHUNK_INPUTS);
        let staged = Strided { start: self.staged, stride: pair_lines(WIDE) * CHUNK_INPUTS / 2 * LANES }
            .skip(first, 0);
        let Self { tiles, fresh, pairs, prefetch_step, panel_bytes, .. } = *self;
        let mut inputs = self.inputs.with_stride(chunk_words);
        let mut sums = self.sums.with_stride(TASK_PANELS * LANES).skip(0, first * LANES);
        let mut prefetch = self.prefetch.wrapping_add(first * panel_bytes);
        let turn_pairs = if self.prefetch_queue.is_empty() { pairs } else { TURN_PAIRS };
        for _ in 0..tiles {
            // SAFETY: guaranteed by the caller.
            unsafe {
                let mut tile = if fresh { Tile::<L, R, P>::zero(lanes) } else { Tile::load(lanes, sums) };
                let mut start = 0;
                while start < pairs {
                    self.prefetch_queue.issue_some();
                    let end = pairs.min(start + turn_pairs);
                    for pair in start..end {
                        for panel in 0..P {
                            prefetch_far(prefetch.wrapping_add(panel * panel_bytes));
                        }
                        prefetch = prefetch.wrapping_add(prefetch_step);
                        prefetch_near(inputs.skip(R, pair * R * L::PAIR_WORDS).start);
                        tile.add_lines::<WIDE>(
                            |panel| staged.line(panel, pair * pair_lines(WIDE)),
                            inputs,
                            pair,
                        );
                    }
                    start = end;
                }
                tile.store(sums);
            }
            inputs = inputs.skip(R, 0);
            sums = sums.skip(R, 0);
        }
    }
}
