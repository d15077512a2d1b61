//! Checks a device's sampler against the plain one, on the device's own logits.

use std::collections::BTreeSet;

use baton_core::{Draw, Drawn, LogitEdit, LogitEdits, MAX_TOP_LOGPROBS, NoiseKey, TokenId};
use baton_engine::{Executor, Pick, Step};

use crate::plain_sampler::arg_max;
use crate::{Driver, Outcome, SeededRng, ensure, plain_draw};

/// How far a device's rounding may move the threshold of top-p or min-p, as a fraction of the setting.
const EDGE_SLACK: f32 = 1e-4;
const LOGPROB_TOLERANCE: f32 = 2e-4;
const CERTAINTY_TOLERANCE: f32 = 1e-3;

impl Driver {
    /// Checks that `draws` random combinations of edits, masks, temperature, filters and log-probs give what
    /// [`plain_draw`] gives.
    pub fn check_sampler(&mut self, draws: usize) -> Outcome {
        check_random_draws(self, self.vocab, draws)
    }
}

pub(crate) fn check_random_draws(driver: &mut Driver, inputs_below: usize, draws: usize) -> Outcome {
    let mut rng = SeededRng::new(5);
    let mut left = draws;
    while left > 0 {
        let count = left.min(driver.capacity.slots as usize).min(rng.choose(&[1, 7, 24, 24]));
        left -= count;
        driver.free_all_pages();
        let sequence = driver.neighbour(rng.tokens(count, inputs_below));
        let mut step = Step::default();
        step.outputs = sequence.add_row(&mut step, 0..count).collect();
        driver.executor.forward(&step)?;
        let mut picks = Vec::new();
        let mut logits = Vec::new();
        for output in (0..count).rev() {
            let raw = driver.read_logits(output)?;
            picks.push(Pick { output: output as u32, slot: None, draw: random_draw(&mut rng, &raw) });
            logits.push(raw);
        }
        for ((pick, raw), drawn) in picks.iter().zip(&logits).zip(driver.draw(&picks)?) {
            check_draw(raw, &pick.draw, drawn.as_ref())?;
        }
    }
    Ok(())
}

pub(crate) fn random_draw(rng: &mut SeededRng, raw: &[f32]) -> Draw {
    let mut draw = Draw {
        noise: NoiseKey::new(6, 0, rng.below(1 << 20) as u32),
        logprobs: rng.choose(&[None, None, Some(0), Some(1), Some(5), Some(MAX_TOP_LOGPROBS)]),
        ..Draw::default()
    };
    if rng.below(12) == 0 {
        return Draw { given: Some(TokenId(rng.below(raw.len()) as u32)), ..draw };
    }
    let has_ties = rng.below(4) == 0;
    draw.edits = random_edits(rng, raw, has_ties);
    draw.temperature = rng.choose(&[0.0, 0.0, 1e-5, 1e-4, 0.2, 0.5, 1.0, 1.0, 1.7, 30.0]);
    // At the lowest temperatures scores are so large that the noise between two tied ones is rounded away.
    if has_ties && (1e-6..0.1).contains(&draw.temperature) {
        draw.temperature = 0.2;
    }
    draw.top_k = rng.choose(&[0, 0, 0, 0, 1, 2, 3, 40, raw.len() as u32 - 1, u32::MAX]);
    draw.top_p = rng.choose(&[1.0, 1.0, 1.0, 1e-6, 0.03, 0.3, 0.6, 0.95]);
    draw.min_p = rng.choose(&[0.0, 0.0, 0.0, 0.0, 0.05, 0.3, 0.7, 1.0]);
    match rng.below(6) {
        0 => draw.greedy_above = Some(rng.choose(&[1e-5, 0.2, 0.9])),
        // At the lowest temperatures, one rounding of a score changes its probability.
        1 | 2 => draw.certainty = !(1e-6..0.1).contains(&draw.temperature),
        3 | 4 if draw.logprobs.is_some() && !(1e-6..0.1).contains(&draw.temperature) => {
            draw.processed_logprobs = true;
            let likeliest = arg_max(raw).unwrap_or(0);
            let given = [None, None, Some(likeliest), Some(rng.below(raw.len()))];
            draw.given = rng.choose(&given).map(|token| TokenId(token as u32));
        }
        _ => {}
    }
    draw
}

