//! The link between a router and a worker: its messages in the words of `baton-core`, and their
//! conversions to and from the [`wire`].

/// Converts both ways between a core struct and a wire struct with the same fields. A field after a
/// semicolon differs in type, and gives its value on the wire, then its value in the core struct.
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
    /// What decides the worker's bits. Empty when it cannot promise batch invariance.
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
    /// The bytes of one cache group's page as it travels, over all ranks. 0 if its pages do not travel.
    pub page_bytes: u64,
    /// The most pages that each lower tier holds.
    pub tier_capacity: TierPages,
    /// The pages in host memory, named as in a [`PageEvent`].
    pub host_pages: Vec<u64>,
    /// The pages on disk, named likewise.
    pub disk_pages: Vec<u64>,
    /// How many adapters the device holds at once. With 0, the worker takes none.
    pub adapter_slots: u32,
    /// One for each name that it knows, removed ones included.
    pub adapters: Vec<AdapterEntry>,
    /// The adapters that it holds.
    pub residences: Vec<AdapterResidence>,
    /// When the process started, in microseconds of Unix time. 0 from an earlier release.
    pub started_at: u64,
    /// The revision that it started with. Empty from an earlier release.
    pub first_revision: String,
    /// Set once its weights have been switched.
    pub switched_to: Option<Checkpoint>,
}

/// What happened on a worker since its last message.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Update {
    /// News of this link's jobs, by the id of their start, in order.
    pub reports: Vec<(u64, Report)>,
    /// Changes to the cache, in order within each tier.
    pub pages: Vec<PageEvent>,
    /// The load after all that.
    pub load: Load,
    /// Whether the worker refuses new jobs. It runs those that it has until they are cancelled.
    pub draining: bool,
    /// The ids of this link's prefetches that have ended, well or not.
    pub prefetched: Vec<u64>,
    /// The entries that the worker has taken, from any router.
    pub adapters: Vec<AdapterEntry>,
    /// The adapters that have moved, in order.
    pub residences: Vec<AdapterResidence>,
    /// To this link's admin commands.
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

    /// Takes out the worker to fetch from. One whose address cannot be read is only a miss.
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
