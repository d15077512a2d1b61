//! The many HTTP fields that put a grammar on the answer.

use baton_proto::v1;
use baton_proto::v1::constraint::Kind;
use serde_json::Value;

use super::fields::Fields;
use super::gbnf;
use crate::protocol::http::Result;

const ANY_OBJECT: &str = r#"{"type": "object"}"#;

/// A constraint, and the field that it came from.
pub(super) struct ConstraintField {
    pub(super) field: &'static str,
    pub(super) kind: Kind,
}

/// Reads the grammar in the field with this name, if there is one.
type Reader = fn(&mut Fields, &str) -> Result<Option<Kind>>;

/// One of vLLM's kinds of constraint.
struct VllmField {
    /// Its name within `structured_outputs`.
    name: &'static str,
    full_name: &'static str,
    /// The top-level field that earlier releases of vLLM had for it.
    older_name: &'static str,
    read: Reader,
}

const VLLM_FIELDS: [VllmField; 4] = [
    VllmField { name: "json", full_name: "structured_outputs.json", older_name: "guided_json", read: schema },
    VllmField {
        name: "regex",
        full_name: "structured_outputs.regex",
        older_name: "guided_regex",
        read: regex,
    },
    VllmField {
        name: "choice",
        full_name: "structured_outputs.choice",
        older_name: "guided_choice",
        read: choice,
    },
    VllmField {
        name: "grammar",
        full_name: "structured_outputs.grammar",
        older_name: "guided_grammar",
        read: grammar,
    },
];

/// Reads the request's constraint, of which it may have only one. That is either `format`, from the route's
/// own field, or one of vLLM's.
pub(super) fn read(fields: &mut Fields, format: Option<ConstraintField>) -> Result<Option<v1::Constraint>> {
    let mut all = Vec::from_iter(format);
    let mut outputs = fields.object("structured_outputs")?;
    for VllmField { name, full_name, older_name, read } in VLLM_FIELDS {
        all.extend(read(&mut outputs, name)?.map(|kind| ConstraintField { field: full_name, kind }));
        all.extend(read(fields, older_name)?.map(|kind| ConstraintField { field: older_name, kind }));
    }
    if outputs.take_or_default("json_object")? {
        all.push(any_object("structured_outputs.json_object"));
    }
    // These choose among vLLM's grammar engines.
    fields.ignore(&["guided_decoding_backend"]);
    outputs.ignore(&["disable_fallback"]);
    outputs.refuse_unknown()?;

    // Some clients ask for both `json_object` and a schema. The schema is the stricter of the two, so it
    // stays.
    if all.iter().filter(|given| matches!(given.kind, Kind::JsonSchema(_))).count() == 2 {
        let is_any_object =
            |given: &ConstraintField| matches!(&given.kind, Kind::JsonSchema(schema) if schema == ANY_OBJECT);
        if let Some(place) = all.iter().position(is_any_object) {
            all.remove(place);
        }
    }
    if let [first, second, ..] = all.as_slice() {
        return Err(
            fields.error_at(second.field, &format!("is set, and so is {}; set only one", first.field))
        );
    }
    let Some(ConstraintField { field, kind }) = all.pop() else { return Ok(None) };
    for grpc in ["constraint", "constraint.json_schema", "constraint.regex", "constraint.lark"] {
        fields.names.rename(grpc, field);
    }
    Ok(Some(v1::Constraint { kind: Some(kind) }))
}

pub(super) fn any_object(field: &'static str) -> ConstraintField {
    ConstraintField { field, kind: Kind::JsonSchema(ANY_OBJECT.into()) }
}

/// Reads the `schema` field of `holder`. `field` is that field's full name in the request.
pub(super) fn schema_of(holder: &mut Fields, field: &'static str) -> Result<ConstraintField> {
    Ok(ConstraintField { field, kind: Kind::JsonSchema(holder.require::<Value>("schema")?.to_string()) })
}

/// Reads a schema, given as JSON or as a string that holds JSON.
fn schema(fields: &mut Fields, name: &str) -> Result<Option<Kind>> {
    Ok(fields.take_value(name).map(|schema| match schema {
        Value::String(text) => Kind::JsonSchema(text),
        schema => Kind::JsonSchema(schema.to_string()),
    }))
}

fn regex(fields: &mut Fields, name: &str) -> Result<Option<Kind>> {
    Ok(fields.take(name)?.map(Kind::Regex))
}

fn choice(fields: &mut Fields, name: &str) -> Result<Option<Kind>> {
    let Some(options) = fields.take::<Vec<String>>(name)? else { return Ok(None) };
    if options.is_empty() {
        return Err(fields.error_at(name, "is empty; give at least one option"));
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
    let lark = gbnf::to_lark(&source).map_err(|why| fields.error_at(name, &format!("is not GBNF: {why}")))?;
    Ok(Some(Kind::Lark(lark)))
}
