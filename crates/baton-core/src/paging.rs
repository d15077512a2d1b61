//! Which pages a sequence needs in each cache group. Engines allocate by these rules, and routers predict by them.

use std::ops::Range;

use crate::{CacheKind, STATES_PER_SEQUENCE, Window};

/// An odd constant whose multiples differ in many bits.
const GROUP_MASK_STEP: u64 = 0x9e37_79b9_7f4a_7c15;

/// A long sequence leaves periodic snapshots. The keys and values between two of them take this many times a
/// snapshot's memory.
const KV_PER_SNAPSHOT: usize = 2;
/// How many snapshots a sequence leaves besides its periodic ones: two at the end of its prompt, and one at the end
/// of its reply.
pub const END_SNAPSHOTS: usize = 3;

/// How one cache group maps positions to pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GroupPaging {
    /// What the group keeps.
    pub kind: CacheKind,
    /// Routers know a page of this group by its short hash XOR this mask.
    ///
    /// Groups of one kind hold and lose their pages together, so only the first of each kind has a mask and is
    /// reported. It is 0 for the first full group, or else for the first group. A router that knows nothing of
    /// groups therefore matches prompts against the group that keeps the most.
    pub report_mask: Option<u64>,
    page_tokens: usize,
}

impl GroupPaging {
    /// The indices of the pages that no token from `position` on can see.
    pub fn unseen(self, position: usize) -> Range<usize> {
        match self.kind {
            CacheKind::Full => 0..0,
            CacheKind::Sliding(Window { size, sinks }) => {
                let start = sinks.div_ceil(self.page_tokens).min(position / self.page_tokens);
                let end = (position + 1).saturating_sub(size) / self.page_tokens;
                start..end.max(start)
            }
            // A snapshot of the state has the index and the hash of the page at whose end it was taken.
            CacheKind::State { .. } => 0..(position / self.page_tokens).saturating_sub(1),
        }
    }

    /// The indices of the pages that a sequence needs in order to start after `pages` whole pages.
    ///
    /// The first range covers the attention sinks, and the second covers the window. For a full group the second
    /// range is every page, and for a recurrent state it is the last page alone.
    pub fn seen(self, pages: usize) -> [Range<usize>; 2] {
        let unseen = self.unseen(pages * self.page_tokens);
        [0..unseen.start, unseen.end..pages]
    }

    /// The most pages that a sequence of up to `length` tokens needs at once.
    pub fn most_pages(self, length: usize) -> usize {
        let pages_for = |tokens: usize| tokens.div_ceil(self.page_tokens);
        match self.kind {
            CacheKind::Full => pages_for(length),
            // A window seldom starts at a page boundary, so it touches one page more than it fills.
            CacheKind::Sliding(Window { size, sinks }) => {
                pages_for(length).min(pages_for(sinks) + pages_for(size) + 1)
            }
            CacheKind::State { pages } => STATES_PER_SEQUENCE * pages,
        }
    }
}

/// How all of a model's cache groups map positions to the pages of their one pool.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Paging {
    page_tokens: usize,
    groups: Vec<GroupPaging>,
}

impl Paging {
    /// Empty `kinds` mean one full group, because workers of the first release report no groups.
    pub fn new(page_tokens: u32, kinds: &[CacheKind]) -> Self {
        let page_tokens = page_tokens as usize;
        let kinds = if kinds.is_empty() { &[CacheKind::Full] } else { kinds };
        let unmasked = kinds.iter().position(|&kind| kind == CacheKind::Full).unwrap_or(0);
        let group = |(index, &kind): (usize, &CacheKind)| {
            let mask = if index == unmasked { 0 } else { GROUP_MASK_STEP.wrapping_mul(index as u64 + 1) };
            let is_first_of_kind = !kinds[..index].contains(&kind);
            GroupPaging { kind, report_mask: is_first_of_kind.then_some(mask), page_tokens }
        };
        Self { page_tokens, groups: kinds.iter().enumerate().map(group).collect() }
    }

    /// The tokens in a page.
    pub fn page_tokens(&self) -> usize {
        self.page_tokens
    }

    /// The cache groups in the model's order; never empty.
    pub fn groups(&self) -> &[GroupPaging] {
        &self.groups
    }

    /// The groups that have page tables, which are all but the group of a recurrent state.
    pub fn kv_groups(&self) -> &[GroupPaging] {
        &self.groups[..self.groups.len() - usize::from(self.has_state())]
    }

