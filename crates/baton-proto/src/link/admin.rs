//! Adapters and new weights on the wire.

use baton_core::{AdapterDigest, AdapterEntry, AdapterSpec, Error, Residence, Result};

use super::wire::answer::Outcome;
use super::{required, wire};

/// Weights that a worker can switch to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Checkpoint {
    /// An absolute path, a hub id with its commit, or a bucket's URL.
    pub source: String,
    /// The model's revision, as a worker serves it.
    pub revision: String,
    /// When a router began the update, in microseconds of Unix time. 0 for one that has only been read.
    pub stamp: u64,
}

/// How one of a link's admin commands ended.
#[derive(Clone, Debug, PartialEq)]
pub struct Answer {
    /// The id of the command.
    pub id: u64,
    /// What the worker read, or why it could not.
    pub outcome: Result<Found>,
}

/// What a worker found at a source.
#[derive(Clone, Debug, PartialEq)]
pub enum Found {
    /// An adapter, which is now in the worker's host memory.
    Adapter(AdapterSpec),
    /// A checkpoint that can replace the worker's weights.
    Checkpoint(Checkpoint),
}

/// Where a worker holds one adapter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AdapterResidence {
    /// The adapter's digest.
    pub digest: AdapterDigest,
    /// Where the adapter is now.
    pub residence: Residence,
}

mirror! {
    Checkpoint, wire::Checkpoint { source, revision, stamp }
}

fn digest(bytes: Vec<u8>) -> Result<AdapterDigest> {
    required(bytes.try_into().ok(), "adapter digest").map(AdapterDigest)
}

impl From<AdapterSpec> for wire::Adapter {
    fn from(AdapterSpec { digest, source, bytes }: AdapterSpec) -> Self {
        Self { digest: digest.0.into(), source, bytes }
    }
}

impl TryFrom<wire::Adapter> for AdapterSpec {
    type Error = Error;

    fn try_from(adapter: wire::Adapter) -> Result<Self> {
        Ok(Self { digest: digest(adapter.digest)?, source: adapter.source, bytes: adapter.bytes })
    }
}

impl From<AdapterEntry> for wire::AdapterEntry {
    fn from(AdapterEntry { name, stamp, adapter }: AdapterEntry) -> Self {
        Self { name, stamp, adapter: adapter.map(Into::into) }
    }
}

impl TryFrom<wire::AdapterEntry> for AdapterEntry {
    type Error = Error;

    fn try_from(wire::AdapterEntry { name, stamp, adapter }: wire::AdapterEntry) -> Result<Self> {
        Ok(Self { name, stamp, adapter: adapter.map(TryInto::try_into).transpose()? })
    }
}

impl From<AdapterResidence> for wire::AdapterResidence {
    fn from(AdapterResidence { digest, residence }: AdapterResidence) -> Self {
        let residence = match residence {
            Residence::Absent => wire::Residence::Unspecified,
            Residence::Host => wire::Residence::Host,
            Residence::Device => wire::Residence::Device,
        };
        Self { digest: digest.0.into(), residence: residence.into() }
    }
}

impl TryFrom<wire::AdapterResidence> for AdapterResidence {
    type Error = Error;

    fn try_from(message: wire::AdapterResidence) -> Result<Self> {
        let residence = match message.residence() {
            wire::Residence::Unspecified => Residence::Absent,
            wire::Residence::Host => Residence::Host,
            wire::Residence::Device => Residence::Device,
        };
        Ok(Self { digest: digest(message.digest)?, residence })
    }
}

impl From<Answer> for wire::Answer {
    fn from(Answer { id, outcome }: Answer) -> Self {
        let outcome = match outcome {
            Ok(Found::Adapter(adapter)) => Outcome::Adapter(adapter.into()),
            Ok(Found::Checkpoint(checkpoint)) => Outcome::Checkpoint(checkpoint.into()),
            Err(error) => Outcome::Failed(error.into()),
        };
        Self { id, outcome: Some(outcome) }
    }
}

impl TryFrom<wire::Answer> for Answer {
    type Error = Error;

    fn try_from(answer: wire::Answer) -> Result<Self> {
        let outcome = match required(answer.outcome, "outcome")? {
            Outcome::Adapter(adapter) => Ok(Found::Adapter(adapter.try_into()?)),
            Outcome::Checkpoint(checkpoint) => Ok(Found::Checkpoint(checkpoint.into())),
            Outcome::Failed(failed) => Err(failed.into()),
        };
        Ok(Self { id: answer.id, outcome })
    }
}
