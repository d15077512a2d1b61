//! What kind of value a setting takes, as serde reports when it is given a wrong one.

use std::fmt;

use figment::error::Kind;

/// The kind of value that a setting takes.
pub(super) enum Expected {
    Boolean,
    WholeNumber {
        least: u8,
    },
    Number,
    Address,
    OneOf(&'static [&'static str]),
    List,
    /// A table with fixed keys, such as one tenant's settings.
    Table,
    /// A table whose keys the operator chooses, such as the tenants' names.
    Map,
}

impl Expected {
    /// `None` for a setting that takes any text, and for an error that is not about the kind of value.
    pub(super) fn from_error(error: &Kind) -> Option<Self> {
        match error {
            Kind::InvalidType(_, rust_type) | Kind::InvalidValue(_, rust_type) => match rust_type.as_str() {
                "a boolean" => Some(Self::Boolean),
                "usize" | "u8" | "u32" | "u64" => Some(Self::WholeNumber { least: 0 }),
                "f64" => Some(Self::Number),
                "socket address" => Some(Self::Address),
                "a sequence" => Some(Self::List),
                "a map" => Some(Self::Map),
                other if other.starts_with("a nonzero") => Some(Self::WholeNumber { least: 1 }),
                other if other.starts_with("struct") => Some(Self::Table),
                _ => None,
            },
            Kind::UnknownVariant(_, names) => Some(Self::OneOf(names)),
            Kind::Message(message) if message.contains("socket address") => Some(Self::Address),
            _ => None,
        }
    }
}

/// Completes the sentence "it must be ...".
impl fmt::Display for Expected {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Boolean => f.write_str("true or false"),
            Self::WholeNumber { least } => write!(f, "a whole number, at least {least}"),
            Self::Number => f.write_str("a number"),
            Self::Address => f.write_str("IP:PORT, such as 127.0.0.1:50051 or [::]:50051"),
            Self::OneOf(names) => write!(f, "one of {}", names.join(", ")),
            Self::List => f.write_str("a list"),
            Self::Table | Self::Map => f.write_str("a table"),
        }
    }
}
