//! Cuts a choice's output into blocks of reasoning, text and tool calls, with one block open at a time. The
//! blocks become the items of a Response or the content of an Anthropic message.

use std::mem::take;

use baton_proto::v1;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Reasoning,
    Text,
    Call { id: String, name: String },
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Change {
    Open(Kind),
    /// More of the open block. For a call, that is more of its arguments.
    Append(String),
    Close,
}

#[derive(Default)]
pub(super) struct Blocks {
    open: Option<Kind>,
    /// White space that is held back, and opens a text block only if more text follows. Models put white
    /// space around their tool calls.
    held: String,
    has_answer: bool,
}

impl Blocks {
    /// The changes that build the blocks of a finished choice.
    pub(super) fn of_choice(choice: v1::Choice) -> Vec<Change> {
        let call = |v1::ToolCall { id, name, arguments }| v1::ToolCallDelta { index: 0, id, name, arguments };
        let tool_calls = choice.tool_calls.into_iter().map(call).collect();
        let mut blocks = Self::default();
        let mut changes = blocks.push(v1::Delta {
            text: choice.text,
            reasoning: choice.reasoning,
            tool_calls,
            ..Default::default()
        });
        changes.extend(blocks.finish());
        changes
    }

    pub(super) fn push(&mut self, delta: v1::Delta) -> Vec<Change> {
        let mut changes = Vec::new();
        let mut calls = delta.tool_calls.into_iter().peekable();
        // The rest of the open call's arguments comes before any text in the same Delta.
        if let Some(rest) = calls.next_if(|call| call.id.is_empty()) {
            changes.push(Change::Append(rest.arguments));
        }
        self.add(Kind::Reasoning, delta.reasoning, &mut changes);
        self.held += &delta.text;
        if self.open == Some(Kind::Text) || !delta.text.trim().is_empty() {
            let text = take(&mut self.held);
            self.add(Kind::Text, text, &mut changes);
        }
        for v1::ToolCallDelta { id, name, arguments, .. } in calls {
            self.switch_to(Kind::Call { id, name }, &mut changes);
            changes.extend((!arguments.is_empty()).then_some(Change::Append(arguments)));
        }
        changes
    }

    pub(super) fn finish(&mut self) -> Vec<Change> {
        let mut changes = Vec::new();
        if !self.has_answer {
            let text = take(&mut self.held);
            self.add(Kind::Text, text, &mut changes);
        }
        changes.extend(self.open.take().map(|_| Change::Close));
        changes
    }

    fn add(&mut self, kind: Kind, text: String, changes: &mut Vec<Change>) {
        if text.is_empty() {
            return;
        }
        if self.open.as_ref() != Some(&kind) {
            self.switch_to(kind, changes);
        }
        changes.push(Change::Append(text));
    }

    fn switch_to(&mut self, kind: Kind, changes: &mut Vec<Change>) {
        self.has_answer |= kind != Kind::Reasoning;
        changes.extend(self.open.replace(kind.clone()).map(|_| Change::Close));
        changes.push(Change::Open(kind));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn delta(text: &str, calls: &[(&str, &str)]) -> v1::Delta {
        let call = |&(id, arguments): &(&str, &str)| v1::ToolCallDelta {
            id: id.into(),
            name: id.into(),
            arguments: arguments.into(),
            ..Default::default()
        };
        v1::Delta { text: text.into(), tool_calls: calls.iter().map(call).collect(), ..Default::default() }
    }

    fn sketch(deltas: Vec<v1::Delta>) -> String {
        let mut blocks = Blocks::default();
        let mut changes: Vec<_> = deltas.into_iter().flat_map(|delta| blocks.push(delta)).collect();
        changes.extend(blocks.finish());
        let sketch = |change| match change {
            Change::Open(Kind::Call { name, .. }) => format!("{name}("),
            Change::Open(_) => "(".into(),
            Change::Append(text) => text,
            Change::Close => ")".into(),
        };
        changes.into_iter().map(sketch).collect()
    }

    #[test]
    fn a_call_ends_before_the_text_that_came_with_its_last_piece() {
        let deltas = vec![delta("Wait.", &[("f", "{")]), delta("And", &[("", "}"), ("g", "{}")])];
        assert_eq!(sketch(deltas), "(Wait.)f({})(And)g({})");
    }

    #[test]
    fn whitespace_alone_is_a_block_only_if_it_is_the_whole_answer() {
        assert_eq!(sketch(vec![delta("\n", &[]), delta("", &[("f", "{}")]), delta("\n", &[])]), "f({})");
        assert_eq!(sketch(vec![delta("\n", &[]), delta("Hi", &[]), delta(" ", &[])]), "(\nHi )");
        assert_eq!(sketch(vec![delta("\n", &[])]), "(\n)");
    }
}
