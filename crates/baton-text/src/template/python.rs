//! Python's behaviour where minijinja's differs, and string methods that work on guarded text.

use std::sync::Arc;

use minijinja::value::{Kwargs, Rest, ValueKind, ValueOrKwargs, from_args};
use minijinja::{Environment, Error, ErrorKind, Output, State, Value};
use minijinja_contrib::pycompat;

use super::MAX_INDENT;
use super::printing::to_text;
use crate::guards::{self, ControlTokens, GUARD};

/// Where Python's `splitlines` splits.
const LINE_ENDS: [char; 10] =
    ['\n', '\r', '\u{b}', '\u{c}', '\u{1c}', '\u{1d}', '\u{1e}', '\u{85}', '\u{2028}', '\u{2029}'];

pub(super) fn install(environment: &mut Environment<'static>, controls: &Arc<ControlTokens>) {
    let shared = Arc::clone(controls);
    environment.set_unknown_method_callback(move |state, value, name, args| {
        method(&shared, state, value, name, args)
    });
    let shared = Arc::clone(controls);
    environment.add_filter(
        "replace",
        move |state: &mut State, text: Value, old: Value, new: Value, count: Option<Value>| {
            let args: Vec<Value> =
                [old.to_string().into(), new.to_string().into()].into_iter().chain(count).collect();
            let text = to_text(state, &text)?;
            method(&shared, state, &text, "replace", &args)
        },
    );
    environment.add_filter("trim", |state: &State, text: Value, chars: Option<&str>| {
        to_text(state, &text).map(|text| strip(text.as_str().unwrap_or_default(), "strip", chars))
    });
    environment.add_test("iterable", is_collection);
    environment.add_test("sequence", is_collection);
    environment.add_filter("string", |state: &State, value: Value| to_text(state, &value));
    environment.add_filter("format", format);
    environment.add_filter("indent", indent);
    environment.add_filter("join", join);
    environment.set_formatter(|output: &mut Output, state: &mut State, value: &Value| {
        let text = to_text(state, value)?;
        minijinja::escape_formatter(output, state, &text)
    });
}

/// minijinja's `format`, with lists and objects printed as Python prints them.
fn format(state: &mut State, args: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    let mut args = args.into_values();
    for arg in args.iter_mut().filter(|arg| is_collection(arg) && !arg.is_kwargs()) {
        *arg = to_text(state, arg)?;
    }
    let (pattern, values): (&Value, Rest<ValueOrKwargs>) = from_args(&args)?;
    minijinja::filters::format(state, pattern, values)
}

/// Jinja's `indent`, which keeps a final line feed and also takes a string as its width.
fn indent(state: &State, text: &str, args: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let args = args.into_values();
    let (width, first, blank, named): (Option<Value>, Option<Value>, Option<Value>, Kwargs) =
        from_args(&args)?;
    let prefix = match width.or(named.get("width")?) {
        Some(width) if width.kind() == ValueKind::String => width.to_string(),
        Some(width) => " ".repeat(width.as_usize().unwrap_or(0).min(16 * MAX_INDENT)),
        None => "    ".into(),
    };
    let indents_first = first.or(named.get("first")?).is_some_and(|flag| flag.is_true());
    let indents_blank = blank.or(named.get("blank")?).is_some_and(|flag| flag.is_true());
    named.assert_all_used()?;

    let mut indented = String::new();
    for (index, line) in
        (text.to_owned() + "\n").replace("\r\n", "\n").split_terminator(LINE_ENDS).enumerate()
    {
        state.consume_fuel(1 + (prefix.len() + line.len()) as u64 / 64)?;
        if index > 0 {
            indented.push('\n');
        }
        let is_indented = if index == 0 { indents_first } else { indents_blank || !line.is_empty() };
        if is_indented {
            indented.push_str(&prefix);
        }
        indented.push_str(line);
    }
    Ok(indented)
}

/// Jinja's `join`, with each item printed as Python prints it.
fn join(state: &mut State, items: Value, args: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let args = args.into_values();
    let (separator, attribute, named): (Option<Value>, Option<Value>, Kwargs) = from_args(&args)?;
    let separator = separator.or(named.get("d")?).unwrap_or_default().to_string();
    let items = match attribute.or(named.get("attribute")?) {
        Some(attribute) => {
            state.apply_filter("map", &[items, Kwargs::from_iter([("attribute", attribute)]).into()])?
        }
        None => items,
    };
    named.assert_all_used()?;

    let mut texts = Vec::new();
    for item in items.try_iter()? {
        let text = to_text(state, &item)?.to_string();
        state.consume_fuel(1 + (separator.len() + text.len()) as u64 / 64)?;
        texts.push(text);
    }
    Ok(texts.join(&separator))
}

