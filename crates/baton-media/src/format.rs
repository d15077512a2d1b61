//! Recognizes an image file's format from its content.

use baton_core::{Error, Result, without_bom};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    Png,
    Jpeg,
    WebP,
    Gif,
}

impl Format {
    /// For an unsupported file, the error says what the file seems to be.
    pub(crate) fn of(bytes: &[u8]) -> Result<Self> {
        match bytes {
            [0x89, b'P', b'N', b'G', ..] => Ok(Self::Png),
            [0xff, 0xd8, 0xff, ..] => Ok(Self::Jpeg),
            [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => Ok(Self::WebP),
            [b'G', b'I', b'F', b'8', ..] => Ok(Self::Gif),
            _ => Err(Error::invalid(format!(
                "the image is {}; send a PNG, JPEG, WebP or GIF file",
                describe_other(bytes)
            ))),
        }
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Png => "PNG",
            Self::Jpeg => "JPEG",
            Self::WebP => "WebP",
            Self::Gif => "GIF",
        }
    }

    /// Whether the file ends too soon. Other data may follow an image, such as the video of a motion photo.
    pub(crate) fn is_cut_off(self, bytes: &[u8]) -> bool {
        match self {
            Self::Png => !holds(bytes, b"IEND"),
            // The decoder would silently paint the missing part grey. Only the scans are searched, since a thumbnail
            // before them has an end marker too.
            Self::Jpeg => !jpeg_scans(bytes).is_some_and(|scans| holds(scans, &[0xff, 0xd9])),
            Self::WebP => {
                let length = u32::from_le_bytes([bytes[4], bytes[5], bytes[6], bytes[7]]);
                bytes.len() - 8 < length as usize
            }
            // Only its first frame matters, and the decoder finds out whether that is whole.
            Self::Gif => false,
        }
    }
}

/// Whether `bytes` contains `marker`. It searches from the end, where a file's closing markers are.
fn holds(bytes: &[u8], marker: &[u8]) -> bool {
    bytes.windows(marker.len()).rev().any(|window| window == marker)
}

/// All that follows a JPEG file's headers.
fn jpeg_scans(mut bytes: &[u8]) -> Option<&[u8]> {
    loop {
        bytes = match *bytes {
            [0xff, 0xda, ..] => return Some(bytes),
            [0xff, 0xc0..=0xcf | 0xdb..=0xfe, high, low, ..] => {
                bytes.get(2 + usize::from(u16::from_be_bytes([high, low]))..)?
            }
            _ => bytes.get(1..)?,
        };
    }
}

fn describe_other(bytes: &[u8]) -> &'static str {
    let start = &bytes[..bytes.len().min(1024)];
    let text = String::from_utf8_lossy(start).to_lowercase();
    let text = without_bom(&text).trim_start();
    match start {
        [] => "empty",
        [_, _, _, _, b'f', b't', b'y', b'p', brands @ ..] => {
            let has = |brand: &[u8]| holds(&brands[..brands.len().min(32)], brand);
            if has(b"avif") || has(b"avis") {
                "an AVIF file"
            } else if has(b"hei") || has(b"mif1") || has(b"msf1") {
                "a HEIC file"
            } else {
                "a video"
            }
        }
        [b'I', b'I', 42 | 43, 0, ..] | [b'M', b'M', 0, 42 | 43, ..] => "a TIFF file",
        [b'B', b'M', ..] => "a BMP file",
        [0xff, 0x0a, ..] | [0, 0, 0, 12, b'J', b'X', b'L', ..] => "a JPEG XL file",
        [b'%', b'P', b'D', b'F', ..] => "a PDF document",
        _ if text.starts_with("<!doctype html") || text.contains("<html") => "an HTML page",
        _ if text.contains("<svg") => "an SVG drawing",
        // A data URL, or the start of a PNG, JPEG, WebP or GIF file in base64.
        _ if ["data:", "ivborw", "/9j/", "uklgr", "r0lgod"].iter().any(|start| text.starts_with(start)) => {
            "base64 text in place of a file's bytes"
        }
        _ => "in no format that Baton knows",
    }
}
