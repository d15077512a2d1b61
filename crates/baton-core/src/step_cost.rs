//! The work in a step, and the seconds that it takes.
//!
//! Attention is counted in two parts. The *wide* part covers the cache groups that see furthest back, and the
//! *narrow* part covers all other groups. A model whose layers all see equally far has only a wide part.
//!
//! A recurrent state is in neither part. Its bytes count once for each row, and its arithmetic once for each token.

/// The amount of work in a step. [`StepCost::add_row`] adds to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StepShape {
    /// Rows, each of which holds consecutive tokens of one sequence.
    pub rows: u64,
    /// Tokens that pass through the layers.
    pub tokens: u64,
    /// Rows of logits.
    pub outputs: u64,
    /// The attention of the cache groups that see furthest back.
    pub wide: AttentionWork,
    /// The attention of the other groups.
    pub narrow: AttentionWork,
}

/// The attention of a step, in layers that see equally far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AttentionWork {
    /// The number of positions whose keys and values are read, summed over the rows.
    pub context: u64,
    /// Pairs of a query and a key.
    pub pairs: u64,
}

impl AttentionWork {
    /// Adds a row of `tokens` tokens that starts at `position`, each of which sees at most `reach` positions.
    #[inline]
    pub fn add_row(&mut self, reach: usize, position: usize, tokens: usize) {
        let earlier = position.min(reach - 1) as u64;
        // The first `growing` tokens each see one position more than the token before. After them the window is full.
        let tokens = tokens as u64;
        let growing = (reach as u64 - earlier).min(tokens);
        self.context += earlier + tokens;
        self.pairs += tokens * (earlier + growing) - growing * growing.saturating_sub(1) / 2;
    }
}

/// The seconds that [`AttentionWork`] takes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct AttentionCost {
    /// For each of [`AttentionWork::context`].
    pub per_context: f64,
    /// For each of [`AttentionWork::pairs`].
    pub per_pair: f64,
    /// The most positions that a token sees, sinks included. 0 if it sees all.
    pub window: u32,
}

impl AttentionCost {
    /// [`Self::window`], as [`AttentionWork::add_row`] takes it.
    #[inline]
    pub fn reach(&self) -> usize {
        if self.window == 0 { usize::MAX } else { self.window as usize }
    }

    /// The seconds that this work takes.
    #[inline]
    pub fn seconds(&self, work: AttentionWork) -> f64 {
        // Routers call this for every worker and request, and `i64` converts to `f64` faster than `u64` does.
        self.per_context * work.context as i64 as f64 + self.per_pair * work.pairs as i64 as f64
    }

    #[inline]
    fn row_seconds(&self, position: usize, tokens: usize) -> f64 {
        let mut work = AttentionWork::default();
        work.add_row(self.reach(), position, tokens);
        self.seconds(work)
    }
}

/// The weights of a mixture of experts that a step of one token leaves unread, as bytes or as seconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OtherExperts {
    /// The size or the reading time of all those weights.
    pub total: f64,
    /// The share of a layer's experts that one token takes: k of E.
    pub token_share: f64,
}

impl OtherExperts {
    /// How much of [`Self::total`] a step of `tokens` tokens reads.
    ///
    /// Tokens are taken to choose evenly and independently, so n of them read E × (1 − (1 − k/E)ⁿ) experts.
    #[inline]
    pub fn read_by(&self, tokens: f64) -> f64 {
        let further_tokens = (tokens - 1.0).max(0.0);
        self.total * (1.0 - (1.0 - self.token_share).powf(further_tokens))
    }
}

/// A worker's measured speed: the seconds that a step takes, as a sum over its [`StepShape`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct StepCost {
    /// For reading the weights that one token needs.
    pub per_step: f64,
    /// For reading the other experts, if the model is a mixture of experts.
    pub other_experts: Option<OtherExperts>,
    /// For each of [`StepShape::rows`]: reading and writing its recurrent state. 0 if the model has none.
    pub per_row: f64,
    /// For each of [`StepShape::tokens`], in the matmuls and the recurrent layers.
    pub per_token: f64,
    /// For each of [`StepShape::outputs`].
    pub per_output: f64,
    /// For [`StepShape::wide`].
    pub wide: AttentionCost,
    /// For [`StepShape::narrow`], if the model has such groups. If their windows differ, all count as the widest.
    pub narrow: Option<AttentionCost>,
}

impl StepCost {
    /// Adds to `shape` a row of `tokens` tokens that starts at `position` and wants `outputs` rows of logits.
    #[inline]
    pub fn add_row(&self, shape: &mut StepShape, position: usize, tokens: usize, outputs: usize) {
        shape.rows += 1;
        shape.tokens += tokens as u64;
        shape.outputs += outputs as u64;
        shape.wide.add_row(self.wide.reach(), position, tokens);
        if let Some(narrow) = &self.narrow {
            shape.narrow.add_row(narrow.reach(), position, tokens);
        }
    }

