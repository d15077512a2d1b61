//! Reads typed values from JSON config files, with errors that name the file and the key.

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::{ModelError, files};

/// No size in a real config comes near this, and a product of two such sizes cannot overflow.
const MAX_SIZE: usize = 1 << 24;
/// The most layers, heads, experts, or values in a head. It keeps a model's size in bytes from overflowing.
pub(crate) const MAX_COUNT: usize = 1024;
/// For these keys, `null` is a setting of its own, and does not stand for the default.
const NULLABLE: [&str; 5] = [
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "num_key_value_heads",
    "q_lora_rank",
    "sliding_window",
];

/// A JSON object in a config file, whose errors name the file, the key and its value.
#[derive(Clone, Debug)]
pub(crate) struct ConfigKeys {
    path: PathBuf,
    /// The path to this object from the top of the file, such as `rope_scaling.`.
    prefix: String,
    values: Map<String, Value>,
}

impl ConfigKeys {
    pub(crate) fn new(path: &Path, values: Map<String, Value>) -> Self {
        Self { path: path.to_owned(), prefix: String::new(), values }
    }

    pub(crate) fn parse(path: &Path, text: &str) -> Result<Self, ModelError> {
        // Python writes an unlimited setting as Infinity, which is not JSON. The replacement has the same length, so
        // that positions in errors stay right.
        Ok(Self::new(path, files::parse_json(path, &text.replace("Infinity", "1.00e308"))?))
    }

    /// Gives each key that is absent its value in `defaults`, a JSON object.
    pub(crate) fn with_defaults(mut self, defaults: &str) -> Self {
        let defaults: Map<String, Value> =
            serde_json::from_str(defaults).expect("a family's defaults are JSON");
        for (key, default) in defaults {
            let is_given =
                self.values.get(&key).is_some_and(|value| !value.is_null() || NULLABLE.contains(&&*key));
            if !is_given {
                self.values.insert(key, default);
            }
        }
        self
    }

    pub(crate) fn with(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.values.insert(key.to_owned(), value.into());
        self
    }

