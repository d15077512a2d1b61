//! The adapters of a simulated fleet, and which of them each request uses. Traces name none.

use std::fmt;

use baton_core::{AdapterDigest, AdapterSpec};
use clap::value_parser;
use hashbrown::HashMap;
use rand::prelude::*;

use crate::trace::Record;

/// The flags for adapters. Every worker has all adapters in host memory.
#[derive(Clone, Copy, Debug, clap::Args)]
#[command(next_help_heading = "Simulated adapters")]
pub(super) struct Adapters {
    /// Gives each request one of this many adapters. The n-th gets 1/n of the first one's requests.
    #[arg(long = "adapters", value_name = "ADAPTERS", default_value_t = 0, value_parser = value_parser!(u32).range(..=100_000))]
    pub(super) count: u32,
    /// How many adapters a card holds at once.
    #[arg(long, default_value_t = 8, value_parser = value_parser!(u32).range(1..=1024))]
    adapter_slots: u32,
    /// The size of each adapter, which comes to a card at --host-bandwidth. Rank 16 on an 8B model takes 80.
    #[arg(long, default_value_t = 80, value_parser = value_parser!(u32).range(1..=100_000))]
    adapter_mib: u32,
}

impl Adapters {
    pub(super) fn slots(&self) -> u32 {
        if self.count == 0 { 0 } else { self.adapter_slots }
    }

    pub(super) fn bytes(&self) -> u64 {
        u64::from(self.adapter_mib) << 20
    }

    pub(super) fn digests(&self) -> impl Iterator<Item = AdapterDigest> {
        (0..self.count).map(digest)
    }

    /// Chooses an adapter for each record, the same in every run. The first request that continues an earlier prompt
    /// is taken to be the next turn of that conversation, and keeps its adapter.
    pub(super) fn assign(&self, records: &[Record]) -> Vec<Option<AdapterSpec>> {
        if self.count == 0 {
            return vec![None; records.len()];
        }
        let mut random = StdRng::seed_from_u64(1);
        // For each copy and block id: the adapter of the first prompt with that block, until a later prompt inherits it.
        let mut blocks: HashMap<(u32, u64), Option<u32>> = HashMap::new();
        let mut adapters = Vec::new();
        for record in records {
            let keys = record.blocks.iter().map(|&block| (record.copy, block));
            let deepest = keys.clone().take_while(|key| blocks.contains_key(key)).last();
            let inherited = deepest.and_then(|key| blocks.get_mut(&key)?.take());
            let drawn = (f64::from(self.count) + 1.0).powf(random.random()) as u32 - 1;
            let number = inherited.unwrap_or(drawn.min(self.count - 1));
            for key in keys {
                blocks.entry(key).or_insert(Some(number));
            }
            adapters.push(Some(AdapterSpec {
                digest: digest(number),
                source: String::new(),
                bytes: self.bytes(),
            }));
        }
        adapters
    }
}

fn digest(number: u32) -> AdapterDigest {
    AdapterDigest(u128::from(number).to_be_bytes())
}

impl fmt::Display for Adapters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { count, adapter_slots, adapter_mib } = self;
        write!(f, "{count} adapters of {adapter_mib} MiB, of which a card holds {adapter_slots}")
    }
}
