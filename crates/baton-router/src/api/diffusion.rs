//! A GenerateRequest's block-diffusion settings.

use baton_core::{Diffusion, Error, ModelCard, Remasking, Result};
use baton_proto::v1;

use super::known_value;

const DEFAULT_CONFIDENCE: f32 = 0.9;
const DEFAULT_ENTROPY: f32 = 0.35;

/// The settings with every default filled in, or `None` for another kind of model. [`baton_core::Job`] checks
/// the ranges.
pub(super) fn settings(asked: Option<v1::Diffusion>, card: &ModelCard) -> Result<Option<Diffusion>> {
    let Some(model) = card.diffusion else {
        let refusal = "diffusion is set, but this model is not a block-diffusion model";
        return asked.map_or(Ok(None), |_| Err(Error::invalid(refusal)));
    };
    let v1::Diffusion { block_length, denoising_steps, remasking, threshold } = asked.unwrap_or_default();
    let block_length = block_length.unwrap_or(model.block_size);
    let remasking = match known_value("diffusion.remasking", remasking)? {
        v1::Remasking::Sequential => Remasking::Sequential,
        v1::Remasking::LowConfidenceStatic => Remasking::Static,
        v1::Remasking::Unspecified | v1::Remasking::LowConfidenceDynamic => {
            Remasking::Dynamic(threshold.unwrap_or(DEFAULT_CONFIDENCE))
        }
        v1::Remasking::EntropyBounded => Remasking::EntropyBounded(threshold.unwrap_or(DEFAULT_ENTROPY)),
        v1::Remasking::Random => Remasking::Random,
    };
    Ok(Some(Diffusion {
        block_length,
        denoising_steps: denoising_steps.unwrap_or(block_length),
        remasking,
        mask_token: model.mask_token,
        unmask_steps: Vec::new(),
    }))
}