    /// The first of several spellings that is set, or else the last.
    pub(crate) fn first_set<'a, const N: usize>(&self, spellings: [&'a str; N]) -> &'a str {
        spellings.into_iter().find(|key| self.is_set(key)).unwrap_or(spellings[N - 1])
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.values.keys().map(String::as_str)
    }

    /// Whether the key is there and is neither `null` nor `false`.
    pub(crate) fn is_set(&self, key: &str) -> bool {
        !matches!(self.values.get(key), None | Some(Value::Null | Value::Bool(false)))
    }

    /// `None` if the key is absent or `null`.
    pub(crate) fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, ModelError> {
        let Some(value) = self.values.get(key) else { return Ok(None) };
        // Python writes a whole number as 8192.0 once it has been through a float.
        let whole = value.as_f64().filter(|number| number.fract() == 0.0 && number.abs() < 1e15);
        let value = whole.map_or_else(|| value.clone(), |number| Value::from(number as i64));
        serde_json::from_value(value).map_err(|error| self.invalid(key, &format!("correct it ({error})")))
    }

    pub(crate) fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T, ModelError> {
        self.get(key)?.ok_or_else(|| self.missing(key))
    }

    /// False if the key is absent.
    pub(crate) fn flag(&self, key: &str) -> Result<bool, ModelError> {
        Ok(self.get(key)?.unwrap_or(false))
    }

    /// A list that must have `length` entries.
    pub(crate) fn list<T: DeserializeOwned>(
        &self,
        key: &str,
        length: usize,
    ) -> Result<Option<Vec<T>>, ModelError> {
        match self.get::<Vec<T>>(key)? {
            Some(list) if list.len() != length => {
                Err(self.invalid(key, &format!("it must have {length} entries")))
            }
            list => Ok(list),
        }
    }

    /// The key's value, which must pass `holds`. For the error, `rule` finishes the sentence "it must be".
    pub(crate) fn checked<T: DeserializeOwned + Copy>(
        &self,
        key: &str,
        holds: impl Fn(T) -> bool,
        rule: &str,
    ) -> Result<Option<T>, ModelError> {
        match self.get(key)? {
            Some(value) if !holds(value) => Err(self.invalid(key, &format!("it must be {rule}"))),
            value => Ok(value),
        }
    }

    pub(crate) fn size(&self, key: &str) -> Result<Option<usize>, ModelError> {
        self.checked(key, |size| (1..=MAX_SIZE).contains(&size), "from 1 to 16777216")
    }

    pub(crate) fn require_size(&self, key: &str) -> Result<usize, ModelError> {
        self.size(key)?.ok_or_else(|| self.missing(key))
    }

    /// A number of layers, heads or experts.
    pub(crate) fn require_count(&self, key: &str) -> Result<usize, ModelError> {
        match self.require_size(key)? {
            count @ ..=MAX_COUNT => Ok(count),
            _ => Err(self.unsupported(key, &format!("it must be at most {MAX_COUNT}"))),
        }
    }

    /// The length of a row of activations.
    pub(crate) fn require_width(&self, key: &str) -> Result<usize, ModelError> {
        match self.require_size(key)? {
            width if width.is_multiple_of(16) => Ok(width),
            _ => Err(self.unsupported(key, "it must be a multiple of 16")),
        }
    }

    /// The length of a head, or of a part of one.
    pub(crate) fn require_head_size(&self, key: &str, most: usize) -> Result<usize, ModelError> {
        match self.require_width(key)? {
            size if size <= most => Ok(size),
            _ => Err(self.unsupported(key, &format!("it must be at most {most}"))),
        }
    }

    /// A multiplier or a limit.
    pub(crate) fn factor(&self, key: &str) -> Result<Option<f32>, ModelError> {
        Ok(self.positive(key)?.map(|value| value as f32))
    }

    pub(crate) fn require_factor(&self, key: &str) -> Result<f32, ModelError> {
        Ok(self.require_positive(key)? as f32)
    }

    pub(crate) fn positive(&self, key: &str) -> Result<Option<f64>, ModelError> {
        self.checked(key, |value: f64| (value as f32).is_normal() && value > 0.0, "above 0")
    }

    pub(crate) fn require_positive(&self, key: &str) -> Result<f64, ModelError> {
        self.positive(key)?.ok_or_else(|| self.missing(key))
    }

    /// The object under `key`; empty if there is none.
    pub(crate) fn nested(&self, key: &str) -> Result<Self, ModelError> {
        let values = self.get(key)?.unwrap_or_default();
        Ok(Self { path: self.path.clone(), prefix: format!("{}{key}.", self.prefix), values })
    }

    pub(crate) fn invalid(&self, key: &str, advice: &str) -> ModelError {
        ModelError::file(&self.path, format!("has {}; {advice}", self.quote(key)))
    }

    pub(crate) fn unsupported(&self, key: &str, advice: &str) -> ModelError {
        let path = self.path.display();
        let setting = self.quote(key);
        ModelError::Unsupported(format!("{path} has {setting}, which Baton does not support; {advice}"))
    }

    pub(crate) fn missing(&self, key: &str) -> ModelError {
        ModelError::file(
            &self.path,
            format!("has no {}{key}; add it, or download the file again", self.prefix),
        )
    }

    fn quote(&self, key: &str) -> String {
        let mut value = self.values.get(key).unwrap_or(&Value::Null).to_string();
        if let Some((end, _)) = value.char_indices().nth(80) {
            value.replace_range(end.., "…");
        }
        format!("{}{key} = {value}", self.prefix)
    }
}

impl From<ConfigKeys> for Value {
    fn from(keys: ConfigKeys) -> Self {
        Self::Object(keys.values)
    }
}
