//! Turns a value into JSON as it streams, whether it is written as JSON, as Python or as Gemma 4 writes it.

use std::fmt::Write as _;

use super::json_call::Parsed;

#[derive(Clone, Default)]
pub(super) struct Literal {
    /// The open containers, innermost last.
    containers: Vec<Container>,
    expects: Expects,
    /// A comma is written only once another item follows it, as JSON allows none at the end.
    owes_comma: bool,
    /// The key, number or keyword being read.
    word: String,
    string: Option<Quoted>,
    /// Whether a bare word was read as a string, because it is neither a number nor a keyword.
    has_guessed: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Container {
    Array,
    Object,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Expects {
    Key,
    Colon,
    #[default]
    Value,
    Comma,
}

/// The string being read.
#[derive(Clone)]
enum Quoted {
    /// Between Gemma's quote tags, where nothing is escaped.
    ByTags,
    ByQuotes(PythonString),
}

impl Literal {
    /// Reads keyword arguments, from just after their opening bracket.
    pub(super) fn arguments(json: &mut String) -> Self {
        let mut literal = Self::default();
        literal.open(Container::Object, json);
        literal
    }

    /// Converts a whole value to JSON. With `is_strict`, a bare word is refused instead of being read as a string.
    pub(super) fn convert(text: &str, is_strict: bool) -> Option<String> {
        let mut literal = Self::default();
        let mut json = String::new();
        let mut rest = text.trim().chars();
        let mut step = Parsed::More;
        while step == Parsed::More {
            let Some(c) = rest.next() else { break };
            step = literal.step(c, &mut json);
        }
        if step == Parsed::More && literal.containers.is_empty() {
            // A word, or an empty string, ends only at what follows it.
            literal.step(',', &mut json);
        }
        let is_whole = literal.containers.is_empty() && literal.expects == Expects::Comma;
        let is_all = step != Parsed::Rejected && rest.next().is_none();
        (is_whole && is_all && !(is_strict && literal.has_guessed)).then_some(json)
    }

    pub(super) fn is_in_string(&self) -> bool {
        self.string.is_some()
    }

    /// Whether Gemma's quote tag would open or close a string here.
    pub(super) fn takes_quote_tag(&self) -> bool {
        match self.string {
            Some(Quoted::ByTags) => true,
            Some(Quoted::ByQuotes(_)) => false,
            None => self.is_before_item(),
        }
    }

    pub(super) fn quote_tag(&mut self, json: &mut String) {
        if self.string.is_some() {
            self.close_string(json);
        } else {
            self.open_string(Quoted::ByTags, json);
        }
    }

    pub(super) fn step(&mut self, c: char, json: &mut String) -> Parsed {
        match &mut self.string {
            None => return self.step_outside_string(c, json),
            Some(Quoted::ByTags) => push_escaped(c, json),
            Some(Quoted::ByQuotes(string)) => match string.step(c, json) {
                Parsed::More => {}
                Parsed::Last => {
                    self.close_string(json);
                    return self.step_after_value();
                }
                Parsed::Rejected => {
                    self.close_string(json);
                    return self.step_outside_string(c, json);
                }
            },
        }
        Parsed::More
    }

    fn step_outside_string(&mut self, c: char, json: &mut String) -> Parsed {
        let container = self.containers.last().copied();
        match (c, self.expects) {
            ('"' | '\'', _) if self.is_before_item() => {
                self.open_string(Quoted::ByQuotes(PythonString::new(c)), json);
            }
            ('{', Expects::Value) if self.word.is_empty() => self.open(Container::Object, json),
            ('[' | '(', Expects::Value) if self.word.is_empty() => self.open(Container::Array, json),
            (':' | '=', Expects::Key | Expects::Colon) => {
                self.finish_word(json);
                if self.expects != Expects::Colon {
                    return Parsed::Rejected;
                }
                json.push_str(": ");
                self.expects = Expects::Value;
            }
            (',', Expects::Value | Expects::Comma) => {
                self.finish_word(json);
                let Some(container) = container.filter(|_| self.expects == Expects::Comma) else {
                    return Parsed::Rejected;
                };
                self.owes_comma = true;
                self.expects = container.first();
            }
            ('}' | ']' | ')', _) => {
                self.finish_word(json);
                let may_close =
                    |open: &Container| self.expects == Expects::Comma || self.expects == open.first();
                let Some(container) = container.filter(may_close) else { return Parsed::Rejected };
                json.push(if container == Container::Object { '}' } else { ']' });
                self.containers.pop();
                self.expects = Expects::Comma;
                self.owes_comma = false;
                return self.step_after_value();
            }
            _ if c.is_whitespace() && self.word.is_empty() => {}
            (_, Expects::Key | Expects::Value) => self.word.push(c),
            _ => return Parsed::Rejected,
        }
        Parsed::More
    }

    fn step_after_value(&self) -> Parsed {
        if self.containers.is_empty() { Parsed::Last } else { Parsed::More }
    }

    fn is_before_item(&self) -> bool {
        self.word.is_empty() && matches!(self.expects, Expects::Key | Expects::Value)
    }

    fn start_item(&mut self, json: &mut String) {
        if std::mem::take(&mut self.owes_comma) {
            json.push_str(", ");
        }
    }

    fn finish_item(&mut self) {
        self.expects = if self.expects == Expects::Key { Expects::Colon } else { Expects::Comma };
    }

    fn open(&mut self, container: Container, json: &mut String) {
        self.start_item(json);
        json.push(if container == Container::Object { '{' } else { '[' });
        self.containers.push(container);
        self.expects = container.first();
    }

    fn open_string(&mut self, string: Quoted, json: &mut String) {
        self.start_item(json);
        json.push('"');
        self.string = Some(string);
    }

    fn close_string(&mut self, json: &mut String) {
        json.push('"');
        self.string = None;
        self.finish_item();
    }

    fn finish_word(&mut self, json: &mut String) {
        let word = std::mem::take(&mut self.word);
        let word = word.trim_end();
        if word.is_empty() {
            return;
        }
        self.start_item(json);
        match scalar(word).filter(|_| self.expects == Expects::Value) {
            Some(scalar) => json.push_str(&scalar),
            None => {
                self.has_guessed = true;
                push_string(word, json);
            }
        }
        self.finish_item();
    }
}

impl Container {
    /// What each item of the container starts with.
    fn first(self) -> Expects {
        if self == Self::Object { Expects::Key } else { Expects::Value }
    }
}

/// A keyword or a number, as JSON.
fn scalar(word: &str) -> Option<String> {
    match word {
        "true" | "True" => Some("true".into()),
        "false" | "False" => Some("false".into()),
        "null" | "None" => Some("null".into()),
        _ if !word.contains(|c: char| c.is_ascii_digit()) => None,
        _ => {
            let number: f64 = word.parse().ok()?;
            // JSON does not allow `.5` or `+1`, so those are rewritten. A number that is valid JSON keeps its digits.
            let is_json = number.is_infinite() || serde_json::from_str::<serde_json::Number>(word).is_ok();
            Some(if is_json { word.into() } else { number.to_string() })
        }
    }
}

/// A string in single, double or triple quotes, from just after its first quote.
#[derive(Clone)]
struct PythonString {
    quote: char,
    is_triple: bool,
    is_empty: bool,
    /// How many quotes have just been read, and may yet end the string.
    quotes: usize,
    /// What has been read of an escape sequence, from its backslash on.
    escape: String,
}

impl PythonString {
    fn new(quote: char) -> Self {
        Self { quote, is_triple: false, is_empty: true, quotes: 0, escape: String::new() }
    }

    fn step(&mut self, c: char, json: &mut String) -> Parsed {
        if !self.escape.is_empty() {
            return self.continue_escape(c, json);
        }
        if c == self.quote {
            self.quotes += 1;
            match (self.is_triple, self.is_empty, self.quotes) {
                (true, _, 3) | (false, false, _) => return Parsed::Last,
                (false, true, 2) => (self.is_triple, self.quotes) = (true, 0),
                _ => {}
            }
            return Parsed::More;
        }
        if self.quotes > 0 && !self.is_triple {
            // Two quotes and no third were an empty string.
            return Parsed::Rejected;
        }
        for _ in 0..std::mem::take(&mut self.quotes) {
            push_escaped(self.quote, json);
        }
        self.is_empty = false;
        if c == '\\' {
            self.escape.push(c);
        } else {
            push_escaped(c, json);
        }
        Parsed::More
    }

    fn continue_escape(&mut self, c: char, json: &mut String) -> Parsed {
        let is_valid = match self.escape.len() {
            1 => "\"'\\/bfnrtuUx\n".contains(c),
            _ => c.is_ascii_hexdigit(),
        };
        if !is_valid {
            // Python keeps an unknown escape as it is written.
            self.escape.drain(..).for_each(|c| push_escaped(c, json));
            return self.step(c, json);
        }
        self.escape.push(c);
        match (self.escape.as_bytes()[1], self.escape.len()) {
            (b'x', 4) | (b'U', 10) => {
                let code = u32::from_str_radix(&self.escape[2..], 16).ok();
                push_escaped(code.and_then(char::from_u32).unwrap_or(char::REPLACEMENT_CHARACTER), json);
            }
            (b'u', ..6) | (b'x' | b'U', _) => return Parsed::More,
            (b'\'', _) => json.push('\''),
            (b'\n', _) => {}
            _ => json.push_str(&self.escape),
        }
        self.escape.clear();
        Parsed::More
    }
}

/// Adds text as a JSON string.
pub(super) fn push_string(text: &str, json: &mut String) {
    json.push('"');
    text.chars().for_each(|c| push_escaped(c, json));
    json.push('"');
}

/// Adds a character to a JSON string.
pub(super) fn push_escaped(c: char, json: &mut String) {
    match c {
        '"' | '\\' => json.extend(['\\', c]),
        '\n' => json.push_str("\\n"),
        '\r' => json.push_str("\\r"),
        '\t' => json.push_str("\\t"),
        ..' ' => {
            let _ = write!(json, "\\u{:04x}", u32::from(c));
        }
        _ => json.push(c),
    }
}
