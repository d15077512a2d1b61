//! The register tile: the block of sums that matmuls and attention keep in registers.
//!
//! Each lane owns one sum. It adds the inputs a pair at a time, the second of a pair before the first, whatever the
//! tile's shape and the kernel set. Storing a sum and loading it again loses nothing. So no way of cutting up the
//! work can change a bit of the result.

use std::ops::Range;

use crate::lanes::{Int8Pairs, LANES, Lanes, Line, TILE_ROWS};

/// A raw pointer to rows of words that are `stride` words apart.
#[derive(Clone, Copy)]
pub(crate) struct Strided {
    pub(crate) start: *mut f32,
    pub(crate) stride: usize,
}

impl Strided {
    /// The same rows from `row` and `word` on.
    #[inline(always)]
    pub(crate) fn skip(self, row: usize, word: usize) -> Self {
        Self { start: self.start.wrapping_add(row * self.stride + word), ..self }
    }

    /// Sets the stride to the value that it already has. When `stride` is a constant, the compiler can then fold it
    /// into addresses.
    #[inline(always)]
    pub(crate) fn with_stride(self, stride: usize) -> Self {
        Self { stride, ..self }
    }

    #[inline(always)]
    pub(crate) fn line(self, row: usize, line: usize) -> *mut Line {
        self.skip(row, line * LANES).start.cast()
    }
}

/// `R` rows of `P` panels of 16 sums.
pub(crate) struct Tile<L: Lanes, const R: usize, const P: usize> {
    lanes: L,
    sums: [[L::Vector; P]; R],
}

impl<L: Lanes, const R: usize, const P: usize> Tile<L, R, P> {
    #[inline(always)]
    pub(crate) fn zero(lanes: L) -> Self {
        Self { lanes, sums: [[lanes.splat(0.0); P]; R] }
    }

    /// # Safety
    /// `from` has `R` readable rows of `P` lines.
    #[inline(always)]
    pub(crate) unsafe fn load(lanes: L, from: Strided) -> Self {
        let mut tile = Self::zero(lanes);
        for row in 0..R {
            for panel in 0..P {
                // SAFETY: guaranteed by the caller.
                tile.sums[row][panel] = lanes.load(unsafe { &*from.line(row, panel) });
            }
        }
        tile
    }

    /// # Safety
    /// `to` has `R` rows of `P` lines that nothing else is using.
    #[inline(always)]
    pub(crate) unsafe fn store(&self, to: Strided) {
        for row in 0..R {
            for panel in 0..P {
                // SAFETY: guaranteed by the caller.
                self.lanes.store(unsafe { &mut *to.line(row, panel) }, self.sums[row][panel]);
            }
        }
    }

    /// Adds its sums to the lines that `line` gives for each row and panel.
    ///
    /// # Safety
    /// Nothing else is using those lines.
    #[inline(always)]
    pub(crate) unsafe fn add_to(&self, line: impl Fn(usize, usize) -> *mut Line) {
        for row in 0..R {
            for panel in 0..P {
                // SAFETY: guaranteed by the caller.
                let line = unsafe { &mut *line(row, panel) };
                let sum = self.lanes.add(self.lanes.load(line), self.sums[row][panel]);
                self.lanes.store(line, sum);
            }
        }
    }

    /// Adds the products of a vector of bf16 pairs and each row's input pair number `pair` to one panel.
    ///
    /// # Safety
    /// `inputs` has `R` readable rows that reach that pair.
    #[inline(always)]
    pub(crate) unsafe fn add_pairs(&mut self, panel: usize, pairs: L::Vector, inputs: Strided, pair: usize) {
        let lanes = self.lanes;
        for word in (0..L::PAIR_WORDS).rev() {
            let operand = operand(lanes, pairs, word);
            for row in 0..R {
                // SAFETY: guaranteed by the caller.
                let input = lanes.splat(unsafe { *inputs.skip(row, pair * L::PAIR_WORDS + word).start });
                self.sums[row][panel] = lanes.dot(self.sums[row][panel], operand, input);
            }
        }
    }

