//! Keeps a caller's text from becoming control tokens.
//!
//! Before a template sees a caller's string, a *guard* character is put before every character that could start a
//! control token. Guards pass through the template with the text, and the tokenizer starts no control token at a
//! guarded character. Guarding first characters, instead of whole spellings, also covers a token that only forms when
//! the template joins two strings or cuts something out of one.

use std::borrow::Cow;

/// The guard, a Unicode noncharacter. If a caller's text has one, that is guarded too.
pub(crate) const GUARD: char = '\u{fdd0}';

const BRACKETS: [char; 2] = ['<', '['];

/// The spellings of the control tokens, which only a template may turn into tokens.
#[derive(Default)]
pub(crate) struct ControlTokens {
    /// Sorted.
    spellings: Vec<String>,
    /// The characters that spellings start with.
    openers: Vec<char>,
    /// The lengths of the spellings, in bytes.
    lengths: Vec<usize>,
}

impl ControlTokens {
    pub(crate) fn new(spellings: impl Iterator<Item = String>) -> Self {
        fn distinct<T: Ord>(items: impl Iterator<Item = T>) -> Vec<T> {
            items.collect::<std::collections::BTreeSet<T>>().into_iter().collect()
        }
        let spellings = distinct(spellings.filter(|spelling| spelling.chars().count() > 1));
        let openers = distinct(spellings.iter().filter_map(|spelling| spelling.chars().next()));
        let lengths = distinct(spellings.iter().map(String::len));
        Self { spellings, openers, lengths }
    }

    pub(crate) fn contains(&self, spelling: &str) -> bool {
        self.spellings.binary_search_by(|known| known.as_str().cmp(spelling)).is_ok()
    }

    /// The control token's spelling that `text` starts with, if any.
    pub(crate) fn at_start<'a>(&self, text: &'a str) -> Option<&'a str> {
        let lengths = if text.starts_with(self.openers.as_slice()) { self.lengths.as_slice() } else { &[] };
        lengths.iter().rev().filter_map(|&length| text.get(..length)).find(|start| self.contains(start))
    }

    /// The offset and spelling of each control token in guarded text, leaving out those that start at a guard.
    pub(crate) fn find<'a>(&self, guarded: &'a str) -> impl Iterator<Item = (usize, &'a str)> {
        let mut is_guarded = false;
        guarded.char_indices().filter_map(move |(at, c)| {
            let spelling = self.at_start(&guarded[at..]).filter(|_| !is_guarded);
            is_guarded = c == GUARD && !is_guarded;
            Some((at, spelling?))
        })
    }

    /// Puts a guard before every character of `text` that could start a control token.
    pub(crate) fn guard<'a>(&self, text: &'a str) -> Cow<'a, str> {
        if !text.contains(GUARD) && !self.openers.iter().any(|&opener| text.contains(opener)) {
            return text.into();
        }
        let mut guarded = String::with_capacity(text.len());
        for (at, c) in text.char_indices() {
            // Brackets are always guarded, but a letter only if a whole spelling follows. Otherwise a template's `role
            // == "user"` could stop matching.
            let is_opener = || BRACKETS.contains(&c) || self.at_start(&text[at..]).is_some();
            if c == GUARD || self.openers.contains(&c) && is_opener() {
                guarded.push(GUARD);
            }
            guarded.push(c);
        }
        guarded.into()
    }
}

/// Each character of guarded text, and whether it has a guard.
pub(crate) fn characters(guarded: &str) -> impl Iterator<Item = (char, bool)> {
    let mut chars = guarded.chars();
    std::iter::from_fn(move || match chars.next()? {
        GUARD => chars.next().map(|c| (c, true)),
        c => Some((c, false)),
    })
}

pub(crate) fn unguard(guarded: &str) -> String {
    characters(guarded).map(|(c, _)| c).collect()
}
