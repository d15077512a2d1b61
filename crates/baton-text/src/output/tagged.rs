//! The reader of every format but Harmony: text, with reasoning between tags. It parses Hermes, Llama 3 and Mistral
//! calls itself, and leaves the other forms to a [`CallRun`].

use std::sync::Arc;

use baton_core::{Constraint, Generation, OutputFormat, ToolFormat};

use super::call::{CallObject, Step, ValueEnd};
use super::calls::{CallRun, Progress, Tools};
use super::sink::Sink;
use super::{Phase, Reader};
use crate::{CallForm, ReasoningTags, Tag};

#[derive(Clone)]
pub(super) struct Tagged {
    place: Place,
    reasoning: Option<ReasoningTags>,
    has_closed_reasoning: bool,
    /// [`ToolFormat::None`] if the request has no tools.
    form: ToolFormat,
    /// Set for a form that a [`CallRun`] reads.
    layout: Option<&'static CallForm>,
    tools: Arc<Tools>,
    /// Whether a schema constrains the answer to JSON. Inside its strings, a tag is only text.
    answer_is_json: bool,
    /// Whether the text has had anything but whitespace.
    has_text: bool,
    /// Held-back text that may be the start of a call, but has no name yet. It is released as text if no name follows.
    undecided: String,
}

#[derive(Clone)]
enum Place {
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

impl Tagged {
    pub(super) fn new(
        format: OutputFormat,
        generation: &Generation,
        tools: Tools,
        prompt_closed_reasoning: bool,
    ) -> Self {
        let reasoning = ReasoningTags::of(format);
        let is_open = reasoning.is_some() && generation.reasoning_open;
        let form = if generation.tools.is_some() { format.tools } else { ToolFormat::None };
        Self {
            place: if is_open { Place::ReasoningLabel } else { Place::Text },
            reasoning,
            has_closed_reasoning: !is_open && prompt_closed_reasoning,
            form,
            layout: CallForm::of(form),
            tools: Arc::new(tools),
            answer_is_json: matches!(generation.constraint, Some(Constraint::JsonSchema(_))),
            has_text: false,
            undecided: String::new(),
        }
    }

    fn new_object(&self) -> Place {
        Place::Object(CallObject::new(
            (self.form == ToolFormat::Llama3).then(|| Arc::clone(&self.tools.names)),
        ))
    }

    fn give_up_call(&mut self, sink: &mut Sink) -> Place {
        self.has_text |= !self.undecided.trim().is_empty();
        sink.text.push_str(self.undecided.drain(..).as_str());
        Place::Text
    }

    fn open_call(&mut self, name: &str, sink: &mut Sink) -> Place {
        self.undecided.clear();
        sink.open_call(name);
        Place::BeforeArguments
    }

    /// The state after `run` has reported `progress`.
    fn after_run(&mut self, mut run: CallRun, progress: Progress, sink: &mut Sink) -> Place {
        match progress {
            Progress::Taken | Progress::Again => Place::Run(run),
            Progress::Finished if run.undecided.is_empty() => {
                // Only the very start of an answer can be a bare list of calls.
                self.has_text = true;
                Place::AfterCall
            }
            Progress::Finished | Progress::Foreign => {
                self.undecided = std::mem::take(&mut run.undecided);
                self.give_up_call(sink)
            }
        }
    }

    fn pass_tag(&mut self, mut run: CallRun, tag: Tag, shown: &str, sink: &mut Sink) -> Place {
        let mut progress = Progress::Again;
        while progress == Progress::Again {
            progress = run.tag(tag, shown, sink);
        }
        self.after_run(run, progress, sink)
    }

    /// Handles one character. Returns the next state, and whether the character was taken.
    fn advance(&mut self, place: Place, c: char, sink: &mut Sink) -> (Place, bool) {
        match place {
            Place::Text if c == '{' && self.form == ToolFormat::Llama3 && !self.has_text => {
                (self.new_object(), false)
            }
            Place::Text => {
                if let Some(layout) =
                    self.layout.filter(|layout| layout.allows_bare_list && c == '[' && !self.has_text)
                {
                    return (
                        self.pass_tag(CallRun::new(layout, &self.tools, true), Tag("["), "[", sink),
                        true,
                    );
                }
                self.has_text |= !c.is_whitespace();
                sink.text.push(c);
                (place, true)
            }
            Place::Run(mut run) => {
                let progress = run.character(c, sink);
                (self.after_run(run, progress, sink), progress == Progress::Taken)
            }
            Place::ReasoningLabel => (Place::Reasoning, false),
            Place::Reasoning => {
                sink.delta.reasoning.push(c);
                (place, true)
            }
            Place::Object(mut object) => match (object.step(c, sink), object.is_named()) {
                (Step::Foreign, false) => (self.give_up_call(sink), false),
                (_, false) => self.hold(c, Place::Object(object)),
                (step, true) => {
                    self.undecided.clear();
                    continue_call(step, Place::Object(object), sink)
                }
            },
            Place::ListOrName => match c {
                '[' => self.hold(c, self.new_object()),
                '{' => (self.new_object(), false),
                _ if c.is_whitespace() => self.hold(c, place),
                _ => (Place::Name(String::new()), false),
            },
            Place::Name(name) if c == '{' => (self.open_call(&name, sink), false),
            Place::Name(mut name) if self.tools.may_be_in_name(c) => {
                name.push(c);
                self.hold(c, Place::Name(name))
            }
            Place::Name(_) => (self.give_up_call(sink), false),
            Place::BeforeArguments if c == '{' => (Place::Arguments(ValueEnd::default()), false),
            Place::BeforeArguments => (place, true),
            Place::Arguments(mut end) => {
                let step = end.step(c);
                sink.arguments((step != Step::Foreign).then_some(c));
                continue_call(step, Place::Arguments(end), sink)
            }
            Place::AfterCall => match (self.form, c) {
                (ToolFormat::Llama3 | ToolFormat::Mistral, '{') => (self.new_object(), false),
                (ToolFormat::Llama3, ';' | ',') | (ToolFormat::Mistral, ',' | ']') => (place, true),
                _ if c.is_whitespace() => (place, true),
                _ => (Place::Text, false),
            },
        }
    }

