//! Where one request's pages are: what each worker holds, and whom the others would fetch from.

use std::cmp::Reverse;
use std::time::Duration;

use crate::Request;
use crate::entry::Entry;
use crate::index::Matches;
use crate::pool::Pool;
use crate::reuse::Source;
use crate::worker::{PeerGroup, Worker};

#[derive(Debug)]
pub(crate) struct Search {
    pub(crate) matches: Matches,
    /// The best of each peer group that holds any of it.
    sources: Vec<(PeerGroup, Source)>,
    pub(crate) at: Duration,
    /// The [`Pool::index_version`] then.
    pub(crate) version: u64,
}

/// The best source of a peer group so far.
struct Holder<'a> {
    group: PeerGroup,
    worker: &'a Worker,
    /// The pages that it holds, those of them in memory, and its streams. The greatest wins.
    rank: (u32, u32, Reverse<i64>),
}

impl Search {
    /// The peer that `worker` would fetch from.
    #[inline]
    pub(crate) fn source_for(&self, worker: &Worker) -> Option<&Source> {
        let (_, source) = self.sources.iter().find(|(group, _)| Some(*group) == worker.peer_group)?;
        (source.slot != worker.id.slot).then_some(source)
    }

    /// The most tokens that any worker could fetch.
    pub(crate) fn most_shared_tokens(&self) -> u32 {
        self.sources.iter().map(|(_, source)| source.tokens).max().unwrap_or(0)
    }
}

impl Pool {
    pub(crate) fn search(&self, now: Duration, request: &Request) -> Search {
        let cacheable_tokens = request.cacheable_tokens.min(request.prompt_tokens);
        let mut pages = &request.pages[..];
        // A match of KV can be cut to what the request may take from the cache, but a snapshot beyond that is of no use.
        if self.index.has_states()
            && let Some(worker) = self.workers().next()
        {
            pages = &pages[..pages.len().min((cacheable_tokens / worker.page_tokens()) as usize)];
        }
        let matches = self.index.matches(pages);
        let sources = self.sources(&matches, cacheable_tokens);
        Search { matches, sources, at: now, version: self.index_version }
    }

    /// The same for a request that may be running. Its worker then has its output too, which no index search finds.
    pub(crate) fn search_again(&self, now: Duration, entry: &Entry) -> Search {
        let mut search = self.search(now, &entry.request);
        if let Some(run) = entry.run.filter(|run| run.has_token)
            && let Some(worker) = &self.workers[usize::from(run.slot)]
            && let Some(group) = worker.peer_group
        {
            // The newest token has not been computed yet, and only whole pages travel.
            let computed = (entry.request.tokens() as u32).saturating_add(entry.output_tokens) - 1;
            let tokens = computed - computed % worker.page_tokens();
            let source = Source {
                slot: run.slot,
                tokens,
                memory_tokens: tokens,
                disk_page_seconds: 0.0,
                is_generating: true,
            };
            search.sources.retain(|(other, _)| *other != group);
            search.sources.push((group, source));
        }
        search
    }

    /// In each peer group, the worker with the longest match. Of equals it is the one that has most in
    /// memory, and then the least busy, which spreads the fetches of a hot prefix.
    pub(crate) fn sources(&self, matches: &Matches, most_tokens: u32) -> Vec<(PeerGroup, Source)> {
        let mut holders: Vec<Holder> = Vec::new();
        for worker in self.workers() {
            let Some(group) = worker.peer_group else { continue };
            let [_, in_memory, held] = matches.held(worker.id.slot);
            let holder =
                Holder { group, worker, rank: (held, in_memory, Reverse(worker.outlook.running as i64)) };
            match holders.iter_mut().find(|other| other.group == group) {
                Some(best) if holder.rank > best.rank => *best = holder,
                Some(_) => {}
                None => holders.push(holder),
            }
        }
        let source = |Holder { group, worker, .. }| {
            let page_tokens = worker.page_tokens();
            let [_, memory_tokens, tokens] =
                matches.held(worker.id.slot).map(|pages| pages.min(most_tokens / page_tokens) * page_tokens);
            let (slot, disk_page_seconds) = (worker.id.slot, worker.outlook.copying.disk_page_seconds);
            (tokens > 0).then_some((
                group,
                Source { slot, tokens, memory_tokens, disk_page_seconds, is_generating: false },
            ))
        };
        holders.into_iter().filter_map(source).collect()
    }
}
