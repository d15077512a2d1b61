//! From a conversation to a prompt.

use std::cell::LazyCell;
use std::collections::HashMap;

use baton_core::{Error, MediaSpan, OutputFormat, Reason, Result, TokenId};

use crate::conversation::Conversation;
use crate::images::Images;
use crate::marks::{Controls, MARK, unmark};
use crate::{PromptImage, ReasoningTags, Tag, TextModel, history};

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
    /// Ends the prompt after the last message, without opening the assistant's.
    pub omit_generation_prompt: bool,
    /// The model's context. A prompt that is far longer is refused without tokenizing all of it.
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
    /// Text and images, which follow `content`. Where there is no image, the texts are joined by line feeds.
    pub parts: Vec<Part>,
    /// The speaker's or the tool's name.
    pub name: String,
    /// What an assistant thought before it answered.
    pub reasoning: String,
    /// The calls that an assistant made.
    pub tool_calls: Vec<ToolCall>,
    /// The call that a tool's message answers.
    pub tool_call_id: String,
}

/// A piece of a message's content.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Part {
    /// Always text, as [`Message::content`] is.
    Text(String),
    /// An image whose tokens have been worked out.
    Image(PromptImage),
}

/// A call in an earlier message.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ToolCall {
    /// What the tool's answer refers to.
    pub id: String,
    /// The tool's name.
    pub name: String,
    /// A JSON object. Anything else, such as that of a call that was cut off, is read as an empty one.
    pub arguments: String,
}

/// A tool, as the model is told of it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ToolDefinition {
    /// The name that a call gives.
    pub name: String,
    /// What the tool does. A template can tell an empty description from none.
    pub description: Option<String>,
    /// The JSON Schema of its arguments. May be empty.
    pub parameters: String,
}

/// A rendered conversation.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ChatPrompt {
    /// The prompt. It can still exceed `truncate_to`, when the newest turn alone does.
    pub tokens: Vec<TokenId>,
    /// The prompt as the template wrote it, with one control token for each image.
    pub text: String,
    /// The spans of each image of the messages, in their order. `None` for one that `truncate_to` dropped.
    pub images: Vec<Option<Vec<MediaSpan>>>,
    /// How many messages `truncate_to` dropped.
    pub dropped_messages: usize,
    /// Whether the prompt ends inside reasoning.
    pub reasoning_open: bool,
    /// Whether Baton described the tools in the messages, because the template ignores them. The description asks for
    /// calls in Hermes' form.
    pub describes_tools: bool,
}

impl TextModel {
    /// Renders and tokenizes a conversation. `format` is the one on the model's card.
    pub fn chat(&self, chat: &Chat, format: OutputFormat) -> Result<ChatPrompt> {
        let controls = &self.tokenizer.controls;
        let unguarded = Conversation::new(self, chat, &Controls::default())?;
        // The guarded copy is made lazily, so that megabytes of messages that do not fit are refused before they are
        // copied again.
        let guarded = LazyCell::new(|| Conversation::new(self, chat, controls));
        let conversation = || guarded.as_ref().map_err(Error::clone);
        let (first, end) = (unguarded.preamble, chat.messages.len());
        let images = Images::new(&self.tokenizer, &chat.messages)?;
        let context = chat.context.unwrap_or(usize::MAX);
        // Guards can confuse a template that slices or compares a caller's text. So the conversation is rendered both
        // ways, and the unguarded text is used if it has exactly the same control tokens.
        let render = |from: usize| -> Result<Rendered> {
            images.check_fit(&(from..end), context)?;
            let exact = unguarded.render(from..end)?;
            self.tokenizer.check_fits(&exact, context)?;
            let marked = conversation()?.render(from..end)?;
            let spellings = |text| controls.find(text).map(|(_, spelling)| spelling);
            let text =
                if exact == marked || spellings(&exact).eq(spellings(&marked)) { exact } else { marked };
            let tokens = self.tokenizer.encode_marked(&images.expand(&text, &(from..end))?)?;
            Ok(Rendered { text, tokens })
        };

        let (mut rendered, mut kept) = (render(first), first);
        if let Some(window) = chat.truncate_to.filter(|&window| exceeds(&rendered, window)) {
            let mut counts = HashMap::new();
            let cut = history::cut(&chat.messages, window, |range| {
                let placeholders = images.tokens(&range);
                if placeholders > window {
                    return Ok(placeholders);
                }
                let marked = conversation()?.render(range.clone())?;
                self.tokenizer.count_marked(&images.expand(&marked, &range)?, window, &mut counts)
            })?;
            // The first cut fits, unless the template or the tokenizer turns more messages into fewer tokens.
            for cut in history::cut_points(&chat.messages).into_iter().filter(|&point| point >= cut) {
                if cut != kept {
                    (rendered, kept) = (render(cut), cut);
                }
                if !exceeds(&rendered, window) {
                    break;
                }
            }
        }
        let Rendered { text: marked, tokens } = rendered?;
        let conversation = conversation()?;

        // Only a tag that the template wrote opens reasoning, and not one in a caller's message.
        let template_opens = || {
            let text = conversation.render(kept..end).unwrap_or_default();
            let before = ReasoningTags::of(format).and_then(|tags| tags.strip_opening(&text));
            before.is_some_and(|before| !before.ends_with(MARK))
        };
        let reasoning_open = self.leaves_reasoning_open(&tokens, format)
            && (chat.continue_final_message || Tag::is_harmony(format) || template_opens());
        Ok(ChatPrompt {
            images: images.locate(&tokens, &(kept..end))?,
            tokens,
            text: unmark(&marked),
            dropped_messages: kept - first,
            reasoning_open,
            describes_tools: conversation.describes_tools,
        })
    }
}

struct Rendered {
    /// What the template wrote. It may still have guards.
    text: String,
    tokens: Vec<TokenId>,
}

fn exceeds(rendered: &Result<Rendered>, window: usize) -> bool {
    match rendered {
        Ok(rendered) => rendered.tokens.len() > window,
        Err(error) => error.reason == Reason::ContextTooLong,
    }
}
