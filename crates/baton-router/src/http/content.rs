//! The text and images of a conversation's messages.

use baton_proto::v1;
use baton_proto::v1::content_part::Kind;
use baton_proto::v1::image::Source;

use super::fields::Fields;
use crate::api::ImagePlace;
use crate::protocol::http::Result;

/// A piece of a message's content.
pub(super) enum Part {
    Text(String),
    Image {
        url: String,
        /// Where the image is in the HTTP request. Routes join and split messages, so this differs from its
        /// place in the turn.
        place: String,
    },
}

impl Part {
    /// An image with this `url`, which was read from the object `part`.
    pub(super) fn image(part: &Fields, url: String) -> Self {
        Self::Image { url, place: part.place().to_owned() }
    }

    /// Reads the field `name`, which is a string, or a list of objects that `read_part` translates.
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
    /// Every field of the message but its content.
    pub(super) message: v1::Message,
    pub(super) parts: Vec<Part>,
}

impl Turn {
    pub(super) fn new(role: &str, parts: Vec<Part>) -> Self {
        // `developer` is OpenAI's newer name for `system`, and few chat templates know it.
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

/// Converts a whole conversation. The place and size of each image are noted in `body`.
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
