//! Reads a *run*, the consecutive tool calls of one turn, in any form of the [`CallForm`] table.

use std::collections::HashMap;
use std::sync::Arc;

use baton_core::ToolUse;

use super::json_call::{CallObject, Parsed, ValueEnd};
use super::literal::Literal;
use super::pairs::{Parameters, TaggedArguments};
use super::writer::DeltaWriter;
use crate::{Arguments, CallForm, Tag};

/// The request's tools, shared by the readers of all its choices.
#[derive(Default)]
pub(super) struct Tools {
    pub(super) names: Arc<[String]>,
    /// The types of each tool's arguments, by the tool's name. Empty unless the form writes values without quotes.
    parameters: HashMap<String, Arc<Parameters>>,
}

impl Tools {
    pub(super) fn new(tool_use: &ToolUse, form: Option<&CallForm>) -> Self {
        let needs_types = form.is_some_and(|form| matches!(form.arguments, Arguments::Tagged(_)));
        let typed = tool_use.tools.iter().filter(|_| needs_types);
        Self {
            names: tool_use.tools.iter().map(|tool| tool.name.clone()).collect(),
            parameters: typed
                .map(|tool| (tool.name.clone(), Parameters::of(tool, tool_use.has_grammar()).into()))
                .collect(),
        }
    }

    /// About how much memory the types take.
    pub(super) fn bytes(&self) -> usize {
        self.parameters.values().map(|parameters| parameters.bytes()).sum()
    }

    pub(super) fn may_be_in_name(&self, c: char) -> bool {
        c.is_alphanumeric() || "_-.".contains(c) || self.names.iter().any(|name| name.contains(c))
    }
}

/// What a [`CallRun`] did with a character or a tag.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Progress {
    Taken,
    /// The input was taken, and ended the run.
    Finished,
    /// The run only changed state, and must be given the same character or tag again.
    Again,
    /// The input is not part of a call. Both it and [`CallRun::undecided`] are ordinary text.
    Rejected,
}

#[derive(Clone)]
pub(super) struct CallRun {
    form: &'static CallForm,
    tools: Arc<Tools>,
    state: State,
    /// Whether the next call must name one of the request's tools. That holds for the first call of a run that no tag
    /// opened.
    needs_known_name: bool,
    /// Held-back text that may be the start of a call, but has no name yet. It is released as text if no name follows.
    pub(super) undecided: String,
}

#[derive(Clone)]
enum State {
    /// Among the tags before, between and after calls.
    Outside,
    /// In a name, or in the whitespace after it.
    Name(String),
    /// In `{"name": …, "arguments": …}`.
    Object(CallObject),
    BeforeJson,
    Json(ValueEnd),
    Literal(Literal),
    TaggedArguments(TaggedArguments),
}

impl CallRun {
    /// Starts before the tag that opens the run, or before the `[` of a bare list.
    pub(super) fn new(form: &'static CallForm, tools: &Arc<Tools>, is_bare: bool) -> Self {
        let tools = Arc::clone(tools);
        Self { form, tools, state: State::Outside, needs_known_name: is_bare, undecided: String::new() }
    }

    /// Every tag that can ever mean something in this form.
    pub(super) fn tags(form: &'static CallForm) -> Vec<Tag> {
        let mut pieces = [form.openers, form.after_name].concat();
        pieces.extend(frame(form));
        match form.arguments {
            Arguments::Tagged(pair) => {
                pieces.extend([pair.before_key, pair.after_value].iter().chain(pair.after_key));
            }
            Arguments::Gemma => pieces.push(Tag::QUOTE.spelling()),
            Arguments::NamedJson | Arguments::Json | Arguments::Python => {}
        }
        pieces.retain(|piece| !piece.trim().is_empty());
        pieces.sort_unstable();
        pieces.dedup();
        pieces.into_iter().map(Tag).collect()
    }

    /// Whether a call is being read, or may be about to begin.
    pub(super) fn is_in_call(&self) -> bool {
        !matches!(self.state, State::Outside) || !self.undecided.is_empty()
    }

    pub(super) fn recognizes(&self, tag: Tag) -> bool {
        let form = self.form;
        // Closing pieces that do not start with `<`, such as `]`, also occur within arguments.
        let ends_call = tag.0.starts_with('<') && self.is_closing(tag);
        match &self.state {
            State::Outside => frame(form).any(|piece| piece == tag.0),
            State::Name(name) if name.is_empty() => false,
            State::Name(_) => match form.arguments {
                Arguments::Tagged(pair) if tag.0 == pair.before_key || ends_call => true,
                _ => form.after_name.contains(&tag.0),
            },
            State::Object(_) => false,
            State::BeforeJson => ends_call,
            State::Json(end) => ends_call && !end.is_in_string(),
            State::Literal(literal) if tag == Tag::QUOTE => literal.takes_quote_tag(),
            State::Literal(literal) => ends_call && !literal.is_in_string(),
            State::TaggedArguments(pairs) => pairs.recognizes(tag) || ends_call && pairs.is_between_pairs(),
        }
    }

    fn is_closing(&self, Tag(tag): Tag) -> bool {
        self.form.after_arguments.contains(&tag) || self.form.close.contains(&tag)
    }

    /// Takes a tag that [`Self::recognizes`] accepts. `shown` is the text to release if the tag turns out to open nothing.
    pub(super) fn tag(&mut self, tag: Tag, shown: &str, out: &mut DeltaWriter) -> Progress {
        let mut json = String::new();
        match &mut self.state {
            State::Outside => return self.frame_tag(tag, shown),
            State::Name(_) => {
                self.open_call(out);
                return if self.form.after_name.contains(&tag.0) { Progress::Taken } else { Progress::Again };
            }
            State::Literal(literal) if tag == Tag::QUOTE => literal.quote_tag(&mut json),
            State::TaggedArguments(pairs) if pairs.recognizes(tag) => pairs.tag(tag, &mut json),
            _ => return self.close_call(out, Progress::Again),
        }
        out.arguments(json.chars());
        Progress::Taken
    }

