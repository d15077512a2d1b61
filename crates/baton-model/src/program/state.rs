//! Where the state of a model's recurrent layers lies in the pages of the pool.
//!
//! A state fills a fixed number of ordinary pages, so it is allocated, cached and copied as keys and values are.
//!
//! Each layer's columns are cut into up to eight equal *shares*, and a rank holds some consecutive shares. A share is
//! stored in *blocks* of 1 KiB, and each page holds the same range of blocks from every share. So a state has the same
//! number of pages for any number of ranks, and a rank's part of a page is one run of the whole page.

use std::ops::Range;

use super::{Op, Program};

/// The unit in which a state is laid out: 256 f32 values.
pub const BLOCK_BYTES: usize = 1024;

/// The most shares, and so the most ranks, of a model with recurrent layers.
const MAX_SHARES: usize = 8;

/// The state of all recurrent layers of one sequence.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct State {
    /// Indexed by [`StateLayerId`](super::StateLayerId), in the order of the operations. Empty for a model without
    /// recurrent layers.
    pub layers: Vec<StateLayer>,
    /// The number of shares on this rank. They divide the rank's columns of every layer equally and in order, into
    /// multiples of 16 columns.
    pub shares: usize,
    /// How many blocks of each share a page holds.
    pub page_blocks: usize,
}

/// What one [`Conv`](super::Conv) or [`Scan`](super::Scan) keeps.
///
/// The device chooses the layout within a share's blocks, but the layout must not depend on the number of ranks.
/// Writing a state must set every byte of its blocks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StateLayer {
    /// The blocks of each share that belong to this layer.
    pub blocks: Range<usize>,
}

/// Where one block of a state lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockPlace {
    /// An index into the state's pages.
    pub page: usize,
    /// In bytes from the start of that page.
    pub offset: usize,
}

impl State {
    /// Cuts the recurrent layers of a program that is not split among ranks into as many shares as they allow.
    pub(super) fn of(program: &Program) -> Self {
        let pieces = |op: &Op| match op {
            Op::Conv(conv) => Some(program[conv.input].width / 16),
            Op::Scan(scan) => Some(program[scan.values].heads()),
            _ => None,
        };
        let common_power = program.ops.iter().filter_map(pieces).map(usize::trailing_zeros).min();
        let Some(common_power) = common_power else { return Self::default() };
        let shares = MAX_SHARES.min(1 << common_power);
        let mut state = Self { shares, ..Self::default() };
        for op in &program.ops {
            let blocks = match op {
                Op::Conv(conv) => (program[conv.input].width / shares).div_ceil(64),
                Op::Scan(scan) => program[scan.values].width / shares / 16 * (scan.key_size / 16),
                _ => continue,
            };
            state.layers.push(StateLayer { blocks: state.blocks()..state.blocks() + blocks });
        }
        state
    }

    /// The number of blocks in one share.
    pub fn blocks(&self) -> usize {
        self.layers.last().map_or(0, |layer| layer.blocks.end)
    }

    /// The pages that one state fills. 0 without recurrent layers.
    pub fn pages(&self) -> usize {
        self.blocks().div_ceil(self.page_blocks.max(1))
    }

    /// How many blocks of each share the page at `index` holds. The last may have fewer than the others.
    pub(super) fn blocks_in_page(&self, index: usize) -> usize {
        self.page_blocks.min(self.blocks() - index * self.page_blocks)
    }

    /// The bytes of one state on this rank.
    pub fn bytes(&self) -> usize {
        self.shares * self.blocks() * BLOCK_BYTES
    }

    /// Finds a block of one of this rank's shares.
    #[inline]
    pub fn place(&self, share: usize, block: usize) -> BlockPlace {
        let within_page = share * self.page_blocks + block % self.page_blocks;
        BlockPlace { page: block / self.page_blocks, offset: within_page * BLOCK_BYTES }
    }

    /// The bytes of a full page that the state uses on this rank.
    pub(super) fn page_bytes(&self) -> usize {
        self.shares * self.page_blocks * BLOCK_BYTES
    }
}
