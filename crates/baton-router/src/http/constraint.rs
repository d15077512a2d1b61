//! The many fields that put a grammar on the answer.

use baton_proto::v1;
use baton_proto::v1::constraint::Kind;
use serde_json::Value;

use super::failure::Result;
use super::fields::Fields;
use super::gbnf;

const ANY_OBJECT: &str = r#"{"type": "object"}"#;

/// A constraint, and the field that it came from.
pub(super) struct Given {
    pub(super) field: &'static str,
    pub(super) kind: Kind,
}

/// Reads the grammar in the field with this name, if there is one.
type Reader = fn(&mut Fields, &str) -> Result<Option<Kind>>;

/// vLLM's kinds of constraint: the field within `structured_outputs`, its whole name, and its older name.
const VLLM_FIELDS: [(&str, &str, &str, Reader); 4] = [
    ("json", "structured_outputs.json", "guided_json", schema),
    ("regex", "structured_outputs.regex", "guided_regex", |fields, name| {
        Ok(fields.take(name)?.map(Kind::Regex))
    }),
    ("choice", "structured_outputs.choice", "guided_choice", choice),
    ("grammar", "structured_outputs.grammar", "guided_grammar", grammar),
];

/// The request's one constraint: `format`, which came from the route's own field, or one of vLLM's.
pub(super) fn read(fields: &mut Fields, format: Option<Given>) -> Result<Option<v1::Constraint>> {
    let (mut all, mut outputs) = (Vec::from_iter(format), fields.object("structured_outputs")?);
    for (name, field, older, read) in VLLM_FIELDS {
        all.extend(read(&mut outputs, name)?.map(|kind| Given { field, kind }));
        all.extend(read(fields, older)?.map(|kind| Given { field: older, kind }));
    }
    if outputs.take_or_default("json_object")? {
        all.push(any_object("structured_outputs.json_object"));
    }
    // These choose among vLLM's grammar engines.
    fields.ignore(&["guided_decoding_backend"]);
    outputs.ignore(&["disable_fallback"]);
    outputs.refuse_the_rest()?;

    // Any object is what a schema gives too, and some clients ask for both.
    if all.iter().filter(|given| matches!(given.kind, Kind::JsonSchema(_))).count() == 2 {
        let is_any_object =
            |given: &Given| matches!(&given.kind, Kind::JsonSchema(schema) if schema == ANY_OBJECT);
        if let Some(place) = all.iter().position(is_any_object) {
            all.remove(place);
        }
    }
    if let [first, second, ..] = all.as_slice() {
        return Err(fields.fault(second.field, &format!("is set, and so is {}; set only one", first.field)));
    }
    let Some(Given { field, kind }) = all.pop() else { return Ok(None) };
    for grpc in ["constraint", "constraint.json_schema", "constraint.regex", "constraint.lark"] {
        fields.names.rename(grpc, field);
    }
    Ok(Some(v1::Constraint { kind: Some(kind) }))
}

pub(super) fn any_object(field: &'static str) -> Given {
    Given { field, kind: Kind::JsonSchema(ANY_OBJECT.into()) }
}

/// The `schema` of `holder`, whose whole name is `field`.
pub(super) fn schema_of(holder: &mut Fields, field: &'static str) -> Result<Given> {
    Ok(Given { field, kind: Kind::JsonSchema(holder.require::<Value>("schema")?.to_string()) })
}

/// A schema, or its text.
fn schema(fields: &mut Fields, name: &str) -> Result<Option<Kind>> {
    Ok(fields.take_value(name).map(|schema| match schema {
        Value::String(text) => Kind::JsonSchema(text),
        schema => Kind::JsonSchema(schema.to_string()),
    }))
}

fn choice(fields: &mut Fields, name: &str) -> Result<Option<Kind>> {
    let Some(options) = fields.take::<Vec<String>>(name)? else { return Ok(None) };
    if options.is_empty() {
        return Err(fields.fault(name, "is empty; give at least one option"));
    }
    let options: Vec<_> = options.into_iter().map(|option| Value::from(option).to_string()).collect();
    Ok(Some(Kind::Lark(format!("start: OPTION\nOPTION: {}", options.join(" | ")))))
}

/// vLLM takes GBNF and Lark in one field.
fn grammar(fields: &mut Fields, name: &str) -> Result<Option<Kind>> {
    let Some(source) = fields.take::<String>(name)? else { return Ok(None) };
    if !gbnf::is_gbnf(&source) {
        return Ok(Some(Kind::Lark(source)));
    }
    let lark = gbnf::to_lark(&source).map_err(|why| fields.fault(name, &format!("is not GBNF: {why}")))?;
    Ok(Some(Kind::Lark(lark)))
}
