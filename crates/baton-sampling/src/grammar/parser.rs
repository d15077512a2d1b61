//! llguidance's parser, with a count of its work and memory.
//!
//! The lexer is built lazily, so the cost of a mask depends on every call before it. Each choice therefore has its
//! own copy of the parser, which gets the same calls for a token whether that token is drawn or replayed.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use baton_core::{Error, Result, TokenId};
use llguidance::earley::ParserStats;
use llguidance::panic_utils::catch_unwind;
use llguidance::{CancellationHandle, TokenParser};

use super::quota::{GrammarQuota, Usage};
use super::{Mask, explain};
use crate::model_info::ModelInfo;

/// The units of work, about a nanosecond each, in one unit of the lexer's fuel and in one Earley item.
const WORK_PER_FUEL: u64 = 16;
const WORK_PER_ITEM: u64 = 32;
/// What the parser keeps for each item and row of its chart, with the slack of its vectors.
const BYTES_PER_ITEM: usize = 8;
const BYTES_PER_ROW: usize = 128;
const BYTES_PER_STATE: usize = 128;
/// The rest of the memory of a copy of the parser. These constants are fitted to the allocations of schemas, tool lists
/// and regexes.
const LEAST_BYTES: usize = 24 << 10;
const BYTES_PER_LEXEME: usize = 256;
const BYTES_PER_REGEX_NODE: usize = 64;
/// The most masks that are computed ahead, for drafts.
const MOST_FORCED: usize = 16;
/// A mask that allows more tokens than this is taken to force none.
const MOST_CANDIDATES: usize = 64;

/// What a grammar allows after some tokens.
pub(super) struct AllowedTokens {
    /// See [`LogitEdits::allowed`](baton_core::LogitEdits::allowed).
    pub(super) words: Vec<u32>,
    pub(super) can_end: bool,
    /// The longest allowed token that every other allowed one starts with, or is the start of.
    pub(super) forced: Option<TokenId>,
}

pub(super) struct Parser {
    model: Arc<ModelInfo>,
    inner: TokenParser,
    usage: Usage,
    /// The chart's part of `usage.bytes`. The rest is the lexer's growth.
    chart_bytes: usize,
    /// The lexer's size at the first mask, which all choices start from.
    first_lexer_bytes: usize,
}

impl Parser {
    /// Returns a parser and its first mask. Computing that mask also detects a grammar that matches nothing.
    pub(super) fn new(
        model: &Arc<ModelInfo>,
        mut inner: TokenParser,
    ) -> Result<(Self, AllowedTokens), String> {
        inner.start_without_prompt();
        let mut parser = Self {
            model: Arc::clone(model),
            inner,
            usage: Usage::default(),
            chart_bytes: 0,
            first_lexer_bytes: 0,
        };
        let before = parser.inner.parser_stats().clone();
        let allowed = parser.allowed()?;
        let first = parser.inner.parser_stats().delta(&before);
        parser.usage.last_work = WORK_PER_FUEL * first.lexer_cost + earley_work(&first);
        parser.first_lexer_bytes = parser.lexer_bytes();
        Ok((parser, allowed))
    }

    /// A deep copy. A plain clone would share the lexer, and so its limits.
    pub(super) fn copy(&self) -> Self {
        Self { model: Arc::clone(&self.model), inner: self.inner.deep_clone(), ..*self }
    }

    pub(super) fn usage(&self) -> Usage {
        self.usage
    }

    pub(super) fn cancellation(&mut self) -> CancellationHandle {
        self.inner.enable_cancellation()
    }

    /// An estimate of the memory of a copy. A copy's tables have no spare capacity, but it also holds the source of
    /// every lexeme.
    pub(super) fn copy_bytes(&self) -> usize {
        let stats = self.inner.parser.lexer_stats();
        let lexemes = BYTES_PER_LEXEME * stats.num_regexps + BYTES_PER_REGEX_NODE * stats.num_ast_nodes;
        LEAST_BYTES + lexemes + self.lexer_bytes() * 3 / 4
    }

    /// An estimate of the lexer's memory. llguidance's own count leaves out much of each state, such as its set of
    /// lexemes.
    fn lexer_bytes(&self) -> usize {
        let stats = self.inner.parser.lexer_stats();
        stats.num_bytes + stats.num_states * (BYTES_PER_STATE + stats.num_regexps / 8)
    }

