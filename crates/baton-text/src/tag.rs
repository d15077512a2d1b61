//! The tags that models write around reasoning and tool calls.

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
}
