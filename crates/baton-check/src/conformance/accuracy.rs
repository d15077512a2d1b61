//! Checks that a device computes the right numbers, up to bf16's rounding.

use baton_core::{AdapterSlot, Draw, TokenId};
use baton_engine::{Executor, Pick, Step};
use baton_fixtures::{self as fixtures, Expected, REAL_MODEL};
use baton_model::Checkpoint;

use super::{Conformance, Scenario};
use crate::compare::INT8_TOLERANCE_FACTOR;
use crate::interpreter;
use crate::plain_sampler::log_softmax;
use crate::{Driver, Outcome, ensure};

/// The limit on the mean absolute error of a tiny model's log-probs.
const TINY_TOLERANCE: f64 = 0.015;
/// The same limit for the real model.
const REAL_TOLERANCE: f64 = 0.03;
/// Where the error of transformers in bf16 is known, the limit is this multiple of it.
pub(super) const BF16_MULTIPLE: f64 = 1.5;
/// The error at a single position may be this many times the limit on the mean.
const PEAK: f64 = 4.0;
/// Two log-probs that are closer than this many times the limit are a near-tie.
const NEAR_TIE: f64 = 5.0;
/// How many greedy tokens may differ without a near-tie in a model with experts, since rounding can flip a near-tie
/// between two experts.
const MOST_REROUTED: usize = 3;
/// The limit on a hidden state's distance from the expected one, relative to the length of the expected one.
const HIDDEN_TOLERANCE: f64 = 0.05;

/// How close a device came to transformers.
#[derive(Clone, Copy, Debug, Default)]
pub struct Agreement {
    /// The number of tokens that were scored.
    pub tokens: usize,
    /// The mean absolute error of their log-probs.
    pub mean_error: f64,
    /// How many greedy tokens differed, each at a near-tie.
    pub near_ties: usize,
}

impl Conformance<'_> {
    /// Log-probs, greedy tokens and the last hidden state are those of transformers in f32, for one of
    /// the tiny models or for the real one. Prompts longer than `max_tokens` are left out.
    pub fn matches_transformers(&self, model: &str, max_tokens: Option<usize>) -> Outcome<Agreement> {
        let checkpoint = fixtures::open_fixture(model)?;
        score_cases(model, max_tokens, |tokens| self.driver(&checkpoint, tokens), None)
    }

    /// The interpreter on one rank.
    pub(super) fn reference() -> Conformance<'static> {
        Conformance::new(|checkpoint, kv_tokens| {
            interpreter::device::start(checkpoint, 1, kv_tokens, |plain| plain)
        })
    }

    /// All logits and hidden states are those of the interpreter.
    pub fn matches_reference(&self, scenario: Scenario) -> Outcome {
        let checkpoint = scenario.checkpoint()?;
        self.matches_reference_on(&checkpoint, scenario.tokens, scenario.block)
            .map_err(|error| format!("{scenario:?}: {error}").into())
    }

    /// [`Self::matches_reference`] for any model, such as a [`random_checkpoint`](fixtures::random_checkpoint).
    pub fn matches_reference_on(&self, checkpoint: &Checkpoint, tokens: usize, block: u32) -> Outcome {
        let reference = Self::reference();
        let results = self.results(checkpoint, tokens, block)?;
        let wanted = reference.results(checkpoint, tokens, block)?;
        let mut errors = Vec::new();
        for (position, (result, wanted)) in results.iter().zip(&wanted).enumerate() {
            check_hidden(&result.hidden, &wanted.hidden, position)?;
            let (Some(logits), Some(wanted)) = (&result.logits, &wanted.logits) else { continue };
            let pairs = log_softmax(logits).into_iter().zip(log_softmax(wanted));
            let error = mean(pairs.map(|(got, wanted)| (got - wanted).abs()));
            ensure!(error < PEAK * TINY_TOLERANCE, "the log-probs at position {position} are off by {error}");
            errors.push(error);
        }
        let error = mean(errors.into_iter());
        ensure!(error < TINY_TOLERANCE, "the mean log-prob error is {error}, over {TINY_TOLERANCE}");
        Ok(())
    }
}

