//! Which part of a generation a worker is meant for.

use serde::{Deserialize, Serialize};

/// Advice to routers. A worker runs any job that it is sent, whatever its role.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// Whole requests.
    #[default]
    Both,
    /// Long prompts, which are handed off after their first token.
    Prefill,
    /// Outputs, and prompts that are short or cached.
    Decode,
}

impl Role {
    /// Its name in flags and messages.
    pub fn name(self) -> &'static str {
        match self {
            Self::Both => "both",
            Self::Prefill => "prefill",
            Self::Decode => "decode",
        }
    }
}
