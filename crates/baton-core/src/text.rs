//! Reads text the same way whichever editor saved it.

use std::borrow::Cow;
use std::io::{self, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;

/// Reads a text file. See [`decode_text`] for the encodings. The error does not name the file.
pub fn read_text(path: &Path) -> io::Result<String> {
    let bytes = std::fs::read(path)?;
    Ok(decode_text(&bytes)?.into_owned())
}

/// Decodes UTF-8, or UTF-16 that starts with a byte-order mark. The mark is dropped.
pub fn decode_text(bytes: &[u8]) -> io::Result<Cow<'_, str>> {
    let (text, _encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "it is not UTF-8 text; save it as UTF-8"));
    }
    Ok(text)
}

/// Decodes as [`decode_text`] does, for a file that may be larger than the memory. Bytes that are not UTF-8 pass
/// through, so that the caller can refuse only the line that has them.
pub fn decode_stream(bytes: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes)
}

/// Drops the byte-order mark of a text that a caller read from a file and put into a request.
pub fn without_bom(text: &str) -> &str {
    text.trim_start_matches('\u{feff}')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_encoding_that_an_editor_marks_gives_the_same_text() {
        let saved: [&[u8]; 4] =
            [b"\xc3\xa9\n", b"\xef\xbb\xbf\xc3\xa9\n", b"\xff\xfe\xe9\0\n\0", b"\xfe\xff\0\xe9\0\n"];
        for bytes in saved {
            assert_eq!(decode_text(bytes).unwrap(), "é\n");
            assert_eq!(io::read_to_string(decode_stream(bytes)).unwrap(), "é\n");
        }
        assert!(decode_text(b"\xe9\n").unwrap_err().to_string().contains("not UTF-8"));
    }
}
