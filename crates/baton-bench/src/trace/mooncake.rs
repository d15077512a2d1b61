//! The trace format of Mooncake's FAST'25 release: a JSON object for each request, one on each line or all in an array.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{Record, Trace};
use crate::{number, whole_number};

const EXPECTED: &str =
    "a request must be a JSON object with timestamp, input_length, output_length and hash_ids";

impl Trace {
    /// Reads a trace in which each of `hash_ids` stands for `block_tokens` tokens.
    pub(crate) fn read(path: &Path, block_tokens: u32) -> Result<Self> {
        let text = baton_core::read_text(path)
            .with_context(|| format!("cannot read the trace {}", path.display()))?;
        parse(&text, block_tokens).with_context(|| format!("{} is not a Mooncake trace", path.display()))
    }
}

fn parse(text: &str, block_tokens: u32) -> Result<Trace> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<Value>();
    let mut records = Vec::new();
    while let Some(value) = values.next() {
        match value.context(EXPECTED)? {
            Value::Array(requests) => {
                for request in &requests {
                    let place = || format!("request {}", records.len() + 1);
                    records.push(record(request, block_tokens).with_context(place)?);
                }
            }
            request => {
                let place = || format!("line {}", text[..values.byte_offset()].lines().count());
                records.push(record(&request, block_tokens).with_context(place)?);
            }
        }
    }
    ensure!(!records.is_empty(), "it holds no request");
    Ok(Trace::new(block_tokens, records))
}

fn record(request: &Value, block_tokens: u32) -> Result<Record> {
    let field = |name: &str| request.get(name).with_context(|| format!("missing field `{name}`; {EXPECTED}"));
    let length = |name: &str| -> Result<u32> {
        let value = field(name)?;
        whole_number(value).with_context(|| format!("{name} is {value}; it must be a whole number of tokens"))
    };
    let timestamp = field("timestamp")?;
    let milliseconds = number(timestamp)
        .and_then(|number| number.as_f64())
        .filter(|milliseconds| milliseconds.abs() < 1e14)
        .with_context(|| format!("timestamp is {timestamp}; it must be a number of milliseconds"))?;
    let prompt_tokens = length("input_length")?;
    ensure!(prompt_tokens > 0, "input_length is 0; it must be at least 1");
    // A request that was cut off before any output still had its prompt computed.
    let output_tokens = length("output_length")?.max(1);

    let ids = field("hash_ids")?.as_array().context("hash_ids must be a list")?;
    let block_id = |id: &Value| {
        whole_number(id).with_context(|| format!("hash_ids has {id}; an id must be an integer from 0 up"))
    };
    let blocks: Vec<u64> = ids.iter().map(block_id).collect::<Result<_>>()?;
    let whole_blocks = (prompt_tokens / block_tokens) as usize;
    let all_blocks = prompt_tokens.div_ceil(block_tokens) as usize;
    ensure!(
        (whole_blocks..=all_blocks).contains(&blocks.len()),
        "hash_ids has {} entries, but {prompt_tokens} tokens make {all_blocks} blocks of {block_tokens}; set --block-tokens",
        blocks.len()
    );
    Ok(Record { seconds: milliseconds / 1000.0, prompt_tokens, output_tokens, blocks, copy: 0 })
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST: &str = r#"{"timestamp": 500, "input_length": 600, "output_length": 7, "hash_ids": [0, 1]}"#;
    const SECOND: &str =
        r#"{"timestamp": 2000, "input_length": 512, "output_length": 3, "hash_ids": [0], "note": 1}"#;

    #[test]
    fn the_layout_the_order_and_the_spelling_of_numbers_change_nothing() {
        let lines = format!("{FIRST}\n{SECOND}");
        let clean = parse(&lines, 512).unwrap();
        let expected =
            Record { seconds: 1.5, prompt_tokens: 512, output_tokens: 3, blocks: vec![0], copy: 0 };
        assert_eq!((clean.records.len(), &clean.records[1]), (2, &expected));
        for untidy in [
            format!("{SECOND}\r\n\r\n  \r\n{FIRST}\r\n"),
            format!("[\n  {FIRST},\n  {SECOND}\n]\n"),
            lines.replace(", ", ",\n"),
            lines.replace("600", "600.0").replace("[0, 1]", "[0.0, 1.0]").replace("2000", "2e3"),
            lines.replace("600", "\"600\"").replace("500", "\"500.0\""),
        ] {
            assert_eq!(parse(&untidy, 512).unwrap(), clean, "{untidy}");
        }
    }

    #[test]
    fn an_error_names_the_place_and_the_cause() {
        for (text, expected) in [
            (format!("{FIRST}\n\n{{\"timestamp\": 1}}"), "line 3: missing field `input_length`"),
            (format!("[{SECOND}, {}]", FIRST.replace("600", "600.5")), "request 2: input_length is 600.5"),
            (format!("{FIRST}\n{{\"timestamp\" 1}}"), "at line 2"),
            (FIRST.replace("600", "6000"), "has 2 entries, but 6000 tokens make 12 blocks"),
            (FIRST.replace("[0, 1]", "[0, 1e17]"), "hash_ids has 1e"),
            ("\n".to_owned(), "it holds no request"),
            ("[]".to_owned(), "it holds no request"),
        ] {
            let message = format!("{:#}", parse(&text, 512).unwrap_err());
            assert!(message.contains(expected), "{message}");
        }
    }
}
