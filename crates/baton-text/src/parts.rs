//! A message's content as templates read it: a string, or a list of parts.

use serde_json::{Value, json};

use crate::{Message, Part};

/// The message's content: a list of parts if it has an image, and otherwise a string.
pub(crate) fn of(message: &Message) -> Option<Value> {
    if message.parts.is_empty() {
        return message.content.as_deref().map(Value::from);
    }
    let content = message.content.as_deref().filter(|text| !text.is_empty());
    // `None` stands for an image.
    let parts = message.parts.iter().map(|part| match part {
        Part::Text(text) => Some(text.as_str()),
        Part::Image(_) => None,
    });
    let parts = content.map(Some).into_iter().chain(parts);
    Some(match parts.clone().collect::<Option<Vec<&str>>>() {
        Some(texts) => texts.join("\n").into(),
        None => parts.map(|text| text.map_or_else(|| json!({ "type": "image" }), text_part)).collect(),
    })
}

/// Turns a string into a list of one part.
pub(crate) fn make_list(content: &mut Value) {
    if let Value::String(text) = content {
        *content = json!([text_part(text)]);
    }
}

/// Appends `more` to `content`. Adjacent texts are merged into one part, since templates may trim each part.
pub(crate) fn extend(content: &mut Value, more: impl Into<Value>) {
    match (content, more.into()) {
        (_, Value::Null) => {}
        (content @ Value::Null, more) => *content = more,
        (Value::String(text), Value::String(more)) => text.push_str(&more),
        (content, mut more) => {
            make_list(content);
            make_list(&mut more);
            let (Value::Array(parts), Value::Array(mut more)) = (content, more) else { return };
            let last = parts.last_mut().and_then(|part| part.get_mut("text"));
            if let (Some(last), Some(first)) = (last, more.first().and_then(|part| part.get("text"))) {
                extend(last, first.clone());
                more.remove(0);
            }
            parts.append(&mut more);
        }
    }
}

fn text_part(text: &str) -> Value {
    json!({ "type": "text", "text": text })
}
