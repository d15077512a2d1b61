//! Connects the ranks of one worker through NCCL, and checks the connections.

use std::sync::Arc;

use baton_check::{SeededRng, require_same_bits};
use baton_engine::DeviceError;
use baton_model::Rank;

use crate::Result;
use crate::driver::{Buffer, Communicator, Gpu, NcclUniqueId};
use crate::exchange::Exchange;
use crate::plan::{AllGather, Plan};
use crate::step::buckets;
use crate::workspace::Workspace;

/// The words that each rank sends to each other rank in [`Collective::check`].
const CHECKED_WORDS: usize = 1 << 14;

/// One rank's membership of the worker's NCCL communicator. Dropping it aborts the communicator.
pub(crate) struct Collective {
    gpu: Arc<Gpu>,
    pub(crate) exchange: Exchange,
}

impl Collective {
    pub(crate) fn join(gpu: &Arc<Gpu>, id: NcclUniqueId, rank: Rank) -> Result<Self> {
        // Wait until every rank has compiled and checked its kernels, so that the time limit covers only the
        // connecting.
        gpu.watchdog.barrier(rank.count)?;
        let own = gpu.clone();
        let join = move || own.bind().and_then(|()| Communicator::join(&own, id, rank.index, rank.count));
        let communicator = gpu.watchdog.connect(join)?;
        gpu.watchdog.watch(Arc::<Communicator>::downgrade(&communicator));
        Ok(Self { gpu: gpu.clone(), exchange: Exchange { communicator, rank } })
    }

    /// Passes known values through each kind of collective. All ranks call it together.
    pub(crate) fn check(&self) -> Result<()> {
        let Rank { index, count } = self.exchange.rank;
        let sent_by = |rank: usize| SeededRng::new(rank as u64).floats(count * CHECKED_WORDS, 1.0);
        let outgoing = Buffer::holding(&self.gpu, &sent_by(index))?;
        let gathered = Buffer::<f32>::zeroed(&self.gpu, outgoing.len())?;
        let exchanged = Buffer::<f32>::zeroed(&self.gpu, outgoing.len())?;
        let [from, to_gathered, to_exchanged] = [&outgoing, &gathered, &exchanged].map(Buffer::address);
        self.gpu.watchdog.barrier(count)?;
        self.on_first_use(move |exchange| {
            exchange.gather_from(from, to_gathered, CHECKED_WORDS)?;
            exchange.all_to_all(from, to_exchanged, CHECKED_WORDS)
        })?;

        // The gather brings each rank's first piece, and the exchange its piece for this rank.
        for (name, received, piece) in [("all-gather", &gathered, 0), ("all-to-all", &exchanged, index)] {
            let piece_of = |rank| sent_by(rank)[piece * CHECKED_WORDS..][..CHECKED_WORDS].to_vec();
            let expected: Vec<f32> = (0..count).flat_map(piece_of).collect();
            let found = received.to_vec(0..received.len())?;
            if let Err(difference) = require_same_bits(&found, &expected, CHECKED_WORDS) {
                let advice = "check the links between them with nccl-tests";
                return Err(DeviceError(format!(
                    "the {name} over {count} GPU(s) gave a wrong result: {difference}; {advice}"
                )));
            }
        }
        Ok(())
    }

    /// Makes an NCCL call of every kind and size that a step can make, so that no step has to wait for a
    /// connection.
    pub(crate) fn connect(&self, plan: &Plan, memory: &Workspace) -> Result<()> {
        let mut gathers: Vec<&AllGather> = plan.all_gathers().collect();
        gathers.sort_by_key(|gather| gather.row_bytes);
        gathers.dedup_by_key(|gather| gather.row_bytes);
        let mut calls = Vec::new();
        for gather in gathers {
            let own = memory.address(plan, gather.own);
            let all = memory.address(plan, gather.all);
            for tokens in buckets(memory.max_tokens) {
                let words = gather.words(tokens);
                calls.push(move |exchange: &Exchange| exchange.gather_from(own, all, words));
            }
        }
        let sampling = memory.shared_sampling.as_ref().map(|sampling| sampling.every_call(&memory.sampler));
        self.on_first_use(move |exchange| {
            calls.iter().try_for_each(|call| call(exchange))?;
            sampling.map_or(Ok(()), |calls| calls(exchange))
        })
    }

    /// Runs `calls` on another thread. NCCL connects on the first use of each kind and size of message, and blocks
    /// meanwhile in a way that the watchdog could not interrupt.
    fn on_first_use(&self, calls: impl FnOnce(&Exchange) -> Result<()> + Send + 'static) -> Result<()> {
        let gpu = self.gpu.clone();
        let exchange = self.exchange.clone();
        self.gpu.watchdog.connect(move || gpu.bind().and_then(|()| calls(&exchange)))
    }
}

impl Drop for Collective {
    fn drop(&mut self) {
        // On an error the watchdog has aborted the communicator already.
        if self.gpu.finish().is_ok() {
            self.exchange.communicator.clone().abort()();
        }
    }
}
