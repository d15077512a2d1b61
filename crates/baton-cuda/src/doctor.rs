//! What `baton doctor` reports about GPUs.

use std::thread;

use baton_check::Finding;
use baton_engine::DeviceError;
use baton_model::{AttentionShape, Checkpoint, Device, Rank, Window};

use crate::collective::Collective;
use crate::driver::{self, Card, Gpu, NcclUniqueId, Version};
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

/// Looks for NCCL, and runs its collectives on a communicator of one card. An `Err` means that the check was
/// skipped, as on a machine with one card and no NCCL, and says why.
pub fn nccl_check() -> Result<Finding> {
    let cards = driver::cards()?;
    let version = match driver::nccl_version() {
        Err(error) if cards.len() == 1 => {
            return Err(DeviceError(format!("one GPU needs none, and {error}")));
        }
        version => version,
    };
    let check = |version: Version| check_collectives(&cards[..1]).map(|()| version.to_string());
    Ok(Finding::new("NCCL", version.and_then(check)))
}

/// Runs a worker's start-up checks on each card that can be opened.
pub fn self_checks() -> Vec<Finding> {
    let check = |first_card: usize| {
        let options = Options { first_card, ..Options::default() };
        Cuda::open(options).ok()?;
        let checked = [64, 128].into_iter().try_for_each(|head_size| start_empty_model(options, head_size));
        let passed = "the kernels agree with the host's arithmetic".to_owned();
        Some(Finding::new(format!("GPU {first_card} checks"), checked.map(|()| passed)))
    };
    (0..driver::card_count().unwrap_or(0)).filter_map(check).collect()
}

/// Connects all cards as the ranks of one worker, if there are several and they can be opened.
pub fn link_check() -> Option<Finding> {
    let ranks = driver::card_count().ok().filter(|&count| count > 1)?;
    Cuda::open(Options { ranks, ..Options::default() }).ok()?;
    let checked = driver::cards().and_then(|cards| check_collectives(&cards));
    Some(Finding::new("NCCL checks", checked.map(|()| "values pass between all cards unchanged".to_owned())))
}

fn describe(card: &Card) -> Result<String> {
    card.require_supported()?;
    let Card { name, capability, multiprocessors, .. } = card;
    let major = capability / 10;
    let minor = capability % 10;
    let memory = gibibytes(card.bytes);
    Ok(format!("{name}, compute capability {major}.{minor}, {multiprocessors} multiprocessors, {memory}"))
}

/// Starts the device of a model with no weights, as a worker would.
fn start_empty_model(options: Options, head_size: usize) -> Result<()> {
    let layer =
        AttentionShape { heads: 4, kv_heads: 2, head_size, window: Some(Window { size: 37, sinks: 3 }) };
    let model = Checkpoint::self_test().with_layers(&[layer]);
    let mut device = Cuda::open(options)?.device(model.program())?;
    let capacity = device.propose_capacity(Some(1))?;
    device.reserve(capacity)
}

/// Joins `cards` in one communicator, each on a thread of its own, and checks its collectives.
fn check_collectives(cards: &[Card]) -> Result<()> {
    let watchdog = &Watchdog::new(Options::default().stuck_after);
    let id = NcclUniqueId::new()?;
    let check = &|index: usize| {
        let gpu = Gpu::open(&cards[index], watchdog.clone())?;
        let collective = Collective::join(&gpu, id, Rank { index, count: cards.len() })?;
        collective.check()?;
        // Dropping a collective aborts it, which must wait until the others have their results.
        watchdog.barrier(cards.len())
    };
    thread::scope(|scope| {
        let rank = |index| scope.spawn(move || check(index).map_err(|error| watchdog.fail(error)));
        let threads: Vec<_> = (0..cards.len()).map(rank).collect();
        threads
            .into_iter()
            .try_for_each(|rank| rank.join().unwrap_or_else(|_| Err(DeviceError("a check panicked".into()))))
    })
}