    /// The wide part, then the narrow one if there is one.
    #[inline]
    pub fn attention(&self) -> impl Iterator<Item = &AttentionCost> {
        std::iter::once(&self.wide).chain(&self.narrow)
    }

    /// The seconds for which a step of `tokens` tokens reads weights.
    #[inline]
    pub fn weights_seconds(&self, tokens: f64) -> f64 {
        self.per_step + self.other_experts.map_or(0.0, |experts| experts.read_by(tokens))
    }

    /// The seconds for which a step reads weights if it is filled with prefill, and so uses every expert.
    #[inline]
    pub fn all_weights_seconds(&self) -> f64 {
        self.per_step + self.other_experts.map_or(0.0, |experts| experts.total)
    }

    /// The seconds that a step of this shape takes.
    #[inline]
    pub fn seconds(&self, shape: &StepShape) -> f64 {
        self.weights_seconds(shape.tokens as f64)
            + self.per_row * shape.rows as f64
            + self.per_token * shape.tokens as f64
            + self.per_output * shape.outputs as f64
            + self.wide.seconds(shape.wide)
            + self.narrow.map_or(0.0, |narrow| narrow.seconds(shape.narrow))
    }

    /// The seconds that a prefill of `tokens` tokens from `position` on adds to the steps that hold it. The reading
    /// of weights is not included, and the tokens count as one row.
    #[inline]
    pub fn prefill_seconds(&self, position: usize, tokens: usize) -> f64 {
        self.per_row
            + self.per_token * tokens as i64 as f64
            + self.wide.row_seconds(position, tokens)
            + self.narrow.map_or(0.0, |narrow| narrow.row_seconds(position, tokens))
    }

    /// The seconds that decoding one token in each of `sequences` sequences adds to a step, without the reading of
    /// weights. `context_tokens` is the sum of the sequences' lengths, which are taken to be equal.
    #[inline]
    pub fn decode_seconds(&self, sequences: f64, context_tokens: f64) -> f64 {
        let narrow = self.narrow.map_or(0.0, |narrow| {
            (narrow.per_context + narrow.per_pair) * context_tokens.min(sequences * f64::from(narrow.window))
        });
        (self.per_row + self.per_token + self.per_output) * sequences
            + (self.wide.per_context + self.wide.per_pair) * context_tokens
            + narrow
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::NoiseKey;

    #[test]
    fn a_step_reads_as_many_experts_as_tokens_that_choose_at_random_do() {
        let experts = 32;
        let per_token = 4;
        let others = OtherExperts { total: f64::from(experts - per_token), token_share: 4.0 / 32.0 };
        for tokens in [1, 2, 8, 40] {
            let distinct_experts = |trial: u64| {
                let mut read = HashSet::new();
                for token in 0..tokens {
                    let mut order: Vec<u32> = (0..experts).collect();
                    order.sort_by_key(|&expert| NoiseKey::new(trial, token, expert).0);
                    read.extend(order.into_iter().take(per_token as usize));
                }
                read.len() as f64
            };
            let mean = (0..300).map(distinct_experts).sum::<f64>() / 300.0;
            let predicted = f64::from(per_token) + others.read_by(tokens.into());
            assert!((predicted / mean - 1.0).abs() < 0.02, "{tokens} tokens read {mean}, not {predicted}");
        }
    }

    #[test]
    fn a_row_costs_its_state_and_the_keys_that_its_tokens_see() {
        let part = |window| AttentionCost { per_pair: 1.0, per_context: 1000.0, window };
        for (wide, narrow) in [(0, None), (1, None), (5, None), (40, None), (0, Some(12)), (12, Some(5))] {
            let cost =
                StepCost { per_row: 0.5, wide: part(wide), narrow: narrow.map(part), ..StepCost::default() };
            for (position, tokens) in [(0, 1), (0, 9), (3, 20), (11, 1), (30, 7)] {
                let by_hand = |part: &AttentionCost| {
                    let seen = |position: usize| (position + 1).min(part.reach());
                    let pairs: usize = (position..position + tokens).map(seen).sum();
                    let context = seen(position) - 1 + tokens;
                    (pairs + 1000 * context) as f64
                };
                let expected = 0.5 + cost.attention().map(by_hand).sum::<f64>();
                let mut shape = StepShape::default();
                cost.add_row(&mut shape, position, tokens, 0);
                assert_eq!([cost.prefill_seconds(position, tokens), cost.seconds(&shape)], [expected; 2]);
                if tokens == 1 {
                    assert_eq!(cost.decode_seconds(1.0, shape.wide.context as f64), expected);
                }
            }
        }
    }
}