    /// Multiplies every row's sums in one panel by `factors`.
    #[inline(always)]
    pub(crate) fn scale(&mut self, panel: usize, factors: L::Vector) {
        for row in &mut self.sums {
            row[panel] = self.lanes.mul(row[panel], factors);
        }
    }

    /// Applies [`Lanes::compiler_barrier`] to the sums of one panel.
    #[inline(always)]
    pub(crate) fn compiler_barrier(&mut self, panel: usize) {
        for row in &mut self.sums {
            row[panel] = self.lanes.compiler_barrier(row[panel]);
        }
    }

    /// Does what [`Self::add_pairs`] does to every panel, reading each one's line from `lines`. If `WIDE`
    /// is set, they are the lines that [`widen`] wrote.
    ///
    /// # Safety
    /// The lines are readable, and `inputs` has `R` readable rows that reach pair number `pair`.
    #[inline(always)]
    pub(crate) unsafe fn add_lines<const WIDE: bool>(
        &mut self,
        lines: impl Fn(usize) -> *mut Line,
        inputs: Strided,
        pair: usize,
    ) {
        let lanes = self.lanes;
        for word in (0..L::PAIR_WORDS).rev() {
            let mut operands = [lanes.splat(0.0); P];
            for (panel, to) in operands.iter_mut().enumerate() {
                // SAFETY: guaranteed by the caller.
                let line = lanes.load(unsafe { &*lines(panel).add(if WIDE { word } else { 0 }) });
                *to = if WIDE { line } else { operand(lanes, line, word) };
            }
            // SAFETY: guaranteed by the caller.
            unsafe { self.add_operands(&operands, inputs.skip(0, pair * L::PAIR_WORDS + word)) };
            // The barrier makes the compiler load each line again for its other half, which is cheaper than keeping
            // the line in a register.
            for panel in 0..if WIDE || L::PAIRED { 0 } else { P } {
                self.compiler_barrier(panel);
            }
        }
    }

    /// Does what [`Self::add_lines`] does, for pairs of int8.
    ///
    /// # Safety
    /// As for [`Self::add_lines`].
    #[inline(always)]
    pub(crate) unsafe fn add_int8(
        &mut self,
        pairs: impl Fn(usize) -> *const Int8Pairs,
        inputs: Strided,
        pair: usize,
    ) {
        let lanes = self.lanes;
        for word in (0..L::PAIR_WORDS).rev() {
            let mut operands = [lanes.splat(0.0); P];
            for (panel, to) in operands.iter_mut().enumerate() {
                // SAFETY: guaranteed by the caller.
                *to = lanes.widen_int8(unsafe { &*pairs(panel) }, word);
            }
            // SAFETY: guaranteed by the caller.
            unsafe { self.add_operands(&operands, inputs.skip(0, pair * L::PAIR_WORDS + word)) };
            for panel in 0..P {
                self.compiler_barrier(panel);
            }
        }
    }

    /// Adds the products of each panel's operand and each row's first word of `inputs`.
    ///
    /// # Safety
    /// Those words are readable.
    #[inline(always)]
    unsafe fn add_operands(&mut self, operands: &[L::Vector; P], inputs: Strided) {
        for row in 0..R {
            // SAFETY: guaranteed by the caller.
            let input = self.lanes.splat(unsafe { *inputs.skip(row, 0).start });
            for (sum, operand) in self.sums[row].iter_mut().zip(operands) {
                *sum = self.lanes.dot(*sum, *operand, input);
            }
        }
    }
}

#[inline(always)]
fn operand<L: Lanes>(lanes: L, pairs: L::Vector, word: usize) -> L::Vector {
    match word {
        _ if L::PAIRED => pairs,
        0 => lanes.first_of_pair(pairs),
        _ => lanes.second_of_pair(pairs),
    }
}

/// Writes a vector of bf16 pairs to the first [`Lanes::PAIR_WORDS`] lines of `to`, ready to multiply.
#[inline(always)]
pub(crate) fn widen<L: Lanes>(lanes: L, pairs: L::Vector, to: &mut [Line]) {
    for (word, line) in to[..L::PAIR_WORDS].iter_mut().enumerate() {
        lanes.store(line, operand(lanes, pairs, word));
    }
}

