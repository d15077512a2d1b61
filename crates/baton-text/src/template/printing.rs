//! Values as text, the way Python's `str` and `repr` write them.

use std::fmt::Write as _;

use minijinja::value::ValueKind;
use minijinja::{Error, ErrorKind, State, Value};

use super::MAX_DEPTH;
use crate::guards::{self, GUARD};

/// Python's `str`.
pub(super) fn to_text(state: &State, value: &Value) -> Result<Value, Error> {
    match value.kind() {
        ValueKind::String => Ok(value.clone()),
        ValueKind::Undefined => Ok("".into()),
        _ => {
            let mut text = String::new();
            write_repr(state, value, 0, &mut text)?;
            Ok(text.into())
        }
    }
}

/// Python's `repr` of a float.
pub(super) fn float_repr(float: f64) -> String {
    // Rust's debug form turns to an exponent at the same sizes, but writes it without a sign or padding.
    let text = format!("{float:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

fn write_repr(state: &State, value: &Value, depth: usize, text: &mut String) -> Result<(), Error> {
    state.consume_fuel(1 + value.as_str().map_or(0, str::len) as u64 / 64)?;
    match value.kind() {
        ValueKind::String => write_string(value.as_str().unwrap_or_default(), text),
        ValueKind::Number if !value.is_integer() => text.push_str(&float_repr(f64::try_from(value.clone())?)),
        ValueKind::Undefined => text.push_str("Undefined"),
        ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => write_container(state, value, depth, text)?,
        _ => text.push_str(&value.to_string()),
    }
    Ok(())
}

fn write_container(state: &State, value: &Value, depth: usize, text: &mut String) -> Result<(), Error> {
    if depth == MAX_DEPTH {
        return Err(Error::new(ErrorKind::InvalidOperation, "a value is nested too deeply to print"));
    }
    let is_map = value.kind() == ValueKind::Map;
    let [open, close] = match value.len() {
        _ if is_map => ["{", "}"],
        Some(1) if value.is_tuple() => ["(", ",)"],
        _ if value.is_tuple() => ["(", ")"],
        _ => ["[", "]"],
    };
    text.push_str(open);
    for (index, item) in value.try_iter()?.enumerate() {
        if index > 0 {
            text.push_str(", ");
        }
        write_repr(state, &item, depth + 1, text)?;
        if is_map {
            text.push_str(": ");
            write_repr(state, &value.get_item(&item)?, depth + 1, text)?;
        }
    }
    text.push_str(close);
    Ok(())
}

fn write_string(guarded: &str, text: &mut String) {
    let quote = if guarded.contains('\'') && !guarded.contains('"') { '"' } else { '\'' };
    text.push(quote);
    for (c, is_guarded) in guards::characters(guarded) {
        match c {
            '\n' => text.push_str("\\n"),
            '\r' => text.push_str("\\r"),
            '\t' => text.push_str("\\t"),
            _ if c == quote || c == '\\' => text.extend(['\\', c]),
            _ if is_printable(c) && is_guarded => text.extend([GUARD, c]),
            _ if is_printable(c) => text.push(c),
            _ => {
                let _ = match u32::from(c) {
                    code @ ..=0xff => write!(text, "\\x{code:02x}"),
                    code @ ..=0xffff => write!(text, "\\u{code:04x}"),
                    code => write!(text, "\\U{code:08x}"),
                };
            }
        }
    }
    text.push(quote);
}

/// Rust escapes the same characters as Python, and also a combining mark that starts a string.
fn is_printable(c: char) -> bool {
    if c.is_ascii() { !c.is_ascii_control() } else { format!("a{c}").escape_debug().count() == 2 }
}
