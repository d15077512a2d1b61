//! Sums and gathers over the ranks, with bits that do not depend on the size of the batch.

use std::sync::Arc;

use baton_check::{Dice, require_same_bits};
use baton_engine::DeviceError;
use baton_model::Rank;

use crate::Result;
use crate::driver::{Address, Buffer, Communicator, Gpu, NcclUniqueId};
use crate::kernels::{Kernels, SumRanks};
use crate::step::buckets;
use crate::workspace::Workspace;

/// Up to this many rows, latency counts for more than bytes, so every rank fetches everything.
const GATHERED_ROWS: usize = 16;
const THREADS: usize = 256;

/// The NCCL calls of sums and gathers.
#[derive(Clone)]
pub(crate) struct Links {
    communicator: Arc<Communicator>,
    rank: Rank,
    width: usize,
}

impl Links {
    /// `add_parts` adds the ranks' terms, of the given length, into the given address.
    fn sum(
        &self,
        [values, parts]: [Address; 2],
        rows: usize,
        add_parts: impl Fn(Address, usize) -> Result<()>,
    ) -> Result<()> {
        let count = rows * self.width;
        // NCCL's own order varies with the size of the message, which only two terms can ignore.
        if self.rank.count == 2 {
            return self.communicator.all_reduce(values, count);
        }
        if rows <= GATHERED_ROWS {
            self.communicator.all_gather(values, parts, count)?;
            return add_parts(values, count);
        }
        let slice = slice_len(count, self.rank);
        self.all_to_all(values, parts, slice)?;
        add_parts(values.float(self.rank.index * slice), slice)?;
        self.gather(values, slice)
    }

    /// Sends the r-th `count` values of `outgoing` to rank r, and receives the r-th of `incoming` from it.
    pub(crate) fn all_to_all(&self, outgoing: Address, incoming: Address, count: usize) -> Result<()> {
        self.communicator.all_to_all(
            |rank| outgoing.float(rank * count),
            |rank| incoming.float(rank * count),
            count,
        )
    }

    /// Completes `values`, of which each rank has written its own `count`.
    pub(crate) fn gather(&self, values: Address, count: usize) -> Result<()> {
        self.gather_from(values.float(self.rank.index * count), values, count)
    }

    /// Puts every rank's `count` values from `own` one after another in `all`.
    pub(crate) fn gather_from(&self, own: Address, all: Address, count: usize) -> Result<()> {
        self.communicator.all_gather(own, all, count)
    }
}

/// Adds the ranks' terms in rank order. `parts` holds `count` values of each.
pub(crate) fn add_parts(
    kernels: &Kernels,
    parts: Address,
    sum: Address,
    count: usize,
    ranks: usize,
) -> Result<()> {
    let arguments = SumRanks { parts, sum, fours: count as u32 / 4, ranks: ranks as u32 };
    kernels.sum_ranks.launch([(count / 4).div_ceil(THREADS), 1, 1], THREADS, arguments)
}

pub(crate) struct Collective {
    gpu: Arc<Gpu>,
    pub(crate) links: Links,
}

impl Collective {
    /// For rows of `width` values.
    pub(crate) fn join(gpu: &Arc<Gpu>, id: NcclUniqueId, rank: Rank, width: usize) -> Result<Self> {
        // The time allowed for connecting starts when every rank has compiled and checked its kernels.
        gpu.watchdog.meet(rank.count)?;
        let own = gpu.clone();
        let join = move || own.bind().and_then(|()| Communicator::join(&own, id, rank.index, rank.count));
        let communicator = gpu.watchdog.connect(join)?;
        gpu.watchdog.watch(&communicator);
        Ok(Self { gpu: gpu.clone(), links: Links { communicator, rank, width } })
    }

