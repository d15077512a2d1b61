//! Collects the text, reasoning and tool calls that a reader releases.

use baton_core::{Generation, TokenId};

/// The output that one or more tokens released.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Delta {
    /// More of the answer.
    pub text: String,
    /// More reasoning.
    pub reasoning: String,
    /// More of the tool calls, with one entry for each call.
    pub tool_calls: Vec<ToolCallDelta>,
}

impl Delta {
    /// Empties the delta, and keeps its buffers.
    pub fn clear(&mut self) {
        self.text.clear();
        self.reasoning.clear();
        self.tool_calls.clear();
    }
}

/// A piece of a tool call.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ToolCallDelta {
    /// The call's place among its choice's calls.
    pub index: u32,
    /// Nine letters and digits, unless the model writes its own ids. Set only in a call's first piece.
    pub id: String,
    /// The tool's name. Set only in a call's first piece.
    pub name: String,
    /// More of the arguments' JSON.
    pub arguments: String,
}

/// The count of a choice's tool calls, and the source of their ids.
pub(super) struct CallCounter {
    key: [u8; 32],
    pub(super) opened: u32,
    pub(super) closed: u32,
    has_arguments: bool,
}

/// What all choices' call ids are derived from: a hash of the prompt and the seed.
pub(super) struct CallIds(blake3::Hasher);

impl CallIds {
    pub(super) fn new(prompt: &[TokenId], generation: &Generation) -> Self {
        let mut hasher = blake3::Hasher::new_derive_key("baton tool call ids");
        if generation.tools.is_some() {
            let prompt: Vec<u8> = prompt.iter().flat_map(|token| token.0.to_le_bytes()).collect();
            hasher.update(&prompt).update(&generation.sampling.seed.to_le_bytes());
        }
        Self(hasher)
    }

    pub(super) fn start(&self, choice: u32) -> CallCounter {
        let key = self.0.clone().update(&choice.to_le_bytes()).finalize().into();
        CallCounter { key, opened: 0, closed: 0, has_arguments: false }
    }
}

impl CallCounter {
    /// Nine letters and digits, since Mistral's templates accept no other id.
    fn next_id(&self) -> String {
        const SYMBOLS: &[u8] = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
        let hash = blake3::keyed_hash(&self.key, &self.opened.to_le_bytes());
        hash.as_bytes()[..9]
            .iter()
            .map(|&byte| char::from(SYMBOLS[usize::from(byte) % SYMBOLS.len()]))
            .collect()
    }
}

/// Where a reader writes while it handles one token.
pub(super) struct DeltaWriter<'a> {
    /// Text that has yet to be checked for stop strings.
    pub(super) text: &'a mut String,
    pub(super) calls: &'a mut CallCounter,
    pub(super) delta: &'a mut Delta,
}

impl DeltaWriter<'_> {
    pub(super) fn open_call(&mut self, name: &str) {
        self.open_call_with_id(name, self.calls.next_id());
    }

    pub(super) fn open_call_with_id(&mut self, name: &str, id: String) {
        let index = self.calls.opened;
        self.delta.tool_calls.push(ToolCallDelta {
            index,
            id,
            name: name.to_owned(),
            arguments: String::new(),
        });
        self.calls.opened += 1;
        self.calls.has_arguments = false;
    }

    /// Adds to the open call.
    pub(super) fn arguments(&mut self, more: impl IntoIterator<Item = char>) {
        let index = self.calls.closed;
        for c in more {
            self.calls.has_arguments = true;
            match self.delta.tool_calls.last_mut().filter(|call| call.index == index) {
                Some(call) => call.arguments.push(c),
                None => self.delta.tool_calls.push(ToolCallDelta {
                    index,
                    arguments: c.into(),
                    ..Default::default()
                }),
            }
        }
    }

    pub(super) fn close_call(&mut self) {
        if !self.calls.has_arguments {
            self.arguments("{}".chars());
        }
        self.calls.closed += 1;
    }
}