    fn hold(&mut self, c: char, next: Place) -> (Place, bool) {
        self.undecided.push(c);
        (next, true)
    }
}

fn continue_call(step: Step, same: Place, sink: &mut Sink) -> (Place, bool) {
    if step == Step::More {
        return (same, true);
    }
    sink.close_call();
    (Place::AfterCall, step == Step::Last)
}

impl Reader for Tagged {
    fn boxed_clone(&self) -> Box<dyn Reader> {
        Box::new(self.clone())
    }

    fn phase(&self) -> Phase {
        match &self.place {
            Place::Text | Place::AfterCall => Phase::Text,
            Place::Run(run) if !run.is_in_call() => Phase::Text,
            Place::ReasoningLabel | Place::Reasoning => Phase::Reasoning,
            _ => Phase::ToolCall,
        }
    }

    fn tags(&self) -> Vec<Tag> {
        let mut tags = match self.form {
            ToolFormat::Hermes => vec![Tag::TOOL_CALL, Tag::TOOL_CALL_END],
            ToolFormat::Llama3 => vec![Tag::PYTHON_TAG],
            ToolFormat::Mistral => vec![Tag::TOOL_CALLS, Tag::CALL_ID, Tag::ARGS],
            _ => self.layout.map(CallRun::tags).unwrap_or_default(),
        };
        if let Some(reasoning) = self.reasoning {
            tags.extend(reasoning.pair().into_iter().chain(reasoning.label));
        }
        tags
    }

    fn watches(&self, tag: Tag) -> bool {
        let is = |part: fn(ReasoningTags) -> Option<Tag>| self.reasoning.and_then(part) == Some(tag);
        match (&self.place, self.layout) {
            (Place::Text, _) if self.answer_is_json && self.has_text => false,
            (Place::Text, _) if is(|tags| Some(tags.open)) => !self.has_closed_reasoning,
            (Place::ReasoningLabel, _) if is(|tags| tags.label) => true,
            (Place::ReasoningLabel | Place::Reasoning, _) => is(|tags| Some(tags.close)),
            (Place::Run(run), _) => run.watches(tag),
            (Place::Text | Place::AfterCall, Some(layout)) => layout.openers.contains(&tag.spelling()),
            (Place::AfterCall, None) if tag == Tag::TOOL_CALL_END => true,
            (Place::Text | Place::AfterCall, None) => Tag::opening_call(self.form) == Some(tag),
            (Place::Name(_), _) => matches!(tag, Tag::CALL_ID | Tag::ARGS),
            _ => false,
        }
    }

    fn tag(&mut self, tag: Tag, shown: &str, sink: &mut Sink) {
        let [open, close] = self.reasoning.map_or([None; 2], |tags| tags.pair().map(Some));
        self.place = match (std::mem::replace(&mut self.place, Place::Text), self.layout) {
            (Place::Name(name), _) => self.open_call(&name, sink),
            (Place::Run(run), _) => self.pass_tag(run, tag, shown, sink),
            _ if open == Some(tag) => Place::ReasoningLabel,
            _ if close == Some(tag) => {
                self.has_closed_reasoning = true;
                Place::Text
            }
            (Place::ReasoningLabel, _) => Place::Reasoning,
            (_, Some(layout)) => self.pass_tag(CallRun::new(layout, &self.tools, false), tag, shown, sink),
            _ if tag == Tag::TOOL_CALL_END => Place::AfterCall,
            _ => {
                self.undecided.push_str(shown);
                if tag == Tag::TOOL_CALLS { Place::ListOrName } else { self.new_object() }
            }
        };
    }

    fn character(&mut self, c: char, sink: &mut Sink) -> bool {
        let place = std::mem::replace(&mut self.place, Place::Text);
        let (next, is_taken) = self.advance(place, c, sink);
        self.place = next;
        is_taken
    }

    fn flush(&mut self, sink: &mut Sink) {
        if let Place::Run(run) = &mut self.place {
            self.undecided = std::mem::take(&mut run.undecided);
        }
        self.give_up_call(sink);
    }

    fn has_closed_reasoning(&self) -> bool {
        self.has_closed_reasoning
    }

    fn has_text(&self) -> bool {
        self.has_text
    }

    fn is_among_calls(&self) -> bool {
        !matches!(self.place, Place::Text | Place::ReasoningLabel | Place::Reasoning)
    }
}
