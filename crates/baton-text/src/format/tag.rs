//! Which tags each output format puts around reasoning and tool calls.

use baton_core::{OutputFormat, ReasoningFormat, TokenId, ToolFormat};

use super::CallForm;
use crate::Tokenizer;

/// A fixed string that structures a model's output, such as `<think>`. It may be one token or several.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tag(pub(crate) &'static str);

impl Tag {
    /// Opens reasoning.
    pub const THINK: Self = Self("<think>");
    /// Closes reasoning.
    pub const THINK_END: Self = Self("</think>");
    /// Opens a Hermes call.
    pub const TOOL_CALL: Self = Self("<tool_call>");
    /// Closes a Hermes call.
    pub const TOOL_CALL_END: Self = Self("</tool_call>");
    /// May come before a Llama 3 call.
    pub const PYTHON_TAG: Self = Self("<|python_tag|>");
    /// Opens Mistral's calls.
    pub const TOOL_CALLS: Self = Self("[TOOL_CALLS]");
    /// Comes between a Mistral call's name and its id.
    pub const CALL_ID: Self = Self("[CALL_ID]");
    /// Comes before a Mistral call's arguments.
    pub const ARGS: Self = Self("[ARGS]");
    /// Opens and closes a string in a Gemma 4 call.
    pub const QUOTE: Self = Self("<|\"|>");
    /// Opens a Harmony message's header.
    pub const START: Self = Self("<|start|>");
    /// Comes before a Harmony message's channel.
    pub const CHANNEL: Self = Self("<|channel|>");
    /// Comes before a Harmony message's content type.
    pub const CONSTRAIN: Self = Self("<|constrain|>");
    /// Opens a Harmony message's body.
    pub const MESSAGE: Self = Self("<|message|>");
    /// Closes a Harmony message.
    pub const END: Self = Self("<|end|>");
    /// Closes a Harmony call, and the turn.
    pub const CALL: Self = Self("<|call|>");
    /// Closes a Harmony answer, and the turn.
    pub const RETURN: Self = Self("<|return|>");

    /// The tag as text.
    pub const fn spelling(self) -> &'static str {
        self.0
    }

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
