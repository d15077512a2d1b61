//! Searches the prefix index for a request, and finds the best peer to fetch its pages from.

use std::cmp::Reverse;
use std::time::Duration;

use super::RevisionState;
use super::entry::RequestEntry;
use crate::Request;
use crate::index::Matches;
use crate::reuse::FetchSource;
use crate::search::PrefixSearch;
use crate::worker::Worker;
use crate::worker_spec::PeerGroup;

/// The best source of a peer group so far.
struct Holder<'a> {
    group: PeerGroup,
    worker: &'a Worker,
    rank: SourceRank,
}

/// The greatest rank is the best source.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct SourceRank {
    pages: u32,
    pages_in_memory: u32,
    streams: Reverse<i64>,
}

impl RevisionState {
    pub(crate) fn search(&self, now: Duration, request: &Request) -> PrefixSearch {
        let cacheable_tokens = request.cacheable_tokens.min(request.prompt_tokens);
        let mut pages = &request.pages[..];
        // A match of keys and values can be cut to what the request may take from the cache, but a snapshot beyond
        // that point is useless. So the search itself must stop there.
        if self.index.has_states()
            && let Some(worker) = self.workers().next()
        {
            pages = &pages[..pages.len().min((cacheable_tokens / worker.page_tokens()) as usize)];
        }
        let matches = self.index.matches(pages);
        let sources = self.sources(&matches, cacheable_tokens);
        PrefixSearch { matches, sources, at: now, version: self.index_version }
    }

    /// Like [`Self::search`], for a request that may be running. Its worker then also has the pages of its output,
    /// which a search for the prompt does not find.
    pub(crate) fn search_again(&self, now: Duration, entry: &RequestEntry) -> PrefixSearch {
        let mut search = self.search(now, &entry.request);
        if let Some(job) = entry.job.filter(|job| job.has_token)
            && let Some(worker) = &self.workers[usize::from(job.worker_number)]
            && let Some(group) = worker.peer_group
        {
            // The newest token has not been computed yet, and only whole pages travel.
            let computed = (entry.request.tokens() as u32).saturating_add(entry.output_tokens) - 1;
            let tokens = computed - computed % worker.page_tokens();
            let source = FetchSource {
                worker_number: job.worker_number,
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

    /// In each peer group, the worker with the longest match. Ties go to the worker with the most pages in memory,
    /// and then to the least busy, which spreads the fetches of a hot prefix.
    pub(crate) fn sources(&self, matches: &Matches, most_tokens: u32) -> Vec<(PeerGroup, FetchSource)> {
        let mut holders: Vec<Holder> = Vec::new();
        for worker in self.workers() {
            let Some(group) = worker.peer_group else { continue };
            let [_, pages_in_memory, pages] = matches.held(worker.id.number);
            let rank =
                SourceRank { pages, pages_in_memory, streams: Reverse(worker.load_summary.running as i64) };
            let holder = Holder { group, worker, rank };
            match holders.iter_mut().find(|other| other.group == group) {
                Some(best) if holder.rank > best.rank => *best = holder,
                Some(_) => {}
                None => holders.push(holder),
            }
        }
        let source = |Holder { group, worker, .. }| {
            let page_tokens = worker.page_tokens();
            let [_, memory_tokens, tokens] = matches
                .held(worker.id.number)
                .map(|pages| pages.min(most_tokens / page_tokens) * page_tokens);
            let worker_number = worker.id.number;
            let disk_page_seconds = worker.load_summary.copying.disk_page_seconds;
            (tokens > 0).then_some((
                group,
                FetchSource { worker_number, tokens, memory_tokens, disk_page_seconds, is_generating: false },
            ))
        };
        holders.into_iter().filter_map(source).collect()
    }
}
