//! The tower of Qwen3-VL and Qwen3.5. A tile has any shape, and its patches are rotated by their row and column.

use baton_core::{ImageCard, ImageFamily};

use super::{BlockWeights, Result, Tower, image_token, side_of};
use crate::keys::ConfigKeys;
use crate::layers::EncoderLayer;
use crate::program::{BufferId, Builder, Linear, Rotation, Scope};

const DEFAULTS: &str = r#"{
    "depth": 27, "hidden_size": 1152, "hidden_act": "gelu_pytorch_tanh", "intermediate_size": 4304, "num_heads": 16,
    "patch_size": 16, "spatial_merge_size": 2, "temporal_patch_size": 2, "out_hidden_size": 3584,
    "num_position_embeddings": 2304, "deepstack_visual_indexes": [8, 16, 24], "layer_norm_eps": 1e-6
}"#;

pub(super) fn read(
    top: &ConfigKeys,
    text_hidden: usize,
    most_tokens: impl FnOnce(usize) -> Result<usize>,
) -> Result<Tower> {
    let keys = top.nested("vision_config")?.with_defaults(DEFAULTS);
    if keys.require_size("out_hidden_size")? != text_hidden {
        return Err(keys
            .invalid("out_hidden_size", &format!("it must be the text model's hidden_size, {text_hidden}")));
    }
    let is_qwen3_vl = top.require::<String>("model_type")? == "qwen3_vl";
    let layers = keys.require_count("depth")?;
    let deepstack_layers: Vec<usize> =
        if is_qwen3_vl { keys.require("deepstack_visual_indexes")? } else { Vec::new() };
    if !deepstack_layers.is_sorted_by(|a, b| a < b)
        || deepstack_layers.last().is_some_and(|&last| last >= layers)
    {
        return Err(keys.unsupported("deepstack_visual_indexes", "they must be layers, in rising order"));
    }
    let patch = keys.require_count("patch_size")?;
    let merge = keys.require_count("spatial_merge_size")?;
    let card = ImageCard {
        family: ImageFamily::Qwen3Vl,
        token: image_token(top, if is_qwen3_vl { 151_655 } else { 248_056 })?,
        token_pixels: (patch * merge) as u32,
        tile_tokens: most_tokens(patch * merge)? as u32,
    };
    let mut layer = EncoderLayer::read(&keys, "num_heads", "hidden_act")?;
    layer.rotation = Some(rotation(&keys, &layer)?);
    Ok(Tower {
        card,
        module: "visual",
        layer,
        layers,
        patch,
        frames: Some(keys.require_count("temporal_patch_size")?),
        merge,
        position_side: side_of(
            &keys,
            "num_position_embeddings",
            keys.require_size("num_position_embeddings")?,
        )?,
        deepstack_layers,
        text_hidden,
    })
}

/// Half of a head's pairs rotate with the patch's row, and half with its column. Padding pairs do not rotate.
fn rotation(keys: &ConfigKeys, layer: &EncoderLayer) -> Result<Rotation> {
    let pairs = layer.hidden / layer.heads / 2;
    if !pairs.is_multiple_of(2) {
        return Err(keys.unsupported("num_heads", "each head's size must be a multiple of 4"));
    }
    let theta = keys.nested("rope_parameters")?.positive("rope_theta")?.unwrap_or(Rotation::DEFAULT_THETA);
    let mut inverse_frequencies = Rotation::plain(theta, pairs).inverse_frequencies.repeat(2);
    inverse_frequencies.resize(layer.widening().place(pairs), 0.0);
    let axes = (0..inverse_frequencies.len()).map(|pair| if pair < pairs / 2 { 1 } else { 2 }).collect();
    Ok(Rotation { inverse_frequencies, axes, scale: 1.0 })
}

pub(super) fn build(p: &mut Builder, tower: &Tower) {
    let hidden = tower.layer.hidden;
    let epsilon = tower.layer.epsilon;
    let mut residual = tower.embed_patches(p, tower.scope("patch_embed.proj"));
    for index in 0..tower.layers {
        let layer = tower.scope(&format!("blocks.{index}"));
        let all = Linear::new(&layer.scope("attn.qkv"), hidden, 3 * hidden, true);
        let weights = BlockWeights {
            norms: [layer.scope("norm1"), layer.scope("norm2")],
            projections: all.cut([("q", hidden), ("k", hidden), ("v", hidden)]),
            output: layer.scope("attn.proj"),
            mlp: [layer.scope("mlp.linear_fc1"), layer.scope("mlp.linear_fc2")],
        };
        residual = tower.block(p, residual, weights);
        if tower.deepstack_layers.contains(&index) {
            p.output(residual);
            p.pause();
        }
    }
    // The main merger normalizes each patch. DeepStack's mergers normalize all of a token's patches together.
    let normed = p.layer_norm(residual, tower.scope("merger.norm"), epsilon);
    p.output(normed);
    for index in 0..tower.deepstack_layers.len() {
        let merger = tower.scope(&format!("deepstack_merger_list.{index}"));
        let tokens = tower.feed_tokens(p);
        let normed = p.layer_norm(tokens, merger.scope("norm"), epsilon);
        project(p, tower, normed, merger);
    }
    let tokens = tower.feed_tokens(p);
    project(p, tower, tokens, tower.scope("merger"));
}

fn project(p: &mut Builder, tower: &Tower, tokens: BufferId, merger: Scope) {
    let width = p.width(tokens);
    let [wide] = p.matmul(tokens, [Linear::new(&merger.scope("linear_fc1"), width, width, true)]);
    let activated = p.gelu(wide, true);
    let [projected] =
        p.matmul(activated, [Linear::new(&merger.scope("linear_fc2"), width, tower.text_hidden, true)]);
    p.output(projected);
}
