use clap::Parser;

use super::design::FleetDesign;
use super::fleet::{Outcome, Pace, Replay, replay};
use super::*;
use crate::trace::Record;

mod models;
mod sizing;

fn try_args(flags: &str) -> Result<Args, clap::Error> {
    #[derive(Parser)]
    struct Command {
        #[command(flatten)]
        args: Args,
    }
    Ok(Command::try_parse_from(["simulate"].into_iter().chain(flags.split_whitespace()))?.args)
}

fn args(flags: &str) -> Args {
    try_args(flags).unwrap()
}

/// Requests that come a minute apart, each with these blocks of 512 tokens and one token more.
fn trace(prompts: &[&[u64]]) -> Trace {
    let record = |(index, blocks): (u32, &&[u64])| Record {
        seconds: 60.0 * f64::from(index),
        prompt_tokens: 512 * blocks.len() as u32 + 1,
        output_tokens: 11,
        blocks: blocks.to_vec(),
        copy: 0,
    };
    Trace { block_tokens: 512, records: (0..).zip(prompts).map(record).collect() }
}

/// The workload and the fleet that these flags give.
fn prepare(trace: &Trace, flags: &str) -> (Workload, FleetDesign) {
    let args = args(&format!("trace {flags}"));
    let hardware = Hardware::open(&args.hardware, trace.block_tokens).unwrap();
    let workload = Workload::new(trace.clone(), hardware.job_settings()).unwrap();
    let worker = hardware.worker(hardware.ranks().unwrap_or(1), workload.longest_request()).unwrap();
    (
        workload,
        FleetDesign { worker, workers: args.workers.unwrap_or(1), prefill_workers: args.prefill_workers },
    )
}

fn replayed(trace: &Trace, flags: &str, policy: Policy) -> Replay {
    let (workload, fleet) = prepare(trace, flags);
    replay(&workload, &fleet, policy, Pace::SpeedUp(1.0)).unwrap()
}

fn outcomes(trace: &Trace, flags: &str, policy: Policy) -> Vec<Outcome> {
    replayed(trace, flags, policy).outcomes
}

#[test]
fn a_lone_request_takes_the_time_that_the_model_gives_by_hand() {
    let trace = trace(&[&Vec::from_iter(0..16)]);
    let outcome = outcomes(&trace, "--workers 1", Policy::Baton)[0];
    // 8,193 tokens of 13.96 GFLOP at 593 TFLOP/s, and 33.6 million pairs of 524,288 FLOP at 495 TFLOP/s.
    // The few steps that hold them add their overhead, and a short last one a read of the weights.
    assert!((0.0..0.01).contains(&(outcome.first_token.as_secs_f64() - (0.1927 + 0.0356))), "{outcome:?}");
    // Each step reads 15 GB of weights and 1.07 GB of KV at 2,680 GB/s, and has 0.5 ms of overhead.
    assert!(
        ((outcome.last_token - outcome.first_token).as_secs_f64() - 10.0 * 0.0065).abs() < 0.0001,
        "{outcome:?}"
    );
}

#[test]
fn each_policy_follows_a_prefix_as_its_rule_says() {
    let trace = trace(&[&[1, 2, 3], &[1, 2, 4], &[1, 5, 6, 7], &[8]]);
    let cached = |policy| {
        let outcomes = outcomes(&trace, "--workers 64", policy);
        assert!(outcomes.iter().all(|outcome| outcome.tokens == 11));
        outcomes.iter().map(|outcome| outcome.cached_tokens).collect::<Vec<_>>()
    };
    assert_eq!(cached(Policy::Baton), [0, 1024, 512, 0]);
    assert_eq!(cached(Policy::Dynamo), [0, 1024, 512, 0]);
    assert_eq!(cached(Policy::Sglang), [0, 1024, 0, 0], "a quarter of a prompt is too little");
    assert_eq!(cached(Policy::RoundRobin), [0; 4]);
}

