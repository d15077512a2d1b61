//! The scheduler, the KV page pool and the step-ahead loop.
//!
//! Start reading at [`Engine::step`]. The crate has no I/O, threads or clock. It reaches those through four traits,
//! which the engine's *owner* (the worker) implements: [`Executor`], [`MaskRunner`], [`TileEncoder`] and [`Tiers`].

mod acceptance;
mod adapters;
mod chain;
mod cost;
mod denoising;
mod drafts;
mod engine;
mod executor;
mod images;
mod job_key;
mod lookup;
mod masks;
mod page_pool;
mod page_table;
mod picks;
mod reporter;
mod scheduler;
mod sequence;
mod state;
mod step;
#[cfg(test)]
mod tests;
mod tiers;
mod tokens;
mod warm_up;

pub use adapters::AdapterLoad;
pub use chain::PageChain;
pub use drafts::DraftLimits;
pub use engine::{Engine, EngineConfig, EngineOutput};
pub use executor::{CacheGroup, DeviceError, Executor, ModelSize, Pick, Readback, Transfer};
pub use images::{DecodeRequest, ImageLimits, ImageOutput, Slice, TileEncoder};
pub use job_key::JobKey;
pub use masks::MaskRunner;
pub use picks::Picks;
pub use reporter::PageReporter;
pub use sequence::BYTES_PER_TOKEN;
pub use step::{Input, MAX_STATE_WRITES, Row, RowState, StateWrite, Step};
pub use tiers::{Arrival, CachedPage, LoadId, PageLoad, PageName, TierIndex, Tiers};
