//! Writes the grammar of a turn that must make calls, or that may make them instead of answering.

use baton_text::Tokenizer;

use super::lark::{self, text};
use super::parts::Part;

/// The Lark of a turn's calls, in pieces. It may refer to the rule `call`, which is any one of `options`.
#[derive(Default)]
pub(super) struct Calls {
    /// What usually comes before the first call.
    pub(super) opening: String,
    /// Every way in which a tag can open the calls in the middle of text.
    pub(super) tagged_openings: Vec<Opening>,
    /// How an answer can be calls with no tag before them.
    pub(super) bare: Option<Bare>,
    pub(super) options: Vec<Call>,
    /// What follows the first call.
    pub(super) rest: String,
    pub(super) definitions: String,
    pub(super) parts: Vec<Part>,
}

pub(super) struct Opening {
    pub(super) tag: &'static str,
    /// The Lark between the tag and the first call.
    pub(super) then: String,
}

#[derive(Clone, Copy)]
pub(super) enum Bare {
    /// `{"name": "f", …`
    Object,
    /// `[{"name": "f", …`
    JsonList,
    /// `[f(…`
    PythonList,
}

/// A call of one tool, from its name to the end of its arguments.
pub(super) struct Call {
    pub(super) name: String,
    /// The text that it starts with.
    pub(super) start: String,
    /// The Lark of what follows that text.
    pub(super) rest: String,
}

impl Call {
    /// `{"name": "f", "arguments": …}`, with `key` in place of `arguments`.
    pub(super) fn object(name: &str, key: &str, arguments: &str) -> Self {
        let start = format!("{{\"name\": {}, \"{key}\": ", text(name));
        Self { name: name.into(), start, rest: format!("{arguments} \"}}\"") }
    }
}

const SPACE: &str = r"/[\x20\t\r\n]*/";

impl Calls {
    pub(super) fn required(&self) -> String {
        format!("start: {} call {}\n{}", self.opening, self.rest, self.rules())
    }

    /// Calls, or else the answer that the Lark `answer` describes.
    pub(super) fn or_answer(&self, answer: &str) -> String {
        format!("start: {answer} | {} call {}\n{}", self.opening, self.rest, self.rules())
    }

    /// The grammar of free text that turns into calls wherever the output's parser would see a call begin.
    ///
    /// The lexer never backs up. So the start of a call is one terminal with the text before it, and `TEXT`
    /// cannot run past that start.
    pub(super) fn after_text(&self, tokenizer: &Tokenizer) -> String {
        let mut ways = vec!["TEXT".to_owned()];
        let mut terminals = Vec::new();
        let mut not_text = Vec::new();
        for (index, Opening { tag, then }) in self.tagged_openings.iter().enumerate() {
            let (spelled, token) = lark::split_at_token(tag, tokenizer);
            terminals.push(format!("LEAD{index}: TEXT {}\n", text(spelled)));
            ways.push(format!("LEAD{index} {token} {then} call {}", self.rest));
            not_text.push(lark::containing(tag));
        }
        if let Some(bare) = self.bare {
            for (index, call) in self.options.iter().enumerate() {
                terminals.push(format!("BARE{index}: {}\n", bare.start_of(call)));
                ways.push(format!("BARE{index} {} {}", call.rest, self.rest));
                not_text.push(bare.read_as(call));
            }
        }
        format!(
            "start: {}\nTEXT: {}\n{}{}",
            ways.join(" | "),
            lark::text_but(&not_text),
            terminals.concat(),
            self.rules()
        )
    }

    fn rules(&self) -> String {
        let options = self.options.iter().map(|call| format!("{} {}", text(&call.start), call.rest));
        format!("call: {}\n{}", options.collect::<Vec<_>>().join(" | "), self.definitions)
    }
}

impl Bare {
    /// The terminal from the start of the answer to where [`Call::rest`] goes on.
    fn start_of(self, call: &Call) -> String {
        let name = text(&text(&call.name));
        let object = format!(
            r#""{{" {SPACE} ("\"type\": \"function\"," {SPACE})? "\"name\":" {SPACE} {name} "," {SPACE} ("\"parameters\": " | "\"arguments\": ")"#
        );
        match self {
            Self::Object => format!("{SPACE} {object}"),
            Self::JsonList => format!(r#"{SPACE} "[" {SPACE} {object}"#),
            Self::PythonList => format!(r#"{SPACE} "[" {SPACE} {}"#, text(&call.start)),
        }
    }

    /// A terminal for every answer that the output's parser would take for this call, however it is laid out.
    fn read_as(self, call: &Call) -> String {
        let names_it = format!(r#""{{" /(?s:.*)/ "\"name\"" /\s*:\s*/ {}"#, text(&text(&call.name)));
        match self {
            Self::Object => format!(r"/\s*/ {names_it} /(?s:.*)/"),
            Self::JsonList => format!(r"/\s*\[\s*/ {names_it} /(?s:.*)/"),
            Self::PythonList => format!(r"/\s*\[\s*/ {} /\s*\((?s:.*)/", text(&call.name)),
        }
    }
}
