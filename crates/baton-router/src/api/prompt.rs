//! From a request's text, messages or ids to the tokens that run.

use std::sync::LazyLock;

use baton_core::{Error, Result, TokenId};
use baton_proto::v1;
use baton_proto::v1::content_part::Kind;
use baton_text::{Chat, ChatPrompt, Message, Part, PromptImage, ToolCall, ToolDefinition};

use super::images::extent;
use super::size::conversation_json;
use super::{Images, token_ids};
use crate::fleet::ServedModel;
use crate::limits;

/// The room that truncation leaves for the output when `max_tokens` is unset.
const DEFAULT_OUTPUT_TOKENS: u32 = 256;

pub(super) enum Input {
    Text(String),
    Messages(Vec<v1::Message>),
    Tokens(Vec<TokenId>),
}

impl Input {
    /// The request's input, of which exactly one kind must be set. `fields` names the request's input fields,
    /// for the error.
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

/// Everything but the input that decides a prompt's tokens.
pub(super) struct PromptOptions<'a> {
    pub(super) chat: &'a v1::ChatOptions,
    /// The images that were taken out of the input's messages.
    pub(super) images: &'a Images,
    pub(super) omit_bos: bool,
    pub(super) max_tokens: Option<u32>,
    pub(super) context_limit: u32,
    /// Whether the prompt must fit the context. A prompt that is only counted, or will be truncated, need
    /// not.
    pub(super) must_fit: bool,
    /// Keeps only this many tokens from the end.
    pub(super) truncate_to: Option<u32>,
    /// The Unix time that the chat template sees.
    pub(super) clock: i64,
}

impl PromptOptions<'_> {
    /// The options of a generation, without its images. `bytes` is the size of the request.
    pub(super) fn of<'a>(
        request: &'a v1::GenerateRequest,
        bytes: usize,
        context_limit: u32,
        clock: i64,
    ) -> PromptOptions<'a> {
        static NO_OPTIONS: LazyLock<v1::ChatOptions> = LazyLock::new(Default::default);
        static NO_IMAGES: LazyLock<Images> = LazyLock::new(Default::default);
        PromptOptions {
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

    /// Turns the input into a prompt. The prompt's `text` is empty if the input is token ids, or if it was
    /// truncated.
    pub(super) fn render(&self, input: Input, model: &ServedModel) -> Result<ChatPrompt> {
        let mut prompt = self.render_whole(input, model)?;
        let most = match self.truncate_to {
            None => return Ok(prompt),
            Some(0) => return Err(Error::invalid("truncate_prompt_tokens is 0; it must be at least 1")),
            Some(most) if most >= self.context_limit => self.longest_prompt(),
            Some(most) => most,
        };
        let excess = prompt.tokens.len().saturating_sub(most as usize);
        if excess > 0 {
            drop_start(&mut prompt, excess);
        }
        Ok(prompt)
    }

    fn render_whole(&self, input: Input, model: &ServedModel) -> Result<ChatPrompt> {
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
    fn longest_prompt(&self) -> u32 {
        let output = self.max_tokens.unwrap_or(DEFAULT_OUTPUT_TOKENS);
        // An output as long as the context would leave no room for a prompt, so the prompt gets half.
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

    fn conversation(&self, messages: Vec<v1::Message>, model: &ServedModel) -> Result<Chat> {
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
        // A few small image files can expand to megabytes of placeholder text.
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
            truncate_to: chat.truncate_history.then_some(self.longest_prompt() as usize),
            now: self.clock,
        })
    }
}

/// Tokenizes the input of a Score or an Embed.
pub(super) fn plain_tokens(input: Input, must_fit: bool, model: &ServedModel) -> Result<Vec<TokenId>> {
    let defaults = v1::GenerateRequest::default();
    let options = PromptOptions { must_fit, ..PromptOptions::of(&defaults, 0, model.context_limit, 0) };
    Ok(options.render(input, model)?.tokens)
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

/// Converts a message. Each of its image parts takes the next of `images`.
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
