//! The prefixes that requests hit most often, with which a new worker is warmed.

use std::cmp::Reverse;
use std::sync::Arc;

use baton_core::{PageHash, Paging, Tier};

use super::RevisionState;
use crate::{Peer, Prefetch, WorkerId};

/// The most prefixes that are counted at once.
const TRACKED: usize = 32;
/// A count stops here, so that a prefix which has gone cold is soon forgotten.
const MOST_HITS: u32 = 64;
/// A prefix is hot from this many hits on. One conversation does not reach it, as each turn hits a new prefix.
const HOT: u32 = 3;
/// Warming fills at most one part in this many of a worker's pool.
const POOL_PARTS: usize = 4;

/// Counts hits with the Misra-Gries algorithm, which finds the frequent items of a stream in bounded memory.
#[derive(Debug, Default)]
pub(crate) struct HotPrefixes(Vec<CountedPrefix>);

#[derive(Debug)]
struct CountedPrefix {
    /// The hash of the prefix's last page, which stands for all of it.
    name: PageHash,
    /// A prompt that begins with the prefix.
    prompt: Arc<[PageHash]>,
    pages: usize,
    hits: u32,
}

impl HotPrefixes {
    /// Counts a hit of a prompt's first `pages` pages.
    pub(crate) fn count(&mut self, prompt: &Arc<[PageHash]>, pages: usize) {
        let Some(&name) = pages.checked_sub(1).and_then(|last| prompt.get(last)) else { return };
        if let Some(known) = self.0.iter_mut().find(|known| known.name == name) {
            known.hits = MOST_HITS.min(known.hits + 1);
        } else if self.0.len() < TRACKED {
            self.0.push(CountedPrefix { name, prompt: Arc::clone(prompt), pages, hits: 1 });
        } else {
            for other in &mut self.0 {
                other.hits -= 1;
            }
            self.0.retain(|other| other.hits > 0);
        }
    }

    fn hottest_first(&self) -> impl Iterator<Item = &[PageHash]> {
        let mut hot: Vec<_> = self.0.iter().filter(|prefix| prefix.hits >= HOT).collect();
        hot.sort_by_key(|prefix| Reverse(prefix.hits));
        hot.into_iter().map(|prefix| &prefix.prompt[..prefix.pages])
    }
}

/// The most pages that a cached prefix of `tokens` tokens takes. It has one snapshot, and no state to write.
fn cached_pages(paging: &Paging, tokens: usize) -> usize {
    let kv_pages: usize = paging.kv_groups().iter().map(|group| group.most_pages(tokens)).sum();
    kv_pages + paging.state_pages()
}

impl RevisionState {
    /// The prefetches that give a new worker the hot prefixes which its peers hold. Nothing waits for them.
    /// `last_id` is the id of the latest job on any link.
    pub(crate) fn warm(&self, id: WorkerId, last_id: &mut u64) -> Vec<Prefetch> {
        let mut prefetches = Vec::new();
        let Some(worker) = self.worker_at(id.number).filter(|worker| !worker.draining) else {
            return prefetches;
        };
        let paging = worker.details.spec.paging();
        let mut spare_pages = worker.details.spec.capacity.pages as usize / POOL_PARTS;
        for prefix in self.hot_prefixes.hottest_first() {
            let matches = self.index.matches(&prefix.iter().map(|page| page.short()).collect::<Vec<_>>());
            let mut sources = self.sources(&matches, u32::MAX).into_iter();
            let Some((_, source)) = sources.find(|(group, _)| Some(*group) == worker.peer_group) else {
                continue;
            };
            let Some(holder) = &self.workers[usize::from(source.worker_number)] else { continue };
            let pages = source.tokens / holder.page_tokens();
            let needed = cached_pages(&paging, source.tokens as usize);
            if pages <= matches.held(id.number)[Tier::Disk as usize] || needed > spare_pages {
                continue;
            }
            spare_pages -= needed;
            *last_id += 1;
            prefetches.push(Prefetch {
                worker: id,
                id: *last_id,
                peer: Peer { worker: holder.id, tokens: source.tokens },
                pages: prefix[..pages as usize].to_vec(),
                ticket: None,
            });
        }
        prefetches
    }
}
