//! Translates a request of the Responses API into a GenerateRequest.

use baton_proto::v1;
use serde_json::{Value, json};

use super::ParsedRequest;
use super::response::Settings;
use crate::http::constraint::{self, ConstraintField};
use crate::http::content::{self, Part, Turn};
use crate::http::conversation::{self, TemplateHints};
use crate::http::fields::Fields;
use crate::http::json::shared;
use crate::http::settings;
use crate::protocol::http::Result;

/// The fields that need a server which stores responses, each with what to do instead.
const STATEFUL_FIELDS: [(&str, &str); 3] = [
    (
        "previous_response_id",
        "send the whole conversation in input: the earlier input and output items, then the new ones",
    ),
    ("conversation", "send the whole conversation in input"),
    ("prompt", "send its text in instructions"),
];

/// The types of the parts that hold text.
const TEXT_PARTS: [&str; 6] =
    ["input_text", "output_text", "reasoning_text", "summary_text", "text", "refusal"];

pub(in crate::http) fn translate(fields: &mut Fields) -> Result<ParsedRequest> {
    refuse_state(fields)?;
    let settings = repeated_settings(fields);
    fields.ignore(&settings::IGNORED_OPENAI_FIELDS);
    // These fields control stream obfuscation and built-in tools, which Baton does not have.
    fields.ignore(&["stream_options", "max_tool_calls"]);
    fields.names.rename("max_tokens", "max_output_tokens");
    fields.names.rename("messages", "input");

    let mut text = fields.object("text")?;
    let hints = TemplateHints::openai(fields.object("reasoning")?.take("effort")?, &mut text)?;
    let format = format(text.object("format")?)?;
    let chat = v1::ChatOptions {
        tools: fields.each("tools", |mut tool| {
            tool.expect_type("function")?;
            conversation::tool(tool, "parameters")
        })?,
        template_variables: hints.template_variables(fields)?,
        thinking_budget: fields.take("thinking_budget")?,
        truncate_history: fields.one_of("truncation", &["auto", "disabled"])? == Some("auto"),
        ..conversation::openai_tool_choice(fields, |choice, _| Ok(choice))?
    };
    let include: Vec<String> = fields.take_or_default("include")?;
    let request = v1::GenerateRequest {
        messages: messages(fields)?,
        chat: Some(chat),
        max_tokens: fields.take("max_output_tokens")?,
        stop: fields.one_or_many("stop")?,
        logprobs: include.iter().any(|part| part == "message.output_text.logprobs"),
        top_logprobs: fields.take_or_default("top_logprobs")?,
        processed_logprobs: settings::processes_logprobs(fields)?,
        constraint: constraint::read(fields, format)?,
        ..settings::request(fields)?
    };
    Ok(ParsedRequest { request, settings, is_streamed: fields.take_or_default("stream")? })
}

fn refuse_state(fields: &mut Fields) -> Result<()> {
    for (name, instead) in STATEFUL_FIELDS {
        if fields.take_value(name).is_some() {
            return Err(fields
                .error_at(name, &format!("is set, but Baton stores nothing between requests; {instead}")));
        }
    }
    if fields.take_or_default("background")? {
        return Err(
            fields.error_at("background", "is true, but Baton stores nothing between requests; use stream")
        );
    }
    Ok(())
}

/// The settings that a Response repeats from its request. An unset one is shown with its default.
fn repeated_settings(fields: &Fields) -> Settings {
    let defaults = [
        ("instructions", Value::Null),
        ("max_output_tokens", Value::Null),
        ("metadata", json!({})),
        ("parallel_tool_calls", json!(true)),
        ("reasoning", Value::Null),
        ("temperature", Value::Null),
        ("text", json!({ "format": { "type": "text" } })),
        ("tool_choice", json!("auto")),
        ("tools", json!([])),
        ("top_p", Value::Null),
        ("truncation", json!("disabled")),
    ];
    let repeat = |(name, default): (&'static str, Value)| {
        (name, shared(Some(fields.peek(name)).filter(|value| !value.is_null()).unwrap_or(&default)))
    };
    defaults.into_iter().map(repeat).collect()
}

