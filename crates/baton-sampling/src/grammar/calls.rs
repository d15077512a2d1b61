//! Writes the grammar of calls in any form of the [`CallForm`] table.
//!
//! Where arguments are not one JSON object, each value gets a grammar of its own: a plain string is written as
//! the model would write it, and anything else as JSON, which llguidance holds to its schema.

use std::collections::{BTreeSet, HashMap};
use std::fmt::Write as _;

use baton_core::{Error, Result, Tool};
use baton_text::{
    Arguments, CallForm, PairForm, PlainString, Tag, Tokenizer, WHOLE_OBJECT_KEYWORDS, has_only_keywords,
    referenced,
};
use serde_json::{Map, Value, json};

use super::lark::{self, text};
use super::parts::{Part, json_grammar, tool_schema};
use super::turn::{Bare, Call, Calls, Opening};

/// The characters that end a name or a key in some form.
const NAME_ENDINGS: &str = "<>\"{}()[],";
const KEY_ENDINGS: [char; 3] = ['<', '>', '"'];
/// Values that are nested deeper than this in Gemma's notation are written as JSON.
const MOST_NESTING: usize = 4;
/// A value with a `$ref` is compiled with a copy of its tool's whole schema. This bounds the copies.
const MOST_COPIED_BYTES: usize = 4 << 20;

/// The grammar of one call, or of several unless `is_one`.
pub(super) fn in_form(
    form: &CallForm,
    tools: &[&Tool],
    is_one: bool,
    tokenizer: &Tokenizer,
) -> Result<Calls> {
    let mut writer = CallWriter {
        form,
        tokenizer,
        definitions: String::new(),
        names: HashMap::new(),
        parts: Vec::new(),
        part_numbers: HashMap::new(),
        copied_bytes: 0,
    };
    let options = tools.iter().map(|tool| writer.call(tool)).collect::<Result<_>>()?;
    let [before, after, between, close] = [form.before_name, form.after_arguments, form.between, form.close]
        .map(|pieces| lark::pieces(pieces, tokenizer));
    let more = if is_one { String::new() } else { format!("({between} {before} call {after})*") };
    let opening = [form.open, form.before_name].concat();
    let by_tag = |&tag: &&'static str| {
        // An alternative opening tag is not among the form's usual pieces, and takes the place of the first of them.
        let place = opening.iter().position(|&piece| piece == tag).unwrap_or(0);
        Opening { tag, then: lark::pieces(&opening[place + 1..], tokenizer) }
    };
    let bare = if form.has_separate_arguments() { Bare::PythonList } else { Bare::JsonList };
    Ok(Calls {
        opening: lark::pieces(&opening, tokenizer),
        tagged_openings: form.openers.iter().map(by_tag).collect(),
        bare: form.allows_bare_list.then_some(bare),
        options,
        rest: format!("{after} {more} {close}"),
        definitions: writer.definitions,
        parts: writer.parts,
    })
}

struct CallWriter<'a> {
    form: &'a CallForm,
    tokenizer: &'a Tokenizer,
    /// The rules and terminals so far, as Lark.
    definitions: String,
    /// The name of each definition, by its body.
    names: HashMap<String, String>,
    parts: Vec<Part>,
    /// The number of each part, by its schema.
    part_numbers: HashMap<String, usize>,
    copied_bytes: usize,
}

/// One tool's schema.
struct Schema {
    /// The name by which errors refer to the schema.
    field: String,
    root: Value,
    bytes: usize,
}

struct Property<'a> {
    key: &'a str,
    schema: &'a Value,
    is_required: bool,
}

/// One argument in a separated list.
struct ListItem {
    lark: String,
    is_required: bool,
}

