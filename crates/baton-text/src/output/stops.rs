//! Stop strings.

use std::sync::Arc;

/// Passes text on up to a stop string, and holds back whatever might still become one. Clones share the patterns.
#[derive(Clone)]
pub(super) struct StopMatcher {
    patterns: Arc<[Pattern]>,
    /// For each pattern, the length of its longest proper prefix that the text ends with.
    lengths: Vec<usize>,
    held: String,
    matched: Option<u32>,
}

/// A Knuth-Morris-Pratt matcher, so that a byte costs the same however long the string is.
struct Pattern {
    bytes: Vec<u8>,
    /// For each length of match, the next shorter match that it ends with.
    fallback: Vec<u32>,
}

impl Pattern {
    fn new(string: &str) -> Self {
        let mut pattern = Self { bytes: string.into(), fallback: vec![0, 0] };
        for (at, byte) in string.bytes().enumerate().skip(1) {
            pattern.fallback.push(pattern.extend(pattern.fallback[at] as usize, byte) as u32);
        }
        pattern
    }

    fn extend(&self, mut length: usize, byte: u8) -> usize {
        while length > 0 && self.bytes[length] != byte {
            length = self.fallback[length] as usize;
        }
        length + usize::from(self.bytes.get(length) == Some(&byte))
    }

    /// The offset in `text` just past the first match. `length` is the length of the partial match so far, and is
    /// updated.
    fn scan(&self, length: &mut usize, text: &str) -> Option<usize> {
        let mut first = None;
        for (at, byte) in text.bytes().enumerate() {
            *length = self.extend(*length, byte);
            if *length > 0 && *length == self.bytes.len() {
                first.get_or_insert(at + 1);
                *length = self.fallback[*length] as usize;
            }
        }
        first
    }
}

impl StopMatcher {
    pub(super) fn new(strings: &[String]) -> Self {
        Self {
            patterns: strings.iter().map(|string| Pattern::new(string)).collect(),
            lengths: vec![0; strings.len()],
            held: String::new(),
            matched: None,
        }
    }

    pub(super) fn shared_bytes(&self) -> usize {
        self.patterns
            .iter()
            .map(|pattern| pattern.bytes.len() + size_of::<u32>() * pattern.fallback.capacity())
            .sum()
    }

    pub(super) fn matched(&self) -> Option<u32> {
        self.matched
    }

    /// Adds `text`, and appends to `released` what cannot be part of a stop string. Matches are ignored unless
    /// `matches_count`.
    pub(super) fn push(&mut self, text: &str, matches_count: bool, released: &mut String) {
        let before = self.held.len();
        self.held.push_str(text);
        let patterns = self.patterns.iter().zip(&mut self.lengths);
        let starts = patterns.zip(0..).filter_map(|((pattern, length), index)| {
            let end = before + pattern.scan(length, text)?;
            Some((end - pattern.bytes.len(), end, index))
        });
        if let Some((start, _, index)) = starts.min().filter(|_| matches_count) {
            self.matched = Some(index);
            self.held.truncate(start);
            return self.flush(released);
        }
        let undecided = self.lengths.iter().copied().max().unwrap_or(0);
        released.push_str(self.held.drain(..self.held.len() - undecided).as_str());
    }

    pub(super) fn flush(&mut self, released: &mut String) {
        released.push_str(self.held.drain(..).as_str());
        self.lengths.fill(0);
    }
}
