//! Reads the JSON of a tool call as it streams.

use std::sync::Arc;

use super::writer::DeltaWriter;

/// What a parser did with one character.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Parsed {
    /// The character was taken, and the value goes on.
    More,
    /// The character was taken, and ended the value.
    Last,
    /// The character is not part of the value, and was not taken.
    Rejected,
}

/// Finds the end of one JSON value, without validating it.
#[derive(Clone, Default)]
pub(super) struct ValueEnd {
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl ValueEnd {
    pub(super) fn is_in_string(&self) -> bool {
        self.in_string
    }

    pub(super) fn step(&mut self, c: char) -> Parsed {
        if self.in_string {
            self.in_string = self.escaped || c != '"';
            self.escaped = !self.escaped && c == '\\';
        } else {
            match c {
                '"' => self.in_string = true,
                '{' | '[' => self.depth += 1,
                '}' | ']' | ',' if self.depth == 0 => return Parsed::Rejected,
                '}' | ']' => self.depth -= 1,
                // This starts the closing tag of a call that left a brace open.
                '<' => return Parsed::Rejected,
                _ => return Parsed::More,
            }
        }
        if self.depth == 0 && !self.in_string { Parsed::Last } else { Parsed::More }
    }
}

/// Reads `{"name": …, "arguments": {…}}`, with its keys in any order.
#[derive(Clone)]
pub(super) struct CallObject {
    /// Set if no tag announced the object. It then counts as a call only if it has the usual keys and one of these
    /// names.
    known_names: Option<Arc<[String]>>,
    expects: Expects,
    key: String,
    /// The key or value being read. It stays empty while arguments are streamed.
    piece: String,
    piece_end: ValueEnd,
    /// Arguments that cannot be released yet, because they came before the name or as a string.
    early_arguments: String,
    is_named: bool,
    has_arguments: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Expects {
    Brace,
    Key,
    RestOfKey,
    Colon,
    Value,
    RestOfValue,
    RestOfArguments,
    Comma,
}

impl CallObject {
    pub(super) fn new(known_names: Option<Arc<[String]>>) -> Self {
        Self {
            known_names,
            expects: Expects::Brace,
            key: String::new(),
            piece: String::new(),
            piece_end: ValueEnd::default(),
            early_arguments: String::new(),
            is_named: false,
            has_arguments: false,
        }
    }

    /// Whether the name has been read, and so the call has been opened.
    pub(super) fn is_named(&self) -> bool {
        self.is_named
    }

    pub(super) fn step(&mut self, c: char, out: &mut DeltaWriter) -> Parsed {
        match (self.expects, c) {
            (Expects::RestOfKey | Expects::RestOfValue | Expects::RestOfArguments, _) => {
                return self.continue_piece(c, out);
            }
            _ if c.is_whitespace() => {}
            (Expects::Brace, '{') | (Expects::Comma, ',') => self.expects = Expects::Key,
            (Expects::Key | Expects::Comma, '}') if self.is_named => return Parsed::Last,
            (Expects::Colon, ':') => self.expects = Expects::Value,
            (Expects::Key, '"') => return self.start_piece(Expects::RestOfKey, c, out),
            (Expects::Value, '{') if self.is_named && self.wants_arguments() => {
                self.has_arguments = true;
                return self.start_piece(Expects::RestOfArguments, c, out);
            }
            (Expects::Value, _) => return self.start_piece(Expects::RestOfValue, c, out),
            _ => return Parsed::Rejected,
        }
        Parsed::More
    }

    fn wants_arguments(&self) -> bool {
        !self.has_arguments && matches!(self.key.as_str(), "arguments" | "parameters")
    }

    fn start_piece(&mut self, expects: Expects, c: char, out: &mut DeltaWriter) -> Parsed {
        self.expects = expects;
        self.piece_end = ValueEnd::default();
        self.piece.clear();
        self.continue_piece(c, out)
    }

    fn continue_piece(&mut self, c: char, out: &mut DeltaWriter) -> Parsed {
        let step = self.piece_end.step(c);
        match (step, self.expects) {
            (Parsed::Rejected, _) => {
                // A number or `null` ends only at what follows it.
                self.expects = Expects::Comma;
                return self.step(c, out);
            }
            (_, Expects::RestOfArguments) => out.arguments([c]),
            _ => self.piece.push(c),
        }
        if step == Parsed::Last && !self.finish_piece(out) { Parsed::Rejected } else { Parsed::More }
    }

    /// Handles a key or value that has ended. Returns false if it shows that the object is not a call.
    fn finish_piece(&mut self, out: &mut DeltaWriter) -> bool {
        let string = serde_json::from_str::<String>(&self.piece).ok();
        if self.expects == Expects::RestOfKey {
            self.key = string.unwrap_or_default();
            self.expects = Expects::Colon;
            let is_usual = matches!(self.key.as_str(), "name" | "arguments" | "parameters" | "type");
            return is_usual || self.is_named || self.known_names.is_none();
        }
        self.expects = Expects::Comma;
        if self.wants_arguments() {
            // Some models write the arguments as a string that holds JSON.
            self.early_arguments = string.unwrap_or_else(|| self.piece.clone());
            self.has_arguments = true;
        } else if self.key == "name" && !self.is_named {
            let is_known = |name: &String| self.known_names.as_ref().is_none_or(|known| known.contains(name));
            let Some(name) = string.filter(|name| !name.is_empty() && is_known(name)) else { return false };
            out.open_call(&name);
            self.is_named = true;
        }
        if self.is_named {
            out.arguments(self.early_arguments.drain(..));
        }
        true
    }
}