/// Scores the cases in the file `name` of the expected results. `start` makes the driver, given the length of the
/// longest case.
pub(super) fn score_cases(
    name: &str,
    max_tokens: Option<usize>,
    start: impl FnOnce(usize) -> Outcome<Driver>,
    adapter: Option<AdapterSlot>,
) -> Outcome<Agreement> {
    let tolerance = if name == REAL_MODEL { REAL_TOLERANCE } else { TINY_TOLERANCE };
    let mut cases: Vec<Expected> = fixtures::expected(name)?;
    cases.retain(|case| max_tokens.is_none_or(|limit| case.prompt_tokens <= limit));
    let mut driver =
        start(cases.iter().map(|case| case.tokens.len()).max().ok_or("no prompt is that short")?)?;
    let mut total = Agreement::default();
    for case in &cases {
        let tolerance = case.bf16_error.map_or(tolerance, |error| BF16_MULTIPLE * error);
        // The CPU rounds the inputs of a quantized base model to bytes, and PEFT does not.
        let is_coarse = adapter.is_some() && driver.rounds_to_bytes;
        let tolerance = if is_coarse { f64::from(INT8_TOLERANCE_FACTOR) * tolerance } else { tolerance };
        let own = score(&mut driver, case, adapter, tolerance)
            .map_err(|error| format!("{name}, prompt of {} tokens: {error}", case.prompt_tokens))?;
        total.tokens += own.tokens;
        total.near_ties += own.near_ties;
        total.mean_error += (own.mean_error - total.mean_error) * own.tokens as f64 / total.tokens as f64;
    }
    Ok(total)
}

/// Feeds transformers' own tokens, so that one near-tie does not change all that follows.
fn score(
    driver: &mut Driver,
    case: &Expected,
    adapter: Option<AdapterSlot>,
    tolerance: f64,
) -> Outcome<Agreement> {
    driver.free_all_pages();
    let sequence = driver.sequence(case.tokens.clone(), 1).with_adapter(adapter);
    let last = case.tokens.len() - 1;
    let mut errors = Vec::new();
    let mut near_ties = 0;
    let mut rerouted = 0;
    for positions in driver.scorable_rows(last, 1) {
        let mut step = Step::default();
        step.outputs = sequence.add_row(&mut step, positions.clone()).collect();
        driver.executor.forward(&step)?;
        let picks: Vec<Pick> = (0..).zip(&case.tokens[1..][positions.clone()]).map(scoring_pick).collect();
        for (position, drawn) in positions.zip(driver.draw(&picks)?) {
            let scored = drawn.and_then(|drawn| Some((drawn.logprob?, drawn.top.first()?.token)));
            let (logprob, greedy) = scored.ok_or_else(|| format!("position {position} has no log-probs"))?;
            errors.push(f64::from(logprob - case.logprobs[position]).abs());
            let wanted = case.greedy[position];
            let margin = f64::from(case.margins[position]);
            let is_off = greedy != wanted && margin >= NEAR_TIE * tolerance;
            rerouted += usize::from(is_off);
            ensure!(
                !is_off || (driver.has_experts && rerouted <= MOST_REROUTED),
                "the greedy token after position {position} is {greedy}, but {wanted} leads by {margin}"
            );
            near_ties += usize::from(greedy != wanted);
        }
    }
    let mean_error = mean(errors.iter().copied());
    ensure!(mean_error < tolerance, "the mean log-prob error is {mean_error}, over {tolerance}");
    let mut step = Step::default();
    let inputs = sequence.add_row(&mut step, last..last + 1);
    check_hidden(&driver.run_step(step, inputs)?[0].hidden, &case.last_hidden, last)?;
    Ok(Agreement { tokens: last, mean_error, near_ties })
}

fn scoring_pick((output, &token): (u32, &TokenId)) -> Pick {
    Pick { output, slot: None, draw: Draw { given: Some(token), logprobs: Some(1), ..Draw::default() } }
}

fn check_hidden(got: &[f32], wanted: &[f32], position: usize) -> Outcome {
    let error = relative_distance(got, wanted);
    ensure!(
        error < HIDDEN_TOLERANCE,
        "the hidden state at position {position} is off by {error} of its length"
    );
    Ok(())
}

pub(super) fn relative_distance(got: &[f32], wanted: &[f32]) -> f64 {
    let distance = mean(got.iter().zip(wanted).map(|(got, wanted)| f64::from(got - wanted).powi(2)));
    (distance / mean(wanted.iter().map(|&value| f64::from(value).powi(2)))).sqrt()
}

/// NaN if there are no values, which fails every check.
pub(super) fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    values.sum::<f64>() / count
}
