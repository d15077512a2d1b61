//! Placement on workers whose model has five sliding cache groups and a full one.

use baton_core::{AttentionCost, CacheKind, Load, PageEvent, Paging, Priority, StepCost, Tier, Window};
use baton_dispatch::{Config, Request, WorkerSpec};

use crate::fleet::{Fleet, PAGE, prompt, request, spec};

/// A window takes at most 11 of the pool's 4,096 pages, and a hit needs its last 10.
fn grouped() -> WorkerSpec {
    let sliding = CacheKind::Sliding(Window { size: 10 * PAGE as usize, sinks: 0 });
    WorkerSpec { cache_groups: [[sliding; 5].as_slice(), &[CacheKind::Full]].concat(), ..spec() }
}

fn starts_beside(load: Load, request: Request) -> bool {
    let mut fleet = Fleet::new(Config::default());
    fleet.link(WorkerSpec { load, ..grouped() }, &[]);
    let ticket = fleet.submit(request);
    fleet.worker_of(ticket).is_some()
}

#[test]
fn the_longest_request_leaves_the_windows_their_pages() {
    let longest = (4096 - 5 * 11) * PAGE;
    assert_eq!(grouped().longest_sequence(), longest as usize);
    let of_length = |max_length| Request { max_length, ..request(1, 100) };
    assert_eq!(
        [longest, longest + 1].map(|length| starts_beside(spec().load, of_length(length))),
        [true, false]
    );
}

#[test]
fn a_request_claims_pages_in_every_group_and_no_more_than_a_window_in_each_sliding_one() {
    for (entries, pages) in [(5, 6 * 5), (1000, 1000 + 5 * 11)] {
        let starts = |free: u32| {
            starts_beside(Load { used_pages: 4096 - free, ..spec().load }, request(1, entries * PAGE - 1))
        };
        assert_eq!([pages - 1, pages].map(starts), [false, true], "{entries} entries");
    }
}

#[test]
fn a_lower_class_gives_way_with_the_pages_of_all_its_groups() {
    let mut load = Load { used_pages: 4096, ..spec().load };
    // Two sequences of 100 pages each, which hold 2 × (100 + 55).
    (load.classes[0].running, load.classes[0].context_tokens) = (2, u64::from(200 * PAGE));
    let starts = |entries: u32| {
        starts_beside(load, Request { priority: Priority::Interactive, ..request(1, entries * PAGE - 1) })
    };
    assert_eq!([255, 256].map(starts), [true, false]);
}

#[test]
fn a_prefix_counts_only_as_far_as_the_windows_can_serve_it() {
    let mask = Paging::new(PAGE, &grouped().cache_groups).groups()[0].report_mask.unwrap();
    let full = prompt(1, 50 * PAGE, 0, 50 * PAGE).pages;
    let sliding: Vec<_> = full.iter().map(|page| page ^ mask).collect();
    for (evicted, cached_pages) in [(0..0, 50), (0..40, 50), (45..46, 45), (0..41, 0), (20..41, 20)] {
        let mut fleet = Fleet::new(Config::default());
        let worker = fleet.link(grouped(), &[&full[..], &sliding].concat());
        let events: Vec<_> = sliding[evicted.clone()]
            .iter()
            .copied()
            .map(|page| PageEvent::Evicted(Tier::Device, page))
            .collect();
        fleet.update(worker, &events);
        let ticket = fleet.submit(Request { explain: true, ..prompt(1, 50 * PAGE, 1, 60 * PAGE) });
        assert_eq!(
            fleet.start_of(ticket).unwrap().candidates[0].cached_tokens,
            cached_pages * PAGE,
            "{evicted:?}"
        );
    }
}

#[test]
fn a_worker_of_an_earlier_release_does_not_inherit_the_windows_of_the_one_before_it() {
    let mut fleet = Fleet::new(Config::default());
    fleet.link(WorkerSpec { draining: true, ..spec() }, &[]);
    let before = fleet.link(grouped(), &[]);
    fleet.crash(before);
    fleet.link(spec(), &prompt(1, 800, 0, 800).pages);
    let ticket = fleet.submit(Request { explain: true, ..prompt(1, 800, 1, 1000) });
    assert_eq!(fleet.start_of(ticket).unwrap().candidates[0].cached_tokens, 800);
}

#[test]
fn the_attention_of_sliding_groups_counts_up_to_their_window() {
    let first_token = |window: Option<u32>| {
        let narrow = window.map(|window| AttentionCost { per_pair: 1e-6, per_context: 0.0, window });
        let load = Load { cost: StepCost { per_step: 0.0, narrow, ..spec().load.cost }, ..spec().load };
        let mut fleet = Fleet::new(Config::default());
        fleet.link(WorkerSpec { load, ..grouped() }, &[]);
        let ticket = fleet.submit(Request { explain: true, ..request(1, 10_000) });
        fleet.start_of(ticket).unwrap().candidates[0].first_token.as_millis()
    };
    // 10,000 tokens see 160 keys each, less 12,720 at the start.
    assert_eq!(first_token(Some(160)) - first_token(None), 1587);
}