impl CallWriter<'_> {
    fn call(&mut self, tool: &Tool) -> Result<Call> {
        let (field, root) = tool_schema(tool)?;
        let schema = Schema { field, root: root.into(), bytes: tool.parameters.len() };
        let name = &tool.name;
        let arguments = match self.form.arguments {
            Arguments::NamedJson => {
                return Ok(Call::object(name, "arguments", &self.part(&schema.field, schema.root.clone())));
            }
            Arguments::Json => self.part(&schema.field, schema.root.clone()),
            Arguments::Tagged(pair) => self.tagged_arguments(pair, &schema)?,
            Arguments::Python => self.python_arguments(&schema)?,
            Arguments::Gemma => self.gemma_object(&schema, schema.arguments()?, 0)?,
        };
        if let Some(c) = name.chars().find(|&c| c.is_whitespace() || NAME_ENDINGS.contains(c)) {
            return Err(Error::invalid(format!(
                "chat.tools holds {name:?}; this model calls no name with {c:?}"
            )));
        }
        let (start, number) = match self.form.numbers_calls {
            true => (format!("functions.{name}:"), "/[0-9]{1,4}/"),
            false => (name.clone(), ""),
        };
        let after_name = lark::pieces(self.form.after_name, self.tokenizer);
        Ok(Call { name: name.clone(), start, rest: format!("{number} {after_name} {arguments}") })
    }

    fn tagged_arguments(&mut self, pair: &PairForm, schema: &Schema) -> Result<String> {
        let tokenizer = self.tokenizer;
        let pieces = |pieces: &[&str]| lark::pieces(pieces, tokenizer);
        let padding = if pair.pads_values { "\n" } else { "" };
        // From the end of a key to the start of its value.
        let after_key = |is_string: bool| {
            let (first, last) = pair.after_key.split_at(pair.after_key.len() - 1);
            let flag = if pair.flags_strings { text(&is_string.to_string()) } else { String::new() };
            let padding = if pair.pads_values { text(padding) } else { String::new() };
            format!("{} {flag} {} {padding}", pieces(first), pieces(last))
        };
        let closing = pair.after_value;
        let closing_rest = pieces(&[padding, pair.after_value]);

        let mut arguments = String::new();
        for Property { key, schema: value, is_required } in schema.arguments()? {
            if key.is_empty() || key.contains(KEY_ENDINGS) {
                let field = &schema.field;
                return Err(Error::invalid(format!(
                    "{field} have the key {key:?}, which this model cannot write"
                )));
            }
            let value = match PlainString::of(value, &schema.root) {
                Some(string) if string.is_nullable && pair.flags_strings => {
                    let string = self.plain_string(&string, false, padding, closing);
                    format!("({} {string} | {} \"null\" {closing_rest})", after_key(true), after_key(false))
                }
                Some(string) => {
                    format!(
                        "{} {}",
                        after_key(true),
                        self.plain_string(&string, string.is_nullable, padding, closing)
                    )
                }
                None => {
                    format!("{} {} {closing_rest}", after_key(false), self.json_or_boolean(schema, value)?)
                }
            };
            let rule =
                self.define("rule", format!("{} {} {value} \"\\n\"?", pieces(&[pair.before_key]), text(key)));
            let _ = write!(arguments, " {rule}{}", if is_required { "" } else { "?" });
        }
        Ok(arguments)
    }

    fn python_arguments(&mut self, schema: &Schema) -> Result<String> {
        let mut items = Vec::new();
        for Property { key, schema: value, is_required } in schema.arguments()? {
            let item = format!("{} {}", text(&(bare_key(key) + "=")), self.json_or_boolean(schema, value)?);
            items.push(ListItem { lark: item, is_required });
        }
        Ok(format!("\"(\" {} \")\"", self.separated(items, ", ")))
    }

    fn gemma_object(
        &mut self,
        schema: &Schema,
        mut properties: Vec<Property>,
        depth: usize,
    ) -> Result<String> {
        // Gemma's template shows the model its keys in this order.
        properties.sort_by_cached_key(|property| property.key.to_lowercase());
        let mut items = Vec::new();
        for Property { key, schema: value, is_required } in properties {
            let item =
                format!("{} {}", text(&(bare_key(key) + ":")), self.gemma_value(schema, value, depth)?);
            items.push(ListItem { lark: item, is_required });
        }
        Ok(format!("\"{{\" {} \"}}\"", self.separated(items, ",")))
    }

    fn gemma_value(&mut self, schema: &Schema, value: &Value, depth: usize) -> Result<String> {
        let is_simple = |kind: &str, keywords: &[&str]| {
            depth < MOST_NESTING && value["type"] == kind && has_only_keywords(value, keywords)
        };
        let is_list = is_simple("array", &["type", "items"]) && value["items"].is_object();
        let is_record = is_simple("object", &["type", "properties", "required", "additionalProperties"])
            && value["properties"].is_object();
        if let Some(string) = PlainString::of(value, &schema.root) {
            let quote = Tag::QUOTE.spelling();
            let rest = self.plain_string(&string, false, "", quote);
            let null = if string.is_nullable { "| \"null\"" } else { "" };
            Ok(format!("({} {rest} {null})", lark::pieces(&[quote], self.tokenizer)))
        } else if is_list {
            let item = self.gemma_value(schema, &value["items"], depth + 1)?;
            let item = self.define("rule", item);
            Ok(format!("\"[\" ({item} (\",\" {item})*)? \"]\""))
        } else if is_record {
            self.gemma_object(schema, properties(value), depth + 1)
        } else {
            self.json(schema, value)
        }
    }

    /// The Lark for `items` in their order, with `separator` between those that are written.
    fn separated(&mut self, items: Vec<ListItem>, separator: &str) -> String {
        // The items are visited last first. `rest` is what may follow an earlier item, and `starts` has the ways to
        // begin the list at this item or a later one.
        let mut rest = String::new();
        let mut starts = Vec::new();
        let mut may_be_empty = true;
        for ListItem { lark, is_required } in items.into_iter().rev() {
            let item = self.define("rule", lark);
            if is_required {
                starts.clear();
                may_be_empty = false;
            }
            starts.push(format!("{item} {rest}"));
            let optional = if is_required { "" } else { "?" };
            rest = self.define("rule", format!("({} {item}){optional} {rest}", text(separator)));
        }
        match (starts.join(" | "), may_be_empty) {
            (starts, _) if starts.is_empty() => starts,
            (starts, true) => format!("({starts})?"),
            (starts, false) => format!("({starts})"),
        }
    }

    /// A string with no quotes, then `padding`, then the tag `closing`, which the string cannot hold.
    fn plain_string(&mut self, string: &PlainString, or_null: bool, padding: &str, closing: &str) -> String {
        let mut options: Vec<String> = string.choices.iter().map(|choice| text(choice)).collect();
        if options.is_empty() {
            let with_tag = lark::containing(closing);
            options.push(format!("(/(?s:.{{{},}})/ & ~({with_tag}))", string.min_length));
        }
        if or_null {
            options.extend(["null", "None"].map(text));
        }
        // The lexer never backs up, so the text that ends the string is part of its terminal.
        let (start, rest) = lark::split_at_token(closing, self.tokenizer);
        let terminal = format!("({}) {}", options.join(" | "), text(&format!("{padding}{start}")));
        format!("{} {rest}", self.define("TEXT", terminal))
    }

    /// As [`Self::json`], but a boolean may also be spelled as in Python, which some templates do.
    fn json_or_boolean(&mut self, schema: &Schema, value: &Value) -> Result<String> {
        if value["type"] == "boolean" && has_only_keywords(value, &["type"]) {
            return Ok(r#"("true" | "false" | "True" | "False")"#.into());
        }
        self.json(schema, value)
    }

    /// A value of one of the tool's subschemas, as JSON.
    fn json(&mut self, schema: &Schema, value: &Value) -> Result<String> {
        let field = &schema.field;
        let mut value = match value {
            Value::Object(_) => value.clone(),
            Value::Null | Value::Bool(true) => json!({}),
            _ => return Err(Error::invalid(format!("{field} require an argument whose schema is {value}"))),
        };
        if move_references(&mut value) {
            self.copied_bytes += schema.bytes;
            if self.copied_bytes > MOST_COPIED_BYTES {
                return Err(Error::invalid(format!(
                    "{field} have too many arguments with a $ref; use fewer"
                )));
            }
            value["$defs"] = json!({ "tool": as_definition(schema.root.clone()) });
        }
        Ok(self.part(field, value))
    }

    fn part(&mut self, field: &str, schema: Value) -> String {
        let number = *self.part_numbers.entry(schema.to_string()).or_insert(self.parts.len());
        if number == self.parts.len() {
            let schema = if let Value::Object(schema) = schema { schema } else { Map::new() };
            self.parts.push(Part { field: field.into(), grammar: json_grammar(schema) });
        }
        format!("@part{number}")
    }

    /// The name of a definition with this body. A `prefix` in capitals makes it a terminal.
    fn define(&mut self, prefix: &str, body: String) -> String {
        let name = format!("{prefix}{}", self.names.len());
        let definitions = &mut self.definitions;
        let add = |body: &String| {
            let _ = writeln!(definitions, "{name}: {body}");
            name.clone()
        };
        self.names.entry(body).or_insert_with_key(add).clone()
    }
}

