//! Closes reasoning that has used up its `thinking_budget`.

use baton_core::{OutputFormat, TokenId};
use baton_text::{Output, Phase, ReasoningTags, Tag, Tokenizer};

/// The most tokens by which reasoning may overrun its budget, including its closing tag. It is closed earlier at the
/// end of a sentence.
const GRACE: u32 = 64;

/// The most tokens that it takes to finish a character.
const REST_OF_CHARACTER: u32 = 3;

pub(crate) struct ThinkingBudget {
    limit: u32,
    /// The tokens that are forced in order to end reasoning.
    closing: Vec<TokenId>,
    /// How many of `closing` have been forced so far.
    closed: usize,
    at_sentence_end: bool,
    in_code_fence: bool,
    backticks: u32,
    after_digit: bool,
}

impl ThinkingBudget {
    /// `closing` is the tags and text that end reasoning.
    pub(crate) fn new(limit: u32, closing: &[&str], tokenizer: &Tokenizer) -> Self {
        let tokens = |text: &&str| match tokenizer.token(text) {
            Some(token) => vec![token],
            None => tokenizer.encode(text, false).unwrap_or_default(),
        };
        let closing = closing.iter().flat_map(tokens).collect();
        Self {
            limit,
            closing,
            closed: 0,
            at_sentence_end: true,
            in_code_fence: false,
            backticks: 0,
            after_digit: false,
        }
    }

    /// The tags and text that end reasoning. In Harmony, `opens_answer` adds the header of the answer's message. Pass
    /// false if the model may still call a tool, or if a grammar writes that header itself.
    pub(crate) fn closing(format: OutputFormat, opens_answer: bool) -> Vec<&'static str> {
        let [end, start, channel, message] =
            [Tag::END, Tag::START, Tag::CHANNEL, Tag::MESSAGE].map(Tag::spelling);
        match (Tag::is_harmony(format), opens_answer) {
            (false, _) => ReasoningTags::of(format).map(|tags| tags.close.spelling()).into_iter().collect(),
            (true, false) => vec![end],
            (true, true) => vec![end, start, "assistant", channel, "final", message],
        }
    }

    /// The token that must come next, if any.
    pub(crate) fn forced(&self, output: &Output) -> Option<TokenId> {
        if self.closed == 0 {
            let overrun = output.reasoning_tokens().checked_sub(self.limit)?;
            let left = GRACE.saturating_sub(overrun + self.closing.len() as u32);
            let is_good_place = self.at_sentence_end && !self.in_code_fence || left <= REST_OF_CHARACTER;
            let is_due = left == 0 || is_good_place && !output.is_inside_character();
            if output.phase() != Phase::Reasoning || !is_due {
                return None;
            }
        }
        self.closing.get(self.closed).copied()
    }

    /// Follows the output by one token. `reasoning` is the reasoning text that the token released.
    pub(crate) fn accept(&mut self, was_forced: bool, reasoning: &str) {
        self.closed = if was_forced { (self.closed + 1) % self.closing.len() } else { 0 };
        for c in reasoning.chars() {
            self.backticks = if c == '`' { self.backticks + 1 } else { 0 };
            self.in_code_fence ^= self.backticks == 3;
            self.at_sentence_end = match c {
                // The point of "3.14" or of a list's "2." ends nothing.
                '.' => !self.after_digit,
                '!' | '?' | '\n' | '。' | '！' | '？' => true,
                ' ' | '"' | '”' | ')' => self.at_sentence_end,
                _ => false,
            };
            self.after_digit = c.is_ascii_digit();
        }
    }
}
