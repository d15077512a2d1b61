//! Rewrites a JSON Schema into the keywords that a grammar can enforce.

use std::cell::Cell;
use std::collections::HashSet;

use serde_json::{Map, Value, json};

use super::{has_only_keywords, parse, referenced};

type Keywords = Map<String, Value>;

/// The keywords that no grammar can enforce while it writes an object one argument at a time.
pub const WHOLE_OBJECT_KEYWORDS: [&str; 18] = [
    "$ref",
    "allOf",
    "anyOf",
    "const",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "else",
    "enum",
    "if",
    "maxProperties",
    "minProperties",
    "not",
    "oneOf",
    "patternProperties",
    "propertyNames",
    "then",
    "unevaluatedProperties",
];

/// The keywords that no grammar can enforce anywhere.
const UNENFORCEABLE: [&str; 14] = [
    "contains",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "else",
    "if",
    "maxContains",
    "minContains",
    "not",
    "propertyNames",
    "then",
    "unevaluatedItems",
    "unevaluatedProperties",
    "uniqueItems",
];

/// The formats that llguidance has a pattern for. By the specification, any other is only an annotation.
const FORMATS: [&str; 10] =
    ["date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid"];

/// The keywords whose value is a schema or a list of schemas.
const HOLD_SCHEMAS: [&str; 8] = [
    "additionalItems",
    "additionalProperties",
    "allOf",
    "anyOf",
    "items",
    "oneOf",
    "prefixItems",
    "unevaluatedProperties",
];
/// The keywords whose value maps names to schemas.
const NAME_SCHEMAS: [&str; 4] = ["$defs", "definitions", "patternProperties", "properties"];

/// The most options of a union, and properties of each option, that are searched for a discriminator.
const MOST_SEARCHED: usize = 256;
/// The most properties that are tried as a union's discriminator.
const MOST_DISCRIMINATORS: usize = 4;
/// References can repeat a part of a schema any number of times. Rewriting reads at most this many bytes of
/// patterns and constants for each byte of the schema, and leaves the rest as it is.
const BYTES_READ_PER_BYTE: usize = 4;

/// How schemas are rewritten. Without `lenient`, the result accepts no value that the original refuses.
#[derive(Clone, Copy, Debug, Default)]
pub struct Simplifier {
    /// Also drops the keywords that cannot be enforced. Otherwise the grammar's compiler refuses them by name.
    pub lenient: bool,
    /// Whether the schema is that of a tool whose arguments the model writes one at a time.
    pub one_by_one: bool,
}

impl Simplifier {
    /// Leaves `schema` as it is if nothing in it needs to change, or if it is not JSON.
    pub fn apply(self, schema: &mut String) {
        let Some(root) = parse(schema) else { return };
        let mut simple = root.clone();
        self.visit(
            &mut simple,
            &Original { root: &root, unread: Cell::new(BYTES_READ_PER_BYTE * schema.len()) },
        );
        if let Some(keywords) = simple.as_object_mut().filter(|_| self.lenient && self.one_by_one) {
            keywords
                .retain(|keyword, _| keyword == "$ref" || !WHOLE_OBJECT_KEYWORDS.contains(&keyword.as_str()));
        }
        if simple != root {
            *schema = simple.to_string();
        }
    }

    fn visit(self, schema: &mut Value, original: &Original) {
        let keywords = match schema {
            Value::Array(schemas) => {
                return schemas.iter_mut().for_each(|schema| self.visit(schema, original));
            }
            Value::Object(keywords) => keywords,
            _ => return,
        };
        if keywords.get("not").is_some_and(allows_all) {
            *schema = false.into();
            return;
        }
        drop_redundant_keywords(keywords);
        close_unevaluated_properties(keywords);
        match_property_names(keywords, original);
        separate_tagged_options(keywords, original);
        if self.lenient {
            drop_unenforceable(keywords);
        }
        for (keyword, value) in keywords {
            if HOLD_SCHEMAS.contains(&keyword.as_str()) {
                self.visit(value, original);
            } else if let Some(named) =
                value.as_object_mut().filter(|_| NAME_SCHEMAS.contains(&keyword.as_str()))
            {
                named.values_mut().for_each(|schema| self.visit(schema, original));
            }
        }
    }
}

