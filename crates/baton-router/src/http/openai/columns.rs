//! The log-probs of a text completion, which are four lists with an item for each token.

use baton_proto::v1::TokenLogprob;
use serde_json::{Map, Value};

use crate::http::json::finite;

pub(super) struct Column {
    pub(super) name: &'static str,
    /// The item of a token that comes after this many characters have begun.
    pub(super) cell: fn(&TokenLogprob, usize) -> Value,
}

pub(super) const COLUMNS: [Column; 4] = [
    Column { name: "tokens", cell: |score, _| score.token.as_str().into() },
    Column { name: "token_logprobs", cell: |score, _| finite(score.logprob).into() },
    Column { name: "top_logprobs", cell: |score, _| top(score).into() },
    Column { name: "text_offset", cell: |score, begun| offset(score, begun).into() },
];

/// The items of a prompt's first token, of which the model predicts nothing.
pub(super) fn first_cells(token: String) -> [Value; COLUMNS.len()] {
    [token.into(), Value::Null, Value::Null, 0.into()]
}

/// The characters that begin in these bytes. A token can hold a part of one.
pub(super) fn characters(bytes: &[u8]) -> usize {
    bytes.iter().filter(|&&byte| !is_inside_character(byte)).count()
}

/// The place of the character in which a token starts.
fn offset(score: &TokenLogprob, begun: usize) -> usize {
    let continues = score.bytes.first().is_some_and(|&byte| is_inside_character(byte));
    begun.saturating_sub(continues.into())
}

fn is_inside_character(byte: u8) -> bool {
    matches!(byte, 0x80..0xc0)
}

/// The chosen token is always listed. Of tokens that read the same, the likeliest stands.
fn top(score: &TokenLogprob) -> Map<String, Value> {
    let mut top = Map::new();
    for token in score.top.iter().chain([score]) {
        top.entry(token.token.as_str()).or_insert(finite(token.logprob).into());
    }
    top
}
