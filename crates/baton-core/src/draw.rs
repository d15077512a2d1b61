//! What passes between a sequence's rules, on the host, and the one sampler, on the device.

use crate::{NoiseKey, TokenId};

/// A change to one logit: add `bias`, apply `repetition`, subtract `penalty`, in this order.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub struct LogitEdit {
    /// Whose logit changes.
    pub token: TokenId,
    /// Added first.
    pub bias: f32,
    /// Divides a positive logit and multiplies a negative one.
    pub repetition: f32,
    /// Subtracted last. Infinity masks the token.
    pub penalty: f32,
}

impl LogitEdit {
    /// An edit that changes nothing.
    pub const fn neutral(token: TokenId) -> Self {
        Self { token, bias: 0.0, repetition: 1.0, penalty: 0.0 }
    }

    /// The edited logit. It is minus infinity for a masked token, and finite for any other.
    #[inline]
    pub fn apply(&self, logit: f32) -> f32 {
        if self.penalty == f32::INFINITY {
            return f32::NEG_INFINITY;
        }
        let biased = logit + self.bias;
        let scaled = if biased > 0.0 { biased / self.repetition } else { biased * self.repetition };
        // Far enough from overflow that a division by the lowest temperature stays finite.
        (scaled - self.penalty).clamp(-1e30, 1e30)
    }
}

/// Everything that a sequence's earlier tokens do to its next logits.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LogitEdits {
    /// At most one for each token, in any order.
    pub sparse: Vec<LogitEdit>,
    /// Empty to allow every token. Otherwise bit `id % 32` of word `id / 32` allows that token, and
    /// tokens past the last word are masked.
    pub allowed: Vec<u32>,
    /// Masks this id and all greater ones. A model may have more logits than its tokenizer has tokens.
    pub first_masked: Option<TokenId>,
}

/// How to draw one token from one row of logits. The default is plain greedy.
///
/// The sampler takes log-probs of the raw logits, applies `edits`, divides by `temperature`, filters
/// by `top_k`, then `top_p`, then `min_p`, and takes the arg-max of logit plus Gumbel noise. Tokens
/// that tie with the last one kept by a filter are kept too. Arg-max ties go to the lowest id.
#[derive(Clone, Debug, PartialEq)]
pub struct Draw {
    /// Applied to the raw logits.
    pub edits: LogitEdits,
    /// Exactly 0 for greedy, which uses no filter and no noise; otherwise at least 1e-5.
    pub temperature: f32,
    /// 0 keeps every token.
    pub top_k: u32,
    /// 1 keeps every token. Probabilities are those among the tokens that `top_k` kept.
    pub top_p: f32,
    /// 0 keeps every token.
    pub min_p: f32,
    /// Takes the likeliest token if its probability after `edits`, at temperature 1, reaches this.
    pub greedy_above: Option<f32>,
    /// Decides the noise.
    pub noise: NoiseKey,
    /// Reports the token's log-prob, and this many of the likeliest tokens of the raw logits.
    pub logprobs: Option<u32>,
    /// Reports log-probs of the distribution that the token is drawn from, instead of the raw logits. That is the
    /// distribution after the edits, the temperature and the filters, or after the edits alone when greedy.
    ///
    /// Tokens that cannot be drawn are then left out of the likeliest ones, and have minus infinity as a `given`
    /// token. This is never set together with `greedy_above`.
    pub processed_logprobs: bool,
    /// Takes this token instead of drawing one, to learn its log-prob.
    pub given: Option<TokenId>,
    /// Reports the token's [`Certainty`].
    pub certainty: bool,
}

impl Default for Draw {
    fn default() -> Self {
        Self {
            edits: LogitEdits::default(),
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            greedy_above: None,
            noise: NoiseKey::default(),
            logprobs: None,
            processed_logprobs: false,
            given: None,
            certainty: false,
        }
    }
}

impl Draw {
    /// Sets every field to its default, but keeps the allocations.
    pub fn reset(&mut self) {
        let LogitEdits { mut sparse, mut allowed, .. } = std::mem::take(&mut self.edits);
        sparse.clear();
        allowed.clear();
        *self = Self { edits: LogitEdits { sparse, allowed, first_masked: None }, ..Self::default() };
    }

    /// Copies `other` into the existing allocations.
    pub fn copy_from(&mut self, other: &Self) {
        let mut edits = std::mem::take(&mut self.edits);
        edits.sparse.clone_from(&other.edits.sparse);
        edits.allowed.clone_from(&other.edits.allowed);
        edits.first_masked = other.edits.first_masked;
        *self = Self { edits, ..*other };
    }
}

/// A token and the natural log of the model's own probability for it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TokenLogprob {
    /// The token.
    pub token: TokenId,
    /// Its log-prob.
    pub logprob: f32,
}

/// The result of a [`Draw`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Drawn {
    /// The token.
    pub token: TokenId,
    /// Its log-prob, if the draw asked for log-probs.
    pub logprob: Option<f32>,
    /// The likeliest tokens, likeliest first, with ties by rising id.
    pub top: Vec<TokenLogprob>,
    /// Set if [`Draw::certainty`] asked for it.
    pub certainty: Option<Certainty>,
}

/// How sure a draw was, after the edits and the temperature (1 when greedy) and before any filter.
/// Block diffusion reveals the surest tokens first.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Certainty {
    /// The probability of the drawn token.
    pub confidence: f32,
    /// The entropy of the distribution, in nats.
    pub entropy: f32,
}
