//! The sampler written the obvious way: whole passes, a full sort, and sums in f64.

use baton_core::{Certainty, Draw, Drawn, LogitEdits, TokenId, TokenLogprob};

/// What a device must draw from these raw logits; `None` if one is not finite or all are masked.
pub fn plain_draw(raw: &[f32], draw: &Draw) -> Option<Drawn> {
    if !raw.iter().all(|logit| logit.is_finite()) {
        return None;
    }
    let edited = edit(raw, &draw.edits);
    if draw.processed_logprobs {
        arg_max(&edited)?;
    }
    let token = draw.given.map(TokenId::index).or_else(|| choose(&edited, draw))?;
    let mut drawn = Drawn { token: TokenId(token as u32), ..Drawn::default() };
    if let Some(count) = draw.logprobs {
        let scores = match (draw.processed_logprobs, draw.temperature) {
            (false, _) => raw.to_vec(),
            (true, 0.0) => edited.clone(),
            (true, _) => filter(apply_temperature(&edited, draw), draw),
        };
        let logprobs = log_softmax(&scores);
        let entry = |id: usize| TokenLogprob { token: TokenId(id as u32), logprob: logprobs[id] as f32 };
        drawn.logprob = Some(entry(token).logprob);
        if count > 0 {
            let possible = likeliest_first(&scores).into_iter().filter(|&id| scores[id].is_finite());
            drawn.top = possible.take(count as usize).map(entry).collect();
        }
    }
    if draw.certainty {
        let logprobs = log_softmax(&apply_temperature(&edited, draw));
        let entropy: f64 = logprobs.iter().filter(|log| log.is_finite()).map(|log| -log * log.exp()).sum();
        drawn.certainty =
            Some(Certainty { confidence: logprobs[token].exp() as f32, entropy: entropy as f32 });
    }
    Some(drawn)
}

fn choose(edited: &[f32], draw: &Draw) -> Option<usize> {
    let best = arg_max(edited)?;
    let is_sure = |bar: f32| log_softmax(edited)[best].exp() >= f64::from(bar);
    if draw.temperature == 0.0 || draw.greedy_above.is_some_and(is_sure) {
        return Some(best);
    }
    let mut scores = filter(apply_temperature(edited, draw), draw);
    for (id, score) in scores.iter_mut().enumerate().filter(|(_, score)| score.is_finite()) {
        *score += draw.noise.gumbel(TokenId(id as u32));
    }
    arg_max(&scores)
}

pub(crate) fn edit(raw: &[f32], edits: &LogitEdits) -> Vec<f32> {
    let mut logits = raw.to_vec();
    for edit in &edits.sparse {
        logits[edit.token.index()] = edit.apply(raw[edit.token.index()]);
    }
    for (id, logit) in logits.iter_mut().enumerate() {
        let in_mask = edits.allowed.get(id / 32).is_some_and(|word| word >> (id % 32) & 1 == 1);
        let is_padding = edits.first_masked.is_some_and(|first| id >= first.index());
        if is_padding || !(in_mask || edits.allowed.is_empty()) {
            *logit = f32::NEG_INFINITY;
        }
    }
    logits
}

pub(crate) fn apply_temperature(edited: &[f32], draw: &Draw) -> Vec<f32> {
    let temperature = if draw.temperature == 0.0 { 1.0 } else { draw.temperature };
    edited.iter().map(|logit| logit / temperature).collect()
}

/// Applies top-k, top-p and min-p. Each masks the scores below some threshold, so tied tokens are kept or dropped
/// together.
pub(crate) fn filter(mut scores: Vec<f32>, draw: &Draw) -> Vec<f32> {
    let mask_below = |scores: &mut [f32], floor: f32| {
        scores.iter_mut().filter(|score| **score < floor).for_each(|score| *score = f32::NEG_INFINITY);
    };
    let order = if draw.top_k > 0 || draw.top_p < 1.0 { likeliest_first(&scores) } else { Vec::new() };
    if let Some(&last) = (draw.top_k as usize).checked_sub(1).and_then(|rank| order.get(rank)) {
        let floor = scores[last];
        mask_below(&mut scores, floor);
    }
    if draw.top_p < 1.0 {
        let logprobs = log_softmax(&scores);
        let mut mass = 0.0;
        let last = order.iter().find(|&&id| {
            mass += logprobs[id].exp();
            mass >= f64::from(draw.top_p)
        });
        let floor = last.map_or(f32::NEG_INFINITY, |&id| scores[id]);
        mask_below(&mut scores, floor);
    }
    let floor = maximum(&scores) + draw.min_p.ln();
    mask_below(&mut scores, floor);
    scores
}

pub(crate) fn log_softmax(logits: &[f32]) -> Vec<f64> {
    let top = f64::from(maximum(logits));
    let total: f64 = logits.iter().map(|&logit| (f64::from(logit) - top).exp()).sum();
    let log_total = total.ln();
    logits.iter().map(|&logit| f64::from(logit) - top - log_total).collect()
}

fn maximum(scores: &[f32]) -> f32 {
    scores.iter().copied().fold(f32::NEG_INFINITY, f32::max)
}

/// The lowest id of the highest score, unless all are masked.
pub(crate) fn arg_max(scores: &[f32]) -> Option<usize> {
    let top = maximum(scores);
    scores.iter().position(|&score| score == top && score > f32::NEG_INFINITY)
}

/// Ties go by rising id.
fn likeliest_first(scores: &[f32]) -> Vec<usize> {
    let mut ids: Vec<usize> = (0..scores.len()).collect();
    // Adding zero turns -0.0 into 0.0, which it must tie with.
    ids.sort_by(|&a, &b| (scores[b] + 0.0).total_cmp(&(scores[a] + 0.0)));
    ids
}
