//! One token's pass over a tile: all rows of a few columns of a scan's state.
//!
//! Here a block of the state is sixteen rows of sixteen columns, with a line for each row. A lane owns one column.
//! It keeps separate sums for the even and the odd rows, so that the processor can overlap their additions.

use baton_model::program::Scan;

use super::states::{Block, prefetch_block};
use crate::CpuError;
use crate::lanes::{LANES, Lanes, Line, lines_mut};
use crate::memory::Buffer;

/// The most panels of sixteen columns in a tile.
pub(super) const MAX_PANELS: usize = 2;
const MAX_BLOCKS: usize = Scan::MAX_KEY_SIZE / LANES;

/// Where each block of a tile of `P` panels lies, from the first rows down.
pub(super) type Blocks<const P: usize> = [[*mut Block; P]; MAX_BLOCKS];

/// One thread's copy of a tile, which holds the state between a row's tokens. It stays in the first-level cache.
pub(crate) struct ScanScratch(Buffer);

impl ScanScratch {
    pub(crate) fn new() -> Result<Self, CpuError> {
        Ok(Self(Buffer::new(MAX_BLOCKS * MAX_PANELS * size_of::<Block>() / 4)?))
    }

    #[inline(always)]
    pub(super) fn blocks<const P: usize>(&mut self) -> Blocks<P> {
        const { assert!(P <= MAX_PANELS) };
        let start = lines_mut(&mut self.0).as_mut_ptr().cast::<Block>();
        std::array::from_fn(|block| std::array::from_fn(|panel| start.wrapping_add(block * P + panel)))
    }
}

/// The products of one vector with each panel of a tile.
#[derive(Clone, Copy)]
struct Sums<L: Lanes, const P: usize>([[L::Vector; P]; 2]);

impl<L: Lanes, const P: usize> Sums<L, P> {
    #[inline(always)]
    fn zero(lanes: L) -> Self {
        Self([[lanes.splat(0.0); P]; 2])
    }

    #[inline(always)]
    fn add(&mut self, lanes: L, parity: usize, factor: f32, row: &[L::Vector; P]) {
        for (sum, values) in self.0[parity].iter_mut().zip(row) {
            *sum = lanes.mul_then_add(lanes.splat(factor), *values, *sum);
        }
    }

    #[inline(always)]
    fn total(self, lanes: L) -> [L::Vector; P] {
        let [mut even, odd] = self.0;
        for (even, odd) in even.iter_mut().zip(odd) {
            *even = lanes.add(*even, odd);
        }
        even
    }
}

/// # Safety
/// The blocks are readable.
#[inline(always)]
unsafe fn load_row<L: Lanes, const P: usize>(
    lanes: L,
    blocks: [*mut Block; P],
    row: usize,
) -> [L::Vector; P] {
    let mut values = [lanes.splat(0.0); P];
    for (values, block) in values.iter_mut().zip(blocks) {
        // SAFETY: guaranteed by the caller.
        *values = lanes.load(unsafe { &(*block)[row] });
    }
    values
}

/// Multiplies `key` by a tile of the state. It gives the same bits as [`Update::apply`] does for its next key.
///
/// # Safety
/// `tile` has a readable block for each line of the key.
#[inline(always)]
pub(super) unsafe fn multiply_key<L: Lanes, const P: usize>(
    lanes: L,
    tile: &Blocks<P>,
    key: &[Line],
) -> [L::Vector; P] {
    let mut sums = Sums::<L, P>::zero(lanes);
    for (blocks, key) in tile.iter().zip(key) {
        for pair in 0..LANES / 2 {
            for parity in 0..2 {
                let row = 2 * pair + parity;
                // SAFETY: guaranteed by the caller.
                sums.add(lanes, parity, key[row], &unsafe { load_row(lanes, *blocks, row) });
            }
        }
    }
    sums.total(lanes)
}

/// How one token changes a tile: `S = decay S + key × change`.
pub(super) struct Update<'a, L: Lanes, const P: usize> {
    pub(super) decays: [L::Vector; P],
    pub(super) changes: [L::Vector; P],
    pub(super) key: &'a [Line],
    pub(super) query: &'a [Line],
    /// The next token's key. The delta rule needs its product with the new state, and computing that now saves a
    /// pass over the tile.
    pub(super) next_key: &'a [Line],
}

/// The products of the new state with an [`Update`]'s query and next key.
pub(super) struct Readout<L: Lanes, const P: usize> {
    pub(super) of_query: [L::Vector; P],
    /// Zeros, unless the rule is the delta rule.
    pub(super) of_next_key: [L::Vector; P],
}

impl<L: Lanes, const P: usize> Update<'_, L, P> {
    /// Reads the tile at `from`, and writes the updated tile to `to`, which may be the same place. Meanwhile it
    /// prefetches the tiles in `ahead`.
    ///
    /// # Safety
    /// Both have a block for each line of the key. No other thread writes `from`, or uses `to`.
    #[inline(always)]
    pub(super) unsafe fn apply<const DELTA: bool>(
        &self,
        lanes: L,
        from: &Blocks<P>,
        to: &Blocks<P>,
        ahead: &[Blocks<P>],
    ) -> Readout<L, P> {
        let mut of_query = Sums::<L, P>::zero(lanes);
        let mut of_next_key = Sums::<L, P>::zero(lanes);
        for (block, key) in self.key.iter().enumerate() {
            for tile in ahead {
                tile[block].iter().for_each(|block| prefetch_block(*block));
            }
            let query = &self.query[block];
            let next_key = &self.next_key[block];
            let from = from[block];
            let to = to[block];
            for pair in 0..LANES / 2 {
                for parity in 0..2 {
                    let row = 2 * pair + parity;
                    // SAFETY: guaranteed by the caller.
                    let mut values = unsafe { load_row(lanes, from, row) };
                    let key = lanes.splat(key[row]);
                    for panel in 0..P {
                        let added = lanes.mul(key, self.changes[panel]);
                        values[panel] = lanes.mul_then_add(values[panel], self.decays[panel], added);
                        // SAFETY: guaranteed by the caller.
                        lanes.store(unsafe { &mut (*to[panel])[row] }, values[panel]);
                    }
                    of_query.add(lanes, parity, query[row], &values);
                    if DELTA {
                        of_next_key.add(lanes, parity, next_key[row], &values);
                    }
                }
            }
        }
        Readout { of_query: of_query.total(lanes), of_next_key: of_next_key.total(lanes) }
    }
}
