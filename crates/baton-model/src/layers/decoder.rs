//! What every decoder has around its layers: an embedding, a final norm and the output head.

use crate::config::Config;
use crate::program::{BufferId, Builder, Program, Scope};

pub(crate) const EMBEDDING: &str = "embed_tokens.weight";
pub(crate) const HEAD: &str = "lm_head.weight";

/// Which layer a [`Block`] is to build.
pub(crate) struct Layer {
    /// From 0.
    pub(crate) index: usize,
    pub(crate) weights: Scope,
}

/// Builds one layer on the residual that it is given, and returns the residual after it.
pub(crate) type Block = fn(&mut Builder, &Config, BufferId, &Layer) -> BufferId;

pub(crate) fn decoder(config: &Config, block: Block) -> Program {
    let mut p = Builder::new(config.vocab, config.hidden, config.context);
    let embedding = p.vocab_matrix(EMBEDDING);
    let head = if config.tied { embedding } else { p.vocab_matrix(HEAD) };

    let mut residual = p.embed(embedding);
    p.mark_layer_bound(residual);
    for index in 0..config.attention_layers.len() {
        let layer = Layer { index, weights: Scope::new(format!("layers.{index}")) };
        residual = block(&mut p, config, residual, &layer);
        p.mark_layer_bound(residual);
    }
    let normed = p.rms_norm(residual, Scope::new("norm"), config.norm_epsilon);
    p.logits(normed, head);
    p.finish()
}
