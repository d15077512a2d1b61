//! Turns tagged keys and values into a JSON object as they stream, with types from the tool's schema.

use std::collections::HashMap;
use std::sync::Arc;

use baton_core::Tool;
use serde_json::Value as Json;

use super::json_call::ValueEnd;
use super::literal::{Literal, push_escaped, push_string};
use crate::schema::{self, Types};
use crate::{PairForm, PlainString, Tag, referenced};

/// How the values of one tool's arguments are read.
#[derive(Default)]
pub(super) struct Parameters {
    declared: HashMap<String, ValueSyntax>,
    others: ValueSyntax,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum ValueSyntax {
    /// The model writes freely. The text is a string, unless it spells a value of another of these types.
    Typed(Types),
    /// A grammar makes the model write JSON. Inside its strings, a tag is only text.
    Json,
}

impl Default for ValueSyntax {
    fn default() -> Self {
        Self::Typed(Types::ANY)
    }
}

impl Parameters {
    /// `has_grammar` says whether a grammar constrains the call.
    pub(super) fn of(tool: &Tool, has_grammar: bool) -> Self {
        let root = schema::parse(&tool.parameters).unwrap_or_default();
        let syntax = |schema: &Json| {
            if !has_grammar {
                return ValueSyntax::Typed(Types::allowed_by(schema, &root));
            }
            match PlainString::of(schema, &root) {
                Some(string) if string.is_nullable => ValueSyntax::Typed(Types::STRING_OR_NULL),
                Some(_) => ValueSyntax::Typed(Types::STRING),
                None => ValueSyntax::Json,
            }
        };
        let object = referenced(&root, &root).unwrap_or(&root);
        let properties = object["properties"].as_object().into_iter().flatten();
        Self {
            declared: properties.map(|(key, schema)| (key.clone(), syntax(schema))).collect(),
            others: syntax(&object["additionalProperties"]),
        }
    }

    /// About how much memory this takes.
    pub(super) fn bytes(&self) -> usize {
        self.declared.keys().map(|key| key.len() + 2 * size_of::<(String, ValueSyntax)>()).sum()
    }
}

/// Reads the arguments of one call.
#[derive(Clone)]
pub(super) struct TaggedArguments {
    form: &'static PairForm,
    parameters: Arc<Parameters>,
    state: State,
    is_empty: bool,
}

#[derive(Clone)]
enum State {
    BeforeKey,
    Key(String),
    /// Among the tags between a key and its value. `flag` collects any `true` or `false` between those tags.
    BeforeValue {
        key: String,
        flag: String,
    },
    Value(Value),
}

impl TaggedArguments {
    pub(super) fn new(form: &'static PairForm, parameters: Arc<Parameters>) -> Self {
        Self { form, parameters, state: State::BeforeKey, is_empty: true }
    }

    /// Whether the arguments may end here.
    pub(super) fn is_between_pairs(&self) -> bool {
        matches!(self.state, State::BeforeKey)
    }

    pub(super) fn recognizes(&self, Tag(tag): Tag) -> bool {
        match &self.state {
            State::BeforeKey => tag == self.form.before_key,
            State::Key(_) | State::BeforeValue { .. } => self.form.after_key.contains(&tag),
            State::Value(value) => tag == self.form.after_value && !value.json_end.is_in_string(),
        }
    }

    pub(super) fn tag(&mut self, Tag(tag): Tag, json: &mut String) {
        let starts_value = self.form.after_key.last() == Some(&tag);
        self.state = match std::mem::replace(&mut self.state, State::BeforeKey) {
            State::BeforeKey => State::Key(String::new()),
            State::Key(key) if starts_value => self.start_value(&key, "", json),
            State::Key(key) => State::BeforeValue { key, flag: String::new() },
            State::BeforeValue { key, flag } if starts_value => self.start_value(&key, &flag, json),
            state @ State::BeforeValue { .. } => state,
            State::Value(value) => {
                value.finish(json);
                State::BeforeKey
            }
        };
    }

    /// Returns false for a character that is not part of the arguments.
    pub(super) fn character(&mut self, c: char, json: &mut String) -> bool {
        match &mut self.state {
            State::BeforeKey => return c.is_whitespace(),
            State::Key(text) | State::BeforeValue { flag: text, .. } => text.push(c),
            State::Value(value) => value.push(c, json),
        }
        true
    }

    /// Closes the object.
    pub(super) fn finish(&self, json: &mut String) {
        json.push_str(if self.is_empty { "{}" } else { "}" });
    }

    fn start_value(&mut self, key: &str, flag: &str, json: &mut String) -> State {
        json.push_str(if self.is_empty { "{" } else { ", " });
        self.is_empty = false;
        push_string(key, json);
        json.push_str(": ");

        let Parameters { declared, others } = &*self.parameters;
        let syntax = match *declared.get(key).unwrap_or(others) {
            ValueSyntax::Typed(types) if flag == "true" && types.includes(Types::STRING) => {
                ValueSyntax::Typed(Types::STRING)
            }
            syntax => syntax,
        };
        if syntax == ValueSyntax::Typed(Types::STRING) {
            json.push('"');
        }
        State::Value(Value {
            syntax,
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
    syntax: ValueSyntax,
    /// Whether a line feed at either end of the value is layout, and not content.
    is_padded: bool,
    is_at_start: bool,
    /// Whether a line feed is held back. It is released only if more of the value follows.
    owes_line_feed: bool,
    /// The text of a value whose type is known only at its end.
    held: String,
    /// For a [`ValueSyntax::Json`], tracks whether the text is inside a string.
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
        match self.syntax {
            ValueSyntax::Json => {
                self.json_end.step(c);
                // The grammar also allows Python's `True` and `False`.
                let is_boolean = matches!(c, 'T' | 'F') && !self.json_end.is_in_string();
                json.push(if is_boolean { c.to_ascii_lowercase() } else { c });
            }
            ValueSyntax::Typed(Types::STRING) => push_escaped(c, json),
            ValueSyntax::Typed(Types::STRING_OR_NULL) if self.held.len() >= "null".len() => {
                json.push('"');
                self.held.drain(..).chain([c]).for_each(|c| push_escaped(c, json));
                self.syntax = ValueSyntax::Typed(Types::STRING);
            }
            ValueSyntax::Typed(_) => self.held.push(c),
        }
    }

    fn finish(self, json: &mut String) {
        match self.syntax {
            ValueSyntax::Json => {}
            ValueSyntax::Typed(Types::STRING) => json.push('"'),
            ValueSyntax::Typed(types) => match typed(&self.held, types) {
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
