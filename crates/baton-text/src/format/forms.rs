//! How each family of models lays out its tool calls. Both the output's reader and the writer of grammars follow this
//! table.

use baton_core::ToolFormat;

/// Fixed text, in pieces. A piece of whitespace is optional, and any other piece is a tag.
pub type Pieces = &'static [&'static str];

/// A turn's calls are `open`, then each call with `between` in between, then `close`.
/// A call is `before_name`, the name, `after_name`, the arguments, and `after_arguments`.
#[derive(Debug)]
pub struct CallForm {
    /// The tags that can start the calls. The usual one comes first.
    pub openers: Pieces,
    /// Whether an answer that starts with `[` is also a list of calls, provided that it names one of the request's
    /// tools.
    pub allows_bare_list: bool,
    /// Before the first call.
    pub open: Pieces,
    /// Opens a call.
    pub before_name: Pieces,
    /// Whether the name is written as `functions.NAME:NUMBER`, which is also the call's id.
    pub numbers_calls: bool,
    /// Between the name and the arguments.
    pub after_name: Pieces,
    /// How the arguments are written.
    pub arguments: Arguments,
    /// Closes a call.
    pub after_arguments: Pieces,
    /// Between two calls.
    pub between: Pieces,
    /// After the last call.
    pub close: Pieces,
}

/// How a call's arguments are written.
#[derive(Clone, Copy, Debug)]
pub enum Arguments {
    /// `{"name": "f", "arguments": {"a": "x"}}`, with no name before it.
    NamedJson,
    /// `{"a": "x"}`.
    Json,
    /// `(a="x")`.
    Python,
    /// `{a:<|"|>x<|"|>}`.
    Gemma,
    /// Each key and each value between tags. Strings have no quotes, so types come from the tool's schema.
    Tagged(&'static PairForm),
}

/// An argument is `before_key`, the key, `after_key`, the value, `after_value`, and an optional line feed.
#[derive(Debug)]
pub struct PairForm {
    /// Opens an argument.
    pub before_key: &'static str,
    /// Between the key and the value.
    pub after_key: Pieces,
    /// Whether `true` or `false` comes before the last piece of `after_key`, to say if the value is a string.
    pub flags_strings: bool,
    /// Whether the value stands on lines of its own.
    pub pads_values: bool,
    /// Closes the value.
    pub after_value: &'static str,
}

impl CallForm {
    /// Whether the arguments are written one at a time, and not as one JSON object.
    pub fn has_separate_arguments(&self) -> bool {
        !matches!(self.arguments, Arguments::NamedJson | Arguments::Json)
    }

    /// `None` for Hermes, Llama 3, Mistral and Harmony, which have readers of their own.
    pub fn of(format: ToolFormat) -> Option<&'static Self> {
        Some(match format {
            ToolFormat::None
            | ToolFormat::Hermes
            | ToolFormat::Llama3
            | ToolFormat::Mistral
            | ToolFormat::Harmony => return None,
            ToolFormat::Granite => &GRANITE,
            ToolFormat::Phi4 => &PHI4,
            ToolFormat::Nemotron => &NEMOTRON,
            ToolFormat::Qwen3Coder => &QWEN3_CODER,
            ToolFormat::Glm => &GLM,
            ToolFormat::Minimax => &MINIMAX,
            ToolFormat::DeepseekV3 => &DEEPSEEK_V3,
            ToolFormat::DeepseekV31 => &DEEPSEEK_V31,
            ToolFormat::DeepseekV32 => &DEEPSEEK_V32,
            ToolFormat::DeepseekV4 => &DEEPSEEK_V4,
            ToolFormat::Kimi => &KIMI,
            ToolFormat::Gemma4 => &GEMMA4,
            ToolFormat::Olmo3 => &OLMO3,
            ToolFormat::Lfm2 => &LFM2,
            ToolFormat::Pythonic => &PYTHONIC,
        })
    }
}

/// The defaults that the forms below start from.
const BARE: CallForm = CallForm {
    openers: &[],
    allows_bare_list: false,
    open: &[],
    before_name: &[],
    numbers_calls: false,
    after_name: &[],
    arguments: Arguments::Json,
    after_arguments: &[],
    between: &[],
    close: &[],
};

const GRANITE: CallForm = CallForm {
    openers: &["<|tool_call|>", "<tool_call>"],
    allows_bare_list: true,
    open: &["<|tool_call|>", "["],
    arguments: Arguments::NamedJson,
    between: &[",", " "],
    close: &["]"],
    ..BARE
};

const PHI4: CallForm = CallForm { openers: &["<|tool_call|>"], close: &["]", "<|/tool_call|>"], ..GRANITE };

const NEMOTRON: CallForm = CallForm {
    openers: &["<TOOLCALL>"],
    allows_bare_list: false,
    open: &["<TOOLCALL>", "["],
    close: &["]", "</TOOLCALL>"],
    ..GRANITE
};