    fn frame_tag(&mut self, tag: Tag, shown: &str) -> Progress {
        let form = self.form;
        if !self.is_closing(tag) && !form.between.contains(&tag.0) || !self.undecided.is_empty() {
            self.undecided.push_str(shown);
        }
        if form.before_name.last() == Some(&tag.0) {
            self.state = State::Name(String::new());
        }
        let is_last = form.close.last().or(form.after_arguments.last()) == Some(&tag.0);
        if is_last { Progress::Finished } else { Progress::Taken }
    }

    pub(super) fn character(&mut self, c: char, out: &mut DeltaWriter) -> Progress {
        let mut json = String::new();
        let step = match &mut self.state {
            State::Outside => return self.frame_character(c),
            State::Name(_) => return self.name_character(c, out),
            State::Object(object) => match (object.step(c, out), object.is_named()) {
                (Parsed::Rejected, false) => return Progress::Rejected,
                (_, false) => return self.hold(c),
                (step, true) => {
                    self.undecided.clear();
                    self.needs_known_name = false;
                    step
                }
            },
            State::BeforeJson if c == '{' => {
                self.state = State::Json(ValueEnd::default());
                return Progress::Again;
            }
            State::BeforeJson if c.is_whitespace() => Parsed::More,
            State::BeforeJson => Parsed::Rejected,
            State::Json(end) => {
                let step = end.step(c);
                if step != Parsed::Rejected {
                    json.push(c);
                }
                step
            }
            State::Literal(literal) => literal.step(c, &mut json),
            State::TaggedArguments(pairs) => match pairs.character(c, &mut json) {
                true => Parsed::More,
                false => Parsed::Rejected,
            },
        };
        out.arguments(json.chars());
        match step {
            Parsed::More => Progress::Taken,
            Parsed::Last => self.close_call(out, Progress::Taken),
            Parsed::Rejected => self.close_call(out, Progress::Again),
        }
    }

    fn frame_character(&mut self, c: char) -> Progress {
        self.state = match self.form.arguments {
            _ if c.is_whitespace() && self.undecided.is_empty() => return Progress::Taken,
            _ if c.is_whitespace() => return self.hold(c),
            Arguments::NamedJson if c == '{' => {
                State::Object(CallObject::new(self.needs_known_name.then(|| Arc::clone(&self.tools.names))))
            }
            Arguments::Python if self.tools.may_be_in_name(c) => State::Name(String::new()),
            _ => return Progress::Rejected,
        };
        Progress::Again
    }

    fn name_character(&mut self, c: char, out: &mut DeltaWriter) -> Progress {
        let State::Name(name) = &mut self.state else { return Progress::Rejected };
        let opens_arguments =
            matches!((self.form.arguments, c), (Arguments::Python, '(') | (Arguments::Gemma, '{'));
        if opens_arguments && !name.is_empty() {
            if self.needs_known_name && !self.tools.names.iter().any(|known| known == name.trim_end()) {
                return Progress::Rejected;
            }
            self.open_call(out);
            return Progress::Taken;
        }
        let continues_name = self.tools.may_be_in_name(c) || c == ':' && self.form.numbers_calls;
        if !c.is_whitespace() && (!continues_name || name.ends_with(char::is_whitespace)) {
            return Progress::Rejected;
        }
        if !name.is_empty() || !c.is_whitespace() {
            name.push(c);
        }
        self.hold(c)
    }

    fn hold(&mut self, c: char) -> Progress {
        self.undecided.push(c);
        Progress::Taken
    }

    /// Opens the call whose name has just ended.
    fn open_call(&mut self, out: &mut DeltaWriter) {
        let State::Name(written) = &self.state else { return };
        let written = written.trim_end();
        match numbered_name(written).filter(|_| self.form.numbers_calls) {
            // The written id is kept, because the model's template reads an earlier call's name from its id.
            Some(name) => out.open_call_with_id(name, written.into()),
            None => out.open_call(written),
        }
        let mut json = String::new();
        self.state = match self.form.arguments {
            Arguments::NamedJson | Arguments::Json => State::BeforeJson,
            Arguments::Python | Arguments::Gemma => State::Literal(Literal::arguments(&mut json)),
            Arguments::Tagged(pair) => State::TaggedArguments(TaggedArguments::new(
                pair,
                self.tools.parameters.get(written).cloned().unwrap_or_default(),
            )),
        };
        out.arguments(json.chars());
        self.undecided.clear();
        self.needs_known_name = false;
    }

    fn close_call(&mut self, out: &mut DeltaWriter, progress: Progress) -> Progress {
        if let State::TaggedArguments(pairs) = std::mem::replace(&mut self.state, State::Outside) {
            let mut json = String::new();
            pairs.finish(&mut json);
            out.arguments(json.chars());
        }
        out.close_call();
        progress
    }
}

/// The form's fixed pieces that stand outside names and arguments.
fn frame(form: &'static CallForm) -> impl Iterator<Item = &'static str> {
    let parts = [form.openers, form.open, form.before_name, form.after_arguments, form.between, form.close];
    parts.into_iter().flatten().copied()
}

/// The name in `functions.NAME:NUMBER`.
fn numbered_name(written: &str) -> Option<&str> {
    let (name, number) = written.rsplit_once(':')?;
    let name = name.strip_prefix("functions.").unwrap_or(name);
    (!name.is_empty() && number.bytes().all(|byte| byte.is_ascii_digit())).then_some(name)
}
