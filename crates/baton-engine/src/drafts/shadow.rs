//! What a draft model keeps of one sequence.

use baton_core::{Draw, Paging, STATES_PER_SEQUENCE, SequenceId, TokenId};

use super::prices::learn;
use super::shadow_states::ShadowStates;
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
    /// Set by [`Self::catch_up`] if the draft model has recurrent layers. They leave no snapshots.
    pub(super) states: Option<ShadowStates>,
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
            states: None,
            computed: 0,
            published: 0,
            guesses: Vec::new(),
            guessed_from: 0,
            odds: FIRST_ODDS,
            odds_by_confidence: FIRST_ODDS_BY_CONFIDENCE,
            draw: Draw::default(),
        }
    }

    pub(super) fn held_count(&self, paging: &Paging) -> usize {
        let states = if self.states.is_some() { STATES_PER_SEQUENCE } else { 0 };
        self.tables.held_count() + states * paging.state_pages()
    }

    pub(super) fn release(self, pool: &mut Pool) {
        let of_states = self.states.into_iter().flat_map(ShadowStates::into_pages);
        for page in self.tables.into_pages().chain(of_states) {
            pool.release(page);
        }
    }

    pub(super) fn rest(&mut self) {
        self.odds += RECOVERY * (FIRST_ODDS - self.odds).max(0.0);
    }

    /// Learns from the last guesses, forgets the wrong ones, shares pages through the cache, and frees
    /// those behind its windows. Returns whether it can guess now.
    pub(super) fn catch_up(&mut self, sequence: &Sequence, paging: &Paging, pool: &mut Pool) -> bool {
        if paging.has_state() && self.states.is_none() {
            let Some(states) = ShadowStates::allocate(paging, pool) else { return false };
            self.states = Some(states);
        }
        if self.tables.len() == 0 {
            self.published = longest_hit(sequence.cacheable(), paging, pool);
            self.tables = PageTables::from_hit(&sequence.cacheable()[..self.published], paging, pool);
            self.computed = self.published * paging.page_tokens();
        }
        let (tokens, fed) = (&sequence.text.tokens, self.computed);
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
        if let Some(states) = &mut self.states {
            self.computed = states.resume(fed, self.computed);
        }
        let mut surplus = Vec::new();
        while self.published < self.computed / paging.page_tokens() {
            self.tables.publish(self.published, sequence.text.names[self.published], pool, &mut surplus);
            self.published += 1;
        }
        // No wrong guess lies before `computed`, so it never goes back behind this point.
        self.tables.trim(self.computed, &mut surplus);
        surplus.into_iter().for_each(|page| pool.release(page));
        // A state cannot take the newest token in twice, so it then waits for the next.
        self.computed < tokens.len()
    }

    /// Notes a guess, and returns the chance that it is right.
    pub(super) fn guess(&mut self, token: TokenId, confidence: f32) -> f64 {
        let class = ((confidence * 5.0) as usize).min(4);
        self.guesses.push((token, class));
        self.odds_by_confidence[class]
    }
}
