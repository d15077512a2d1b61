//! What a caller asks of a generation.

use crate::{Diffusion, OutputFormat, Sampling, TokenId, ToolFormat};

/// The most choices of one request.
pub const MAX_CHOICES: u32 = 128;

/// The largest grammar source that a request may have. llguidance limits its own work only after it has parsed the
/// source.
pub const MAX_GRAMMAR_BYTES: usize = 256 << 10;

/// The settings of a generation. Together with the prompt, they decide every token and every ending.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Generation {
    /// One entry for each choice: the output tokens that it starts from, empty at first.
    /// `None` stands for a choice that has ended and is not to run.
    pub choices: Vec<Option<Vec<TokenId>>>,
    /// How logits become a token.
    pub sampling: Sampling,
    /// What ends a choice.
    pub stopping: Stopping,
    /// Reports each token's log-prob, with this many of the likeliest alternatives.
    pub logprobs: Option<u32>,
    /// Whether the reported log-probs are [processed log-probs](crate::Draw::processed_logprobs).
    pub processed_logprobs: bool,
    /// A grammar for the text.
    pub constraint: Option<Constraint>,
    /// The tools that the model may call. With `None`, nothing is read as a tool call.
    pub tools: Option<ToolUse>,
    /// Whether the prompt ends inside reasoning.
    pub reasoning_open: bool,
    /// The most tokens that a choice may spend on reasoning.
    pub thinking_budget: Option<u32>,
    /// Shows special tokens in the text, where stop strings then see them.
    pub keep_special_tokens: bool,
    /// Set exactly when the model is a block-diffusion model.
    pub diffusion: Option<Diffusion>,
}

/// What ends a choice.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stopping {
    /// The most output tokens.
    pub max_tokens: Option<u32>,
    /// The most tokens of prompt and output together. It is part of the job so that every worker
    /// ends a choice at the same place, whatever the size of its own pool.
    pub context_limit: u32,
    /// Only a length limit ends a choice before this many tokens.
    pub min_tokens: u32,
    /// Text that ends a choice.
    pub strings: Vec<String>,
    /// Tokens that end a choice.
    pub tokens: Vec<TokenId>,
    /// Treats end-of-sequence tokens like any other.
    pub ignore_eos: bool,
    /// Ends a choice that has fallen into a loop.
    pub on_repetition: bool,
}

/// A grammar that the text must follow.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Constraint {
    /// A JSON Schema, as text.
    JsonSchema(String),
    /// A regular expression for the whole text.
    Regex(String),
    /// A context-free grammar in Lark syntax.
    Lark(String),
}

/// The tools of a request, and whether one must be called.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct ToolUse {
    /// The tools that the model may call; never empty.
    pub tools: Vec<Tool>,
    /// Whether one must be called.
    pub choice: ToolChoice,
    /// Ends the turn after the first call.
    pub single_call: bool,
    /// Whether a grammar also constrains the calls that the model chooses to make. A required call is always
    /// constrained.
    pub strict: bool,
    /// Whether Baton described the tools in the prompt itself, because the chat template does not. The description
    /// asks for calls in the Hermes format.
    pub described: bool,
}

/// A function that the model may call.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Tool {
    /// The name that a call gives.
    pub name: String,
    /// The JSON Schema of its arguments, as text; empty allows any object.
    pub parameters: String,
}

/// Whether a tool must be called.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub enum ToolChoice {
    /// The model decides.
    #[default]
    Auto,
    /// Some tool must be called.
    Required,
    /// This tool must be called.
    Named(String),
}

impl Generation {
    /// The choices that are to run: each one's index, and the output that it starts from.
    pub fn running_choices(&self) -> impl Iterator<Item = (u32, &[TokenId])> {
        (0..).zip(&self.choices).filter_map(|(index, given)| Some((index, given.as_deref()?)))
    }

    /// Whether the output must follow a grammar, from a constraint or from its tools.
    pub fn has_grammar(&self) -> bool {
        self.constraint.is_some() || self.tools.as_ref().is_some_and(ToolUse::has_grammar)
    }

    /// How its output is marked, given the format on the model's card.
    pub fn format(&self, model: OutputFormat) -> OutputFormat {
        let is_described = self.tools.as_ref().is_some_and(|tools| tools.described);
        if is_described { OutputFormat { tools: ToolFormat::Hermes, ..model } } else { model }
    }

    /// An estimate of the heap memory that the settings take.
    pub fn bytes(&self) -> usize {
        let Self { sampling, stopping, .. } = self;
        let breakers = sampling.dry.iter().flat_map(|dry| &dry.sequence_breakers);
        let strings: usize = stopping.strings.iter().chain(breakers).map(String::len).sum();
        let given: usize = self.running_choices().map(|(_, given)| size_of_val(given)).sum();
        let lists = size_of_val(&sampling.logit_bias[..]) + size_of_val(&stopping.tokens[..]);
        let runs: usize =
            sampling.banned_runs.iter().map(|run| size_of_val(run) + size_of_val(&run[..])).sum();
        let restrictions = runs + size_of_val(&sampling.allowed_tokens[..]);
        strings + given + lists + restrictions + self.grammar_bytes()
    }

    /// The length of its constraint, and of its tools' names and schemas.
    pub fn grammar_bytes(&self) -> usize {
        let tools = self.tools.iter().flat_map(|tool_use| &tool_use.tools);
        let tools: usize =
            tools.map(|tool| size_of::<Tool>() + tool.name.len() + tool.parameters.len()).sum();
        tools + self.constraint.as_ref().map_or(0, |constraint| constraint.source().len())
    }
}

impl Constraint {
    /// The field of the request that it came from.
    pub fn field(&self) -> &'static str {
        match self {
            Self::JsonSchema(_) => "constraint.json_schema",
            Self::Regex(_) => "constraint.regex",
            Self::Lark(_) => "constraint.lark",
        }
    }

    pub(crate) fn source(&self) -> &str {
        let (Self::JsonSchema(source) | Self::Regex(source) | Self::Lark(source)) = self;
        source
    }
}

impl Stopping {
    /// The most tokens that a prompt of this length and its output can come to.
    pub fn max_length(&self, prompt_tokens: usize) -> usize {
        let by_count = self.max_tokens.map_or(usize::MAX, |count| prompt_tokens + count as usize);
        by_count.min(self.context_limit as usize)
    }
}

impl ToolUse {
    /// Whether a grammar constrains the calls.
    pub fn has_grammar(&self) -> bool {
        self.strict || self.choice != ToolChoice::Auto
    }

    /// The tools that the grammar allows a call to. Empty if no grammar constrains the calls.
    pub fn in_grammar(&self) -> impl Iterator<Item = &Tool> {
        self.tools.iter().filter(|tool| match &self.choice {
            ToolChoice::Auto => self.strict,
            ToolChoice::Required => true,
            ToolChoice::Named(name) => *name == tool.name,
        })
    }
}
