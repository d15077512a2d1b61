//! The parts that model families share, each written once in terms of a program's operations.

mod attention;
mod decoder;
mod mlp;

pub use self::attention::AttentionShape;
pub(crate) use self::attention::{Attention, attention};
pub(crate) use self::decoder::{Block, EMBEDDING, HEAD, Layer, decoder};
pub(crate) use self::mlp::gated_mlp;
