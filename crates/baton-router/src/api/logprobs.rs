//! A choice's log-probs. They are kept encoded as protobuf, which takes a seventh of the memory.

use axum::body::Bytes;
use baton_proto::v1;
use prost::Message;
use prost::encoding::decode_key;

/// The encoding of a [`v1::Choice`] that has only `logprobs`. Iterating decodes them one at a time.
#[derive(Clone, Default)]
pub(crate) struct Logprobs(Bytes);

impl Logprobs {
    /// Appends log-probs to an encoding. When protobuf messages are concatenated, their lists are too.
    pub(super) fn append(logprobs: Vec<v1::TokenLogprob>, encoded: &mut Vec<u8>) {
        v1::Choice { logprobs, ..Default::default() }.encode(encoded).expect("a Vec grows as needed");
    }

    pub(super) fn from_encoded(encoded: Vec<u8>) -> Self {
        Self(encoded.into())
    }

    pub(crate) fn encoded(&self) -> &[u8] {
        &self.0
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl From<Vec<v1::TokenLogprob>> for Logprobs {
    fn from(logprobs: Vec<v1::TokenLogprob>) -> Self {
        let mut encoded = Vec::new();
        Self::append(logprobs, &mut encoded);
        Self::from_encoded(encoded)
    }
}

impl Iterator for Logprobs {
    type Item = v1::TokenLogprob;

    fn next(&mut self) -> Option<Self::Item> {
        if self.is_empty() {
            return None;
        }
        let decoded = decode_key(&mut self.0).and_then(|_| Self::Item::decode_length_delimited(&mut self.0));
        Some(decoded.expect("the router encoded it"))
    }
}