#[test]
fn the_pooled_cache_evicts_the_oldest_and_deepest_page() {
    let (workload, _) = prepare(&trace(&[&[1, 2, 3], &[4], &[1, 2, 3]]), "");
    let hit_pages = |pages: u64| {
        (workload.pooled_hit_rate(512 * pages) * workload.prompt_tokens() as f64 / 512.0).round()
    };
    assert_eq!([1, 3, 4].map(hit_pages), [0.0, 2.0, 3.0]);
}

#[test]
fn baton_beats_blind_placement_on_chat_and_gives_the_same_figures_twice() {
    let args =
        args("--synthetic chat --requests 200 --workers 2 --speed-up 2 --policy baton,least-loaded,baton");
    let results = simulate(&args).unwrap();
    let figures: Vec<_> =
        results.runs.iter().map(|run| (run.first_token_seconds.mean, run.hit_rate)).collect();
    assert!(figures[0].0 < figures[1].0 && figures[0].1 > figures[1].1, "{results}");
    assert_eq!(figures[0], figures[2]);
    assert!(figures[0].1 <= results.pooled_hit_rate && results.to_string().starts_with("Simulated"));
}

#[test]
fn a_window_on_most_layers_cuts_a_steps_reading_and_lets_a_longer_request_fit() {
    let trace = trace(&[&Vec::from_iter(0..16), &Vec::from_iter(0..16)]);
    let outcomes = outcomes(&trace, "--workers 4 --sliding-window 1024 --kv-tokens 4096", Policy::Baton);
    // Each step reads 15 GB of weights, 0.27 GB of KV in the full layers and 0.1 GB in the others.
    let decoding = (outcomes[0].last_token - outcomes[0].first_token).as_secs_f64();
    assert!((decoding - 10.0 * 0.006235).abs() < 0.0001, "{outcomes:?}");
    // Most of the sliding layers' pages are evicted, and the router knows that they are not needed.
    assert_eq!(outcomes[1].cached_tokens, 16 * 512);
}

#[test]
fn fewer_bits_make_decoding_quicker() {
    let trace = trace(&[&Vec::from_iter(0..16)]);
    let outcomes = outcomes(&trace, "--workers 1 --weight-bits 4 --kv-bits 8", Policy::Baton);
    // Each step reads 3.75 GB of weights and 0.54 GB of KV.
    let decoding = (outcomes[0].last_token - outcomes[0].first_token).as_secs_f64();
    assert!((decoding - 10.0 * 0.0021).abs() < 0.0001, "{outcomes:?}");
}

#[test]
fn baton_beats_blind_placement_on_chat_with_windows_too() {
    let flags = "--synthetic chat --requests 200 --workers 2 --speed-up 2 --policy baton,least-loaded --sliding-window 1024";
    let results = simulate(&args(flags)).unwrap();
    let [baton, blind] = &results.runs[..] else { panic!("{results}") };
    assert!(baton.first_token_seconds.mean < blind.first_token_seconds.mean, "{results}");
    assert!(baton.hit_rate > blind.hit_rate, "{results}");
}

/// Two prompts that each fill most of a small pool, and then the first again.
fn evicted_and_back() -> Trace {
    let first = Vec::from_iter(0..16);
    let second = Vec::from_iter(16..32);
    trace(&[&first, &second, &first])
}

#[test]
fn an_evicted_prompt_comes_back_from_a_tier_at_its_bandwidth_under_every_policy() {
    let last = |flags: &str, policy| {
        outcomes(&evicted_and_back(), &format!("--workers 1 --kv-tokens 8704 {flags}"), policy)[2]
    };
    assert_eq!(last("", Policy::Baton).cached_tokens, 0);
    for policy in [Policy::Baton, Policy::Sglang] {
        // The prompt's pages are 1.074 GB, and its last token takes one step of 6.5 ms.
        for (flags, gigabytes_per_second) in
            [("--kv-host-tokens 20000", 50.0), ("--kv-disk-tokens 20000 --disk-bandwidth 2", 2.0)]
        {
            let outcome = last(flags, policy);
            let seconds = (outcome.first_token - outcome.arrived).as_secs_f64();
            assert!((seconds - 1.074 / gigabytes_per_second - 0.0065).abs() < 0.001, "{flags}: {outcome:?}");
            assert_eq!(outcome.cached_tokens, 16 * 512);
        }
    }
}

