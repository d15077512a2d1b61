//! SigLIP, as SmolVLM and Gemma 3 have it. Every tile is a square of one size.

use baton_core::{ImageCard, ImageFamily, TokenId};

use super::{BlockWeights, Result, Tower, image_token, side_of};
use crate::keys::ConfigKeys;
use crate::layers::EncoderLayer;
use crate::program::{Builder, Linear, RmsNorm, Scope};

const IDEFICS3_DEFAULTS: &str = r#"{
    "hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 16,
    "image_size": 224, "patch_size": 32, "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6
}"#;
const GEMMA3_DEFAULTS: &str = r#"{
    "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12,
    "image_size": 224, "patch_size": 16, "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6
}"#;

pub(super) fn read_idefics3(top: &ConfigKeys, text_hidden: usize) -> Result<Tower> {
    let keys = top.nested("vision_config")?.with_defaults(IDEFICS3_DEFAULTS);
    let merge = top.size("scale_factor")?.unwrap_or(2);
    read(&keys, ImageFamily::Idefics3, image_token(top, 128_257)?, merge, text_hidden)
}

pub(super) fn read_gemma3(top: &ConfigKeys, text_hidden: usize) -> Result<Tower> {
    let keys = top.nested("vision_config")?.with_defaults(GEMMA3_DEFAULTS);
    let tokens = side_of(top, "mm_tokens_per_image", top.size("mm_tokens_per_image")?.unwrap_or(256))?;
    let merge = (patches_per_side(&keys)? / tokens).max(1);
    let tower = read(&keys, ImageFamily::Gemma3, image_token(top, 262_144)?, merge, text_hidden)?;
    if tower.position_side != tokens * merge {
        return Err(
            top.unsupported("mm_tokens_per_image", "its square root must divide the patches of a side")
        );
    }
    Ok(tower)
}

fn patches_per_side(keys: &ConfigKeys) -> Result<usize> {
    let image = keys.require_size("image_size")?;
    let patch = keys.require_count("patch_size")?;
    if !image.is_multiple_of(patch) || image / patch > 256 {
        return Err(keys.unsupported("image_size", "it must be at most 256 whole patches"));
    }
    Ok(image / patch)
}

fn read(
    keys: &ConfigKeys,
    family: ImageFamily,
    token: TokenId,
    merge: usize,
    text_hidden: usize,
) -> Result<Tower> {
    let position_side = patches_per_side(keys)?;
    let patch = keys.require_count("patch_size")?;
    if !position_side.is_multiple_of(merge) {
        return Err(keys.unsupported("image_size", &format!("its patches must merge in squares of {merge}")));
    }
    let tile_tokens = (position_side / merge).pow(2) as u32;
    Ok(Tower {
        card: ImageCard { family, token, token_pixels: (patch * merge) as u32, tile_tokens },
        module: if family == ImageFamily::Gemma3 { "vision_tower" } else { "vision_model" },
        layer: EncoderLayer::read(keys, "num_attention_heads", "hidden_act")?,
        layers: keys.require_count("num_hidden_layers")?,
        patch,
        frames: None,
        merge,
        position_side,
        deepstack_layers: Vec::new(),
        text_hidden,
    })
}

pub(super) fn idefics3(p: &mut Builder, tower: &Tower) {
    encode_patches(p, tower);
    let tokens = tower.feed_tokens(p);
    let module = Scope::new("connector.modality_projection.proj");
    let [projected] = p.matmul(tokens, [Linear::new(&module, p.width(tokens), tower.text_hidden, false)]);
    p.output(projected);
}

pub(super) fn gemma3(p: &mut Builder, tower: &Tower) {
    encode_patches(p, tower);
    let tokens = tower.feed_tokens(p);
    let module = Scope::new("multi_modal_projector");
    let normed =
        p.rms_norm(tokens, module.scope("mm_soft_emb_norm"), RmsNorm::new(tower.layer.epsilon).plus_one());
    let weight = module.tensor("mm_input_projection_weight", &[tower.layer.hidden, tower.text_hidden]);
    let [projected] = p.matmul(normed, [Linear::of_parts("projected", weight.transposed(), None)]);
    p.output(projected);
}

fn encode_patches(p: &mut Builder, tower: &Tower) {
    let mut residual = tower.embed_patches(p, tower.scope("embeddings.patch_embedding"));
    for index in 0..tower.layers {
        let layer = tower.scope(&format!("encoder.layers.{index}"));
        let attention = layer.scope("self_attn");
        let weights = BlockWeights {
            norms: [layer.scope("layer_norm1"), layer.scope("layer_norm2")],
            projections: ["q_proj", "k_proj", "v_proj"].map(|name| tower.layer.square(attention.scope(name))),
            output: attention.scope("out_proj"),
            mlp: [layer.scope("mlp.fc1"), layer.scope("mlp.fc2")],
        };
        residual = tower.block(p, residual, weights);
    }
    let normed = p.layer_norm(residual, tower.scope("post_layernorm"), tower.layer.epsilon);
    p.output(normed);
}
