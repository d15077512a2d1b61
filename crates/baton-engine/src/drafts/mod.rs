//! Speculation: guesses at a sequence's next tokens, and how many of them are worth checking.
//!
//! A draft only decides which positions a step computes. Every token is still drawn as it would be
//! without it, so no draft changes a result.

mod costs;
mod model;
mod round_trips;
mod sequence;
mod states;

use baton_core::StepCost;

use self::costs::{DraftCosts, MOST_DRAFTS, RowEstimate};
pub use self::model::DraftLimits;
pub(crate) use self::model::DraftModel;
pub(crate) use self::round_trips::RoundTrips;
use crate::lookup::LookupDrafts;
use crate::scheduler::{RunningSequence, Scheduler};
use crate::sequence::Work;
use crate::{DeviceError, Executor};

/// The acceptance rate of a token that a grammar forces. The text is certain, but the model may spell it with other
/// tokens.
const FORCED_ACCEPTANCE: f64 = 0.8;
/// Drafts are guesses, so they must be expected to save at least this share of the time.
const LEAST_GAIN: f64 = 0.1;
/// The most tokens of context whose n-grams are indexed between two steps, over all sequences.
const INDEXED_AT_ONCE: usize = 8192;
/// How far back n-grams are looked for, in a job's first choice.
const REACH: usize = 32 << 10;
/// The same limit for a job's other choices. It is lower because each choice has an index of its own.
const REACH_OF_FURTHER_CHOICES: usize = 2 << 10;

/// Whether drafts would save enough time to justify waiting for the queued step, whose tokens they need.
pub(crate) fn are_due<E: Executor>(
    scheduler: &mut Scheduler,
    cost: &StepCost,
    round_trips: RoundTrips,
    model: Option<&mut DraftModel<E>>,
) -> bool {
    let mut costs = DraftCosts::new(scheduler, cost, round_trips);
    let model_would_pay = model.is_some_and(|model| model.would_pay(scheduler, &costs));
    let lookups_would_pay = guess_all(scheduler, &mut costs);
    clear_drafts(scheduler);
    model_would_pay || lookups_would_pay
}

/// Sets the drafts of every decoding runner, where they are expected to save time. No step may be queued.
pub(crate) fn propose<E: Executor>(
    scheduler: &mut Scheduler,
    cost: &StepCost,
    round_trips: RoundTrips,
    model: Option<&mut DraftModel<E>>,
) -> Result<(), DeviceError> {
    let mut costs = DraftCosts::new(scheduler, cost, round_trips);
    let costs_before_lookups = costs.clone();
    if !guess_all(scheduler, &mut costs) {
        clear_drafts(scheduler);
    }
    model.map_or(Ok(()), |model| model.propose(scheduler, costs_before_lookups))
}

fn clear_drafts(scheduler: &mut Scheduler) {
    for runner in scheduler.runners_mut() {
        runner.drafts.clear();
    }
}

/// Sets every runner's drafts from its grammar or its n-grams, and says whether together they save enough time.
fn guess_all(scheduler: &mut Scheduler, costs: &mut DraftCosts) -> bool {
    let mut indexing_budget = INDEXED_AT_ONCE;
    let gains = scheduler.runners_mut().map(|runner| guess(runner, costs, &mut indexing_budget));
    gains.sum::<f64>() > costs.least_total_saving()
}

/// Sets the runner's drafts from its grammar or its n-grams, and returns the seconds that they should save.
/// `indexing_budget` is the number of tokens that may still be indexed before the next step.
fn guess(runner: &mut RunningSequence, costs: &mut DraftCosts, indexing_budget: &mut usize) -> f64 {
    let decoding = runner.ready_tokens() == 1;
    let RunningSequence { sequence, drafts, planned, .. } = runner;
    let Work::Generate(choice) = &mut sequence.work else { return 0.0 };
    let tokens = &sequence.text.tokens;
    let LookupDrafts { ngrams, forced, gain } = &mut choice.lookups;
    drafts.clear();
    let mut estimate = RowEstimate::new(costs);
    // In a batch that is bound by arithmetic not even a sure guess pays, so none is looked for.
    if estimate.saving_of_next_draft(costs, *planned, 1.0) <= LEAST_GAIN * costs.token {
        return 0.0;
    }
    let reach = if choice.index == 0 { REACH } else { REACH_OF_FURTHER_CHOICES };
    ngrams.skip_to(tokens.len().saturating_sub(reach));
    let behind = tokens.len() - ngrams.seen();
    let count = behind.min(*indexing_budget + MOST_DRAFTS + 1);
    *indexing_budget = indexing_budget.saturating_sub(count);
    ngrams.follow(&tokens[..ngrams.seen() + count], sequence.prompt_tokens);
    if !decoding || count < behind {
        return 0.0;
    }
    forced.clear();
    if estimate.saving_of_next_draft(costs, *planned, FORCED_ACCEPTANCE) > 0.0 {
        choice.rules.forced(forced);
    }
    let by_grammar = forced.iter().map(|&token| (token, FORCED_ACCEPTANCE));
    let guesses = by_grammar.chain(ngrams.guesses(tokens).take_while(|_| forced.is_empty()));

    // The last token that a choice may have is never fed to the model, so a draft of it would be useless.
    for (position, (token, acceptance)) in (tokens.len()..choice.max_length.saturating_sub(1)).zip(guesses) {
        if position <= *planned {
            estimate.assume(acceptance);
        } else if estimate.try_add_draft(costs, position, acceptance) {
            drafts.push(token);
        } else {
            break;
        }
    }
    *gain = estimate.gain(costs);
    *gain
}
