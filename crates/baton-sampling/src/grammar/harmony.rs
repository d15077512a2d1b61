//! Writes the messages of a Harmony turn around an answer or a call.

use baton_core::{Error, Result, Tool};
use baton_text::{Phase, Tag, Tokenizer};

use super::lark::{self, text};

pub(super) struct Harmony<'a> {
    pub(super) tokenizer: &'a Tokenizer,
    /// The phase of the output at the end of the prompt.
    pub(super) opening: Phase,
}

impl Harmony<'_> {
    fn tag(&self, tag: Tag) -> String {
        lark::tag(tag, self.tokenizer)
    }

    /// The Lark of a turn's last message, from its channel's name on, if that message is an answer that matches the
    /// Lark `answer`.
    pub(super) fn answer(&self, answer: &str) -> String {
        format!(r#""final" {} {answer}"#, self.tag(Tag::MESSAGE))
    }

    /// The Lark of a turn's last message, if that message calls one of `tools`. The tools' schemas must be the first
    /// parts.
    pub(super) fn call(&self, tools: &[&Tool]) -> Result<String> {
        if let Some(Tool { name, .. }) = tools.iter().find(|tool| tool.name.contains(char::is_whitespace)) {
            return Err(Error::invalid(format!(
                "chat.tools holds {name:?}; this model calls no name with a space"
            )));
        }
        let before_schema = format!(r#"{} "json" {}"#, self.tag(Tag::CONSTRAIN), self.tag(Tag::MESSAGE));
        let calls = tools.iter().enumerate().map(|(index, Tool { name, .. })| {
            format!("{} {before_schema} @part{index}", text(&format!("commentary to=functions.{name} ")))
        });
        Ok(calls.collect::<Vec<_>>().join(" | "))
    }

    /// A turn that ends in a free answer or in `call`, before which the model may say what it is about to do.
    pub(super) fn text_or_call(&self, call: &str) -> String {
        let [start, channel, message] = [Tag::START, Tag::CHANNEL, Tag::MESSAGE].map(|tag| self.tag(tag));
        let announced = format!(r#""commentary" {message} body {start} "assistant" {channel} ({call})"#);
        let tags = [Tag::START, Tag::CHANNEL, Tag::END].map(|tag| lark::containing(tag.spelling()));
        let turn = self.turn(&format!("{} | {call} | {announced}", self.answer("TEXT")));
        format!("{turn}TEXT: {}\n", lark::text_but(&tags))
    }

    /// The Lark of a whole turn: optional free reasoning, and then a last message that matches `last` from its
    /// channel's name on.
    pub(super) fn turn(&self, last: &str) -> String {
        let [start, channel, message, end] =
            [Tag::START, Tag::CHANNEL, Tag::MESSAGE, Tag::END].map(|tag| self.tag(tag));
        let body = if Tag::END.token(self.tokenizer).is_some_and(|token| self.tokenizer.is_special(token)) {
            format!("body: /(?s:.*)/ {end}")
        } else {
            format!("body[lazy]: /(?s:.*)/ {end}")
        };
        let before = match self.opening {
            Phase::Header => format!(r#"({channel} "analysis" {message} body {start} "assistant")?"#),
            _ => format!(r#"body {start} "assistant""#),
        };
        format!("start: {before} {channel} ({last})\n{body}\n")
    }
}
