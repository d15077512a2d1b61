//! The layer that most families have.

use super::{Attention, Layer, attention};
use crate::ModelError;
use crate::config::Config;
use crate::program::{BufferId, Builder};

/// Attention and then `feed_forward`. Each reads a norm of the residual, and its result is added to the residual.
pub(crate) fn pre_norm_block(
    p: &mut Builder,
    config: &Config,
    residual: BufferId,
    layer: &Layer,
    options: Attention,
    feed_forward: impl FnOnce(&mut Builder, BufferId) -> Result<BufferId, ModelError>,
) -> Result<BufferId, ModelError> {
    let attend =
        |p: &mut Builder, normed| Ok(attention(p, normed, layer.weights.scope("self_attn"), options));
    mixer_block(p, config, residual, layer, attend, feed_forward)
}

/// [`pre_norm_block`] with any `mixer` in the place of attention, such as a recurrent layer or latent attention.
pub(crate) fn mixer_block(
    p: &mut Builder,
    config: &Config,
    residual: BufferId,
    layer: &Layer,
    mixer: impl FnOnce(&mut Builder, BufferId) -> Result<BufferId, ModelError>,
    feed_forward: impl FnOnce(&mut Builder, BufferId) -> Result<BufferId, ModelError>,
) -> Result<BufferId, ModelError> {
    let weights = &layer.weights;
    let normed = p.rms_norm(residual, weights.scope("input_layernorm"), config.norm);
    let attended = mixer(p, normed)?;
    let residual = p.add(residual, attended);
    let normed = p.rms_norm(residual, weights.scope("post_attention_layernorm"), config.norm);
    let mixed = feed_forward(p, normed)?;
    Ok(p.add(residual, mixed))
}
