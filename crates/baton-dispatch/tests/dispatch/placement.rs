use std::time::Duration;

use baton_core::Priority::{Batch, Interactive, Standard};
use baton_core::{Capacity, Load, OtherExperts, PageEvent, StepCost, Tier};
use baton_dispatch::{Config, Request, WorkerSpec};

use crate::fleet::{Fleet, PAGE, STEP, busy, prompt, request, spec};

fn explained(request: Request) -> Request {
    Request { explain: true, ..request }
}

#[test]
fn a_prompt_goes_to_its_prefix_and_explain_shows_why() {
    let (mut fleet, [cold]) = Fleet::of(Config::default());
    let warm = fleet.link(spec(), &prompt(1, 800, 0, 800).pages);
    let ticket = fleet.submit(explained(prompt(1, 800, 1, 1000)));
    let candidates = &fleet.start_of(ticket).unwrap().candidates;
    let seen: Vec<_> =
        candidates.iter().map(|it| (it.worker, it.cached_tokens, it.first_token.as_millis())).collect();
    assert_eq!(seen, [(warm, 800, 215), (cold, 0, 1057)], "prefill has 95% of each step, and one step draws");
    assert!(candidates[0].cost < candidates[1].cost);
}

#[test]
fn a_prefix_counts_as_soon_as_it_is_sent() {
    let (mut fleet, [_, _, _]) = Fleet::of(Config::default());
    let first = fleet.submit(prompt(1, 160, 1, 170));
    let second = fleet.submit(explained(prompt(1, 160, 2, 170)));
    let candidates = &fleet.start_of(second).unwrap().candidates;
    let credited: Vec<_> =
        candidates.iter().filter(|it| it.cached_tokens > 0).map(|it| (it.worker, it.cached_tokens)).collect();
    assert_eq!(credited, [(fleet.worker_of(first).unwrap(), 160)]);
}

#[test]
fn an_evicted_page_ends_the_match() {
    let mut fleet = Fleet::new(Config::default());
    let pages = prompt(1, 800, 0, 800).pages;
    let worker = fleet.link(spec(), &pages);
    fleet.update(worker, &[PageEvent::Evicted(Tier::Device, pages[10])]);
    let ticket = fleet.submit(explained(prompt(1, 800, 1, 1000)));
    assert_eq!(fleet.start_of(ticket).unwrap().candidates[0].cached_tokens, 10 * PAGE);
}

#[test]
fn a_restarted_worker_leaves_nothing_stale() {
    let mut fleet = Fleet::new(Config::default());
    let old = fleet.link(spec(), &prompt(1, 800, 0, 800).pages);
    fleet.link(WorkerSpec { draining: true, ..spec() }, &[]);
    let ticket = fleet.submit(explained(prompt(1, 800, 1, 1000)));
    let old_start = fleet.start_of(ticket).unwrap().clone();
    fleet.crash(old);
    let new = fleet.link(spec(), &[]);
    let start = fleet.start_of(ticket).unwrap();
    assert_eq!((start.worker, start.candidates[0].cached_tokens), (new, 0));
    // What was still on its way from the old link changes nothing.
    assert_eq!(fleet.dispatcher.report(fleet.now, old, old_start.id, &crate::fleet::token()), None);
    fleet.dispatcher.update_worker(fleet.now, old, &[PageEvent::Stored(Tier::Device, 7)], spec().load, false);
    assert_eq!(fleet.dispatcher.indexes().map(|index| index.pages()).sum::<usize>(), 0);
}

#[test]
fn a_request_waits_for_its_prefix_while_later_ones_go_elsewhere() {
    let (mut fleet, [cold]) = Fleet::of(Config::default());
    let warm =
        fleet.link(WorkerSpec { load: busy(Standard, 0.5), ..spec() }, &prompt(1, 4000, 0, 4000).pages);
    let patient = fleet.submit(prompt(1, 4000, 1, 4100));
    let later = fleet.submit(request(2, 100));
    assert_eq!((fleet.worker_of(patient), fleet.worker_of(later)), (None, Some(cold)));
    fleet.set_load(warm, spec().load);
    assert_eq!(fleet.worker_of(patient), Some(warm));
}

#[test]
fn a_request_gives_up_on_a_worker_that_never_opens() {
    let (mut fleet, [cold]) = Fleet::of(Config::default());
    fleet.link(WorkerSpec { load: busy(Standard, 0.5), ..spec() }, &prompt(1, 4000, 0, 4000).pages);
    let ticket = fleet.submit(prompt(1, 4000, 1, 4100));
    fleet.wait(Duration::from_secs(10));
    assert_eq!(fleet.worker_of(ticket), Some(cold));
}

