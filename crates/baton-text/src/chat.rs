//! From a conversation to a prompt.

use std::cell::LazyCell;
use std::collections::HashMap;
use std::ops::Range;

use baton_core::{Error, OutputFormat, Reason, Result, TokenId};
use minijinja::Value;
use serde_json::{Map, Value as Json, json};

use crate::marks::{Controls, MARK, unmark};
use crate::template::{self, Template};
use crate::{ReasoningTags, Tag, TextModel, history};

/// Added to a message that is to be continued, to find its end in the template's output.
const CONTINUE_HERE: &str = "CONTINUE_FINAL_MESSAGE_TAG ";

/// A conversation, and how to make a prompt of it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Chat {
    /// Oldest first.
    pub messages: Vec<Message>,
    /// The tools to tell the model about.
    pub tools: Vec<ToolDefinition>,
    /// Extra variables for the template, as a JSON object. May be empty.
    pub template_variables: String,
    /// Continues the last message instead of opening a new one.
    pub continue_final_message: bool,
    /// Refuses a prompt that has far more tokens than this, without tokenizing all of it.
    pub context: Option<usize>,
    /// Drops the oldest turns of a prompt that would have more tokens than this.
    pub truncate_to: Option<usize>,
    /// What the template's `strftime_now` reads, in seconds since 1970. It is shown in UTC.
    pub now: i64,
}

/// One message. An empty string is a field that was not set.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Message {
    /// `system`, `user`, `assistant`, `tool`, or another that the template knows.
    pub role: String,
    /// Always text: spelling a control token here does not produce one.
    pub content: Option<String>,
    /// The speaker's or the tool's name.
    pub name: String,
    /// What an assistant thought before it answered.
    pub reasoning: String,
    /// The calls that an assistant made.
    pub tool_calls: Vec<ToolCall>,
    /// The call that a tool's message answers.
    pub tool_call_id: String,
}

/// A call in an earlier message.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ToolCall {
    /// What the tool's answer refers to.
    pub id: String,
    /// The tool's name.
    pub name: String,
    /// A JSON object. May be empty.
    pub arguments: String,
}

/// A tool, as the model is told of it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ToolDefinition {
    /// The name that a call gives.
    pub name: String,
    /// What the tool does. Templates tell an empty one from none.
    pub description: Option<String>,
    /// The JSON Schema of its arguments. May be empty.
    pub parameters: String,
}

/// A rendered conversation.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ChatPrompt {
    /// The prompt. It can still exceed `truncate_to`, when the newest turn alone does.
    pub tokens: Vec<TokenId>,
    /// The prompt as the template wrote it.
    pub text: String,
    /// How many messages `truncate_to` dropped.
    pub dropped_messages: usize,
    /// Whether the prompt ends inside reasoning.
    pub reasoning_open: bool,
}

impl TextModel {
    /// Renders and tokenizes a conversation. `format` is the one on the model's card.
    pub fn chat(&self, chat: &Chat, format: OutputFormat) -> Result<ChatPrompt> {
        let controls = &self.tokenizer.controls;
        let unguarded = Conversation::new(self, chat, &Controls::default())?;
        // Megabytes of messages that do not fit are refused before they are copied a second time.
        let guarded = LazyCell::new(|| Conversation::new(self, chat, controls));
        let conversation = || guarded.as_ref().map_err(Error::clone);
        let (first, end) = (unguarded.preamble, chat.messages.len());
        // Marks can throw off a template that slices or compares a caller's text. So the text without them is
        // the prompt, as long as it has the very same control tokens.
        let render = |from: usize| -> Result<(String, Vec<TokenId>)> {
            let exact = unguarded.render(from..end)?;
            self.tokenizer.check_fits(&exact, chat.context.unwrap_or(usize::MAX))?;
            let marked = conversation()?.render(from..end)?;
            let spellings = |text| controls.find(text).map(|(_, spelling)| spelling);
            let text =
                if exact == marked || spellings(&exact).eq(spellings(&marked)) { exact } else { marked };
            self.tokenizer.encode_marked(&text).map(|tokens| (text, tokens))
        };

        let (mut rendered, mut kept) = (render(first), first);
        if let Some(window) = chat.truncate_to.filter(|&window| exceeds(&rendered, window)) {
            let mut counts = HashMap::new();
            let cut = history::cut(&chat.messages, window, |range| {
                self.tokenizer.count_marked(&conversation()?.render(range)?, window, &mut counts)
            })?;
            // The first cut fits, unless the template or tokenizer makes a longer range come out shorter.
            for cut in history::cut_points(&chat.messages).into_iter().filter(|&point| point >= cut) {
                if cut != kept {
                    (rendered, kept) = (render(cut), cut);
                }
                if !exceeds(&rendered, window) {
                    break;
                }
            }
        }
        let ((marked, tokens), conversation) = (rendered?, conversation()?);
        if !chat.tools.is_empty() && conversation.ignores_tools() {
            return Err(Error::invalid(
                "chat.tools is set, but this model's chat template ignores tools; leave them out, or serve the \
                 model with a --chat-template that shows them",
            ));
        }

        // A think tag in a user's message opens nothing.
        let template_opens = || {
            let text = conversation.render(kept..end).unwrap_or_default();
            let before = ReasoningTags::of(format).and_then(|tags| tags.strip_opening(&text));
            before.is_some_and(|before| !before.ends_with(MARK))
        };
        let reasoning_open = self.leaves_reasoning_open(&tokens, format)
            && (chat.continue_final_message || Tag::is_harmony(format) || template_opens());
        Ok(ChatPrompt { tokens, text: unmark(&marked), dropped_messages: kept - first, reasoning_open })
    }
}

