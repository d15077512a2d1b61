//! Harmony: messages of the form `<|start|>role<|channel|>name to=recipient<|message|>body<|end|>`.

use baton_core::Generation;

use super::writer::DeltaWriter;
use super::{Phase, Reader};
use crate::Tag;

/// Far longer than any real header.
const MAX_HEADER: usize = 1024;

/// How `<|channel|>` is written in [`HarmonyReader::header`], so that the channel is a word like `to=NAME`.
const CHANNEL: &str = " channel=";

#[derive(Clone)]
pub(super) struct HarmonyReader {
    phase: Phase,
    header: String,
    /// Whether the header has had a tag. Until then, the model may have skipped the header and be writing text.
    header_has_tag: bool,
    has_tools: bool,
    has_closed_reasoning: bool,
}

impl HarmonyReader {
    /// `message` is the text after the prompt's last `<|start|>`.
    pub(super) fn new(message: Option<String>, generation: &Generation) -> Self {
        let (phase, header) = match message.as_deref() {
            _ if generation.reasoning_open => (Phase::Reasoning, ""),
            Some(message) if message.ends_with(Tag::END.spelling()) => (Phase::Header, ""),
            Some(header) if !header.contains(Tag::MESSAGE.spelling()) => {
                (Phase::Header, header.trim_start_matches("assistant"))
            }
            _ => (Phase::Text, ""),
        };
        let header = header.replace(Tag::CHANNEL.spelling(), CHANNEL).replace(Tag::CONSTRAIN.spelling(), " ");
        Self {
            phase,
            header: header[..header.floor_char_boundary(MAX_HEADER)].into(),
            header_has_tag: !header.is_empty(),
            has_tools: generation.tools.is_some(),
            has_closed_reasoning: false,
        }
    }

    fn open_body(&mut self, out: &mut DeltaWriter) {
        let word = |key| self.header.split_whitespace().find_map(|word| word.strip_prefix(key));
        let tool = word("to=").map(|recipient| recipient.strip_prefix("functions.").unwrap_or(recipient));
        self.phase = if let Some(name) = tool.filter(|name| self.has_tools && !name.is_empty()) {
            out.open_call(name);
            Phase::ToolCall
        } else if word(CHANNEL.trim_start()) == Some("analysis") {
            Phase::Reasoning
        } else {
            Phase::Text
        };
    }

    fn close_message(&mut self, out: &mut DeltaWriter) {
        match self.phase {
            Phase::ToolCall => out.close_call(),
            Phase::Reasoning => self.has_closed_reasoning = true,
            Phase::Text | Phase::Header => {}
        }
        self.header.clear();
        self.phase = Phase::Header;
        self.header_has_tag = false;
    }
}

impl Reader for HarmonyReader {
    fn boxed_clone(&self) -> Box<dyn Reader> {
        Box::new(self.clone())
    }

    fn phase(&self) -> Phase {
        self.phase
    }

    fn tags(&self) -> Vec<Tag> {
        vec![Tag::START, Tag::CHANNEL, Tag::CONSTRAIN, Tag::MESSAGE, Tag::END, Tag::CALL, Tag::RETURN]
    }

    fn recognizes(&self, tag: Tag) -> bool {
        self.phase == Phase::Header || !matches!(tag, Tag::CONSTRAIN | Tag::MESSAGE)
    }

    fn tag(&mut self, tag: Tag, _shown: &str, out: &mut DeltaWriter) {
        if tag == Tag::MESSAGE {
            return self.open_body(out);
        }
        if self.phase != Phase::Header || !matches!(tag, Tag::CHANNEL | Tag::CONSTRAIN) {
            self.close_message(out);
        }
        if matches!(tag, Tag::START | Tag::CHANNEL | Tag::CONSTRAIN) {
            self.header.push_str(if tag == Tag::CHANNEL { CHANNEL } else { " " });
            self.header_has_tag = true;
        }
    }

    fn character(&mut self, c: char, out: &mut DeltaWriter) -> bool {
        match self.phase {
            Phase::Text => out.text.push(c),
            Phase::Reasoning => out.delta.reasoning.push(c),
            Phase::ToolCall => out.arguments([c]),
            Phase::Header if self.header.len() >= MAX_HEADER => {}
            Phase::Header => {
                self.header.push(c);
                let start = self.header.trim_start();
                if !self.header_has_tag && !start.starts_with("to=") && !"to=".starts_with(start) {
                    out.text.push_str(self.header.drain(..).as_str());
                    self.phase = Phase::Text;
                }
            }
        }
        true
    }

    fn flush(&mut self, out: &mut DeltaWriter) {
        if self.phase == Phase::ToolCall {
            self.close_message(out);
        }
    }

    fn has_closed_reasoning(&self) -> bool {
        self.has_closed_reasoning
    }

    fn has_text(&self) -> bool {
        self.phase == Phase::Text
    }
}
