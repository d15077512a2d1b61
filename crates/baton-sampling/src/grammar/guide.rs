//! A grammar, as it applies to one choice's output and reasoning.

use std::sync::Arc;

use baton_core::{MaskTask, Result, TokenId};
use baton_text::{Output, Phase, ReasoningTags};

use super::cursor::Cursor;
use super::quota::GrammarQuota;
use super::{Grammar, Mask};

pub(crate) struct Guide {
    grammar: Arc<Grammar>,
    cursor: Cursor,
    /// Whether the model may still reason in think tags before the grammar applies. It is cleared when the grammar
    /// takes its first token.
    allows_reasoning: bool,
    think_token: Option<TokenId>,
}

impl Guide {
    /// Makes the guide of one choice, in a request with this many `choices`.
    pub(crate) fn new(grammar: &Arc<Grammar>, choices: usize) -> Self {
        let model = &grammar.compiler.model;
        let tags = ReasoningTags::of(model.card.format);
        let think_token = tags.and_then(|tags| tags.open.token(model.text.tokenizer()));
        Self {
            grammar: Arc::clone(grammar),
            cursor: Cursor::new(Arc::clone(grammar), GrammarQuota { choices }),
            allows_reasoning: grammar.waits_for_reasoning,
            think_token: think_token.filter(|token| token.0 < model.vocab_size),
        }
    }

    /// Whether the grammar constrains the next token. It does not during reasoning that comes before it.
    pub(crate) fn applies(&self, output: &Output) -> bool {
        !(self.allows_reasoning && output.phase() == Phase::Reasoning)
    }

    /// The token that may open reasoning here, outside the grammar.
    fn opener(&self, output: &Output) -> Option<TokenId> {
        self.think_token.filter(|_| self.allows_reasoning && !output.has_closed_reasoning())
    }

    /// Sets `mask` to the tokens that may continue the output, and says whether the output may also end here.
    pub(crate) fn fill(&mut self, mask: &mut Mask, output: &Output) -> Result<bool> {
        let allowed = self.cursor.allowed()?;
        let can_end = allowed.can_end;
        mask.0.clone_from(&allowed.words);
        if let Some(token) = self.opener(output) {
            mask.allow(token);
        }
        Ok(can_end)
    }

    pub(crate) fn must_end(&mut self, output: &Output) -> Result<bool> {
        let mut mask = Mask(&mut Vec::new());
        Ok(self.applies(output) && self.fill(&mut mask, output)? && mask.is_empty())
    }

    /// Advances by a token. Returns false if the grammar does not allow the token.
    pub(crate) fn accept(&mut self, token: TokenId, output: &Output) -> Result<bool> {
        if self.opener(output) == Some(token) {
            return Ok(true);
        }
        self.allows_reasoning = false;
        self.cursor.accept(token)
    }

    /// Whether the grammar allows any text, and the output has had no part of a call.
    pub(crate) fn is_in_free_text(&self, output: &Output) -> bool {
        self.grammar.free_text.is_some() && !output.has_begun_calls()
    }

    /// Whether the turn must go on after reasoning, to give what the grammar asks for.
    pub(crate) fn needs_answer(&self) -> bool {
        self.grammar.free_text.is_none()
    }

    /// Call this after `output` has taken an accepted token. It lets the parser skip free text.
    pub(crate) fn follow(&mut self, output: &Output) {
        if self.is_in_free_text(output) && output.partial_tag().is_empty() && !output.is_inside_character() {
            self.cursor.skip_free_text(output.has_text());
            self.allows_reasoning = self.grammar.waits_for_reasoning;
        }
    }

    /// The tokens that would finish a half-written `</think>` and go on into text that the grammar has not seen.
    pub(crate) fn tokens_past_reasoning(&self, output: &Output) -> impl Iterator<Item = TokenId> {
        let written = output.partial_tag();
        let tags = ReasoningTags::of(self.grammar.compiler.model.card.format).filter(|_| !written.is_empty());
        let rest = tags.and_then(|tags| tags.close.spelling().strip_prefix(written));
        let candidates = if rest.is_some() { self.grammar.compiler.straddling.as_slice() } else { &[] };
        let rest = rest.unwrap_or_default().as_bytes();
        let tokenizer = self.grammar.compiler.model.text.tokenizer();
        let runs_past = move |token: &TokenId| {
            tokenizer.token_bytes(*token).strip_prefix(rest).is_some_and(|more| !more.is_empty())
        };
        candidates.iter().copied().filter(runs_past)
    }

    /// Appends the tokens that the grammar forces next, as far as they are known.
    pub(crate) fn forced(&mut self, tokens: &mut Vec<TokenId>) {
        self.cursor.forced(tokens);
    }

    pub(crate) fn task(&mut self) -> Option<MaskTask> {
        self.cursor.task()
    }

    pub(crate) fn is_ready(&self) -> bool {
        self.cursor.is_ready()
    }

    pub(crate) fn running_bytes(&self) -> usize {
        self.cursor.running_bytes()
    }

    pub(crate) fn suspend(&mut self) {
        self.cursor.suspend();
    }
}
