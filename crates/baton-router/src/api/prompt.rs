//! From a request's text, messages or ids to the tokens that run.

use std::sync::LazyLock;

use baton_core::{Error, Result, TokenId};
use baton_proto::v1;
use baton_proto::v1::content_part::Kind;
use baton_text::{Chat, ChatPrompt, Message, Part, PromptImage, ToolCall, ToolDefinition};

use super::images::extent;
use super::size::conversation_json;
use super::{Images, token_ids};
use crate::fleet::Model;
use crate::limits;

/// The room that truncating leaves when `max_tokens` is unset.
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
    /// Those that were taken out of the input's messages.
    pub(super) images: &'a Images,
    pub(super) omit_bos: bool,
    pub(super) max_tokens: Option<u32>,
    pub(super) context_limit: u32,
    /// Whether the prompt must fit the context, which one that is only counted need not.
    pub(super) must_fit: bool,
    /// Keeps only this many tokens from the end.
    pub(super) truncate_to: Option<u32>,
    /// What the template reads as the time.
    pub(super) clock: i64,
}

impl Rendering<'_> {
    /// That of a generation whose request has this many bytes, and no images.
    pub(super) fn of<'a>(
        request: &'a v1::GenerateRequest,
        bytes: usize,
        context_limit: u32,
        clock: i64,
    ) -> Rendering<'a> {
        static NO_OPTIONS: LazyLock<v1::ChatOptions> = LazyLock::new(Default::default);
        static NO_IMAGES: LazyLock<Images> = LazyLock::new(Default::default);
        Rendering {
            chat: request.chat.as_ref().unwrap_or(&NO_OPTIONS),
            images: &NO_IMAGES,
            omit_bos: request.omit_bos,
            max_tokens: request.max_tokens,
            context_limit,
            must_fit: request.truncate_prompt_tokens.is_none() || bytes > limits::ALWAYS_TOKENIZED_BYTES,
            truncate_to: request.truncate_prompt_tokens,
            clock,
        }
    }

    /// The prompt. Its text is empty for an input of tokens, and once tokens have been cut off.
    pub(super) fn render(&self, input: Input, model: &Model) -> Result<ChatPrompt> {
        let mut prompt = self.render_whole(input, model)?;
        let most = match self.truncate_to {
            None => return Ok(prompt),
            Some(0) => return Err(Error::invalid("truncate_prompt_tokens is 0; it must be at least 1")),
            Some(most) if most >= self.context_limit => self.window(),
            Some(most) => most,
        };
        let excess = prompt.tokens.len().saturating_sub(most as usize);
        if excess > 0 {
            drop_start(&mut prompt, excess);
        }
        Ok(prompt)
    }

    fn render_whole(&self, input: Input, model: &Model) -> Result<ChatPrompt> {
        let (tokens, text) = match input {
            Input::Messages(messages) => {
                return model.text.chat(&self.conversation(messages, model)?, model.card.format);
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
        Ok(ChatPrompt { tokens, text, reasoning_open, ..ChatPrompt::default() })
    }

    /// The longest prompt that leaves room for the output.
    fn window(&self) -> u32 {
        let output = self.max_tokens.unwrap_or(USUAL_OUTPUT_TOKENS);
        // No cut could leave room for an output as long as the context, so that asks for half of it.
        self.context_limit - if output < self.context_limit { output } else { self.context_limit / 2 }
    }

    fn context(&self) -> Option<usize> {
        self.must_fit.then_some(self.context_limit as usize)
    }

    fn option_of_messages(&self) -> Option<&'static str> {
        let options = [
            ("template_variables", !self.chat.template_variables.is_empty()),
            ("continue_final_message", self.chat.continue_final_message),
            ("omit_generation_prompt", self.chat.omit_generation_prompt),
            ("truncate_history", self.chat.truncate_history),
        ];
        options.into_iter().find_map(|(field, set)| set.then_some(field))
    }

    fn conversation(&self, messages: Vec<v1::Message>, model: &Model) -> Result<Chat> {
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
        let images = self.images.lay_out(model)?;
        // A few small files can stand for megabytes of placeholders.
        let is_huge =
            images.iter().map(|image| image.text.len()).sum::<usize>() > limits::ALWAYS_TOKENIZED_BYTES;
        let mut images = images.into_iter();
        Ok(Chat {
            messages: messages.into_iter().map(|one| message(one, &mut images)).collect(),
            tools: shown.cloned().map(definition).collect(),
            template_variables: chat.template_variables.clone(),
            continue_final_message: chat.continue_final_message,
            omit_generation_prompt: chat.omit_generation_prompt,
            context: self.context().or(is_huge.then_some(self.context_limit as usize)),
            truncate_to: chat.truncate_history.then_some(self.window() as usize),
            now: self.clock,
        })
    }
}

/// Tokenizes the input of a Score or an Embed.
pub(super) fn plain_tokens(input: Input, must_fit: bool, model: &Model) -> Result<Vec<TokenId>> {
    let defaults = v1::GenerateRequest::default();
    let rendering = Rendering { must_fit, ..Rendering::of(&defaults, 0, model.context_limit, 0) };
    Ok(rendering.render(input, model)?.tokens)
}

/// Drops the first `count` tokens, and the rest of an image that this would cut in two.
fn drop_start(prompt: &mut ChatPrompt, mut count: usize) {
    for image in &mut prompt.images {
        if let Some(dropped) = image.take_if(|spans| extent(spans).start < count) {
            count = count.max(extent(&dropped).end);
        }
    }
    for span in prompt.images.iter_mut().flatten().flatten() {
        span.start -= count as u32;
    }
    prompt.tokens = prompt.tokens.split_off(count);
    prompt.text = String::new();
}

/// Its image parts take the next of `images`.
fn message(message: v1::Message, images: &mut impl Iterator<Item = PromptImage>) -> Message {
    let v1::Message { role, content, parts, name, reasoning, tool_calls, tool_call_id } = message;
    let part = |part: v1::ContentPart| match part.kind? {
        Kind::Text(text) => Some(Part::Text(text)),
        Kind::Image(_) => images.next().map(Part::Image),
    };
    let call = |v1::ToolCall { id, name, arguments }| ToolCall { id, name, arguments };
    Message {
        role,
        content,
        parts: parts.into_iter().filter_map(part).collect(),
        name,
        reasoning,
        tool_calls: tool_calls.into_iter().map(call).collect(),
        tool_call_id,
    }
}

fn definition(tool: v1::Tool) -> ToolDefinition {
    let v1::Tool { name, description, parameters, keep_empty_description, strict: _ } = tool;
    let description = (keep_empty_description || !description.is_empty()).then_some(description);
    ToolDefinition { name, description, parameters }
}