fn random_edits(rng: &mut SeededRng, raw: &[f32], has_ties: bool) -> LogitEdits {
    let mut edits = LogitEdits::default();
    let count = rng.choose(&[0, 0, 1, 6, 300]);
    let mut tokens: BTreeSet<TokenId> = rng.tokens(count, raw.len()).into_iter().collect();
    tokens.extend(arg_max(raw).filter(|_| count > 0).map(|best| TokenId(best as u32)));
    for token in tokens.into_iter().rev() {
        edits.sparse.push(if has_ties {
            // The bias cancels the logit, so that edited logits tie exactly.
            LogitEdit { token, bias: -raw[token.index()], repetition: 1.0, penalty: -rng.choose(&[8.0, 9.0]) }
        } else {
            LogitEdit {
                token,
                bias: rng.choose(&[0.0, 0.0, -100.0, 3.0, 8.0]),
                repetition: rng.choose(&[1.0, 1.3, 0.5]),
                penalty: rng.choose(&[0.0, 0.0, 1.5, -2.0, f32::INFINITY]),
            }
        });
    }
    let words = raw.len().div_ceil(32);
    match rng.below(8) {
        0 => edits.allowed = (0..words).map(|_| rng.below(1 << 16) as u32 * 0x1_0001).collect(),
        1 => edits.allowed = vec![u32::MAX; 1 + rng.below(words)],
        2 | 3 => {
            edits.allowed = vec![0; words];
            for token in rng.tokens(4, raw.len()).into_iter().chain([TokenId(raw.len() as u32 - 1)]) {
                edits.allowed[token.index() / 32] |= 1 << (token.0 % 32);
            }
        }
        _ => {}
    }
    if rng.below(4) == 0 {
        edits.first_masked = Some(TokenId(rng.choose(&[2, raw.len() / 3, raw.len() - 1]) as u32));
    }
    edits
}

pub(crate) fn check_draw(raw: &[f32], draw: &Draw, got: Option<&Drawn>) -> Outcome {
    let nudged = |factor: f32| {
        let nudge = |setting: f32| if setting < 1.0 { setting * factor } else { setting };
        plain_draw(raw, &Draw { top_p: nudge(draw.top_p), min_p: nudge(draw.min_p), ..draw.clone() })
    };
    let agrees = |factor: f32| match (got, nudged(factor)) {
        (Some(got), Some(wanted)) => is_close(got, &wanted),
        (got, wanted) => got.is_none() && wanted.is_none(),
    };
    let LogitEdits { sparse, allowed, first_masked } = &draw.edits;
    ensure!(
        [1.0, 1.0 - EDGE_SLACK, 1.0 + EDGE_SLACK].into_iter().any(agrees),
        "the device drew {got:?} and the plain sampler {:?}, from {} logits with {} edits, {} mask words and \
         first_masked {first_masked:?}, for {:?}",
        plain_draw(raw, draw),
        raw.len(),
        sparse.len(),
        allowed.len(),
        Draw { edits: LogitEdits::default(), ..draw.clone() }
    );
    Ok(())
}

fn is_close(got: &Drawn, wanted: &Drawn) -> bool {
    let tokens =
        |drawn: &Drawn| drawn.top.iter().map(|entry| entry.token).chain([drawn.token]).collect::<Vec<_>>();
    let logprobs = |drawn: &Drawn| drawn.top.iter().map(|entry| entry.logprob).chain(drawn.logprob).collect();
    let certainty =
        |drawn: &Drawn| drawn.certainty.iter().flat_map(|c| [c.confidence.ln(), c.entropy]).collect();
    let within = |tolerance: f32, got: Vec<f32>, wanted: Vec<f32>| {
        got.len() == wanted.len()
            && got.iter().zip(wanted).all(|(&got, wanted)| got == wanted || (got - wanted).abs() <= tolerance)
    };
    tokens(got) == tokens(wanted)
        && within(LOGPROB_TOLERANCE, logprobs(got), logprobs(wanted))
        && within(CERTAINTY_TOLERANCE, certainty(got), certainty(wanted))
}
