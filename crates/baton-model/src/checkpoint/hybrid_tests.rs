//! The configs and the caches of models with recurrent layers or latent attention.

use serde_json::json;

use super::tests::{Variant, assert_refused};
use super::*;
use crate::files;
use crate::fixtures::open_fixture;
use crate::program::{Op, PageLayout, RankStrips, Rule, Scan};

#[test]
fn a_setting_that_no_kernel_computes_is_refused_by_name() {
    let refusals = [
        ("qwen3_next", json!({"linear_conv_kernel_dim": 3}), "linear_conv_kernel_dim = 3"),
        ("qwen3_next", json!({"linear_key_head_dim": 272}), "it must be at most 256"),
        ("qwen3_next", json!({"linear_num_key_heads": 3}), "it must divide linear_num_value_heads"),
        ("qwen3_next", json!({"full_attention_interval": 9}), "at least one layer must have attention"),
        ("nemotron_h", json!({"hybrid_override_pattern": "M*X"}), "a layer must be M, *, - or E"),
        ("nemotron_h", json!({"mlp_hidden_act": "gelu"}), "mlp_hidden_act = \"gelu\""),
        ("nemotron_h", json!({"mamba_hidden_act": "gelu"}), "mamba_hidden_act = \"gelu\""),
        ("nemotron_h", json!({"time_step_limit": [2, 1]}), "the smaller first"),
        ("granitemoehybrid", json!({"layer_types": ["mamba", "attention", "mlp"]}), "a layer must be"),
        ("granitemoehybrid", json!({"mamba_n_heads": 16}), "mamba_d_head = 8"),
        ("deepseek_v3", json!({"scoring_func": "softmax"}), "it must be sigmoid"),
        ("deepseek_v3", json!({"moe_layer_freq": 2}), "moe_layer_freq = 2"),
        ("kimi_k2", json!({"kv_lora_rank": 1024}), "it must be at most 512"),
    ];
    for (model, changes, words) in refusals {
        // serde_json, which makes the changes, does not read Python's Infinity.
        let finite =
            |bytes: &mut Vec<u8>| *bytes = String::from_utf8_lossy(bytes).replace("Infinity", "9").into();
        Variant::of(model).with_bytes(files::CONFIG, finite).with_config(changes).is_refused(words);
    }
}

#[test]
fn a_flag_that_such_a_cache_cannot_follow_is_refused_by_name() {
    let window = Some(Window { size: 32, sinks: 0 });
    let options = |model| ModelOptions::new(crate::fixtures::tiny_model_path(model).to_string_lossy());
    assert_refused(
        &ModelOptions { window, ..options("qwen3_5") },
        "does not apply to a model with recurrent layers",
    );
    assert_refused(
        &ModelOptions { window, ..options("kimi_k2") },
        "does not apply to a model with latent attention",
    );
    assert_refused(
        &ModelOptions { kv_encoding: KvEncoding::Int8, ..options("kimi_k2") },
        "--kv-bits 8 does not apply",
    );
}

#[test]
fn an_unlimited_time_step_is_read_as_python_writes_it() {
    let model = open_fixture("nemotron_h");
    let limits = model.program().ops.iter().find_map(|op| match op {
        Op::Scan(Scan { rule: Rule::Mamba { least_step, most_step, .. }, .. }) => {
            Some([*least_step, *most_step])
        }
        _ => None,
    });
    assert_eq!(limits, Some([0.2, f32::MAX]));
}

#[test]
fn latent_attention_caches_only_the_latent_and_the_rotated_key() {
    let layers = 2;
    let latent = 48;
    let rotated = 16;
    for shard in open_fixture("deepseek_v3").program().shards(4).unwrap() {
        assert_eq!(shard.cache.page_bytes, crate::PAGE_TOKENS * layers * (latent + rotated) * 2);
    }
}

#[test]
fn the_ranks_export_every_byte_of_a_state_once_in_as_many_pages_as_a_lone_rank() {
    for (model, ranks) in ["qwen3_5", "nemotron_h", "granitemoehybrid"].into_iter().zip([2, 4, 4]) {
        let checkpoint = open_fixture(model);
        let whole = checkpoint.program();
        let layout = PageLayout::of(checkpoint.program());
        let groups = whole.cache.groups.len()..layout.groups();
        assert_eq!(groups.clone().map(|group| layout.bytes(group)).sum::<usize>(), whole.cache.state.bytes());
        for group in groups {
            let mut writers = vec![0; layout.bytes(group)];
            for shard in whole.shards(ranks).unwrap() {
                assert_eq!(shard.cache.state.pages(), whole.cache.state.pages());
                for strip in &RankStrips::of(whole, &shard).exported[group] {
                    assert!(strip.rank_offset + strip.width <= shard.cache.page_bytes);
                    writers[strip.whole_offset..][..strip.width].iter_mut().for_each(|count| *count += 1);
                }
            }
            assert!(writers.iter().all(|&count| count == 1), "{model}");
        }
    }
}

#[test]
fn the_shortest_form_of_a_hybrid_has_a_layer_of_each_type() {
    let listing = open_fixture("nemotron_h").first_layers(2).program().to_string();
    assert_eq!(["Scan(", "Attend(", "Route("].map(|op| listing.matches(op).count()), [1, 1, 1]);
}
