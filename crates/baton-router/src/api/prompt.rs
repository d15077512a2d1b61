//! From a request's text, messages or ids to the tokens that run.

use baton_core::{Error, Result, TokenId, Tool, ToolChoice, ToolUse};
use baton_proto::v1;
use baton_text::{Chat, ChatPrompt, Message, ToolCall, ToolDefinition};

use super::size::conversation_json;
use super::{known_value, token_ids};
use crate::fleet::Model;
use crate::limits;

/// The room that `truncate_history` leaves when `max_tokens` is unset.
const USUAL_OUTPUT_TOKENS: u32 = 256;

pub(super) enum Input {
    Text(String),
    Messages(Vec<v1::Message>),
    Tokens(Vec<TokenId>),
}

impl Input {
    /// The one input that is set. `fields` names those that the request has.
    pub(super) fn one_of(
        fields: &str,
        prompt: Option<String>,
        messages: Vec<v1::Message>,
        tokens: Vec<u32>,
    ) -> Result<Self> {
        limits::MESSAGES.check("messages", messages.len())?;
        match (prompt, messages.is_empty(), tokens.is_empty()) {
            (Some(text), true, true) => Ok(Self::Text(text)),
            (None, false, true) => Ok(Self::Messages(messages)),
            (None, true, false) => Ok(Self::Tokens(token_ids(tokens))),
            (None, true, true) => {
                Err(Error::invalid(format!("the request has no input; set one of {fields}")))
            }
            _ => Err(Error::invalid(format!("the request has several inputs; set only one of {fields}"))),
        }
    }
}

/// All but the input that decides a prompt's tokens.
pub(super) struct Rendering<'a> {
    pub(super) chat: &'a v1::ChatOptions,
    pub(super) omit_bos: bool,
    pub(super) max_tokens: Option<u32>,
    pub(super) context_limit: u32,
    /// Whether the prompt must fit the context, which one that is only counted need not.
    pub(super) must_fit: bool,
    /// What the template reads as the time.
    pub(super) clock: i64,
}

impl Rendering<'_> {
    /// The prompt, whose text is empty for an input of tokens.
    pub(super) fn render(&self, input: Input, model: &Model) -> Result<ChatPrompt> {
        let (tokens, text) = match input {
            Input::Messages(messages) => {
                return model.text.chat(&self.conversation(messages)?, model.card.format);
            }
            _ if let Some(field) = self.option_of_messages() => {
                return Err(Error::invalid(format!("chat.{field} is set, but applies to messages only")));
            }
            Input::Text(text) => {
                let tokenizer = model.text.tokenizer();
                tokenizer.check_fits(&text, self.context().unwrap_or(usize::MAX))?;
                (tokenizer.encode(&text, !self.omit_bos)?, text)
            }
            Input::Tokens(tokens) => {
                model.card.check_tokens("prompt_token_ids", tokens.iter().copied())?;
                (tokens, String::new())
            }
        };
        let reasoning_open = model.text.leaves_reasoning_open(&tokens, model.card.format);
        Ok(ChatPrompt { tokens, text, dropped_messages: 0, reasoning_open })
    }

    fn context(&self) -> Option<usize> {
        self.must_fit.then_some(self.context_limit as usize)
    }

    fn option_of_messages(&self) -> Option<&'static str> {
        let options = [
            ("template_variables", !self.chat.template_variables.is_empty()),
            ("continue_final_message", self.chat.continue_final_message),
            ("truncate_history", self.chat.truncate_history),
        ];
        options.into_iter().find_map(|(field, set)| set.then_some(field))
    }

    fn conversation(&self, messages: Vec<v1::Message>) -> Result<Chat> {
        if self.omit_bos {
            return Err(Error::invalid(
                "omit_bos is set, but with messages the chat template decides on BOS",
            ));
        }
        let chat = self.chat;
        limits::TEMPLATE_VARIABLES_BYTES.check("chat.template_variables", chat.template_variables.len())?;
        let json_fields =
            "the JSON of chat.tools, chat.template_variables and messages[].tool_calls[].arguments";
        limits::check_json(
            json_fields,
            conversation_json(&messages, Some(chat)),
            limits::PARSED_CONVERSATION_BYTES,
        )?;
        let shown = chat.tools.iter().filter(|_| chat.tool_choice() != v1::ToolChoice::None);
        // No cut could leave room for an output as long as the context, so that asks for half of it.
        let output = self.max_tokens.unwrap_or(USUAL_OUTPUT_TOKENS);
        let window =
            self.context_limit - if output < self.context_limit { output } else { self.context_limit / 2 };
        Ok(Chat {
            messages: messages.into_iter().map(message).collect(),
            tools: shown.cloned().map(definition).collect(),
            template_variables: chat.template_variables.clone(),
            continue_final_message: chat.continue_final_message,
            context: self.context(),
            truncate_to: chat.truncate_history.then_some(window as usize),
            now: self.clock,
        })
    }
}