fn format(mut format: Fields) -> Result<Option<ConstraintField>> {
    match format.one_of("type", &["text", "json_object", "json_schema"])? {
        None if !format.peek("schema").is_null() => Err(format.error_at("type", "is missing")),
        Some("json_object") => Ok(Some(constraint::any_object("text.format"))),
        Some("json_schema") => constraint::schema_of(&mut format, "text.format.schema").map(Some),
        _ => Ok(None),
    }
}

fn messages(fields: &mut Fields) -> Result<Vec<v1::Message>> {
    let instructions = fields.take::<String>("instructions")?.filter(|text| !text.is_empty());
    let mut turns = Vec::from_iter(instructions.map(|text| Turn::of_text("system", text)));
    if fields.peek("input").is_string() {
        turns.push(Turn::of_text("user", fields.require("input")?));
    } else {
        fields.each("input", |item| add_item(item, &mut turns))?;
    }
    if turns.is_empty() {
        return Err(fields.error_at("input", "is missing; send text, or a list of items"));
    }
    Ok(content::messages(turns, fields))
}

fn add_item(mut item: Fields, turns: &mut Vec<Turn>) -> Result<()> {
    if item.peek("type") == "item_reference" {
        return Err(item.error_at(
            "type",
            "is item_reference, but Baton stores nothing between requests; send the item itself",
        ));
    }
    match item.one_of("type", &["message", "reasoning", "function_call", "function_call_output"])? {
        Some("reasoning") => {
            let content = item.text("content", part_text)?;
            let summary = item.text("summary", part_text)?;
            assistants_turn(turns).message.reasoning += if content.is_empty() { &summary } else { &content };
        }
        Some("function_call") => assistants_turn(turns).message.tool_calls.push(v1::ToolCall {
            id: item.require("call_id")?,
            name: item.require("name")?,
            arguments: conversation::arguments(item.take_value("arguments")),
        }),
        Some("function_call_output") => {
            turns.push(Turn::of_tool(item.require("call_id")?, Part::all_of(&mut item, "output", part)?));
        }
        _ => {
            let role = item.one_of("role", &["user", "assistant", "system", "developer"])?;
            let role = role.ok_or_else(|| item.error_at("role", "is missing"))?;
            let parts = Part::all_of(&mut item, "content", part)?;
            match role {
                "assistant" => append_parts(assistants_turn(turns), parts),
                _ => turns.push(Turn::new(role, parts)),
            }
        }
    }
    Ok(())
}

/// The assistant's open turn, or a new one. A chat template takes a turn's reasoning, text and calls as one
/// message.
fn assistants_turn(turns: &mut Vec<Turn>) -> &mut Turn {
    let open = turns.pop_if(|last| last.message.role == "assistant");
    turns.push_mut(open.unwrap_or_else(|| Turn::new("assistant", Vec::new())))
}

/// Appends an item's parts to a turn. Its text continues that of the item before, with no separator.
fn append_parts(turn: &mut Turn, mut parts: Vec<Part>) {
    if let (Some(Part::Text(text)), Some(Part::Text(more))) = (turn.parts.last_mut(), parts.first()) {
        text.push_str(more);
        parts.remove(0);
    }
    turn.parts.append(&mut parts);
}

/// An image's `detail` is ignored, as the model's preprocessor decides its size.
fn part(mut part: Fields) -> Result<Part> {
    match part.one_of("type", &[&TEXT_PARTS[..], &["input_image"]].concat())? {
        Some("input_image") if part.take_value("file_id").is_some() => {
            Err(part.error_at("file_id", "is set, but Baton stores no files; send the image in image_url"))
        }
        Some("input_image") => part.require("image_url").map(|url| Part::image(&part, url)),
        kind => text_of(part, kind).map(Part::Text),
    }
}

fn part_text(mut part: Fields) -> Result<String> {
    let kind = part.one_of("type", &TEXT_PARTS)?;
    text_of(part, kind)
}

fn text_of(mut part: Fields, kind: Option<&str>) -> Result<String> {
    part.require(if kind == Some("refusal") { "refusal" } else { "text" })
}