#[test]
fn a_prefix_on_a_busy_worker_is_fetched_at_the_networks_bandwidth() {
    let prefix = Vec::from_iter(0..16);
    let longer = Vec::from_iter(0..200);
    // The first two requests let both workers measure their speed.
    let mut trace = trace(&[&Vec::from_iter(200..300), &Vec::from_iter(300..400), &longer, &prefix]);
    for (record, seconds) in trace.records.iter_mut().zip([0.0, 0.5, 60.0, 61.0]) {
        record.seconds = seconds;
    }
    let last = |bandwidth: u32| {
        outcomes(&trace, &format!("--workers 2 --network-bandwidth {bandwidth}"), Policy::Baton)[3]
    };
    let [apart, slow, fast] = [0, 5, 10].map(last);
    assert_eq!([apart, slow, fast].map(|outcome| outcome.cached_tokens), [0, 16 * 512, 16 * 512]);
    // The prefix's pages are 1.074 GB.
    let slower_by = (slow.first_token - fast.first_token).as_secs_f64();
    assert!((slower_by - (1.074 / 5.0 - 1.074 / 10.0)).abs() < 0.001, "{slow:?} {fast:?}");
}

#[test]
fn roles_keep_every_token_and_shorten_the_gaps() {
    let run = |prefillers: u32| {
        let trace = Trace::synthetic(Shape::Unshared, 200);
        let flags = format!("--workers 4 --sliding-window 1024 --prefill-workers {prefillers}");
        let replay = replayed(&trace, &flags, Policy::Baton);
        let records = trace.records.iter();
        assert!(
            records.zip(&replay.outcomes).all(|(record, outcome)| record.output_tokens == outcome.tokens)
        );
        let moved = replay.outcomes.iter().filter(|outcome| outcome.workers == 2).count();
        (moved, replay.gaps.value_at_quantile(0.99))
    };
    let (unmoved, mixed_gap) = run(0);
    let (moved, gap) = run(2);
    assert!(
        unmoved == 0 && moved > 50 && 2 * gap < mixed_gap,
        "{moved} moved; gaps of {gap} and {mixed_gap} µs"
    );
}

#[test]
fn an_adapter_is_copied_in_once_and_read_at_each_step() {
    let trace = trace(&[&[1], &[2]]);
    let plain = outcomes(&trace, "", Policy::Baton);
    let adapted = outcomes(&trace, "--adapters 1 --adapter-mib 1024 --host-bandwidth 10", Policy::Baton);
    // Its 1.074 GB take 107.4 ms to copy, and 0.4 ms in each of the request's 11 steps.
    for (index, slower_by) in [0.1074 + 0.0044, 0.0044].into_iter().enumerate() {
        let seconds = adapted[index].last_token.as_secs_f64() - plain[index].last_token.as_secs_f64();
        assert!((seconds - slower_by).abs() < 0.001, "{adapted:?} {plain:?}");
    }
}

#[test]
fn baton_gathers_adapters_that_blind_placement_makes_wait_for_slots() {
    let flags = "--synthetic unshared --requests 300 --workers 4 --speed-up 2 --policy baton,least-loaded";
    let results = simulate(&args(&format!("{flags} --adapters 16 --adapter-slots 3"))).unwrap();
    let [baton, blind] = &results.runs[..] else { panic!("{results}") };
    assert!(baton.first_token_seconds.mean < blind.first_token_seconds.mean, "{results}");
    assert!(baton.adapter_loads < blind.adapter_loads, "{results:?}");
}

#[test]
fn what_cannot_be_simulated_says_what_to_change() {
    let message = |flags| simulate(&args(flags)).unwrap_err().to_string();
    assert!(message("--synthetic chat --requests 20").ends_with("give --multiply or --speed-up"));
    assert!(message("--synthetic chat --requests 20 --kv-tokens 1000").ends_with("raise --kv-tokens"));
    assert!(message("--synthetic chat --prefill-workers 8").ends_with("less than --workers, 8"));
}