const QWEN3_CODER: CallForm = CallForm {
    // The model sometimes leaves the outer tag out.
    openers: &["<tool_call>", "<function="],
    before_name: &["<tool_call>", "\n", "<function="],
    after_name: &[">", "\n"],
    arguments: Arguments::Tagged(&PairForm {
        before_key: "<parameter=",
        after_key: &[">"],
        flags_strings: false,
        pads_values: true,
        after_value: "</parameter>",
    }),
    after_arguments: &["</function>", "\n", "</tool_call>"],
    between: &["\n"],
    ..BARE
};

const GLM: CallForm = CallForm {
    openers: &["<tool_call>"],
    before_name: &["<tool_call>"],
    after_name: &["\n"],
    arguments: Arguments::Tagged(&PairForm {
        before_key: "<arg_key>",
        after_key: &["</arg_key>", "\n", "<arg_value>"],
        flags_strings: false,
        pads_values: false,
        after_value: "</arg_value>",
    }),
    after_arguments: &["</tool_call>"],
    between: &["\n"],
    ..BARE
};

const MINIMAX: CallForm = CallForm {
    openers: &["<minimax:tool_call>"],
    open: &["<minimax:tool_call>", "\n"],
    before_name: &["<invoke name=\""],
    after_name: &["\">", "\n"],
    arguments: Arguments::Tagged(&PairForm {
        before_key: "<parameter name=\"",
        after_key: &["\">"],
        flags_strings: false,
        pads_values: false,
        after_value: "</parameter>",
    }),
    after_arguments: &["</invoke>", "\n"],
    close: &["</minimax:tool_call>"],
    ..BARE
};

const DEEPSEEK_V3: CallForm = CallForm {
    before_name: &["<｜tool▁call▁begin｜>", "function", "<｜tool▁sep｜>"],
    after_name: &["\n", "```json", "\n"],
    after_arguments: &["\n", "```", "<｜tool▁call▁end｜>"],
    between: &["\n"],
    ..DEEPSEEK_V31
};

const DEEPSEEK_V31: CallForm = CallForm {
    openers: &["<｜tool▁calls▁begin｜>"],
    open: &["<｜tool▁calls▁begin｜>"],
    before_name: &["<｜tool▁call▁begin｜>"],
    after_name: &["<｜tool▁sep｜>"],
    after_arguments: &["<｜tool▁call▁end｜>"],
    close: &["<｜tool▁calls▁end｜>"],
    ..BARE
};

const DEEPSEEK_V32: CallForm = CallForm {
    openers: &["<｜DSML｜function_calls>"],
    open: &["<｜DSML｜function_calls>", "\n"],
    before_name: &["<｜DSML｜invoke name=\""],
    after_name: &["\">", "\n"],
    arguments: Arguments::Tagged(&PairForm {
        before_key: "<｜DSML｜parameter name=\"",
        after_key: &["\" string=\"", "\">"],
        flags_strings: true,
        pads_values: false,
        after_value: "</｜DSML｜parameter>",
    }),
    after_arguments: &["</｜DSML｜invoke>", "\n"],
    close: &["</｜DSML｜function_calls>"],
    ..BARE
};

const DEEPSEEK_V4: CallForm = CallForm {
    openers: &["<｜DSML｜tool_calls>"],
    open: &["<｜DSML｜tool_calls>", "\n"],
    close: &["</｜DSML｜tool_calls>"],
    ..DEEPSEEK_V32
};

const KIMI: CallForm = CallForm {
    openers: &["<|tool_calls_section_begin|>"],
    open: &["<|tool_calls_section_begin|>"],
    before_name: &["<|tool_call_begin|>"],
    numbers_calls: true,
    after_name: &["<|tool_call_argument_begin|>"],
    after_arguments: &["<|tool_call_end|>"],
    close: &["<|tool_calls_section_end|>"],
    ..BARE
};

const GEMMA4: CallForm = CallForm {
    openers: &["<|tool_call>"],
    before_name: &["<|tool_call>", "call:"],
    arguments: Arguments::Gemma,
    after_arguments: &["<tool_call|>"],
    ..BARE
};

const OLMO3: CallForm = CallForm {
    openers: &["<function_calls>"],
    open: &["<function_calls>"],
    arguments: Arguments::Python,
    between: &["\n"],
    close: &["</function_calls>"],
    ..BARE
};

const LFM2: CallForm = CallForm {
    openers: &["<|tool_call_start|>"],
    allows_bare_list: false,
    open: &["<|tool_call_start|>", "["],
    close: &["]", "<|tool_call_end|>"],
    ..PYTHONIC
};

const PYTHONIC: CallForm = CallForm {
    allows_bare_list: true,
    open: &["["],
    arguments: Arguments::Python,
    between: &[",", " "],
    close: &["]"],
    ..BARE
};
