//! Turns tagged keys and values into a JSON object as they stream, with types from the tool's schema.

use std::collections::HashMap;
use std::sync::Arc;

use baton_core::Tool;
use serde_json::Value as Json;

use super::call::ValueEnd;
use super::literal::{Literal, push_escaped, push_string};
use crate::schema::{self, Types};
use crate::{PairForm, PlainString, Tag, referenced};

/// How the values of one tool's arguments are read.
#[derive(Default)]
pub(super) struct Parameters {
    declared: HashMap<String, Reading>,
    others: Reading,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Reading {
    /// The model writes freely. The text is a string, unless it spells a value of another of these types.
    Typed(Types),
    /// A grammar makes the model write JSON. Inside its strings, a tag is only text.
    Json,
}

impl Default for Reading {
    fn default() -> Self {
        Self::Typed(Types::ANY)
    }
}

impl Parameters {
    /// `has_grammar` says whether a grammar constrains the call.
    pub(super) fn of(tool: &Tool, has_grammar: bool) -> Self {
        let root = schema::parse(&tool.parameters).unwrap_or_default();
        let reading = |schema: &Json| {
            if !has_grammar {
                return Reading::Typed(Types::allowed_by(schema, &root));
            }
            match PlainString::of(schema, &root) {
                Some(string) if string.is_nullable => Reading::Typed(Types::STRING_OR_NULL),
                Some(_) => Reading::Typed(Types::STRING),
                None => Reading::Json,
            }
        };
        let object = referenced(&root, &root).unwrap_or(&root);
        let properties = object["properties"].as_object().into_iter().flatten();
        Self {
            declared: properties.map(|(key, schema)| (key.clone(), reading(schema))).collect(),
            others: reading(&object["additionalProperties"]),
        }
    }

    /// About how much memory this takes.
    pub(super) fn bytes(&self) -> usize {
        self.declared.keys().map(|key| key.len() + 2 * size_of::<(String, Reading)>()).sum()
    }
}

/// Reads the arguments of one call.
#[derive(Clone)]
pub(super) struct Pairs {
    form: &'static PairForm,
    parameters: Arc<Parameters>,
    place: Place,
    is_empty: bool,
}

#[derive(Clone)]
enum Place {
    BeforeKey,
    Key(String),
    /// Among the tags between a key and its value. `flag` collects any `true` or `false` between those tags.
    BeforeValue {
        key: String,
        flag: String,
    },
    Value(Value),
}

impl Pairs {
    pub(super) fn new(form: &'static PairForm, parameters: Arc<Parameters>) -> Self {
        Self { form, parameters, place: Place::BeforeKey, is_empty: true }
    }

    /// Whether the arguments may end here.
    pub(super) fn is_between_pairs(&self) -> bool {
        matches!(self.place, Place::BeforeKey)
    }

    pub(super) fn watches(&self, Tag(tag): Tag) -> bool {
        match &self.place {
            Place::BeforeKey => tag == self.form.before_key,
            Place::Key(_) | Place::BeforeValue { .. } => self.form.after_key.contains(&tag),
            Place::Value(value) => tag == self.form.after_value && !value.json_end.is_in_string(),
        }
    }

    pub(super) fn tag(&mut self, Tag(tag): Tag, json: &mut String) {
        let starts_value = self.form.after_key.last() == Some(&tag);
        self.place = match std::mem::replace(&mut self.place, Place::BeforeKey) {
            Place::BeforeKey => Place::Key(String::new()),
            Place::Key(key) if starts_value => self.start_value(&key, "", json),
            Place::Key(key) => Place::BeforeValue { key, flag: String::new() },
            Place::BeforeValue { key, flag } if starts_value => self.start_value(&key, &flag, json),
            place @ Place::BeforeValue { .. } => place,
            Place::Value(value) => {
                value.finish(json);
                Place::BeforeKey
            }
        };
    }

    /// Returns false for a character that is not part of the arguments.
    pub(super) fn character(&mut self, c: char, json: &mut String) -> bool {
        match &mut self.place {
            Place::BeforeKey => return c.is_whitespace(),
            Place::Key(text) | Place::BeforeValue { flag: text, .. } => text.push(c),
            Place::Value(value) => value.push(c, json),
        }
        true
    }

    /// Closes the object.
    pub(super) fn finish(&self, json: &mut String) {
        json.push_str(if self.is_empty { "{}" } else { "}" });
    }

    fn start_value(&mut self, key: &str, flag: &str, json: &mut String) -> Place {
        json.push_str(if std::mem::take(&mut self.is_empty) { "{" } else { ", " });
        push_string(key, json);
        json.push_str(": ");

        let Parameters { declared, others } = &*self.parameters;
        let reading = match *declared.get(key).unwrap_or(others) {
            Reading::Typed(types) if flag == "true" && types.includes(Types::STRING) => {
                Reading::Typed(Types::STRING)
            }
            reading => reading,
        };
        if reading == Reading::Typed(Types::STRING) {
            json.push('"');
        }
        Place::Value(Value {
            reading,
            is_padded: self.form.pads_values,
            is_at_start: true,
            owes_line_feed: false,
            held: String::new(),
            json_end: ValueEnd::default(),
        })
    }
}

#[derive(Clone)]
struct Value {
    reading: Reading,
    /// Whether a line feed at either end of the value is layout, and not content.
    is_padded: bool,
    is_at_start: bool,
    /// Whether a line feed is held back. It is released only if more of the value follows.
    owes_line_feed: bool,
    /// The text of a value whose type is known only at its end.
    held: String,
    /// For a [`Reading::Json`], tracks whether the text is inside a string.
    json_end: ValueEnd,
}

impl Value {
    fn push(&mut self, c: char, json: &mut String) {
        let is_first = std::mem::take(&mut self.is_at_start);
        if std::mem::take(&mut self.owes_line_feed) {
            self.push_content('\n', json);
        }
        if c == '\n' && self.is_padded {
            self.owes_line_feed = !is_first;
        } else {
            self.push_content(c, json);
        }
    }

    fn push_content(&mut self, c: char, json: &mut String) {
        match self.reading {
            Reading::Json => {
                self.json_end.step(c);
                // The grammar also allows Python's `True` and `False`.
                let is_boolean = matches!(c, 'T' | 'F') && !self.json_end.is_in_string();
                json.push(if is_boolean { c.to_ascii_lowercase() } else { c });
            }
            Reading::Typed(Types::STRING) => push_escaped(c, json),
            Reading::Typed(Types::STRING_OR_NULL) if self.held.len() >= "null".len() => {
                json.push('"');
                self.held.drain(..).chain([c]).for_each(|c| push_escaped(c, json));
                self.reading = Reading::Typed(Types::STRING);
            }
            Reading::Typed(_) => self.held.push(c),
        }
    }

    fn finish(self, json: &mut String) {
        match self.reading {
            Reading::Json => {}
            Reading::Typed(Types::STRING) => json.push('"'),
            Reading::Typed(types) => match typed(&self.held, types) {
                Some(value) => json.push_str(&value),
                None => push_string(&self.held, json),
            },
        }
    }
}

/// The JSON of the value that `text` spells, or `None` if it is better read as a string.
fn typed(text: &str, types: Types) -> Option<String> {
    let may_be_string = types.includes(Types::STRING);
    let json = Literal::convert(text, may_be_string)?;
    let found = Types::of_json(&json);
    (!may_be_string || found != Types::STRING && types.includes(found)).then_some(json)
}
