//! Placement on workers whose model has a recurrent state beside a full cache group.

use baton_core::Priority::{Interactive, Standard};
use baton_core::{CacheKind, Load, PageEvent, Paging, Role, Tier};
use baton_dispatch::{Candidate, Config, Request, WorkerId, WorkerSpec};

use crate::fleet::{Fleet, PAGE, busy, prompt, request, sharing, spec};

const STATE_PAGES: u32 = 200;
const KINDS: [CacheKind; 2] = [CacheKind::Full, CacheKind::State { pages: STATE_PAGES as usize }];

fn hybrid(spec: WorkerSpec) -> WorkerSpec {
    WorkerSpec { cache_groups: KINDS.into(), ..spec }
}

/// A prompt of 60 whole pages and one token, whose first `shared_pages` are those of every other.
fn sharer(own: u64, shared_pages: u32) -> Request {
    Request { explain: true, ..prompt(1, shared_pages * PAGE, own, 60 * PAGE + 1) }
}

/// Reports the KV of a prompt's first `kv_pages`, and a snapshot after each number of pages in `snapshots`.
fn store(
    fleet: &mut Fleet,
    place: (WorkerId, Tier),
    request: &Request,
    kv_pages: usize,
    snapshots: &[usize],
) {
    let (worker, tier) = place;
    let mask = Paging::new(PAGE, &KINDS).groups()[1].report_mask.expect("snapshots are reported");
    let snapshots = snapshots.iter().map(|&pages| request.pages[pages - 1] ^ mask);
    let pages = request.pages[..kv_pages].iter().copied().chain(snapshots);
    fleet.update(worker, &pages.map(|page| PageEvent::Stored(tier, page)).collect::<Vec<_>>());
}

/// How the worker that a request goes to looked. The request is then cancelled.
fn chosen(fleet: &mut Fleet, request: Request) -> Candidate {
    let ticket = fleet.submit(request);
    let candidate = fleet.start_of(ticket).expect("an open worker").candidates[0];
    fleet.cancel(ticket);
    candidate
}

fn starts_beside(load: Load, request: Request) -> bool {
    let mut fleet = Fleet::new(Config::default());
    fleet.link(hybrid(WorkerSpec { load, ..spec() }), &[]);
    let ticket = fleet.submit(request);
    fleet.worker_of(ticket).is_some()
}

#[test]
fn the_longest_request_leaves_room_for_its_states() {
    let longest = (4096 - 2 * STATE_PAGES) * PAGE;
    let starts = |max_length| starts_beside(spec().load, Request { max_length, ..request(1, 100) });
    assert_eq!([longest, longest + 1].map(starts), [true, false]);
}

#[test]
fn a_request_claims_a_state_for_each_choice_and_room_for_one_snapshot() {
    for sequences in [1, 3] {
        let pages = 4 + sequences * (1 + STATE_PAGES) + STATE_PAGES;
        let starts = |free: u32| {
            let load = Load { used_pages: 4096 - free, ..spec().load };
            starts_beside(load, Request { sequences, ..request(1, 5 * PAGE - 1) })
        };
        assert_eq!([pages - 1, pages].map(starts), [false, true], "{sequences} choices");
    }
}

#[test]
fn a_lower_class_gives_way_with_its_states() {
    let mut load = Load { used_pages: 4096, ..spec().load };
    (load.classes[0].running, load.classes[0].context_tokens) = (2, u64::from(100 * PAGE));
    // Its two states make up for the newcomer's state and snapshot.
    let starts =
        |pages: u32| starts_beside(load, Request { priority: Interactive, ..request(1, pages * PAGE - 1) });
    assert_eq!([100, 101].map(starts), [true, false]);
}

#[test]
fn a_prefix_counts_up_to_the_last_snapshot_that_its_kv_reaches_and_that_the_request_may_use() {
    let cases: [(usize, &[usize], u32, u32); 7] = [
        (60, &[], 60 * PAGE, 0),
        (60, &[20, 59, 60], 60 * PAGE, 60),
        (60, &[20, 45], 60 * PAGE, 45),
        (44, &[20, 45], 60 * PAGE, 20),
        (0, &[20], 60 * PAGE, 0),
        // A score of the later positions may take only the earlier ones from the cache.
        (60, &[20, 59, 60], 60 * PAGE - 1, 59),
        (60, &[20, 59, 60], 50 * PAGE, 20),
    ];
    for (kv_pages, snapshots, cacheable_tokens, hit) in cases {
        let mut fleet = Fleet::new(Config::default());
        let worker = fleet.link(hybrid(spec()), &[]);
        store(&mut fleet, (worker, Tier::Device), &sharer(1, 0), kv_pages, snapshots);
        let cached_tokens = chosen(&mut fleet, Request { cacheable_tokens, ..sharer(1, 0) }).cached_tokens;
        assert_eq!(cached_tokens, hit * PAGE, "{kv_pages} pages, {snapshots:?}, {cacheable_tokens} tokens");
    }
}

