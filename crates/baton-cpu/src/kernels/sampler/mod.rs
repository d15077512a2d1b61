//! From a row of logits to a token, as [`Draw`] describes it.

mod filters;
mod scan;
#[cfg(test)]
mod tests;

use std::f32::consts::LN_2;

use baton_core::{Certainty, Draw, Drawn, LogitEdits, NoiseKey, TokenId, TokenLogprob};

use crate::lanes::{LANES, Lanes, lines_mut};

/// One thread's working space.
#[derive(Default)]
pub(crate) struct Sampler {
    edited: Vec<f32>,
    candidates: Vec<filters::Candidate>,
}

/// A token, with the distribution that it was drawn from.
struct Chosen<'a> {
    token: usize,
    certainty: Option<Certainty>,
    distribution: Distribution<'a>,
}

/// The softmax over the `scores` that are at least `cutoff`. `peak` is the highest score.
#[derive(Clone, Copy)]
struct Distribution<'a> {
    scores: &'a [f32],
    peak: f32,
    cutoff: f32,
}

impl Distribution<'_> {
    /// The log-prob of `token`. It also fills `top` with the `count` likeliest.
    #[inline(always)]
    fn logprobs<L: Lanes>(self, lanes: L, token: usize, count: usize, top: &mut Vec<TokenLogprob>) -> f32 {
        let Self { scores, peak, cutoff } = self;
        let total = if cutoff == f32::MIN {
            scan::total_weight(lanes, scores, peak)
        } else {
            scan::weight_from(lanes, scores, cutoff, peak)
        };
        let log_total = libm::log(total) as f32;
        likeliest(lanes, scores, cutoff, count, top);
        top.iter_mut().for_each(|entry| entry.logprob = entry.logprob - peak - log_total);
        if scores[token] >= cutoff { scores[token] - peak - log_total } else { f32::NEG_INFINITY }
    }
}

impl Sampler {
    /// Draws a token from the first `vocab` of `logits`, which must be padded with minus infinity to a multiple of 16.
    /// The vector `top` is reused for the result's top log-probs. Returns `None` if a logit is not finite, or if
    /// every token is masked.
    pub(crate) fn draw<L: Lanes>(
        &mut self,
        lanes: L,
        logits: &[f32],
        vocab: usize,
        draw: &Draw,
        mut top: Vec<TokenLogprob>,
    ) -> Option<Drawn> {
        let raw = &logits[..vocab.next_multiple_of(LANES)];
        top.clear();
        lanes.enter(
            #[inline(always)]
            move || {
                let peak = scan::finite_peak(lanes, &raw[..vocab])?;
                let unprocessed = Distribution { scores: raw, peak, cutoff: f32::MIN };
                let Chosen { token, certainty, distribution } = match draw.given {
                    Some(given) if given.index() >= vocab => return None,
                    Some(given) if !draw.certainty && !draw.processed_logprobs => {
                        Chosen { token: given.index(), certainty: None, distribution: unprocessed }
                    }
                    _ => self.choose(lanes, raw, peak, draw)?,
                };
                let mut logprob = None;
                if let Some(count) = draw.logprobs {
                    let reported = if draw.processed_logprobs { distribution } else { unprocessed };
                    logprob = Some(reported.logprobs(lanes, token, count as usize, &mut top));
                }
                Some(Drawn { token: TokenId(token as u32), logprob, top, certainty })
            },
        )
    }

