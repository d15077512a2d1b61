//! JSON Schemas: the types of arguments that are written without quotes, and the rewriting of schemas for grammars.

mod simplify;

use baton_core::without_bom;
use serde_json::{Map, Value, json};

pub use simplify::{Simplifier, WHOLE_OBJECT_KEYWORDS};

/// The most subschemas that are visited for one argument, since references can loop or multiply.
const MOST_VISITS: usize = 256;

/// The highest `minLength` of a [`PlainString`], which also has no `maxLength`. A grammar cannot afford to count far
/// while it watches for a closing tag.
const MOST_COUNTED: u64 = 16;

/// The keywords that describe a value and do not constrain it.
const ANNOTATIONS: [&str; 7] =
    ["$comment", "default", "deprecated", "description", "examples", "nullable", "title"];

/// A set of JSON types.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Types(u8);

impl Types {
    pub(crate) const STRING: Self = Self(1);
    pub(crate) const NULL: Self = Self(2);
    const BOOLEAN: Self = Self(4);
    const NUMBER: Self = Self(8);
    const ARRAY: Self = Self(16);
    const OBJECT: Self = Self(32);
    pub(crate) const ANY: Self = Self(63);
    pub(crate) const STRING_OR_NULL: Self = Self(Self::STRING.0 | Self::NULL.0);

    /// The types that `schema` may allow. Its references are resolved in `root`.
    pub(crate) fn allowed_by(schema: &Value, root: &Value) -> Self {
        Self::visit(schema, root, &mut { MOST_VISITS })
    }

    fn visit(schema: &Value, root: &Value, visits: &mut usize) -> Self {
        let Some(left) = visits.checked_sub(1) else { return Self::ANY };
        *visits = left;
        let union = |types: &mut dyn Iterator<Item = Self>| Self(types.fold(0, |all, one| all | one.0));
        let list = |key: &str| schema[key].as_array().filter(|items| items.len() <= MOST_VISITS);
        if let Some(name) = schema["type"].as_str() {
            Self::named(name)
        } else if let Some(names) = list("type") {
            union(&mut names.iter().map(|name| Self::named(name.as_str().unwrap_or_default())))
        } else if let Some(value) = schema.get("const") {
            Self::of(value)
        } else if let Some(values) = list("enum") {
            union(&mut values.iter().map(Self::of))
        } else if let Some(target) = referenced(schema, root) {
            Self::visit(target, root, visits)
        } else if let Some(options) = list("anyOf").or(list("oneOf")) {
            union(&mut options.iter().map(|option| Self::visit(option, root, visits)))
        } else {
            let parts = list("allOf").into_iter().flatten();
            Self(parts.fold(Self::ANY.0, |common, part| common & Self::visit(part, root, visits).0))
        }
    }

    fn named(name: &str) -> Self {
        match name {
            "string" => Self::STRING,
            "null" => Self::NULL,
            "boolean" => Self::BOOLEAN,
            "integer" | "number" => Self::NUMBER,
            "array" => Self::ARRAY,
            "object" => Self::OBJECT,
            _ => Self::ANY,
        }
    }

    fn names(self) -> Vec<&'static str> {
        let all = ["string", "null", "boolean", "number", "array", "object"];
        all.into_iter().filter(|name| self.includes(Self::named(name))).collect()
    }

    fn of(value: &Value) -> Self {
        match value {
            Value::String(_) => Self::STRING,
            Value::Null => Self::NULL,
            Value::Bool(_) => Self::BOOLEAN,
            Value::Number(_) => Self::NUMBER,
            Value::Array(_) => Self::ARRAY,
            Value::Object(_) => Self::OBJECT,
        }
    }

    /// The type of a value that is written as JSON.
    pub(crate) fn of_json(json: &str) -> Self {
        match json.chars().next() {
            Some('"') => Self::STRING,
            Some('n') => Self::NULL,
            Some('t' | 'f') => Self::BOOLEAN,
            Some('[') => Self::ARRAY,
            Some('{') => Self::OBJECT,
            _ => Self::NUMBER,
        }
    }

    pub(crate) fn includes(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }
}

