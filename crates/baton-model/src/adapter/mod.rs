//! A LoRA adapter that has been read into host memory, and fitted to one model's program.

mod config;
mod fit;
mod shard;
mod tensors;
#[cfg(test)]
mod tests;

use std::path::Path;

use baton_core::{AdapterDigest, AdapterSpec, NoiseKey, TokenId};
use baton_hub::HubSettings;
use half::bf16;
use half::slice::HalfFloatSliceExt;

use self::config::PeftConfig;
use crate::program::{AdapterShard, LowRank, RANK_UNIT, TargetShape};
use crate::source::{self, Source};
use crate::{Checkpoint, ModelError, Program, files};

/// The weights of a LoRA adapter, in bf16. It also fits any checkpoint that [can replace](Checkpoint::check_replaces)
/// the one that it was opened for.
#[derive(Debug)]
pub struct Adapter {
    spec: AdapterSpec,
    /// The adapter for the whole model, as a single rank would hold it.
    whole: AdapterShard,
}

impl Adapter {
    /// Finds a folder that PEFT saved, downloads it if the cache lacks it, and reads it for the model `base`. It
    /// blocks.
    ///
    /// `check_bytes` is given the size of the weights file before the file is read, and may refuse it.
    pub fn open(
        source: &Source,
        base: &Checkpoint,
        check_bytes: impl FnOnce(u64) -> Result<(), ModelError>,
    ) -> Result<Self, ModelError> {
        let (folder, pinned) = source::locate_adapter(source, &HubSettings::from_env())?;
        Self::read(&folder, &pinned, base, check_bytes)
    }

    fn read(
        folder: &Path,
        source: &Source,
        base: &Checkpoint,
        check_bytes: impl FnOnce(u64) -> Result<(), ModelError>,
    ) -> Result<Self, ModelError> {
        let config = PeftConfig::read(&folder.join(files::ADAPTER_CONFIG))?;
        let path = folder.join(files::ADAPTER_WEIGHTS);
        let modules = tensors::read(&path, check_bytes)?;
        let fit::FittedAdapter { whole, digest } = fit::fit(&modules, &config, base.config(), &path)?;
        Ok(Self::new(whole, digest, source.to_string()))
    }

    /// Random weights for the program of a whole model, for checks and benchmarks. `rank_of` gets the index of each of
    /// the program's [targets](Program::adapter_targets), and returns its LoRA rank, or 0 for no update.
    pub fn random(program: &Program, seed: u64, rank_of: impl Fn(usize) -> usize) -> Self {
        let mut whole = AdapterShard::default();
        for (place, shape) in program.adapter_targets().into_iter().enumerate() {
            let rank = rank_of(place);
            if rank == 0 {
                continue;
            }
            // Each matrix keeps the variance of its input, so `scale` is the size of the update relative to the base
            // model's result.
            let values = |stream: u32, inputs: usize| {
                let noise = NoiseKey::new(seed, stream, place as u32);
                let bound = (3.0 / inputs as f32).sqrt();
                move |index: usize| bf16::from_f32(bound * (2.0 * noise.uniform(TokenId(index as u32)) - 1.0))
            };
            let down = values(0, shape.inputs);
            let up = values(1, rank);
            let update = Update { shape, rank, scale: 0.2 + 0.05 * (place % 3) as f32 };
            update.append_to(
                &mut whole,
                |k, input| down(k * shape.inputs + input),
                |row, k| up(row * rank + k),
            );
        }
        let digest = truncate(blake3::hash(bytemuck::cast_slice(whole.values.reinterpret_cast())));
        Self::new(whole, digest, format!("random-{seed}"))
    }

    fn new(mut whole: AdapterShard, digest: AdapterDigest, source: String) -> Self {
        whole.values.shrink_to_fit();
        let bytes = size_of_val(whole.values.as_slice()) as u64;
        Self { spec: AdapterSpec { digest, source, bytes }, whole }
    }

    /// The adapter's digest, its size, and its source with the commit that was read.
    pub fn spec(&self) -> &AdapterSpec {
        &self.spec
    }
}

/// A [`LowRank`] before its rank is padded and its values are stored.
#[derive(Clone, Copy)]
struct Update {
    shape: TargetShape,
    rank: usize,
    scale: f32,
}

impl Update {
    /// Appends the update to `shard`. `down` and `up` return the value at a row and a column of their matrix.
    fn append_to(
        self,
        shard: &mut AdapterShard,
        down: impl Fn(usize, usize) -> bf16,
        up: impl Fn(usize, usize) -> bf16,
    ) {
        let Self { shape, rank, scale } = self;
        let padded = rank.next_multiple_of(RANK_UNIT);
        let update = LowRank { shape, rank: padded, scale, offset: shard.values.len() };
        for k in 0..rank {
            shard.values.extend((0..shape.inputs).map(|input| down(k, input)));
        }
        shard.values.resize(update.down().end, bf16::ZERO);
        for row in 0..shape.outputs {
            shard.values.extend((0..padded).map(|k| if k < rank { up(row, k) } else { bf16::ZERO }));
        }
        shard.updates.push(update);
    }
}

fn truncate(hash: blake3::Hash) -> AdapterDigest {
    AdapterDigest(std::array::from_fn(|index| hash.as_bytes()[index]))
}
