//! The model's image encoder, on one rank of its own, so that the model's rank count changes none of its bits.

use std::time::Instant;

use anyhow::{Context, Result};
use baton_core::{ImageCard, Tile};
use baton_engine::{DeviceError, Slice, TileEncoder};
use baton_model::{Checkpoint, ImageEncoder, ModelExecutor, Program, TileEncoding};

use crate::host_memory::memory_share;
use crate::{WorkerConfig, device};

/// For each patch, a layer holds about this many rows of its widest buffer.
const WIDEST_ROWS: usize = 2;
/// For each patch, a layer also holds about this many rows of the hidden size.
const HIDDEN_ROWS: usize = 4;
/// The workspace counts as at most the worker's memory divided by this. Only the part that a tile uses becomes
/// resident, and a CPU is too slow for the tiles that would use more.
const WORKSPACE_MEMORY_DIVISOR: usize = 4;

pub(crate) struct DeviceEncoder {
    encoder: ImageEncoder,
    executor: ModelExecutor,
    /// The tile that is being encoded, if any.
    tile: Option<TileEncoding>,
}

pub(crate) struct StartedEncoder {
    pub(crate) encoder: DeviceEncoder,
    /// See [`StartedDevice::numerics`](device::StartedDevice::numerics).
    pub(crate) numerics: Option<String>,
    /// The host memory that the encoder and its cache of features take, if the device is the CPU.
    pub(crate) cpu_bytes: usize,
}

impl DeviceEncoder {
    /// Loads the image encoder of `checkpoint`, if it has one.
    pub(crate) fn start(config: &WorkerConfig, checkpoint: &Checkpoint) -> Result<Option<StartedEncoder>> {
        if checkpoint.images().is_some() {
            // The encoder's checkpoint inherits a digest that is known by now, and so does not hash the weights again.
            checkpoint.revision()?;
        }
        let Some(encoder) = checkpoint.image_encoder()? else { return Ok(None) };
        let program = encoder.checkpoint().program();
        let cpu_bytes = device_bytes(config, program).saturating_add(super::cache_bytes(config));
        let started = device::start_auxiliary(config, encoder.checkpoint(), program.context);
        let device::StartedDevice { executor, numerics, .. } = started.context(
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

/// Estimates the memory of a device that runs `program`.
fn device_bytes(config: &WorkerConfig, program: &Program) -> usize {
    let widest = program.buffers.iter().map(|buffer| buffer.width).max().unwrap_or(0);
    let activations =
        program.context * (WIDEST_ROWS * widest + HIDDEN_ROWS * program.hidden) * size_of::<f32>();
    let pool = program.cache.pool_pages(program.context) * program.cache.page_bytes;
    let max_workspace = memory_share(config, WORKSPACE_MEMORY_DIVISOR);
    program.weight_bytes() + (activations + pool).min(max_workspace)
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
        let began = Instant::now();
        let flops_before = tile.flops_left();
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
