//! The wire types, generated from `proto/`. They stop at the router's and the worker's edge.

mod codec;
pub mod link;

pub use codec::MAX_TEXT_BYTES;

/// The public API, `baton.v1`.
#[allow(missing_docs, clippy::all)]
pub mod v1 {
    include!(concat!(env!("OUT_DIR"), "/baton.v1.rs"));

    /// The descriptors of the public API, for gRPC reflection.
    pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/baton.v1.bin"));
}
