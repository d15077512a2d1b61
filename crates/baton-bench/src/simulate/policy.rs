//! The placement policies that can be compared.

use std::fmt;

use clap::ValueEnum;
use serde::Serialize;

use super::rivals::Rule;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Policy {
    Baton,
    RoundRobin,
    LeastLoaded,
    Sglang,
    Dynamo,
}

impl Policy {
    /// The rule of another project's router, or `None` for Baton's own dispatcher.
    pub(super) fn rival(self) -> Option<Rule> {
        match self {
            Self::Baton => None,
            Self::RoundRobin => Some(Rule::RoundRobin),
            Self::LeastLoaded => Some(Rule::LeastLoaded),
            Self::Sglang => Some(Rule::Sglang),
            Self::Dynamo => Some(Rule::Dynamo),
        }
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_possible_value().map_or(Ok(()), |value| f.write_str(value.get_name()))
    }
}
