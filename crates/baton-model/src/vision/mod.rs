//! Image encoders, which the field calls vision towers.
//!
//! A tower is a program of its own, on a device of its own. Its rows are the patches of one tile, ordered so that the
//! patches of each token are together. Its last stages are *projectors*, whose rows are tokens. The host cuts the
//! patches, gives each the embedding of its position, and regroups the rows for the projectors; see `checkpoint/image_encoder.rs`.

mod qwen;
mod siglip;

use baton_core::{ImageCard, ImageFamily, TokenId};

use crate::keys::ConfigKeys;
use crate::layers::EncoderLayer;
use crate::program::{BufferId, Builder, FeedBase, Linear, Scope, TensorPart, Widening};
use crate::{ModelError, Program};

type Result<T> = std::result::Result<T, ModelError>;

/// The configuration of a tower.
#[derive(Clone, Debug)]
pub(crate) struct Tower {
    pub(crate) card: ImageCard,
    /// The checkpoint's module that holds the tower.
    module: &'static str,
    pub(crate) layer: EncoderLayer,
    layers: usize,
    /// The side of a patch, in pixels.
    pub(crate) patch: usize,
    /// How many frames of a video a patch spans. An image is repeated in each.
    pub(crate) frames: Option<usize>,
    /// The side of the square of patches that becomes one token.
    pub(crate) merge: usize,
    /// The side of the square of learned position embeddings.
    pub(crate) position_side: usize,
    /// Qwen3-VL's DeepStack: the layers whose outputs also get a projector, and are added inside the language model.
    deepstack_layers: Vec<usize>,
    /// The language model's hidden size.
    pub(crate) text_hidden: usize,
}

impl Tower {
    /// Reads the tower of `top`, which is all of config.json, or returns `None` if Baton does not support it.
    ///
    /// For tiles with no fixed size, `most_tokens` gets the side of a token in pixels, and returns the most tokens that
    /// the preprocessor puts in a tile.
    pub(crate) fn read(
        top: &ConfigKeys,
        text_hidden: usize,
        most_tokens: impl FnOnce(usize) -> Result<usize>,
    ) -> Result<Option<Self>> {
        Ok(Some(match top.require::<String>("model_type")?.as_str() {
            "idefics3" => siglip::read_idefics3(top, text_hidden)?,
            "gemma3" => siglip::read_gemma3(top, text_hidden)?,
            "qwen3_vl" | "qwen3_5" | "qwen3_5_moe" => qwen::read(top, text_hidden, most_tokens)?,
            _ => return Ok(None),
        }))
    }

    /// The number of projectors. Each gives a token one row of the language model's width.
    pub(crate) fn projections(&self) -> usize {
        1 + self.deepstack_layers.len()
    }

    /// Keeps at most `count` layers, for random weights. If the tower had any DeepStack layers, its first layer becomes
    /// the only one.
    pub(crate) fn keep_layers(&mut self, count: usize) {
        self.layers = self.layers.min(count);
        self.deepstack_layers.truncate(1);
        self.deepstack_layers.fill(0);
    }

    pub(crate) fn program(&self) -> Program {
        let patches = self.card.tile_tokens as usize * self.merge * self.merge;
        let mut p = Builder::new(0, self.layer.hidden, patches);
        p.allow_bidirectional(patches);
        match self.card.family {
            ImageFamily::Idefics3 => siglip::idefics3(&mut p, self),
            ImageFamily::Gemma3 => siglip::gemma3(&mut p, self),
            ImageFamily::Qwen3Vl => qwen::build(&mut p, self),
        }
        p.finish()
    }

    /// The table of position embeddings, which the host reads.
    pub(crate) fn positions(&self) -> TensorPart {
        let name = if self.card.family == ImageFamily::Qwen3Vl {
            "pos_embed"
        } else {
            "embeddings.position_embedding"
        };
        self.scope(name).tensor("weight", &[self.position_side * self.position_side, self.layer.hidden])
    }

    fn scope(&self, name: &str) -> Scope {
        Scope::new(self.module).scope(name)
    }

    /// The number of values in one patch. They are ordered by channel, frame, row and column.
    pub(crate) fn patch_values(&self) -> usize {
        3 * self.frames.unwrap_or(1) * self.patch * self.patch
    }

    /// The values of one patch, padded to 16. In a patch's features, its position embedding starts here.
    pub(crate) fn patch_width(&self) -> usize {
        self.patch_values().next_multiple_of(16)
    }

    /// Embeds each patch, and adds its position. The convolution's stride equals its size, so it is a matmul with each
    /// patch.
    fn embed_patches(&self, p: &mut Builder, convolution: Scope) -> BufferId {
        let hidden = self.layer.hidden;
        let dimensions: Vec<usize> =
            [hidden, 3].into_iter().chain(self.frames).chain([self.patch; 2]).collect();
        let bias = Some(convolution.tensor("bias", &[hidden]));
        let linear = Linear::of_parts("patches", convolution.tensor("weight", &dimensions), bias);
        let pixels = p.feed(FeedBase::None, 0, self.patch_width());
        let widening = Widening { from: self.patch_values(), to: self.patch_width() };
        let [embedded] = p.matmul(pixels, [linear.with_wider_inputs(widening)]);
        let residual = p.feed(FeedBase::Added(embedded), self.patch_width(), hidden);
        p.mark_layer_bound(residual);
        residual
    }

    /// One layer. A step may pause before its attention and before its MLP.
    fn block(&self, p: &mut Builder, residual: BufferId, weights: BlockWeights) -> BufferId {
        let BlockWeights { norms: [first_norm, second_norm], projections, output, mlp: [up, down] } = weights;
        let normed = p.layer_norm(residual, first_norm, self.layer.epsilon);
        p.pause();
        let attended = self.layer.attention(p, normed, projections, self.layer.square(output));
        let residual = p.add(residual, attended);
        let normed = p.layer_norm(residual, second_norm, self.layer.epsilon);
        p.pause();
        let mixed = self.layer.mlp(p, normed, up, down);
        let residual = p.add(residual, mixed);
        p.mark_layer_bound(residual);
        residual
    }

    /// Begins a projector's stage, whose input for a token is the mean of its patches in Gemma 3, and their
    /// concatenation otherwise.
    fn feed_tokens(&self, p: &mut Builder) -> BufferId {
        let patches = if self.card.family == ImageFamily::Gemma3 { 1 } else { self.merge * self.merge };
        p.pause();
        p.feed(FeedBase::None, 0, patches * self.layer.hidden)
    }
}

/// The modules of one layer.
struct BlockWeights {
    norms: [Scope; 2],
    projections: [Linear; 3],
    output: Scope,
    mlp: [Scope; 2],
}

/// The placeholder token, under either of its names.
fn image_token(top: &ConfigKeys, default: u32) -> Result<TokenId> {
    Ok(top.get(top.first_set(["image_token_id", "image_token_index"]))?.unwrap_or(TokenId(default)))
}

/// The side of a square of `area`. The error names `key`, which gave the area.
fn side_of(keys: &ConfigKeys, key: &str, area: usize) -> Result<usize> {
    Some(area.isqrt())
        .filter(|side| side * side == area)
        .ok_or_else(|| keys.unsupported(key, "it must be a square"))
}