    /// Passes some values through each kind of collective, on a communicator of one rank.
    pub(crate) fn check_alone(gpu: &Arc<Gpu>) -> Result<()> {
        const COUNT: usize = 1024;
        let values = Dice::new(0).floats(COUNT, 1.0);
        let (first, second, third) =
            (Buffer::holding(gpu, &values)?, Buffer::<f32>::zeroed(gpu, COUNT)?, Buffer::zeroed(gpu, COUNT)?);
        let collective = Self::join(gpu, NcclUniqueId::new()?, Rank { index: 0, count: 1 }, COUNT)?;
        let links = &collective.links;
        links.communicator.all_reduce(first.address(), COUNT)?;
        links.all_to_all(first.address(), second.address(), COUNT)?;
        links.gather_from(second.address(), third.address(), COUNT)?;
        require_same_bits(&third.to_vec(0..COUNT)?, &values, COUNT)
            .map_err(|difference| DeviceError(format!("NCCL changed values on one card: {difference}")))
    }

    /// How long the two buffers of [`Self::sum`] must be.
    pub(crate) fn room(rank: Rank, width: usize, rows: usize) -> usize {
        (rank.count * slice_len(rows * width, rank)).max(rank.count * GATHERED_ROWS * width)
    }

    /// Makes every call that a step can make. NCCL connects on first use, for each kind and size of
    /// message, and blocks meanwhile where the watchdog could not end it.
    pub(crate) fn connect(&self, memory: &Workspace) -> Result<()> {
        let (gpu, links) = (self.gpu.clone(), self.links.clone());
        let (sums, mut tokens) =
            ([memory.update.address(), memory.parts.address()], buckets(memory.most_tokens));
        let sampling = memory.shared_sampling.as_ref().map(|sampling| sampling.every_call(&memory.sampler));
        self.gpu.watchdog.connect(move || {
            gpu.bind()?;
            tokens.try_for_each(|rows| links.sum(sums, rows, |_, _| Ok(())))?;
            sampling.map_or(Ok(()), |calls| calls(&links))
        })
    }

    /// Replaces the first `rows` of [`Workspace::update`] with their sum over the ranks, in rank order.
    pub(crate) fn sum(&self, kernels: &Kernels, memory: &Workspace, rows: usize) -> Result<()> {
        let (parts, ranks) = (memory.parts.address(), self.links.rank.count);
        self.links.sum([memory.update.address(), parts], rows, |sum, count| {
            add_parts(kernels, parts, sum, count, ranks)
        })
    }

    /// Compares each way of summing with the host's sum, bit for bit.
    pub(crate) fn check(&self, kernels: &Kernels, memory: &Workspace) -> Result<()> {
        let Links { rank, width, .. } = self.links;
        for rows in [1, (GATHERED_ROWS + 1).min(memory.most_tokens)] {
            let terms = |rank: usize| Dice::new(rank as u64).floats(rows * width, 1.0 + rank as f32 / 3.0);
            let add = |sum: Vec<f32>, terms: Vec<f32>| {
                sum.iter().zip(terms).map(|(sum, term)| sum + term).collect()
            };
            memory.update.write(&terms(rank.index))?;
            self.gpu.watchdog.meet(rank.count)?;
            self.sum(kernels, memory, rows)?;
            let expected = (0..rank.count).map(terms).reduce(add).unwrap_or_default();
            require_same_bits(&memory.update.to_vec(0..rows * width)?, &expected, width).map_err(|difference| {
                DeviceError(format!(
                    "the sum over {} GPUs gave a wrong result: {difference}; check the links between them with nccl-tests",
                    rank.count
                ))
            })?;
        }
        Ok(())
    }
}

impl Drop for Collective {
    fn drop(&mut self) {
        // On an error the watchdog has aborted the communicator already.
        if self.gpu.finish().is_ok() {
            self.links.communicator.clone().abort()();
        }
    }
}

/// Each rank's share of `count` values, in whole fours.
fn slice_len(count: usize, rank: Rank) -> usize {
    count.div_ceil(rank.count).next_multiple_of(4)
}
