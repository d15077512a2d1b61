//! The versions of the link. A rolling upgrade mixes releases, so a start names the least version that
//! it needs, and a router sends it only to a worker whose hello has that version.

use baton_core::{JobSpec, Pooling, Task};

/// A version of the link. It rises when a start gains a field that a worker must not ignore.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32);

impl Version {
    /// The version of the first release.
    pub const FIRST: Self = Self(1);
    /// Adds `Start.even_if_draining`.
    pub const EVEN_IF_DRAINING: Self = Self(2);
    /// Adds banned runs of tokens, allowed tokens, and strict and described tools.
    pub const RESTRICTIONS: Self = Self(3);
    /// Adds `Start.peer` and `Prefetch`, and serves pages to other workers.
    pub const PEER_FETCH: Self = Self(4);
    /// Adds adapters, switches of weights, and processed log-probs.
    pub const ADAPTERS: Self = Self(5);
    /// Adds images, reranking, and pooling by the first token.
    pub const ENCODERS: Self = Self(6);
    /// The newest that this release knows.
    pub const NEWEST: Self = Self::ENCODERS;

    /// The least version that has every field that `job` sets.
    pub fn needed_by(job: &JobSpec) -> Self {
        // The newest version comes first, since the first match wins.
        if !job.media.is_empty() || matches!(job.task, Task::Rerank { .. } | Task::Embed(Pooling::First)) {
            return Self::ENCODERS;
        }
        let is_processed = match &job.task {
            Task::Generate(generation) => generation.processed_logprobs,
            Task::Score(scoring) => scoring.processed.is_some(),
            Task::Embed(_) | Task::Rerank { .. } => false,
        };
        if is_processed || job.adapter.is_some() {
            return Self::ADAPTERS;
        }
        let Task::Generate(generation) = &job.task else { return Self::FIRST };
        let has_later_tools = generation.tools.as_ref().is_some_and(|tools| tools.strict || tools.described);
        if has_later_tools || generation.sampling.is_restricted() { Self::RESTRICTIONS } else { Self::FIRST }
    }
}

impl Default for Version {
    fn default() -> Self {
        Self::NEWEST
    }
}
