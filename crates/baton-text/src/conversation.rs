//! A conversation in the form that chat templates read.

use std::ops::Range;

use baton_core::{Error, Result, without_bom};
use minijinja::Value;
use serde_json::{Map, Value as Json, json};

use crate::described_tools::{self, Place};
use crate::guards::ControlTokens;
use crate::template::{self, Template};
use crate::{Chat, Message, TextModel, ToolDefinition, history, parts};

/// Appended to a message that is to be continued, so that its end can be found in the template's output.
const CONTINUE_HERE: &str = "CONTINUE_FINAL_MESSAGE_TAG ";

/// A caller's JSON as a template's value, with every string guarded.
fn guarded(json: &Json, controls: &ControlTokens) -> Value {
    match json {
        Json::String(text) => controls.guard(text).as_ref().into(),
        Json::Array(items) => items.iter().map(|item| guarded(item, controls)).collect(),
        Json::Object(map) => Value::from_pairs(
            map.iter().map(|(key, value)| (controls.guard(key).into_owned(), guarded(value, controls))),
        ),
        scalar => minijinja::value::Serde(scalar).into(),
    }
}

/// A [`Chat`] as its template sees it.
pub(crate) struct Conversation<'a> {
    template: &'a Template,
    /// A system message that Baton adds before all others, to describe the tools.
    introduction: Option<Value>,
    /// One value for each of the chat's messages. It is `none` for a tool result that was merged into the one before
    /// it.
    messages: Vec<Value>,
    /// The number of system messages at the start, which truncation never drops.
    pub(crate) preamble: usize,
    tools: Value,
    /// Whether the messages describe the tools, since the template ignores them.
    pub(crate) describes_tools: bool,
    variables: Vec<(String, Value)>,
    /// Whether the last message is to be continued.
    continues: bool,
    /// Whether the prompt ends by opening the assistant's turn.
    opens_answer: bool,
}

impl<'a> Conversation<'a> {
    pub(crate) fn new(model: &'a TextModel, chat: &Chat, controls: &ControlTokens) -> Result<Self> {
        let for_tools = model.tool_template.as_ref().filter(|_| !chat.tools.is_empty());
        let template = for_tools.or(model.default_template.as_ref()).ok_or_else(|| {
            Error::invalid("this model has no chat template; send a prompt, or serve it with --chat-template")
        })?;

        let mut messages = chat.messages.iter().enumerate().map(message_json).collect::<Result<Vec<_>>>()?;
        let last =
            messages.last_mut().ok_or_else(|| Error::invalid("messages is empty; send at least one"))?;
        if chat.continue_final_message {
            if last["role"] != "assistant" || last.get("content").is_none() {
                return Err(Error::invalid(
                    "chat.continue_final_message is set, so the last message must be an assistant's, with content",
                ));
            }
            parts::extend(&mut last["content"], CONTINUE_HERE);
        }

        let named =
            model.named_tokens.iter().map(|(name, spelling)| (name.clone(), spelling.as_str().into()));
        let mut variables: Vec<(String, Value)> = named.collect();
        variables.push(("documents".into(), ().into()));
        variables.push(("strftime_now".into(), template::clock(chat.now)));
        for (name, value) in json_object("chat.template_variables", &chat.template_variables)? {
            if matches!(name.as_str(), "messages" | "tools" | "add_generation_prompt") {
                return Err(Error::invalid(format!(
                    "chat.template_variables sets {name:?}, which comes from the request's own fields; leave it out"
                )));
            }
            variables.push((name, guarded(&value, controls)));
        }

        let tools = chat.tools.iter().enumerate().map(tool_json).collect::<Result<Vec<_>>>()?;
        let mut conversation = Self {
            template,
            introduction: None,
            messages: Vec::new(),
            preamble: history::preamble(&chat.messages),
            tools: ().into(),
            describes_tools: false,
            variables,
            continues: chat.continue_final_message,
            opens_answer: !chat.omit_generation_prompt,
        };
        let mut introduction = None;
        if !tools.is_empty() {
            let shown = tools.iter().map(|tool| guarded(tool, controls)).collect();
            match conversation.place_for_description(&shown) {
                None => conversation.tools = shown,
                Some(place) => {
                    introduction = described_tools::rewrite(&mut messages, &tools, place);
                    conversation.describes_tools = true;
                }
            }
        }
        if template.needs_parts {
            let all = introduction.iter_mut().chain(&mut messages);
            all.filter_map(|message| message.get_mut("content")).for_each(parts::make_list);
        }
        conversation.introduction = introduction.map(|message| guarded(&message, controls));
        conversation.messages = messages.iter().map(|message| guarded(message, controls)).collect();
        Ok(conversation)
    }