fn allows_all(schema: &Value) -> bool {
    *schema == true || has_only_keywords(schema, &[])
}

/// Drops the keywords that constrain nothing in their context.
fn drop_redundant_keywords(keywords: &mut Keywords) {
    let has = |keyword: &str| keywords.contains_key(keyword);
    let has_one_item = keywords.get("maxItems").and_then(Value::as_u64).is_some_and(|most| most <= 1);
    let is_redundant = |keyword: &str, value: &Value| match keyword {
        "format" => !value.as_str().is_some_and(|format| FORMATS.contains(&format)),
        "uniqueItems" => *value == false || has_one_item,
        "propertyNames" => {
            allows_all(value) || value["type"] == "string" && has_only_keywords(value, &["type"])
        }
        "unevaluatedItems" | "unevaluatedProperties" => allows_all(value),
        "dependencies" | "dependentRequired" | "dependentSchemas" => {
            value.as_object().is_some_and(Map::is_empty)
        }
        "not" => *value == false,
        "if" => !has("then") && !has("else"),
        "then" | "else" => !has("if"),
        "minContains" | "maxContains" => !has("contains"),
        _ => false,
    };
    let redundant = keywords.iter().filter(|(keyword, value)| is_redundant(keyword, value));
    for keyword in redundant.map(|(keyword, _)| keyword.clone()).collect::<Vec<_>>() {
        keywords.shift_remove(&keyword);
    }
}

/// Where no other schema evaluates the same object, `unevaluatedProperties` is `additionalProperties`.
fn close_unevaluated_properties(keywords: &mut Keywords) {
    let others = ["$ref", "allOf", "anyOf", "dependentSchemas", "if", "oneOf"];
    if !others.iter().any(|keyword| keywords.contains_key(*keyword))
        && let Some(schema) = keywords.shift_remove("unevaluatedProperties")
    {
        keywords.entry("additionalProperties").or_insert(schema);
    }
}

/// Turns the `propertyNames` of a record into `patternProperties`, if a pattern can say the same.
fn match_property_names(keywords: &mut Keywords, original: &Original) {
    let Some(names) = keywords.get("propertyNames") else { return };
    if keywords.contains_key("properties") || keywords.contains_key("patternProperties") {
        return;
    }
    let names = original.resolved(names);
    let pattern =
        if has_only_keywords(names, &["type", "pattern", "format"]) && names.get("pattern").is_some() {
            original.read(&names["pattern"]).filter(|pattern| is_regular(pattern)).map(str::to_owned)
        } else if has_only_keywords(names, &["type", "format"]) && names["format"] == "uuid" {
            Some("^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$".into())
        } else if has_only_keywords(names, &["type", "minLength", "maxLength"]) {
            let most = names["maxLength"].as_u64().map(|most| most.to_string()).unwrap_or_default();
            Some(format!("^.{{{},{most}}}$", names["minLength"].as_u64().unwrap_or(0)))
        } else if has_only_keywords(names, &["type", "enum", "const"]) {
            let escaped: Option<Vec<_>> =
                constants(names).iter().map(|name| original.read(name).map(regex_syntax::escape)).collect();
            escaped.filter(|names| !names.is_empty()).map(|names| format!("^({})$", names.join("|")))
        } else {
            None
        };
    let Some(pattern) = pattern else { return };
    keywords.shift_remove("propertyNames");
    let values = keywords.insert("additionalProperties".into(), false.into()).unwrap_or(true.into());
    keywords.insert("patternProperties".into(), json!({ pattern: values }));
}

