//! Whether a checkpoint's images are served, and what that changes in its language model.

use std::path::Path;

use baton_core::TextFiles;

use super::{Config, rope};
use crate::keys::ConfigKeys;
use crate::vision::Tower;
use crate::{ModelError, files};

/// Bounds an image encoder's workspace, whatever a preprocessor's config says.
const MOST_TILE_TOKENS: usize = 16_384;

impl Config {
    /// Adds the image encoder, if Baton supports it and `folder` has the preprocessor's settings, and returns the files
    /// of those settings. `top` is all of config.json, and `limit` is `--max-image-tokens`.
    pub(crate) fn read_tower(
        &mut self,
        top: &ConfigKeys,
        folder: &Path,
        limit: Option<usize>,
    ) -> Result<TextFiles, ModelError> {
        if !self.is_multimodal || limit == Some(0) {
            return Ok(TextFiles::new());
        }
        let mut texts = TextFiles::new();
        let mut preprocessor = None;
        for name in [files::PREPROCESSOR_CONFIG, files::PROCESSOR_CONFIG] {
            let path = folder.join(name);
            let Some(text) = files::read_optional_text(&path)? else { continue };
            let keys = ConfigKeys::parse(&path, &text)?;
            // transformers 5 keeps the first file's keys inside the second, and then reads only those.
            if name == files::PREPROCESSOR_CONFIG {
                preprocessor = Some(keys);
            } else if keys.is_set("image_processor") {
                preprocessor = Some(keys.nested("image_processor")?);
            }
            texts.insert(name.to_owned(), text.into_bytes());
        }
        let Some(preprocessor) = preprocessor else { return Ok(TextFiles::new()) };
        let most_tokens = |token_pixels: usize| {
            let pixels = match preprocessor.get::<usize>("max_pixels")? {
                Some(pixels) => pixels,
                None => preprocessor.nested("size")?.require("longest_edge")?,
            };
            let most = limit.unwrap_or(usize::MAX).min(MOST_TILE_TOKENS);
            Ok((pixels / token_pixels.pow(2)).clamp(1, most))
        };
        let Some(tower) = Tower::read(top, self.hidden, most_tokens)? else { return Ok(TextFiles::new()) };
        self.set_tower(top, tower, limit)?;
        Ok(texts)
    }

    fn set_tower(&mut self, top: &ConfigKeys, tower: Tower, limit: Option<usize>) -> Result<(), ModelError> {
        let card = tower.card;
        if let Some(limit) = limit.filter(|&limit| limit < card.tile_tokens as usize) {
            return Err(ModelError::Unsupported(format!(
                "--max-image-tokens is {limit}, but each of this model's tiles has {}; raise it, or set it to 0 to serve \
                 only text",
                card.tile_tokens
            )));
        }
        if card.token.index() >= self.vocab {
            let key = top.first_set(["image_token_index", "image_token_id"]);
            return Err(top.unsupported(key, &format!("it must be below vocab_size, {}", self.vocab)));
        }
        if card.family.has_grid_positions() {
            let sections =
                if self.family.model_type == "qwen3_vl_text" { [24, 20, 20] } else { [11, 11, 10] };
            for rotation in self.attention_layers.iter_mut().filter_map(|layer| layer.rotation.as_mut()) {
                rotation.axes =
                    rope::interleaved_axes(&self.keys, rotation.inverse_frequencies.len(), sections)?;
            }
        }
        self.tower = Some(tower);
        Ok(())
    }
}