    /// Where Baton must describe these tools, or `None` if the template shows them itself. To find out, it renders
    /// short made-up conversations, since the caller's could make the template fail for other reasons.
    fn place_for_description(&self, tools: &Value) -> Option<Place> {
        let probe = |roles: &[&str], tools: Value| {
            let message = |role: &&str| template::probe_message(role, self.template.needs_parts);
            self.run_template(roles.iter().map(message).collect(), tools, true)
        };
        let conversations = [["system", "user"].as_slice(), &["user"]];
        let without_tools = conversations.map(|roles| probe(roles, ().into()));
        if conversations.map(|roles| probe(roles, tools.clone())) != without_tools {
            return None;
        }
        let [with_system_message, _] = without_tools;
        Some(if with_system_message.is_ok() { Place::SystemMessage } else { Place::LastQuestion })
    }

    fn run_template(&self, messages: Value, tools: Value, opens_answer: bool) -> Result<String> {
        let own = [("messages", messages), ("tools", tools), ("add_generation_prompt", opens_answer.into())];
        let given = self.variables.iter().map(|(name, value)| (name.as_str(), value.clone()));
        self.template.render(Value::from_pairs(given.chain(own)))
    }

    /// Renders the preamble and the messages in `range`. The result has any guards that the messages have.
    pub(crate) fn render(&self, range: Range<usize>) -> Result<String> {
        let continues = self.continues && range.end == self.messages.len();
        let messages =
            self.introduction.iter().chain(&self.messages[..self.preamble]).chain(&self.messages[range]);
        let messages = messages.filter(|message| !message.is_none()).cloned().collect();
        let mut text = self.run_template(messages, self.tools.clone(), self.opens_answer && !continues)?;
        if continues {
            let at = text.rfind(CONTINUE_HERE.trim_end()).ok_or_else(|| {
                Error::invalid(
                    "chat.continue_final_message is set, but the chat template leaves that message out",
                )
            })?;
            // A template that trims the message would have trimmed the caller's own trailing spaces.
            let end = if text[at..].starts_with(CONTINUE_HERE) { at } else { text[..at].trim_end().len() };
            text.truncate(end);
        }
        Ok(text)
    }
}

fn message_json((index, message): (usize, &Message)) -> Result<Json> {
    if message.role.is_empty() {
        return Err(Error::invalid(format!(
            "messages[{index}].role is empty; it must be system, user, assistant, tool or another that the \
             template knows"
        )));
    }
    let mut json = json!({ "role": message.role });
    if let Some(content) = parts::of(message) {
        json["content"] = content;
    }
    let Message { name, tool_call_id, reasoning, .. } = message;
    set_unless_empty(&mut json, "name", name);
    set_unless_empty(&mut json, "tool_call_id", tool_call_id);
    // Templates differ in which of these keys they read.
    for key in ["reasoning", "reasoning_content", "thinking"] {
        set_unless_empty(&mut json, key, reasoning);
    }
    if !message.tool_calls.is_empty() {
        let calls = message.tool_calls.iter().map(|call| {
            // Models write broken or cut-off arguments, and callers send those back along with the tool's error. So
            // they are not refused.
            let arguments = json_object("arguments", &call.arguments).unwrap_or_default();
            let mut json =
                json!({ "type": "function", "function": { "name": call.name, "arguments": arguments } });
            set_unless_empty(&mut json, "id", &call.id);
            json
        });
        json["tool_calls"] = calls.collect();
    }
    Ok(json)
}

fn tool_json((index, tool): (usize, &ToolDefinition)) -> Result<Json> {
    let mut function = json!({ "name": tool.name });
    if let Some(description) = &tool.description {
        function["description"] = description.as_str().into();
    }
    function["parameters"] = match tool.parameters.trim() {
        "" => json!({ "type": "object", "properties": {} }),
        schema => json_object(&format!("chat.tools[{index}].parameters"), schema)?.into(),
    };
    Ok(json!({ "type": "function", "function": function }))
}

fn set_unless_empty(object: &mut Json, key: &str, value: &str) {
    if !value.is_empty() {
        object[key] = value.into();
    }
}

fn json_object(field: &str, text: &str) -> Result<Map<String, Json>> {
    match without_bom(text).trim() {
        "" => Ok(Map::new()),
        text => serde_json::from_str(text)
            .map_err(|error| Error::invalid(format!("{field} must be a JSON object: {error}"))),
    }
}
