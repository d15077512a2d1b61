//! Times one placement in a large fleet, and measures the memory of the prefix index.
//!
//! Criterion reports means, but the 99th percentile matters here, so this times each call itself.

use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_core::{AttentionCost, Capacity, Load, StepCost};
use baton_dispatch::{Config, Decision, Dispatcher, Request, WorkerSpec};
use rand::prelude::*;

const WORKERS: usize = 1000;
const PAGE_TOKENS: u32 = 16;
const PROMPT_PAGES: usize = 500;
/// Each worker holds this many prompts, which makes 10 million pages in all.
const PROMPTS_PER_WORKER: usize = 20;
/// The pages of the system prompt that most conversations begin with.
const SYSTEM_PAGES: usize = 32;
const SAMPLES: usize = 5000;

/// Conversation 0 is on every worker. The others share only the system prompt with it.
fn pages(conversation: usize) -> impl Iterator<Item = u64> {
    let names = |seed: usize| StdRng::seed_from_u64(seed as u64).random_iter::<u64>();
    names(0).take(SYSTEM_PAGES).chain(names(conversation + 1)).take(PROMPT_PAGES)
}

fn worker(random: &mut StdRng) -> WorkerSpec {
    let cost = StepCost {
        per_step: 5e-3,
        per_token: 2e-5,
        per_output: 2e-6,
        wide: AttentionCost { per_context: 5e-8, per_pair: 1e-9, window: 0 },
        ..StepCost::default()
    };
    let mut load = Load { cost, step_seconds: 0.05, ..Load::default() };
    load.classes[1].running = random.random_range(4..12);
    load.classes[1].context_tokens = 8000 * u64::from(load.classes[1].running);
    load.used_pages = 500 * load.classes[1].running;
    let capacity = Capacity { page_tokens: PAGE_TOKENS, pages: 12_000, slots: 256, step_tokens: 8192 };
    WorkerSpec {
        capacity,
        load,
        shares_pages: true,
        fingerprint: "f".into(),
        page_bytes: 2 << 20,
        ..WorkerSpec::default()
    }
}

/// Returns the time from a request's submission until the dispatcher has chosen its worker.
fn place(dispatcher: &mut Dispatcher, pages: Arc<[u64]>) -> Duration {
    let tokens = PROMPT_PAGES as u32 * PAGE_TOKENS;
    let request = Request {
        pages,
        prompt_tokens: tokens,
        cacheable_tokens: tokens - 1,
        sequences: 1,
        max_length: tokens + 500,
        ..Request::default()
    };
    let began = Instant::now();
    let ticket = dispatcher.submit(Duration::ZERO, request).expect("an empty queue admits");
    let decisions = dispatcher.poll(Duration::ZERO);
    let time = began.elapsed();
    assert!(matches!(decisions[..], [Decision::Start(_)]));
    dispatcher.finish(ticket);
    time
}

fn main() {
    // `cargo test --all-targets` runs this too, without the flag.
    if !std::env::args().any(|argument| argument == "--bench") {
        return;
    }
    let random = &mut StdRng::seed_from_u64(1);
    let mut dispatcher = Dispatcher::new(Config::default()).expect("the defaults are valid");
    // A worker holds the shared system prompt only once, so one more prompt makes up for those pages.
    let prompts_each = PROMPTS_PER_WORKER + 1;
    for index in 0..WORKERS {
        let conversations = [0].into_iter().chain(1 + index * prompts_each..=(index + 1) * prompts_each);
        dispatcher.add_worker(
            Duration::ZERO,
            worker(random),
            [&conversations.flat_map(pages).collect::<Vec<_>>(), &[], &[]],
        );
    }
    for index in dispatcher.indexes() {
        let pages = index.pages();
        let bytes = index.bytes();
        println!("{WORKERS} workers, {pages} pages, {:.1} bytes a page", bytes as f64 / pages as f64);
    }
    let held = WORKERS * prompts_each;
    for (name, conversations) in
        [("on one worker", 1..held + 1), ("on every worker", 0..1), ("new", held + 1..2 * held)]
    {
        let mut times: Vec<_> = (0..SAMPLES)
            .map(|_| place(&mut dispatcher, pages(random.random_range(conversations.clone())).collect()))
            .collect();
        times.sort();
        println!(
            "a prompt that is {name}: p50 {:.1?}, p99 {:.1?}",
            times[SAMPLES / 2],
            times[SAMPLES * 99 / 100]
        );
    }
}
