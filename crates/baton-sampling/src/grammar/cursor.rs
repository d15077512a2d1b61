//! One choice's place in a grammar: the masks that are known, and the work on the next one.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use baton_core::{Error, MaskTask, Reason, Result, TokenId};
use llguidance::CancellationHandle;

use super::Grammar;
use super::parser::{AllowedTokens, Parser};
use super::quota::{GrammarQuota, Usage};

/// Masks are computed ahead, for drafts, only while one mask takes less work than this and a copy of the parser less
/// memory.
const LOOK_AHEAD_WORK: u64 = 1 << 20;
const LOOK_AHEAD_BYTES: usize = 4 << 20;

pub(super) struct Cursor {
    grammar: Arc<Grammar>,
    quota: GrammarQuota,
    /// Every token that the grammar has accepted.
    tokens: Vec<TokenId>,
    /// The next token's mask, then the mask after each forced token. Empty until `pending` is done.
    known: VecDeque<Arc<AllowedTokens>>,
    pending: Option<Arc<Advance>>,
    parser: Arc<SharedParser>,
    /// How many of `tokens` have been given to `parser`.
    given: usize,
    /// The parser's usage as of the last [`Advance`] whose outcome was read.
    usage: Usage,
    /// Whether the next [`Advance`] should also compute the masks after forced tokens.
    wants_drafts: bool,
}

/// The choice's own parser. Any thread may advance it, one at a time.
#[derive(Default)]
struct SharedParser {
    /// Copied from the grammar's when it is first needed.
    parser: Mutex<Option<Parser>>,
    cancellation: OnceLock<CancellationHandle>,
}

/// The work of giving some tokens to the parser and computing the next mask. The first thread that needs the outcome
/// does the work.
struct Advance {
    grammar: Arc<Grammar>,
    parser: Arc<SharedParser>,
    tokens: Vec<TokenId>,
    quota: GrammarQuota,
    looks_ahead: bool,
    outcome: OnceLock<Result<Advanced>>,
}

struct Advanced {
    masks: Vec<Arc<AllowedTokens>>,
    usage: Usage,
}

impl Cursor {
    pub(super) fn new(grammar: Arc<Grammar>, quota: GrammarQuota) -> Self {
        Self {
            usage: grammar.parser.usage(),
            known: grammar.first_masks.iter().cloned().collect(),
            grammar,
            quota,
            tokens: Vec::new(),
            pending: None,
            parser: Arc::default(),
            given: 0,
            wants_drafts: false,
        }
    }

    /// Restarts the grammar after free text, so that long text costs the parser nothing. `has_text` is false while
    /// the text is only whitespace.
    pub(super) fn skip_free_text(&mut self, has_text: bool) {
        let grammar = Arc::clone(&self.grammar);
        let Some(free_text) = &grammar.free_text else { return };
        *self = Self::new(Arc::clone(&grammar), self.quota);
        if has_text {
            self.tokens.push(free_text.letter);
            self.known = [Arc::clone(&free_text.allowed)].into();
        }
    }

    pub(super) fn is_ready(&self) -> bool {
        !self.known.is_empty() || self.pending.as_ref().is_some_and(|advance| advance.outcome.get().is_some())
    }

    pub(super) fn task(&mut self) -> Option<MaskTask> {
        if !self.known.is_empty() || self.pending.is_some() {
            return None;
        }
        let rebuilding = if self.given == 0 { self.usage.work + self.grammar.copy_bytes as u64 } else { 0 };
        let expected_work = rebuilding + self.usage.last_work;
        // A task that waits in a queue keeps no parser alive.
        let advance = Arc::downgrade(&self.advance());
        let run = move || {
            if let Some(advance) = advance.upgrade() {
                advance.outcome();
            }
        };
        Some(MaskTask { expected_work, run: Box::new(run) })
    }

