//! A model's text side: its tokenizer, its chat template, and the state machine from tokens to text,
//! reasoning and tool calls. Nothing here does I/O or reads a clock.

mod chat;
mod config;
mod conversation;
mod described_tools;
mod format;
mod guards;
mod history;
mod images;
mod messages;
mod output;
mod parts;
mod schema;
mod tag;
mod template;
mod tokenizer;
mod utf8;
mod vocabulary;

use baton_core::{Error, OutputFormat, Reason, Result, TextFiles};

pub use chat::ChatPrompt;
pub use format::{Arguments, CallForm, PairForm, Pieces, ReasoningTags, end_tokens};
pub use messages::{Chat, Message, Part, PromptImage, ToolCall, ToolDefinition};
pub use output::{Delta, Output, OutputPlan, Phase, ToolCallDelta};
pub use schema::{PlainString, Simplifier, WHOLE_OBJECT_KEYWORDS, has_only_keywords, outline, referenced};
pub use tag::Tag;
pub use tokenizer::{InputOptions, Pair, Query, Tokenizer};

use config::Config;
use template::Template;

/// A model's tokenizer and chat template. Build one for each model, and share it.
pub struct TextModel {
    tokenizer: Tokenizer,
    default_template: Option<Template>,
    tool_template: Option<Template>,
    named_tokens: Vec<(String, String)>,
    format: OutputFormat,
}

impl TextModel {
    /// Reads `tokenizer.json` and, where present, `tokenizer_config.json`, `special_tokens_map.json`,
    /// `chat_template.jinja` and `additional_chat_templates/tool_use.jinja`, which override the config's templates.
    pub fn new(files: &TextFiles) -> Result<Self> {
        let config = Config::read(files)?;
        let tokenizer = Tokenizer::new(files, &config)?;
        let compile = |source: &Option<String>| {
            let compile = |source| Template::compile(source, &tokenizer.controls, &config.named_tokens);
            source.as_deref().map(compile).transpose()
        };
        Ok(Self {
            default_template: compile(&config.default_template)?,
            tool_template: compile(&config.tool_template)?,
            format: format::detect(&tokenizer, &config.template_sources()),
            named_tokens: config.named_tokens,
            tokenizer,
        })
    }

    /// The tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// How the model marks reasoning and tool calls, judging by its template and tokenizer.
    pub fn detected_format(&self) -> OutputFormat {
        self.format
    }
}

/// An error that is the fault of the model's files, not of a request.
fn model_fault(message: impl Into<String>) -> Error {
    Error::new(Reason::Internal, message)
}