    /// The pages that one recurrent state fills. 0 if the model has none.
    pub fn state_pages(&self) -> usize {
        self.groups.last().map_or(0, |group| group.kind.state_pages())
    }

    /// Whether the model has recurrent layers.
    pub fn has_state(&self) -> bool {
        self.state_pages() > 0
    }

    /// The group numbers that a snapshot's pages are cached under, one for each page. They follow the numbers of the
    /// KV groups, so the end of the range is also the count of all group numbers.
    pub fn snapshot_groups(&self) -> Range<usize> {
        let first = self.kv_groups().len();
        first..first + self.state_pages()
    }

    /// The number of pages between two periodic snapshots. The spacing limits how much a cache hit must compute
    /// again, while the snapshots take at most a third of the sequence's memory.
    pub fn snapshot_spacing(&self) -> usize {
        (KV_PER_SNAPSHOT * self.state_pages()).div_ceil(self.kv_groups().len().max(1)).max(1)
    }

    /// How many pages a lower tier needs for a sequence of `tokens` tokens, including its snapshots.
    pub fn tier_pages(&self, tokens: usize) -> usize {
        let pages = self.pages_for(tokens);
        let snapshots = if pages == 0 { 0 } else { pages / self.snapshot_spacing() + END_SNAPSHOTS };
        let of_snapshots = snapshots.saturating_mul(self.state_pages());
        pages.saturating_mul(self.kv_groups().len()).saturating_add(of_snapshots)
    }

    /// Whether any group frees pages behind a window.
    pub fn has_window(&self) -> bool {
        self.groups.iter().any(|group| group.kind.window().is_some())
    }

    /// The length of a page table that covers `tokens` positions.
    pub fn pages_for(&self, tokens: usize) -> usize {
        tokens.div_ceil(self.page_tokens)
    }

    /// The most pages that a sequence of up to `length` tokens needs at once, over all groups.
    pub fn most_pages(&self, length: usize) -> usize {
        self.groups.iter().map(|group| group.most_pages(length)).fold(0, usize::saturating_add)
    }

    /// The most pages that a sequence of any length holds at once, or `None` if that exceeds `pool_pages`. Only a
    /// model whose every KV group has a window gives `Some`.
    pub fn window_pages(&self, pool_pages: u32) -> Option<u32> {
        let pages = u32::try_from(self.most_pages(usize::MAX)).ok()?;
        (pages <= pool_pages).then_some(pages)
    }

    /// The tokens of the longest sequence that fits a pool of `pool_pages`, or `usize::MAX` if any does.
    pub fn longest_sequence(&self, pool_pages: u32) -> usize {
        if self.window_pages(pool_pages).is_some() {
            return usize::MAX;
        }
        // Bisect the length in pages. Here a sequence with more pages than the pool never fits.
        let mut fits = 0;
        let mut too_long = pool_pages as usize + 1;
        while too_long - fits > 1 {
            let middle = fits.midpoint(too_long);
            if self.most_pages(middle * self.page_tokens) <= pool_pages as usize {
                fits = middle;
            } else {
                too_long = middle;
            }
        }
        fits * self.page_tokens
    }