fn exceeds(rendered: &Result<(String, Vec<TokenId>)>, window: usize) -> bool {
    match rendered {
        Ok((_, tokens)) => tokens.len() > window,
        Err(error) => error.reason == Reason::ContextTooLong,
    }
}

/// A caller's JSON as a template's value, with every string marked.
fn marked(json: &Json, controls: &Controls) -> Value {
    match json {
        Json::String(text) => controls.mark(text).as_ref().into(),
        Json::Array(items) => items.iter().map(|item| marked(item, controls)).collect(),
        Json::Object(map) => Value::from_pairs(
            map.iter().map(|(key, value)| (controls.mark(key).into_owned(), marked(value, controls))),
        ),
        scalar => minijinja::value::Serde(scalar).into(),
    }
}

/// A [`Chat`] as its template sees it.
struct Conversation<'a> {
    template: &'a Template,
    messages: Vec<Value>,
    /// How many system messages come first.
    preamble: usize,
    tools: Value,
    variables: Vec<(String, Value)>,
    continues: bool,
}

impl<'a> Conversation<'a> {
    fn new(model: &'a TextModel, chat: &Chat, controls: &Controls) -> Result<Self> {
        let for_tools = model.tool_template.as_ref().filter(|_| !chat.tools.is_empty());
        let template = for_tools.or(model.default_template.as_ref()).ok_or_else(|| {
            Error::invalid("this model has no chat template; send a prompt, or serve it with --chat-template")
        })?;

        let mut messages = chat.messages.iter().enumerate().map(message_json).collect::<Result<Vec<_>>>()?;
        let last =
            messages.last_mut().ok_or_else(|| Error::invalid("messages is empty; send at least one"))?;
        if chat.continue_final_message {
            let (Some("assistant"), Some(content)) = (last["role"].as_str(), last["content"].as_str()) else {
                return Err(Error::invalid(
                    "chat.continue_final_message is set, so the last message must be an assistant's, with content",
                ));
            };
            last["content"] = format!("{content}{CONTINUE_HERE}").into();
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
            variables.push((name, marked(&value, controls)));
        }

        let tools = chat.tools.iter().enumerate().map(tool_json).collect::<Result<Vec<_>>>()?;
        Ok(Self {
            template,
            messages: messages.iter().map(|message| marked(message, controls)).collect(),
            preamble: history::preamble(&chat.messages),
            tools: if tools.is_empty() { ().into() } else { marked(&tools.into(), controls) },
            variables,
            continues: chat.continue_final_message,
        })
    }

    fn ignores_tools(&self) -> bool {
        let all = self.preamble..self.messages.len();
        self.render_with(all.clone(), &().into()) == self.render(all)
    }

    /// The marked text of the preamble and these messages.
    fn render(&self, range: Range<usize>) -> Result<String> {
        self.render_with(range, &self.tools)
    }

    fn render_with(&self, range: Range<usize>, tools: &Value) -> Result<String> {
        let continues = self.continues && range.end == self.messages.len();
        let messages = self.messages[..self.preamble].iter().chain(&self.messages[range]).cloned().collect();
        let own = [
            ("messages", messages),
            ("tools", tools.clone()),
            ("add_generation_prompt", (!continues).into()),
        ];
        let given = self.variables.iter().map(|(name, value)| (name.as_str(), value.clone()));
        let mut text = self.template.render(Value::from_pairs(given.chain(own)))?;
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
    if let Some(content) = &message.content {
        json["content"] = content.as_str().into();
    }
    let Message { name, tool_call_id, reasoning, .. } = message;
    set_unless_empty(&mut json, "name", name);
    set_unless_empty(&mut json, "tool_call_id", tool_call_id);
    // Templates differ in the name that they read.
    for key in ["reasoning", "reasoning_content", "thinking"] {
        set_unless_empty(&mut json, key, reasoning);
    }
    if !message.tool_calls.is_empty() {
        let calls = message.tool_calls.iter().enumerate().map(|(place, call)| {
            let arguments =
                json_object(&format!("messages[{index}].tool_calls[{place}].arguments"), &call.arguments)?;
            let mut json =
                json!({ "type": "function", "function": { "name": call.name, "arguments": arguments } });
            set_unless_empty(&mut json, "id", &call.id);
            Ok(json)
        });
        json["tool_calls"] = calls.collect::<Result<_>>()?;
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
    match text.trim_start_matches('\u{feff}').trim() {
        "" => Ok(Map::new()),
        text => serde_json::from_str(text)
            .map_err(|error| Error::invalid(format!("{field} must be a JSON object: {error}"))),
    }
}