#[test]
fn one_hot_prefix_spreads_over_all_workers() {
    let (mut fleet, [_, _, _]) = Fleet::of(Config::default());
    fleet.link(spec(), &prompt(1, 1600, 0, 1600).pages);
    for own in 0..1200 {
        fleet.submit(prompt(1, 1600, own, 1700));
        fleet.run(usize::from(own % 3 == 0));
    }
    for worker in fleet.workers.keys() {
        let share = fleet.starts[600..].iter().filter(|start| start.worker == *worker).count();
        assert!(share > 100, "{share} of {}", fleet.starts.len() - 600);
    }
}

#[test]
fn a_faster_worker_is_preferred() {
    let (mut fleet, [_]) = Fleet::of(Config::default());
    let load = Load { cost: StepCost { per_token: 0.0005, ..spec().load.cost }, ..spec().load };
    let fast = fleet.link(WorkerSpec { load, ..spec() }, &[]);
    let ticket = fleet.submit(request(1, 1000));
    assert_eq!(fleet.worker_of(ticket), Some(fast));
}

#[test]
fn a_job_goes_only_where_its_revision_is_and_its_length_fits() {
    let (mut fleet, [_]) = Fleet::of(Config::default());
    let large =
        fleet.link(WorkerSpec { capacity: Capacity { pages: 9000, ..spec().capacity }, ..spec() }, &[]);
    let other = fleet.link(WorkerSpec { revision: "other".into(), ..spec() }, &[]);
    let too_long = fleet.submit(Request { max_length: 9001 * PAGE, ..request(1, 10) });
    let long = fleet.submit(Request { max_length: 9000 * PAGE, ..request(2, 10) });
    let foreign = fleet.submit(Request { revision: "other".into(), ..request(3, 10) });
    assert_eq!(
        [too_long, long, foreign].map(|ticket| fleet.worker_of(ticket)),
        [None, Some(large), Some(other)]
    );
    fleet.wait(Duration::from_secs(30));
    assert!(fleet.failures[0].1.message.starts_with("no worker whose KV pool holds 144016 tokens"));
}

#[test]
fn pages_held_by_a_lower_class_do_not_keep_a_request_waiting() {
    let (mut fleet, [worker]) = Fleet::of(Config::default());
    let mut load = Load { used_pages: 4096, ..spec().load };
    (load.classes[0].running, load.classes[0].context_tokens) = (4, u64::from(4096 * PAGE));
    fleet.set_load(worker, load);
    let tickets = [Batch, Interactive].map(|priority| fleet.submit(Request { priority, ..request(1, 100) }));
    assert_eq!(tickets.map(|ticket| fleet.worker_of(ticket)), [None, Some(worker)]);
}

#[test]
fn short_prompts_do_not_starve_a_long_one_of_pages() {
    let (mut fleet, [worker]) = Fleet::of(Config::default());
    fleet.set_load(worker, Load { used_pages: 2000, ..spec().load });
    let tickets = [3000 * PAGE, 100].map(|tokens| fleet.submit(request(tokens.into(), tokens)));
    assert_eq!(tickets.map(|ticket| fleet.worker_of(ticket)), [None, None]);
    fleet.set_load(worker, Load { used_pages: 1000, ..spec().load });
    assert_eq!(fleet.worker_of(tickets[0]), Some(worker));
}

#[test]
fn more_choices_than_a_worker_has_slots_still_start() {
    let (mut fleet, [worker]) = Fleet::of(Config::default());
    let ticket = fleet.submit(Request { sequences: 128, ..request(1, 100) });
    assert_eq!(fleet.worker_of(ticket), Some(worker));
}

#[test]
fn a_refused_request_keeps_its_place() {
    let (mut fleet, [worker]) = Fleet::of(Config::default());
    let tickets = [1, 2, 3].map(|own| fleet.submit(request(own, 1000)));
    fleet.refuse(&fleet.starts[0].clone());
    fleet.set_load(worker, busy(Standard, 1.0));
    assert_eq!(fleet.starts.len(), 1);
    fleet.set_load(worker, spec().load);
    assert_eq!(fleet.starts.iter().map(|start| start.ticket).collect::<Vec<_>>(), [tickets[0]; 2]);
}

#[test]
fn a_worker_that_refuses_although_it_shows_room_is_not_asked_in_a_spin() {
    let (mut fleet, [worker]) = Fleet::of(Config::default());
    fleet.submit(request(1, 100));
    for _ in 0..1000 {
        for start in fleet.unanswered() {
            fleet.refuse(&start);
        }
        fleet.set_load(worker, spec().load);
        fleet.wait(Duration::from_millis(1));
    }
    assert_eq!(fleet.starts.len(), 5);
}

