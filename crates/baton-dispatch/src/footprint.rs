//! How many of a worker's pages some sequences take, given the model's cache groups.

use baton_core::CacheKind;

use crate::WorkerSpec;

/// A summary of a model's cache groups. It is small because every placement reads it for every worker.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Footprint {
    full_groups: u32,
    sliding_groups: u32,
    /// The most pages that one sequence holds in the sliding groups together.
    window_pages: u32,
    /// The pages of one recurrent state, or of one snapshot. 0 if the model has none.
    pub(crate) state_pages: u32,
}

impl Footprint {
    pub(crate) fn of(spec: &WorkerSpec) -> Self {
        // A worker of the first release reports no groups. It has one, and gives only the pages of its window.
        if let (Some(window_pages), []) = (spec.window_pages, &spec.cache_groups[..]) {
            return Self { full_groups: 0, sliding_groups: 1, window_pages, state_pages: 0 };
        }
        let mut footprint = Self { full_groups: 0, sliding_groups: 0, window_pages: 0, state_pages: 0 };
        for group in spec.paging().groups() {
            match group.kind {
                CacheKind::Full => footprint.full_groups += 1,
                CacheKind::Sliding(_) => {
                    let pages = u32::try_from(group.most_pages(usize::MAX)).unwrap_or(u32::MAX);
                    footprint.sliding_groups += 1;
                    footprint.window_pages = footprint.window_pages.saturating_add(pages);
                }
                CacheKind::State { pages } => {
                    footprint.state_pages = u32::try_from(pages).unwrap_or(u32::MAX)
                }
            }
        }
        footprint
    }

    /// The pages of `sequences` equally long, running sequences, whose page tables have `entries` entries together.
    #[inline]
    pub(crate) fn pages(self, entries: u32, sequences: u32) -> u32 {
        self.kv_pages(entries, sequences).saturating_add(sequences.saturating_mul(self.state_pages))
    }

    /// Like [`Self::pages`], but without the recurrent states.
    #[inline]
    pub(crate) fn kv_pages(self, entries: u32, sequences: u32) -> u32 {
        let in_windows =
            entries.saturating_mul(self.sliding_groups).min(self.window_pages.saturating_mul(sequences));
        entries.saturating_mul(self.full_groups).saturating_add(in_windows)
    }

    /// The pages that must be free for such sequences to start. An engine leaves room for one snapshot beside them.
    #[inline]
    pub(crate) fn pages_to_start(self, entries: u32, sequences: u32) -> u32 {
        self.pages(entries, sequences).saturating_add(self.state_pages)
    }

    /// An upper bound on the page table entries that a sequence reads in its widest group.
    pub(crate) fn most_seen_entries(self) -> u32 {
        if self.full_groups > 0 { u32::MAX } else { self.window_pages }
    }
}
