//! Sizing a rank's KV pool from its share of memory.

use baton_core::Capacity;
use baton_model::{PAGE_TOKENS, Program};

use crate::CpuError;
use crate::kernels::attention::KvCache;

/// The most sequences and tokens in a step. Larger steps gain no throughput on a CPU, and only take longer.
const SLOTS: u32 = 256;
const STEP_TOKENS: u32 = 512;
/// By default the pool takes half of the free memory, but holds at most this many tokens, or one context if that is
/// longer. The bound matters because finished requests stay cached, so the whole pool becomes resident in time.
const DEFAULT_TOKENS: usize = 128 << 10;
/// The recurrent states that the default pool may hold in addition: two of its own and two snapshots for each of 64
/// sequences.
const DEFAULT_STATES: usize = 256;

/// The size limits of a step, with a pool of no pages. A bidirectional range cannot be cut across steps, so a step
/// must hold the longest such range as well as one token of every sequence.
pub(crate) fn step_limits(program: &Program) -> Capacity {
    let step_tokens = STEP_TOKENS.max(program.longest_bidirectional as u32 + SLOTS);
    Capacity { page_tokens: PAGE_TOKENS as u32, pages: 0, slots: SLOTS, step_tokens }
}

/// Returns [`step_limits`] with the size of the pool filled in. The rank may use `memory` bytes, and needs `fixed`
/// of them for everything except the pool and the adapter slots. With `kv_tokens`, the pool holds that many tokens
/// in every cache group, and the recurrent states of one sequence.
pub(crate) fn propose(
    program: &Program,
    memory: usize,
    fixed: usize,
    kv_tokens: Option<usize>,
) -> Result<Capacity, CpuError> {
    let cache = &program.cache;
    let page_bytes = KvCache::page_stride(&program.cache).max(1);
    let slots = program.adapter_slots;
    let slot_bytes = slots.count.saturating_mul(slots.bytes);
    let room_without_slots = memory.saturating_sub(fixed) / page_bytes;
    let fixed = fixed.saturating_add(slot_bytes);
    let room = memory.saturating_sub(fixed) / page_bytes;
    let least_tokens = match kv_tokens {
        Some(0) => return Err(CpuError::Zero { name: "the number of KV tokens" }),
        tokens => tokens.unwrap_or(PAGE_TOKENS),
    };
    let least_pages = cache.pool_pages(least_tokens);
    if least_pages > room {
        let tokens = least_tokens.div_ceil(PAGE_TOKENS).saturating_mul(PAGE_TOKENS);
        let advice = match cache.pool_pages(PAGE_TOKENS) {
            fewest if fewest > room_without_slots => "use a smaller model or more memory",
            fewest if fewest > room => "lower --adapter-slots or --adapter-mib",
            _ if least_pages <= room_without_slots => "lower --kv-tokens, --adapter-slots or --adapter-mib",
            _ => "lower --kv-tokens",
        };
        let adapters = match slot_bytes {
            0 => String::new(),
            bytes => format!(
                ", {} MiB of adapter slots",
                bytes.saturating_mul(program.rank.count).div_ceil(1 << 20)
            ),
        };
        return Err(CpuError::Memory {
            what: format!("the model{adapters} and a KV pool of {tokens} tokens"),
            needed: fixed
                .saturating_add(least_pages.saturating_mul(page_bytes))
                .saturating_mul(program.rank.count),
            available: memory.saturating_mul(program.rank.count),
            advice,
        });
    }
    let max_pages = match kv_tokens {
        Some(_) => least_pages,
        None => cache.pool_pages(DEFAULT_TOKENS.max(program.context)) + DEFAULT_STATES * cache.state.pages(),
    };
    let pages = (room / 2).clamp(least_pages, max_pages);
    Ok(Capacity { pages: u32::try_from(pages).unwrap_or(u32::MAX), ..step_limits(program) })
}
