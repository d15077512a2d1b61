//! Detects the formats in which a model writes reasoning and tool calls. The template is consulted first, since
//! tokenizers often have tokens that their model does not use.

use baton_core::{OutputFormat, ReasoningFormat, ToolFormat};

use super::ReasoningTags;
use crate::{Tag, Tokenizer};

/// A template that contains all the strings of an entry writes calls in that entry's format. The first match wins.
const SIGNATURES: [(&[&str], ToolFormat); 15] = [
    (&["｜DSML｜", "function_calls"], ToolFormat::DeepseekV32),
    (&["｜DSML｜"], ToolFormat::DeepseekV4),
    (&["<｜tool▁calls▁begin｜>", "```json"], ToolFormat::DeepseekV3),
    (&["<｜tool▁calls▁begin｜>"], ToolFormat::DeepseekV31),
    (&["<|tool_calls_section_begin|>"], ToolFormat::Kimi),
    (&["<minimax:tool_call>"], ToolFormat::Minimax),
    (&["<tool_call>", "<parameter="], ToolFormat::Qwen3Coder),
    (&["<tool_call>", "<arg_key>"], ToolFormat::Glm),
    (&["<|tool_call>"], ToolFormat::Gemma4),
    (&["<TOOLCALL>"], ToolFormat::Nemotron),
    (&["<|/tool|>"], ToolFormat::Phi4),
    (&["<|tool_call|>"], ToolFormat::Granite),
    (&["<function_calls>", "<functions>"], ToolFormat::Olmo3),
    (&["<|tool_call_start|>"], ToolFormat::Lfm2),
    (&["[func_name1("], ToolFormat::Pythonic),
];

/// The formats that a single tag identifies, in the template or else in the tokenizer.
const IDENTIFYING_TAGS: [(Tag, ToolFormat); 5] = [
    (Tag::CHANNEL, ToolFormat::Harmony),
    (Tag::TOOL_CALL, ToolFormat::Hermes),
    (Tag::TOOL_CALLS, ToolFormat::Mistral),
    (Tag::PYTHON_TAG, ToolFormat::Llama3),
    (Tag("<|tool_call_start|>"), ToolFormat::Lfm2),
];

pub(crate) fn detect(tokenizer: &Tokenizer, template: &str) -> OutputFormat {
    let written = |tag: Tag| template.contains(tag.spelling());
    let known = |tag: Tag| tag.token(tokenizer).is_some();
    let by_tag = |has: &dyn Fn(Tag) -> bool| {
        IDENTIFYING_TAGS.into_iter().find_map(|(tag, form)| has(tag).then_some(form))
    };

    let by_signature = SIGNATURES
        .into_iter()
        .find_map(|(signs, form)| signs.iter().all(|sign| template.contains(sign)).then_some(form))
        // The Qwen and Llama models that were distilled from R1 have its template, but are never shown tools.
        .filter(|&form| form != ToolFormat::DeepseekV3 || template.contains("tools"));
    let is_llama = template.contains("ipython") || template.contains("\"parameters\": ");
    let tools = by_signature
        .or(by_tag(&written))
        .or(is_llama.then_some(ToolFormat::Llama3))
        .or(by_tag(&known))
        .unwrap_or_default();

    let reasoning = if tools == ToolFormat::Harmony {
        ReasoningFormat::Harmony
    } else if written(ReasoningTags::GEMMA4.open) {
        ReasoningFormat::Gemma4
    } else if written(ReasoningTags::MISTRAL.open) {
        ReasoningFormat::Mistral
    } else if written(Tag::THINK) || written(Tag::THINK_END) || known(Tag::THINK) {
        ReasoningFormat::ThinkTags
    } else {
        ReasoningFormat::None
    };
    OutputFormat { reasoning, tools }
}