/// The part of `root` that a schema's `$ref` points to.
pub fn referenced<'a>(schema: &Value, root: &'a Value) -> Option<&'a Value> {
    root.pointer(schema["$ref"].as_str()?.strip_prefix('#')?)
}

/// A tool's schema, reduced to its arguments' names and types, for a grammar that need not enforce the rest.
pub fn outline(schema: &str) -> String {
    let root = parse(schema).unwrap_or_default();
    let object = referenced(&root, &root).unwrap_or(&root);
    let mut properties = Map::new();
    for (key, property) in object["properties"].as_object().into_iter().flatten() {
        let types = Types::allowed_by(property, &root).names();
        if !types.is_empty() {
            properties.insert(key.clone(), json!({ "type": types }));
        }
    }
    json!({ "properties": properties }).to_string()
}

/// A schema as a caller sent it, or `None` if it is not JSON.
pub(crate) fn parse(schema: &str) -> Option<Value> {
    serde_json::from_str(without_bom(schema)).ok()
}

/// Whether a schema constrains its value by none but these keywords.
pub fn has_only_keywords(schema: &Value, keywords: &[&str]) -> bool {
    let is_listed = |key: &String| keywords.contains(&key.as_str()) || ANNOTATIONS.contains(&key.as_str());
    schema.as_object().map(Map::keys).is_some_and(|mut keys| keys.all(is_listed))
}

/// A string whose schema is simple enough for a grammar to write it without quotes. In a required call, every other
/// value is written as JSON. Both the grammar and the output's reader use this type, so they agree on which is which.
#[derive(Debug, Default)]
pub struct PlainString<'a> {
    /// The allowed strings. Empty if any is allowed.
    pub choices: Vec<&'a str>,
    /// In characters.
    pub min_length: u64,
    /// Whether the value may also be null.
    pub is_nullable: bool,
}

impl<'a> PlainString<'a> {
    /// `None` if `schema` is not that of a plain string. Its references are resolved in `root`.
    pub fn of(schema: &'a Value, root: &'a Value) -> Option<Self> {
        let mut schema = schema;
        let mut is_nullable = false;
        // An optional enumeration takes two steps: to the option that is not null, and along its reference.
        for _ in 0..2 {
            if has_only_keywords(schema, &["$ref"]) {
                schema = referenced(schema, root)?;
            } else if has_only_keywords(schema, &["anyOf"]) {
                let is_null =
                    |option: &Value| option["type"] == "null" && has_only_keywords(option, &["type"]);
                schema = match schema["anyOf"].as_array()?.as_slice() {
                    [null, other] | [other, null] if is_null(null) => other,
                    _ => return None,
                };
                is_nullable = true;
            }
        }
        let types = Types::allowed_by(schema, root);
        if types != Types::STRING && types != Types::STRING_OR_NULL {
            return None;
        }
        if has_only_keywords(schema, &["type", "minLength"]) {
            let min_length = schema.get("minLength").map_or(Some(0), Value::as_u64)?;
            let is_nullable = is_nullable || types.includes(Types::NULL);
            return (min_length <= MOST_COUNTED).then_some(Self {
                choices: Vec::new(),
                min_length,
                is_nullable,
            });
        }

        let values = match schema["enum"].as_array() {
            Some(values) if has_only_keywords(schema, &["type", "enum"]) => values.as_slice(),
            _ if has_only_keywords(schema, &["type", "const"]) => std::slice::from_ref(schema.get("const")?),
            _ => return None,
        };
        if values.len() > MOST_VISITS {
            return None;
        }
        let choices: Vec<&str> = values.iter().filter_map(Value::as_str).collect();
        is_nullable |= types.includes(Types::NULL) && values.contains(&Value::Null);
        // A choice must not be taken for a tag, or for null.
        let is_unclear = |choice: &&str| choice.contains('<') || matches!(*choice, "null" | "None");
        let is_plain = !choices.is_empty() && !choices.iter().any(is_unclear);
        is_plain.then_some(Self { choices, is_nullable, ..Self::default() })
    }
}