/// Tokenizes the input of a Score or an Embed.
pub(super) fn plain_tokens(input: Input, model: &Model) -> Result<Vec<TokenId>> {
    Ok(plain_prompt(input, false, model)?.tokens)
}

/// The prompt of text or tokens.
pub(super) fn plain_prompt(input: Input, omit_bos: bool, model: &Model) -> Result<ChatPrompt> {
    let (chat, context_limit) = (&v1::ChatOptions::default(), model.context_limit);
    let rendering = Rendering { chat, omit_bos, max_tokens: None, context_limit, must_fit: true, clock: 0 };
    rendering.render(input, model)
}

/// The tools that the model may call, if any.
pub(super) fn tool_use(chat: &v1::ChatOptions) -> Result<Option<ToolUse>> {
    limits::TOOLS.check("chat.tools", chat.tools.len())?;
    let schema_bytes = chat.tools.iter().map(|tool| tool.parameters.len()).sum();
    limits::TOOL_SCHEMA_BYTES.check("chat.tools[].parameters", schema_bytes)?;
    let longest_name = chat.tools.iter().map(|tool| tool.name.len()).max().unwrap_or(0);
    limits::NAME_BYTES.check("chat.tools[].name", longest_name)?;
    limits::NAME_BYTES.check("chat.tool_name", chat.tool_name.len())?;

    let choice = match (known_value("chat.tool_choice", chat.tool_choice)?, chat.tool_name.as_str()) {
        (v1::ToolChoice::None, "") => return Ok(None),
        (v1::ToolChoice::None, name) => {
            let message = format!("chat.tool_name is {name:?}, but chat.tool_choice is NONE; set only one");
            return Err(Error::invalid(message));
        }
        (v1::ToolChoice::Unspecified, "") if chat.tools.is_empty() => return Ok(None),
        (v1::ToolChoice::Unspecified, "") => ToolChoice::Auto,
        (v1::ToolChoice::Required, "") => ToolChoice::Required,
        (_, name) => ToolChoice::Named(name.to_owned()),
    };
    let tool = |tool: &v1::Tool| Tool { name: tool.name.clone(), parameters: tool.parameters.clone() };
    Ok(Some(ToolUse {
        tools: chat.tools.iter().map(tool).collect(),
        choice,
        single_call: chat.single_tool_call,
    }))
}

fn message(message: v1::Message) -> Message {
    let v1::Message { role, content, name, reasoning, tool_calls, tool_call_id } = message;
    let call = |v1::ToolCall { id, name, arguments }| ToolCall { id, name, arguments };
    Message {
        role,
        content,
        name,
        reasoning,
        tool_calls: tool_calls.into_iter().map(call).collect(),
        tool_call_id,
    }
}

fn definition(tool: v1::Tool) -> ToolDefinition {
    let v1::Tool { name, description, parameters, keep_empty_description } = tool;
    let description = (keep_empty_description || !description.is_empty()).then_some(description);
    ToolDefinition { name, description, parameters }
}
