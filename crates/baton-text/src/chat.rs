//! From a conversation to a prompt.

use std::cell::LazyCell;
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
        let controls = &self.tokenizer.controls;
        let unguarded = Conversation::new(self, chat, &ControlTokens::default())?;
        // The guarded copy is made lazily, so that megabytes of messages that do not fit are refused before they are
        // copied again.
        let with_guards = LazyCell::new(|| Conversation::new(self, chat, controls));
        let conversation = || with_guards.as_ref().map_err(Error::clone);
        let first = unguarded.preamble;
        let end = chat.messages.len();
        let images = Images::new(&self.tokenizer, &chat.messages)?;
        let context = chat.context.unwrap_or(usize::MAX);
        // Guards can confuse a template that slices or compares a caller's text. So the conversation is rendered both
        // ways, and the unguarded text is used if it has exactly the same control tokens.
        let render = |from: usize| -> Result<Rendered> {
            images.check_fit(&(from..end), context)?;
            let exact = unguarded.render(from..end)?;
            self.tokenizer.check_fits(&exact, context)?;
            let guarded = conversation()?.render(from..end)?;
            let spellings = |text| controls.find(text).map(|(_, spelling)| spelling);
            let text =
                if exact == guarded || spellings(&exact).eq(spellings(&guarded)) { exact } else { guarded };
            let tokens = self.tokenizer.encode_guarded(&images.expand(&text, &(from..end))?)?;
            Ok(Rendered { text, tokens })
        };

        let mut rendered = render(first);
        let mut kept = first;
        if let Some(window) = chat.truncate_to.filter(|&window| exceeds(&rendered, window)) {
            let mut counts = HashMap::new();
            let cut = history::cut(&chat.messages, window, |range| {
                let placeholders = images.tokens(&range);
                if placeholders > window {
                    return Ok(placeholders);
                }
                let guarded = conversation()?.render(range.clone())?;
                self.tokenizer.count_guarded(&images.expand(&guarded, &range)?, window, &mut counts)
            })?;
            // The first cut fits, unless the template or the tokenizer turns more messages into fewer tokens.
            for cut in history::cut_points(&chat.messages).into_iter().filter(|&point| point >= cut) {
                if cut != kept {
                    rendered = render(cut);
                    kept = cut;
                }
                if !exceeds(&rendered, window) {
                    break;
                }
            }
        }
        let Rendered { text: guarded, tokens } = rendered?;
        let conversation = conversation()?;

        // Only a tag that the template wrote opens reasoning, and not one in a caller's message.
        let template_opens = || {
            let text = conversation.render(kept..end).unwrap_or_default();
            let before = ReasoningTags::of(format).and_then(|tags| tags.strip_opening(&text));
            before.is_some_and(|before| !before.ends_with(GUARD))
        };
        let reasoning_open = self.leaves_reasoning_open(&tokens, format)
            && (chat.continue_final_message || Tag::is_harmony(format) || template_opens());
        Ok(ChatPrompt {
            images: images.locate(&tokens, &(kept..end))?,
            tokens,
            text: unguard(&guarded),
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
