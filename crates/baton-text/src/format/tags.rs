//! Which tags each output format puts around reasoning and tool calls.

use baton_core::{OutputFormat, ReasoningFormat, TokenId, ToolFormat};

use super::CallForm;
use crate::{Tag, Tokenizer};

impl Tag {
    /// The tag's own token, if the tokenizer has one.
    pub fn token(self, tokenizer: &Tokenizer) -> Option<TokenId> {
        tokenizer.token(self.0)
    }

    /// The tag that opens a tool call in a form that has one.
    pub fn opening_call(format: ToolFormat) -> Option<Self> {
        match format {
            ToolFormat::Hermes => Some(Self::TOOL_CALL),
            ToolFormat::Llama3 => Some(Self::PYTHON_TAG),
            ToolFormat::Mistral => Some(Self::TOOL_CALLS),
            _ => CallForm::of(format)?.openers.first().copied().map(Self),
        }
    }

    /// Whether output in this format is made of Harmony messages, which carry reasoning and calls alike.
    pub fn is_harmony(format: OutputFormat) -> bool {
        format.reasoning == ReasoningFormat::Harmony || format.tools == ToolFormat::Harmony
    }
}

/// The tags around a model's reasoning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReasoningTags {
    /// Opens reasoning.
    pub open: Tag,
    /// Follows the opening tag, and is not part of the reasoning.
    pub(crate) label: Option<Tag>,
    /// Closes reasoning.
    pub close: Tag,
}

impl ReasoningTags {
    pub(super) const THINK: Self = Self { open: Tag::THINK, label: None, close: Tag::THINK_END };
    pub(super) const MISTRAL: Self = Self { open: Tag("[THINK]"), label: None, close: Tag("[/THINK]") };
    pub(super) const GEMMA4: Self =
        Self { open: Tag("<|channel>"), label: Some(Tag("thought\n")), close: Tag("<channel|>") };

    /// `None` for a model that does not reason, or does so in Harmony messages.
    pub fn of(format: OutputFormat) -> Option<Self> {
        match format.reasoning {
            _ if Tag::is_harmony(format) => None,
            ReasoningFormat::None | ReasoningFormat::Harmony => None,
            ReasoningFormat::ThinkTags => Some(Self::THINK),
            ReasoningFormat::Mistral => Some(Self::MISTRAL),
            ReasoningFormat::Gemma4 => Some(Self::GEMMA4),
        }
    }

    /// The opening and the closing tag.
    pub fn pair(self) -> [Tag; 2] {
        [self.open, self.close]
    }

    /// The text before the tag, if `text` ends just after reasoning was opened.
    pub(crate) fn strip_opening(self, text: &str) -> Option<&str> {
        let unlabelled = self.label.and_then(|label| text.strip_suffix(label.0)).unwrap_or(text);
        unlabelled.trim_end().strip_suffix(self.open.0)
    }
}
