use baton_core::Window;
use baton_quant::{KvEncoding, Scheme};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::json;

use super::*;
use crate::AttentionShape;
use crate::fixtures::{open_fixture, random_checkpoint};

const WINDOW: Option<Window> = Some(Window { size: 128, sinks: 0 });

fn layer(kv_heads: usize, head_size: usize, window: Option<Window>) -> AttentionShape {
    AttentionShape { heads: 8, kv_heads, head_size, window }
}

fn program_of(layers: &[AttentionShape]) -> Program {
    random_checkpoint(json!({})).with_layers(layers).program().clone()
}

#[test]
fn a_rank_gathers_four_times_in_a_layer_and_sums_nothing() {
    let model = random_checkpoint(json!({"model_type": "qwen3", "intermediate_size": 224}));
    let listing = "\
embedding[64] = Embed()
input_layernorm[64] = Norm(embedding)
q_proj[128], k_proj[64], v_proj[64] = MatMul(input_layernorm)
q_norm[128] = Norm(q_proj)
k_norm[64] = Norm(k_proj)
q_norm_rotated[128] = Rope(q_norm)
k_norm_rotated[64] = Rope(k_norm)
WriteKv(k_norm_rotated, v_proj)
KeepWanted()
attended[128] = Attend(q_norm_rotated)
all_attended[256] = Gather(attended)
o_proj[32] = MatMul(all_attended)
all_o_proj[64] = Gather(o_proj)
after_o_proj[64] = Add(embedding, all_o_proj)
post_attention_layernorm[64] = Norm(after_o_proj)
gate_proj[112], up_proj[112] = MatMul(post_attention_layernorm)
activated[112] = Activate(gate_proj, up_proj)
all_activated[224] = Gather(activated)
down_proj[32] = MatMul(all_activated)
all_down_proj[64] = Gather(down_proj)
after_down_proj[64] = Add(after_o_proj, all_down_proj)
norm[64] = Norm(after_down_proj)
Logits(norm)
";
    assert_eq!(model.program().shards(2).unwrap()[1].to_string(), listing);
    assert!(!model.program().to_string().contains("Gather"));
}

#[test]
fn a_rank_count_that_does_not_fit_is_refused_with_those_that_do() {
    let counts = |heads: usize, kv_heads: usize, vocab: usize, ranks| {
        let config =
            json!({"num_attention_heads": heads, "num_key_value_heads": kv_heads, "vocab_size": vocab});
        let message = random_checkpoint(config).program().shards(ranks).unwrap_err().to_string();
        message.rsplit(": ").next().unwrap().to_owned()
    };
    assert_eq!(counts(9, 3, 49152, 2), "1, 3, 9");
    assert_eq!(counts(32, 8, 128_256, 0), "1, 2, 4, 8, 16, 32");
    assert_eq!(counts(12, 4, 49152, 3), "1, 2, 4, 12");
    assert_eq!(counts(8, 8, 256, 8), "1, 2, 4");
}

#[test]
fn ranks_share_the_weights_and_copy_only_norms_and_scarce_kv_heads() {
    let checkpoint = open_fixture("llama");
    let shards = |ranks| checkpoint.program().shards(ranks).unwrap();
    let total = |ranks| shards(ranks).iter().map(Program::weight_bytes).sum::<usize>();
    let matrices = 1 << 20;
    let norms = 4 * 5 * 128;
    let kv_weights = 2 * 2 * 2 * 128 * 128;
    assert_eq!(
        [total(1), total(2), total(4)],
        [matrices + norms, matrices + 2 * norms, matrices + 4 * norms + kv_weights]
    );
    let embedding = 2 * 512 * 128;
    assert_eq!(costs::model_size(&shards(1)).weight_bytes, (matrices - embedding) as f64);
    let kv_bytes = |ranks| costs::cache_groups(&shards(ranks))[0].bytes_per_entry;
    assert_eq!([kv_bytes(2), kv_bytes(4)], [1024.0, 2048.0]);
}

#[test]
fn layers_are_grouped_by_window_into_pages_of_one_size() {
    let group_sizes = |layers: &[AttentionShape]| {
        let cache = program_of(layers).cache;
        let members = |group| cache.layers.iter().filter(|layer| layer.group == group).count();
        (0..cache.groups.len())
            .map(|group| (members(group), cache.groups[group].is_some()))
            .collect::<Vec<_>>()
    };
    let (full, windowed) = (layer(2, 64, None), layer(2, 64, WINDOW));
    let every = |period: usize, layers: usize, full| -> Vec<_> {
        (1..=layers).map(|number| if number % period == 0 { full } else { windowed }).collect()
    };
    assert_eq!(group_sizes(&[full; 32]), [(32, false)]);
    assert_eq!(group_sizes(&[full, layer(1, 128, None), layer(1, 16, None)]), [(3, false)]);
    assert_eq!(group_sizes(&every(2, 24, full)), [(12, true), (12, false)]);
    let (four, two) = ((4, true), (2, true));
    assert_eq!(group_sizes(&every(6, 26, full)), [four, four, (4, false), four, four, four, two]);
    // The full layers are twice as large, so a page holds half as many of them.
    assert_eq!(group_sizes(&every(3, 6, layer(2, 128, None))), [(4, true), (2, false)]);
}