#[test]
fn a_prompt_in_flight_is_credited_only_where_it_will_leave_a_snapshot() {
    struct Case {
        /// Of the first prompt's pages: those whose KV the worker had when that was sent, and those that it has now.
        held_before: usize,
        held_now: usize,
        shared: u32,
        credited: u32,
    }
    for Case { held_before, held_now, shared, credited } in [
        Case { held_before: 0, held_now: 29, shared: 30, credited: 30 },
        Case { held_before: 0, held_now: 30, shared: 30, credited: 0 },
        Case { held_before: 0, held_now: 58, shared: 59, credited: 59 },
        Case { held_before: 0, held_now: 58, shared: 60, credited: 60 },
        Case { held_before: 30, held_now: 30, shared: 30, credited: 30 },
        Case { held_before: 30, held_now: 30, shared: 20, credited: 0 },
        Case { held_before: 30, held_now: 50, shared: 40, credited: 30 },
    ] {
        let mut fleet = Fleet::new(Config::default());
        let load = Load { step_seconds: 10.0, ..spec().load };
        let worker = fleet.link(hybrid(WorkerSpec { load, ..spec() }), &[]);
        let first = sharer(1, 60);
        store(&mut fleet, (worker, Tier::Device), &first, held_before, &[]);
        fleet.submit(first.clone());
        store(&mut fleet, (worker, Tier::Device), &first, held_now, &[]);
        let cached_tokens = chosen(&mut fleet, sharer(2, shared)).cached_tokens;
        assert_eq!(cached_tokens, credited * PAGE, "{held_before}, then {held_now}, of {shared}");
    }
}

#[test]
fn a_shared_prefix_goes_back_to_its_kv_until_it_has_a_snapshot_and_is_then_fetched() {
    Tier::ALL.into_iter().for_each(check_shared_prefix);
}

fn check_shared_prefix(tier: Tier) {
    let mut fleet = Fleet::new(Config::default());
    let [cold, slower, other] = [0.0, 0.1, 0.1].map(|prefill_seconds| {
        let load = Load { copy_rates: sharing().load.copy_rates, ..busy(Standard, prefill_seconds) };
        fleet.link(hybrid(WorkerSpec { load, ..sharing() }), &[])
    });
    store(&mut fleet, (slower, tier), &sharer(1, 50), 60, &[59, 60]);
    assert_eq!(chosen(&mut fleet, sharer(2, 0)).worker, cold);
    let second = chosen(&mut fleet, sharer(2, 50));
    assert_eq!((second.worker, second.cached_tokens), (slower, 0));

    // Once the fleet has the snapshot, KV alone draws nothing.
    store(&mut fleet, (other, Tier::Device), &sharer(2, 50), 60, &[50]);
    fleet.drain(other, true);
    let third = chosen(&mut fleet, sharer(3, 50));
    assert_eq!((third.worker, third.peer, third.cached_tokens), (cold, Some(other), 50 * PAGE));
}

#[test]
fn a_copy_takes_one_snapshot_from_where_the_prefix_ends() {
    let [device, host, disk] = Tier::ALL.map(Some);
    // A page takes 0.1 ms from the host, 1 ms from a disk and 0.4 ms from a peer, and a step takes 5 ms.
    for (own_tier, peers_tier, milliseconds) in [
        (device, None, 0),
        (host, None, 5 + 24),
        (disk, None, 5 + 240),
        (None, device, 10 + 104),
        (None, disk, 10 + 260),
        (disk, device, 5 + 40 + 10 + 88),
    ] {
        let mut fleet = Fleet::new(Config::default());
        let [worker, peer] = [(); 2].map(|()| fleet.link(hybrid(sharing()), &[]));
        fleet.drain(peer, true);
        for (holder, tier, pages) in [(worker, own_tier, 40), (peer, peers_tier, 60)] {
            if let Some(tier) = tier {
                store(&mut fleet, (holder, tier), &sharer(1, 0), pages, &[pages]);
            }
        }
        let copying = chosen(&mut fleet, sharer(1, 0)).copying;
        assert_eq!(
            (copying.as_secs_f64() * 1e3).round() as u32,
            milliseconds,
            "{own_tier:?}, {peers_tier:?}"
        );
    }
}

#[test]
fn a_prefix_that_is_computed_sooner_than_its_snapshot_is_copied_is_not_fetched() {
    // A snapshot takes 80 ms to fetch, and a page 16 ms to compute.
    for (pages, fetches) in [(4, false), (8, true)] {
        let mut fleet = Fleet::new(Config::default());
        let [_, peer] = [(); 2].map(|()| fleet.link(hybrid(sharing()), &[]));
        fleet.drain(peer, true);
        store(&mut fleet, (peer, Tier::Device), &sharer(1, 0), pages, &[pages]);
        assert_eq!(chosen(&mut fleet, sharer(1, 0)).peer.is_some(), fetches, "{pages} pages");
    }
}

#[test]
fn a_prompt_is_split_from_its_decode_only_if_that_is_worth_copying_a_snapshot() {
    let hands_off = |model: fn(WorkerSpec) -> WorkerSpec, tokens| {
        let mut fleet = Fleet::new(Config::default());
        for role in [Role::Prefill, Role::Decode] {
            fleet.link(model(WorkerSpec { role, ..sharing() }), &[]);
        }
        chosen(&mut fleet, Request { explain: true, ..request(1, tokens) }).hands_off
    };
    assert_eq!(
        [hands_off(|spec| spec, 50), hands_off(hybrid, 50), hands_off(hybrid, 200)],
        [true, false, true]
    );
}

#[test]
fn a_new_worker_is_warmed_up_to_a_snapshot_if_that_fits_with_its_kv() {
    let mut fleet = Fleet::new(Config::default());
    let holder = fleet.link(hybrid(sharing()), &[]);
    store(&mut fleet, (holder, Tier::Device), &sharer(0, 50), 60, &[30, 59, 60]);
    for own in 1..=3 {
        chosen(&mut fleet, sharer(own, 50));
    }
    // Warming fills a quarter of the pool.
    for (pool_pages, warmed) in [(4 * (30 + STATE_PAGES), vec![30]), (4 * (29 + STATE_PAGES), vec![])] {
        let mut new = hybrid(sharing());
        new.capacity.pages = pool_pages;
        fleet.link(new, &[]);
        let lengths: Vec<_> = fleet.prefetches.drain(..).map(|prefetch| prefetch.pages.len()).collect();
        assert_eq!(lengths, warmed);
    }
}
