//! The frame of a decoder-only model: an embedding, its layers, a final norm and the output head. It also has the
//! pre-norm layer that most families use.

use baton_core::ModelKind;

use crate::ModelError;
use crate::config::{Config, LayerType};
use crate::layers::{Attention, attention};
use crate::program::{BufferId, Builder, Factor, FeedBase, Logits, Program, RmsNorm, Scope};

pub(crate) const EMBEDDING: &str = "embed_tokens.weight";
pub(crate) const HEAD: &str = "lm_head.weight";

/// The layer that a family's block is asked to build.
pub(crate) struct Layer {
    /// The layer's number, from 0.
    pub(crate) index: usize,
    pub(crate) kind: LayerType,
    /// The layer's module in the checkpoint, such as `layers.3`.
    pub(crate) weights: Scope,
}

impl Config {
    /// The attention of `layer`, with none of the options that a family may add.
    pub(crate) fn attention(&self, layer: &Layer) -> Attention {
        self.attention_layers[layer.index].clone()
    }
}

/// The options of what comes before and after a decoder's layers.
pub(crate) struct Decoder<'a> {
    pub(crate) config: &'a Config,
    pub(crate) embedding_scale: f32,
    pub(crate) final_norm: RmsNorm,
    pub(crate) logit_divisor: f32,
    pub(crate) logit_cap: Option<f32>,
}

impl<'a> Decoder<'a> {
    pub(crate) fn new(config: &'a Config) -> Self {
        Self { config, embedding_scale: 1.0, final_norm: config.norm, logit_divisor: 1.0, logit_cap: None }
    }

    /// Builds the whole program. `block` is called for each layer with the residual before it, and returns the residual
    /// after it.
    pub(crate) fn build(
        self,
        mut block: impl FnMut(&mut Builder, &Config, BufferId, &Layer) -> Result<BufferId, ModelError>,
    ) -> Result<Program, ModelError> {
        let config = self.config;
        let mut p = Builder::new(config.vocab, config.hidden, config.context);
        let table = p.vocab_matrix(EMBEDDING, config.hidden);
        let head = match (config.kind, config.tied) {
            (ModelKind::Generator, true) => Some(table),
            (ModelKind::Generator, false) => Some(p.vocab_matrix(HEAD, config.hidden)),
            _ => None,
        };

        let embedding = p.embed(table);
        let mut residual = p.scale(embedding, Factor::Constant(self.embedding_scale));
        if let Some(tower) = &config.tower {
            residual = p.feed(FeedBase::Replaced(residual), 0, config.hidden);
            if tower.card.family.attends_both_ways() {
                p.allow_bidirectional(tower.card.tile_tokens as usize);
            }
        }
        p.mark_layer_bound(residual);
        for (index, &kind) in config.layer_types.iter().enumerate() {
            let layer = Layer { index, kind, weights: Scope::new(format!("layers.{index}")) };
            residual = block(&mut p, config, residual, &layer)?;
            // Qwen3-VL's DeepStack: each of the first layers adds features from an inner layer of the image encoder.
            if config.tower.as_ref().is_some_and(|tower| index + 1 < tower.projections()) {
                residual = p.feed(FeedBase::Added(residual), (index + 1) * config.hidden, config.hidden);
            }
            p.mark_layer_bound(residual);
        }
        let input = p.rms_norm(residual, Scope::new("norm"), self.final_norm);
        match head {
            Some(head) => {
                p.logits(Logits { input, head, divisor: self.logit_divisor, soft_cap: self.logit_cap })
            }
            None => p.output(input),
        }
        Ok(p.finish())
    }
}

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
