//! The lines of a batch's input.

use std::collections::HashSet;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use baton_core::decode_stream;
use serde_json::{Map, Value};

const ROUTES: [&str; 6] = [
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/embeddings",
    "/v1/rerank",
    "/v1/responses",
    "/v1/messages",
];

pub(super) struct Line {
    /// The line's number in the file, from 1.
    pub(super) number: u64,
    pub(super) custom_id: Option<String>,
    /// The error says what is wrong with the line.
    pub(super) request: Result<Request, String>,
}

pub(super) struct Request {
    pub(super) route: &'static str,
    pub(super) body: String,
}

/// A line of the file before it is parsed.
struct RawLine {
    number: u64,
    bytes: Vec<u8>,
}

/// The lines that are not blank.
fn raw_lines(path: &Path) -> Result<impl Iterator<Item = Result<RawLine>>> {
    let unreadable = || format!("cannot read {}", path.display());
    let file = File::open(path).with_context(unreadable)?;
    ensure!(
        file.metadata()?.is_file(),
        "{} is not a plain file, which a batch needs to go on after a stop",
        path.display()
    );
    let lines = BufReader::new(decode_stream(file)).split(b'\n').zip(1..);
    let lines =
        lines.map(move |(line, number)| Ok(RawLine { number, bytes: line.with_context(unreadable)? }));
    Ok(lines.filter(|line| !line.as_ref().is_ok_and(|line| line.bytes.trim_ascii().is_empty())))
}

/// The number of lines that are not blank.
pub(super) fn count(path: &Path) -> Result<u64> {
    raw_lines(path)?.try_fold(0, |count, line| line.map(|_| count + 1))
}

pub(super) fn lines(path: &Path) -> Result<impl Iterator<Item = Result<Line>>> {
    Ok(raw_lines(path)?.map(|line| line.map(Line::parse)))
}

impl Line {
    fn parse(RawLine { number, bytes }: RawLine) -> Self {
        match serde_json::from_slice::<Map<String, Value>>(&bytes) {
            Ok(fields) => {
                let custom_id = fields.get("custom_id").and_then(Value::as_str).map(str::to_owned);
                let request = match custom_id {
                    Some(_) => parse_request(fields),
                    None => Err("custom_id must be a string".into()),
                };
                Self { number, custom_id, request }
            }
            Err(error) => {
                let request = Err(format!("it must be one whole JSON object, in UTF-8: {error}"));
                Self { number, custom_id: None, request }
            }
        }
    }

    /// Makes this line invalid if an earlier valid line had the same `custom_id`. `seen_ids` collects those ids.
    pub(super) fn reject_duplicate(mut self, seen_ids: &mut HashSet<String>) -> Self {
        if let (Some(id), Ok(_)) = (&self.custom_id, &self.request)
            && !seen_ids.insert(id.clone())
        {
            self.request = Err("an earlier line has the same custom_id".into());
        }
        self
    }
}

fn parse_request(mut fields: Map<String, Value>) -> Result<Request, String> {
    let is_post = |method: &Value| method.as_str().is_some_and(|name| name.eq_ignore_ascii_case("POST"));
    if !fields.get("method").is_none_or(is_post) {
        return Err("method must be POST".into());
    }
    let route = ROUTES.into_iter().find(|route| fields.get("url").is_some_and(|url| url == route));
    let route = route.ok_or_else(|| format!("url must be one of {}", ROUTES.join(", ")))?;
    let Some(Value::Object(mut body)) = fields.remove("body") else {
        return Err("body must be an object".into());
    };
    if body.get("stream").is_some_and(|stream| *stream == true) {
        return Err("body.stream is true, but a batch takes whole replies".into());
    }
    // Over HTTP, any positive priority selects the batch class.
    body.insert("priority".into(), 1.into());
    Ok(Request { route, body: Value::from(body).to_string() })
}
