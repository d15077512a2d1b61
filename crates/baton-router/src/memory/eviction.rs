//! Chooses which requests to abort when the budget is full.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use tokio::time::Instant;

/// A request up to this weight counts as small, and is spared in cases where a larger one is not.
const SMALL_BYTES: isize = 512 << 10;

#[derive(Clone, Copy)]
pub(super) enum Activity {
    /// The request waits for its caller, who is idle, is sending too slowly, or has stopped reading.
    Stalled {
        since: Instant,
    },
    /// The request is still arriving, or is queued.
    Waiting,
    Running,
}

pub(super) struct Candidate {
    pub(super) id: u64,
    pub(super) activity: Activity,
    /// The memory that aborting the request frees.
    pub(super) bytes: isize,
    /// The size by which the request is ranked. It leaves out a job that a worker has taken.
    pub(super) weight: isize,
}

/// Yields the ids of requests in the order in which they are aborted: the stalled, then the waiting, then the
/// running.
///
/// Small stalled or waiting requests are spared while their group holds under a quarter of the budget, so
/// large uploads cannot close every idle Session. Large running requests go before small waiting ones if
/// together they weigh a quarter, so large replies cannot keep new requests out.
pub(super) struct Eviction {
    stalled: Group,
    waiting: Group,
    running: Group,
    quarter: isize,
}

impl Eviction {
    pub(super) fn new(candidates: impl Iterator<Item = Candidate>, limit: isize) -> Self {
        let mut stalled = Group::default();
        let mut waiting = Group::default();
        let mut running = Group::default();
        for Candidate { id, activity, bytes, weight } in candidates {
            let rank = Rank { weight, stalled_since: None, id, bytes };
            match activity {
                Activity::Stalled { since } => {
                    // All small requests get the same weight, so they are ranked by how long they have
                    // stalled.
                    let weight = weight.max(SMALL_BYTES);
                    stalled.push(Rank { weight, stalled_since: Some(Reverse(since)), ..rank });
                }
                Activity::Waiting => waiting.push(rank),
                Activity::Running => running.push(rank),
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

/// The greatest rank is aborted first: the heaviest, then the longest stalled, then the newest.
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
    /// The total weight of the group's large requests.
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
