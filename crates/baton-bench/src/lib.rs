//! Measures Baton under load: a load generator for real fleets, and a simulator for planned ones.

pub mod bench;
mod html;
pub mod planning;
pub mod simulate;
mod trace;

use std::path::Path;

use anyhow::{Context, Result};
use comfy_table::{CellAlignment, Row, Table, presets};
use serde::de::{Deserialize, Deserializer, Error};
use serde_json::Value;

/// Parses a flag that is a rate, a factor or a time.
fn positive(text: &str) -> Result<f64, &'static str> {
    let number = text.trim().parse().ok().filter(|number| (1e-3..=1e6).contains(number));
    number.ok_or("it must be a number from 0.001 to 1000000")
}

/// Reads a count or an id from JSON. Data tools often save the integer 6758 as `6758.0` or as `"6758"`.
fn whole_number<T: TryFrom<u64>>(value: &Value) -> Option<T> {
    /// Above this, a float has lost the last digits of the integer that it was made from.
    const LARGEST_EXACT_FLOAT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;
    let number = number(value)?;
    let from_float = number
        .as_f64()
        .filter(|float| float.fract() == 0.0 && (0.0..LARGEST_EXACT_FLOAT).contains(float))
        .map(|float| float as u64);
    number.as_u64().or(from_float)?.try_into().ok()
}

/// Reads a number from JSON, whether or not it is in quotes.
fn number(value: &Value) -> Option<serde_json::Number> {
    match value {
        Value::String(text) => text.trim().parse().ok(),
        other => other.as_number().cloned(),
    }
}

/// [`whole_number`], for serde's `deserialize_with`.
fn deserialize_whole<'de, D: Deserializer<'de>, T: TryFrom<u64>>(deserializer: D) -> Result<T, D::Error> {
    let value = Value::deserialize(deserializer)?;
    whole_number(&value).ok_or_else(|| D::Error::custom(format!("{value} is not a count")))
}

/// A table that can be pasted into Markdown.
fn table<'a>(header: impl IntoIterator<Item = &'a str>, rows: impl Iterator<Item = impl Into<Row>>) -> Table {
    let mut table = Table::new();
    table.load_style(presets::ASCII_MARKDOWN).set_header(header).add_rows(rows);
    for column in table.column_iter_mut() {
        column.set_cell_alignment(CellAlignment::Right);
    }
    table
}

/// Formats a number with about three significant digits.
fn figure(value: f64) -> String {
    let decimals = [100.0, 10.0].into_iter().filter(|&limit| value < limit).count();
    format!("{value:.decimals$}")
}

fn write_file(path: &Path, text: &str) -> Result<()> {
    std::fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
}