    /// The longest prefix of a prompt, in pages and at most `pages`, that every group has cached enough of to start a
    /// sequence after it.
    ///
    /// `first_missing` is given a group and a range of page indices, and finds the first that is not cached.
    pub fn longest_hit(
        &self,
        pages: usize,
        mut first_missing: impl FnMut(usize, Range<usize>) -> Option<usize>,
    ) -> usize {
        let groups = || self.groups.iter().enumerate();
        let mut hit = pages;
        // A full group that serves a prefix serves every shorter one, so it is asked only once.
        for (index, _) in groups().filter(|(_, group)| group.kind == CacheKind::Full) {
            hit = first_missing(index, 0..hit).unwrap_or(hit);
        }
        // If a window lacks a page, every shorter hit that still includes the page needs it too. So the next hit to
        // try ends just before that page, and all windows are asked again.
        while let Some(missing) = groups()
            .filter(|(_, group)| group.kind != CacheKind::Full)
            .flat_map(|(index, group)| group.seen(hit).map(|range| (index, range)))
            .find_map(|(index, range)| first_missing(index, range))
        {
            hit = missing;
        }
        hit
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::NoiseKey;

    const fn sliding(size: usize, sinks: usize) -> CacheKind {
        CacheKind::Sliding(Window { size, sinks })
    }

    const FULL: CacheKind = CacheKind::Full;
    const MODELS: [&[CacheKind]; 6] = [
        &[FULL],
        &[FULL, FULL, FULL],
        &[sliding(9, 0)],
        &[sliding(6, 5), FULL, sliding(6, 5)],
        &[sliding(1, 0), FULL],
        &[sliding(3, 0), sliding(14, 2)],
    ];

    /// Whether a token at `position` attends to any earlier position on a page of 4.
    fn reads(kind: CacheKind, position: usize, page: usize) -> bool {
        let sees = |earlier: usize| {
            kind.window().is_none_or(|Window { size, sinks }| earlier < sinks || earlier + size > position)
        };
        (4 * page..4 * page + 4).any(sees)
    }

    #[test]
    fn a_hit_is_the_longest_prefix_after_which_no_group_reads_a_missing_page() {
        for (kinds, seed) in MODELS.into_iter().flat_map(|kinds| (0..300).map(move |seed| (kinds, seed))) {
            let is_cached = |group: usize, page: usize| {
                !NoiseKey::new(seed, group as u32, page as u32).0.is_multiple_of(3 + seed % 20)
            };
            let can_start = |hit: usize| {
                let serves = |(group, &kind): (usize, &CacheKind)| {
                    (0..hit).all(|page| is_cached(group, page) || !reads(kind, 4 * hit, page))
                };
                kinds.iter().enumerate().all(serves)
            };
            let hit = Paging::new(4, kinds)
                .longest_hit(20, |group, mut pages| pages.find(|&page| !is_cached(group, page)));
            assert_eq!(Some(hit), (0..=20).rfind(|&hit| can_start(hit)), "{kinds:?}, seed {seed}");
        }
    }

    #[test]
    fn the_longest_sequence_leaves_every_group_its_pages() {
        let five_to_one = [[sliding(16, 0); 5].as_slice(), &[FULL]].concat();
        let cases: [(&[CacheKind], u32, usize); 8] = [
            (&[], 10, 40),
            (&[FULL, FULL, FULL], 10, 12),
            (&[sliding(16, 2)], 6, usize::MAX),
            (&[sliding(16, 2)], 5, 20),
            // Each window takes 5 pages, and the full group has the rest.
            (&five_to_one, 125, 400),
            (&five_to_one, 29, 16),
            (&five_to_one, 5, 0),
            (&[sliding(4, 0), sliding(400, 0)], 12, 40),
        ];
        for (kinds, pool_pages, tokens) in cases {
            assert_eq!(
                Paging::new(4, kinds).longest_sequence(pool_pages),
                tokens,
                "{kinds:?} in {pool_pages}"
            );
        }
    }

    #[test]
    fn a_state_needs_only_the_snapshot_at_the_end_of_a_hit() {
        let paging = Paging::new(4, &[FULL, CacheKind::State { pages: 5 }]);
        let hit = |kv_pages: usize| {
            paging.longest_hit(20, |group, mut pages| {
                pages.find(|page| if group == 0 { *page >= kv_pages } else { ![3, 11].contains(page) })
            })
        };
        assert_eq!([3, 4, 11, 12, 20].map(hit), [0, 4, 4, 12, 12]);
    }

    #[test]
    fn a_tier_has_room_for_the_snapshots_of_its_tokens() {
        let hybrid = Paging::new(4, &[FULL, FULL, CacheKind::State { pages: 10 }]);
        assert_eq!((hybrid.snapshot_spacing(), hybrid.snapshot_groups()), (10, 2..12));
        assert_eq!([0, 4, 400].map(|tokens| hybrid.tier_pages(tokens)), [0, 2 + 30, 200 + 130]);
        assert_eq!(Paging::new(4, &[FULL, FULL]).tier_pages(400), 200);
    }

    #[test]
    fn one_group_of_each_kind_is_reported_and_a_full_one_under_its_plain_hash() {
        let paging = Paging::new(4, &[sliding(6, 0), sliding(6, 0), FULL, sliding(9, 0), FULL]);
        let masks: Vec<_> = paging.groups().iter().map(|group| group.report_mask).collect();
        let [Some(first), None, Some(0), Some(second), None] = masks[..] else { panic!("{masks:?}") };
        assert!(first != 0 && second != 0 && first != second);
        assert_eq!(Paging::new(4, &[sliding(6, 0)]).groups()[0].report_mask, Some(0));
    }
}
