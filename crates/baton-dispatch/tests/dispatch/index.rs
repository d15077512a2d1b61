use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use baton_core::{CacheKind, PageEvent, Paging, Tier, Window};
use baton_dispatch::PrefixIndex;
use proptest::prelude::*;

/// Some on each side of a word's edge, and enough of them to crowd a page.
const WORKERS: [u16; 7] = [0, 1, 2, 63, 64, 65, 200];

/// A path down a binary tree that forks every 15 pages, so that prompts share prefixes as real ones do.
fn path(leaf: u64, length: usize) -> Arc<[u64]> {
    (0..length as u64).map(|depth| depth << 8 | leaf >> (3 - depth / 15)).collect()
}

#[derive(Clone, Debug)]
enum Change {
    Store(Arc<[u64]>),
    Evict(u64),
    Promise(Arc<[u64]>),
    Clear,
}

fn changes() -> impl Strategy<Value = Vec<(u16, Change)>> {
    let prompt = || (0..8u64, 1..=60usize).prop_map(|(leaf, length)| path(leaf, length));
    let change = prop_oneof![
        6 => prompt().prop_map(Change::Store),
        4 => prompt().prop_map(|pages| Change::Evict(pages[pages.len() - 1])),
        2 => prompt().prop_map(Change::Promise),
        1 => Just(Change::Clear),
    ];
    prop::collection::vec((prop::sample::select(&WORKERS[..]), change), 0..60)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn matches_equal_a_walk_of_each_workers_set(changes in changes()) {
        let mut index = PrefixIndex::default();
        let mut sets: BTreeMap<u16, BTreeSet<u64>> = WORKERS.map(|worker| (worker, BTreeSet::new())).into();
        for (worker, change) in changes {
            let set = sets.entry(worker).or_default();
            let mut promised: Arc<[u64]> = Arc::default();
            match change {
                Change::Store(pages) => {
                    set.extend(pages.iter());
                    pages.iter().for_each(|&page| index.apply(worker, PageEvent::Stored(Tier::Device, page)));
                }
                Change::Evict(page) => {
                    set.remove(&page);
                    index.apply(worker, PageEvent::Evicted(Tier::Device, page));
                }
                Change::Promise(pages) => {
                    index.credit(1, worker, &pages, &index.matches(&pages));
                    promised = pages;
                }
                Change::Clear => {
                    set.clear();
                    index.clear(worker);
                }
            }
            for pages in (0..8).map(|leaf| path(leaf, 60)) {
                let matches = index.matches(&pages);
                for (&holder, set) in &sets {
                    let held = pages.iter().take_while(|page| set.contains(page)).count();
                    let credit = pages.iter().zip(promised.iter()).take_while(|(one, other)| holder == worker && one == other);
                    prop_assert_eq!(matches.pages(holder) as usize, held.max(credit.count()));
                }
            }
            index.end_credit(1);
        }
        prop_assert_eq!(index.pages(), sets.values().map(BTreeSet::len).sum::<usize>());
    }

    #[test]
    fn each_tier_matches_what_it_and_the_faster_ones_hold_together(
        changes in prop::collection::vec((0..7usize, 0..3usize, 0..8u64, 0..20usize, 1..=20usize, prop::bool::weighted(0.7)), 0..80),
    ) {
        let slowest = |which: usize| Tier::ALL[which % 3];
        let mut index = PrefixIndex::default();
        let mut sets: [[BTreeSet<u64>; 3]; 7] = Default::default();
        for (which, worker) in WORKERS.into_iter().enumerate() {
            index.add_worker(worker, &Paging::new(4, &[]), slowest(which));
        }
        for (which, tier, leaf, first, length, is_stored) in changes {
            for &page in &path(leaf, 40)[first.saturating_sub(10)..][..length] {
                let event = if is_stored { PageEvent::Stored } else { PageEvent::Evicted };
                index.apply(WORKERS[which], event(Tier::ALL[tier], page));
                // A tier that the worker's hello did not name is ignored.
                if is_stored && Tier::ALL[tier] <= slowest(which) {
                    sets[which][tier].insert(page);
                } else {
                    sets[which][tier].remove(&page);
                }
            }
            let pages = path(leaf, 40);
            let matches = index.matches(&pages);
            for (worker, tiers) in WORKERS.into_iter().zip(&sets) {
                let down_to = |tier: usize| {
                    pages.iter().take_while(|page| tiers[..=tier].iter().any(|set| set.contains(page))).count() as u32
                };
                prop_assert_eq!(matches.held(worker), [0, 1, 2].map(down_to));
            }
        }
        let distinct = |tiers: &[BTreeSet<u64>; 3]| tiers.iter().flatten().collect::<BTreeSet<_>>().len();
        prop_assert_eq!(index.pages(), sets.iter().map(distinct).sum::<usize>());
        WORKERS.into_iter().for_each(|worker| index.clear(worker));
        prop_assert_eq!((index.pages(), index.matches(&path(0, 40)).pages(WORKERS[2])), (0, 0));
    }

    #[test]
    fn a_worker_with_windows_or_a_state_matches_the_longest_prefix_that_all_its_groups_serve(
        changes in prop::collection::vec((0..7usize, 0..8u64, 1..=60usize, prop::collection::vec((0..3usize, 0..60usize), 0..6)), 0..30),
        with_states: bool,
    ) {
        let sliding = |size, sinks| CacheKind::Sliding(Window { size, sinks });
        let (full, state) = (CacheKind::Full, CacheKind::State { pages: 3 });
        let models = if with_states {
            let mut models = vec![vec![full, state]; 4];
            models.extend([vec![full, full, state], vec![sliding(20, 0), full, state], vec![full]]);
            models
        } else {
            let mixed = vec![sliding(20, 0), sliding(20, 0), full];
            vec![mixed.clone(), mixed, vec![sliding(9, 5), sliding(30, 0)], vec![full]]
        };
        let pagings: Vec<_> = models.iter().cycle().take(7).map(|kinds| Paging::new(4, kinds)).collect();
        let mut index = PrefixIndex::default();
        let mut sets = vec![BTreeSet::new(); 7];
        WORKERS.into_iter().zip(&pagings).for_each(|(worker, paging)| index.add_worker(worker, paging, Tier::Device));
        for (which, leaf, length, evictions) in changes {
            let masks: Vec<_> = pagings[which].groups().iter().filter_map(|group| group.report_mask).collect();
            for group in pagings[which].groups() {
                let Some(mask) = group.report_mask else { continue };
                let is_kept = |depth: &usize| group.kind != state || depth % 10 == 4 || depth + 1 == length;
                let pages = path(leaf, length);
                for page in (0..length).filter(is_kept).map(|depth| pages[depth] ^ mask) {
                    sets[which].insert(page);
                    index.apply(WORKERS[which], PageEvent::Stored(Tier::Device, page));
                }
            }
            for (mask, depth) in evictions {
                let page = path(leaf, 60)[depth] ^ masks[mask % masks.len()];
                sets[which].remove(&page);
                index.apply(WORKERS[which], PageEvent::Evicted(Tier::Device, page));
            }
            let pages = path(leaf, 60);
            let matches = index.matches(&pages);
            for ((worker, paging), set) in WORKERS.into_iter().zip(&pagings).zip(&sets) {
                let can_start = |hit: &usize| paging.groups().iter().all(|group| {
                    let mut needed = group.seen(*hit).into_iter().flatten();
                    group.report_mask.is_none_or(|mask| needed.all(|depth| set.contains(&(pages[depth] ^ mask))))
                });
                prop_assert_eq!(Some(matches.pages(worker) as usize), (0..=60).rfind(can_start));
            }
        }
    }
}
