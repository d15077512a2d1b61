//! The choice between a worker's tiers, a peer and computing.

use std::ops::Range;

use baton_core::Priority::Standard;
use baton_core::{CopyRates, Load, PageEvent, Report, Tier};
use baton_dispatch::{Config, Peer, Request, Reuse, Start, WorkerId, WorkerSpec};

use crate::fleet::{Fleet, PAGE, STEP, busy, prompt, request, sharing};

/// Of 100 whole pages and one token.
fn long_prompt() -> Request {
    Request { explain: true, ..request(1, 100 * PAGE + 1) }
}

fn store(fleet: &mut Fleet, worker: WorkerId, tier: Tier, pages: Range<usize>) {
    let events: Vec<_> =
        long_prompt().pages[pages].iter().map(|&page| PageEvent::Stored(tier, page)).collect();
    fleet.update(worker, &events);
}

fn place(fleet: &mut Fleet) -> Start {
    let ticket = fleet.submit(long_prompt());
    fleet.start_of(ticket).expect("an open worker").clone()
}

fn with_rates(copy_rates: CopyRates) -> WorkerSpec {
    WorkerSpec { load: Load { copy_rates, ..sharing().load }, ..sharing() }
}

/// Links a worker that has no room for a long while.
fn link_busy(fleet: &mut Fleet, spec: WorkerSpec) -> WorkerId {
    let load = Load { copy_rates: spec.load.copy_rates, ..busy(Standard, 60.0) };
    fleet.link(WorkerSpec { load, ..spec }, &[])
}

#[test]
fn a_faster_tier_wins_and_any_tier_beats_computing() {
    for (faster, slower) in
        [(Tier::Device, Some(Tier::Host)), (Tier::Host, Some(Tier::Disk)), (Tier::Disk, None)]
    {
        let mut fleet = Fleet::new(Config::default());
        let [first, second] =
            [(); 2].map(|()| fleet.link(WorkerSpec { shares_pages: false, ..sharing() }, &[]));
        if let Some(slower) = slower {
            store(&mut fleet, first, slower, 0..100);
        }
        store(&mut fleet, second, faster, 0..100);
        let start = place(&mut fleet);
        assert_eq!((start.worker, start.candidates[0].cached_tokens), (second, 100 * PAGE), "{faster:?}");
    }
}

#[test]
fn a_prefix_is_pieced_together_from_every_tier_and_a_peer() {
    let mut fleet = Fleet::new(Config::default());
    let holder = link_busy(&mut fleet, sharing());
    let worker = fleet.link(sharing(), &[]);
    store(&mut fleet, holder, Tier::Host, 0..100);
    store(&mut fleet, worker, Tier::Device, 0..10);
    store(&mut fleet, worker, Tier::Host, 10..30);
    store(&mut fleet, worker, Tier::Disk, 0..60);
    let start = place(&mut fleet);
    assert_eq!((start.worker, start.peer), (worker, Some(Peer { worker: holder, tokens: 100 * PAGE })));
    let chosen = start.candidates[0];
    assert_eq!(chosen.reuse, Reuse { device: 10 * PAGE, host: 20 * PAGE, disk: 30 * PAGE, peer: 40 * PAGE });
    // 2 ms from the host, 30 from disk and 16 from the peer, and three steps of 5 ms.
    assert_eq!((chosen.peer, (chosen.copying.as_secs_f64() * 1e3).round()), (Some(holder), 63.0));
}

#[test]
fn a_fetch_is_chosen_only_where_the_measured_rate_beats_computing() {
    // Computing goes at 62.5 MB of pages a second.
    for (peer, fetches) in [(80e6, true), (50e6, false), (0.0, true), (f64::NAN, true)] {
        let mut fleet = Fleet::new(Config::default());
        let holder = link_busy(&mut fleet, sharing());
        store(&mut fleet, holder, Tier::Device, 0..100);
        fleet.link(with_rates(CopyRates { peer, ..CopyRates::default() }), &[]);
        assert_eq!(place(&mut fleet).peer.is_some(), fetches, "at {peer} bytes a second");
    }
}

#[test]
fn only_what_a_peer_has_in_memory_is_worth_fetching_if_its_disk_is_slow() {
    for (tier, fetches) in [(Tier::Host, true), (Tier::Disk, false)] {
        let mut fleet = Fleet::new(Config::default());
        let holder = link_busy(&mut fleet, with_rates(CopyRates { disk: 10e6, ..CopyRates::default() }));
        store(&mut fleet, holder, tier, 0..100);
        fleet.link(sharing(), &[]);
        assert_eq!(place(&mut fleet).peer.is_some(), fetches, "{tier:?}");
    }
}

