//! Checks a prompt's images.

use crate::error::require;
use crate::{Media, MediaKind, ModelCard, Result, TokenId};

/// Checks that the spans of `media` follow one another, and lie on placeholders of `prompt`.
pub(crate) fn check_media(media: &[Media], prompt: &[TokenId], card: &ModelCard) -> Result<()> {
    let mut end = 0;
    for item in media {
        let MediaKind::Image = item.kind;
        let images = card.require_images()?;
        require!(!item.spans.is_empty(), "an image has no tokens in the prompt");
        for span in &item.spans {
            let tokens = prompt.get(span.positions()).filter(|_| span.start as usize >= end);
            let are_placeholders =
                tokens.is_some_and(|tokens| tokens.iter().all(|&token| token == images.token));
            require!(
                are_placeholders && (1..=images.tile_tokens as usize).contains(&span.tokens()),
                "the prompt does not hold an image's placeholder tokens at position {}",
                span.start
            );
            end = span.positions().end;
        }
    }
    Ok(())
}
