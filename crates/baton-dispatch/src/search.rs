//! Where one request's pages are: what each worker holds, and whom the others would fetch from.

use std::time::Duration;

use crate::index::Matches;
use crate::reuse::FetchSource;
use crate::worker_spec::PeerGroup;

#[derive(Debug)]
pub(crate) struct PrefixSearch {
    pub(crate) matches: Matches,
    /// For each peer group that holds any of the prompt, the best worker to fetch from.
    pub(crate) sources: Vec<(PeerGroup, FetchSource)>,
    /// When the search was made.
    pub(crate) at: Duration,
    /// The revision's `index_version` at that time.
    pub(crate) version: u64,
}

impl PrefixSearch {
    /// The peer that the worker with this `number`, in this `group`, would fetch from.
    #[inline]
    pub(crate) fn source_for(&self, number: u16, group: Option<PeerGroup>) -> Option<&FetchSource> {
        let (_, source) = self.sources.iter().find(|(other, _)| Some(*other) == group)?;
        (source.worker_number != number).then_some(source)
    }

    /// The most tokens that any worker could fetch.
    pub(crate) fn most_shared_tokens(&self) -> u32 {
        self.sources.iter().map(|(_, source)| source.tokens).max().unwrap_or(0)
    }
}
