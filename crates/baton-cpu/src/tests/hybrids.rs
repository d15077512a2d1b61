//! Models with recurrent layers or latent attention, through the executor.

use baton_engine::Executor;
use baton_fixtures::{HYBRIDS, open_fixture, random_checkpoint};

use crate::tests::{best, every_set, kit, start};
use crate::{Cpu, CpuOptions};

#[test]
fn states_are_read_and_written_where_a_step_says() {
    for model in HYBRIDS {
        for (threads, ranks) in [(3, 1), (4, 4)] {
            kit(best(), threads, ranks).reads_and_writes_states(model).unwrap();
        }
    }
}

#[test]
fn latent_attention_takes_any_sizes_and_several_blocks_of_keys() {
    // The last has more heads than a task usually has queries.
    for (latent, rotated, heads, tokens) in [(16, 16, 1, 540), (512, 64, 3, 40), (80, 32, 100, 20)] {
        let sizes = [
            ("kv_lora_rank", latent),
            ("qk_rope_head_dim", rotated),
            ("head_dim", rotated),
            ("num_attention_heads", heads),
            ("num_key_value_heads", heads),
            ("q_lora_rank", 32),
            ("qk_nope_head_dim", 16),
            ("v_head_dim", 48),
        ];
        let mut changes = Vec::from(sizes.map(|(key, size)| (key, size.into())));
        changes.push(("model_type", "deepseek_v3".into()));
        let checkpoint = random_checkpoint(&changes).unwrap();
        let threaded = kit(best(), 5, 1);
        threaded.matches_reference_on(&checkpoint, tokens, 1).unwrap();
        threaded.is_invariant_on(&checkpoint, tokens, 1).unwrap();
        for kit in every_set() {
            kit.has_the_bits_of(&threaded, &checkpoint, 20).unwrap();
        }
    }
}

#[test]
fn the_pool_holds_one_sequences_states_beside_its_tokens_and_by_default_many_more() {
    let checkpoint = open_fixture(HYBRIDS[0]).unwrap();
    let cache = &checkpoint.program().cache;
    let state_pages = cache.state.pages();
    let pages = |kv_tokens| {
        let cpu = Cpu::with_kernels(CpuOptions::default(), best()).unwrap();
        start(cpu, &checkpoint, 1, kv_tokens).unwrap().capacity().pages as usize
    };
    assert_eq!(pages(Some(100)), 7 * cache.groups.len() + 2 * state_pages);
    assert_eq!(pages(None), cache.pool_pages(128 << 10) + 256 * state_pages);
}