#[test]
fn pages_travel_only_within_one_fingerprint_and_between_workers_that_share_them() {
    let named = |fingerprint: &str| WorkerSpec { fingerprint: fingerprint.into(), ..sharing() };
    let older = WorkerSpec { shares_pages: false, ..sharing() };
    for (from, to) in
        [(named("f"), named("g")), (named(""), named("")), (older.clone(), sharing()), (sharing(), older)]
    {
        let mut fleet = Fleet::new(Config::default());
        let holder = link_busy(&mut fleet, from);
        store(&mut fleet, holder, Tier::Device, 0..100);
        let worker = fleet.link(to, &[]);
        let start = place(&mut fleet);
        assert_eq!((start.worker, start.peer, start.candidates[0].cached_tokens), (worker, None, 0));
    }
}

#[test]
fn the_peer_is_the_one_of_its_fingerprint_that_holds_most_even_if_it_drains() {
    let mut fleet = Fleet::new(Config::default());
    let holders = [("g", 100), ("f", 50), ("f", 80)].map(|(fingerprint, pages)| {
        let holder = link_busy(&mut fleet, WorkerSpec { fingerprint: fingerprint.into(), ..sharing() });
        store(&mut fleet, holder, Tier::Device, 0..pages);
        holder
    });
    fleet.drain(holders[2], true);
    fleet.link(sharing(), &[]);
    assert_eq!(place(&mut fleet).peer, Some(Peer { worker: holders[2], tokens: 80 * PAGE }));
}

#[test]
fn a_prompt_that_a_peer_is_still_computing_is_not_fetched() {
    let mut fleet = Fleet::new(Config::default());
    let first = fleet.link(sharing(), &[]);
    assert_eq!(place(&mut fleet).worker, first);
    fleet.set_load(first, busy(Standard, 60.0));
    fleet.link(sharing(), &[]);
    assert_eq!(place(&mut fleet).peer, None);
}

#[test]
fn a_new_worker_is_warmed_with_the_prefixes_that_are_hit_often_and_that_fit() {
    let mut fleet = Fleet::new(Config::default());
    let holder = fleet.link(sharing(), &[]);
    // The first request of a topic is no hit.
    for (topic, shared_pages, requests) in [(1, 5, 4), (2, 10, 6), (3, 8, 2)] {
        for own in 0..requests {
            fleet.submit(prompt(topic, shared_pages * PAGE, 10 * topic + own, 12 * PAGE));
            fleet.run(8);
        }
    }
    let mut warmed_with = |spec: WorkerSpec, pages: &[u64]| {
        let worker = fleet.link(spec, pages);
        let prefetches = std::mem::take(&mut fleet.prefetches);
        assert!(prefetches.iter().all(|it| (it.worker, it.peer.worker, it.ticket) == (worker, holder, None)));
        fleet.crash(worker);
        prefetches.iter().map(|prefetch| prefetch.pages.len()).collect::<Vec<_>>()
    };
    assert_eq!(warmed_with(sharing(), &[]), [10, 5]);
    assert_eq!(warmed_with(sharing(), &prompt(2, 10 * PAGE, 0, 10 * PAGE).pages), [5]);
    let mut small = sharing();
    small.capacity.pages = 30;
    assert_eq!(warmed_with(small, &[]), [5]);
    assert_eq!(warmed_with(WorkerSpec { fingerprint: "g".into(), ..sharing() }, &[]), [0; 0]);
}

#[test]
fn a_fetch_counts_against_its_workers_pages_until_the_job_begins() {
    let mut fleet = Fleet::new(Config::default());
    let holder = link_busy(&mut fleet, sharing());
    store(&mut fleet, holder, Tier::Device, 0..100);
    fleet.drain(holder, true);
    let mut small = sharing();
    small.capacity.pages = 150;
    let worker = fleet.link(small, &[]);
    let start = place(&mut fleet);
    fleet.dispatcher.report(fleet.now, worker, start.id, &Report::Accepted);
    fleet.update(worker, &[]);
    let later = fleet.submit(request(2, 100 * PAGE));
    assert_eq!(fleet.worker_of(later), None);
    // The pretend worker's load goes on showing no pages, so only the router's count was in the way.
    fleet.dispatcher.report(fleet.now, worker, start.id, &Report::Began { cached_tokens: 0 });
    fleet.wait(STEP);
    assert_eq!(fleet.worker_of(later), Some(worker));
}

#[test]
fn a_busy_fleet_whose_prompts_mostly_hit_waits_for_the_holder_rather_than_copy() {
    for (earlier_hits, fetches) in [(0, true), (10, false)] {
        let mut fleet = Fleet::new(Config::default());
        let holder = fleet.link(sharing(), &long_prompt().pages);
        for _ in 0..earlier_hits {
            let ticket = fleet.submit(long_prompt());
            fleet.cancel(ticket);
        }
        let with_streams = |mut load: Load| {
            load.classes[Standard as usize].running = 5;
            load
        };
        fleet.set_load(holder, with_streams(busy(Standard, 1.0)));
        fleet.link(WorkerSpec { load: with_streams(sharing().load), ..sharing() }, &[]);
        let ticket = fleet.submit(long_prompt());
        assert_eq!(fleet.start_of(ticket).is_some_and(|start| start.peer.is_some()), fetches);
    }
}
