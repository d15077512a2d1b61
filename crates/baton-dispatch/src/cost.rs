//! What it would cost, in seconds, to run one request on one worker.
//!
//! The cost is the time to the request's first token, plus the time that the request takes from others. Each second
//! of its work delays every stream beside it, and each second of its prefill also delays the requests behind it.
//!
//! So a cached prefix is worth little on a quiet fleet, where the load spreads, and much on a busy one. A copy of
//! pages delays only its own request, but it takes room in the cache. `docs/routing.md` has the whole formula.

use std::ops::Range;

use baton_core::{Backlog, Capacity, EncoderCost, Load, MediaSpan, Priority, Role, StepCost};

use crate::WorkerSpec;
use crate::adapters::AdapterDemand;
use crate::footprint::Footprint;
use crate::reuse::{CopyCost, CopyPlan, FetchSource};

/// The smallest share of a step that an engine leaves to prefill, however much it has to decode.
const LEAST_PREFILL_SHARE: f64 = 0.25;
/// A prefill that lasts this many times as long as reading the model's weights counts its time to first token double.
/// The factor grows in proportion to the prefill's length.
const READS_OF_A_LONG_PREFILL: f64 = 24.0;

/// What the cost needs to know of a request and of its fleet. It is the same for every worker.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Demand<'a> {
    pub(crate) priority: Priority,
    pub(crate) prompt_tokens: u32,
    pub(crate) cacheable_tokens: u32,
    /// See [`Request::tiles`](crate::Request::tiles).
    pub(crate) tiles: &'a [MediaSpan],
    pub(crate) sequences: u32,
    /// The output so far, over all sequences, which a worker has to fetch or compute again.
    pub(crate) given_tokens: u32,
    /// The tokens that each sequence is expected to add.
    pub(crate) output_tokens: f64,
    /// The mean output of this model's generations, which tells how soon a worker frees pages.
    pub(crate) usual_output_tokens: f64,
    /// The share of recent prompts' tokens that were cached.
    pub(crate) hit_rate: f64,
    pub(crate) streams: StreamCounts,
    /// The number of requests of its class that wait behind it, divided by the number of workers. Requests that the
    /// plan has already held back do not count, so those at the end of a long queue go to workers with no cached
    /// prefix.
    pub(crate) mean_queued: f64,
    pub(crate) adapter: Option<AdapterDemand>,
}

impl Demand<'_> {
    /// The image encoder's time for the tiles that end after `prefix` tokens.
    #[inline]
    fn encoding_seconds(&self, prefix: u32, cost: &EncoderCost) -> f64 {
        let uncovered = self.tiles.iter().rev().take_while(|tile| tile.positions().end > prefix as usize);
        uncovered.map(|tile| cost.of_tile(tile.tokens())).sum()
    }
}

/// The numbers of running sequences across a fleet.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct StreamCounts {
    /// The mean over the workers that keep their generations.
    pub(crate) mean: f64,
    /// The mean over the prefill workers that hand their generations off.
    pub(crate) mean_on_prefillers: f64,
    /// The worker that the next such hand-off would probably go to.
    pub(crate) decoder: Option<DecodeWorker>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct DecodeWorker {
    pub(crate) running: f64,
    pub(crate) copying: CopyCost,
}

/// What the cost needs to know of one worker for one request, besides its [`LoadSummary`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct WorkerContext<'a> {
    /// For each tier, how many of the prompt's leading pages the worker has in that tier or a faster one.
    pub(crate) held_pages: [u32; 3],
    pub(crate) source: Option<&'a FetchSource>,
    /// A reference, so that placing a request with no image never reads it.
    pub(crate) encoder_cost: &'a EncoderCost,
    /// What the requests that are held back for this worker will take of it.
    pub(crate) reserved: Claim,
    /// Whether the worker has room for this class, and no earlier request is held back for it.
    pub(crate) open: bool,
    pub(crate) role: Role,
    pub(crate) hands_off: bool,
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

/// The prediction for one request on one worker. All times are in seconds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Estimate {
    /// The prompt tokens that the worker would not compute.
    pub(crate) cached_tokens: u32,
    pub(crate) copy: CopyPlan,
    /// Whether another worker would take over after the first token.
    pub(crate) hands_off: bool,
    pub(crate) claim: Claim,
    /// Whether the worker can start it now.
    pub(crate) ready: bool,
    pub(crate) first_token: f64,
    /// The part of `first_token` that is spent waiting for the request's adapter.
    pub(crate) adapter_load: f64,
    /// What each second of prefill adds to the cost.
    prefill_weight: f64,
    pub(crate) cost: f64,
}

/// A worker's load, in the form that the cost needs. It is computed once for each report, because every placement
/// reads it for every worker.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LoadSummary {
    pub(crate) capacity: Capacity,
    footprint: Footprint,
    /// The most positions that one token attends to.
    reach: f64,
    cost: StepCost,
    pub(crate) copying: CopyCost,
    pub(crate) running: f64,
    /// The seconds of a step that only decodes the running sequences.
    pub(crate) decode_step: f64,
    /// The seconds of a step with prefill that are not the prefill's own work: the decodes, and the reading of all
    /// weights.
    shared_step: f64,
    /// The factor by which `shared_step` slows prefill down.
    stretch: f64,
    classes: [WorkAhead; 3],
}

/// The work on a worker that goes ahead of a request of one class. Lower classes give way, so they do not count.
#[derive(Clone, Copy, Debug)]
struct WorkAhead {
    has_room: bool,
    prefill_seconds: f32,
    pages: f32,
    slots: f32,
}

