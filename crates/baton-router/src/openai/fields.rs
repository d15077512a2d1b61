//! Reads a request's JSON field by field, so that an error can name one and none is overlooked.

use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::CONTENT_LENGTH;
use futures::TryStreamExt;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::failure::{Failure, Result};
use crate::api::{Api, Call, Size};
use crate::json_size::JsonSize;
use crate::limits::{self, MESSAGE_BYTES};

/// A JSON object whose fields are taken out as they are read. A null is a field that is not set.
pub(super) struct Fields {
    /// The object's place in the request, as the start of its fields' names.
    path: String,
    map: Map<String, Value>,
}

/// Reads a request's body, and has `translate` take all its fields, away from the threads that relay tokens.
pub(super) async fn read<T: Send + 'static>(
    api: &Api,
    call: &Call,
    request: Request,
    translate: impl FnOnce(&mut Fields) -> Result<T> + Send + 'static,
) -> Result<T> {
    let too_large = || {
        Failure::invalid(None, format!("the body has over {MESSAGE_BYTES} bytes, which is the limit"))
            .with_status(StatusCode::PAYLOAD_TOO_LARGE)
    };
    let (head, body) = request.into_parts();
    let header = |name| head.headers.get(name).and_then(|value| value.to_str().ok());
    let length = header(CONTENT_LENGTH.as_str()).and_then(|length| length.parse().ok()).unwrap_or(0);
    if length > MESSAGE_BYTES {
        return Err(too_large());
    }
    let request_id = header("x-request-id").map(Value::from);

    let (mut chunks, mut body) = (body.into_data_stream(), Vec::with_capacity(length));
    let cut_off = |error| Failure::invalid(None, format!("the body was cut off: {error}"));
    while let Some(chunk) = chunks.try_next().await.map_err(cut_off)? {
        if body.len() + chunk.len() > MESSAGE_BYTES {
            return Err(too_large());
        }
        body.extend_from_slice(&chunk);
    }

    // This ends the upload's charge, as the wait for a thread has its own.
    drop(chunks);
    let size = Size { bytes: body.len(), json: JsonSize::of([body.as_slice()]) };
    limits::check_json("the body", size.json, limits::PARSED_BODY_BYTES)?;
    let work = move || {
        let json = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&body);
        let map = serde_json::from_slice(json).map_err(|error| {
            Failure::invalid(None, format!("the body must be a JSON object: {}", brief(&error)))
        })?;
        let mut fields = Fields { path: String::new(), map };
        fields.map.extend(request_id.map(|id| ("request_id".into(), id)));
        let translated = translate(&mut fields)?;
        fields.refuse_the_rest().map(|()| translated)
    };
    api.compute(call, size, move || Ok(work())).await?
}

impl Fields {
    pub(super) fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let value = self.take_value(name).map(serde_json::from_value).transpose();
        value.map_err(|error| self.fault(name, &format!("is wrong: {}", brief(&error))))
    }

    pub(super) fn take_or_default<T: DeserializeOwned + Default>(&mut self, name: &str) -> Result<T> {
        Ok(self.take(name)?.unwrap_or_default())
    }

    pub(super) fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        self.take(name)?.ok_or_else(|| self.fault(name, "is missing"))
    }

    pub(super) fn take_value(&mut self, name: &str) -> Option<Value> {
        self.map.swap_remove(name).filter(|value| !value.is_null())
    }

    pub(super) fn peek(&self, name: &str) -> &Value {
        self.map.get(name).unwrap_or(&Value::Null)
    }

    /// An object that is not set reads as an empty one.
    pub(super) fn object(&mut self, name: &str) -> Result<Self> {
        let value = self.take_value(name).unwrap_or_else(|| Map::new().into());
        self.inner(name, value)
    }

    /// Translates each object of a list.
    pub(super) fn each<T>(&mut self, name: &str, translate: impl Fn(Self) -> Result<T>) -> Result<Vec<T>> {
        let items = match self.take_value(name) {
            None => Vec::new(),
            Some(Value::Array(items)) => items,
            Some(_) => return Err(self.fault(name, "must be a list")),
        };
        let item = |(index, item)| translate(self.inner(&format!("{name}[{index}]"), item)?);
        items.into_iter().enumerate().map(item).collect()
    }

    fn inner(&self, name: &str, value: Value) -> Result<Self> {
        match value {
            Value::Object(map) => Ok(Self { path: format!("{}{name}.", self.path), map }),
            _ => Err(self.fault(name, "must be an object")),
        }
    }

    /// Takes a `type` that may only be this one.
    pub(super) fn expect_type(&mut self, expected: &str) -> Result<()> {
        match self.take::<String>("type")?.filter(|kind| kind != expected) {
            Some(kind) => {
                Err(self.fault("type", &format!("is {:?}; only {expected:?} is supported", brief(&kind))))
            }
            None => Ok(()),
        }
    }

    /// Drops fields that could change nothing in the reply.
    pub(super) fn ignore(&mut self, names: &[&str]) {
        self.map.retain(|name, _| !names.contains(&name.as_str()));
    }

    fn refuse_the_rest(&self) -> Result<()> {
        match self.map.iter().find(|(_, value)| !value.is_null()) {
            Some((name, _)) => Err(self.fault(&brief(name), "is not supported here; leave it out")),
            None => Ok(()),
        }
    }

    pub(super) fn fault(&self, name: &str, problem: &str) -> Failure {
        let param = format!("{}{name}", self.path);
        Failure::invalid(Some(&param), format!("{param} {problem}"))
    }
}

/// Errors quote the caller's values, which can run to megabytes.
fn brief(text: &impl ToString) -> String {
    text.to_string().chars().take(200).collect()
}
