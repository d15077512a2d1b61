//! A batch's results. The file is also the only record of how far the batch has got.

use std::collections::HashSet;
use std::fs::{File, TryLockError};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::http::Reply;
use super::input::Line;

/// How every result starts. A last line that starts like this and has no newline is a result that was cut off.
const LINE_START: &[u8] = br#"{"id":"batch_req_"#;

pub(super) struct Output {
    file: File,
    path: PathBuf,
}

/// What earlier runs have written.
#[derive(Default)]
pub(super) struct EarlierResults {
    /// The `custom_id` of each request that the router answered.
    answered: HashSet<String>,
    /// The error of each line that could not be sent. Once such a line is corrected, it runs.
    invalid_lines: HashSet<Value>,
}

impl EarlierResults {
    pub(super) fn has(&self, line: &Line) -> bool {
        match &line.request {
            Ok(_) => line.custom_id.as_ref().is_some_and(|id| self.answered.contains(id)),
            Err(problem) => self.invalid_lines.contains(&line_error(line, problem)),
        }
    }

    /// Records one line of the output file. Returns false if the line is not a result.
    fn add(&mut self, text: &[u8]) -> bool {
        let Ok(result) = serde_json::from_slice::<Value>(text) else { return false };
        match (result["custom_id"].as_str(), &result["response"], &result["error"]) {
            (Some(id), Value::Object(_), _) => _ = self.answered.insert(id.to_owned()),
            (_, _, error @ Value::Object(_)) => _ = self.invalid_lines.insert(error.clone()),
            _ => return false,
        }
        true
    }
}

impl Output {
    /// Opens the file for appending, and reads its results. A last line that a kill has cut off is removed.
    pub(super) fn open(path: &Path) -> Result<(Self, EarlierResults)> {
        let name = path.display();
        let file = File::options().read(true).append(true).create(true).open(path);
        let file = file.with_context(|| format!("cannot write {name}"))?;
        ensure!(
            file.metadata()?.is_file(),
            "{name} is not a plain file, which a batch needs to go on after a stop"
        );
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            bail!("another batch is writing {name}; wait for it to end");
        }

        let mut earlier = EarlierResults::default();
        let mut reader = BufReader::new(&file);
        let mut text = Vec::new();
        let mut whole_bytes = 0;
        for number in 1_u64.. {
            text.clear();
            reader.read_until(b'\n', &mut text).with_context(|| format!("cannot read {name}"))?;
            let is_whole = text.ends_with(b"\n");
            if !is_whole && (text.starts_with(LINE_START) || LINE_START.starts_with(&text)) {
                break;
            }
            ensure!(
                is_whole && (text.trim_ascii().is_empty() || earlier.add(&text)),
                "line {number} of {name} is not the result of a batch; remove that line, or name another file"
            );
            whole_bytes += text.len() as u64;
        }
        file.set_len(whole_bytes).with_context(|| format!("cannot write {name}"))?;
        Ok((Self { file, path: path.to_owned() }, earlier))
    }

    /// Appends a result with a single write, so that a kill can damage only the last line.
    pub(super) fn append(&mut self, result: &Value) -> Result<()> {
        let written = self.file.write_all(format!("{result}\n").as_bytes());
        written.with_context(|| format!("cannot write {}", self.path.display()))
    }

    pub(super) fn finish(self) -> Result<()> {
        self.file.sync_data().with_context(|| format!("cannot write {}", self.path.display()))
    }
}

fn result(line: &Line, response: Value, error: Value) -> Value {
    let id = format!("batch_req_{}", line.number);
    json!({ "id": id, "custom_id": line.custom_id, "response": response, "error": error })
}

fn line_error(line: &Line, problem: &str) -> Value {
    json!({ "code": "invalid_request", "message": format!("line {}: {problem}", line.number) })
}

/// The result of a line that could not be sent.
pub(super) fn invalid(line: &Line, problem: &str) -> Value {
    result(line, Value::Null, line_error(line, problem))
}

/// The result of a request that the router answered. A refusal is in the response's body, where OpenAI puts it, and
/// also in `error`, so that this one field shows every failure.
pub(super) fn answered(line: &Line, Reply { status, request_id, body, .. }: Reply) -> Value {
    let refusal = &body["error"];
    let error = (!status.is_success()).then(
        || json!({ "code": refusal.get("code").unwrap_or(&refusal["type"]), "message": refusal["message"] }),
    );
    result(
        line,
        json!({ "status_code": status.as_u16(), "request_id": request_id, "body": body }),
        error.into(),
    )
}
