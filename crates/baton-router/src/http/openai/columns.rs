//! The log-probs of a text completion: four parallel lists, each with one item for each token.

use baton_proto::v1::TokenLogprob;
use serde_json::{Map, Value};

use crate::http::json::finite;

pub(super) struct Column {
    pub(super) name: &'static str,
    /// Makes a token's item, given the number of characters that began before the token.
    pub(super) cell: fn(&TokenLogprob, usize) -> Value,
}

pub(super) const COLUMNS: [Column; 4] = [
    Column { name: "tokens", cell: |score, _| score.token.as_str().into() },
    Column { name: "token_logprobs", cell: |score, _| finite(score.logprob).into() },
    Column { name: "top_logprobs", cell: |score, _| top(score).into() },
    Column { name: "text_offset", cell: |score, begun| offset(score, begun).into() },
];

/// The items of a prompt's first token, for which the model predicts nothing.
pub(super) fn first_cells(token: String) -> [Value; COLUMNS.len()] {
    [token.into(), Value::Null, Value::Null, 0.into()]
}

/// Counts the characters that begin in these bytes. A token may hold only a part of a character.
pub(super) fn characters(bytes: &[u8]) -> usize {
    bytes.iter().filter(|&&byte| !is_inside_character(byte)).count()
}

/// The index of the character in which a token starts, given how many characters have `begun` before it.
fn offset(score: &TokenLogprob, begun: usize) -> usize {
    let continues = score.bytes.first().is_some_and(|&byte| is_inside_character(byte));
    begun.saturating_sub(continues.into())
}

fn is_inside_character(byte: u8) -> bool {
    matches!(byte, 0x80..0xc0)
}

/// A token's alternatives by their text, with the chosen token always among them. If several tokens have the
/// same text, the likeliest is kept.
fn top(score: &TokenLogprob) -> Map<String, Value> {
    let mut top = Map::new();
    for token in score.top.iter().chain([score]) {
        top.entry(token.token.as_str()).or_insert(finite(token.logprob).into());
    }
    top
}
