//! Prefill apart from decode.

use baton_core::Priority::Standard;
use baton_core::{CopyRates, Load, Role};
use baton_dispatch::{Config, Request, WorkerId, WorkerSpec};

use crate::fleet::{Fleet, busy, request, sharing};

fn in_role(role: Role) -> WorkerSpec {
    WorkerSpec { role, ..sharing() }
}

/// A fleet of a prefill worker and this decoder, in that order.
fn pair(decoder: WorkerSpec, its_pages: &[u64]) -> (Fleet, [WorkerId; 2]) {
    let mut fleet = Fleet::new(Config::default());
    let workers = [fleet.link(in_role(Role::Prefill), &[]), fleet.link(decoder, its_pages)];
    (fleet, workers)
}

fn generation(prompt_tokens: u32) -> Request {
    Request { max_length: prompt_tokens + 50, explain: true, ..request(1, prompt_tokens) }
}

#[test]
fn a_long_prompt_is_handed_to_a_decoder_after_its_first_token() {
    let (mut fleet, [prefiller, decoder]) = pair(in_role(Role::Decode), &[]);
    let ticket = fleet.submit(generation(300));
    assert!(fleet.starts[0].worker == prefiller && fleet.starts[0].candidates[0].hands_off);
    fleet.run(2);
    assert!(fleet.prefetches.is_empty());
    fleet.run(1);
    fleet.end_prefetch(true);
    assert_eq!(fleet.worker_of(ticket), Some(decoder));
    fleet.run(60);
    assert_eq!((fleet.completed.len(), fleet.starts.len()), (1, 2));
}

#[test]
fn a_prompt_that_is_short_or_cached_or_slow_to_copy_goes_straight_to_a_decoder() {
    let slow = Load { copy_rates: CopyRates { peer: 10e6, ..CopyRates::default() }, ..sharing().load };
    let cached = generation(300).pages;
    for (prompt_tokens, load, pages) in
        [(8, sharing().load, &[][..]), (289, sharing().load, &cached), (300, slow, &[])]
    {
        let (mut fleet, [_, decoder]) = pair(WorkerSpec { load, ..in_role(Role::Decode) }, pages);
        fleet.submit(generation(prompt_tokens));
        fleet.run(60);
        assert_eq!((fleet.starts[0].worker, fleet.starts.len(), fleet.completed.len()), (decoder, 1, 1));
    }
}

#[test]
fn a_decoder_prefills_when_the_prefill_workers_are_far_behind() {
    let (mut fleet, [prefiller, decoder]) = pair(in_role(Role::Decode), &[]);
    fleet.set_load(prefiller, busy(Standard, 10.0));
    let ticket = fleet.submit(generation(300));
    assert_eq!(fleet.worker_of(ticket), Some(decoder));
}

#[test]
fn either_side_does_the_whole_job_when_the_other_dies_at_any_step() {
    for (dying, steps) in [0, 1].into_iter().flat_map(|dying| (0..6).map(move |steps| (dying, steps))) {
        let (mut fleet, workers) = pair(in_role(Role::Decode), &[]);
        let ticket = fleet.submit(generation(300));
        for step in 0..steps {
            fleet.run(1);
            if step == 3 {
                fleet.end_prefetch(true);
            }
        }
        fleet.crash(workers[dying]);
        fleet.run(60);
        assert_eq!((fleet.worker_of(ticket), fleet.completed.len()), (Some(workers[1 - dying]), 1));
        assert_eq!(fleet.dispatcher.counts(), Default::default());
    }
}

#[test]
fn a_prefill_worker_keeps_its_generations_until_a_decoder_can_fetch_them() {
    let unlike = WorkerSpec { fingerprint: "g".into(), load: busy(Standard, 10.0), ..in_role(Role::Decode) };
    let (mut fleet, [prefiller, stranger]) = pair(unlike, &[]);
    fleet.link(in_role(Role::Prefill), &[]);
    let ticket = fleet.submit(generation(300));
    fleet.set_load(stranger, sharing().load);
    fleet.run(10);
    assert_eq!((fleet.worker_of(ticket), fleet.dispatcher.next_wakeup()), (Some(prefiller), None));
    let decoder = fleet.link(in_role(Role::Both), &[]);
    fleet.end_prefetch(true);
    assert_eq!(fleet.worker_of(ticket), Some(decoder));
}

#[test]
fn a_generation_that_the_decoder_lacks_memory_for_ends_where_it_began() {
    let (mut fleet, [prefiller, _]) = pair(in_role(Role::Decode), &[]);
    let ticket = fleet.submit(generation(300));
    fleet.run(3);
    fleet.end_prefetch(true);
    fleet.refuse_with_room(&fleet.starts[1].clone());
    fleet.run(60);
    assert_eq!((fleet.worker_of(ticket), fleet.starts.len(), fleet.completed.len()), (Some(prefiller), 3, 1));
}
