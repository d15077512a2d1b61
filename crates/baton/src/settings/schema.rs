//! The JSON Schema of a command's settings file, with which the Helm chart checks its `settings`.
//!
//! The schema is derived from the code that reads the file, so the two cannot disagree: each key is given a value that
//! only free text may have, and the resulting error says what kind of value the key takes.

use figment::Figment;
use figment::error::Kind;
use figment::providers::Serialized;
use serde_json::{Map, Value, json};

use super::expected::Expected;
use super::{LogConfig, Section};

/// Text that is not a number, a boolean, an address, a variant's name or a key.
const PROBE: &str = "?";

// Numbers and booleans may be written as strings. These patterns are the spellings that figment converts.
const WHOLE_NUMBER: &str = r"^\s*\+?[0-9]+\s*$";
const NUMBER: &str = r"^\s*[+-]?([0-9]+|([0-9]+\.[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?)\s*$";
const BOOLEAN: &str =
    "^([Tt][Rr][Uu][Ee]|[Ff][Aa][Ll][Ss][Ee]|[Yy][Ee][Ss]|[Nn][Oo]|[Oo][Nn]|[Oo][Ff][Ff]|0|1)$";

/// The draft-07 schema of a file with the general settings and those of section `S`.
pub(crate) fn schema<S: Section>() -> Value {
    let mut properties = described_properties::<LogConfig>();
    properties.extend(described_properties::<S>());
    closed_object(properties)
}

/// The schema of each key of a section, with its flag's help as the description.
fn described_properties<S: Section>() -> Map<String, Value> {
    let mut properties = table_properties::<S>(&[]);
    for flag in S::flags() {
        if let (Some(key), Some(help)) = (flag.get_long(), flag.get_help()) {
            properties[key]["description"] = help.to_string().into();
        }
    }
    properties
}

/// The schema of each key of the table at `path`. The error for an unknown key lists the known ones.
fn table_properties<S: Section>(path: &[&str]) -> Map<String, Value> {
    let Some(Kind::UnknownField(_, keys)) = probe::<S>(&[path, &[PROBE]].concat()) else {
        unreachable!("every table of settings denies unknown keys");
    };
    keys.iter().map(|&key| (key.into(), value_schema::<S>(&[path, &[key]].concat()))).collect()
}

fn value_schema<S: Section>(path: &[&str]) -> Value {
    let Some(error) = probe::<S>(path) else { return json!({ "type": "string" }) };
    match Expected::from_error(&error).expect("`Expected` covers the type of every setting") {
        Expected::Boolean => {
            json!({ "type": ["boolean", "integer", "string"], "minimum": 0, "maximum": 1, "pattern": BOOLEAN })
        }
        Expected::WholeNumber { least } => {
            json!({ "type": ["integer", "string"], "minimum": least, "pattern": WHOLE_NUMBER })
        }
        Expected::Number => json!({ "type": ["number", "string"], "pattern": NUMBER }),
        Expected::Address => json!({ "type": "string" }),
        Expected::OneOf(names) => json!({ "enum": names }),
        Expected::List => json!({ "type": ["array", "string"], "items": { "type": "string" } }),
        Expected::Table => closed_object(table_properties::<S>(path)),
        Expected::Map => {
            json!({ "type": "object", "additionalProperties": value_schema::<S>(&[path, &[PROBE]].concat()) })
        }
    }
}

fn closed_object(properties: Map<String, Value>) -> Value {
    json!({ "type": "object", "additionalProperties": false, "properties": properties })
}

/// The error for a file that sets only the key at `path`, to [`PROBE`]. `None` if that is a valid value.
fn probe<S: Section>(path: &[&str]) -> Option<Kind> {
    let file = Figment::from(Serialized::default(&path.join("."), PROBE));
    file.extract_lossy::<S>().err().map(|error| error.kind)
}

#[cfg(test)]
mod tests {
    use baton_router::RouterConfig;
    use baton_worker::WorkerConfig;

    use super::*;

    #[test]
    fn the_schema_has_every_key_with_its_type() {
        let schemas = json!({ "router": schema::<RouterConfig>(), "worker": schema::<WorkerConfig>() });
        let key_count = |command: &str| schemas[command]["properties"].as_object().unwrap().len();
        assert_eq!(key_count("router"), RouterConfig::defaults().len() + 1);
        assert_eq!(key_count("worker"), WorkerConfig::defaults().len() + 1);
        for (pointer, expected) in [
            ("/worker/additionalProperties", json!(false)),
            ("/worker/properties/log-format/enum", json!(["text", "json"])),
            ("/worker/properties/model/type", json!("string")),
            ("/worker/properties/threads/minimum", json!(1)),
            ("/worker/properties/kv-bits/type", json!(["integer", "string"])),
            ("/worker/properties/quantize/enum", json!(["int8", "int4", "fp8"])),
            ("/worker/properties/step-ahead/pattern", json!(BOOLEAN)),
            ("/worker/properties/cuda-graphs/description", json!("Replay decode steps as CUDA graphs")),
            ("/router/properties/worker/type", json!(["array", "string"])),
            ("/router/properties/default-tenant/additionalProperties", json!(false)),
            ("/router/properties/tenants/additionalProperties/properties/weight/pattern", json!(NUMBER)),
        ] {
            assert_eq!(schemas.pointer(pointer), Some(&expected), "{pointer}");
        }
    }
}
