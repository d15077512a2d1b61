//! The router's guesses and the engine's snapshots together, in a fleet with no faults.

use baton_core::{CacheKind, Priority, Role, TokenId};
use baton_proto::link::Version;

use super::{Event, World};
use crate::fleet::simulation::Tally;
use crate::fleet::simulation::caller::{Asked, Caller};
use crate::fleet::simulation::settings::Settings;
use crate::fleet::simulation::worker::ToyWorker;

const HYBRID: &[CacheKind] = &[CacheKind::Full, CacheKind::State { pages: 3 }];
/// The length of the system prompt. A prompt that runs alone leaves no snapshot at this position.
const SHARED_TOKENS: u32 = 16;
const OWN_TOKENS: u32 = 15;
const REQUESTS: u32 = 10;

/// Sends requests this far apart, and returns how many of them compute the system prompt.
fn computations(kinds: &[CacheKind], milliseconds_apart: u64) -> u64 {
    let mut tally = Tally::default();
    let mut world = World::new(0, &mut tally);
    world.longest_delay = 1;
    world.fault_rate = 0.0;
    world.config = Default::default();
    for instance in 0..4 {
        let settings = Settings {
            spare_pages: 400,
            slots: 16,
            version: Version::NEWEST,
            role: Role::Both,
            host_pages: 0,
            adapters: Default::default(),
        };
        world.workers.push((ToyWorker::new(kinds, settings, instance), false));
    }
    world.routers = vec![world.new_router(0)];
    for index in 0..REQUESTS {
        let prompt = (0..SHARED_TOKENS).chain((0..OWN_TOKENS).map(|_| index)).map(TokenId).collect();
        let priority = Priority::Standard;
        let asked = Asked { tenant: "a", priority, prompt, choices: 1, max_tokens: 16, seed: index.into() };
        world.callers.push(Caller::asking(asked));
        world.at(100 + u64::from(index) * milliseconds_apart, Event::Call(index as usize));
    }
    world.come_to_rest();

    u64::from(REQUESTS) - tally.0["cached tokens"] / u64::from(SHARED_TOKENS)
}

#[test]
fn a_fleet_with_states_computes_a_system_prompt_at_most_once_more_than_one_without() {
    // Requests come together, during each other's prefill, or while the last one decodes.
    for milliseconds_apart in [0, 15, 40, 70] {
        let [plain, hybrid] =
            [&[CacheKind::Full], HYBRID].map(|kinds| computations(kinds, milliseconds_apart));
        assert!(hybrid <= plain + 1, "{hybrid} times against {plain}, {milliseconds_apart} ms apart");
    }
}
