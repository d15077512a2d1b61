//! Images in prompts: the encoder on its device, the threads that decode files, and the memory that both take.

mod decoder;
mod encoder;
mod metrics;
#[cfg(test)]
mod tests;

use std::time::Duration;

use baton_engine::ImageLimits;

pub(crate) use self::decoder::{Decoded, ImageDecoder};
pub(crate) use self::encoder::{DeviceEncoder, StartedEncoder};
pub(crate) use self::metrics::ImageMetrics;
use crate::memory::CallerMemory;
use crate::{WorkerConfig, device};

/// By default the cache of features has one part in so many of the worker's memory, within this size.
const DEFAULT_CACHE_SHARE: usize = 16;
const MOST_DEFAULT_CACHE_BYTES: usize = 2 << 30;
/// A stage may be expected to take one part in so many of `stuck-seconds`, since a busy machine runs it slower.
const STUCK_MARGIN: u32 = 2;

fn cache_bytes(config: &WorkerConfig) -> usize {
    let share = || device::memory_share(config, DEFAULT_CACHE_SHARE);
    let chosen = config.image_cache_mib.map(|mib| mib.saturating_mul(1 << 20));
    chosen.unwrap_or_else(|| share().min(MOST_DEFAULT_CACHE_BYTES))
}

pub(crate) fn limits(config: &WorkerConfig, memory: &CallerMemory) -> ImageLimits {
    ImageLimits {
        feature_bytes: cache_bytes(config),
        pixel_bytes: memory.pixel_bytes(),
        longest_stage: Duration::from_secs(config.stuck_seconds.into()) / STUCK_MARGIN,
    }
}
