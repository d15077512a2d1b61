//! What a draft model keeps of one sequence.

use baton_core::{Draw, Paging, STATES_PER_SEQUENCE, SequenceId, TokenId};

use super::states::DraftStates;
use crate::acceptance::learn;
use crate::page_pool::PagePool;
use crate::page_table::{PageTables, longest_hit};
use crate::sequence::Sequence;

/// The initial acceptance rate.
const FIRST_ACCEPTANCE: f64 = 0.6;
/// The initial acceptance rates by the draft model's confidence in its token, in five equal ranges from 0 to 1.
const FIRST_ACCEPTANCE_BY_CONFIDENCE: [f64; 5] = [0.25, 0.45, 0.6, 0.75, 0.93];
/// A low acceptance rate returns towards the initial one by this share in each step, so that drafting is tried again.
const RECOVERY: f64 = 0.005;

pub(super) struct DraftSequence {
    pub(super) id: SequenceId,
    pub(super) tables: PageTables,
    /// Set by [`Self::catch_up`] if the draft model has recurrent layers. A draft model takes no snapshots.
    pub(super) states: Option<DraftStates>,
    /// The positions that the draft model has computed, those of guesses included.
    pub(super) computed: usize,
    /// The number of leading pages that are in the draft model's prefix cache.
    published: usize,
    /// The guesses for the positions from `guessed_from` on, each with its class of confidence.
    guesses: Vec<(TokenId, usize)>,
    guessed_from: usize,
    /// The chance that the next guess is right.
    pub(super) acceptance: f64,
    acceptance_by_confidence: [f64; 5],
    /// How the sequence draws its next token.
    pub(super) draw: Draw,
}

impl DraftSequence {
    /// Makes an entry that holds no pages until [`Self::catch_up`].
    pub(super) fn new(id: SequenceId, paging: &Paging) -> Self {
        Self {
            id,
            tables: PageTables::empty(paging),
            states: None,
            computed: 0,
            published: 0,
            guesses: Vec::new(),
            guessed_from: 0,
            acceptance: FIRST_ACCEPTANCE,
            acceptance_by_confidence: FIRST_ACCEPTANCE_BY_CONFIDENCE,
            draw: Draw::default(),
        }
    }

    pub(super) fn held_count(&self, paging: &Paging) -> usize {
        let states = if self.states.is_some() { STATES_PER_SEQUENCE } else { 0 };
        self.tables.held_count() + states * paging.state_pages()
    }

    pub(super) fn release(self, pool: &mut PagePool) {
        let of_states = self.states.into_iter().flat_map(DraftStates::into_pages);
        for page in self.tables.into_pages().chain(of_states) {
            pool.release(page);
        }
    }

    pub(super) fn recover_acceptance(&mut self) {
        self.acceptance += RECOVERY * (FIRST_ACCEPTANCE - self.acceptance).max(0.0);
    }

    /// Brings the entry up to date with the sequence, and says whether a draft can be made now.
    ///
    /// It learns from the last guesses, forgets the wrong ones, publishes whole pages, and frees the pages behind its
    /// windows.
    pub(super) fn catch_up(&mut self, sequence: &Sequence, paging: &Paging, pool: &mut PagePool) -> bool {
        if paging.has_state() && self.states.is_none() {
            let Some(states) = DraftStates::allocate(paging, pool) else { return false };
            self.states = Some(states);
        }
        if self.tables.len() == 0 {
            self.published = longest_hit(sequence.cacheable(), paging, pool);
            self.tables = PageTables::from_hit(&sequence.cacheable()[..self.published], paging, pool);
            self.computed = self.published * paging.page_tokens();
        }
        let tokens = &sequence.text.tokens;
        let fed = self.computed;
        for ((position, (guess, class)), &token) in
            (self.guessed_from..).zip(self.guesses.drain(..)).zip(&tokens[self.guessed_from..])
        {
            learn(&mut self.acceptance, guess == token);
            learn(&mut self.acceptance_by_confidence[class], guess == token);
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
            self.tables.publish(self.published, sequence.text.hashes[self.published], pool, &mut surplus);
            self.published += 1;
        }
        // All tokens before `computed` are right, so the pages that the window has left there are never needed again.
        self.tables.trim(self.computed, &mut surplus);
        for page in surplus {
            pool.release(page);
        }
        // A recurrent state cannot take in the newest token twice, so the draft model may have to wait for the next
        // token.
        self.computed < tokens.len()
    }

    /// Notes a guess, and returns the chance that it is right.
    pub(super) fn guess(&mut self, token: TokenId, confidence: f32) -> f64 {
        let class = ((confidence * 5.0) as usize).min(4);
        self.guesses.push((token, class));
        self.acceptance_by_confidence[class]
    }
}
