use std::time::Duration;

use baton_core::{AdapterDigest, Capacity, Priority, Role};
use baton_dispatch::{AdapterNeed, Config, Counts, LinkEnd, Request, TenantConfig, WorkerSpec};
use rand::prelude::*;

use crate::fleet::{Fleet, prompt, sharing, spec};

fn random_request(random: &mut StdRng, now: Duration) -> Request {
    let tokens = random.random_range(1..400);
    Request {
        revision: ["r", "s"][random.random_range(0..2)].into(),
        tenant: format!("tenant {}", random.random_range(0..6)),
        priority: Priority::ALL[random.random_range(0..3)],
        sequences: random.random_range(1..4),
        max_length: tokens + random.random_range(1..300),
        deadline: random.random_bool(0.2).then(|| now + Duration::from_millis(random.random_range(0..3000))),
        explain: random.random(),
        is_continuation: random.random_bool(0.2),
        link_version: random.random_range(1..=2),
        adapter: random
            .random_bool(0.3)
            .then(|| AdapterNeed { digest: AdapterDigest([random.random_range(0..4); 16]), bytes: 1 << 20 }),
        ..prompt(
            random.random_range(0..5),
            random.random_range(0..tokens),
            random.random_range(0..1 << 30),
            tokens,
        )
    }
}

fn random_worker(random: &mut StdRng) -> WorkerSpec {
    WorkerSpec {
        revision: ["r", "s"][random.random_range(0..2)].into(),
        fingerprint: ["", "f", "f", "f", "g"][random.random_range(0..5)].into(),
        link_version: random.random_range(1..=2),
        accepts_while_draining: random.random(),
        adapter_slots: random.random_range(0..3),
        shares_pages: random.random_bool(0.8),
        role: [Role::Both, Role::Prefill, Role::Decode][random.random_range(0..3)],
        capacity: Capacity {
            pages: random.random_range(20..200),
            slots: random.random_range(1..9),
            ..spec().capacity
        },
        ..sharing()
    }
}

/// Runs until there have been this many cancels and disconnects. Returns the most prefetches that moves
/// waited for at once.
fn shake(seed: u64, disruptions: u32) -> usize {
    let random = &mut StdRng::seed_from_u64(seed);
    let default_tenant = TenantConfig::default().with_tokens_per_minute(400_000).with_max_concurrent(12);
    let config = Config {
        max_queued_requests: 16,
        ageing_seconds: 0.3,
        worker_wait_seconds: 1.0,
        default_tenant,
        ..Config::default()
    };
    let mut fleet = Fleet::new(config);
    let mut done = 0;
    let mut most_prefetching = 0;
    while done < disruptions {
        let worker = fleet.workers.keys().copied().choose(random);
        match (random.random_range(0..100), worker) {
            (0..40, _) => drop(fleet.try_submit(random_request(random, fleet.now))),
            (40..60, _) => {
                if let Some(ticket) = fleet.live.keys().copied().choose(random) {
                    fleet.cancel(ticket);
                    assert_eq!(fleet.dispatcher.finish(ticket), None);
                    done += 1;
                }
            }
            (60..65, _) if fleet.workers.len() < 8 => {
                fleet.link(random_worker(random), &prompt(1, 160, 0, 160).pages);
            }
            (65..68, Some(worker)) => {
                let spec =
                    fleet.unlink(worker, [LinkEnd::Closed, LinkEnd::GivenUp][random.random_range(0..2)]);
                if random.random_bool(0.3) {
                    fleet.link_again(spec, &[]);
                }
                done += 1;
            }
            (68..72, Some(worker)) => fleet.drain(worker, random.random_bool(0.4)),
            (72..76, _) => match fleet.unanswered().choose(random) {
                Some(start) if fleet.live[&start.ticket].0.adapter.is_some() => fleet.fail_to_read(start),
                Some(start) => fleet.refuse_with_room(start),
                None => {}
            },
            (92..95, _) if !fleet.prefetches.is_empty() => match random.random_range(0..4) {
                0 => drop(fleet.prefetches.remove(0)),
                outcome => fleet.end_prefetch(outcome > 1),
            },
            (76..92, Some(worker)) => fleet.step(worker),
            _ => fleet.wait(Duration::from_millis(random.random_range(0..200))),
        }
        let counts = fleet.dispatcher.counts();
        assert_eq!((counts.requests, counts.running), (fleet.live.len(), fleet.jobs()));
        most_prefetching = most_prefetching.max(counts.prefetching);
        let indexed: usize = fleet.dispatcher.indexes().map(|index| index.pages()).sum();
        assert_eq!(indexed, fleet.workers.values().map(|worker| worker.cache.len()).sum());
    }

    // Left alone, every request ends by itself.
    for _ in 0..20_000 {
        if !fleet.live.is_empty() {
            fleet.run(1);
        }
    }
    fleet.wait(Duration::from_secs(120));
    fleet.poll();
    assert_eq!(
        (fleet.dispatcher.counts(), fleet.dispatcher.next_wakeup()),
        (Counts::default(), None),
        "seed {seed}"
    );
    for worker in fleet.workers.keys().copied().collect::<Vec<_>>() {
        fleet.crash(worker);
    }
    assert_eq!(fleet.dispatcher.indexes().count(), 0);
    most_prefetching
}

#[test]
fn ten_thousand_cancels_and_disconnects_leave_every_count_at_zero() {
    assert!(shake(0, 10_000) > 1, "no moves overlapped");
}

#[test]
fn every_request_ends_exactly_once_from_any_state() {
    for seed in 1..30 {
        shake(seed, 40);
    }
}
