//! Reads a request's JSON field by field, so that an error can name its field and an unknown field is
//! noticed.

use baton_core::without_bom;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::names::FieldNames;
use crate::error_summary::InvalidKind;
use crate::protocol::http::{Failure, Result};

/// A JSON object whose fields are removed as they are read. A null counts as a field that is not set.
#[derive(Default)]
pub(super) struct Fields {
    /// The prefix of this object's field names, such as `messages[0].`.
    path: String,
    map: Map<String, Value>,
    /// What this request calls the gRPC fields. This field and those below are used only on the body's
    /// top-level object.
    pub(super) names: FieldNames,
    /// The id of the request.
    pub(super) request_id: String,
    /// The revision that the request pins, or empty.
    pub(super) revision: String,
    /// How many bytes of the body are images. Set once the conversation has been read.
    pub(super) image_bytes: usize,
}

impl Fields {
    pub(super) fn parse(body: &[u8]) -> Result<Self> {
        let not_json = |cause: String| {
            Failure::invalid(None, format!("the body must be a JSON object: {cause}"))
                .with_kind(InvalidKind::BadJson)
        };
        let text = str::from_utf8(body).map_err(|error| not_json(error.to_string()))?;
        let map = serde_json::from_str(without_bom(text)).map_err(|error| not_json(truncated(&error)))?;
        Ok(Self { names: FieldNames::of(&map), map, ..Self::default() })
    }

    pub(super) fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let value = self.take_value(name).map(as_integer_if_whole).map(serde_json::from_value).transpose();
        value.map_err(|error| self.error_at(name, &format!("is wrong: {}", truncated(&error))))
    }

    pub(super) fn take_or_default<T: DeserializeOwned + Default>(&mut self, name: &str) -> Result<T> {
        Ok(self.take(name)?.unwrap_or_default())
    }

    pub(super) fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        self.take(name)?.ok_or_else(|| self.error_at(name, "is missing"))
    }

    pub(super) fn take_value(&mut self, name: &str) -> Option<Value> {
        self.map.swap_remove(name).filter(|value| !value.is_null())
    }

    pub(super) fn peek(&self, name: &str) -> &Value {
        self.map.get(name).unwrap_or(&Value::Null)
    }

    /// Takes a nested object. One that is not set reads as empty.
    pub(super) fn object(&mut self, name: &str) -> Result<Self> {
        let value = self.take_value(name).unwrap_or_else(|| Map::new().into());
        self.inner(name, value)
    }

    /// Translates each object of a list.
    pub(super) fn each<T>(
        &mut self,
        name: &str,
        mut translate: impl FnMut(Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        let items = match self.take_value(name) {
            None => Vec::new(),
            Some(Value::Array(items)) => items,
            Some(_) => return Err(self.error_at(name, "must be a list")),
        };
        let item = |(index, item)| translate(self.inner(&format!("{name}[{index}]"), item)?);
        items.into_iter().enumerate().map(item).collect()
    }

    fn inner(&self, name: &str, value: Value) -> Result<Self> {
        match value {
            Value::Object(map) => Ok(Self { path: format!("{}{name}.", self.path), map, ..Self::default() }),
            _ => Err(self.error_at(name, "must be an object")),
        }
    }

    /// Takes a string that must be one of `values`.
    pub(super) fn one_of(&mut self, name: &str, values: &[&'static str]) -> Result<Option<&'static str>> {
        let Some(given) = self.take::<String>(name)? else { return Ok(None) };
        let wrong = || {
            self.error_at(name, &format!("is {:?}; it must be {}", truncated(&given), values.join(" or ")))
        };
        values.iter().copied().find(|&value| value == given).map(Some).ok_or_else(wrong)
    }

    /// Takes a string or a list of strings.
    pub(super) fn one_or_many(&mut self, name: &str) -> Result<Vec<String>> {
        if self.peek(name).is_string() { Ok(vec![self.require(name)?]) } else { self.take_or_default(name) }
    }

    /// Takes a string, or a list of parts. The texts that `read_part` gives for the parts are joined with
    /// line feeds.
    pub(super) fn text(&mut self, name: &str, read_part: fn(Self) -> Result<String>) -> Result<String> {
        if self.peek(name).is_array() {
            Ok(self.each(name, read_part)?.join("\n"))
        } else {
            self.take_or_default(name)
        }
    }

    /// Takes the `type` field, which must be `expected` if it is set.
    pub(super) fn expect_type(&mut self, expected: &str) -> Result<()> {
        match self.take::<String>("type")?.filter(|kind| kind != expected) {
            Some(kind) => {
                Err(self
                    .error_at("type", &format!("is {:?}; only {expected:?} is supported", truncated(&kind))))
            }
            None => Ok(()),
        }
    }

    /// Drops fields that could change nothing in the reply.
    pub(super) fn ignore(&mut self, names: &[&str]) {
        self.map.retain(|name, _| !names.contains(&name.as_str()));
    }

    pub(super) fn refuse_unknown(&self) -> Result<()> {
        match self.map.iter().find(|(_, value)| !value.is_null()) {
            Some((name, _)) => Err(self
                .error_at(&truncated(name), "is not supported here; leave it out")
                .with_kind(InvalidKind::UnknownField)),
            None => Ok(()),
        }
    }

    /// Where this object is in the request, such as `messages[0].content[1]`.
    pub(super) fn place(&self) -> &str {
        self.path.trim_end_matches('.')
    }

    pub(super) fn error_at(&self, name: &str, problem: &str) -> Failure {
        let param = format!("{}{name}", self.path);
        Failure::invalid(Some(&param), format!("{param} {problem}"))
    }
}

/// Reads `3.0` as 3. Data frames write counts that way.
fn as_integer_if_whole(value: Value) -> Value {
    // Beyond this, a float may have lost digits.
    const EXACT_BELOW: f64 = (1_u64 << 53) as f64;
    match value.as_f64() {
        Some(number) if value.is_f64() && number.fract() == 0.0 && number.abs() < EXACT_BELOW => {
            (number as i64).into()
        }
        _ => value,
    }
}

/// Shortens text for an error message. Errors quote the caller's values, which can run to megabytes.
fn truncated(text: &impl ToString) -> String {
    text.to_string().chars().take(200).collect()
}
