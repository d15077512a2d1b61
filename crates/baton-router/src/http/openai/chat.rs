//! `POST /v1/chat/completions`.

use std::collections::HashSet;

use axum::response::Response;
use baton_proto::v1;
use serde_json::{Value, json};

use super::reply::{self, ChoiceFormat};
use super::request::{self, ReplyOptions};
use crate::api::Logprobs;
use crate::http::content::{self, Part, Turn};
use crate::http::conversation::{self, TemplateHints};
use crate::http::fields::Fields;
use crate::http::json::{Json, Object, logprob_list};
use crate::http::route::RouteContext;
use crate::protocol::http::Result;

pub(in crate::http) struct ParsedRequest {
    request: v1::GenerateRequest,
    reply_options: ReplyOptions,
}

pub(in crate::http) async fn respond(mut route: RouteContext, parsed: ParsedRequest) -> Result<Response> {
    route.call.has_several_requests = parsed.reply_options.prompt_logprobs.is_some();
    reply::generate(&route, vec![parsed.request], parsed.reply_options, Chat::default()).await
}

pub(in crate::http) fn translate(fields: &mut Fields) -> Result<ParsedRequest> {
    // `prediction` is a hint that speeds up OpenAI's servers, and changes no output.
    fields.ignore(&["prediction"]);
    if fields.take::<Vec<String>>("modalities")?.is_some_and(|kinds| kinds != ["text"]) {
        return Err(fields.error_at("modalities", "must be [\"text\"]"));
    }
    let (shared, reply_options) = request::translate(fields)?;
    let request = v1::GenerateRequest {
        messages: messages(fields)?,
        chat: Some(options(fields)?),
        logprobs: fields.take_or_default("logprobs")?,
        top_logprobs: fields.take_or_default("top_logprobs")?,
        ..shared
    };
    Ok(ParsedRequest { request, reply_options })
}

pub(in crate::http) fn messages(fields: &mut Fields) -> Result<Vec<v1::Message>> {
    let turns = fields.each("messages", turn)?;
    if turns.is_empty() {
        return Err(fields.error_at("messages", "is empty; send at least one"));
    }
    Ok(content::messages(turns, fields))
}

/// Reads one message. Unknown fields are allowed here, since clients send earlier replies back with whatever
/// they added to them.
fn turn(mut fields: Fields) -> Result<Turn> {
    let role: String = fields.require("role")?;
    let mut turn = Turn::new(&role, Part::all_of(&mut fields, "content", part)?);
    if turn.parts.iter().all(Part::is_empty)
        && let Some(refusal) = fields.take("refusal")?
    {
        turn.parts = vec![Part::Text(refusal)];
    }
    let reasoning = fields.take("reasoning_content")?;
    turn.message = v1::Message {
        name: fields.take_or_default("name")?,
        reasoning: reasoning.or(fields.take("reasoning")?).unwrap_or_default(),
        tool_calls: fields.each("tool_calls", earlier_call)?,
        tool_call_id: fields.take_or_default("tool_call_id")?,
        ..turn.message
    };
    Ok(turn)
}

/// An image's `detail` is ignored, as the model's preprocessor decides its size.
fn part(mut part: Fields) -> Result<Part> {
    let implied = if part.peek("image_url").is_null() { "text" } else { "image_url" };
    let url = match part.one_of("type", &["text", "image_url", "refusal"])?.unwrap_or(implied) {
        "image_url" if part.peek("image_url").is_object() => part.object("image_url")?.require("url")?,
        "image_url" => part.require("image_url")?,
        text_field => return part.require(text_field).map(Part::Text),
    };
    Ok(Part::image(&part, url))
}

fn function(fields: &mut Fields) -> Result<Fields> {
    fields.expect_type("function")?;
    fields.object("function")
}

fn earlier_call(mut fields: Fields) -> Result<v1::ToolCall> {
    let mut function = function(&mut fields)?;
    let arguments = conversation::arguments(function.take_value("arguments"));
    Ok(v1::ToolCall { id: fields.take_or_default("id")?, name: function.require("name")?, arguments })
}

pub(in crate::http) fn options(fields: &mut Fields) -> Result<v1::ChatOptions> {
    if fields.take_or_default("add_special_tokens")? {
        return Err(
            fields.error_at("add_special_tokens", "is true, but the chat template adds them; leave it out")
        );
    }
    let continue_final_message = fields.take_or_default("continue_final_message")?;
    let add_generation_prompt = fields.take::<bool>("add_generation_prompt")?;
    if continue_final_message && add_generation_prompt == Some(true) {
        return Err(fields
            .error_at("add_generation_prompt", "is true, and so is continue_final_message; set only one"));
    }
    let hints = TemplateHints::openai(fields.take("reasoning_effort")?, fields)?;
    Ok(v1::ChatOptions {
        tools: fields.each("tools", |mut tool| conversation::tool(function(&mut tool)?, "parameters"))?,
        template_variables: hints.template_variables(fields)?,
        continue_final_message,
        omit_generation_prompt: add_generation_prompt == Some(false),
        thinking_budget: fields.take("thinking_budget")?,
        truncate_history: fields.take_or_default("truncate_history")?,
        ..conversation::openai_tool_choice(fields, |mut choice, kind| choice.object(kind))?
    })
}

#[derive(Default)]
struct Chat {
    /// The choices whose role has been sent.
    begun: HashSet<usize>,
}

impl ChoiceFormat for Chat {
    const ID_PREFIX: &str = "chatcmpl";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";
    const HAS_PROMPT_IN_CHOICES: bool = false;

    fn whole(&mut self, _: usize, choice: v1::Choice, logprobs: Logprobs) -> Object {
        let v1::Choice { text, reasoning, tool_calls, .. } = choice;
        let content = Some(text).filter(|text| !text.is_empty() || tool_calls.is_empty());
        let mut message = json!({ "role": "assistant", "content": content, "refusal": null });
        let call = |v1::ToolCall { id, name, arguments }| whole_call(&id, &name, &arguments);
        add_reasoning_and_calls(&mut message, reasoning, tool_calls.into_iter().map(call).collect());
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
        add_reasoning_and_calls(&mut delta, reasoning, tool_calls.into_iter().map(call).collect());
        Object::new(json!({ "delta": delta })).with("logprobs", logprobs_json(logprobs.into()))
    }
}

fn whole_call(id: &str, name: &str, arguments: &str) -> Value {
    json!({ "id": id, "type": "function", "function": { "name": name, "arguments": arguments } })
}

fn add_reasoning_and_calls(message: &mut Value, reasoning: String, calls: Vec<Value>) {
    if !reasoning.is_empty() {
        message["reasoning_content"] = reasoning.into();
    }
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
    }
}

fn logprobs_json(logprobs: Logprobs) -> Json {
    if logprobs.is_empty() {
        return Json::Value(Value::Null);
    }
    Object::new(json!({ "refusal": null })).with("content", logprob_list(logprobs)).into()
}
