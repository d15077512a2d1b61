//! The lines of a batch's input.

use std::collections::HashSet;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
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
    /// From 1.
    pub(super) number: u64,
    pub(super) custom_id: Option<String>,
    /// The error says what is wrong with the line.
    pub(super) request: Result<Request, String>,
}

pub(super) struct Request {
    pub(super) route: &'static str,
    pub(super) body: String,
}

/// The lines that are not blank, with their numbers.
fn texts(path: &Path) -> Result<impl Iterator<Item = Result<(u64, Vec<u8>)>>> {
    let unreadable = || format!("cannot read {}", path.display());
    let file = File::open(path).with_context(unreadable)?;
    ensure!(
        file.metadata()?.is_file(),
        "{} is not a plain file, which a batch needs to go on after a stop",
        path.display()
    );
    let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file);
    let lines = BufReader::new(text).split(b'\n').zip(1..);
    let lines = lines.map(move |(line, number)| Ok((number, line.with_context(unreadable)?)));
    Ok(lines.filter(|line| !line.as_ref().is_ok_and(|(_, text)| text.trim_ascii().is_empty())))
}

pub(super) fn count(path: &Path) -> Result<u64> {
    texts(path)?.try_fold(0, |count, line| line.map(|_| count + 1))
}

pub(super) fn lines(path: &Path) -> Result<impl Iterator<Item = Result<Line>>> {
    Ok(texts(path)?.map(|line| line.map(|(number, text)| Line::parse(number, &text))))
}

impl Line {
    fn parse(number: u64, text: &[u8]) -> Self {
        match serde_json::from_slice::<Map<String, Value>>(text) {
            Ok(fields) => {
                let custom_id = fields.get("custom_id").and_then(Value::as_str).map(str::to_owned);
                let request = custom_id
                    .as_ref()
                    .ok_or("custom_id must be a string".into())
                    .and_then(|_| request(fields));
                Self { number, custom_id, request }
            }
            Err(error) => {
                let request = Err(format!("it must be one whole JSON object, in UTF-8: {error}"));
                Self { number, custom_id: None, request }
            }
        }
    }

    /// Makes it a bad line if an earlier good one had its `custom_id`. `seen` holds theirs.
    pub(super) fn checked_against(mut self, seen: &mut HashSet<String>) -> Self {
        if let (Some(id), Ok(_)) = (&self.custom_id, &self.request)
            && !seen.insert(id.clone())
        {
            self.request = Err("an earlier line has the same custom_id".into());
        }
        self
    }
}

fn request(mut fields: Map<String, Value>) -> Result<Request, String> {
    if fields
        .get("method")
        .is_some_and(|method| !method.as_str().is_some_and(|name| name.eq_ignore_ascii_case("POST")))
    {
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
    // Any positive priority is the batch class.
    body.insert("priority".into(), 1.into());
    Ok(Request { route, body: Value::from(body).to_string() })
}
