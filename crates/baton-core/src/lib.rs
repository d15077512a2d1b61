//! The words that every Baton crate shares: ids, page hashes, the validated job, and errors.

mod cache;
mod card;
mod diffusion;
mod draw;
mod ending;
mod error;
mod generation;
mod ids;
mod job;
mod load;
mod noise;
mod page_hash;
mod paging;
mod report;
mod rules;
mod sampling;
mod step_cost;
mod window;

pub use cache::CacheKind;
pub use card::{ModelCard, ModelDefaults, OutputFormat, ReasoningFormat, TextFiles, ToolFormat};
pub use diffusion::{BlockDiffusion, Diffusion, MAX_BLOCK_LENGTH, Remasking};
pub use draw::{Certainty, Draw, Drawn, LogitEdit, LogitEdits, TokenLogprob};
pub use ending::Ending;
pub use error::{Error, Reason, Result};
pub use generation::{Constraint, Generation, MAX_GRAMMAR_BYTES, Stopping, Tool, ToolChoice, ToolUse};
pub use ids::{PageId, SequenceId, SlotId, TokenId};
pub use job::{Job, JobSpec, MAX_CHOICES, MAX_TOP_LOGPROBS, Pooling, Priority, Scoring, Task};
pub use load::{Backlog, Capacity, Load};
pub use noise::NoiseKey;
pub use page_hash::{PageEvent, PageHash};
pub use paging::{GroupPaging, Paging};
pub use report::{Report, Scored};
pub use rules::{MaskTask, Rules};
pub use sampling::{Dry, Sampling};
pub use step_cost::{AttentionCost, AttentionWork, OtherExperts, StepCost, StepShape};
pub use window::Window;
