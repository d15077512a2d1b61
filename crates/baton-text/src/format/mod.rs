//! The formats in which models mark reasoning and tool calls.

mod detect;
mod forms;
mod tags;

use baton_core::{ModelCard, OutputFormat, TokenId};

pub(crate) use detect::detect;
pub use forms::{Arguments, CallForm, PairForm, Pieces};
pub use tags::ReasoningTags;

use crate::{Tag, TextModel, Tokenizer};

/// The tokens that end a turn: the card's, and those that the output format adds.
pub fn end_tokens(tokenizer: &Tokenizer, card: &ModelCard) -> Vec<TokenId> {
    let mut tokens = card.eos.clone();
    if Tag::is_harmony(card.format) {
        tokens.extend([Tag::CALL, Tag::RETURN].iter().filter_map(|tag| tag.token(tokenizer)));
    }
    tokens.sort_unstable();
    tokens.dedup();
    tokens
}

impl TextModel {
    /// Whether a raw prompt ends inside reasoning. For a chat, use
    /// [`ChatPrompt::reasoning_open`](crate::ChatPrompt::reasoning_open).
    pub fn leaves_reasoning_open(&self, prompt: &[TokenId], format: OutputFormat) -> bool {
        if Tag::is_harmony(format) {
            let message = self.last_harmony_message(prompt).unwrap_or_default();
            let is_open = !message.ends_with(Tag::END.spelling());
            is_open
                && message
                    .split_once(Tag::MESSAGE.spelling())
                    .is_some_and(|(head, _)| head.contains("analysis"))
        } else {
            ReasoningTags::of(format).is_some_and(|tags| {
                let turn = self.last_turn(prompt, tags);
                turn.rfind(tags.open.spelling()) > turn.rfind(tags.close.spelling())
            })
        }
    }

    /// Whether the prompt has just closed reasoning, as Qwen3's does with `enable_thinking` off.
    pub(crate) fn has_closed_reasoning(&self, prompt: &[TokenId], format: OutputFormat) -> bool {
        let end = &prompt[prompt.len().saturating_sub(32)..];
        ReasoningTags::of(format)
            .is_some_and(|tags| self.last_turn(end, tags).trim_end().ends_with(tags.close.spelling()))
    }

    /// The text after the last special token that is not one of the reasoning tags.
    fn last_turn(&self, prompt: &[TokenId], tags: ReasoningTags) -> String {
        let tags = tags.pair().map(|tag| tag.token(&self.tokenizer));
        let ends_turn = |token: &TokenId| self.tokenizer.is_special(*token) && !tags.contains(&Some(*token));
        self.tokenizer.decode(prompt.rsplit(ends_turn).next().unwrap_or_default(), true)
    }

    /// The text after the last `<|start|>`.
    pub(crate) fn last_harmony_message(&self, prompt: &[TokenId]) -> Option<String> {
        match Tag::START.token(&self.tokenizer) {
            Some(start) => {
                let at = prompt.iter().rposition(|&token| token == start)?;
                Some(self.tokenizer.decode(&prompt[at + 1..], true))
            }
            None => {
                Some(self.tokenizer.decode(prompt, true).rsplit_once(Tag::START.spelling())?.1.to_owned())
            }
        }
    }
}
