//! Translates a request of Anthropic's Messages API into a GenerateRequest.

use baton_proto::v1;

use super::ParsedRequest;
use crate::http::constraint::{self, ConstraintField};
use crate::http::content::{self, Part, Turn};
use crate::http::conversation::{self, TemplateHints};
use crate::http::fields::Fields;
use crate::http::settings;
use crate::protocol::http::Result;

/// The parts of a request that decide its prompt, and the format of the answer.
struct Prompt {
    messages: Vec<v1::Message>,
    chat: v1::ChatOptions,
    format: Option<ConstraintField>,
}

pub(in crate::http) fn translate(fields: &mut Fields) -> Result<ParsedRequest> {
    if fields.take_value("thread").is_some() {
        let problem =
            "is set, but Baton stores nothing between requests; send the whole conversation in messages";
        return Err(fields.error_at("thread", problem));
    }
    fields.names.rename("stop", "stop_sequences");
    let Prompt { messages, chat, format } = prompt(fields)?;
    let request = v1::GenerateRequest {
        messages,
        chat: Some(chat),
        max_tokens: Some(fields.require("max_tokens")?),
        stop: fields.take_or_default("stop_sequences")?,
        constraint: constraint::read(fields, format)?,
        ..settings::request(fields)?
    };
    Ok(ParsedRequest { request, is_streamed: fields.take_or_default("stream")? })
}

pub(in crate::http) fn translate_count(fields: &mut Fields) -> Result<v1::TokenizeRequest> {
    let Prompt { messages, chat, .. } = prompt(fields)?;
    Ok(v1::TokenizeRequest {
        model: fields.take_or_default("model")?,
        revision: fields.revision.clone(),
        messages,
        chat: Some(chat),
        ..Default::default()
    })
}

fn prompt(fields: &mut Fields) -> Result<Prompt> {
    // Baton caches every prefix without being asked, and never clears a part of a conversation.
    fields.ignore(&["metadata", "cache_control", "context_management"]);
    fields.names.rename("chat.single_tool_call", "tool_choice.disable_parallel_tool_use");
    fields.names.rename("chat.thinking_budget", "thinking.budget_tokens");
    fields.names.rename("chat.tool_name", "tool_choice.name");
    fields.names.rename("chat.continue_final_message", "a last message of the assistant's");

    let system = Some(fields.text("system", block_text)?).filter(|text| !text.is_empty());
    let mut turns = Vec::from_iter(system.map(|text| Turn::of_text("system", text)));
    if fields.each("messages", |message| add_message(message, &mut turns))?.is_empty() {
        return Err(fields.error_at("messages", "is empty; send at least one"));
    }
    let messages = content::messages(turns, fields);
    // In this API, a final assistant message is the start of the answer.
    let continues =
        messages.last().is_some_and(|last| last.role == "assistant" && last.tool_calls.is_empty());

    let mut thinking = fields.object("thinking")?;
    let mut output = fields.object("output_config")?;
    let kind = thinking.one_of("type", &["enabled", "disabled", "adaptive"])?;
    let hints = TemplateHints {
        thinks: Some(matches!(kind, Some("enabled" | "adaptive"))),
        effort: output.take("effort")?,
        verbosity: None,
    };
    let chat = v1::ChatOptions {
        tools: fields.each("tools", |mut tool| {
            tool.expect_type("custom")?;
            conversation::tool(tool, "input_schema")
        })?,
        template_variables: hints.template_variables(fields)?,
        continue_final_message: continues,
        thinking_budget: thinking.take("budget_tokens")?,
        ..tool_choice(fields.object("tool_choice")?)?
    };
    let format = match format(&mut output, "format", "output_config.format.schema")? {
        None => format(fields, "output_format", "output_format.schema")?,
        newer => newer,
    };
    Ok(Prompt { messages, chat, format })
}

fn format(holder: &mut Fields, name: &str, schema_field: &'static str) -> Result<Option<ConstraintField>> {
    if holder.peek(name).is_null() {
        return Ok(None);
    }
    let mut format = holder.object(name)?;
    format.expect_type("json_schema")?;
    constraint::schema_of(&mut format, schema_field).map(Some)
}

fn tool_choice(mut choice: Fields) -> Result<v1::ChatOptions> {
    let single_tool_call = choice.take_or_default("disable_parallel_tool_use")?;
    let mut options = v1::ChatOptions { single_tool_call, ..Default::default() };
    match choice.one_of("type", &["auto", "any", "tool", "none"])? {
        Some("any") => options.set_tool_choice(v1::ToolChoice::Required),
        Some("none") => options.set_tool_choice(v1::ToolChoice::None),
        Some("tool") => options.tool_name = choice.require("name")?,
        _ => {}
    }
    Ok(options)
}

fn block_text(mut block: Fields) -> Result<String> {
    block.expect_type("text")?;
    block.require("text")
}

/// Adds a message to `turns`. Each tool result in it becomes a message of its own, before the rest of the
/// user's message.
fn add_message(mut fields: Fields, turns: &mut Vec<Turn>) -> Result<()> {
    let role = fields
        .one_of("role", &["user", "assistant", "system"])?
        .ok_or_else(|| fields.error_at("role", "is missing"))?;
    let mut turn = Turn::new(role, Vec::new());
    let mut results = Vec::new();
    if fields.peek("content").is_array() {
        fields.each("content", |block| add_block(block, &mut turn, &mut results))?;
    } else {
        turn.parts.push(Part::Text(fields.require("content")?));
    }
    turn.parts.retain(|part| !part.is_empty());
    let has_only_results = !results.is_empty() && turn.parts.is_empty();
    turns.extend(results);
    if has_only_results {
        return Ok(());
    }
    // Anthropic's API joins consecutive messages of one role, and some chat templates refuse them unjoined.
    match turns.last_mut().filter(|last| last.message.role == role) {
        Some(last) => {
            last.parts.extend(turn.parts);
            last.message.reasoning += &turn.message.reasoning;
            last.message.tool_calls.extend(turn.message.tool_calls);
        }
        None => turns.push(turn),
    }
    Ok(())
}

fn add_block(mut block: Fields, turn: &mut Turn, results: &mut Vec<Turn>) -> Result<()> {
    let kinds = ["text", "image", "thinking", "redacted_thinking", "tool_use", "tool_result"];
    match block.one_of("type", &kinds)? {
        Some("thinking") => turn.message.reasoning += &block.require::<String>("thinking")?,
        Some("redacted_thinking") => {}
        Some("tool_use") => turn.message.tool_calls.push(v1::ToolCall {
            id: block.require("id")?,
            name: block.require("name")?,
            arguments: conversation::arguments(block.take_value("input")),
        }),
        Some("tool_result") => {
            let call_id = block.require("tool_use_id")?;
            results.push(Turn::of_tool(call_id, Part::all_of(&mut block, "content", result_part)?));
        }
        kind => turn.parts.push(text_or_image(block, kind)?),
    }
    Ok(())
}

fn result_part(mut block: Fields) -> Result<Part> {
    let kind = block.one_of("type", &["text", "image"])?;
    text_or_image(block, kind)
}

/// An image's `media_type` is ignored, since the format is read from the file.
fn text_or_image(mut block: Fields, kind: Option<&str>) -> Result<Part> {
    if kind != Some("image") {
        return block.require("text").map(Part::Text);
    }
    let mut source = block.object("source")?;
    let url = match source.one_of("type", &["base64", "url"])? {
        Some("url") => source.require("url")?,
        _ => {
            let mut data: String = source.require("data")?;
            data.insert_str(0, "data:;base64,");
            data
        }
    };
    Ok(Part::image(&block, url))
}
