//! What a draft costs and what it is worth, in seconds.

use baton_core::{AttentionCost, AttentionWork, StepCost, StepShape};

use super::{LEAST_GAIN, RoundTrips};
use crate::scheduler::Scheduler;

/// The most drafts in one row.
pub(super) const MOST_DRAFTS: usize = 15;

/// The expected time of the next step, which grows as drafts are added to it.
///
/// A device computes while it reads memory, so a step's time is modelled as the hypotenuse of the two. Drafts are
/// thus nearly free for one stream, and cost a whole token each in a batch that is bound by arithmetic.
///
/// In a mixture of experts, a draft also reads the experts that no other token of the step has chosen. With a
/// recurrent state, a row with drafts writes one more state, and the drafts before a wrong one are computed twice.
#[derive(Clone)]
pub(super) struct DraftCosts {
    cost: StepCost,
    round_trips: RoundTrips,
    /// For each depth, the chance that no row's drafts are right that far.
    unreached: [f64; MOST_DRAFTS],
    tokens: f64,
    /// The seconds of memory traffic.
    memory: f64,
    /// The seconds of arithmetic.
    arithmetic: f64,
    /// The seconds of the step without any drafts.
    pub(super) step: f64,
    /// One row's share of `step`, which is the time of a token without speculation.
    pub(super) token: f64,
}

impl DraftCosts {
    pub(super) fn new(scheduler: &Scheduler, cost: &StepCost, round_trips: RoundTrips) -> Self {
        let mut shape = StepShape::default();
        for (_, runner) in scheduler.runners() {
            cost.add_row(&mut shape, runner.planned, 1, 1);
        }
        let reading = |(part, work): (&AttentionCost, AttentionWork)| part.per_context * work.context as f64;
        let tokens = shape.tokens as f64;
        let memory = cost.weights_seconds(tokens)
            + cost.per_row * shape.rows as f64
            + cost.attention().zip([shape.wide, shape.narrow]).map(reading).sum::<f64>();
        let arithmetic = cost.seconds(&shape) - memory;
        let step = memory.hypot(arithmetic);
        let token = step / tokens.max(1.0);
        Self {
            cost: *cost,
            round_trips,
            unreached: [1.0; MOST_DRAFTS],
            tokens,
            memory,
            arithmetic,
            step,
            token,
        }
    }

    /// The seconds that all drafts together must save, since one row with drafts suspends step-ahead for the whole
    /// batch.
    pub(super) fn least_total_saving(&self) -> f64 {
        self.round_trips.restart + LEAST_GAIN * self.step
    }

    fn arithmetic_at(&self, position: usize) -> f64 {
        let attending = self.cost.attention().map(|part| part.per_pair * position.min(part.reach()) as f64);
        self.cost.per_token + self.cost.per_output + attending.sum::<f64>()
    }

    /// The seconds for reading the experts that one more token brings into the step.
    fn further_experts(&self) -> f64 {
        self.cost.weights_seconds(self.tokens + 1.0) - self.cost.weights_seconds(self.tokens)
    }

    /// The seconds that verifying one more draft adds to the step. If the draft is right, the batch waits for one
    /// more draw, unless another row's drafts were right to the same depth.
    fn verification_seconds(&self, draft: Draft) -> f64 {
        let before = self.memory.hypot(self.arithmetic);
        let memory = self.memory + self.further_memory(draft);
        let computing = memory.hypot(self.arithmetic + self.further_arithmetic(draft)) - before;
        computing + draft.chance * self.unreached[draft.depth] * self.round_trips.redraw
    }

    fn further_memory(&self, draft: Draft) -> f64 {
        // A row's cost is one read and one write of its state.
        let state_write = if draft.depth == 0 { self.cost.per_row / 2.0 } else { 0.0 };
        self.further_experts() + state_write
    }

    fn further_arithmetic(&self, draft: Draft) -> f64 {
        let has_state = self.cost.per_row > 0.0;
        let fed_again = if has_state { draft.depth as f64 * draft.first_wrong } else { 0.0 };
        self.arithmetic_at(draft.position) + fed_again * self.cost.per_token
    }
}

/// One more draft of a row.
#[derive(Clone, Copy)]
struct Draft {
    position: usize,
    /// The number of drafts before it in its row.
    depth: usize,
    /// The chance that this draft and all before it are right.
    chance: f64,
    /// The chance that this draft is the first wrong one.
    first_wrong: f64,
}

/// The expected yield and time of one row, given the drafts that it has so far.
#[derive(Clone, Copy)]
pub(super) struct RowEstimate {
    drafts: usize,
    /// The chance that all its drafts are right.
    chance: f64,
    /// The tokens that the row is expected to yield.
    tokens: f64,
    /// The row's share of the step's time, plus the time spent on its drafts.
    seconds: f64,
}

impl RowEstimate {
    pub(super) fn new(costs: &DraftCosts) -> Self {
        Self { drafts: 0, chance: 1.0, tokens: 1.0, seconds: costs.token }
    }

    /// Accounts for a guessed token that the queued step verifies. The row's drafts are of use only if that guess is
    /// right.
    pub(super) fn assume(&mut self, acceptance: f64) {
        self.chance *= acceptance;
    }

    /// Counts time spent on guessing.
    pub(super) fn spend(&mut self, seconds: f64) {
        self.seconds += seconds;
    }

    /// The seconds that one more draft would save, if it is right with the chance `acceptance`. A token is valued at
    /// the row's time per token so far.
    pub(super) fn saving_of_next_draft(&self, costs: &DraftCosts, position: usize, acceptance: f64) -> f64 {
        if self.drafts == MOST_DRAFTS {
            return 0.0;
        }
        let draft = self.next(position, acceptance);
        draft.chance * self.seconds / self.tokens - costs.verification_seconds(draft)
    }

    fn next(&self, position: usize, acceptance: f64) -> Draft {
        let chance = self.chance * acceptance;
        let first_wrong = self.chance * (1.0 - acceptance);
        Draft { position, depth: self.drafts, chance, first_wrong }
    }

    /// Adds one more draft if that is expected to save time, and says whether it did.
    pub(super) fn try_add_draft(&mut self, costs: &mut DraftCosts, position: usize, acceptance: f64) -> bool {
        let pays = self.saving_of_next_draft(costs, position, acceptance) > 0.0;
        if pays {
            let draft = self.next(position, acceptance);
            self.chance = draft.chance;
            self.tokens += self.chance;
            self.seconds += costs.verification_seconds(draft);
            costs.memory += costs.further_memory(draft);
            costs.tokens += 1.0;
            costs.arithmetic += costs.further_arithmetic(draft);
            costs.unreached[self.drafts] *= 1.0 - self.chance;
            self.drafts += 1;
        }
        pays
    }

    /// The seconds that the row's drafts save, compared with decoding its tokens one at a time.
    pub(super) fn gain(&self, costs: &DraftCosts) -> f64 {
        self.tokens * costs.token - self.seconds
    }
}
