//! The scheduler, the KV page pool and the step-ahead loop. It is pure but for its [`Executor`].

mod adapters;
mod chain;
mod cost;
mod denoising;
mod drafts;
mod engine;
mod executor;
mod images;
mod masks;
mod picks;
mod pool;
mod reporter;
mod scheduler;
mod sequence;
mod state;
mod table;
#[cfg(test)]
mod tests;
mod tiers;
mod warm_up;

pub use adapters::AdapterLoad;
pub use chain::PageChain;
pub use drafts::DraftLimits;
pub use engine::{Engine, EngineConfig, JobKey, News};
pub use executor::{
    CacheGroup, DeviceError, Executor, Input, MAX_STATE_WRITES, ModelSize, Pick, Readback, Row, RowState,
    StateWrite, Step, Transfer,
};
pub use images::{Decoding, ImageLimits, ImageNews, Slice, TileEncoder};
pub use masks::MaskRunner;
pub use picks::Picks;
pub use reporter::PageReporter;
pub use sequence::BYTES_PER_TOKEN;
pub use tiers::{Arrival, CachedPage, LoadId, PageLoad, PageName, TierIndex, Tiers};
