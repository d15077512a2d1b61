//! Qwen2 and 2.5: Llama with a QKV bias, and a window that later layers may turn on.

use super::llama::LLAMA;
use super::{Family, Result};
use crate::config::{Config, LayerType};
use crate::decoder::{Decoder, Layer, pre_norm_block};
use crate::keys::ConfigKeys;
use crate::layers::{Attention, gated_mlp};
use crate::program::{BufferId, Builder};

pub(super) const QWEN2: Family = Family {
    model_type: "qwen2",
    defaults: r#"{"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}"#,
    own_keys: &[],
    layer_types,
    program: |config| Decoder::new(config).build(block),
    ..LLAMA
};

fn block(p: &mut Builder, config: &Config, residual: BufferId, layer: &Layer) -> Result<BufferId> {
    let weights = &layer.weights;
    let options = Attention { qkv_bias: true, ..config.attention(layer) };
    pre_norm_block(p, config, residual, layer, options, |p, normed| {
        Ok(gated_mlp(p, normed, weights.scope("mlp"), config.mlp))
    })
}

fn layer_types(keys: &ConfigKeys, layers: usize) -> Result<Vec<LayerType>> {
    let first_sliding: usize = keys.require("max_window_layers")?;
    let types = LayerType::list(keys, layers, |index| LayerType::sliding_if(index >= first_sliding))?;
    // Published configs carry a `sliding_window` that they do not use.
    Ok(if keys.flag("use_sliding_window")? { types } else { vec![LayerType::Full; layers] })
}
