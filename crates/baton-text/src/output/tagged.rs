//! The reader of every format but Harmony: text, with reasoning between tags. It parses Hermes, Llama 3 and Mistral
//! calls itself, and leaves the other forms to a [`CallRun`].

use std::sync::Arc;

use baton_core::{Constraint, Generation, OutputFormat, ToolFormat};

use super::call_run::{CallRun, Progress, Tools};
use super::json_call::{CallObject, Parsed, ValueEnd};
use super::writer::DeltaWriter;
use super::{Phase, Reader};
use crate::{CallForm, ReasoningTags, Tag};

#[derive(Clone)]
pub(super) struct TaggedReader {
    state: State,
    reasoning: Option<ReasoningTags>,
    has_closed_reasoning: bool,
    /// [`ToolFormat::None`] if the request has no tools.
    tool_format: ToolFormat,
    /// Set for a form that a [`CallRun`] reads.
    form: Option<&'static CallForm>,
    tools: Arc<Tools>,
    /// Whether a schema constrains the answer to JSON. Inside its strings, a tag is only text.
    answer_is_json: bool,
    /// Whether the text has had anything but whitespace.
    has_text: bool,
    /// Held-back text that may be the start of a call, but has no name yet. It is released as text if no name follows.
    undecided: String,
}

#[derive(Clone)]
enum State {
    Text,
    /// At the start of reasoning, where its label may come.
    ReasoningLabel,
    Reasoning,
    Run(CallRun),
    /// In `{"name": …, "arguments": …}`.
    Object(CallObject),
    /// Just after `[TOOL_CALLS]`, where a list of objects or a bare name may follow.
    ListOrName,
    /// In the `name` of `[TOOL_CALLS]name[CALL_ID]id[ARGS]{…}`.
    Name(String),
    /// Between that name and its arguments.
    BeforeArguments,
    Arguments(ValueEnd),
    /// Among the separators and closing marks that follow a call.
    AfterCall,
}

impl TaggedReader {
    pub(super) fn new(
        format: OutputFormat,
        generation: &Generation,
        tools: Tools,
        prompt_closed_reasoning: bool,
    ) -> Self {
        let reasoning = ReasoningTags::of(format);
        let is_open = reasoning.is_some() && generation.reasoning_open;
        let tool_format = if generation.tools.is_some() { format.tools } else { ToolFormat::None };
        Self {
            state: if is_open { State::ReasoningLabel } else { State::Text },
            reasoning,
            has_closed_reasoning: !is_open && prompt_closed_reasoning,
            tool_format,
            form: CallForm::of(tool_format),
            tools: Arc::new(tools),
            answer_is_json: matches!(generation.constraint, Some(Constraint::JsonSchema(_))),
            has_text: false,
            undecided: String::new(),
        }
    }

    fn new_object(&self) -> State {
        State::Object(CallObject::new(
            (self.tool_format == ToolFormat::Llama3).then(|| Arc::clone(&self.tools.names)),
        ))
    }

    fn give_up_call(&mut self, out: &mut DeltaWriter) -> State {
        self.has_text |= !self.undecided.trim().is_empty();
        out.text.push_str(self.undecided.drain(..).as_str());
        State::Text
    }

    fn open_call(&mut self, name: &str, out: &mut DeltaWriter) -> State {
        self.undecided.clear();
        out.open_call(name);
        State::BeforeArguments
    }

    /// The state after `run` has reported `progress`.
    fn after_run(&mut self, mut run: CallRun, progress: Progress, out: &mut DeltaWriter) -> State {
        match progress {
            Progress::Taken | Progress::Again => State::Run(run),
            Progress::Finished if run.undecided.is_empty() => {
                // Only the very start of an answer can be a bare list of calls.
                self.has_text = true;
                State::AfterCall
            }
            Progress::Finished | Progress::Rejected => {
                self.undecided = std::mem::take(&mut run.undecided);
                self.give_up_call(out)
            }
        }
    }

    fn pass_tag(&mut self, mut run: CallRun, tag: Tag, shown: &str, out: &mut DeltaWriter) -> State {
        let mut progress = Progress::Again;
        while progress == Progress::Again {
            progress = run.tag(tag, shown, out);
        }
        self.after_run(run, progress, out)
    }

    /// Handles one character. Returns the next state, and whether the character was taken.
    fn advance(&mut self, state: State, c: char, out: &mut DeltaWriter) -> (State, bool) {
        match state {
            State::Text if c == '{' && self.tool_format == ToolFormat::Llama3 && !self.has_text => {
                (self.new_object(), false)
            }
            State::Text => {
                if let Some(form) =
                    self.form.filter(|form| form.allows_bare_list && c == '[' && !self.has_text)
                {
                    return (self.pass_tag(CallRun::new(form, &self.tools, true), Tag("["), "[", out), true);
                }
                self.has_text |= !c.is_whitespace();
                out.text.push(c);
                (state, true)
            }
            State::Run(mut run) => {
                let progress = run.character(c, out);
                (self.after_run(run, progress, out), progress == Progress::Taken)
            }
            State::ReasoningLabel => (State::Reasoning, false),
            State::Reasoning => {
                out.delta.reasoning.push(c);
                (state, true)
            }
            State::Object(mut object) => match (object.step(c, out), object.is_named()) {
                (Parsed::Rejected, false) => (self.give_up_call(out), false),
                (_, false) => self.hold(c, State::Object(object)),
                (step, true) => {
                    self.undecided.clear();
                    continue_call(step, State::Object(object), out)
                }
            },
            State::ListOrName => match c {
                '[' => self.hold(c, self.new_object()),
                '{' => (self.new_object(), false),
                _ if c.is_whitespace() => self.hold(c, state),
                _ => (State::Name(String::new()), false),
            },
            State::Name(name) if c == '{' => (self.open_call(&name, out), false),
            State::Name(mut name) if self.tools.may_be_in_name(c) => {
                name.push(c);
                self.hold(c, State::Name(name))
            }
            State::Name(_) => (self.give_up_call(out), false),
            State::BeforeArguments if c == '{' => (State::Arguments(ValueEnd::default()), false),
            State::BeforeArguments => (state, true),
            State::Arguments(mut end) => {
                let step = end.step(c);
                if step != Parsed::Rejected {
                    out.arguments([c]);
                }
                continue_call(step, State::Arguments(end), out)
            }
            State::AfterCall => match (self.tool_format, c) {
                (ToolFormat::Llama3 | ToolFormat::Mistral, '{') => (self.new_object(), false),
                (ToolFormat::Llama3, ';' | ',') | (ToolFormat::Mistral, ',' | ']') => (state, true),
                _ if c.is_whitespace() => (state, true),
                _ => (State::Text, false),
            },
        }
    }

