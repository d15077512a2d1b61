//! Cuts one matrix product into tasks.

use super::UNIT_PANELS;
use crate::lanes::{LANES, TILE_ROWS};

/// The size of task that suits one kernel.
#[derive(Clone, Copy)]
pub(super) struct TaskLimits {
    pub(super) max_rows: usize,
    /// A band's rows are a multiple of this, except in the last band.
    pub(super) tile_rows: usize,
    pub(super) max_units: usize,
}

/// How a product is cut into tasks. A task is one band of rows times one unit of the matrix.
#[derive(Clone, Copy)]
pub(super) struct Tiling {
    pub(super) rows: usize,
    pub(super) band_rows: usize,
    pub(super) outputs: usize,
    pub(super) units: usize,
    /// The most units that one call of the kernel takes. Each row of the kernel's sums has room for that many.
    pub(super) max_units: usize,
}

impl Tiling {
    pub(super) fn new(limits: TaskLimits, outputs: usize, rows: usize, threads: usize) -> Self {
        let TaskLimits { max_rows, tile_rows, max_units } = limits;
        let units = outputs.div_ceil(UNIT_PANELS * LANES);
        // A narrow matrix has too few units for many threads, so its rows are cut finer.
        let bands_to_share = (2 * threads).div_ceil(units).min(rows / (4 * TILE_ROWS));
        let bands = rows.div_ceil(max_rows).max(bands_to_share);
        Self { rows, band_rows: rows.div_ceil(bands).next_multiple_of(tile_rows), outputs, units, max_units }
    }

    pub(super) fn tasks(self) -> usize {
        self.rows.div_ceil(self.band_rows) * self.units
    }

    /// How many of a job's `tasks` a thread takes at once.
    pub(super) fn grain(self, tasks: usize, threads: usize) -> usize {
        if tasks >= 2 * threads { self.max_units } else { 1 }
    }
}