impl LoadSummary {
    pub(crate) fn new(spec: &WorkerSpec, footprint: Footprint, load: &Load) -> Self {
        let capacity = spec.capacity;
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
            WorkAhead {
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
            copying: CopyCost::new(spec, footprint, load.copy_rates, decode_step),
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

    #[inline]
    pub(crate) fn estimate(&self, demand: &Demand, worker: WorkerContext) -> Estimate {
        let cost = &self.cost;
        let page_tokens = self.capacity.page_tokens;
        let held =
            worker.held_pages.map(|pages| pages.saturating_mul(page_tokens).min(demand.cacheable_tokens));
        let tokens = demand.prompt_tokens.saturating_add(demand.given_tokens);
        let sequences = f64::from(demand.sequences);
        let context_tokens = sequences * f64::from(demand.prompt_tokens) + f64::from(demand.given_tokens);
        let mut claim = Claim {
            sequences: demand.sequences,
            // Pages on the device may be in use already. If they are not, the worker makes the job wait for them.
            pages: self
                .footprint
                .pages_to_start((tokens - held[0]) / page_tokens + demand.sequences, demand.sequences),
            context_tokens: context_tokens.min(sequences * self.reach),
            prefill_seconds: 0.0,
        };
        let shortage = self.shortage(demand.priority, claim, worker.reserved);
        let ready = worker.open && shortage == 0.0;

        // Having few streams makes a worker cheap only if it can start the request now. Otherwise long prompts would
        // line up for the quietest worker, which is no longer quiet when their turn comes.
        let usual = if worker.hands_off { demand.streams.mean_on_prefillers } else { demand.streams.mean };
        let neighbours = if ready { self.running.min(usual) } else { usual };
        // A decode worker is meant to stay free for streams, so prefill there is charged for delaying at least one,
        // even while it is idle.
        let streams_delayed = if worker.role == Role::Decode { neighbours.max(1.0) } else { neighbours };
        let delayed = streams_delayed + demand.mean_queued;

        let prefill_after = |prefix: u32| {
            cost.prefill_seconds(prefix as usize, tokens.saturating_sub(prefix) as usize)
                + demand.encoding_seconds(prefix, worker.encoder_cost)
        };
        let computing = |prefix| prefill_after(prefix) * (self.stretch + delayed);
        let copy = self.copying.cheapest(held, worker.source, computing);
        claim.prefill_seconds = prefill_after(copy.reuse.tokens());

        let prefill_ahead = f64::from(self.classes[demand.priority as usize].prefill_seconds)
            + worker.reserved.prefill_seconds;
        // A running sequence is half done on average.
        let pages_wait = shortage * demand.usual_output_tokens / 2.0 * self.decode_step;
        let wait = (prefill_ahead * self.stretch).max(pages_wait);
        let first_token = wait + copy.seconds + claim.prefill_seconds * self.stretch + self.shared_step;

        let decoder = demand.streams.decoder.filter(|_| worker.hands_off && demand.output_tokens > 1.0);
        let (beside_output, hand_off) = match decoder {
            Some(decoder) => (decoder.running, decoder.copying.fetch_seconds(tokens)),
            None => (neighbours, 0.0),
        };
        let own_step = cost.decode_seconds(sequences, claim.context_tokens);
        let slowdown = delayed * claim.prefill_seconds
            + demand.output_tokens
                * (beside_output * own_step + self.expert_slowdown(beside_output, sequences));
        // A fetched page is a second copy in the fleet, and evicts some other page. That one would have been hit at the
        // fleet's usual rate.
        let crowding = match copy.reuse.peer {
            0 => 0.0,
            fetched => {
                let saved = prefill_after(copy.reuse.tokens() - fetched) - claim.prefill_seconds;
                demand.hit_rate * delayed * saved
            }
        };
        // The longest prompts set the high percentiles of TTFT, so on a busy fleet their time to the first token counts
        // for more.
        let length = claim.prefill_seconds / (READS_OF_A_LONG_PREFILL * cost.all_weights_seconds());
        let urgency = 1.0 + length.min(demand.streams.mean);
        Estimate {
            cached_tokens: copy.reuse.tokens().min(demand.prompt_tokens),
            copy,
            hands_off: decoder.is_some(),
            claim,
            ready,
            first_token,
            adapter_load: 0.0,
            prefill_weight: urgency * self.stretch + delayed,
            cost: urgency * first_token + slowdown + crowding + hand_off,
        }
    }

    /// What the fleet saves if a request to a recurrent model computes `pages` on the worker that has computed them
    /// before.
    ///
    /// Only that worker knows where the two prompts diverge, so only it leaves a snapshot there. If the request went
    /// elsewhere, the next one with this prefix would compute it yet again. So the saving is one prefill of the
    /// pages.
    pub(crate) fn worth_of_snapshot(&self, demand: &Demand, pages: Range<u32>, estimate: &Estimate) -> f64 {
        let prefill_up_to = |pages: u32| {
            let tokens = pages.saturating_mul(self.capacity.page_tokens).min(demand.cacheable_tokens);
            self.cost.prefill_seconds(0, tokens.max(estimate.cached_tokens) as usize)
        };
        estimate.prefill_weight * (prefill_up_to(pages.end) - prefill_up_to(pages.start))
    }

    /// What `sequences` more streams cost at each token in a mixture of experts, by making a step with `neighbours`
    /// streams read more experts.
    ///
    /// A stream brings fewer new experts to a larger batch. If only its neighbours' loss counted, as it does for
    /// other work, busy workers would look cheap. So the cost is the mean of the neighbours' loss and the stream's
    /// own. For work that grows linearly with the batch, the two are equal.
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