/// Turns a `oneOf` of references into `anyOf` if one property tells its options apart, as in pydantic's
/// discriminated unions. llguidance sees that only where the options are written in place.
fn separate_tagged_options(keywords: &mut Keywords, original: &Original) {
    let Some(options) = keywords.get("oneOf").and_then(Value::as_array) else { return };
    if options.len() > MOST_SEARCHED || keywords.contains_key("anyOf") {
        return;
    }
    let objects: Vec<&Value> = options.iter().map(|option| original.resolved(option)).collect();
    let is_required = |tag: &str| {
        let requires = |keys: &Vec<Value>| keys.iter().take(MOST_SEARCHED).any(|key| key == tag);
        objects.iter().all(|object| object["required"].as_array().is_some_and(requires))
    };
    let properties =
        objects.first().and_then(|object| object["properties"].as_object()).into_iter().flatten();
    let constant =
        properties.take(MOST_SEARCHED).filter(|(_, schema)| !constants(original.resolved(schema)).is_empty());
    let required =
        constant.take(MOST_DISCRIMINATORS).map(|(key, _)| key.as_str()).filter(|key| is_required(key));
    let named =
        keywords.get("discriminator").and_then(|discriminator| discriminator["propertyName"].as_str());
    let Some(tag) = named.into_iter().chain(required).find(|tag| tells_apart(tag, &objects, original)) else {
        return;
    };
    let is_required = is_required(tag);
    let tag = Value::from(tag);
    if is_required && options.iter().all(|option| option.get("$ref").is_none()) {
        return;
    }
    // A discriminator with a default is optional in each option. It becomes required, since only a value that has it
    // matches just one option.
    if !is_required {
        let Value::Array(required) = keywords.entry("required").or_insert(json!([])) else { return };
        required.push(tag);
    }
    if let Some(options) = keywords.shift_remove("oneOf") {
        keywords.insert("anyOf".into(), options);
    }
}

/// Whether no two of `objects` allow the same string for the property `tag`.
fn tells_apart(tag: &str, objects: &[&Value], original: &Original) -> bool {
    let mut seen = HashSet::new();
    objects.iter().all(|object| {
        let values = constants(original.resolved(&object["properties"][tag]));
        let is_new = |value| original.read(value).is_some_and(|text| seen.insert(text));
        object["type"] == "object" && !values.is_empty() && values.iter().all(is_new)
    })
}

fn drop_unenforceable(keywords: &mut Keywords) {
    if let Some(options) = keywords.shift_remove("oneOf") {
        keywords.entry("anyOf").or_insert(options);
    }
    // llguidance counts properties only where all that are declared are required.
    let required = keywords.get("required").and_then(Value::as_array).map_or(0, Vec::len);
    let can_count = keywords.get("properties").and_then(Value::as_object).map_or(0, Map::len) <= required;
    keywords.retain(|keyword, value| match keyword.as_str() {
        "minProperties" | "maxProperties" => can_count,
        "pattern" => value.as_str().is_some_and(is_regular),
        keyword => !UNENFORCEABLE.contains(&keyword),
    });
}

/// False for a pattern with a lookaround, a backreference or a word boundary.
fn is_regular(pattern: &str) -> bool {
    regex_syntax::ast::parse::Parser::new().parse(pattern).is_ok()
        && !["\\b", "\\B"].iter().any(|edge| pattern.replace("\\\\", "").contains(edge))
}

/// The values of a `const` or an `enum`.
fn constants(schema: &Value) -> &[Value] {
    match schema.get("const") {
        Some(value) => std::slice::from_ref(value),
        None => schema["enum"].as_array().map_or(&[], Vec::as_slice),
    }
}

/// The schema before any rewriting, which references point into.
struct Original<'a> {
    root: &'a Value,
    /// How many more bytes may be read. See [`BYTES_READ_PER_BYTE`].
    unread: Cell<usize>,
}

impl<'a> Original<'a> {
    fn resolved<'b>(&self, schema: &'b Value) -> &'b Value
    where
        'a: 'b,
    {
        referenced(schema, self.root).filter(|_| has_only_keywords(schema, &["$ref"])).unwrap_or(schema)
    }

    /// `None` for anything but a string, and once too much has been read.
    fn read<'b>(&self, value: &'b Value) -> Option<&'b str> {
        let text = value.as_str()?;
        self.unread.set(self.unread.get().checked_sub(text.len() + 1)?);
        Some(text)
    }
}
