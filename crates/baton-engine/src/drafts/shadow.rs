//! What a draft model keeps of one sequence.

use baton_core::{Draw, Paging, SequenceId, TokenId};

use super::prices::learn;
use crate::pool::Pool;
use crate::sequence::Sequence;
use crate::table::{PageTables, longest_hit};

/// The chance that a guess is right before any is seen,
const FIRST_ODDS: f64 = 0.6;
/// and by the fifth that the draft model's confidence in it falls into.
const FIRST_ODDS_BY_CONFIDENCE: [f64; 5] = [0.25, 0.45, 0.6, 0.75, 0.93];
/// While nothing is guessed, the odds creep back by this share a step, so that drafting is tried again.
const RECOVERY: f64 = 0.005;

pub(super) struct Shadow {
    pub(super) id: SequenceId,
    pub(super) tables: PageTables,
    /// The positions that the draft model has computed, those of guesses included.
    pub(super) computed: usize,
    published: usize,
    /// The guesses for the positions from `guessed_from` on, each with its class of confidence.
    guesses: Vec<(TokenId, usize)>,
    guessed_from: usize,
    /// The chance that the next guess is right.
    pub(super) odds: f64,
    odds_by_confidence: [f64; 5],
    /// How the sequence draws its next token.
    pub(super) draw: Draw,
}

impl Shadow {
    /// It holds no pages until [`Self::catch_up`].
    pub(super) fn new(id: SequenceId, paging: &Paging) -> Self {
        Self {
            id,
            tables: PageTables::empty(paging),
            computed: 0,
            published: 0,
            guesses: Vec::new(),
            guessed_from: 0,
            odds: FIRST_ODDS,
            odds_by_confidence: FIRST_ODDS_BY_CONFIDENCE,
            draw: Draw::default(),
        }
    }

    pub(super) fn rest(&mut self) {
        self.odds += RECOVERY * (FIRST_ODDS - self.odds).max(0.0);
    }

    /// Learns from the last guesses, forgets the wrong ones, shares pages through the cache, and frees
    /// those behind its windows.
    pub(super) fn catch_up(&mut self, sequence: &Sequence, paging: &Paging, pool: &mut Pool) {
        if self.tables.len() == 0 {
            self.published = longest_hit(sequence.cacheable(), paging, pool);
            self.tables = PageTables::from_hit(&sequence.cacheable()[..self.published], paging, pool);
            self.computed = self.published * paging.page_tokens();
        }
        let tokens = &sequence.text.tokens;
        for ((position, (guess, class)), &token) in
            (self.guessed_from..).zip(self.guesses.drain(..)).zip(&tokens[self.guessed_from..])
        {
            learn(&mut self.odds, guess == token);
            learn(&mut self.odds_by_confidence[class], guess == token);
            if guess != token {
                self.computed = self.computed.min(position);
                break;
            }
        }
        // The newest token is computed again if need be, as its logits give the first guess.
        self.computed = self.computed.min(tokens.len() - 1);
        self.guessed_from = tokens.len();
        let mut surplus = Vec::new();
        while self.published < self.computed / paging.page_tokens() {
            self.tables.publish(self.published, sequence.text.names[self.published], pool, &mut surplus);
            self.published += 1;
        }
        // No wrong guess lies before `computed`, so it never goes back behind this point.
        self.tables.trim(self.computed, &mut surplus);
        surplus.into_iter().for_each(|page| pool.release(page));
    }

    /// Notes a guess, and returns the chance that it is right.
    pub(super) fn guess(&mut self, token: TokenId, confidence: f32) -> f64 {
        let class = ((confidence * 5.0) as usize).min(4);
        self.guesses.push((token, class));
        self.odds_by_confidence[class]
    }
}
