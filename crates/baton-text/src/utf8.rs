//! Bytes to text, as they arrive.

/// Decodes UTF-8 in pieces. It holds back only the start of a character whose end has not arrived.
pub(crate) struct Utf8Stream {
    held: Vec<u8>,
    /// Whether each bad byte becomes a U+FFFD, as in SentencePiece. Byte-level tokenizers write one for each bad
    /// sequence.
    replace_each_byte: bool,
}

impl Utf8Stream {
    pub(crate) fn new(replace_each_byte: bool) -> Self {
        Self { held: Vec::new(), replace_each_byte }
    }

    pub(crate) fn push(&mut self, bytes: &[u8], text: &mut String) {
        self.held.extend_from_slice(bytes);
        let mut unfinished = 0;
        let mut chunks = self.held.utf8_chunks().peekable();
        while let Some(chunk) = chunks.next() {
            text.push_str(chunk.valid());
            let bad = chunk.invalid();
            if chunks.peek().is_none() && str::from_utf8(bad).is_err_and(|error| error.error_len().is_none())
            {
                unfinished = bad.len();
            } else {
                self.replace(bad.len(), text);
            }
        }
        self.held.drain(..self.held.len() - unfinished);
    }

    /// Replaces any unfinished character with U+FFFD.
    pub(crate) fn flush(&mut self, text: &mut String) {
        self.replace(self.held.len(), text);
        self.held.clear();
    }

    pub(crate) fn is_inside_character(&self) -> bool {
        !self.held.is_empty()
    }

    fn replace(&self, bad_bytes: usize, text: &mut String) {
        let count = if self.replace_each_byte { bad_bytes } else { bad_bytes.min(1) };
        text.extend(std::iter::repeat_n(char::REPLACEMENT_CHARACTER, count));
    }
}
