//! A step as the card sees it: one upload, which the kernels read instead of taking it as arguments.
//! That is what lets a graph replay any step of its size.
//!
//! The upload is: for each distinct window, where its task lists are; the tokens; the page
//! tables; the tasks.

use std::sync::Arc;

use baton_core::Capacity;
use baton_engine::{Input, Step};
use baton_model::{PAGE_TOKENS, Shape};

use crate::Result;
use crate::attention::{AttentionKernel, PerKernel, Planner, Policy, WindowBounds};
use crate::driver::{Address, Gpu};
use crate::kernels::{Kernels, NONE, Task, Token};
use crate::staging::{Staging, words_in};

const SMALLEST_BUCKET: usize = 8;
/// No matmul kernel has shorter tiles at such sizes, so finer buckets would save nothing.
const LARGEST_GAP: usize = 64;
/// A list's start and length.
type List = [u32; 2];

/// The size to which `rows` are padded: by at most a quarter once there are over 32, and by fewer than 64.
/// Matmuls are tuned, and graphs recorded, at these sizes only. The smallest keeps cuBLASLt from its
/// matrix-vector kernels, which add in another order.
pub(crate) fn bucket(rows: usize) -> usize {
    rows.next_multiple_of((rows.next_power_of_two() / 8).clamp(SMALLEST_BUCKET, LARGEST_GAP))
}

/// The sizes to which steps are padded, up to the one that holds `rows`.
pub fn buckets(rows: usize) -> impl Iterator<Item = usize> + Clone {
    std::iter::successors(Some(SMALLEST_BUCKET), move |&last| (last < rows).then(|| bucket(last + 1)))
}

/// All that a forward pass's launches depend on.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Extent {
    /// A bucket.
    pub(crate) tokens: usize,
    /// A bucket, or 0.
    pub(crate) outputs: usize,
    pub(crate) attention_blocks: PerKernel<usize>,
}

impl Extent {
    pub(crate) fn launches(&self, kernel: AttentionKernel) -> bool {
        self.attention_blocks[kernel as usize] > 0
    }
}

pub(crate) struct StepUpload {
    staging: Staging,
    planner: Planner,
    /// The layers' windows, each once.
    windows: Vec<WindowBounds>,
}

impl StepUpload {
    pub(crate) fn new(gpu: &Arc<Gpu>, kernels: &Kernels, shape: &Shape, capacity: Capacity) -> Result<Self> {
        let mut windows: Vec<WindowBounds> = shape.windows.iter().map(|&window| window.into()).collect();
        windows.sort_by_key(|window| (window.span, window.sinks));
        windows.dedup();
        let planner = Planner::new(shape, gpu.card.multiprocessors, kernels.occupancy);
        let tokens = bucket(capacity.step_tokens as usize);
        let words = tokens * words_in::<Token>()
            + capacity.slots as usize * shape.context.div_ceil(PAGE_TOKENS)
            + windows.len()
                * (words_in::<PerKernel<List>>() + planner.most_tasks(tokens) * words_in::<Task>());
        Ok(Self { staging: Staging::new(gpu, words)?, planner, windows })
    }

    pub(crate) fn planner(&self) -> &Planner {
        &self.planner
    }

    pub(crate) fn start(&self) -> Address {
        self.staging.at(0)
    }

    pub(crate) fn tokens(&self) -> Address {
        self.staging.at(self.windows.len() * words_in::<PerKernel<List>>())
    }

    pub(crate) fn list(&self, window: WindowBounds, kernel: AttentionKernel) -> Address {
        let earlier = self.windows.iter().take_while(|&&other| other != window).count();
        self.staging.at(earlier * words_in::<PerKernel<List>>() + kernel as usize * words_in::<List>())
    }

    pub(crate) fn send(&mut self, step: &Step, policy: Policy) -> Result<Extent> {
        let Self { staging, planner, windows } = self;
        staging.send(|words| {
            words.extend::<PerKernel<List>>(windows.len());
            let tokens = bucket(step.inputs.len());
            describe_tokens(step, words.extend(tokens));
            let pages = words.len() as u32;
            for (word, page) in words.extend(step.pages.len()).iter_mut().zip(&step.pages) {
                *word = page.0;
            }

            let mut attention_blocks = PerKernel::default();
            for (index, &window) in windows.iter().enumerate() {
                for (kernel, tasks) in planner.plan(step, window, policy, pages).iter().enumerate() {
                    let list = [words.len() as u32, tasks.len() as u32];
                    words.get::<PerKernel<List>>(0, windows.len())[index][kernel] = list;
                    words.extend(tasks.len()).copy_from_slice(tasks);
                    attention_blocks[kernel] = tasks.len().max(attention_blocks[kernel]);
                }
            }
            Extent { tokens, outputs: bucket(step.outputs.len()), attention_blocks }
        })
    }
}

fn describe_tokens(step: &Step, tokens: &mut [Token]) {
    tokens.fill(Token { id: NONE, slot: NONE, position: 0, page: NONE, output: NONE, state: NONE });
    for row in &step.rows {
        for (index, position) in row.inputs.clone().zip(row.position as usize..) {
            let token = &mut tokens[index as usize];
            match step.inputs[index as usize] {
                Input::Token(id) => token.id = id.0 as i32,
                Input::Slot(slot) => token.slot = slot.0 as i32,
            }
            token.position = position as i32;
            token.page = step.pages[row.pages.start as usize + position / PAGE_TOKENS].0 as i32;
        }
    }
    for (&index, output) in step.outputs.iter().zip(0..) {
        tokens[index as usize].output = output;
    }
    for (&index, state) in step.hidden.iter().zip(0..) {
        tokens[index as usize].state = state;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_size_has_a_listed_bucket_that_wastes_little() {
        assert_eq!(bucket(0), 0);
        assert_eq!(buckets(100).collect::<Vec<_>>(), [8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112]);
        for rows in 1..5000 {
            assert_eq!(buckets(rows).last(), Some(bucket(rows)));
            assert!((rows..rows + (rows / 4 + 1).clamp(8, 64)).contains(&bucket(rows)), "{rows}");
        }
    }
}