#[test]
fn requests_that_a_worker_has_no_memory_for_keep_no_other_from_it_and_run_in_the_end() {
    for count in [1, 40] {
        let (mut fleet, [worker]) = Fleet::of(Config::default());
        let large: Vec<_> = (0..count).map(|own| fleet.submit(request(own, 1000))).collect();
        fleet.submit(request(100, 20));
        // The worker answers once a step.
        for _ in 0..count + 20 {
            fleet.wait(STEP);
            let mut unanswered = fleet.unanswered();
            unanswered.retain(|start| large.contains(&start.ticket));
            unanswered.iter().for_each(|start| fleet.refuse(start));
            fleet.step(worker);
        }
        assert_eq!(fleet.completed.len(), 1, "behind {count}");
        fleet.run(600);
        assert_eq!(fleet.completed.len(), large.len() + 1);
    }
}

#[test]
fn a_window_lets_any_length_in_and_caps_the_pages_that_it_needs() {
    let mut fleet = Fleet::new(Config::default());
    let load = Load { used_pages: 2000, ..spec().load };
    let worker = fleet.link(WorkerSpec { window_pages: Some(100), load, ..spec() }, &[]);
    let ticket = fleet.submit(request(1, 5000 * PAGE));
    assert_eq!(fleet.worker_of(ticket), Some(worker));
}

/// A worker of a model whose tokens take 8 of 128 experts, with this many streams.
fn with_experts(running: u32) -> WorkerSpec {
    let other_experts = Some(OtherExperts { total: 0.045, token_share: 0.0625 });
    let mut load =
        Load { cost: StepCost { other_experts, per_token: 1e-5, ..spec().load.cost }, ..spec().load };
    load.classes[1].running = running;
    WorkerSpec { load, ..spec() }
}

#[test]
fn a_prompt_waits_for_all_the_experts_to_be_read_in_each_of_its_steps() {
    let mut fleet = Fleet::new(Config::default());
    fleet.link(with_experts(0), &[]);
    let ticket = fleet.submit(explained(request(1, 10_050)));
    // Reading takes 50 ms of each step of 100 ms, so 100.5 ms of prefill take twice that, and one step draws.
    let first_token = fleet.start_of(ticket).unwrap().candidates[0].first_token;
    assert!((first_token.as_secs_f64() - 0.251).abs() < 1e-4, "{first_token:?}");
}

#[test]
fn a_long_output_leaves_its_short_prefix_where_the_streams_would_slow_each_other_with_experts() {
    let goes_to_its_prefix = |spec: fn(u32) -> WorkerSpec, running| {
        let mut fleet = Fleet::new(Config::default());
        fleet.link(spec(0), &[]);
        let warm = fleet.link(spec(running), &prompt(1, 8000, 0, 8000).pages);
        let ticket = fleet.submit(Request { max_length: 9000, ..prompt(1, 8000, 1, 8010) });
        fleet.worker_of(ticket) == Some(warm)
    };
    let dense = |running| {
        let mut spec = with_experts(running);
        spec.load.cost.other_experts = None;
        spec
    };
    for running in [4, 60] {
        assert_eq!(
            [goes_to_its_prefix(dense, running), goes_to_its_prefix(with_experts, running)],
            [true, false]
        );
    }
}

#[test]
fn figures_that_make_no_sense_stop_no_placement() {
    for odd in [f64::NAN, f64::INFINITY, -1.0, 0.0] {
        let mut fleet = Fleet::new(Config::default());
        let load = Load { cost: StepCost { per_token: odd, ..spec().load.cost }, ..spec().load };
        fleet.link(WorkerSpec { load, ..spec() }, &[]);
        fleet.link(spec(), &[]);
        let tickets = [1, 2].map(|own| fleet.submit(explained(request(own, 100))));
        fleet.wait(Duration::from_secs(1));
        assert!(tickets.iter().all(|&ticket| fleet.start_of(ticket).is_some()), "{odd}");
    }
}

#[test]
fn a_long_prompt_gives_up_fewer_neighbours_for_a_sooner_first_token() {
    for (prompt_tokens, takes_the_sooner) in [(20, false), (2000, true)] {
        let with_streams = |running, context_tokens| {
            let mut load = spec().load;
            load.cost.wide.per_context = 1e-9;
            load.classes[1] = baton_core::Backlog { running, context_tokens, ..Default::default() };
            WorkerSpec { load, ..spec() }
        };
        let mut fleet = Fleet::new(Config::default());
        // Its few streams read so much that prefill beside them takes twice as long.
        let quieter = fleet.link(with_streams(4, 40_000_000), &[]);
        let sooner = fleet.link(with_streams(12, 0), &[]);
        let ticket = fleet.submit(request(1, prompt_tokens));
        assert_eq!(fleet.worker_of(ticket), Some(if takes_the_sooner { sooner } else { quieter }));
    }
}
