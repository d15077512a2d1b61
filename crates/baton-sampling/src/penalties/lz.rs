//! The LZ penalty, on tokens that would repeat a recent 3- to 5-gram.

use std::collections::VecDeque;

use baton_core::TokenId;

use crate::edits::Edits;

/// How many of the latest tokens are searched.
const WINDOW: usize = 256;
/// The lengths of the shortest and the longest n-grams that are penalised.
const SHORTEST: usize = 3;
const LONGEST: usize = 5;

#[derive(Clone)]
pub(super) struct LzPenalty {
    penalty: f32,
    recent: VecDeque<TokenId>,
}

impl LzPenalty {
    pub(super) fn new(penalty: f32, prompt: &[TokenId]) -> Self {
        Self { penalty, recent: prompt[prompt.len().saturating_sub(WINDOW)..].to_vec().into() }
    }

    pub(super) fn push(&mut self, token: TokenId) {
        if self.recent.len() == WINDOW {
            self.recent.pop_front();
        }
        self.recent.push_back(token);
    }

    pub(super) fn apply(&self, edits: &mut Edits) {
        for (place, &token) in self.recent.iter().enumerate() {
            // If the n - 1 tokens before `token` equal the latest ones, drawing it again would repeat an n-gram.
            let before = self.recent.range(..place).rev().zip(self.recent.iter().rev());
            let shared = before.take(LONGEST - 1).take_while(|(then, now)| then == now).count();
            let weight: usize = (SHORTEST..=shared + 1).map(|n| n - 2).sum();
            if weight > 0 {
                edits.penalise(token, self.penalty * weight as f32);
            }
        }
    }
}
