//! The parts of a message that holds images.
//!
//! ```
//! use baton_client::{part, v1};
//!
//! let parts = vec![part::image_url("https://images.example.com/cat.png"), part::text("What is this?")];
//! let message = v1::Message { role: "user".into(), parts, ..Default::default() };
//! ```

use crate::v1::content_part::Kind;
use crate::v1::image::Source;
use crate::v1::{ContentPart, Image};

/// Text before, between or after images.
pub fn text(text: impl Into<String>) -> ContentPart {
    ContentPart { kind: Some(Kind::Text(text.into())) }
}

/// The bytes of a PNG, JPEG, WebP or GIF file.
pub fn image(file: Vec<u8>) -> ContentPart {
    image_from(Source::Data(file.into()))
}

/// A `data:` URL, or one on a host that the router lists in `--image-host`.
pub fn image_url(url: impl Into<String>) -> ContentPart {
    image_from(Source::Url(url.into()))
}

fn image_from(source: Source) -> ContentPart {
    ContentPart { kind: Some(Kind::Image(Image { source: Some(source) })) }
}