fn is_collection(value: &Value) -> bool {
    use ValueKind::{Iterable, Map, Seq, String, Undefined};
    matches!(value.kind(), String | Seq | Map | Iterable | Undefined)
}

fn method(
    controls: &ControlTokens,
    state: &mut State,
    value: &Value,
    name: &str,
    args: &[Value],
) -> Result<Value, Error> {
    let Some(text) = value.as_str() else {
        return pycompat::unknown_method_callback(state, value, name, args);
    };
    if matches!(name, "strip" | "lstrip" | "rstrip") {
        let (chars,) = from_args(args)?;
        return Ok(strip(text, name, chars).into());
    }

    // In guarded text, the string to search for needs guards too, so that `content.split("</think>")` finds the
    // caller's tag.
    let mut args = args.to_vec();
    if let Some(needle) =
        args.first_mut().filter(|_| text.contains(GUARD) && !matches!(name, "join" | "format"))
    {
        let as_in_text = |needle: Value| match needle.as_str().map(|needle| controls.guard(needle)) {
            Some(guarded) if text.contains(&*guarded) => guarded.as_ref().into(),
            _ => needle,
        };
        *needle = match needle.kind() {
            ValueKind::Seq => needle.try_iter()?.map(as_in_text).collect(),
            _ => as_in_text(needle.clone()),
        };
    }

    let needle = || from_args::<(&str,)>(&args).map(|(needle,)| needle);
    let list = |parts: Vec<&str>| parts.into_iter().map(Value::from).collect::<Value>();
    Ok(match name {
        "removeprefix" => text.strip_prefix(needle()?).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(needle()?).unwrap_or(text).into(),
        "partition" => {
            let needle = needle()?;
            list(text.split_once(needle).map_or(vec![text, "", ""], |(head, tail)| vec![head, needle, tail]))
        }
        "rpartition" => {
            let needle = needle()?;
            list(text.rsplit_once(needle).map_or(vec!["", "", text], |(head, tail)| vec![head, needle, tail]))
        }
        "rsplit" => {
            let (needle, limit): (&str, Option<i64>) = from_args(&args)?;
            let parts =
                limit.and_then(|limit| usize::try_from(limit).ok()).map_or(usize::MAX, |limit| limit + 1);
            let mut parts: Vec<&str> = text.rsplitn(parts, needle).collect();
            parts.reverse();
            list(parts)
        }
        "title" => {
            text.split_inclusive(|c: char| !c.is_alphabetic()).map(capitalized).collect::<String>().into()
        }
        "index" => match text.find(needle()?) {
            Some(at) => text[..at].chars().count().into(),
            None => return Err(Error::new(ErrorKind::InvalidOperation, "substring not found")),
        },
        _ => pycompat::unknown_method_callback(state, value, name, &args)?,
    })
}

fn capitalized(word: &str) -> String {
    let mut chars = word.chars();
    chars.next().into_iter().flat_map(char::to_uppercase).collect::<String>() + &chars.as_str().to_lowercase()
}

/// `strip`, `lstrip` or `rstrip`. A character's guard is removed along with the character.
fn strip(guarded: &str, name: &str, chars: Option<&str>) -> String {
    let goes = |c: char| match chars {
        Some(chars) => chars.contains(c),
        None => c.is_whitespace() || ('\u{1c}'..='\u{1f}').contains(&c),
    };
    let mut at = 0;
    let mut first_kept = None;
    let mut end_of_kept = 0;
    for (c, is_guarded) in guards::characters(guarded) {
        let end = at + c.len_utf8() + if is_guarded { GUARD.len_utf8() } else { 0 };
        if !goes(c) {
            first_kept.get_or_insert(at);
            end_of_kept = end;
        }
        at = end;
    }
    let Some(first_kept) = first_kept else { return String::new() };
    let start = if name == "rstrip" { 0 } else { first_kept };
    let end = if name == "lstrip" { guarded.len() } else { end_of_kept };
    guarded[start..end].to_owned()
}
