//! A conversation as a caller gives it.

use baton_core::{MediaSpan, TokenId};

/// A conversation, and how to make a prompt of it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Chat {
    /// Oldest first.
    pub messages: Vec<Message>,
    /// The tools to tell the model about.
    pub tools: Vec<ToolDefinition>,
    /// Extra variables for the template, as a JSON object. May be empty.
    pub template_variables: String,
    /// Continues the last message instead of opening a new one.
    pub continue_final_message: bool,
    /// Ends the prompt after the last message, without opening the assistant's.
    pub omit_generation_prompt: bool,
    /// The model's context. A prompt that is far longer is refused without tokenizing all of it.
    pub context: Option<usize>,
    /// Drops the oldest turns of a prompt that would have more tokens than this.
    pub truncate_to: Option<usize>,
    /// What the template's `strftime_now` reads, in seconds since 1970. It is shown in UTC.
    pub now: i64,
}

/// One message. An empty string is a field that was not set.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Message {
    /// `system`, `user`, `assistant`, `tool`, or another that the template knows.
    pub role: String,
    /// Always text: spelling a control token here does not produce one.
    pub content: Option<String>,
    /// Text and images, which follow `content`. Where there is no image, the texts are joined by line feeds.
    pub parts: Vec<Part>,
    /// The speaker's or the tool's name.
    pub name: String,
    /// What an assistant thought before it answered.
    pub reasoning: String,
    /// The calls that an assistant made.
    pub tool_calls: Vec<ToolCall>,
    /// The call that a tool's message answers.
    pub tool_call_id: String,
}

/// A piece of a message's content.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Part {
    /// Always text, as [`Message::content`] is.
    Text(String),
    /// An image whose tokens have been worked out.
    Image(PromptImage),
}

/// How an image is written in a prompt. `placeholder` comes from the model's card, and the rest from its preprocessor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PromptImage {
    /// The control token that the template writes for an image.
    pub mark: &'static str,
    /// The text that replaces `mark`. It is trusted, so it may spell out control tokens.
    pub text: String,
    /// The token that `text` has once for each cell of `grids`.
    pub placeholder: TokenId,
    /// The grid of each tile. Their `start` is ignored.
    pub grids: Vec<MediaSpan>,
}

/// A call in an earlier message.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ToolCall {
    /// What the tool's answer refers to.
    pub id: String,
    /// The tool's name.
    pub name: String,
    /// A JSON object. Anything else, such as that of a call that was cut off, is read as an empty one.
    pub arguments: String,
}

/// A tool, as the model is told of it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ToolDefinition {
    /// The name that a call gives.
    pub name: String,
    /// What the tool does. A template can tell an empty description from none.
    pub description: Option<String>,
    /// The JSON Schema of its arguments. May be empty.
    pub parameters: String,
}
