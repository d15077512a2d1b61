//! The parts that model families share, each written once in terms of a program's operations.

mod attention;
mod block;
mod decoder;
mod experts;
mod mlp;

pub use self::attention::AttentionShape;
pub(crate) use self::attention::{Attention, QkNorms, attention};
pub(crate) use self::block::pre_norm_block;
pub(crate) use self::decoder::{Decoder, EMBEDDING, HEAD, Layer};
pub(crate) use self::experts::{ExpertLayout, Routing, experts, route};
pub(crate) use self::mlp::{Mlp, gated_mlp};
