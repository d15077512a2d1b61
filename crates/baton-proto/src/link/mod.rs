//! The link between a router and a worker: its messages as types of `baton-core`, and their conversions to
//! and from the generated types in [`wire`].

/// Implements `From` both ways between a core struct and a wire struct with the same fields. A field after a
/// semicolon has different types in the two; it is followed by its expression for the wire, and then by that
/// for the core struct.
macro_rules! mirror {
    ($($core:path, $wire:path { $($same:ident),* $(; $field:ident: $to_wire:expr, $to_core:expr)* })*) => {$(
        impl From<$core> for $wire {
            fn from($core { $($same,)* $($field,)* }: $core) -> Self {
                Self { $($same,)* $($field: $to_wire,)* }
            }
        }

        impl From<$wire> for $core {
            fn from($wire { $($same,)* $($field,)* }: $wire) -> Self {
                Self { $($same,)* $($field: $to_core,)* }
            }
        }
    )*};
}

mod admin;
mod encoders;
mod files;
mod groups;
mod job;
mod peer;
mod report;
mod scale;
mod version;
mod worker;

use std::time::Duration;

use baton_core::{
    AdapterEntry, CacheKind, Capacity, Error, JobSpec, Load, ModelCard, PageEvent, Reason, Report, Result,
    Role, TierPages, TokenId,
};

pub use admin::{AdapterResidence, Answer, Checkpoint, Found};
pub use files::IncomingFiles;
pub use peer::{Peer, Prefetch};
pub use scale::PoolScale;
pub use version::Version;

/// The generated types of `baton.link.v1`.
#[allow(missing_docs, clippy::all)]
pub mod wire {
    include!(concat!(env!("OUT_DIR"), "/baton.link.v1.rs"));
}

/// The metadata key under which a worker that is still loading names its model.
pub const LOADING_MODEL_KEY: &str = "baton-model-bin";
/// The longest that a live worker stays silent.
pub const HEARTBEAT: Duration = Duration::from_millis(500);
/// The largest message in either direction. A hello holds 8 bytes for each cached page.
pub const MAX_MESSAGE_BYTES: usize = 256 << 20;

/// A worker's first message on a link.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Hello {
    /// The newest version of the link that the worker knows.
    pub version: Version,
    /// Random for each process and each switch of its weights, so that one worker under two addresses shows as one.
    pub instance: u64,
    /// The model.
    pub card: ModelCard,
    /// A digest of all that decides the worker's exact results. Empty if it cannot promise batch invariance.
    pub fingerprint: String,
    /// Such as "cpu avx2 x2".
    pub device: String,
    /// The number of ranks.
    pub tensor_parallel: u32,
    /// The engine's sizes.
    pub capacity: Capacity,
    /// The load now.
    pub load: Load,
    /// Whether the worker refuses new jobs.
    pub draining: bool,
    /// Every page on the device that can be shared, named as in a [`PageEvent`].
    pub pages: Vec<u64>,
    /// If every cache group has a window and all fit the pool: the most pages that a sequence of any length holds.
    pub window_pages: Option<u32>,
    /// The operator's limit on the tokens of a prompt and its output together.
    pub max_length: Option<u32>,
    /// What each of the model's cache groups keeps. Empty from an earlier release, whose models have one.
    pub cache_groups: Vec<CacheKind>,
    /// Which part of a generation the worker is meant for.
    pub role: Role,
    /// The size in transit of one cache group's page, over all ranks. 0 if the worker does not share pages.
    pub page_bytes: u64,
    /// The most pages that each lower tier holds.
    pub tier_capacity: TierPages,
    /// The pages in host memory, named as in a [`PageEvent`].
    pub host_pages: Vec<u64>,
    /// The pages on disk, named likewise.
    pub disk_pages: Vec<u64>,
    /// How many adapters the device holds at once. With 0, the worker takes none.
    pub adapter_slots: u32,
    /// One entry for each adapter name that the worker knows, including removed names.
    pub adapters: Vec<AdapterEntry>,
    /// The adapters that the worker holds.
    pub residences: Vec<AdapterResidence>,
    /// When the process started, in microseconds of Unix time. 0 from an earlier release.
    pub started_at: u64,
    /// The revision that the worker started with. Empty from an earlier release.
    pub first_revision: String,
    /// Set once the worker's weights have been switched.
    pub switched_to: Option<Checkpoint>,
}

