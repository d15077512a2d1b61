//! The parts of an error that are safe to log: short, and free of prompts and keys.

use std::collections::HashSet;
use std::sync::LazyLock;

use baton_core::{Error, Reason};
use baton_proto::v1::DESCRIPTORS;
use prost::Message;
use prost_types::FileDescriptorSet;

const MAX_FIELD_BYTES: usize = 64;
const MAX_DETAIL_BYTES: usize = 300;

/// The name of every field of the public messages.
static FIELD_NAMES: LazyLock<HashSet<String>> = LazyLock::new(|| {
    let files = FileDescriptorSet::decode(DESCRIPTORS).unwrap_or_default().file;
    let messages = files.into_iter().flat_map(|file| file.message_type);
    messages.flat_map(|message| message.field).filter_map(|field| field.name).collect()
});

/// The ways in which a request can be invalid. Callers see `INVALID_REQUEST` or a bare status for all of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum InvalidKind {
    /// A field is missing, has the wrong type, or is out of range.
    BadValue,
    UnknownField,
    BadJson,
    TooLarge,
    /// The connection ended in the middle of an HTTP body.
    Truncated,
    UnknownRoute,
    /// A gRPC message is not the protobuf of its call.
    Undecodable,
}

impl InvalidKind {
    pub(crate) const ALL: [Self; 7] = [
        Self::BadValue,
        Self::UnknownField,
        Self::BadJson,
        Self::TooLarge,
        Self::Truncated,
        Self::UnknownRoute,
        Self::Undecodable,
    ];

    /// The value of `cause` in logs and metrics.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::BadValue => "bad_value",
            Self::UnknownField => "unknown_field",
            Self::BadJson => "bad_json",
            Self::TooLarge => "too_large",
            Self::Truncated => "truncated",
            Self::UnknownRoute => "unknown_route",
            Self::Undecodable => "undecodable",
        }
    }
}

/// An error, as a request's log line gives it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ErrorSummary {
    pub(crate) reason: Reason,
    /// Set if `reason` is [`Reason::InvalidRequest`].
    pub(crate) invalid_kind: Option<InvalidKind>,
    /// The path of the field at fault, such as `messages[0].role`.
    pub(crate) field: Option<String>,
    /// The start of the error's message. Unset for the reasons whose messages may quote a prompt.
    pub(crate) detail: Option<String>,
}

impl ErrorSummary {
    pub(crate) fn of(error: &Error) -> Self {
        let message = &error.message;
        match error.reason {
            Reason::InvalidRequest => Self::invalid(InvalidKind::BadValue).with_field(leading_field(message)),
            Reason::Internal => Self::with_reason(Reason::Internal),
            reason => {
                let detail = message[..message.floor_char_boundary(MAX_DETAIL_BYTES)].to_owned();
                Self { detail: Some(detail), ..Self::with_reason(reason) }
            }
        }
    }

    pub(crate) fn with_reason(reason: Reason) -> Self {
        Self { reason, invalid_kind: None, field: None, detail: None }
    }

    pub(crate) fn invalid(kind: InvalidKind) -> Self {
        Self { invalid_kind: Some(kind), ..Self::with_reason(Reason::InvalidRequest) }
    }

    /// Names the field at fault. A caller can put any text into a JSON key, so only what looks like a path is kept.
    pub(crate) fn with_field(self, path: Option<&str>) -> Self {
        let is_path_byte = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.[]".contains(&byte);
        let path = path.filter(|path| path.len() <= MAX_FIELD_BYTES && path.bytes().all(is_path_byte));
        Self { field: path.map(str::to_owned).or(self.field), ..self }
    }

    /// One word for why the request failed: its [`InvalidKind`], or else its reason in lower case.
    pub(crate) fn cause(&self) -> String {
        self.invalid_kind.map_or_else(|| self.reason.name().to_lowercase(), |kind| kind.name().to_owned())
    }
}

/// The path of the gRPC field that a message starts with, if it starts with one.
fn leading_field(message: &str) -> Option<&str> {
    let path = message.split([' ', ':', ',']).next()?;
    let is_known = |part: &str| FIELD_NAMES.contains(part) || part.bytes().all(|byte| byte.is_ascii_digit());
    (path.starts_with(char::is_alphabetic) && path.split(['.', '[', ']']).all(is_known)).then_some(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_invalid_request_keeps_only_the_name_of_a_real_field() {
        for (message, field) in [
            ("top_p is 1.5; it must be at most 1", Some("top_p")),
            ("messages[2].parts[0]: the image is not valid base64", Some("messages[2].parts[0]")),
            ("the chat template raised: a secret", None),
            ("secret is not allowed", None),
            ("4111 is not allowed", None),
        ] {
            let summary = ErrorSummary::of(&Error::invalid(message));
            assert_eq!((summary.field.as_deref(), summary.detail), (field, None), "{message}");
        }
    }

    #[test]
    fn a_long_message_is_cut_between_characters() {
        let error = Error::new(Reason::ModelNotFound, format!("a{}", "é".repeat(1000)));
        assert_eq!(ErrorSummary::of(&error).detail.unwrap().len(), MAX_DETAIL_BYTES - 1);
    }
}
