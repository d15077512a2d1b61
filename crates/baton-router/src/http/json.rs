//! JSON that is written a piece at a time, as its caller reads it. A reply can be far larger than what it is
//! made from, since each choice repeats an echoed prompt and a log-prob takes seventy bytes.

use std::convert::Infallible;
use std::iter::once;

use axum::body::{Body, Bytes};
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use baton_proto::v1::TokenLogprob;
use futures::{Stream, StreamExt, stream};
use serde_json::{Value, json};

use crate::limits::PIECE_BYTES;

type Parts = Box<dyn Iterator<Item = Json> + Send>;

pub(super) enum Json {
    Value(Value),
    /// Text that is written as it is, and may be shared.
    Raw(Bytes),
    /// Each part is built only after the one before it has been written.
    Parts(Parts),
}

impl Json {
    pub(super) const NOTHING: Self = Self::raw("");

    pub(super) const fn raw(text: &'static str) -> Self {
        Self::Raw(Bytes::from_static(text.as_bytes()))
    }

    pub(super) fn concat(parts: impl IntoIterator<Item = Self, IntoIter: Send + 'static>) -> Self {
        Self::Parts(Box::new(parts.into_iter()))
    }

    pub(super) fn list(items: impl Iterator<Item = Self> + Send + 'static) -> Self {
        let separated =
            items.enumerate().flat_map(|(index, item)| [Self::raw(if index > 0 { "," } else { "" }), item]);
        Self::concat(once(Self::raw("[")).chain(separated).chain([Self::raw("]")]))
    }

    /// The JSON's text in pieces. The stream yields to other tasks between full pieces.
    pub(super) fn into_stream(self) -> impl Stream<Item = Result<Bytes, Infallible>> {
        Pieces::new(self).into_stream()
    }
}

impl IntoResponse for Json {
    /// A reply of one piece has a `Content-Length`.
    fn into_response(self) -> Response {
        let mut pieces = Pieces::new(self);
        let first = pieces.next().unwrap_or_default();
        let body = match pieces.open.is_empty() {
            true => Body::from(first),
            false => Body::from_stream(stream::iter([Ok(first)]).chain(pieces.into_stream())),
        };
        ([(CONTENT_TYPE, "application/json")], body).into_response()
    }
}

/// A JSON object with some fields that exist already, and some that are built as they are written.
pub(super) struct Object {
    pub(super) fields: Value,
    later: Vec<(&'static str, Json)>,
}

impl Object {
    /// `fields` must be a JSON object.
    pub(super) fn new(fields: Value) -> Self {
        Self { fields, later: Vec::new() }
    }

    pub(super) fn with(mut self, name: &'static str, value: Json) -> Self {
        self.later.push((name, value));
        self
    }
}

impl From<Object> for Json {
    fn from(Object { fields, later }: Object) -> Self {
        let mut text = fields.to_string();
        text.pop();
        let mut has_field = text.len() > "{".len();
        let mut parts = vec![Self::Raw(text.into())];
        for (name, value) in later {
            parts.extend([
                Self::raw(if has_field { ",\"" } else { "\"" }),
                Self::raw(name),
                Self::raw("\":"),
                value,
            ]);
            has_field = true;
        }
        parts.push(Self::raw("}"));
        Self::concat(parts)
    }
}

/// Serializes a value once, so that many parts of a reply can share the text.
pub(super) fn shared(value: &impl serde::Serialize) -> Bytes {
    serde_json::to_vec(value).expect("a Vec takes every write").into()
}

/// JSON has no infinity, so a token that cannot be drawn gets -9999, as it does from OpenAI.
pub(super) fn finite(logprob: f32) -> f32 {
    logprob.max(-9999.0)
}

/// Log-probs as chat completions and Responses list them.
pub(super) fn logprob_list(logprobs: impl Iterator<Item = TokenLogprob> + Send + 'static) -> Json {
    fn entry(token: &TokenLogprob) -> Value {
        json!({ "token": token.token, "logprob": finite(token.logprob), "bytes": token.bytes })
    }
    Json::list(logprobs.map(|token| {
        let mut json = entry(&token);
        json["top_logprobs"] = token.top.iter().map(entry).collect();
        Json::Value(json)
    }))
}

pub(super) fn write_value(value: &Value, text: &mut Vec<u8>) {
    serde_json::to_writer(text, value).expect("a Vec takes every write");
}

struct Pieces {
    /// The nested iterators that are being written, outermost first.
    open: Vec<Parts>,
}

impl Pieces {
    fn new(json: Json) -> Self {
        Self { open: vec![Box::new(once(json))] }
    }

    fn into_stream(self) -> impl Stream<Item = Result<Bytes, Infallible>> {
        stream::iter(self).then(async |piece| {
            if piece.len() >= PIECE_BYTES {
                tokio::task::yield_now().await;
            }
            Ok(piece)
        })
    }
}

impl Iterator for Pieces {
    type Item = Bytes;

    fn next(&mut self) -> Option<Bytes> {
        let mut piece = Vec::new();
        while piece.len() < PIECE_BYTES
            && let Some(parts) = self.open.last_mut()
        {
            match parts.next() {
                None => {
                    self.open.pop();
                }
                Some(Json::Parts(parts)) => self.open.push(parts),
                Some(Json::Value(value)) => write_value(&value, &mut piece),
                Some(Json::Raw(mut text)) => {
                    piece.extend_from_slice(&text.split_to(text.len().min(PIECE_BYTES - piece.len())));
                    if !text.is_empty() {
                        self.open.push(Box::new(once(Json::Raw(text))));
                    }
                }
            }
        }
        (!piece.is_empty()).then(|| piece.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pieces_join_to_what_serde_writes() {
        let long = Value::from("é\"".repeat(PIECE_BYTES));
        let numbers = |count: usize| Json::list((0..count).map(|number| Json::Value(number.into())));
        let inner = Object::new(json!({})).with("none", numbers(0)).with("many", numbers(20_000));
        let outer = Object::new(json!({ "a": 1 })).with("raw", Json::Raw(long.to_string().into()));
        let pieces: Vec<_> = Pieces::new(outer.with("inner", inner.into()).into()).collect();
        let expected =
            json!({ "a": 1, "raw": long, "inner": { "none": [], "many": Vec::from_iter(0..20_000) } });
        assert!(pieces.concat() == expected.to_string().as_bytes());
        assert!(pieces.iter().all(|piece| piece.len() < PIECE_BYTES + 8));
    }

    #[test]
    fn an_item_is_not_made_until_it_is_read() {
        let endless = Json::list(std::iter::repeat_with(|| Json::Value(true.into())));
        assert!(Pieces::new(endless).nth(2).is_some());
    }
}