    fn hold(&mut self, c: char, next: State) -> (State, bool) {
        self.undecided.push(c);
        (next, true)
    }
}

fn continue_call(step: Parsed, same: State, out: &mut DeltaWriter) -> (State, bool) {
    if step == Parsed::More {
        return (same, true);
    }
    out.close_call();
    (State::AfterCall, step == Parsed::Last)
}

impl Reader for TaggedReader {
    fn boxed_clone(&self) -> Box<dyn Reader> {
        Box::new(self.clone())
    }

    fn phase(&self) -> Phase {
        match &self.state {
            State::Text | State::AfterCall => Phase::Text,
            State::Run(run) if !run.is_in_call() => Phase::Text,
            State::ReasoningLabel | State::Reasoning => Phase::Reasoning,
            _ => Phase::ToolCall,
        }
    }

    fn tags(&self) -> Vec<Tag> {
        let mut tags = match self.tool_format {
            ToolFormat::Hermes => vec![Tag::TOOL_CALL, Tag::TOOL_CALL_END],
            ToolFormat::Llama3 => vec![Tag::PYTHON_TAG],
            ToolFormat::Mistral => vec![Tag::TOOL_CALLS, Tag::CALL_ID, Tag::ARGS],
            _ => self.form.map(CallRun::tags).unwrap_or_default(),
        };
        if let Some(reasoning) = self.reasoning {
            tags.extend(reasoning.pair().into_iter().chain(reasoning.label));
        }
        tags
    }

    fn recognizes(&self, tag: Tag) -> bool {
        let is = |part: fn(ReasoningTags) -> Option<Tag>| self.reasoning.and_then(part) == Some(tag);
        match (&self.state, self.form) {
            (State::Text, _) if self.answer_is_json && self.has_text => false,
            (State::Text, _) if is(|tags| Some(tags.open)) => !self.has_closed_reasoning,
            (State::ReasoningLabel, _) if is(|tags| tags.label) => true,
            (State::ReasoningLabel | State::Reasoning, _) => is(|tags| Some(tags.close)),
            (State::Run(run), _) => run.recognizes(tag),
            (State::Text | State::AfterCall, Some(form)) => form.openers.contains(&tag.spelling()),
            (State::AfterCall, None) if tag == Tag::TOOL_CALL_END => true,
            (State::Text | State::AfterCall, None) => Tag::opening_call(self.tool_format) == Some(tag),
            (State::Name(_), _) => matches!(tag, Tag::CALL_ID | Tag::ARGS),
            _ => false,
        }
    }

    fn tag(&mut self, tag: Tag, shown: &str, out: &mut DeltaWriter) {
        let [open, close] = self.reasoning.map_or([None; 2], |tags| tags.pair().map(Some));
        self.state = match (std::mem::replace(&mut self.state, State::Text), self.form) {
            (State::Name(name), _) => self.open_call(&name, out),
            (State::Run(run), _) => self.pass_tag(run, tag, shown, out),
            _ if open == Some(tag) => State::ReasoningLabel,
            _ if close == Some(tag) => {
                self.has_closed_reasoning = true;
                State::Text
            }
            (State::ReasoningLabel, _) => State::Reasoning,
            (_, Some(form)) => self.pass_tag(CallRun::new(form, &self.tools, false), tag, shown, out),
            _ if tag == Tag::TOOL_CALL_END => State::AfterCall,
            _ => {
                self.undecided.push_str(shown);
                if tag == Tag::TOOL_CALLS { State::ListOrName } else { self.new_object() }
            }
        };
    }

    fn character(&mut self, c: char, out: &mut DeltaWriter) -> bool {
        let state = std::mem::replace(&mut self.state, State::Text);
        let (next, is_taken) = self.advance(state, c, out);
        self.state = next;
        is_taken
    }

    fn flush(&mut self, out: &mut DeltaWriter) {
        if let State::Run(run) = &mut self.state {
            self.undecided = std::mem::take(&mut run.undecided);
        }
        self.give_up_call(out);
    }

    fn has_closed_reasoning(&self) -> bool {
        self.has_closed_reasoning
    }

    fn has_text(&self) -> bool {
        self.has_text
    }

    fn is_among_calls(&self) -> bool {
        !matches!(self.state, State::Text | State::ReasoningLabel | State::Reasoning)
    }
}