/// Work that is done one tile at a time.
pub(crate) trait Tiled {
    /// The most rows that this work is ever given. Taller tiles are not compiled.
    const MAX_ROWS: usize = TILE_ROWS;
    /// Whether it needs registers for [`Lanes::decode`].
    const DECODES: bool = false;

    /// Computes one tile: `R` rows, and the `P` panels from `panel` on.
    ///
    /// # Safety
    /// The work's pointers cover those rows and panels.
    unsafe fn tile<L: Lanes, const R: usize, const P: usize>(&self, lanes: L, panel: usize);
}

/// Does `work` for `rows` rows of `panels`, in the widest tiles that fit.
///
/// # Safety
/// The work's pointers cover those rows and panels.
#[inline(always)]
pub(crate) unsafe fn for_each_tile<L: Lanes, T: Tiled>(
    lanes: L,
    work: &T,
    rows: usize,
    panels: Range<usize>,
) {
    // SAFETY: guaranteed by the caller.
    unsafe {
        match rows {
            1 => for_each_tile_of_height::<L, T, 1>(lanes, work, panels),
            2 => for_each_tile_of_height::<L, T, 2>(lanes, work, panels),
            3 => for_each_tile_of_height::<L, T, 3>(lanes, work, panels),
            4 => for_each_tile_of_height::<L, T, 4>(lanes, work, panels),
            5 if const { T::MAX_ROWS >= 5 } => for_each_tile_of_height::<L, T, 5>(lanes, work, panels),
            6 if const { T::MAX_ROWS >= 6 } => for_each_tile_of_height::<L, T, 6>(lanes, work, panels),
            _ => unreachable!("a tile of {rows} rows"),
        }
    }
}

const fn widest<L: Lanes, T: Tiled>(rows: usize) -> usize {
    if T::DECODES { L::DECODING_PANELS[rows - 1] } else { L::TILE_PANELS[rows - 1] }
}

#[inline(always)]
unsafe fn for_each_tile_of_height<L: Lanes, T: Tiled, const R: usize>(
    lanes: L,
    work: &T,
    panels: Range<usize>,
) {
    lanes.enter(
        #[inline(always)]
        move || {
            let mut panel = panels.start;
            while panel < panels.end {
                let left = panels.end - panel;
                // SAFETY: guaranteed by the caller of `for_each_tile`.
                unsafe {
                    if const { widest::<L, T>(R) >= 4 } && left >= 4 {
                        work.tile::<L, R, 4>(lanes, panel);
                        panel += 4;
                    } else if const { widest::<L, T>(R) >= 2 } && left >= 2 {
                        work.tile::<L, R, 2>(lanes, panel);
                        panel += 2;
                    } else {
                        work.tile::<L, R, 1>(lanes, panel);
                        panel += 1;
                    }
                }
            }
        },
    );
}

/// Consecutive tiles that all have `height` rows.
#[derive(Clone, Copy)]
pub(crate) struct TileRun {
    pub(crate) height: usize,
    pub(crate) tiles: usize,
}

/// Cuts `rows` into the fewest tiles, with heights that differ by at most one, since a short tile has too few sums
/// to keep the multipliers busy. Returns the taller tiles and then the shorter ones.
#[inline(always)]
pub(crate) fn tile_runs(rows: usize) -> [TileRun; 2] {
    let tiles = rows.div_ceil(TILE_ROWS);
    let height = rows / tiles;
    let taller = rows % tiles;
    [TileRun { height: height + 1, tiles: taller }, TileRun { height, tiles: tiles - taller }]
}

/// The rows of each tile of [`tile_runs`].
#[inline(always)]
pub(crate) fn row_tiles(rows: usize) -> impl ExactSizeIterator<Item = Range<usize>> {
    let [TileRun { tiles: taller, .. }, TileRun { height, tiles: shorter }] = tile_runs(rows);
    let edge = move |tile: usize| tile * height + tile.min(taller);
    (0..taller + shorter).map(move |tile| edge(tile)..edge(tile + 1))
}
