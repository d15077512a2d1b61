//! `POST /v1/chat/completions`.

use std::collections::HashSet;

use axum::Extension;
use axum::extract::{Request, State};
use axum::response::Response;
use baton_proto::v1;
use serde_json::{Map, Value, json};

use super::failure::Result;
use super::fields::{self, Fields};
use super::json::{Json, Object};
use super::reply::{self, Dialect, finite};
use super::settings;
use crate::api::{Api, Call, Logprobs};

pub(super) async fn create(
    State(api): State<Api>,
    Extension(call): Extension<Call>,
    request: Request,
) -> Result<Response> {
    let (delivery, request) =
        fields::read(&api, &call, request, |fields| Ok((settings::delivery(fields)?, translate(fields)?)))
            .await?;
    reply::generate(&api, &call, vec![request], delivery, Chat::default()).await
}

fn translate(fields: &mut Fields) -> Result<v1::GenerateRequest> {
    // A prediction only speeds OpenAI up.
    fields.ignore(&["prediction"]);
    if fields.take::<Vec<String>>("modalities")?.is_some_and(|kinds| kinds != ["text"]) {
        return Err(fields.fault("modalities", "must be [\"text\"]"));
    }
    let messages = fields.each("messages", message)?;
    if messages.is_empty() {
        return Err(fields.fault("messages", "is empty; send at least one"));
    }
    Ok(v1::GenerateRequest {
        messages,
        chat: Some(options(fields)?),
        logprobs: fields.take_or_default("logprobs")?,
        top_logprobs: fields.take_or_default("top_logprobs")?,
        ..settings::request(fields)?
    })
}

/// Other fields are let through, since clients send replies back with all that they added to them.
fn message(mut fields: Fields) -> Result<v1::Message> {
    let role: String = fields.require("role")?;
    let content = if fields.peek("content").is_array() {
        let text = |mut part: Fields| part.expect_type("text").and_then(|()| part.require::<String>("text"));
        fields.each("content", text)?.join("\n")
    } else {
        fields.take_or_default("content")?
    };
    let reasoning = fields.take("reasoning_content")?;
    Ok(v1::Message {
        // Open models' templates know OpenAI's newer name for it rarely, and the older one always.
        role: if role == "developer" { "system".into() } else { role },
        content: Some(content),
        name: fields.take_or_default("name")?,
        reasoning: reasoning.or(fields.take("reasoning")?).unwrap_or_default(),
        tool_calls: fields.each("tool_calls", earlier_call)?,
        tool_call_id: fields.take_or_default("tool_call_id")?,
    })
}

fn function(fields: &mut Fields) -> Result<Fields> {
    fields.expect_type("function")?;
    fields.object("function")
}

fn earlier_call(mut fields: Fields) -> Result<v1::ToolCall> {
    let mut function = function(&mut fields)?;
    let arguments = match function.take_value("arguments") {
        Some(Value::String(text)) => text,
        other => json_text(other),
    };
    Ok(v1::ToolCall { id: fields.take_or_default("id")?, name: function.require("name")?, arguments })
}

fn tool(mut fields: Fields) -> Result<v1::Tool> {
    let mut function = function(&mut fields)?;
    let name = function.require("name")?;
    let description: Option<String> = function.take("description")?;
    Ok(v1::Tool {
        name,
        keep_empty_description: description.as_deref() == Some(""),
        description: description.unwrap_or_default(),
        parameters: json_text(function.take_value("parameters")),
    })
}

fn json_text(json: Option<Value>) -> String {
    json.map(|json| json.to_string()).unwrap_or_default()
}

