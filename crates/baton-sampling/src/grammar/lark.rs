//! Small pieces of Lark.

use baton_text::{Tag, Tokenizer};
use serde_json::Value;

/// Text as a Lark string.
pub(super) fn text(text: &str) -> String {
    Value::from(text).to_string()
}

/// A tag: its special token if the tokenizer has one, and else its text.
pub(super) fn tag(tag: Tag, tokenizer: &Tokenizer) -> String {
    match tag.token(tokenizer).filter(|&token| tokenizer.is_special(token)) {
        Some(token) => format!("<[{token}]>"),
        None => text(tag.spelling()),
    }
}

/// Splits a tag at its first special token. Returns the text before that token, and the Lark for the rest.
pub(super) fn split_at_token<'a>(tag: &'a str, tokenizer: &Tokenizer) -> (&'a str, String) {
    match tokenizer.find_special(tag) {
        None => (tag, String::new()),
        Some((bytes, token)) => {
            (&tag[..bytes.start], format!("<[{token}]> {}", pieces(&[&tag[bytes.end..]], tokenizer)))
        }
    }
}

/// The fixed text of a call form. Its whitespace may be left out.
pub(super) fn pieces(pieces: &[&str], tokenizer: &Tokenizer) -> String {
    let piece = |piece: &&str| match split_at_token(piece, tokenizer) {
        ("", rest) => rest,
        _ if piece.trim().is_empty() => format!("{}?", text(piece)),
        (start, rest) => format!("{} {rest}", text(start)),
    };
    pieces.iter().map(piece).collect::<Vec<_>>().join(" ")
}

/// A terminal for any text that has `inner` in it.
pub(super) fn containing(inner: &str) -> String {
    format!("/(?s:.*)/ {} /(?s:.*)/", text(inner))
}

/// A terminal for any text that none of these terminals matches.
pub(super) fn text_but(excluded: &[String]) -> String {
    format!("/(?s:.*)/ & ~({})", excluded.join(" | "))
}
