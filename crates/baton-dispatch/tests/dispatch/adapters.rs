//! Placement with adapters.

use std::collections::BTreeSet;
use std::time::Duration;

use baton_core::{AdapterDigest, CopyRates, Load, Reason, Residence};
use baton_dispatch::{AdapterNeed, Config, Request, WorkerId, WorkerSpec};

use crate::fleet::{Fleet, prompt, request, spec};

fn digest(adapter: u8) -> AdapterDigest {
    AdapterDigest([adapter; 16])
}

/// Its adapter takes 10 ms to copy into a slot.
fn adapted(adapter: u8, request: Request) -> Request {
    Request {
        adapter: Some(AdapterNeed { digest: digest(adapter), bytes: 10_000_000 }),
        explain: true,
        ..request
    }
}

/// Links workers that have adapters 0 to 15 in host memory.
fn with_slots<const N: usize>(adapter_slots: u32) -> (Fleet, [WorkerId; N]) {
    let mut fleet = Fleet::new(Config::default());
    let mut load = Load { copy_rates: CopyRates { adapter: 1e9, ..CopyRates::default() }, ..spec().load };
    load.cost.per_output = 1e-4;
    let workers = [(); N].map(|()| fleet.link(WorkerSpec { adapter_slots, load, ..spec() }, &[]));
    for worker in workers {
        (0..16).for_each(|adapter| fleet.dispatcher.set_residence(worker, digest(adapter), Residence::Host));
    }
    (fleet, workers)
}

#[test]
fn the_nearer_an_adapter_is_the_less_its_worker_costs_and_one_with_no_slots_is_left_out() {
    let (mut fleet, [absent, host, device]) = with_slots(2);
    fleet.link(spec(), &[]);
    fleet.dispatcher.set_residence(absent, digest(1), Residence::Absent);
    fleet.dispatcher.set_residence(device, digest(1), Residence::Device);
    let ticket = fleet.submit(adapted(1, request(1, 20)));
    let candidates = &fleet.start_of(ticket).unwrap().candidates;
    let loads = candidates.iter().map(|it| (it.worker, (it.adapter_load.as_secs_f64() * 1e3).round()));
    assert_eq!(Vec::from_iter(loads), [(device, 0.0), (host, 10.0), (absent, 160.0)]);
    assert!(candidates[1].first_token - candidates[0].first_token > Duration::from_millis(9));
}

#[test]
fn a_prefix_outweighs_the_copy_of_an_adapter_only_if_it_takes_longer_to_compute() {
    for (rate, follows_prefix) in [(1e9, true), (1e7, false)] {
        let (mut fleet, [with_adapter]) = with_slots(2);
        fleet.dispatcher.set_residence(with_adapter, digest(1), Residence::Device);
        let load = Load { copy_rates: CopyRates { adapter: rate, ..CopyRates::default() }, ..spec().load };
        let with_prefix =
            fleet.link(WorkerSpec { adapter_slots: 2, load, ..spec() }, &prompt(1, 160, 0, 160).pages);
        fleet.dispatcher.set_residence(with_prefix, digest(1), Residence::Host);
        let ticket = fleet.submit(adapted(1, prompt(1, 160, 1, 170)));
        assert_eq!(fleet.worker_of(ticket) == Some(with_prefix), follows_prefix);
    }
}

/// How many workers each adapter went to, and how many requests each worker got, of long ones with these adapters.
fn spread(adapters: impl Iterator<Item = u8>) -> (Vec<usize>, [usize; 4]) {
    let (mut fleet, workers) = with_slots::<4>(2);
    let mut placed = Vec::new();
    for (own, adapter) in (0..).zip(adapters) {
        let ticket = fleet.submit(adapted(adapter, Request { max_length: 1000, ..request(own, 20) }));
        fleet.run(1);
        placed.push((adapter, fleet.worker_of(ticket).expect("the fleet has room")));
    }
    let pairs = Vec::from_iter(BTreeSet::from_iter(placed.iter().copied()));
    let homes = pairs.chunk_by(|one, other| one.0 == other.0).map(<[_]>::len).collect();
    (homes, workers.map(|worker| placed.iter().filter(|(_, chosen)| *chosen == worker).count()))
}

#[test]
fn many_adapters_each_keep_to_one_worker_and_a_lone_one_spreads() {
    assert_eq!(spread((0..8).cycle().take(40)), (vec![1; 8], [10; 4]));
    let (_, requests) = spread(std::iter::repeat_n(0, 40));
    assert!(requests.iter().all(|count| (8..=12).contains(count)), "{requests:?}");
}

#[test]
fn a_request_avoids_each_worker_that_cannot_read_its_adapter_and_fails_with_that_cause_after_the_last() {
    let (mut fleet, workers) = with_slots::<3>(2);
    let ticket = fleet.submit(adapted(99, request(1, 20)));
    for _ in workers {
        assert!(fleet.failures.is_empty());
        fleet.fail_to_read(&fleet.start_of(ticket).unwrap().clone());
    }
    assert_eq!(BTreeSet::from_iter(fleet.starts.iter().map(|start| start.worker)), workers.into());
    let [(_, error)] = &fleet.failures[..] else { panic!("{:?}", fleet.failures) };
    assert!(error.reason == Reason::BadSource && error.message.ends_with("no such folder"), "{error}");

    // The next request for it prefers a worker that has not failed.
    let fresh = fleet.link(WorkerSpec { adapter_slots: 2, ..spec() }, &[]);
    let ticket = fleet.submit(adapted(99, request(2, 20)));
    assert_eq!(fleet.worker_of(ticket), Some(fresh));
}

#[test]
fn a_request_with_no_worker_that_has_slots_is_told_so() {
    let (mut fleet, _) = with_slots::<1>(0);
    fleet.submit(adapted(1, request(1, 20)));
    fleet.wait(Duration::from_secs(31));
    assert!(fleet.failures[0].1.message.starts_with("no worker with slots"), "{:?}", fleet.failures);
}