    #[inline(always)]
    fn choose<'a, L: Lanes>(
        &'a mut self,
        lanes: L,
        raw: &'a [f32],
        mut peak: f32,
        draw: &Draw,
    ) -> Option<Chosen<'a>> {
        let has_edits = draw.edits != LogitEdits::default();
        let rescales = draw.temperature != 0.0 && draw.temperature != 1.0;
        if has_edits || rescales {
            self.edited.clear();
            self.edited.extend_from_slice(raw);
        }
        if has_edits {
            edit(&mut self.edited, &draw.edits);
            peak = scan::peak(lanes, &self.edited);
            if peak == f32::NEG_INFINITY {
                return None;
            }
        }
        let row = if has_edits { &self.edited } else { raw };
        let likeliest = scan::first_from(lanes, row, peak);
        let greedy = match draw.greedy_above {
            _ if draw.temperature == 0.0 => true,
            Some(least) => (1.0 / scan::total_weight(lanes, row, peak)) as f32 >= least,
            None => false,
        };
        if rescales {
            for line in lines_mut(&mut self.edited) {
                // The bounds keep a huge logit finite at a tiny temperature.
                let scaled = lanes
                    .min(lanes.div(lanes.load(line), lanes.splat(draw.temperature)), lanes.splat(f32::MAX));
                lanes.store(line, scaled);
            }
            peak = self.edited[likeliest].max(f32::MIN);
            self.edited[likeliest] = peak;
        }
        let row = if has_edits || rescales { &self.edited } else { raw };
        let is_filtered = !greedy && (draw.given.is_none() || draw.processed_logprobs);
        let cutoff = if is_filtered {
            filters::cutoff(lanes, row, peak, draw, &mut self.candidates)
        } else {
            f32::MIN
        };
        let token = match draw.given {
            Some(given) => given.index(),
            None if greedy => likeliest,
            None => noisy_arg_max(lanes, row, likeliest, cutoff, draw.noise),
        };
        let mut certainty = None;
        if draw.certainty {
            let total = scan::total_weight(lanes, row, peak);
            certainty = Some(Certainty {
                confidence: (libm::exp(f64::from(row[token] - peak)) / total) as f32,
                entropy: (libm::log(total) + scan::weighted_depth(lanes, row, peak) / total) as f32,
            });
        }
        Some(Chosen { token, certainty, distribution: Distribution { scores: row, peak, cutoff } })
    }
}

#[inline(always)]
fn edit(row: &mut [f32], edits: &LogitEdits) {
    for edit in &edits.sparse {
        if let Some(logit) = row.get_mut(edit.token.index()).filter(|logit| logit.is_finite()) {
            *logit = edit.apply(*logit);
        }
    }
    let mut end = edits.first_masked.map_or(row.len(), |first| first.index().min(row.len()));
    if !edits.allowed.is_empty() {
        end = end.min(32 * edits.allowed.len());
        let halves = edits.allowed.iter().flat_map(|word| [word & 0xffff, word >> 16]);
        for (line, allowed) in lines_mut(row).iter_mut().zip(halves) {
            for (lane, logit) in line.iter_mut().enumerate() {
                *logit = if allowed & (1 << lane) != 0 { *logit } else { f32::NEG_INFINITY };
            }
        }
    }
    row[end..].fill(f32::NEG_INFINITY);
}

/// Fills `top` with the `count` highest logits that are at least `cutoff`. The `logprob` fields hold logits, which
/// the caller converts.
#[inline(always)]
fn likeliest<L: Lanes>(lanes: L, row: &[f32], cutoff: f32, count: usize, top: &mut Vec<TokenLogprob>) {
    if count == 0 {
        return;
    }
    scan::each_from(lanes, row, cutoff, |token, logit| {
        let place = top.partition_point(|entry| entry.logprob >= logit);
        top.insert(place, TokenLogprob { token: TokenId(token as u32), logprob: logit });
        top.truncate(count);
        top.get(count - 1).map_or(cutoff, |last| last.logprob)
    });
}

/// Gumbel-max sampling: the token with the highest logit plus noise, among the logits that are at least `cutoff`.
/// `likeliest` must be one of those. The noise is bounded, so most tokens are ruled out before their noise is
/// hashed, and nearly all others before a logarithm is taken.
#[inline(always)]
fn noisy_arg_max<L: Lanes>(lanes: L, row: &[f32], likeliest: usize, cutoff: f32, noise: NoiseKey) -> usize {
    let mut winner = likeliest;
    let mut best = row[likeliest] + noise.gumbel(TokenId(likeliest as u32));
    // No logit below this floor can beat `best`, even with the most noise. The last term allows for rounding when
    // the logits are large.
    let floor_for = |best: f32| cutoff.max(best - NoiseKey::MAX_GUMBEL - best.abs() * 1e-6);
    let mut floor = floor_for(best);
    scan::each_from(lanes, row, floor, |index, value| {
        let token = TokenId(index as u32);
        // The noise -ln(-ln u) is below -ln(1 - u), and 1 - u is at least 2^-`halvings`. That bounds the noise
        // without a logarithm.
        let halvings = 127 - ((1.0 - noise.uniform(token)).to_bits() >> 23);
        if value + (halvings as f32 * LN_2 + 1e-3) >= best {
            let score = value + noise.gumbel(token);
            if score > best || (score == best && index < winner) {
                (winner, best, floor) = (index, score, floor_for(score));
            }
        }
        floor
    });
    winner
}
