//! The updates that LoRA adapters add to a matmul.
//!
//! An update has two matrices, `down` (`lora_A`) and `up` (`lora_B`). Before the base matmul, one job multiplies
//! each adapter's rows by its `down`, which gives *narrow* rows as wide as the LoRA rank. The base matmul's own
//! tasks then multiply the narrow rows by `up`, and add the results to their finished sums. Fusion therefore works
//! as it does without adapters, and the sums of other rows are never touched.
//!
//! In this module a *rank* is a LoRA rank, and is counted in *units* of [`RANK_UNIT`]. A *product* is a
//! multiplication by one base matrix: a whole matmul, or one expert's or head's part of it.

mod down;
mod slots;
mod up;
mod weights;

use std::ops::Range;

use baton_core::AdapterSlot;
use baton_model::Program;
use baton_model::program::{BufferId, MAX_ADAPTER_RANK, RANK_UNIT};

use self::down::ReadRow;
pub(crate) use self::slots::Adapters;
pub(super) use self::up::{NarrowRows, TaskSums};
use crate::CpuError;
use crate::batch::{AdaptedRow, Batch};
use crate::kernels::Threads;
use crate::lanes::{Lanes, Line, TILE_ROWS};
use crate::memory::Buffer;

/// The rows that share both a base matrix and an adapter. There is a group only if the adapter updates that matrix.
struct Group {
    slot: AdapterSlot,
    product: usize,
    /// Indices into [`LowRankSpace::rows`].
    rows: Range<usize>,
    /// The sum of the ranks of all its updates, in units.
    units: usize,
    /// Where its narrow rows start in [`LowRankSpace::narrow`], in units.
    first_unit: usize,
    /// The number of its first task in the `down` job, counted over all groups.
    first_task: usize,
    /// Indices into [`LowRankSpace::updates`].
    updates: Range<usize>,
    /// The adapter's `down` weights for the next product, which this product prefetches.
    next_down: Lines,
}

/// One update of a group. Every task of the base matmul scans all updates, so they are kept in one compact list.
struct GroupUpdate {
    up: Lines,
    /// See [`Update::panels`](weights::Update::panels).
    panels: Range<usize>,
    /// The group's rows, as indices into [`LowRankSpace::rows`].
    rows: Range<usize>,
    /// The update's rank, in units. `first_unit` is where its narrow rows start.
    units: usize,
    first_unit: usize,
}

/// The rows of one operation that have adapters. It keeps its memory from one operation to the next.
pub(crate) struct LowRankSpace {
    /// Sorted, so the rows of a group follow one another.
    rows: Vec<AdaptedRow>,
    groups: Vec<Group>,
    updates: Vec<GroupUpdate>,
    /// The narrow rows, in the form of matmul inputs. A group stores the first unit of all its rows, then the
    /// second, and so on.
    narrow: Buffer,
}

/// A slice of an adapter's weights, as a raw pointer. The lists that hold these are reused across steps, so they
/// cannot hold references.
#[derive(Clone, Copy)]
struct Lines {
    start: *const Line,
    count: usize,
}

// SAFETY: an adapter's weights never change, and these are read only while it is borrowed.
unsafe impl Send for Lines {}
// SAFETY: as above.
unsafe impl Sync for Lines {}

impl From<&[Line]> for Lines {
    fn from(lines: &[Line]) -> Self {
        Self { start: lines.as_ptr(), count: lines.len() }
    }
}

impl LowRankSpace {
    /// Room for steps of `tokens`.
    pub(crate) fn new(program: &Program, tokens: usize) -> Result<Self, CpuError> {
        let narrow = Buffer::new(tokens * Self::token_words(program))?;
        Ok(Self { rows: Vec::new(), groups: Vec::new(), updates: Vec::new(), narrow })
    }

    /// The most words that one token's narrow rows take in any operation.
    pub(crate) fn token_words(program: &Program) -> usize {
        if program.adapter_slots.count == 0 {
            return 0;
        }
        let narrow_rows = |op| {
            let targets = program.targets_of(op).into_iter().filter(|shape| shape.target.index == 0);
            let of_token = targets.map(|shape| {
                let output = &program[shape.target.output];
                output.rows_per_token * output.width / shape.outputs
            });
            of_token.sum::<usize>()
        };
        program.ops.iter().map(narrow_rows).max().unwrap_or(0) * MAX_ADAPTER_RANK
    }

    /// Cuts `rows` into groups, and leaves out those whose adapter has no update for their product.
    fn sort(&mut self, adapters: &Adapters, first_product: usize, rows: impl Iterator<Item = AdaptedRow>) {
        self.rows.clear();
        self.rows.extend(rows);
        self.rows.sort_unstable();
        self.groups.clear();
        self.updates.clear();
        let mut next_row = 0;
        let mut first_unit = 0;
        for members in self.rows.chunk_by(|a, b| (a.matrix, a.slot) == (b.matrix, b.slot)) {
            let slot = members[0].slot;
            let product = first_product + members[0].matrix as usize;
            let rows = next_row..next_row + members.len();
            next_row = rows.end;
            let adapter = &adapters[slot];
            let first_update = self.updates.len();
            let Some(last) = adapter.updates(product).last() else { continue };
            self.updates.extend(adapter.updates(product).iter().map(|update| GroupUpdate {
                up: adapter.up(update).into(),
                panels: update.panels.clone(),
                rows: rows.clone(),
                units: update.units.len(),
                first_unit: first_unit + update.units.start * rows.len(),
            }));
            self.groups.push(Group {
                slot,
                product,
                rows,
                units: last.units.end,
                first_unit,
                first_task: 0,
                updates: first_update..self.updates.len(),
                next_down: adapter.down(product + 1).into(),
            });
            first_unit += members.len() * last.units.end;
        }
        assert!(first_unit * RANK_UNIT <= self.narrow.len());
    }
}

impl Group {
    fn row_tiles(&self) -> usize {
        self.rows.len().div_ceil(TILE_ROWS)
    }
}

/// What one operation needs to apply the adapters of the current step.
pub(crate) struct AdapterContext<'a> {
    adapters: &'a Adapters,
    pub(super) batch: &'a Batch,
    /// The number of the operation's first product.
    first_product: usize,
    space: &'a mut LowRankSpace,
}

impl<'a> AdapterContext<'a> {
    /// Prepares for the operation that writes `output`. Returns `None` if no live token has an adapter.
    pub(crate) fn new(
        adapters: &'a Adapters,
        batch: &'a Batch,
        output: BufferId,
        space: &'a mut LowRankSpace,
    ) -> Option<Self> {
        (!batch.adapted.is_empty()).then(|| Self {
            adapters,
            batch,
            first_product: adapters.first_product(output),
            space,
        })
    }

    /// Multiplies `rows`, each of `width` inputs, by their adapters' `down` matrices. Returns `None` if no adapter
    /// updates any of them.
    pub(super) fn multiply_down<L: Lanes>(
        self,
        lanes: L,
        threads: &mut Threads,
        rows: impl Iterator<Item = AdaptedRow>,
        width: usize,
        read_row: &ReadRow<'_>,
    ) -> Option<NarrowRows<'a>> {
        let Self { adapters, first_product, space, .. } = self;
        space.sort(adapters, first_product, rows);
        if space.groups.is_empty() {
            return None;
        }
        down::multiply(lanes, threads, adapters, space, width, read_row);
        // SAFETY: the result borrows the adapters.
        Some(unsafe { NarrowRows::new(space) })
    }
}
