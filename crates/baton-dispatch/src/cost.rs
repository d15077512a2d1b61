//! What it would cost, in seconds, to run one request on one worker.
//!
//! The cost is the time to the request's first token, plus the time that it takes from others:
//! each second of its work delays every stream beside it, and each second of its prefill also delays
//! the requests behind it. So a cached prefix is worth little on a quiet fleet, where load spreads,
//! and much on a busy one.

use baton_core::{Backlog, Capacity, Load, Priority, StepCost};

use crate::footprint::Footprint;

/// The least of a step that an engine leaves to prefill, however much it has to decode.
const LEAST_PREFILL_SHARE: f64 = 0.25;

/// A request's size, and the state of its fleet.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Demand {
    pub(crate) priority: Priority,
    pub(crate) prompt_tokens: u32,
    pub(crate) cacheable_tokens: u32,
    pub(crate) sequences: u32,
    /// The output so far, over all sequences, which a worker has to compute again.
    pub(crate) given_tokens: u32,
    /// The tokens that each sequence is expected to add.
    pub(crate) output_tokens: f64,
    /// The mean output of this model's generations, which tells how soon a worker frees pages.
    pub(crate) usual_output_tokens: f64,
    /// Running sequences for each worker.
    pub(crate) mean_running: f64,
    /// The requests of its class that wait behind it, for each worker. Those that a plan has held
    /// back are ahead of it, so the end of a long line spills over to cold workers.
    pub(crate) mean_queued: f64,
}

/// What a request would take of a worker.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Claim {
    pub(crate) sequences: u32,
    pub(crate) pages: u32,
    /// The tokens that its sequences attend to in the widest cache groups, summed.
    pub(crate) context_tokens: f64,
    pub(crate) prefill_seconds: f64,
}

impl Claim {
    pub(crate) fn add(&mut self, other: Self) {
        self.sequences += other.sequences;
        self.pages = self.pages.saturating_add(other.pages);
        self.context_tokens += other.context_tokens;
        self.prefill_seconds += other.prefill_seconds;
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Estimate {
    pub(crate) cached_tokens: u32,
    pub(crate) claim: Claim,
    /// Whether the worker can start it now.
    pub(crate) ready: bool,
    pub(crate) first_token: f64,
    pub(crate) cost: f64,
}

/// A worker's load, digested once for each report, as every placement reads it for every worker.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Outlook {
    capacity: Capacity,
    footprint: Footprint,
    /// The most positions that one token attends to.
    reach: f64,
    cost: StepCost,
    pub(crate) running: f64,
    /// A step that only decodes what runs now.
    decode_step: f64,
    /// The part of a step with prefill that is not the prefill's own work: those decodes, and reading all weights.
    shared_step: f64,
    /// How much longer prefill takes for that part.
    stretch: f64,
    classes: [Ahead; 3],
}

/// What a request of one class finds in its way. Lower classes give way, so they do not count.
#[derive(Clone, Copy, Debug)]
struct Ahead {
    has_room: bool,
    prefill_seconds: f32,
    pages: f32,
    slots: f32,
}

impl Outlook {
    pub(crate) fn new(capacity: Capacity, footprint: Footprint, load: &Load) -> Self {
        let running: u64 = load.classes.iter().map(|class| u64::from(class.running)).sum();
        let context = load.classes.iter().fold(0, |sum, class| class.context_tokens.saturating_add(sum));
        let decoding = load.cost.decode_seconds(running as f64, context as f64);
        let decode_step = load.cost.weights_seconds(running as f64) + decoding;
        let shared_step = load.cost.all_weights_seconds() + decoding;
        let pages_of = |class: &Backlog| {
            let entries =
                u32::try_from(class.context_tokens / u64::from(capacity.page_tokens)).unwrap_or(u32::MAX);
            footprint.pages(entries, class.running) as f32
        };
        let ahead = |priority: Priority| {
            let (lower, staying) = load.classes.split_at(priority as usize);
            let lower_pages: f32 = lower.iter().map(pages_of).sum();
            Ahead {
                has_room: load.has_room(priority),
                prefill_seconds: staying.iter().map(|class| class.prefill_seconds as f32).sum(),
                pages: (load.used_pages as f32 - lower_pages).max(0.0),
                slots: staying.iter().map(|class| class.running as f32 + class.waiting as f32).sum(),
            }
        };
        let held_positions = f64::from(footprint.most_seen_entries()) * f64::from(capacity.page_tokens);
        Self {
            capacity,
            footprint,
            reach: held_positions.min(load.cost.wide.reach() as f64),
            cost: load.cost,
            running: running as f64,
            decode_step,
            shared_step,
            stretch: 1.0 / (1.0 - shared_step / load.step_seconds).max(LEAST_PREFILL_SHARE),
            classes: Priority::ALL.map(ahead),
        }
    }

