//! What a worker tells routers about its size, speed and load.

use crate::Priority;

/// The fixed sizes of one engine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capacity {
    /// Tokens in a page.
    pub page_tokens: u32,
    /// Pages in the pool.
    pub pages: u32,
    /// The most sequences that run at once, which is also the most rows of logits in a step.
    pub slots: u32,
    /// The most tokens in a step. At least `slots`.
    pub step_tokens: u32,
}

impl Capacity {
    /// The longest sequence that the pool holds.
    pub fn tokens(&self) -> usize {
        self.pages as usize * self.page_tokens as usize
    }
}

/// The amount of work in a step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StepShape {
    /// Tokens that pass through the layers.
    pub tokens: u64,
    /// Rows of logits.
    pub outputs: u64,
    /// Tokens whose keys and values are read: the sum of each row's last position, but for a window.
    pub context: u64,
    /// Pairs of a query and a key.
    pub pairs: u64,
}

impl StepShape {
    /// Adds a row of `tokens` tokens that starts at `position` and wants `outputs` rows of logits.
    #[inline]
    pub fn add_row(&mut self, position: usize, tokens: usize, outputs: usize) {
        self.add_row_within(usize::MAX, position, tokens, outputs);
    }

    /// The same, where a token sees at most `reach` positions, its own included.
    #[inline]
    pub fn add_row_within(&mut self, reach: usize, position: usize, tokens: usize, outputs: usize) {
        let earlier = position.min(reach - 1) as u64;
        // Each token sees one more than the last, until the window is full.
        let (tokens, growing) = (tokens as u64, (reach as u64 - earlier).min(tokens as u64));
        self.tokens += tokens;
        self.outputs += outputs as u64;
        self.context += earlier + tokens;
        self.pairs += tokens * (earlier + growing) - growing * growing.saturating_sub(1) / 2;
    }
}

/// A worker's measured speed: the seconds that a step takes, as a sum over its [`StepShape`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct StepCost {
    /// For reading the weights.
    pub per_step: f64,
    /// For each of [`StepShape::tokens`].
    pub per_token: f64,
    /// For each of [`StepShape::outputs`].
    pub per_output: f64,
    /// For each of [`StepShape::context`].
    pub per_context: f64,
    /// For each of [`StepShape::pairs`].
    pub per_pair: f64,
    /// The most positions that a token sees, sinks included. 0 if it sees all.
    pub window: u32,
}

impl StepCost {
    /// [`Self::window`], as [`StepShape::add_row_within`] takes it.
    #[inline]
    pub fn reach(&self) -> usize {
        if self.window == 0 { usize::MAX } else { self.window as usize }
    }

    /// The seconds that a step of this shape takes.
    #[inline]
    pub fn seconds(&self, shape: &StepShape) -> f64 {
        self.per_step
            + self.per_token * shape.tokens as f64
            + self.per_output * shape.outputs as f64
            + self.per_context * shape.context as f64
            + self.per_pair * shape.pairs as f64
    }

    /// The seconds that computing `tokens` tokens from `position` on adds to the steps that hold them.
    #[inline]
    pub fn prefill_seconds(&self, position: usize, tokens: usize) -> f64 {
        let mut row = StepShape::default();
        row.add_row_within(self.reach(), position, tokens, 0);
        // Routers ask this of every worker for every request, and signed numbers convert fastest.
        let [tokens, context, pairs] = [row.tokens, row.context, row.pairs].map(|count| count as i64 as f64);
        self.per_token * tokens + self.per_context * context + self.per_pair * pairs
    }
}

/// The work that a worker holds in one priority class.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Backlog {
    /// Sequences that hold a slot and pages.
    pub running: u32,
    /// Sequences that wait for a slot, for pages, or for another to compute their prefix.
    pub waiting: u32,
    /// Those of `waiting` that lack a slot or pages.
    pub blocked: u32,
    /// The prefill that both kinds have left, in seconds.
    pub prefill_seconds: f64,
    /// The lengths of the running sequences, summed.
    pub context_tokens: u64,
}

/// A worker's state after a step.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Load {
    /// By [`Priority`], lowest first.
    pub classes: [Backlog; 3],
    /// Pages that a live sequence holds.
    pub used_pages: u32,
    /// Pages that only the prefix cache holds.
    pub cached_pages: u32,
    /// Preemptions since the worker started.
    pub preemptions: u64,
    /// The measured speed.
    pub cost: StepCost,
    /// The seconds to which the engine fills a step when it has prompts to compute.
    pub step_seconds: f64,
}

impl Load {
    /// The steps of prefill that a worker holds, so that it never waits for a router between them.
    const QUEUED_STEPS: f64 = 2.0;

    /// Whether the worker takes another start of this class. Lower classes do not count, since
    /// the start would go ahead of them.
    pub fn has_room(&self, priority: Priority) -> bool {
        let ahead = &self.classes[priority as usize..];
        ahead.iter().all(|class| class.blocked == 0)
            && ahead.iter().map(|class| class.prefill_seconds).sum::<f64>()
                <= Self::QUEUED_STEPS * self.step_seconds
    }

    /// Sequences that hold a slot and pages, in all classes.
    pub fn running(&self) -> u32 {
        self.classes.iter().map(|class| class.running).sum()
    }

    /// Sequences that wait, in all classes.
    pub fn waiting(&self) -> u32 {
        self.classes.iter().map(|class| class.waiting).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_costs_the_keys_that_its_tokens_see() {
        for window in [0, 1, 5, 12, 40] {
            let cost = StepCost { per_pair: 1.0, per_context: 1000.0, window, ..StepCost::default() };
            for (position, tokens) in [(0, 1), (0, 9), (3, 20), (11, 1), (30, 7)] {
                let seen = |position: usize| (position + 1).min(cost.reach());
                let pairs: usize = (position..position + tokens).map(seen).sum();
                let context = seen(position) - 1 + tokens;
                assert_eq!(cost.prefill_seconds(position, tokens), (pairs + 1000 * context) as f64);
            }
        }
    }
}
