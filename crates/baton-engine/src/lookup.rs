//! Drafts that need no model. A sequence is guessed to go on as it did after the same tokens before (prompt lookup).

use std::collections::HashMap;

use baton_core::TokenId;

use crate::acceptance::learn;

/// The n-gram lengths that are indexed, longest first.
const ORDERS: [usize; 2] = [4, 2];
/// The initial acceptance rates after a match of at least 2, 4, 8 and 16 tokens.
const FIRST_ACCEPTANCE: [f64; 4] = [0.2, 0.45, 0.7, 0.85];

/// What a sequence keeps for drafting without a model.
#[derive(Default)]
pub(crate) struct LookupDrafts {
    pub(crate) ngrams: Ngrams,
    /// The next tokens that its grammar forces.
    pub(crate) forced: Vec<TokenId>,
    /// The seconds that its newest drafts from `ngrams` or `forced` are expected to save.
    pub(crate) gain: f64,
}

/// An earlier place whose tokens are those that the sequence now ends in.
#[derive(Clone, Copy)]
struct Match {
    /// The position of the token that followed there.
    next: usize,
    length: usize,
}

impl Match {
    /// The index of this match's acceptance rate.
    fn class(self) -> usize {
        (self.length.ilog2() as usize - 1).min(FIRST_ACCEPTANCE.len() - 1)
    }

    fn extended(self) -> Self {
        Self { next: self.next + 1, length: self.length + 1 }
    }
}

/// An index of one sequence's n-grams, which takes constant time for each new token.
pub(crate) struct Ngrams {
    /// For each n-gram's digest, the position after its newest occurrence.
    after: HashMap<u64, u32>,
    seen: usize,
    current: Option<Match>,
    /// The acceptance rate for each class of match. It is learnt from every generated token, drafted or not, so it
    /// stays current while nothing is drafted.
    acceptance: [f64; FIRST_ACCEPTANCE.len()],
}

impl Default for Ngrams {
    fn default() -> Self {
        Self { after: HashMap::new(), seen: 0, current: None, acceptance: FIRST_ACCEPTANCE }
    }
}

impl Ngrams {
    /// The number of tokens that have been indexed or skipped.
    pub(crate) fn seen(&self) -> usize {
        self.seen
    }

    /// Skips the tokens before `position` that have not been indexed yet.
    pub(crate) fn skip_to(&mut self, position: usize) {
        if position > self.seen {
            self.seen = position;
            self.current = None;
        }
    }

    /// Indexes the new tokens at the end of `tokens`. The first `prompt_tokens` do not count towards the acceptance
    /// rates.
    pub(crate) fn follow(&mut self, tokens: &[TokenId], prompt_tokens: usize) {
        for end in self.seen + 1..=tokens.len() {
            if let Some(current) = self.current {
                let right = tokens[current.next] == tokens[end - 1];
                if end > prompt_tokens {
                    learn(&mut self.acceptance[current.class()], right);
                }
                self.current = right.then(|| current.extended());
            }
            for length in ORDERS.into_iter().filter(|&length| length <= end) {
                let earlier = self.after.insert(digest(&tokens[end - length..end]), end as u32);
                if let Some(next) = earlier
                    && self.current.is_none_or(|current| current.length < length)
                {
                    self.current = Some(Match { next: next as usize, length });
                }
            }
        }
        self.seen = tokens.len();
    }

    /// The guessed tokens, each with the chance that it is right if those before it are.
    pub(crate) fn guesses<'a>(&'a self, tokens: &'a [TokenId]) -> impl Iterator<Item = (TokenId, f64)> + 'a {
        self.current.into_iter().flat_map(move |current| {
            let places = std::iter::successors(Some(current), |place| Some(place.extended()));
            // Past the end, the guess repeats itself, as a loop does.
            tokens[current.next..]
                .iter()
                .cycle()
                .zip(places)
                .map(|(&token, place)| (token, self.acceptance[place.class()]))
        })
    }
}

/// Hashes an n-gram. A collision costs only a wrong guess.
fn digest(tokens: &[TokenId]) -> u64 {
    tokens.iter().fold(1, |sum, token| sum.wrapping_mul(0x9E37_79B9_7F4A_7C15).wrapping_add(token.0.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn guess(tokens: &[u32]) -> Vec<u32> {
        let tokens: Vec<_> = tokens.iter().copied().map(TokenId).collect();
        let mut ngrams = Ngrams::default();
        ngrams.follow(&tokens, 0);
        ngrams.guesses(&tokens).take(4).map(|(token, _)| token.0).collect()
    }

    #[test]
    fn it_guesses_what_followed_the_longest_match() {
        assert_eq!(guess(&[1, 2, 3]), [0; 0]);
        assert_eq!(guess(&[1, 2, 3, 1, 2]), [3, 1, 2, 3]);
        assert_eq!(guess(&[1, 2, 3, 4, 5, 6, 9, 3, 4, 7, 1, 2, 3, 4]), [5, 6, 9, 3]);
    }
}
