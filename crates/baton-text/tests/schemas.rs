use baton_text::Simplifier;
use serde_json::{Value, json};

fn simplified(schema: &Value, simplifier: Simplifier) -> Value {
    let mut text = schema.to_string();
    simplifier.apply(&mut text);
    serde_json::from_str(&text).unwrap()
}

#[test]
fn what_can_be_said_in_other_keywords_is() {
    let pet = |kind: &str| json!({ "type": "object", "properties": { "kind": { "const": kind } }, "required": ["kind"] });
    let pets = json!({ "a": pet("cat"), "b": pet("dog") });
    let options = json!([{ "$ref": "#/$defs/a" }, { "$ref": "#/$defs/b" }]);
    for (schema, expected) in [
        (
            json!({ "items": { "type": "string", "format": "path" } }),
            json!({ "items": { "type": "string" } }),
        ),
        (json!({ "propertyNames": { "type": "string" }, "uniqueItems": false, "if": {} }), json!({})),
        (json!({ "anyOf": [{ "not": {} }, true] }), json!({ "anyOf": [false, true] })),
        (json!({ "unevaluatedProperties": false }), json!({ "additionalProperties": false })),
        (
            json!({ "propertyNames": { "enum": ["a.b", "c"] }, "additionalProperties": { "format": "x" } }),
            json!({ "patternProperties": { "^(a\\.b|c)$": {} }, "additionalProperties": false }),
        ),
        (
            json!({ "propertyNames": { "minLength": 1 } }),
            json!({ "patternProperties": { "^.{1,}$": true }, "additionalProperties": false }),
        ),
        (json!({ "oneOf": options, "$defs": pets }), json!({ "anyOf": options, "$defs": pets })),
    ] {
        assert_eq!(simplified(&schema, Simplifier::default()), expected);
    }
}

#[test]
fn data_and_names_that_look_like_keywords_are_left_alone() {
    let schema = "\u{feff}{\"properties\": {\"format\": {\"format\": \"date\"}, \"not\": {}}, \"const\": {\"format\": \"x\"}}";
    let mut text = schema.to_owned();
    Simplifier { lenient: true, one_by_one: false }.apply(&mut text);
    assert_eq!(text, schema);
}

#[test]
fn only_leniency_drops_what_cannot_be_enforced() {
    let same_tags =
        json!({ "a": { "type": "object", "properties": { "k": { "const": "x" } }, "required": ["k"] } });
    let options = json!([{ "$ref": "#/$defs/a" }, { "$ref": "#/$defs/a" }]);
    for (schema, expected) in [
        (json!({ "uniqueItems": true, "minItems": 2 }), json!({ "minItems": 2 })),
        (json!({ "pattern": "^(?!a)", "not": { "const": "b" } }), json!({})),
        (json!({ "properties": { "a": {} }, "minProperties": 1 }), json!({ "properties": { "a": {} } })),
        (json!({ "oneOf": options, "$defs": same_tags }), json!({ "anyOf": options, "$defs": same_tags })),
    ] {
        assert_eq!(simplified(&schema, Simplifier::default()), schema);
        assert_eq!(simplified(&schema, Simplifier { lenient: true, one_by_one: false }), expected);
    }
    let spanning = json!({ "anyOf": [{ "required": ["a"] }] });
    assert_eq!(simplified(&spanning, Simplifier { lenient: true, one_by_one: true }), json!({}));
}

#[test]
fn references_cannot_multiply_a_schema() {
    let record = json!({ "propertyNames": { "$ref": "#/$defs/names" } });
    let schema =
        json!({ "anyOf": vec![record; 2000], "$defs": { "names": { "const": "a".repeat(100_000) } } });
    assert!(simplified(&schema, Simplifier::default()).to_string().len() < 6 * schema.to_string().len());
}
