use clap::Parser;

use super::*;
use crate::trace::Record;

fn args(flags: &str) -> Args {
    #[derive(Parser)]
    struct Command {
        #[command(flatten)]
        args: Args,
    }
    Command::parse_from(["simulate"].into_iter().chain(flags.split_whitespace())).args
}

/// Requests that come a minute apart, each with these blocks of 512 tokens and one token more.
fn workload(prompts: &[&[u64]]) -> Workload {
    let record = |(index, blocks): (u32, &&[u64])| Record {
        seconds: 60.0 * f64::from(index),
        prompt_tokens: 512 * blocks.len() as u32 + 1,
        output_tokens: 11,
        blocks: blocks.to_vec(),
        copy: 0,
    };
    let trace = Trace { block_tokens: 512, records: (0..).zip(prompts).map(record).collect() };
    Workload::new(trace, args("trace").card).unwrap()
}

#[test]
fn a_lone_request_takes_the_time_that_the_model_gives_by_hand() {
    let workload = workload(&[&Vec::from_iter(0..16)]);
    let outcome = replay(&workload, args("trace").card, 1, Policy::Baton, Pace::SpeedUp(1.0)).unwrap()[0];
    // 8,193 tokens of 13.96 GFLOP at 593 TFLOP/s, and 33.6 million pairs of 524,288 FLOP at 495 TFLOP/s.
    // The few steps that hold them add their overhead, and a short last one a read of the weights.
    assert!((0.0..0.01).contains(&(outcome.first_token.as_secs_f64() - (0.1927 + 0.0356))), "{outcome:?}");
    // Each step reads 15 GB of weights and 1.07 GB of KV at 2,680 GB/s, and has 0.5 ms of overhead.
    assert!(
        ((outcome.ended - outcome.first_token).as_secs_f64() - 10.0 * 0.0065).abs() < 0.0001,
        "{outcome:?}"
    );
}

#[test]
fn each_policy_follows_a_prefix_as_its_rule_says() {
    let workload = workload(&[&[1, 2, 3], &[1, 2, 4], &[1, 5, 6, 7], &[8]]);
    let cached = |policy| {
        let outcomes = replay(&workload, args("trace").card, 64, policy, Pace::SpeedUp(1.0)).unwrap();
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
    let workload = workload(&[&[1, 2, 3], &[4], &[1, 2, 3]]);
    let hit_pages =
        |pages| (workload.pooled_hit_rate(pages) * workload.prompt_tokens() as f64 / 512.0).round();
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
    let workload = workload(&[&Vec::from_iter(0..16), &Vec::from_iter(0..16)]);
    let card = args("trace --sliding-window 1024 --kv-tokens 4096").card;
    let outcomes = replay(&workload, card, 4, Policy::Baton, Pace::SpeedUp(1.0)).unwrap();
    // Each step reads 15 GB of weights, 0.27 GB of KV in the full layers and 0.1 GB in the others.
    let decoding = (outcomes[0].ended - outcomes[0].first_token).as_secs_f64();
    assert!((decoding - 10.0 * 0.006235).abs() < 0.0001, "{outcomes:?}");
    // Most of the sliding layers' pages are evicted, and the router knows that they are not needed.
    assert_eq!(outcomes[1].cached_tokens, 16 * 512);
}

#[test]
fn fewer_bits_make_decoding_quicker() {
    let workload = workload(&[&Vec::from_iter(0..16)]);
    let card = args("trace --weight-bits 4 --kv-bits 8").card;
    let outcomes = replay(&workload, card, 1, Policy::Baton, Pace::SpeedUp(1.0)).unwrap();
    // Each step reads 3.75 GB of weights and 0.54 GB of KV.
    let decoding = (outcomes[0].ended - outcomes[0].first_token).as_secs_f64();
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

#[test]
fn what_cannot_be_simulated_says_what_to_change() {
    let message = |flags| simulate(&args(flags)).unwrap_err().to_string();
    assert!(message("--synthetic chat --requests 20").ends_with("give --multiply or --speed-up"));
    assert!(message("--synthetic chat --requests 20 --kv-tokens 1000").ends_with("raise --kv-tokens"));
}