fn options(fields: &mut Fields) -> Result<v1::ChatOptions> {
    let (tool_choice, tool_name) = if fields.peek("tool_choice").is_object() {
        (v1::ToolChoice::Unspecified, function(&mut fields.object("tool_choice")?)?.require("name")?)
    } else {
        let choice = match fields.take::<String>("tool_choice")?.as_deref() {
            None | Some("auto") => v1::ToolChoice::Unspecified,
            Some("none") => v1::ToolChoice::None,
            Some("required") => v1::ToolChoice::Required,
            Some(_) => return Err(fields.fault("tool_choice", "must be none, auto, required or a function")),
        };
        (choice, String::new())
    };

    let mut variables: Map<String, Value> = fields.take_or_default("chat_template_kwargs")?;
    if let Some(effort) = fields.take::<String>("reasoning_effort")? {
        variables.entry("enable_thinking").or_insert((effort != "none").into());
        variables.insert("reasoning_effort".into(), effort.into());
    }
    let continue_final_message = fields.take_or_default("continue_final_message")?;
    if fields.take("add_generation_prompt")? == Some(continue_final_message) {
        return Err(fields.fault("add_generation_prompt", "must be the opposite of continue_final_message"));
    }
    Ok(v1::ChatOptions {
        tools: fields.each("tools", tool)?,
        tool_choice: tool_choice.into(),
        tool_name,
        single_tool_call: fields.take("parallel_tool_calls")? == Some(false),
        template_variables: json_text((!variables.is_empty()).then(|| variables.into())),
        continue_final_message,
        thinking_budget: fields.take("thinking_budget")?,
        truncate_history: fields.take_or_default("truncate_history")?,
    })
}

#[derive(Default)]
struct Chat {
    /// The choices whose role has been sent.
    begun: HashSet<usize>,
}

impl Dialect for Chat {
    const ID_PREFIX: &str = "chatcmpl";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";

    fn whole(&mut self, _: usize, choice: v1::Choice, logprobs: Logprobs) -> Object {
        let v1::Choice { text, reasoning, tool_calls, .. } = choice;
        let content = Some(text).filter(|text| !text.is_empty() || tool_calls.is_empty());
        let mut message = json!({ "role": "assistant", "content": content, "refusal": null });
        let call = |v1::ToolCall { id, name, arguments }| whole_call(&id, &name, &arguments);
        add_thought_and_calls(&mut message, reasoning, tool_calls.into_iter().map(call).collect());
        Object::new(json!({ "message": message })).with("logprobs", logprobs_json(logprobs))
    }

    fn piece(&mut self, index: usize, delta: v1::Delta) -> Object {
        let v1::Delta { text, reasoning, tool_calls, logprobs, .. } = delta;
        let mut delta = if self.begun.insert(index) { json!({ "role": "assistant" }) } else { json!({}) };
        if !text.is_empty() {
            delta["content"] = text.into();
        }
        let call = |v1::ToolCallDelta { index, id, name, arguments }| {
            let mut call = match id.as_str() {
                "" => json!({ "function": { "arguments": arguments } }),
                _ => whole_call(&id, &name, &arguments),
            };
            call["index"] = index.into();
            call
        };
        add_thought_and_calls(&mut delta, reasoning, tool_calls.into_iter().map(call).collect());
        Object::new(json!({ "delta": delta })).with("logprobs", logprobs_json(logprobs.into()))
    }
}

fn whole_call(id: &str, name: &str, arguments: &str) -> Value {
    json!({ "id": id, "type": "function", "function": { "name": name, "arguments": arguments } })
}

fn add_thought_and_calls(message: &mut Value, reasoning: String, calls: Vec<Value>) {
    if !reasoning.is_empty() {
        message["reasoning_content"] = reasoning.into();
    }
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
    }
}

fn logprobs_json(logprobs: Logprobs) -> Json {
    fn entry(token: &v1::TokenLogprob) -> Value {
        json!({ "token": token.token, "logprob": finite(token.logprob), "bytes": token.bytes })
    }
    let with_top = |token: v1::TokenLogprob| {
        let mut json = entry(&token);
        json["top_logprobs"] = token.top.iter().map(entry).collect();
        Json::Value(json)
    };
    if logprobs.is_empty() {
        return Json::Value(Value::Null);
    }
    Object::new(json!({ "refusal": null })).with("content", Json::list(logprobs.map(with_top))).into()
}