impl Schema {
    fn arguments(&self) -> Result<Vec<Property<'_>>> {
        let refuse = |keyword: &str| {
            Error::invalid(format!(
                "{} use {keyword} beside their properties, which cannot be enforced for a model that writes its \
                 arguments one by one; leave it out, or set lenient_schemas to go on without it",
                self.field
            ))
        };
        let target = referenced(&self.root, &self.root);
        let object = target.unwrap_or(&self.root);
        if target.is_some() && ["properties", "required"].iter().any(|key| self.root.get(key).is_some()) {
            return Err(refuse("$ref"));
        }
        let is_used = |keyword: &&str| {
            object.get(keyword).is_some() || *keyword != "$ref" && self.root.get(keyword).is_some()
        };
        match WHOLE_OBJECT_KEYWORDS.into_iter().find(is_used) {
            Some(keyword) => Err(refuse(keyword)),
            None => Ok(properties(object)),
        }
    }
}

/// The properties that an object's schema declares or requires, in its order.
fn properties(object: &Value) -> Vec<Property<'_>> {
    let required = object["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let mut required: BTreeSet<&str> = required.collect();
    let mut properties = Vec::new();
    for (key, schema) in object["properties"].as_object().into_iter().flatten() {
        let is_required = required.remove(key.as_str());
        if is_required || *schema != false {
            properties.push(Property { key, schema, is_required });
        }
    }
    let schema = &object["additionalProperties"];
    properties.extend(required.into_iter().map(|key| Property { key, schema, is_required: true }));
    properties
}

