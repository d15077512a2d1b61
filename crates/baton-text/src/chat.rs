//! From a conversation to a prompt.

use std::cell::OnceCell;
use std::collections::HashMap;

use baton_core::{Error, MediaSpan, OutputFormat, Reason, Result, TokenId};

use crate::conversation::Conversation;
use crate::guards::{ControlTokens, GUARD, unguard};
use crate::images::Images;
use crate::{Chat, ReasoningTags, Tag, TextModel, history};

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
        let renderer = Renderer::new(self, chat)?;
        let Rendered { first_message, text, tokens } = renderer.render_truncated()?;
        let kept = first_message..chat.messages.len();
        let guarded = renderer.guarded()?;

        // Only a tag that the template wrote opens reasoning, and not one in a caller's message.
        let template_opens = || {
            let text = guarded.render(kept.clone()).unwrap_or_default();
            let before = ReasoningTags::of(format).and_then(|tags| tags.strip_opening(&text));
            before.is_some_and(|before| !before.ends_with(GUARD))
        };
        let reasoning_open = self.leaves_reasoning_open(&tokens, format)
            && (chat.continue_final_message || Tag::is_harmony(format) || template_opens());
        Ok(ChatPrompt {
            images: renderer.images.locate(&tokens, &kept)?,
            tokens,
            text: unguard(&text),
            dropped_messages: first_message - guarded.preamble,
            reasoning_open,
            describes_tools: guarded.describes_tools,
        })
    }
}

/// Renders one chat, leaving out any number of its oldest turns.
struct Renderer<'a> {
    model: &'a TextModel,
    chat: &'a Chat,
    unguarded: Conversation<'a>,
    /// Made on first use, so that megabytes of messages that do not fit are refused before they are copied again.
    guarded: OnceCell<Result<Conversation<'a>>>,
    images: Images<'a>,
}

struct Rendered {
    /// The index of the first message that is kept after the preamble.
    first_message: usize,
    /// What the template wrote. It may still have guards.
    text: String,
    tokens: Vec<TokenId>,
}

impl<'a> Renderer<'a> {
    fn new(model: &'a TextModel, chat: &'a Chat) -> Result<Self> {
        Ok(Self {
            model,
            chat,
            unguarded: Conversation::new(model, chat, &ControlTokens::default())?,
            guarded: OnceCell::new(),
            images: Images::new(&model.tokenizer, &chat.messages)?,
        })
    }

    fn guarded(&self) -> Result<&Conversation<'a>> {
        let make = || Conversation::new(self.model, self.chat, &self.model.tokenizer.controls);
        self.guarded.get_or_init(make).as_ref().map_err(Error::clone)
    }

    /// Renders the whole chat, or its newest turns if it has more tokens than [`Chat::truncate_to`].
    fn render_truncated(&self) -> Result<Rendered> {
        let preamble = self.unguarded.preamble;
        let mut rendered = self.render_from(preamble);
        let Some(window) = self.chat.truncate_to.filter(|&window| exceeds(&rendered, window)) else {
            return rendered;
        };
        let cut = self.history_cut(window)?;
        // The first cut fits, unless the template or the tokenizer turns more messages into fewer tokens.
        for point in history::cut_points(&self.chat.messages).into_iter().filter(|&point| point >= cut) {
            if point != preamble {
                rendered = self.render_from(point);
            }
            if !exceeds(&rendered, window) {
                break;
            }
        }
        rendered
    }

    /// The index of the first message to keep, for a prompt of at most `window` tokens.
    fn history_cut(&self, window: usize) -> Result<usize> {
        let mut counts = HashMap::new();
        history::cut(&self.chat.messages, window, |range| {
            let placeholders = self.images.tokens(&range);
            if placeholders > window {
                return Ok(placeholders);
            }
            let text = self.guarded()?.render(range.clone())?;
            self.model.tokenizer.count_guarded(&self.images.expand(&text, &range)?, window, &mut counts)
        })
    }

    /// Renders and tokenizes the preamble, and the messages from `first_message` on.
    fn render_from(&self, first_message: usize) -> Result<Rendered> {
        let tokenizer = &self.model.tokenizer;
        let range = first_message..self.chat.messages.len();
        let context = self.chat.context.unwrap_or(usize::MAX);
        self.images.check_fit(&range, context)?;
        let exact = self.unguarded.render(range.clone())?;
        tokenizer.check_fits(&exact, context)?;

        // Guards can confuse a template that slices or compares a caller's text. So the conversation is rendered both
        // ways, and the unguarded text is used if it has exactly the same control tokens.
        let guarded = self.guarded()?.render(range.clone())?;
        let spellings = |text| tokenizer.controls.find(text).map(|(_, spelling)| spelling);
        let is_safe = exact == guarded || spellings(&exact).eq(spellings(&guarded));
        let text = if is_safe { exact } else { guarded };
        let tokens = tokenizer.encode_guarded(&self.images.expand(&text, &range)?)?;
        Ok(Rendered { first_message, text, tokens })
    }
}

fn exceeds(rendered: &Result<Rendered>, window: usize) -> bool {
    match rendered {
        Ok(rendered) => rendered.tokens.len() > window,
        Err(error) => error.reason == Reason::ContextTooLong,
    }
}
