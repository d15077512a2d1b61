//! The types that every Baton crate shares: ids, page hashes, the validated job, and errors.

mod adapter;
mod cache;
mod card;
mod diffusion;
mod draw;
mod embedding;
mod ending;
mod error;
mod generation;
mod ids;
mod job;
mod load;
mod media;
mod noise;
mod page_hash;
mod paging;
mod report;
mod role;
mod rules;
mod sampling;
mod step_cost;
mod text;
mod tier;
mod validate;
mod window;

pub use adapter::{AdapterDigest, AdapterEntry, AdapterSpec, Residence};
pub use cache::{CacheKind, STATES_PER_SEQUENCE};
pub use card::{ModelCard, ModelDefaults, ModelKind, OutputFormat, ReasoningFormat, TextFiles, ToolFormat};
pub use diffusion::{BlockDiffusion, Diffusion, MAX_BLOCK_LENGTH, Remasking};
pub use draw::{Certainty, Draw, Drawn, LogitEdit, LogitEdits, TokenLogprob};
pub use embedding::{Classifier, EmbeddingCard, PooledHead, Pooling};
pub use ending::Ending;
pub use error::{Error, Reason, Result};
pub use generation::{
    Constraint, Generation, MAX_CHOICES, MAX_GRAMMAR_BYTES, Stopping, Tool, ToolChoice, ToolUse,
};
pub use ids::{AdapterSlot, PageId, SequenceId, SlotId, TokenId};
pub use job::{Job, JobSpec, MAX_TOP_LOGPROBS, Priority, Scoring, Task};
pub use load::{Backlog, Capacity, Load};
pub use media::{
    EncoderCost, ImageCard, ImageFamily, Media, MediaDigest, MediaKind, MediaSpan, Tile, grid_position,
};
pub use noise::NoiseKey;
pub use page_hash::{PageEvent, PageHash, PageNamer};
pub use paging::{END_SNAPSHOTS, GroupPaging, Paging};
pub use report::{Report, Scored};
pub use role::Role;
pub use rules::{MaskTask, Rules};
pub use sampling::{Dry, Filters, Sampling};
pub use step_cost::{AttentionCost, AttentionWork, OtherExperts, StepCost, StepShape};
pub use text::{decode_stream, decode_text, read_text, without_bom};
pub use tier::{CopyRates, Tier, TierPages};
pub use window::Window;
