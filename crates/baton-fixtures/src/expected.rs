//! The recorded results in `tests/fixtures/expected/`.

use std::fs;

use baton_core::TokenId;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{Outcome, root};

/// What transformers computed in f32. Entry `i` of a list is about the token after `tokens[i]`.
#[derive(Deserialize)]
pub struct Expected {
    /// A prompt, then its greedy continuation.
    pub tokens: Vec<TokenId>,
    /// How many of `tokens` are the prompt.
    pub prompt_tokens: usize,
    /// The log-prob of the next of `tokens`.
    pub logprobs: Vec<f32>,
    /// The likeliest token.
    pub greedy: Vec<TokenId>,
    /// How far the greedy token's log-prob is above the next one's.
    pub margins: Vec<f32>,
    /// The final hidden state of the last token.
    pub last_hidden: Vec<f32>,
    /// The mean absolute error of `logprobs` when transformers computes in bf16, if that was measured.
    pub bf16_error: Option<f64>,
}

/// What sentence-transformers computed in f32 for one input.
#[derive(Deserialize)]
pub struct ExpectedEmbedding {
    /// The text, or a query and a document.
    pub texts: Vec<String>,
    /// The tokens of `texts`.
    pub tokens: Vec<TokenId>,
    /// The position from which the tokens have the second token type, if any do.
    pub second_segment: Option<usize>,
    /// The embedding, or the one score.
    pub values: Vec<f32>,
}

/// What transformers computed in f32 for a conversation with images.
#[derive(Deserialize)]
pub struct ExpectedWithImages {
    /// The conversation as transformers takes it. An image part names a file.
    pub messages: Value,
    /// The predictions.
    #[serde(flatten)]
    pub text: Expected,
    /// The tiles of all images, as the model's processor made them.
    pub tiles: Vec<ExpectedTile>,
    /// See [`baton_core::Tile::scale`].
    pub scale: [f32; 3],
    /// See [`baton_core::Tile::offset`].
    pub offset: [f32; 3],
}

/// One tile of an image.
#[derive(Deserialize)]
pub struct ExpectedTile {
    /// The position of its first token.
    pub start: u32,
    /// In pixels.
    pub width: usize,
    /// In pixels.
    pub height: usize,
    /// Two hexadecimal digits for each value.
    hex: String,
}

impl ExpectedTile {
    /// See [`baton_core::Tile::pixels`].
    pub fn pixels(&self) -> Vec<u8> {
        let value =
            |at: usize| u8::from_str_radix(&self.hex[at..at + 2], 16).expect("the fixture is hexadecimal");
        (0..self.hex.len()).step_by(2).map(value).collect()
    }
}

/// Reads the cases in one file of `tests/fixtures/expected/`.
pub fn expected<T: DeserializeOwned>(name: &str) -> Outcome<Vec<T>> {
    Ok(serde_json::from_slice(&fs::read(root().join("expected").join(format!("{name}.json")))?)?)
}
