//! LoRA adapters, as routers, workers and engines name them.

use std::fmt;
use std::str::FromStr;

/// A digest of everything that decides an adapter's results: its layers, scales and weights.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AdapterDigest(pub [u8; 16]);

/// 32 hexadecimal digits.
impl fmt::Display for AdapterDigest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", u128::from_be_bytes(self.0))
    }
}

impl fmt::Debug for AdapterDigest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for AdapterDigest {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        u128::from_str_radix(text, 16).map(|number| Self(number.to_be_bytes()))
    }
}

/// All that a worker needs to get an adapter that it lacks.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AdapterSpec {
    /// The digest that the files at `source` must have.
    pub digest: AdapterDigest,
    /// An absolute path to a folder, or a hub id with its commit as `OWNER/NAME@COMMIT`.
    pub source: String,
    /// The size of its weights in host memory.
    pub bytes: u64,
}

/// What one adapter name stands for among the workers of a model.
///
/// Every worker keeps all entries, and routers pass the newest of each name to the workers that lack it. So the
/// fleet agrees without a leader, and an entry lasts for as long as any worker or router does.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AdapterEntry {
    /// What callers put in `model`.
    pub name: String,
    /// When a router made the entry, in microseconds of Unix time. A newer entry always has a greater stamp.
    ///
    /// The stamp is 0 for an adapter from a worker's own settings. Routers do not pass such entries on, so an adapter
    /// that is taken out of the settings disappears with the last worker that has it.
    pub stamp: u64,
    /// `None` once the name has been removed.
    pub adapter: Option<AdapterSpec>,
}

impl AdapterEntry {
    /// Whether this entry takes the place of `other`, which has the same name.
    pub fn supersedes(&self, other: &Self) -> bool {
        (self.stamp, &self.adapter) > (other.stamp, &other.adapter)
    }
}

/// Where a worker holds an adapter's weights, from the slowest place to the fastest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Residence {
    /// The worker would have to read it from its source.
    #[default]
    Absent,
    /// In host memory.
    Host,
    /// In one of the device's slots, and in host memory too.
    Device,
}