/// A key, in quotes only if it needs them.
fn bare_key(key: &str) -> String {
    let is_bare = !key.is_empty() && key.chars().all(|c| c.is_alphanumeric() || "_-.".contains(c));
    if is_bare { key.into() } else { text(key) }
}

/// Rewrites a tool's schema so that it can be embedded in another schema at `#/$defs/tool`.
pub(super) fn as_definition(mut root: Value) -> Value {
    move_references(&mut root);
    if let Value::Object(root) = &mut root {
        root.retain(|keyword, _| keyword != "$id" && keyword != "$schema");
    }
    root
}

/// Points a schema's references into `#/$defs/tool`, where the tool's schema will be. True if it has any.
fn move_references(schema: &mut Value) -> bool {
    let mut has_any = false;
    match schema {
        Value::Array(items) => {
            for item in items {
                has_any |= move_references(item);
            }
        }
        Value::Object(keywords) => {
            for (keyword, value) in keywords {
                let Some(reference) = value.as_str().filter(|_| keyword == "$ref") else {
                    has_any |= move_references(value);
                    continue;
                };
                has_any = true;
                if let Some(path) =
                    reference.strip_prefix('#').filter(|path| path.is_empty() || path.starts_with('/'))
                {
                    *value = format!("#/$defs/tool{path}").into();
                }
            }
        }
        _ => {}
    }
    has_any
}
