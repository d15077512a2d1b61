//! What a draft costs and what it is worth, in seconds.

use baton_core::{AttentionCost, AttentionWork, StepCost, StepShape};

use super::{LEAST_GAIN, RoundTrips};
use crate::scheduler::Scheduler;

/// The most drafts in one row.
pub(super) const MOST_DRAFTS: usize = 15;

/// The next step, as drafts are added to it.
///
/// Arithmetic hides behind memory traffic until it is about as long, so drafts are nearly free for
/// one stream and cost a whole token each in a batch that is bound by arithmetic. In a mixture of
/// experts a draft also adds memory traffic, for the experts that no other token of the step has chosen. With a recurrent
/// state, a row with drafts writes one more state, and the drafts before a wrong one are computed twice.
#[derive(Clone)]
pub(super) struct Prices {
    cost: StepCost,
    round_trips: RoundTrips,
    /// For each depth, the chance that no row's drafts are right that far.
    unreached: [f64; MOST_DRAFTS],
    tokens: f64,
    memory: f64,
    arithmetic: f64,
    /// The step with no drafts.
    pub(super) step: f64,
    /// One row's share of that.
    pub(super) token: f64,
}

impl Prices {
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

    /// What all drafts together must save, since one drafting row ends step-ahead for the whole batch.
    pub(super) fn leaving_the_pipeline(&self) -> f64 {
        self.round_trips.restart + LEAST_GAIN * self.step
    }

    fn arithmetic_at(&self, position: usize) -> f64 {
        let attending = self.cost.attention().map(|part| part.per_pair * position.min(part.reach()) as f64);
        self.cost.per_token + self.cost.per_output + attending.sum::<f64>()
    }

    /// The reading of the experts that one more token brings into the step.
    fn further_experts(&self) -> f64 {
        self.cost.weights_seconds(self.tokens + 1.0) - self.cost.weights_seconds(self.tokens)
    }

    /// What checking one more draft adds to the step. If it is right, the batch waits for one more draw, unless
    /// another row's drafts were right to the same depth.
    fn check(&self, draft: Draft) -> f64 {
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
    /// The row's drafts before it.
    depth: usize,
    /// The chance that it and all those are right.
    chance: f64,
    /// The chance that all those are right and it is not.
    first_wrong: f64,
}

/// One row's drafts so far.
#[derive(Clone, Copy)]
pub(super) struct Bet {
    drafts: usize,
    /// The chance that all of them are right.
    chance: f64,
    /// The tokens that the row is expected to yield, and the time that it takes.
    tokens: f64,
    seconds: f64,
}

impl Bet {
    pub(super) fn new(prices: &Prices) -> Self {
        Self { drafts: 0, chance: 1.0, tokens: 1.0, seconds: prices.token }
    }

    /// Counts a guess that must be right for the drafts to be, but that another step checks.
    pub(super) fn assume(&mut self, odds: f64) {
        self.chance *= odds;
    }

    /// Counts time spent on guessing.
    pub(super) fn spend(&mut self, seconds: f64) {
        self.seconds += seconds;
    }

    /// What one more draft with these odds would save, at the row's rate so far.
    pub(super) fn margin(&self, prices: &Prices, position: usize, odds: f64) -> f64 {
        if self.drafts == MOST_DRAFTS {
            return 0.0;
        }
        let draft = self.next(position, odds);
        draft.chance * self.seconds / self.tokens - prices.check(draft)
    }

    fn next(&self, position: usize, odds: f64) -> Draft {
        let (chance, first_wrong) = (self.chance * odds, self.chance * (1.0 - odds));
        Draft { position, depth: self.drafts, chance, first_wrong }
    }

    /// Adds that draft if it saves time.
    pub(super) fn raise(&mut self, prices: &mut Prices, position: usize, odds: f64) -> bool {
        let pays = self.margin(prices, position, odds) > 0.0;
        if pays {
            let draft = self.next(position, odds);
            self.chance = draft.chance;
            self.tokens += self.chance;
            self.seconds += prices.check(draft);
            prices.memory += prices.further_memory(draft);
            prices.tokens += 1.0;
            prices.arithmetic += prices.further_arithmetic(draft);
            prices.unreached[self.drafts] *= 1.0 - self.chance;
            self.drafts += 1;
        }
        pays
    }

    /// The seconds saved against decoding those tokens one at a time.
    pub(super) fn gain(&self, prices: &Prices) -> f64 {
        self.tokens * prices.token - self.seconds
    }
}

/// Moves the odds of a kind of guess towards what became of one.
pub(super) fn learn(odds: &mut f64, was_right: bool) {
    const RATE: f64 = 0.08;
    *odds += RATE * (f64::from(u8::from(was_right)) - *odds);
}
