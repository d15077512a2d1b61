//! Images in prompts: the encoder on its device, the threads that decode files, and the memory that both take.

mod decoder;
mod encoder;
#[cfg(test)]
mod tests;

use std::time::Duration;

use baton_engine::ImageLimits;

pub(crate) use self::decoder::{Decoded, ImageDecoder};
pub(crate) use self::encoder::{DeviceEncoder, StartedEncoder};
use crate::WorkerConfig;
use crate::caller_memory::CallerMemory;
use crate::host_memory::memory_share;

/// By default the cache of features has the worker's memory divided by this, up to [`MAX_DEFAULT_CACHE_BYTES`].
const CACHE_MEMORY_DIVISOR: usize = 16;
const MAX_DEFAULT_CACHE_BYTES: usize = 2 << 30;
/// An encoder stage's expected time may be at most `stuck-seconds` divided by this, since a busy machine is slower.
const STUCK_MARGIN: u32 = 2;

fn cache_bytes(config: &WorkerConfig) -> usize {
    let share = || memory_share(config, CACHE_MEMORY_DIVISOR);
    let chosen = config.image_cache_mib.map(|mib| mib.saturating_mul(1 << 20));
    chosen.unwrap_or_else(|| share().min(MAX_DEFAULT_CACHE_BYTES))
}

pub(crate) fn limits(config: &WorkerConfig, memory: &CallerMemory) -> ImageLimits {
    ImageLimits {
        feature_bytes: cache_bytes(config),
        pixel_bytes: memory.pixel_bytes(),
        longest_stage: Duration::from_secs(config.stuck_seconds.into()) / STUCK_MARGIN,
    }
}
