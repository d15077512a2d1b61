//! Finds tags, whether each is one special token or is spelled over several ordinary ones.

use baton_core::TokenId;

use super::Reader;
use super::writer::DeltaWriter;
use crate::{Tag, Tokenizer};

pub(super) struct Lexer {
    reader: Box<dyn Reader>,
    /// The tags that are one special token.
    special: Vec<(TokenId, Tag)>,
    /// The tags that are recognized when ordinary tokens spell them.
    spelled: Vec<Tag>,
    /// Characters that are held back because they may be the start of a tag.
    held: String,
}

impl Lexer {
    pub(super) fn new(reader: Box<dyn Reader>, tokenizer: &Tokenizer) -> Self {
        let mut special = Vec::new();
        let mut spelled = Vec::new();
        for tag in reader.tags() {
            let token = tag.token(tokenizer).filter(|&token| tokenizer.is_special(token));
            if let Some(token) = token {
                special.push((token, tag));
            }
            // A model that spells out a special token is usually quoting it. But models write these four tags both
            // ways.
            if token.is_none()
                || matches!(tag, Tag::THINK | Tag::THINK_END | Tag::TOOL_CALL | Tag::TOOL_CALL_END)
            {
                spelled.push(tag);
            }
        }
        Self { reader, special, spelled, held: String::new() }
    }

    pub(super) fn reader(&self) -> &dyn Reader {
        self.reader.as_ref()
    }

    pub(super) fn held(&self) -> &str {
        &self.held
    }

    pub(super) fn recognized_special(&self, token: TokenId) -> Option<Tag> {
        self.special
            .iter()
            .find(|&&(own, tag)| own == token && self.reader.recognizes(tag))
            .map(|&(_, tag)| tag)
    }

    /// Whether these bytes continue the tag that is held. DeepSeek's tags have a special token within them.
    pub(super) fn continues_tag(&self, bytes: &[u8]) -> bool {
        let continues = |tag: &Tag| {
            let rest = tag.spelling().strip_prefix(self.held.as_str());
            rest.is_some_and(|rest| rest.as_bytes().starts_with(bytes)) && self.reader.recognizes(*tag)
        };
        !self.held.is_empty() && self.spelled.iter().any(continues)
    }

    pub(super) fn push_special(&mut self, tag: Tag, is_shown: bool, out: &mut DeltaWriter) {
        self.release(out);
        let shown = if is_shown { tag.spelling() } else { "" };
        if self.reader.recognizes(tag) {
            self.reader.tag(tag, shown, out);
        } else {
            self.push(shown, out);
        }
    }

    pub(super) fn push(&mut self, characters: &str, out: &mut DeltaWriter) {
        for c in characters.chars() {
            while !self.take(c, out) {}
        }
    }

    pub(super) fn flush(&mut self, out: &mut DeltaWriter) {
        self.release(out);
        self.reader.flush(out);
    }

    /// Takes one character. Returns false if it must be offered again.
    fn take(&mut self, c: char, out: &mut DeltaWriter) -> bool {
        let rest = |tag: &Tag| tag.spelling().strip_prefix(self.held.as_str())?.strip_prefix(c);
        match self
            .spelled
            .iter()
            .find_map(|tag| Some((*tag, rest(tag).filter(|_| self.reader.recognizes(*tag))?)))
        {
            Some((tag, "")) => {
                self.held.clear();
                self.reader.tag(tag, tag.spelling(), out);
            }
            Some(_) => self.held.push(c),
            None if self.held.is_empty() => return self.reader.character(c, out),
            // The first held character was text, but another tag may begin at any later one.
            None => {
                let first = self.held.remove(0);
                let rest = std::mem::take(&mut self.held);
                while !self.reader.character(first, out) {}
                self.push(&rest, out);
                return false;
            }
        }
        true
    }

    fn release(&mut self, out: &mut DeltaWriter) {
        for c in self.held.drain(..) {
            while !self.reader.character(c, out) {}
        }
    }
}