/// What happened on a worker since its last message.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Update {
    /// The reports on this link's jobs, in order, each with the id of its job's start.
    pub reports: Vec<(u64, Report)>,
    /// Changes to the cache, in order within each tier.
    pub pages: Vec<PageEvent>,
    /// The worker's load after these reports.
    pub load: Load,
    /// Whether the worker refuses new jobs. It runs those that it has until they are cancelled.
    pub draining: bool,
    /// The ids of this link's prefetches that have ended, successfully or not.
    pub prefetched: Vec<u64>,
    /// The adapter entries that the worker has stored, from any router.
    pub adapters: Vec<AdapterEntry>,
    /// The adapters that have moved, in order.
    pub residences: Vec<AdapterResidence>,
    /// The answers to this link's admin commands.
    pub answers: Vec<Answer>,
}

impl wire::Start {
    /// The start of a job, with no request id and no trace context.
    pub fn new(id: u64, job: &JobSpec) -> Self {
        Self { id, job: Some(job.into()), version: Version::needed_by(job).0, ..Self::default() }
    }

    /// Asks a draining worker to accept the job all the same.
    #[must_use]
    pub fn even_if_draining(self) -> Self {
        Self { even_if_draining: true, version: self.version.max(Version::EVEN_IF_DRAINING.0), ..self }
    }

    /// Has the worker fetch the job's pages from `peer` before it computes any.
    #[must_use]
    pub fn fetching_from(self, peer: Peer) -> Self {
        Self { peer: Some(peer.into()), version: self.version.max(Version::PEER_FETCH.0), ..self }
    }

    /// Takes out the peer to fetch from. An unreadable address gives `None`, which only costs a cache miss.
    pub fn take_peer(&mut self) -> Option<Peer> {
        self.peer.take()?.try_into().ok()
    }

    /// Takes the job out, to be checked against the model.
    pub fn take_job(&mut self) -> Result<JobSpec> {
        let Version(newest) = Version::NEWEST;
        if self.version > newest {
            let message = format!(
                "the request needs version {} of the link, and its worker has {newest}; upgrade the workers",
                self.version
            );
            return Err(Error::new(Reason::Unavailable, message));
        }
        required(self.job.take(), "job")?.try_into()
    }
}

impl From<wire::link_request::Command> for wire::LinkRequest {
    fn from(command: wire::link_request::Command) -> Self {
        Self { command: Some(command) }
    }
}

impl From<Hello> for wire::LinkResponse {
    fn from(hello: Hello) -> Self {
        Self { message: Some(wire::link_response::Message::Hello(hello.into())) }
    }
}

fn malformed(what: &str) -> Error {
    Error::new(Reason::Internal, format!("a link message has no valid {what}"))
}

fn required<T>(field: Option<T>, name: &str) -> Result<T> {
    field.ok_or_else(|| malformed(name))
}

fn all_to_wire<Core: Into<Wire>, Wire>(items: Vec<Core>) -> Vec<Wire> {
    items.into_iter().map(Into::into).collect()
}

fn all_from_wire<Wire: TryInto<Core, Error = Error>, Core>(items: Vec<Wire>) -> Result<Vec<Core>> {
    items.into_iter().map(TryInto::try_into).collect()
}

fn numbers(tokens: &[TokenId]) -> Vec<u32> {
    tokens.iter().map(|token| token.0).collect()
}

fn tokens(numbers: Vec<u32>) -> Vec<TokenId> {
    numbers.into_iter().map(TokenId).collect()
}

#[cfg(test)]
mod released;
#[cfg(test)]
mod tests;
