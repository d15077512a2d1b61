//! The model's image encoder, on one rank of its own, so that the model's rank count changes none of its bits.

use std::num::NonZeroUsize;
use std::time::Instant;

use anyhow::{Context, Result};
use baton_core::{ImageCard, Tile};
use baton_engine::{DeviceError, Slice, TileEncoder};
use baton_model::{Checkpoint, ImageEncoder, ModelExecutor, Program, TileEncoding};

use crate::{WorkerConfig, device};

/// A layer holds about this many rows of its widest buffer for each patch, and this many of the hidden size.
const WIDEST_ROWS: usize = 2;
const HIDDEN_ROWS: usize = 4;
/// The workspace counts as at most one part in so many of the worker's memory. Only the part that a tile uses becomes
/// resident, and a CPU is too slow for the tiles that would use more.
const MOST_WORKSPACE_SHARE: usize = 4;

pub(crate) struct DeviceEncoder {
    encoder: ImageEncoder,
    executor: ModelExecutor,
    /// Set from a tile's beginning until its end.
    tile: Option<TileEncoding>,
}

pub(crate) struct StartedEncoder {
    pub(crate) encoder: DeviceEncoder,
    /// See [`Started::numerics`](device::Started::numerics).
    pub(crate) numerics: Option<String>,
    /// What it and the cache of its features take of the host's memory, if its device is the CPU.
    pub(crate) cpu_bytes: usize,
}

impl DeviceEncoder {
    /// Loads the image encoder of `checkpoint`, if that has one.
    pub(crate) fn start(config: &WorkerConfig, checkpoint: &Checkpoint) -> Result<Option<StartedEncoder>> {
        if checkpoint.images().is_some() {
            // The encoder's checkpoint then starts with the digest, and does not read the weights for it again.
            checkpoint.revision()?;
        }
        let Some(encoder) = checkpoint.image_encoder()? else { return Ok(None) };
        let program = encoder.checkpoint().program();
        let cpu_bytes = device_bytes(config, program).saturating_add(super::cache_bytes(config));
        let kv_tokens = NonZeroUsize::new(program.context);
        let config = WorkerConfig { kv_tokens, kv_host_tokens: Some(0), ..config.clone() };
        let device::Started { executor, numerics, .. } = device::start(&config, encoder.checkpoint(), 1, 0).context(
            "the image encoder cannot start; if memory is short, lower --max-image-tokens, or set it to 0 to serve \
             only text",
        )?;
        Ok(Some(StartedEncoder { encoder: Self { encoder, executor, tile: None }, numerics, cpu_bytes }))
    }

    /// See [`ModelExecutor::aborter`].
    pub(crate) fn aborter(&self) -> impl Fn(DeviceError) + Send + Sync + use<> {
        self.executor.aborter()
    }

    /// Takes the weights of a checkpoint that can replace the model's.
    pub(crate) fn reload(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        self.encoder = checkpoint.image_encoder()?.context("it has no image encoder")?;
        Ok(self.executor.reload(self.encoder.checkpoint())?)
    }
}

/// About the memory of a device that runs `program`.
fn device_bytes(config: &WorkerConfig, program: &Program) -> usize {
    let widest = program.buffers.iter().map(|buffer| buffer.width).max().unwrap_or(0);
    let activations =
        program.context * (WIDEST_ROWS * widest + HIDDEN_ROWS * program.hidden) * size_of::<f32>();
    let pool = program.cache.pool_pages(program.context) * program.cache.page_bytes;
    let most_workspace = device::memory_share(config, MOST_WORKSPACE_SHARE);
    program.weight_bytes() + (activations + pool).min(most_workspace)
}

impl TileEncoder for DeviceEncoder {
    fn card(&self) -> ImageCard {
        *self.encoder.card()
    }

    fn feature_width(&self) -> usize {
        self.encoder.feature_width()
    }

    fn stage_flops(&self, tokens: usize) -> Vec<f64> {
        self.encoder.stage_flops(tokens).collect()
    }

    fn begin(&mut self, tile: &Tile) {
        self.tile = Some(self.encoder.begin(tile));
    }

    fn advance(&mut self, flops: f64) -> Result<Slice, DeviceError> {
        let tile = self.tile.as_mut().expect("the engine begins a tile before it advances it");
        let (began, flops_before) = (Instant::now(), tile.flops_left());
        let features = tile.advance(&mut self.executor, flops)?;
        let slice = Slice { flops: flops_before - tile.flops_left(), took: began.elapsed(), features };
        if slice.features.is_some() {
            self.tile = None;
        }
        Ok(slice)
    }

    fn abandon(&mut self) {
        self.tile = None;
    }
}
