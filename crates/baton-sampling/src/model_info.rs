//! What the sampling rules need to know of a model.

use std::sync::Arc;

use baton_core::{ModelCard, TokenId};
use baton_text::TextModel;

/// All jobs of a model share this.
pub(crate) struct ModelInfo {
    pub(crate) text: Arc<TextModel>,
    pub(crate) card: ModelCard,
    /// The token ids below this exist in both the tokenizer and the model.
    pub(crate) vocab_size: u32,
    /// The tokens that end a turn.
    pub(crate) end_tokens: Vec<TokenId>,
}

impl ModelInfo {
    pub(crate) fn new(text: Arc<TextModel>, card: ModelCard) -> Self {
        let vocab_size = card.vocab_size.min(text.tokenizer().vocab_size() as u32);
        let mut end_tokens = baton_text::end_tokens(text.tokenizer(), &card);
        end_tokens.retain(|token| token.0 < vocab_size);
        Self { text, card, vocab_size, end_tokens }
    }
}
