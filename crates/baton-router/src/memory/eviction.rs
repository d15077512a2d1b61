//! Chooses which requests give way when the budget is full.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use tokio::time::Instant;

/// A request whose weight is no more than this is spared where a larger one would not be.
const SMALL_BYTES: isize = 512 << 10;

#[derive(Clone, Copy)]
pub(super) enum Standing {
    /// It waits for its caller, who is idle, is sending too slowly or has stopped reading.
    Stalled {
        since: Instant,
    },
    /// It is arriving or queued.
    Waiting,
    Running,
}

pub(super) struct Candidate {
    pub(super) id: u64,
    pub(super) standing: Standing,
    /// What aborting it frees.
    pub(super) bytes: isize,
    /// The bytes that are held against it, which leave out a job that a worker has taken.
    pub(super) weight: isize,
}

/// Gives the ids of requests in the order in which they give way: the stalled, the waiting, and the running.
///
/// The small requests of the first two groups are spared while their group has under a quarter of the budget, so
/// large uploads cannot close every idle Session. Large running requests go before small waiting ones if they
/// weigh a quarter between them, so large replies cannot keep newcomers out.
pub(super) struct Eviction {
    stalled: Group,
    waiting: Group,
    running: Group,
    quarter: isize,
}

impl Eviction {
    pub(super) fn new(candidates: impl Iterator<Item = Candidate>, limit: isize) -> Self {
        let (mut stalled, mut waiting, mut running) = <(Group, Group, Group)>::default();
        for Candidate { id, standing, bytes, weight } in candidates {
            let rank = Rank { weight, stalled_since: None, id, bytes };
            match standing {
                Standing::Stalled { since } => {
                    // Among the small ones, only time counts.
                    let weight = weight.max(SMALL_BYTES);
                    stalled.push(Rank { weight, stalled_since: Some(Reverse(since)), ..rank });
                }
                Standing::Waiting => waiting.push(rank),
                Standing::Running => running.push(rank),
            }
        }
        Self { stalled, waiting, running, quarter: limit / 4 }
    }
}

impl Iterator for Eviction {
    type Item = u64;

    fn next(&mut self) -> Option<u64> {
        let Self { stalled, waiting, running, quarter } = self;
        if stalled.has_large() || stalled.bytes >= *quarter {
            stalled.pop()
        } else if waiting.has_large() || waiting.bytes >= *quarter {
            waiting.pop()
        } else if running.large_weight >= *quarter {
            stalled.pop().or_else(|| running.pop())
        } else {
            stalled.pop().or_else(|| waiting.pop()).or_else(|| running.pop())
        }
    }
}

/// The greatest goes first: the heaviest, then the longest stalled, then the newest.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    weight: isize,
    stalled_since: Option<Reverse<Instant>>,
    id: u64,
    bytes: isize,
}

impl Rank {
    fn large_weight(&self) -> isize {
        if self.weight > SMALL_BYTES { self.weight } else { 0 }
    }
}

#[derive(Default)]
struct Group {
    ranks: BinaryHeap<Rank>,
    bytes: isize,
    /// The weight of its large requests.
    large_weight: isize,
}

impl Group {
    fn push(&mut self, rank: Rank) {
        self.bytes += rank.bytes;
        self.large_weight += rank.large_weight();
        self.ranks.push(rank);
    }

    fn pop(&mut self) -> Option<u64> {
        let rank = self.ranks.pop()?;
        self.bytes -= rank.bytes;
        self.large_weight -= rank.large_weight();
        Some(rank.id)
    }

    fn has_large(&self) -> bool {
        self.large_weight > 0
    }
}
