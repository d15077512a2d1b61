//! The building blocks that model families share, each written once in terms of a program's operations.
//!
//! In every function here, `p` builds the program, and `weights` is the checkpoint's module that holds the tensors.

mod attention;
mod encoder;
mod experts;
mod latent;
mod mlp;
mod recurrent;

pub use self::attention::AttentionShape;
pub(crate) use self::attention::{Attention, QkNorms, attention, gated_attention};
pub(crate) use self::encoder::EncoderLayer;
pub(crate) use self::experts::{ExpertLayout, Routing, experts, route};
pub(crate) use self::latent::{LatentAttention, latent_attention};
pub(crate) use self::mlp::{Mlp, MlpGate, gated_mlp};
pub(crate) use self::recurrent::{DeltaProjections, Mamba, RecurrentShape, gated_delta, mamba};