    /// Takes a token that the last mask allowed, and computes the next mask. An error leaves it unusable.
    pub(super) fn advance(&mut self, token: TokenId, quota: GrammarQuota) -> Result<AllowedTokens> {
        let before = self.inner.parser_stats().clone();
        let fuel = self.inner.parser.lexer_stats().total_fuel_spent;
        let captures = self.inner.captures().len();
        self.call(|inner| inner.consume_token(token.0)).map_err(failed)?;
        let chart = self.inner.parser_stats().delta(&before);
        self.call(TokenParser::check_stop).map_err(failed)?;
        let allowed = self.allowed().map_err(failed)?;

        let captured = self.inner.captures()[captures..].iter();
        self.chart_bytes +=
            captured.map(|(name, text)| BYTES_PER_ROW + name.len() + text.len()).sum::<usize>();
        self.chart_bytes += BYTES_PER_ITEM * chart.all_items + BYTES_PER_ROW * chart.rows;
        let fuel = self.inner.parser.lexer_stats().total_fuel_spent - fuel;
        let work = WORK_PER_FUEL * fuel as u64 + earley_work(&self.inner.parser_stats().delta(&before));
        self.usage = Usage {
            tokens: self.usage.tokens + 1,
            bytes: self.chart_bytes + self.lexer_bytes().saturating_sub(self.first_lexer_bytes),
            work: self.usage.work + work,
            last_work: work,
        };
        quota.check(self.usage).map(|()| allowed)
    }

    /// Returns `first`, followed by the mask after each token that the grammar then forces.
    ///
    /// A copy of the parser computes them, since drafts must not bring the choice nearer to its quota. The list ends
    /// before any token at which the choice would exceed that quota.
    pub(super) fn look_ahead(&self, first: AllowedTokens, quota: GrammarQuota) -> Vec<Arc<AllowedTokens>> {
        let mut copy = None;
        let next = |last: &AllowedTokens| {
            let token = last.forced?;
            copy.get_or_insert_with(|| self.copy()).advance(token, quota).ok()
        };
        std::iter::successors(Some(first), next).take(MOST_FORCED).map(Arc::new).collect()
    }

    fn allowed(&mut self) -> Result<AllowedTokens, String> {
        let can_end = self.call(|inner| Ok::<_, String>(inner.is_accepting()))?;
        if self.inner.stopped() {
            return Ok(AllowedTokens { words: Vec::new(), can_end, forced: None });
        }
        let set = self.call(TokenParser::compute_mask)?;
        let vocab_size = self.model.vocab_size;
        let mut words: Vec<u32> =
            set.as_slice().iter().copied().take(vocab_size.div_ceil(32) as usize).collect();
        let mut mask = Mask(&mut words);
        mask.forbid(TokenId(vocab_size));
        if !can_end && mask.is_empty() {
            return Err("no token can continue it".into());
        }
        let is_narrow = !can_end && set.num_set() <= MOST_CANDIDATES;
        let candidates: Vec<TokenId> = if is_narrow { set.iter().map(TokenId).collect() } else { Vec::new() };
        Ok(AllowedTokens { words, can_end, forced: self.forced_among(&candidates) })
    }

    fn forced_among(&self, candidates: &[TokenId]) -> Option<TokenId> {
        let bytes = |token: &TokenId| self.model.text.tokenizer().token_bytes(*token);
        let agree = |one: &[u8], other: &[u8]| one.starts_with(other) || other.starts_with(one);
        let is_forced = |token: &TokenId| candidates.iter().all(|other| agree(bytes(token), bytes(other)));
        candidates.iter().copied().filter(is_forced).max_by_key(|token| bytes(token).len())
    }

    /// Calls llguidance, and turns its error or its panic into a message for the caller.
    fn call<T, E: ToString>(
        &mut self,
        call: impl FnOnce(&mut TokenParser) -> Result<T, E>,
    ) -> Result<T, String> {
        let outcome = catch_unwind(AssertUnwindSafe(|| Ok(call(&mut self.inner))));
        outcome.map_err(|panic| explain(&panic.to_string()))?.map_err(|error| explain(&error.to_string()))
    }
}

/// The work of the Earley parser. Each new item is compared with the others in its row, so the wide rows of an
/// ambiguous grammar cost the square of their width.
fn earley_work(stats: &ParserStats) -> u64 {
    let items = stats.all_items as u64;
    items * (WORK_PER_ITEM + items / stats.rows.max(1) as u64)
}

fn failed(why: String) -> Error {
    Error::invalid(format!("the grammar cannot be followed any further: {why}; simplify it"))
}
