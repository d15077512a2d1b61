//! The text and images of a conversation's messages.

use baton_proto::v1;
use baton_proto::v1::content_part::Kind;
use baton_proto::v1::image::Source;

use super::failure::Result;
use super::fields::Fields;
use crate::api::ImagePlace;

/// A piece of a message's content.
pub(super) enum Part {
    Text(String),
    Image {
        url: String,
        /// Where it is in the request. The routes join and split messages, so that is not its place in the turn.
        place: String,
    },
}

impl Part {
    /// The image that the object `part` gives by this URL.
    pub(super) fn image(part: &Fields, url: String) -> Self {
        Self::Image { url, place: part.place().to_owned() }
    }

    /// The field `name`, which is a string, or a list of objects that `read_part` translates.
    pub(super) fn all_of(
        fields: &mut Fields,
        name: &str,
        read_part: fn(Fields) -> Result<Self>,
    ) -> Result<Vec<Self>> {
        if fields.peek(name).is_array() {
            return fields.each(name, read_part);
        }
        Ok(Vec::from_iter(fields.take(name)?.map(Self::Text)))
    }

    pub(super) fn is_empty(&self) -> bool {
        matches!(self, Self::Text(text) if text.is_empty())
    }
}

/// A message that is being read.
pub(super) struct Turn {
    /// All but its content.
    pub(super) message: v1::Message,
    pub(super) parts: Vec<Part>,
}

impl Turn {
    pub(super) fn new(role: &str, parts: Vec<Part>) -> Self {
        // Open models' templates know OpenAI's newer name for it rarely, and the older one always.
        let role = if role == "developer" { "system" } else { role };
        Self { message: v1::Message { role: role.into(), ..Default::default() }, parts }
    }

    pub(super) fn of_text(role: &str, text: String) -> Self {
        Self::new(role, vec![Part::Text(text)])
    }

    pub(super) fn of_tool(call_id: String, parts: Vec<Part>) -> Self {
        let mut turn = Self::new("tool", parts);
        turn.message.tool_call_id = call_id;
        turn
    }
}

/// The messages of a whole conversation. Tells `body` the places and the size of its images.
pub(super) fn messages(turns: Vec<Turn>, body: &mut Fields) -> Vec<v1::Message> {
    let mut messages = Vec::new();
    for Turn { mut message, parts } in turns {
        if let Some(text) = only_text(&parts) {
            messages.push(v1::Message { content: Some(text), ..message });
            continue;
        }
        for part in parts {
            let kind = match part {
                Part::Text(text) => Kind::Text(text),
                Part::Image { url, place } => {
                    body.names.rename_image(
                        ImagePlace { message: messages.len(), part: message.parts.len() },
                        place,
                    );
                    body.image_bytes += url.len();
                    Kind::Image(v1::Image { source: Some(Source::Url(url)) })
                }
            };
            message.parts.push(v1::ContentPart { kind: Some(kind) });
        }
        messages.push(message);
    }
    messages
}

/// The texts joined with line feeds, unless there is an image.
fn only_text(parts: &[Part]) -> Option<String> {
    let texts = parts.iter().map(|part| match part {
        Part::Text(text) => Some(text.as_str()),
        Part::Image { .. } => None,
    });
    Some(texts.collect::<Option<Vec<_>>>()?.join("\n"))
}
