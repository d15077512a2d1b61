//! Estimates the memory of JSON without parsing it. Five bytes of text can parse to four hundred.

/// The parsed size of any value, and the extra size of a string and of a list or object.
const VALUE_BYTES: usize = 72;
const STRING_BYTES: usize = 48;
const LIST_OR_OBJECT_BYTES: usize = 400;
/// The extra size of a value for each level of depth, since a chat template may print JSON with indentation.
const LEVEL_BYTES: usize = 4;

/// The size of some JSON texts together.
#[derive(Clone, Copy, Default)]
pub(crate) struct JsonSize {
    /// The number of values. An empty list or object counts twice.
    pub(crate) values: usize,
    /// An estimate of the memory that the texts take once parsed.
    pub(crate) parsed_bytes: usize,
}

impl JsonSize {
    pub(crate) fn of<'a>(texts: impl IntoIterator<Item = &'a [u8]>) -> Self {
        let mut size = Self::default();
        for text in texts {
            size.add(text);
        }
        size
    }

    fn add(&mut self, text: &[u8]) {
        let mut bytes = text.iter();
        let mut in_string = false;
        let mut depth = 0;
        self.add_value(depth);
        while let Some(byte) = bytes.next() {
            match byte {
                b'\\' => {
                    bytes.next();
                }
                b'"' => {
                    in_string = !in_string;
                    self.parsed_bytes += STRING_BYTES / 2;
                }
                _ if in_string => {}
                b',' => self.add_value(depth),
                b'[' | b'{' => {
                    depth += 1;
                    self.parsed_bytes += LIST_OR_OBJECT_BYTES;
                    self.add_value(depth);
                }
                b']' | b'}' => depth = depth.saturating_sub(1),
                _ => {}
            }
        }
    }

    /// Depth counts only up to 128. The parser refuses deeper JSON with a clearer error than this limit's.
    fn add_value(&mut self, depth: usize) {
        self.values += 1;
        self.parsed_bytes += VALUE_BYTES + LEVEL_BYTES * depth.min(128);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn size(text: &str) -> JsonSize {
        JsonSize::of([text.as_bytes()])
    }

    #[test]
    fn punctuation_in_strings_makes_no_values() {
        assert_eq!(size(r#"{"a,[": [1, "\",{", "\\"], "b": null}"#).values, 6);
    }

    #[test]
    fn lists_and_depth_weigh_more_than_numbers() {
        let numbers = "0,".repeat(1000);
        let flat = size(&numbers).parsed_bytes;
        assert!(size(&"[],".repeat(1000)).parsed_bytes > 5 * flat);
        assert!(size(&format!("{}{numbers}", "[".repeat(100))).parsed_bytes > 5 * flat);
    }
}
