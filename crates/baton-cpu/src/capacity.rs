//! Sizing a rank's KV pool from its share of memory.

use baton_core::Capacity;
use baton_model::{PAGE_TOKENS, Program};

use crate::CpuError;
use crate::attention::KvCache;

/// Beyond these, a step on a CPU gains no throughput and only takes longer.
const SLOTS: u32 = 256;
const STEP_TOKENS: u32 = 512;
/// Finished requests stay cached until the pool is full, so in time all of it becomes resident. By
/// default it takes half of the memory that is left, and no more than this many tokens or one context.
const DEFAULT_TOKENS: usize = 128 << 10;

/// The sizes of a step, with no pool yet.
pub(crate) const STEPS: Capacity =
    Capacity { page_tokens: PAGE_TOKENS as u32, pages: 0, slots: SLOTS, step_tokens: STEP_TOKENS };

/// Adds a pool to [`STEPS`], for a rank that may use `memory` bytes and needs `fixed` of them for all else.
/// The pool holds `kv_tokens` in every cache group.
pub(crate) fn propose(
    program: &Program,
    memory: usize,
    fixed: usize,
    kv_tokens: Option<usize>,
) -> Result<Capacity, CpuError> {
    let groups = program.cache.groups.len().max(1);
    // Up to the result, a page here stands for one in each group.
    let page_bytes = (groups * KvCache::page_stride(&program.cache)).max(1);
    let room = memory.saturating_sub(fixed) / page_bytes;
    let pages = match kv_tokens {
        Some(0) => return Err(CpuError::Zero { name: "the number of KV tokens" }),
        Some(tokens) => tokens.div_ceil(PAGE_TOKENS),
        None => (room / 2).clamp(1, DEFAULT_TOKENS.max(program.context).div_ceil(PAGE_TOKENS)),
    };
    if pages > room {
        return Err(CpuError::Memory {
            what: format!("the model and a KV pool of {} tokens", pages.saturating_mul(PAGE_TOKENS)),
            needed: fixed.saturating_add(pages.saturating_mul(page_bytes)).saturating_mul(program.rank.count),
            available: memory.saturating_mul(program.rank.count),
            advice: if room == 0 { "use a smaller model or more memory" } else { "lower --kv-tokens" },
        });
    }
    Ok(Capacity { pages: u32::try_from(pages * groups).unwrap_or(u32::MAX), ..STEPS })
}
