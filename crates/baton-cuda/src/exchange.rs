//! The collective operations between ranks. They only copy, so the number of ranks changes no bit.

use std::sync::Arc;

use baton_model::Rank;

use crate::Result;
use crate::driver::{Address, Communicator};

/// Queues one rank's collective operations. Counts are of 32-bit words.
#[derive(Clone)]
pub(crate) struct Exchange {
    pub(crate) communicator: Arc<Communicator>,
    pub(crate) rank: Rank,
}

impl Exchange {
    /// Exchanges `count` words with every rank. Piece r of `outgoing` goes to rank r, and piece r of `incoming`
    /// comes from it.
    pub(crate) fn all_to_all(&self, outgoing: Address, incoming: Address, count: usize) -> Result<()> {
        self.communicator.all_to_all(
            |rank| outgoing.float(rank * count),
            |rank| incoming.float(rank * count),
            count,
        )
    }

    /// An all-gather in place. `values` has a piece of `count` words for each rank, and this rank has written its
    /// own.
    pub(crate) fn gather(&self, values: Address, count: usize) -> Result<()> {
        self.gather_from(values.float(self.rank.index * count), values, count)
    }

    /// Puts every rank's `count` values from `own` one after another in `all`.
    pub(crate) fn gather_from(&self, own: Address, all: Address, count: usize) -> Result<()> {
        self.communicator.all_gather(own, all, count)
    }
}
