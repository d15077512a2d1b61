//! Speculation: guesses at a sequence's next tokens, and how many of them are worth checking.
//!
//! A draft only decides which positions a step computes. Every token is still drawn as it would be
//! without it, so no draft changes a result.

mod model;
mod ngram;
mod prices;
mod round_trips;
mod shadow;
mod shadow_states;

use baton_core::{StepCost, TokenId};

pub use self::model::DraftLimits;
pub(crate) use self::model::DraftModel;
use self::ngram::Ngrams;
use self::prices::{Bet, MOST_DRAFTS, Prices};
pub(crate) use self::round_trips::RoundTrips;
use crate::scheduler::{Runner, Scheduler};
use crate::sequence::Work;
use crate::{DeviceError, Executor};

/// The chance that a token which a grammar forces is drawn as it was cut: the text is sure, but
/// other tokens may spell it.
const FORCED_ODDS: f64 = 0.8;
/// Drafts are guesses, so they must be expected to save at least this share of the time.
const LEAST_GAIN: f64 = 0.1;
/// The most tokens of context whose n-grams are indexed between two steps, over all sequences.
const INDEXED_AT_ONCE: usize = 8192;
/// How far back into a prompt n-grams are looked for. Each choice has an index of its own.
const REACH: usize = 32 << 10;
const REACH_OF_FURTHER_CHOICES: usize = 2 << 10;

/// What a sequence keeps in order to guess.
#[derive(Default)]
pub(crate) struct Guesses {
    ngrams: Ngrams,
    forced: Vec<TokenId>,
    /// The seconds that its drafts from those two are expected to save.
    gain: f64,
}

/// Whether drafts would pay if the queued step were waited for.
pub(crate) fn are_due<E: Executor>(
    scheduler: &mut Scheduler,
    cost: &StepCost,
    round_trips: RoundTrips,
    model: Option<&mut DraftModel<E>>,
) -> bool {
    let mut prices = Prices::new(scheduler, cost, round_trips);
    let due =
        model.is_some_and(|model| model.would_pay(scheduler, &prices)) | guess_all(scheduler, &mut prices);
    scheduler.runners_mut().for_each(|runner| runner.drafts.clear());
    due
}

/// Sets the drafts of every decoding runner, if they pay. No step may be queued.
pub(crate) fn propose<E: Executor>(
    scheduler: &mut Scheduler,
    cost: &StepCost,
    round_trips: RoundTrips,
    model: Option<&mut DraftModel<E>>,
) -> Result<(), DeviceError> {
    let mut prices = Prices::new(scheduler, cost, round_trips);
    let by_model = prices.clone();
    if !guess_all(scheduler, &mut prices) {
        scheduler.runners_mut().for_each(|runner| runner.drafts.clear());
    }
    model.map_or(Ok(()), |model| model.propose(scheduler, by_model))
}

fn guess_all(scheduler: &mut Scheduler, prices: &mut Prices) -> bool {
    let mut indexing = INDEXED_AT_ONCE;
    let gains = scheduler.runners_mut().map(|runner| guess(runner, prices, &mut indexing));
    gains.sum::<f64>() > prices.leaving_the_pipeline()
}

/// Sets the runner's drafts from its grammar or its n-grams, and returns what they should save.
/// It takes the tokens that it indexes, beyond those of one step, out of `indexing`.
fn guess(runner: &mut Runner, prices: &mut Prices, indexing: &mut usize) -> f64 {
    let decoding = runner.ready() == 1;
    let Runner { sequence, drafts, planned, .. } = runner;
    let Work::Generate(choice) = &mut sequence.work else { return 0.0 };
    let (tokens, Guesses { ngrams, forced, gain }) = (&sequence.text.tokens, &mut choice.guesses);
    drafts.clear();
    let mut bet = Bet::new(prices);
    // In a batch that is bound by arithmetic not even a sure guess pays, so none is looked for.
    if bet.margin(prices, *planned, 1.0) <= LEAST_GAIN * prices.token {
        return 0.0;
    }
    let reach = if choice.index == 0 { REACH } else { REACH_OF_FURTHER_CHOICES };
    ngrams.skip_to(tokens.len().saturating_sub(reach));
    let behind = tokens.len() - ngrams.seen();
    let count = behind.min(*indexing + MOST_DRAFTS + 1);
    *indexing = indexing.saturating_sub(count);
    ngrams.follow(&tokens[..ngrams.seen() + count], sequence.prompt_tokens);
    if !decoding || count < behind {
        return 0.0;
    }
    forced.clear();
    if bet.margin(prices, *planned, FORCED_ODDS) > 0.0 {
        choice.rules.forced(forced);
    }
    let by_grammar = forced.iter().map(|&token| (token, FORCED_ODDS));
    let guesses = by_grammar.chain(ngrams.guesses(tokens).take_while(|_| forced.is_empty()));

    // The last token needs no row, so it needs no draft.
    for (position, (token, odds)) in (tokens.len()..choice.max_length.saturating_sub(1)).zip(guesses) {
        if position <= *planned {
            bet.assume(odds);
        } else if bet.raise(prices, position, odds) {
            drafts.push(token);
        } else {
            break;
        }
    }
    *gain = bet.gain(prices);
    *gain
}
