//! What `baton doctor` reports about GPUs.

use std::thread;

use baton_check::Finding;
use baton_engine::DeviceError;
use baton_model::{Device, Rank, Rope, Shape};

use crate::driver::{self, Card, Version};
use crate::{Cuda, Options, Result, gibibytes};

/// Looks for the driver, the libraries and the cards.
pub fn survey() -> Vec<Finding> {
    let library = |name: &str, version: Result<Version>| {
        Finding::new(
            name,
            version.map(|version| format!("{}, from {}", version.number, version.file.display())),
        )
    };
    let cards = match driver::cards() {
        Ok(cards) => cards,
        Err(error) => return vec![library("NVIDIA driver", Err(error))],
    };
    let mut findings = vec![
        library("NVIDIA driver", driver::driver_version()),
        library("NVRTC", driver::nvrtc_version()),
        library("cuBLASLt", driver::cublas_version()),
        match driver::nccl_version() {
            Err(_) if cards.len() == 1 => {
                Finding::new("NCCL", Result::Ok("absent, and one GPU needs none".into()))
            }
            version => library("NCCL", version),
        },
    ];
    findings.extend(cards.iter().map(|card| Finding::new(format!("GPU {}", card.index), describe(card))));
    findings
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