#[test]
fn each_kind_of_layer_gets_one_probe_on_one_rank() {
    let sinks = Some(Window { size: 4096, sinks: 4 });
    let layers = [layer(4, 64, None), layer(4, 64, sinks), layer(4, 64, None), layer(2, 32, None)];
    let model = random_checkpoint(json!({"hidden_size": 256, "intermediate_size": 704})).with_layers(&layers);
    let shard = &model.program().shards(2).unwrap()[1];
    let shapes = |probe: &Program| probe.matrices.iter().map(|m| [m.outputs, m.inputs]).collect::<Vec<_>>();

    let real = shard.probes(ProbeWidths::Real);
    assert_eq!(real.len(), 3);
    assert_eq!(shapes(&real[0]), [[512, 256], [512, 256], [256, 256], [1408, 256], [256, 704]]);
    assert!(real.iter().all(|probe| probe.layers() == 1 && !probe.to_string().contains("Gather")));
    assert_eq!(real[1].cache.groups, [Some(Window { size: 37, sinks: 3 })]);
    assert!(real[1].ops.iter().any(|op| matches!(op, Op::Rope(rope) if rope.last_position == Some(39))));

    let narrow = model.program().probes(ProbeWidths::Narrow);
    assert_eq!(shapes(&narrow[0]), [[301, 64], [512, 64], [64, 256], [96, 64], [64, 48]]);
}

fn any_layer() -> impl Strategy<Value = AttentionShape> {
    let window = prop::option::of((1..4usize).prop_map(|size| Window { size, sinks: 0 }));
    (prop::sample::select(&[1, 12][..]), 1..4usize, window).prop_map(|(kv_heads, sixteens, window)| {
        AttentionShape { heads: 12, kv_heads, head_size: 16 * sixteens, window }
    })
}

proptest! {
    #![proptest_config(Config { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn no_two_layers_of_a_group_overlap_in_a_page(layers in prop::collection::vec(any_layer(), 1..20), ranks in 1..5usize) {
        let whole = program_of(&layers);
        let cache = &whole.shards(ranks).unwrap()[ranks - 1].cache;
        prop_assert!(cache.groups.len() <= 8 && cache.groups == whole.cache.groups);
        let mut ends = vec![0; cache.groups.len()];
        for layer in &cache.layers {
            prop_assert_eq!(cache.groups[layer.group], layer.window);
            prop_assert!(layer.offset >= ends[layer.group]);
            ends[layer.group] = layer.offset + layer.page_bytes();
        }
        prop_assert_eq!(ends.into_iter().max(), Some(cache.page_bytes));
    }

    #[test]
    fn the_ranks_hold_every_row_once_in_equal_shares(hidden in 1..9usize, mlp in 1..9usize, ranks in 1..5usize) {
        let config = json!({
            "model_type": "qwen2", "hidden_size": 16 * hidden, "intermediate_size": 16 * mlp,
            "num_attention_heads": 12, "num_key_value_heads": 12, "tie_word_embeddings": true,
        });
        let model = random_checkpoint(config);
        let shards = model.program().shards(ranks).unwrap();
        for (index, matrix) in model.program().matrices.iter().enumerate() {
            for (number, part) in matrix.parts.iter().enumerate() {
                let held = shards.iter().flat_map(|shard| shard.matrices[index].parts[number].rows.clone());
                prop_assert!(held.eq(part.rows.clone()), "{}", part.name);
            }
        }
        for shard in &shards {
            prop_assert_eq!(&shard.buffers, &shards[0].buffers);
            let rows = |parts: &[TensorPart]| parts.iter().map(|part| part.rows.len() + part.padding).sum::<usize>();
            prop_assert!(shard.matrices.iter().all(|matrix| matrix.outputs == rows(&matrix.parts)));
            prop_assert!(shard.vectors.iter().all(|vector| vector.length == rows(&vector.parts)));
        }
    }

    #[test]
    fn blocks_share_memory_only_at_different_times(spans in prop::collection::vec((0..20usize, 0..5usize, 1..9usize), 1..30)) {
        let blocks: Vec<Lifetime> =
            spans.iter().map(|&(first, length, size)| Lifetime { kernels: first..=first + length, size }).collect();
        let placement = Placement::of(&blocks);
        for kernel in 0..25 {
            let mut used = vec![false; placement.size];
            for (block, &offset) in blocks.iter().zip(&placement.offsets) {
                if block.kernels.contains(&kernel) {
                    prop_assert!(!used[offset..offset + block.size].contains(&true));
                    used[offset..offset + block.size].fill(true);
                }
            }
        }
    }
}

#[test]
fn a_block_takes_the_place_of_one_that_has_ended() {
    let blocks =
        [(0..=9, 4), (0..=1, 8), (1..=2, 2), (2..=3, 8)].map(|(kernels, size)| Lifetime { kernels, size });
    assert_eq!(Placement::of(&blocks), Placement { offsets: vec![0, 4, 12, 4], size: 14 });
}

#[test]
fn a_steps_cost_counts_packed_bytes_and_tells_a_tokens_experts_from_the_others() {
    let experts = json!({"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2});
    let model = random_checkpoint(experts);
    let packed = model.with_encodings(Some(Scheme::Int4.encoding()), KvEncoding::Bf16);
    let attention = 64.0 * 640.0;
    let expert = 3.0 * 64.0 * 64.0;
    let head = 64.0 * 512.0;
    let router = 64.0 * 16.0;
    for (checkpoint, weight_bytes) in [(model, 2.0), (packed, 4.5 / 8.0)] {
        let size = costs::model_size(&checkpoint.program().shards(1).unwrap());
        assert_eq!(size.weight_bytes, (attention + 2.0 * expert + head) * weight_bytes + 2.0 * router);
        let others = size.other_experts.unwrap();
        assert_eq!((others.total, others.token_share), (6.0 * expert * weight_bytes, 0.25));
    }
}
