//! How large a model, a batch and a KV pool a card can afford.

use std::sync::Arc;

use baton_core::Capacity;
use baton_engine::DeviceError;
use baton_model::{PAGE_TOKENS, Program};

use crate::adapters::slots_bytes;
use crate::driver::Gpu;
use crate::kernels::Kernels;
use crate::plan::Plans;
use crate::workspace::Workspace;
use crate::{Result, gibibytes, kv_cache, weights};

/// The most pages in a default pool. It keeps the engine's tables small when a model is tiny.
const MAX_PAGES: usize = 1 << 20;
/// The card's memory divided by this is the most sequences in a step. It is about 1,200 tokens of an 8B model's KV.
/// More sequences than that would rarely fit the pool together.
const BYTES_PER_SLOT: usize = 150 << 20;
/// With this many tokens in a step for each multiprocessor, matmuls have enough tiles to reach the card's full
/// rate.
const TOKENS_PER_MULTIPROCESSOR: usize = 32;

/// The most sequences and tokens in a step. The card's memory decides the sequences, and its multiprocessors the
/// tokens.
fn batch_sizes(bytes: usize, multiprocessors: usize) -> Capacity {
    let slots = (bytes / BYTES_PER_SLOT / 64 * 64).clamp(64, 1024);
    let step_tokens = (TOKENS_PER_MULTIPROCESSOR * multiprocessors / 256 * 256).clamp(256, 8192).max(slots);
    Capacity {
        page_tokens: PAGE_TOKENS as u32,
        pages: 0,
        slots: slots as u32,
        step_tokens: step_tokens as u32,
    }
}

/// Sizes the steps and the pool. With `kv_tokens`, the pool holds that many tokens in every cache group, and the
/// recurrent states of one sequence. Otherwise it takes the memory that is left.
pub(crate) fn propose(
    gpu: &Arc<Gpu>,
    kernels: &Kernels,
    program: &Program,
    plans: &Plans,
    kv_tokens: Option<usize>,
) -> Result<Capacity> {
    let usual = batch_sizes(gpu.card.bytes, gpu.card.multiprocessors);
    // A bidirectional range cannot be cut, so a step must hold the longest as well as every sequence's decode.
    let step_tokens = usual.step_tokens.max(program.longest_bidirectional as u32 + usual.slots);
    let without_pool = Capacity { step_tokens, ..usual };
    // The only exact way to learn the size of everything but the pool is to allocate it for a moment.
    let free =
        Workspace::new(gpu, kernels, program, plans, without_pool).and_then(|_rest| gpu.free_bytes())?;
    // Leave room for graphs, and for what cuBLASLt and NCCL load on first use.
    let headroom = gpu.card.bytes / 24;
    let room = free.saturating_sub(headroom);
    let cache = &program.cache;
    let affordable = room / kv_cache::page_bytes(cache);
    let least = cache.pool_pages(1);
    let pages = kv_tokens.map_or(affordable.min(MAX_PAGES), |tokens| cache.pool_pages(tokens)).max(least);
    if pages > affordable {
        let advice = if affordable < least { "use a smaller model" } else { "lower --kv-tokens" };
        let tokens_in = |pages: usize| {
            (pages.saturating_sub(cache.pool_pages(0)) / cache.groups.len()).saturating_mul(PAGE_TOKENS)
        };
        let (slots, fewer_slots) = match program.adapter_slots.count {
            0 => ("", ""),
            _ => (" and the adapter slots", ", lower --adapter-slots"),
        };
        return Err(DeviceError(format!(
            "GPU {} has {} left after the weights{slots}, which holds {} tokens of KV and not {}; \
             {advice}{fewer_slots}, or raise --tensor-parallel",
            gpu.card.index,
            gibibytes(room),
            tokens_in(affordable),
            tokens_in(pages)
        )));
    }
    Ok(Capacity { pages: pages as u32, ..without_pool })
}

/// Refuses a model that cannot fit with its adapter slots, before any time goes into loading it.
pub(crate) fn require_room_for_weights(gpu: &Gpu, program: &Program) -> Result<()> {
    let needed = weights::bytes(program);
    let free = gpu.free_bytes()?;
    let Some(left) = free.checked_sub(needed) else {
        return Err(DeviceError(format!(
            "the weights need {} on GPU {}, which has {} free; use a smaller model or a higher --tensor-parallel",
            gibibytes(needed),
            gpu.card.index,
            gibibytes(free)
        )));
    };
    let in_slots = slots_bytes(program);
    if in_slots > left {
        return Err(DeviceError(format!(
            "{} adapter slots need {} on GPU {}, which has {} left after the weights; lower --adapter-slots or \
             --adapter-mib",
            program.adapter_slots.count,
            gibibytes(in_slots),
            gpu.card.index,
            gibibytes(left)
        )));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn batches_follow_each_cards_memory_and_multiprocessors() {
        for (card, mebibytes, multiprocessors, expected) in [
            ("L4", 22_500, 58, (128, 1792)),
            ("L40S", 45_500, 142, (256, 4352)),
            ("A100 40 GB", 40_400, 108, (256, 3328)),
            ("A100 80 GB", 81_100, 108, (512, 3328)),
            ("H100 SXM", 81_000, 132, (512, 4096)),
            ("H200", 143_100, 132, (896, 4096)),
            ("B200", 182_600, 148, (1024, 4608)),
        ] {
            let Capacity { slots, step_tokens, .. } = batch_sizes(mebibytes << 20, multiprocessors);
            assert_eq!((slots, step_tokens), expected, "{card}");
        }
    }
}
