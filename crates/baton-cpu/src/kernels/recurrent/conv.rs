//! The short causal convolution.
//!
//! One block of its state holds 64 columns of the last three inputs, the oldest first. The rest of the block is
//! zeros.

use baton_model::program::CONV_TAPS;

use super::PREFETCH_TOKENS;
use super::states::{Block, BlockIndex, StateRow, States, prefetch_block};
use crate::kernels::Threads;
use crate::kernels::activations::times_sigmoid;
use crate::kernels::rows::{Rows, Writer};
use crate::lanes::{LANES, Lanes, Line, lines, prefetch_near};

/// The panels of sixteen columns in one block of the state.
const BLOCK_PANELS: usize = 4;
/// The earlier inputs that a state keeps.
const HISTORY: usize = CONV_TAPS - 1;
/// The blocks that a thread takes at once.
const GRAIN: usize = 8;

/// One [`Conv`](baton_model::program::Conv) in one step.
pub(crate) struct Convolution<'a> {
    pub(crate) input: Rows<'a>,
    pub(crate) weights: &'a [f32],
    pub(crate) bias: Option<&'a [f32]>,
    pub(crate) states: States<'a>,
}

/// One row of the step, and the columns that one block of its state covers.
struct Task<'a> {
    row: &'a StateRow,
    index: BlockIndex,
    first_panel: usize,
    panels: usize,
}

impl Convolution<'_> {
    pub(crate) fn run<L: Lanes>(&self, lanes: L, threads: &mut Threads, to: &Writer<'_>) {
        let States { layout, layer, .. } = self.states;
        assert_eq!(layer.blocks.len(), self.share_panels().div_ceil(BLOCK_PANELS));
        let tasks = self.states.rows().len() * layout.shares * layer.blocks.len();
        threads.run(tasks, GRAIN, &|_, claim| {
            lanes.enter(
                #[inline(always)]
                || {
                    for number in claim {
                        if number + 1 < tasks {
                            self.prefetch(&self.task(number + 1));
                        }
                        // SAFETY: the pool gives each task to one thread.
                        unsafe { self.convolve(lanes, &self.task(number), to) };
                    }
                },
            );
        });
    }

    #[inline(always)]
    fn share_panels(&self) -> usize {
        self.input.width / LANES / self.states.layout.shares
    }

    #[inline(always)]
    fn task(&self, number: usize) -> Task<'_> {
        let shares = self.states.layout.shares;
        let blocks = self.states.layer.blocks.len();
        let index = BlockIndex { share: number / blocks % shares, block: number % blocks };
        let share_panels = self.share_panels();
        let within_share = index.block * BLOCK_PANELS;
        Task {
            row: &self.states.rows()[number / (shares * blocks)],
            index,
            first_panel: index.share * share_panels + within_share,
            panels: BLOCK_PANELS.min(share_panels - within_share),
        }
    }

    #[inline(always)]
    fn prefetch(&self, task: &Task<'_>) {
        prefetch_block(self.states.locate(task.row.read, task.index));
        for write in self.states.writes(task.row) {
            prefetch_block(self.states.locate(Some(write.state), task.index));
        }
    }

    /// # Safety
    /// No other thread does the same task.
    #[inline(always)]
    unsafe fn convolve<L: Lanes>(&self, lanes: L, task: &Task<'_>, to: &Writer<'_>) {
        let Task { row, index, first_panel, panels } = *task;
        // The history is copied, since the row may overwrite the state that it reads.
        // SAFETY: `StateTable::begin` has checked that no other row writes this state.
        let history: Block = unsafe { *self.states.locate(row.read, index) };
        // Places count the inputs of the history first, and then those of the row.
        let input = |place: usize| match place.checked_sub(HISTORY) {
            Some(token) => &self.input.lines(row.tokens.start + token)[first_panel..][..panels],
            None => &history[place * BLOCK_PANELS..][..panels],
        };
        let of_task = |values| &lines(values)[first_panel..][..panels];
        let weights: [&[Line]; CONV_TAPS] =
            std::array::from_fn(|tap| of_task(&self.weights[tap * self.input.width..]));
        let bias = self.bias.map(of_task);

        let mut window = [input(0), input(0), input(1), input(2)];
        for (place, token) in (HISTORY..).zip(row.tokens.clone()) {
            window = [window[1], window[2], window[3], input(place)];
            for panel in 0..panels {
                let column = (first_panel + panel) * LANES;
                prefetch_near(self.input.address(token + 2 * PREFETCH_TOKENS, column));
                to.prefetch::<L>(token + 2 * PREFETCH_TOKENS, column);
                let mut sum = lanes.splat(0.0);
                if let Some(bias) = bias {
                    sum = lanes.load(&bias[panel]);
                }
                for tap in 0..CONV_TAPS {
                    sum = lanes.mul_then_add(
                        lanes.load(&window[tap][panel]),
                        lanes.load(&weights[tap][panel]),
                        sum,
                    );
                }
                // SAFETY: guaranteed by the caller.
                unsafe { to.write(lanes, token, column, times_sigmoid(lanes, sum, 1.0, sum)) };
            }
        }

        for write in self.states.writes(row) {
            let mut block: Block = [[0.0; LANES]; _];
            for age in 0..HISTORY {
                block[age * BLOCK_PANELS..][..panels].copy_from_slice(input(write.tokens as usize + age));
            }
            // SAFETY: no other row uses this state, and no other task of this row has this block.
            unsafe { self.states.locate(Some(write.state), index).write(block) };
        }
    }
}
