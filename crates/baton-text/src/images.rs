//! Puts images' placeholder tokens where a template wrote their control tokens, and then finds them in the prompt.

use std::borrow::Cow;
use std::ops::Range;

use baton_core::{Error, MediaSpan, Reason, Result, TokenId};

use crate::{Message, Part, PromptImage, Tokenizer, history, model_fault};

/// The images of a conversation, in order.
pub(crate) struct Images<'a> {
    tokenizer: &'a Tokenizer,
    all: Vec<MessageImage<'a>>,
    /// The number of system messages at the start, which are in every prompt.
    preamble: usize,
}

struct MessageImage<'a> {
    /// The index of the message that holds it.
    message: usize,
    image: &'a PromptImage,
}

impl<'a> Images<'a> {
    pub(crate) fn new(tokenizer: &'a Tokenizer, messages: &'a [Message]) -> Result<Self> {
        let mut all = Vec::new();
        for (message, Message { parts, .. }) in messages.iter().enumerate() {
            for part in parts {
                let Part::Image(image) = part else { continue };
                // A caller could spell out any token that is not a control token, and so fake an image.
                for spelling in [image.mark, &tokenizer.spelling(image.placeholder)] {
                    if !tokenizer.controls.contains(spelling) {
                        return Err(model_fault(format!(
                            "images need {spelling:?} to be a special token in tokenizer.json"
                        )));
                    }
                }
                all.push(MessageImage { message, image });
            }
        }
        Ok(Self { tokenizer, all, preamble: history::preamble(messages) })
    }

    fn is_shown(&self, held: &MessageImage, messages: &Range<usize>) -> bool {
        held.message < self.preamble || messages.contains(&held.message)
    }

    /// The images of the preamble and of these messages.
    fn shown(&self, messages: &Range<usize>) -> impl Iterator<Item = &PromptImage> {
        self.all.iter().filter(|held| self.is_shown(held, messages)).map(|held| held.image)
    }

    /// The number of placeholder tokens in the preamble and these messages.
    pub(crate) fn tokens(&self, messages: &Range<usize>) -> usize {
        self.shown(messages).flat_map(|image| &image.grids).map(MediaSpan::tokens).sum()
    }

    /// Refuses images that overflow the context on their own.
    pub(crate) fn check_fit(&self, messages: &Range<usize>, context: usize) -> Result<()> {
        let tokens = self.tokens(messages);
        if tokens > context {
            let message = format!(
                "the prompt's images make {tokens} tokens, but the context holds {context}; send fewer or smaller \
                 images"
            );
            return Err(Error::new(Reason::ContextTooLong, message));
        }
        Ok(())
    }

    /// Replaces each image's control token with the image's text. `guarded` is the rendering of the preamble and these
    /// messages.
    pub(crate) fn expand<'t>(&self, guarded: &'t str, messages: &Range<usize>) -> Result<Cow<'t, str>> {
        let images: Vec<&PromptImage> = self.shown(messages).collect();
        let Some(mark) = images.first().map(|image| image.mark) else { return Ok(guarded.into()) };
        let controls = self.tokenizer.controls.find(guarded);
        let places: Vec<usize> =
            controls.filter(|&(_, spelling)| spelling == mark).map(|(at, _)| at).collect();
        if places.len() != images.len() {
            return Err(Error::invalid(format!(
                "the messages hold {} image(s), but the chat template wrote {mark} {} time(s); it may take images \
                 only in a user's message, or none at all",
                images.len(),
                places.len()
            )));
        }
        let mut expanded = String::new();
        let mut copied = 0;
        for (at, image) in places.into_iter().zip(images) {
            expanded.extend([&guarded[copied..at], &image.text]);
            copied = at + mark.len();
        }
        Ok((expanded + &guarded[copied..]).into())
    }

    /// Where each image lies in the prompt of the preamble and these messages. `None` for one that is not shown.
    pub(crate) fn locate(
        &self,
        prompt: &[TokenId],
        messages: &Range<usize>,
    ) -> Result<Vec<Option<Vec<MediaSpan>>>> {
        let Some(placeholder) = self.shown(messages).next().map(|image| image.placeholder) else {
            return Ok(vec![None; self.all.len()]);
        };
        let positions: Vec<usize> = (0..prompt.len()).filter(|&at| prompt[at] == placeholder).collect();
        if positions.len() != self.tokens(messages) {
            return Err(model_fault(format!(
                "the images need {} of the token {:?}, but the chat template and tokenizer.json give {}",
                self.tokens(messages),
                self.tokenizer.spelling(placeholder),
                positions.len()
            )));
        }
        let mut taken = 0;
        let mut place = |grid: &MediaSpan| {
            let start = positions[taken] as u32;
            taken += grid.tokens();
            MediaSpan { start, ..*grid }
        };
        let spans = self.all.iter().map(|held| {
            self.is_shown(held, messages).then(|| held.image.grids.iter().map(&mut place).collect())
        });
        Ok(spans.collect())
    }
}
