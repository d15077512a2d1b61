//! Routers, links and workers together in virtual time, under seeded faults.
//!
//! The fleet's state, the dispatcher and the engine are the real ones. The model, the network, the
//! links' dialling, the copying of pages and the loading of weights are stand-ins.
//! `BATON_SIMULATION_SEEDS=FIRST..END` chooses the seeds.

mod caller;
mod images;
mod pages;
mod settings;
mod toy;
mod weights;
mod worker;
mod world;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use baton_text::TextModel;
use pages::{Fault, PageKind};
use world::{Flaw, World};

pub(super) fn address(worker: usize) -> SocketAddr {
    SocketAddr::from(([127, 0, 0, 1], worker as u16))
}

pub(super) fn text_model() -> Arc<TextModel> {
    let tokenizer =
        std::fs::read(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/text/qwen/tokenizer.json"));
    Arc::new(TextModel::new(&[("tokenizer.json".to_owned(), tokenizer.unwrap())].into()).unwrap())
}

/// How often each thing happened.
#[derive(Debug, Default)]
struct Tally(BTreeMap<&'static str, u64>);

impl Tally {
    fn add(&mut self, what: &'static str, count: u64) {
        *self.0.entry(what).or_default() += count;
    }
}

#[test]
fn every_request_ends_once_with_its_own_tokens_or_a_clear_error_and_nothing_leaks() {
    let seeds = std::env::var("BATON_SIMULATION_SEEDS").unwrap_or_else(|_| "0..300".into());
    let (first, end) = seeds.split_once("..").expect("BATON_SIMULATION_SEEDS is FIRST..END");
    let mut tally = Tally::default();
    for seed in first.parse().unwrap()..end.parse().unwrap() {
        let run = std::panic::AssertUnwindSafe(|| World::new(seed, &mut tally).run());
        assert!(std::panic::catch_unwind(run).is_ok(), "seed {seed} failed");
    }
    println!("{tally:#?}");
    if seeds == "0..300" {
        let paths =
            ["completed", "cancelled", "vanished", "hand-offs", "resumes", "preemptions", "refused starts"];
        let errors = ["DEADLINE_EXCEEDED", "OVERLOADED", "QUOTA", "SLOW_CALLER", "UNAVAILABLE"];
        let transfers = [
            "loaded KV pages",
            "fetched KV pages",
            "prefetched KV pages",
            "loaded snapshot pages",
            "fetched snapshot pages",
            "prefetched snapshot pages",
            "transfers with part of a snapshot",
        ];
        let changes = [
            "added adapters",
            "removed adapters",
            "completed with an adapter",
            "hand-offs with an adapter",
            "adapters pushed out of a slot",
            "starts that could not read their adapter",
            "complete updates",
            "failed updates",
            "switches with no update under way",
            "requests prepared again",
            "REVISION_NOT_FOUND",
        ];
        let images = ["completed with an image", "hand-offs with an image", "hits on an image"];
        let faults = Fault::ALL.map(Fault::name);
        for path in
            paths.into_iter().chain(errors).chain(transfers).chain(faults).chain(changes).chain(images)
        {
            assert!(tally.0.get(path).is_some_and(|&count| count > 0), "no seed led to {path}");
        }
    }
}

#[test]
fn a_worker_that_skips_a_check_fails_the_simulation() {
    let fails = |flaw, seed| {
        let run = || {
            let mut tally = Tally::default();
            let mut world = World::new(seed, &mut tally);
            world.flaw = Some(flaw);
            world.run();
        };
        std::panic::catch_unwind(run).is_err()
    };
    let unchecked = [PageKind::Kv, PageKind::Snapshot].map(Flaw::Unchecked);
    for flaw in unchecked.into_iter().chain([Flaw::KeepsOldAdapter, Flaw::KeepsOldWeights]) {
        assert!((0..300).any(|seed| fails(flaw, seed)), "{flaw:?}");
    }
}
