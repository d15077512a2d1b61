//! From the request of a Response to that of a generation.

use baton_proto::v1;
use serde_json::{Value, json};

use super::Asked;
use super::response::Settings;
use crate::http::constraint::{self, Given};
use crate::http::conversation::{self, Hints};
use crate::http::failure::Result;
use crate::http::fields::Fields;
use crate::http::json::shared;
use crate::http::settings;

/// The fields that need a server which remembers, and what to do instead.
const NEED_STATE: [(&str, &str); 3] = [
    (
        "previous_response_id",
        "send the whole conversation in input: the earlier input and output items, then the new ones",
    ),
    ("conversation", "send the whole conversation in input"),
    ("prompt", "send its text in instructions"),
];

pub(in crate::http) fn translate(fields: &mut Fields) -> Result<Asked> {
    refuse_state(fields)?;
    let settings = repeated_settings(fields);
    fields.ignore(&settings::IDLE_OPENAI_FIELDS);
    // These are about obfuscation and built-in tools.
    fields.ignore(&["stream_options", "max_tool_calls"]);
    fields.names.rename("max_tokens", "max_output_tokens");
    fields.names.rename("messages", "input");

    let mut text = fields.object("text")?;
    let hints = Hints::openai(fields.object("reasoning")?.take("effort")?, &mut text)?;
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
    Ok(Asked { request, settings, is_streamed: fields.take_or_default("stream")? })
}

fn refuse_state(fields: &mut Fields) -> Result<()> {
    for (name, instead) in NEED_STATE {
        if fields.take_value(name).is_some() {
            return Err(
                fields.fault(name, &format!("is set, but Baton stores nothing between requests; {instead}"))
            );
        }
    }
    if fields.take_or_default("background")? {
        return Err(
            fields.fault("background", "is true, but Baton stores nothing between requests; use stream")
        );
    }
    Ok(())
}

/// The settings that a Response repeats, each with what stands for it when it is not set.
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

fn format(mut format: Fields) -> Result<Option<Given>> {
    match format.one_of("type", &["text", "json_object", "json_schema"])? {
        None if !format.peek("schema").is_null() => Err(format.fault("type", "is missing")),
        Some("json_object") => Ok(Some(constraint::any_object("text.format"))),
        Some("json_schema") => constraint::schema_of(&mut format, "text.format.schema").map(Some),
        _ => Ok(None),
    }
}

fn messages(fields: &mut Fields) -> Result<Vec<v1::Message>> {
    let instructions = fields.take::<String>("instructions")?.filter(|text| !text.is_empty());
    let mut messages = Vec::from_iter(instructions.map(|text| conversation::message("system", text)));
    if fields.peek("input").is_string() {
        messages.push(conversation::message("user", fields.require("input")?));
    } else {
        fields.each("input", |item| add_item(item, &mut messages))?;
    }
    if messages.is_empty() {
        return Err(fields.fault("input", "is missing; send text, or a list of items"));
    }
    Ok(messages)
}

fn add_item(mut item: Fields, messages: &mut Vec<v1::Message>) -> Result<()> {
    if item.peek("type") == "item_reference" {
        return Err(item.fault(
            "type",
            "is item_reference, but Baton stores nothing between requests; send the item itself",
        ));
    }
    match item.one_of("type", &["message", "reasoning", "function_call", "function_call_output"])? {
        Some("reasoning") => {
            let (content, summary) = (item.text("content", part_text)?, item.text("summary", part_text)?);
            assistants_turn(messages).reasoning += if content.is_empty() { &summary } else { &content };
        }
        Some("function_call") => assistants_turn(messages).tool_calls.push(v1::ToolCall {
            id: item.require("call_id")?,
            name: item.require("name")?,
            arguments: conversation::arguments(item.take_value("arguments")),
        }),
        Some("function_call_output") => messages.push(v1::Message {
            tool_call_id: item.require("call_id")?,
            ..conversation::message("tool", item.text("output", part_text)?)
        }),
        _ => {
            let role = item.one_of("role", &["user", "assistant", "system", "developer"])?;
            let (role, text) =
                (role.ok_or_else(|| item.fault("role", "is missing"))?, item.text("content", part_text)?);
            match role {
                "assistant" => *assistants_turn(messages).content.get_or_insert_default() += &text,
                _ => messages.push(conversation::message(role, text)),
            }
        }
    }
    Ok(())
}

/// The items of one turn, its reasoning, text and calls, are one message to a chat template.
fn assistants_turn(messages: &mut Vec<v1::Message>) -> &mut v1::Message {
    let open = messages.pop_if(|last| last.role == "assistant");
    messages.push_mut(open.unwrap_or_else(|| conversation::message("assistant", String::new())))
}

fn part_text(mut part: Fields) -> Result<String> {
    let kinds = ["input_text", "output_text", "reasoning_text", "summary_text", "text", "refusal"];
    let is_refusal = part.one_of("type", &kinds)? == Some("refusal");
    part.require(if is_refusal { "refusal" } else { "text" })
}
