//! `data:` URLs, in all the ways that clients write them.

use base64::Engine;
use base64::alphabet::STANDARD;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use baton_core::{Error, Result};
use percent_encoding::percent_decode_str;

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// What follows the scheme, if `url` is a `data:` URL.
pub(super) fn contents(url: &str) -> Option<&str> {
    let (scheme, rest) = url.trim_ascii().split_at_checked("data:".len())?;
    scheme.eq_ignore_ascii_case("data:").then_some(rest)
}

/// The file in a `data:` URL. Its media type is ignored, since clients write `image/jpeg` for any file.
pub(super) fn decode(url: &str) -> Result<Vec<u8>> {
    let (header, payload) = contents(url).and_then(|rest| rest.split_once(',')).ok_or_else(|| {
        Error::invalid("the image's data: URL has no comma; write data:image/png;base64, and then the file")
    })?;
    if !header.split(';').any(|parameter| parameter.trim().eq_ignore_ascii_case("base64")) {
        return Ok(percent_decode_str(payload).collect());
    }
    let decoded = BASE64.decode(payload).or_else(|_| BASE64.decode(normalized(payload)));
    decoded.map_err(|error| Error::invalid(format!("the image is not valid base64: {error}")))
}

/// Removes percent escapes and white space from base64, and translates the URL-safe alphabet to the standard
/// one.
fn normalized(payload: &str) -> Vec<u8> {
    let standard = |symbol| match symbol {
        b'-' => b'+',
        b'_' => b'/',
        other => other,
    };
    percent_decode_str(payload).filter(|symbol| !symbol.is_ascii_whitespace()).map(standard).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_usual_spelling_gives_the_file() {
        for url in [
            "data:image/png;base64,+/+/YQ==",
            "data:image/png;base64,+/+/YQ",
            " DATA:image/jpg; charset=utf-8; Base64, +/+/\r\nYQ==\n",
            "data:;base64,-_-_YQ",
            "data:application/octet-stream;base64,%2B%2F%2b/YQ%3D%3D",
            "data:image/png,%FB%FF%BFa",
        ] {
            assert_eq!(decode(url), Ok(b"\xfb\xff\xbfa".into()), "{url}");
        }
    }

    #[test]
    fn a_wrong_one_is_told_what_it_lacks() {
        for (url, words) in [
            ("data:image/png;base64", "has no comma"),
            ("data:image/png;base64,b'YQ=='", "not valid base64"),
            ("data:image/png;base64,YWJjZ", "not valid base64"),
        ] {
            assert!(decode(url).unwrap_err().message.contains(words), "{url}");
        }
        assert_eq!([contents("daté:,"), contents("https://data:80/")], [None; 2]);
    }
}