    fn advance(&mut self) -> Arc<Advance> {
        let advance = self.pending.get_or_insert_with(|| {
            let tokens = self.tokens[self.given..].to_vec();
            self.given = self.tokens.len();
            Arc::new(Advance {
                grammar: Arc::clone(&self.grammar),
                parser: Arc::clone(&self.parser),
                tokens,
                quota: self.quota,
                looks_ahead: std::mem::take(&mut self.wants_drafts),
                outcome: OnceLock::new(),
            })
        });
        Arc::clone(advance)
    }

    /// The next token's mask. Unless that is ready, this computes it, or waits for the thread that does.
    pub(super) fn allowed(&mut self) -> Result<&AllowedTokens> {
        if self.known.is_empty() {
            let advance = self.advance();
            let advanced = advance.outcome().as_ref().map_err(Clone::clone)?;
            self.known.extend(advanced.masks.iter().cloned());
            self.usage = advanced.usage;
            self.pending = None;
        }
        Ok(&self.known[0])
    }

    /// Advances by a token. Returns false, and does nothing, if the grammar does not allow the token.
    pub(super) fn accept(&mut self, token: TokenId) -> Result<bool> {
        let allowed = self.allowed()?;
        if !super::mask::allows(&allowed.words, token) {
            return Ok(false);
        }
        if allowed.forced == Some(token) {
            self.known.pop_front();
        } else {
            self.known.clear();
        }
        self.tokens.push(token);
        Ok(true)
    }

    /// Appends the forced tokens that are known, and asks the next task to look for more.
    pub(super) fn forced(&mut self, tokens: &mut Vec<TokenId>) {
        self.wants_drafts = true;
        if self.is_ready() && self.allowed().is_ok() {
            tokens.extend(self.known.iter().map_while(|allowed| allowed.forced));
        }
    }

    pub(super) fn running_bytes(&self) -> usize {
        self.grammar.copy_bytes + self.newest_usage().bytes
    }

    fn newest_usage(&self) -> Usage {
        let advanced = self.pending.as_ref().and_then(|advance| advance.outcome.get()?.as_ref().ok());
        advanced.map_or(self.usage, |advanced| advanced.usage)
    }

    pub(super) fn suspend(&mut self) {
        if self.given == 0 {
            return;
        }
        self.usage = self.newest_usage();
        self.cancel();
        self.known.clear();
        self.pending = None;
        self.parser = Arc::default();
        self.given = 0;
    }

    /// Stops a mask that is being computed.
    fn cancel(&self) {
        if let Some(cancellation) = self.parser.cancellation.get() {
            cancellation.cancel();
        }
    }
}

impl Drop for Cursor {
    fn drop(&mut self) {
        self.cancel();
    }
}

impl Advance {
    fn outcome(&self) -> &Result<Advanced> {
        // The choice waits for this outcome, so even a panic must leave one.
        let panicked =
            |_| Err(Error::new(Reason::Internal, "computing the grammar's mask panicked, which is a bug"));
        self.outcome
            .get_or_init(|| catch_unwind(AssertUnwindSafe(|| self.compute())).unwrap_or_else(panicked))
    }

    /// Advances the parser. After an error the parser is not put back, which frees its memory at once.
    fn compute(&self) -> Result<Advanced> {
        let mut place = self.parser.parser.lock().unwrap_or_else(PoisonError::into_inner);
        let mut parser = place.take().unwrap_or_else(|| {
            let mut copy = self.grammar.parser.copy();
            self.parser.cancellation.get_or_init(|| copy.cancellation());
            copy
        });
        let (&last, earlier) = self.tokens.split_last().expect("the first mask is always known");
        // The masks of earlier tokens are not needed, but their cost must be counted as it was the first time.
        for &token in earlier {
            parser.advance(token, self.quota)?;
        }
        let allowed = parser.advance(last, self.quota)?;
        let usage = parser.usage();
        let is_cheap =
            usage.last_work < LOOK_AHEAD_WORK && self.grammar.copy_bytes + usage.bytes < LOOK_AHEAD_BYTES;
        let masks = if self.looks_ahead && is_cheap {
            parser.look_ahead(allowed, self.quota)
        } else {
            vec![Arc::new(allowed)]
        };
        *place = Some(parser);
        Ok(Advanced { masks, usage })
    }
}
