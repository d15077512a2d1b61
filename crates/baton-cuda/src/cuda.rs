//! The cards of one worker.

use std::rc::Rc;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use baton_check::Finding;
use baton_engine::DeviceError;
use baton_model::{Profile, Program};

use crate::check::Checker;
use crate::collective::Collective;
use crate::driver::{self, Card, Gpu, NcclUniqueId};
use crate::fingerprint::{RankNumerics, fingerprint};
use crate::kernels::Kernels;
use crate::matmul::Invariance;
use crate::plan::Fusion;
use crate::watchdog::Watchdog;
use crate::{CudaDevice, Peaks, Result, capacity};

/// Which cards to use, and how.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Options {
    /// Rank `r` runs on card `first_card + r`.
    pub first_card: usize,
    /// At least 1.
    pub ranks: usize,
    /// Whether decode steps replay CUDA graphs. The results are the same either way.
    pub graphs: bool,
    /// How long one wait for a card may last before all ranks are aborted.
    pub stuck_after: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self { first_card: 0, ranks: 1, graphs: true, stuck_after: Duration::from_secs(60) }
    }
}

/// The number of cards that the driver sees: 0 if there is no driver, or if it does not start.
pub fn card_count() -> usize {
    driver::card_count().unwrap_or(0)
}

/// The cards for one model. It makes a [`CudaDevice`] for each rank, and its clones refer to the same cards.
#[derive(Clone)]
pub struct Cuda {
    ranks: Vec<RankCard>,
    graphs: bool,
    fusion: Fusion,
    cublas_version: String,
    /// `None` with one rank, which needs no NCCL.
    nccl_id: Option<NcclUniqueId>,
    profile: Profile,
    watchdog: Arc<Watchdog>,
}

#[derive(Clone)]
struct RankCard {
    card: Card,
    /// The outcome of tuning this rank's matmuls. It is set by the device's `reserve`.
    invariance: Arc<OnceLock<Invariance>>,
}

impl Cuda {
    /// Checks that the driver, the libraries and the cards are present and supported.
    pub fn open(options: Options) -> Result<Self> {
        let Options { first_card, ranks, graphs, stuck_after } = options;
        let all = driver::cards()?;
        let Some(cards @ [_, ..]) = all.get(first_card..first_card.saturating_add(ranks)) else {
            return Err(DeviceError(format!(
                "this worker needs {ranks} GPU(s), starting at number {first_card}, but the driver sees {}; \
                 use fewer ranks or workers, or check CUDA_VISIBLE_DEVICES",
                all.len()
            )));
        };
        cards.iter().try_for_each(Card::require_supported)?;
        // Each rank samples some of the tokens, so all must run the same machine code.
        if let Some(odd) = cards.iter().find(|card| card.capability != cards[0].capability) {
            return Err(DeviceError(format!(
                "GPU {} ({}) is of another generation than GPU {first_card} ({}); choose alike ones with CUDA_VISIBLE_DEVICES",
                odd.index, odd.name, cards[0].name
            )));
        }
        driver::nvrtc_version()?;
        Ok(Self {
            ranks: cards
                .iter()
                .map(|card| RankCard { card: card.clone(), invariance: Arc::default() })
                .collect(),
            graphs,
            fusion: Fusion::On,
            cublas_version: driver::cublas_version()?.number,
            profile: Profile::default(),
            nccl_id: (ranks > 1)
                .then(|| driver::nccl_version().and_then(|_| NcclUniqueId::new()))
                .transpose()?,
            watchdog: Watchdog::new(stuck_after),
        })
    }

    /// For tests: its devices give each operation a launch of its own, which must change no bit.
    #[doc(hidden)]
    pub fn without_fusion(self) -> Self {
        Self { fusion: Fusion::Off, ..self }
    }

    /// Such as "cuda NVIDIA H100", or "cuda 4 × NVIDIA H100".
    pub fn description(&self) -> String {
        match (self.ranks.len(), &self.ranks[0].card.name) {
            (1, name) => format!("cuda {name}"),
            (count, name) => format!("cuda {count} × {name}"),
        }
    }

    /// These devices' part of the worker's fingerprint: everything that decides the bits of their results. It is
    /// `None` until every rank has been reserved, and stays `None` if their matmuls are not batch-invariant.
    pub fn fingerprint(&self) -> Option<String> {
        let mut ranks = Vec::new();
        for RankCard { card, invariance } in &self.ranks {
            ranks.push(RankNumerics { card_name: &card.name, matmuls: invariance.get()?.as_ref().ok()? });
        }
        Some(fingerprint(&ranks, &self.cublas_version))
    }

    /// If tuning found a matmul whose bits depend on the batch, a message that says where.
    pub fn variance(&self) -> Option<&str> {
        self.ranks.iter().find_map(|rank| rank.invariance.get()?.as_ref().err().map(String::as_str))
    }

    /// The timings of the first rank's kernels, which are taken only while the profile is recording.
    pub fn profile(&self) -> &Profile {
        &self.profile
    }

    /// The free memory of the first card.
    pub fn free_bytes(&self) -> Result<usize> {
        self.open_first()?.free_bytes()
    }

    /// Checks every kernel on the first card, with one of a model's [probes](Program::probes).
    pub fn check_kernels(&self, probe: &Program) -> Result<Vec<Finding>> {
        self.checker(&self.open_first()?, probe)?.thoroughly(probe)
    }

    /// Makes the device of `program.rank`, after checking its kernels against the host's. Each rank
    /// calls this on its own thread, and all at the same time.
    pub fn device(&self, program: &Program) -> Result<CudaDevice> {
        self.make_device(program).map_err(|error| self.watchdog.fail(error))
    }

    /// Measures the first card, in about a second. Nothing else should be using it.
    pub fn measure_peaks(&self) -> Result<Peaks> {
        Peaks::measure(&self.open_first()?)
    }

    fn open_first(&self) -> Result<Arc<Gpu>> {
        Gpu::open(&self.ranks[0].card, self.watchdog.clone())
    }

    /// Loads the kernels that `program` needs.
    fn checker(&self, gpu: &Arc<Gpu>, program: &Program) -> Result<Checker> {
        let kernels = Rc::new(Kernels::load(gpu, program)?);
        Ok(Checker { gpu: gpu.clone(), kernels, fusion: self.fusion, graphs: self.graphs })
    }

    fn make_device(&self, program: &Program) -> Result<CudaDevice> {
        let rank = program.rank;
        if rank.count != self.ranks.len() {
            return Err(DeviceError(format!(
                "the model is cut for {} ranks, not {}",
                rank.count,
                self.ranks.len()
            )));
        }
        let RankCard { card, invariance } = &self.ranks[rank.index];
        let gpu = Gpu::open(card, self.watchdog.clone())?;
        capacity::require_room_for_weights(&gpu, program)?;
        let checker = self.checker(&gpu, program)?;
        let widest = checker.at_start_up(program)?;

        let mut device = CudaDevice::new(&gpu, &checker.kernels, program, self.fusion)?;
        device.collective = self.nccl_id.map(|id| Collective::join(&gpu, id, rank)).transpose()?;
        device.wants_graphs = self.graphs;
        device.attention.widest = widest;
        device.invariance = invariance.clone();
        device.profile = self.profile.clone();
        Ok(device)
    }
}