    pub(crate) fn has_room(&self, priority: Priority) -> bool {
        self.classes[priority as usize].has_room
    }

    /// `reserved` is what earlier requests wait to take, and `open` says that nothing else is in the way.
    #[inline]
    pub(crate) fn estimate(
        &self,
        demand: &Demand,
        cached_pages: u32,
        reserved: Claim,
        open: bool,
    ) -> Estimate {
        let (cost, page_tokens) = (&self.cost, self.capacity.page_tokens);
        let cached_tokens = cached_pages.saturating_mul(page_tokens).min(demand.cacheable_tokens);
        let new_tokens = (demand.prompt_tokens - cached_tokens).saturating_add(demand.given_tokens);
        let sequences = f64::from(demand.sequences);
        let context_tokens = sequences * f64::from(demand.prompt_tokens) + f64::from(demand.given_tokens);
        let claim = Claim {
            sequences: demand.sequences,
            // Cached pages may be in use already. If they are not, the worker makes the job wait for them.
            pages: self.footprint.pages(new_tokens / page_tokens + demand.sequences, demand.sequences),
            context_tokens: context_tokens.min(sequences * self.reach),
            prefill_seconds: cost.prefill_seconds(cached_tokens as usize, new_tokens as usize),
        };

        let prefill_ahead =
            f64::from(self.classes[demand.priority as usize].prefill_seconds) + reserved.prefill_seconds;
        let shortage = self.shortage(demand.priority, claim, reserved);
        // A running sequence is half done on average.
        let pages_wait = shortage * demand.usual_output_tokens / 2.0 * self.decode_step;
        let wait = (prefill_ahead * self.stretch).max(pages_wait);
        let first_token = wait + claim.prefill_seconds * self.stretch + self.shared_step;

        // Few streams make a worker cheap only if it can start now. Else long prompts would line up for
        // the quietest worker, which is no longer quiet when their turn comes.
        let ready = open && shortage == 0.0;
        let neighbours = if ready { self.running.min(demand.mean_running) } else { demand.mean_running };
        let own_step = cost.decode_seconds(sequences, claim.context_tokens);
        let work = claim.prefill_seconds + demand.output_tokens * own_step;
        let slowdown = neighbours * work
            + demand.mean_queued * claim.prefill_seconds
            + demand.output_tokens * self.expert_slowdown(neighbours, sequences);
        Estimate { cached_tokens, claim, ready, first_token, cost: first_token + slowdown }
    }

    /// What `sequences` more streams cost at each token, for the experts that they and their `neighbours` do not share.
    ///
    /// A stream brings fewer new experts to a larger batch. If only its neighbours' loss counted, as it does for
    /// other work, busy workers would look cheap. So this is the mean of their loss and its own, which for work that
    /// grows evenly with the batch are the same.
    #[inline]
    fn expert_slowdown(&self, neighbours: f64, sequences: f64) -> f64 {
        let Some(experts) = self.cost.other_experts else { return 0.0 };
        let all_streams_wait = |streams: f64| streams * experts.read_by(streams);
        (all_streams_wait(neighbours + sequences) - all_streams_wait(neighbours)) / 2.0
    }

    /// The share of the running sequences that must end before `claim` fits beside `reserved`.
    #[inline]
    pub(crate) fn shortage(&self, priority: Priority, claim: Claim, reserved: Claim) -> f64 {
        // A job that is larger than the worker takes all of it, and runs its choices in turns.
        let lack = |used: f32, reserved: u32, wanted: u32, total: u32| {
            let over =
                f64::from(used) + f64::from(reserved) + f64::from(wanted.min(total)) - f64::from(total);
            if over > 0.0 { over / f64::from(used.max(1.0)) } else { 0.0 }
        };
        let ahead = &self.classes[priority as usize];
        let pages = lack(ahead.pages, reserved.pages, claim.pages, self.capacity.pages);
        pages.max(lack(ahead.slots, reserved.sequences, claim.sequences, self.capacity.slots))
    }
}
