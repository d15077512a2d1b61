//! What `baton doctor` reports about GPUs.

use std::thread;

use baton_check::Finding;
use baton_engine::DeviceError;
use baton_model::{Device, Rank, Rope, Shape};

use crate::collective::Collective;
use crate::driver::{self, Card, Gpu, Version};
use crate::watchdog::Watchdog;
use crate::{Cuda, Options, Result, gibibytes};

/// Looks for the driver, the libraries that every worker needs, and the cards.
pub fn survey() -> Vec<Finding> {
    let cards = match driver::cards() {
        Ok(cards) => cards,
        Err(error) => return vec![Finding::new("NVIDIA driver", Err(error))],
    };
    let library =
        |name: &str, version: Result<Version>| Finding::new(name, version.map(|found| found.to_string()));
    let mut findings = vec![
        library("NVIDIA driver", driver::driver_version()),
        library("NVRTC", driver::nvrtc_version()),
        library("cuBLASLt", driver::cublas_version()),
    ];
    findings.extend(cards.iter().map(|card| Finding::new(format!("GPU {}", card.index), describe(card))));
    findings
}

/// Looks for NCCL, and runs its collectives on a communicator of one card. The error says why a machine
/// that does not need it was not checked.
pub fn nccl_check() -> Result<Finding> {
    let cards = driver::cards()?;
    let version = match driver::nccl_version() {
        Err(error) if cards.len() == 1 => {
            return Err(DeviceError(format!("one GPU needs none, and {error}")));
        }
        version => version,
    };
    let check = |version: Version| {
        let gpu = Gpu::open(&cards[0], Watchdog::new(Options::default().stuck_after))?;
        Collective::check_alone(&gpu).map(|()| version.to_string())
    };
    Ok(Finding::new("NCCL", version.and_then(check)))
}

/// Runs a worker's start-up checks on each card that can be opened.
pub fn self_checks() -> Vec<Finding> {
    let check = |first_card: usize| {
        let options = Options { first_card, ..Options::default() };
        Cuda::open(options).ok()?;
        let checked = [64, 128].into_iter().try_for_each(|head_size| rehearse(options, head_size));
        let passed = "the kernels agree with the host's arithmetic".to_owned();
        Some(Finding::new(format!("GPU {first_card} checks"), checked.map(|()| passed)))
    };
    (0..driver::card_count().unwrap_or(0)).filter_map(check).collect()
}

/// Connects all cards as the ranks of one worker, if there are several and they can be opened.
pub fn link_check() -> Option<Finding> {
    let ranks = driver::card_count().ok().filter(|&count| count > 1)?;
    let options = Options { ranks, ..Options::default() };
    Cuda::open(options).ok()?;
    let passed = "sums over all cards are exact".to_owned();
    Some(Finding::new("NCCL checks", rehearse(options, 64).map(|()| passed)))
}

fn describe(card: &Card) -> Result<String> {
    card.require_supported()?;
    let Card { name, capability, multiprocessors, .. } = card;
    let (major, minor, memory) = (capability / 10, capability % 10, gibibytes(card.bytes));
    Ok(format!("{name}, compute capability {major}.{minor}, {multiprocessors} multiprocessors, {memory}"))
}

/// Starts the devices of a model with no weights, as a worker would.
fn rehearse(options: Options, head_size: usize) -> Result<()> {
    let cuda = &Cuda::open(options)?;
    let start = |index| {
        let mut device = cuda.device(&small_shape(Rank { index, count: options.ranks }, head_size))?;
        let capacity = device.propose_capacity(Some(1))?;
        device.reserve(capacity)
    };
    thread::scope(|scope| {
        let rank = |index| scope.spawn(move || start(index).map_err(|error| cuda.watchdog.fail(error)));
        let threads: Vec<_> = (0..options.ranks).map(rank).collect();
        threads
            .into_iter()
            .try_for_each(|rank| rank.join().unwrap_or_else(|_| Err(DeviceError("a check panicked".into()))))
    })
}

fn small_shape(rank: Rank, head_size: usize) -> Shape {
    let inverse_frequencies =
        (0..head_size / 2).map(|pair| 1e4f32.powf(-2.0 * pair as f32 / head_size as f32));
    Shape {
        rank,
        windows: vec![None],
        hidden: 64,
        heads: 4,
        kv_heads: 2,
        head_size,
        intermediate: 48,
        vocab: 301,
        context: 64,
        norm_epsilon: 1e-6,
        rope: Rope { inverse_frequencies: inverse_frequencies.collect(), scale: 1.1 },
    }
}
