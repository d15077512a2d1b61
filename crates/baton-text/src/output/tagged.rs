//! Think tags, and tool calls in the Hermes, Llama 3 and Mistral forms.

use std::sync::Arc;

use baton_core::{Constraint, Generation, OutputFormat, ReasoningFormat, ToolFormat};

use super::call::{CallObject, Step, ValueEnd};
use super::sink::Sink;
use super::{Phase, Reader};
use crate::Tag;

#[derive(Clone)]
pub(super) struct Tagged {
    place: Place,
    thinks: bool,
    has_closed_reasoning: bool,
    /// `None` when the request has no tools.
    form: ToolFormat,
    tool_names: Arc<[String]>,
    /// The answer is JSON, in whose strings a tag is only text.
    answer_is_json: bool,
    /// Whether the text has had anything but whitespace.
    has_text: bool,
    /// What may be a call but has no name yet. If it gets none, this was text.
    undecided: String,
}

#[derive(Clone)]
enum Place {
    Text,
    Reasoning,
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
    pub(super) fn new(format: OutputFormat, generation: &Generation, prompt_closed_reasoning: bool) -> Self {
        let thinks = format.reasoning == ReasoningFormat::ThinkTags;
        let is_open = thinks && generation.reasoning_open;
        let tools = generation.tools.iter().flat_map(|tool_use| &tool_use.tools);
        Self {
            place: if is_open { Place::Reasoning } else { Place::Text },
            thinks,
            has_closed_reasoning: thinks && !is_open && prompt_closed_reasoning,
            form: if generation.tools.is_some() { format.tools } else { ToolFormat::None },
            tool_names: tools.map(|tool| tool.name.clone()).collect(),
            answer_is_json: matches!(generation.constraint, Some(Constraint::JsonSchema(_))),
            has_text: false,
            undecided: String::new(),
        }
    }

    fn new_object(&self) -> Place {
        Place::Object(CallObject::new(
            (self.form == ToolFormat::Llama3).then(|| Arc::clone(&self.tool_names)),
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

    /// The next place, and whether the character was taken.
    fn advance(&mut self, place: Place, c: char, sink: &mut Sink) -> (Place, bool) {
        match place {
            Place::Text if c == '{' && self.form == ToolFormat::Llama3 && !self.has_text => {
                (self.new_object(), false)
            }
            Place::Text => {
                self.has_text |= !c.is_whitespace();
                sink.text.push(c);
                (place, true)
            }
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
            Place::Name(mut name) if self.may_be_in_name(c) => {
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

    fn may_be_in_name(&self, c: char) -> bool {
        c.is_alphanumeric() || "_-.".contains(c) || self.tool_names.iter().any(|name| name.contains(c))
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
        match self.place {
            Place::Text | Place::AfterCall => Phase::Text,
            Place::Reasoning => Phase::Reasoning,
            _ => Phase::ToolCall,
        }
    }

    fn tags(&self) -> Vec<Tag> {
        let think: &[Tag] = if self.thinks { &[Tag::Think, Tag::ThinkEnd] } else { &[] };
        let call: &[Tag] = match self.form {
            ToolFormat::Hermes => &[Tag::ToolCall, Tag::ToolCallEnd],
            ToolFormat::Llama3 => &[Tag::PythonTag],
            ToolFormat::Mistral => &[Tag::ToolCalls, Tag::CallId, Tag::Args],
            ToolFormat::None | ToolFormat::Harmony => &[],
        };
        [think, call].concat()
    }

    fn watches(&self, tag: Tag) -> bool {
        match (&self.place, tag) {
            (Place::Text, _) if self.answer_is_json && self.has_text => false,
            (Place::Text, Tag::Think) => !self.has_closed_reasoning,
            (Place::Text | Place::AfterCall, Tag::ToolCall | Tag::PythonTag | Tag::ToolCalls)
            | (Place::Reasoning, Tag::ThinkEnd)
            | (Place::AfterCall, Tag::ToolCallEnd)
            | (Place::Name(_), Tag::CallId | Tag::Args) => true,
            _ => false,
        }
    }

    fn tag(&mut self, tag: Tag, shown: &str, sink: &mut Sink) {
        self.place = match (std::mem::replace(&mut self.place, Place::Text), tag) {
            (Place::Name(name), _) => self.open_call(&name, sink),
            (_, Tag::Think) => Place::Reasoning,
            (_, Tag::ThinkEnd) => {
                self.has_closed_reasoning = true;
                Place::Text
            }
            (_, Tag::ToolCallEnd) => Place::AfterCall,
            _ => {
                self.undecided.push_str(shown);
                if tag == Tag::ToolCalls { Place::ListOrName } else { self.new_object() }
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
        self.give_up_call(sink);
    }

    fn has_closed_reasoning(&self) -> bool {
        self.has_closed_reasoning
    }
}
