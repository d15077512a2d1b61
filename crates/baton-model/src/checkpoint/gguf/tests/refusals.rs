//! Files that are damaged, or that Baton would compute wrongly, are refused with the cause.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{self, RngSeed};
use serde_json::json;

use super::*;
use crate::checkpoint::gguf::header::TensorInfo;
use crate::checkpoint::tests::load;

const FILE: &str = "qwen2-Q4_0.gguf";
const PARTS: [&str; 2] = ["split-Q8_0-00002-of-00003.gguf", "split-Q8_0-00003-of-00003.gguf"];

fn damaged(change: impl FnOnce(&mut Vec<u8>)) -> Variant {
    Variant::of("gguf-qwen2").with_bytes(FILE, change)
}

#[track_caller]
fn assert_header_refused(words: &str, change: impl FnOnce(&mut Header)) {
    let mut header = header_at(file_of("gguf-qwen2"));
    change(&mut header);
    let message = check_headers(vec![header], &ModelOptions::default()).expect_err(words).to_string();
    assert!(message.contains(words) && message.contains(FILE), "{message}");
}

fn tensor<'a>(header: &'a mut Header, name: &str) -> &'a mut TensorInfo {
    header.tensors.iter_mut().find(|tensor| tensor.name == name).unwrap()
}

#[test]
fn metadata_that_baton_cannot_follow_is_refused_by_name() {
    for (key, value, words) in [
        ("general.architecture", json!("mamba"), "\"mamba\", which Baton does not support"),
        ("general.type", json!("adapter"), "general.type = \"adapter\""),
        ("qwen2.block_count", json!(null), "has no qwen2.block_count"),
        ("qwen2.block_count", json!(3), "it has no tensor blk.2."),
        ("qwen2.block_count", json!(1), "holds blk.1."),
        (
            "qwen2.feed_forward_length",
            json!(64),
            "has the shape [64, 32], but its metadata makes it [64, 64]",
        ),
        ("qwen2.rope.dimension_count", json!(16), "qwen2.rope.dimension_count = 16"),
        ("qwen2.rope.scaling.type", json!("longrope"), "qwen2.rope.scaling.type = \"longrope\""),
        ("qwen2.attention.causal", json!(false), "qwen2.attention.causal = false"),
        ("qwen2.attention.clamp_kqv", json!(8.5), "qwen2.attention.clamp_kqv = 8.5"),
        ("tokenizer.ggml.model", json!("bert"), "tokenizer.ggml.model = \"bert\""),
        ("tokenizer.ggml.pre", json!("falcon"), "tokenizer.ggml.pre = \"falcon\""),
        ("tokenizer.ggml.merges", json!(null), "has no tokenizer.ggml.merges"),
        ("tokenizer.ggml.token_type", json!([1]), "it must have 512 entries"),
        ("general.sampling.top_p", json!(2), "top_p = 2"),
    ] {
        assert_header_refused(words, |header| drop(header.metadata.insert(key.into(), value)));
    }
}

#[test]
fn metadata_of_the_hybrids_and_of_deepseek_is_refused_by_name() {
    for (model, key, value, words) in [
        ("deepseek2", "expert_gating_func", json!(1), "softmax as in DeepSeek V2"),
        ("deepseek2", "expert_gating_func", json!(null), "softmax as in DeepSeek V2"),
        ("deepseek2", "attention.key_length_mla", json!(8), "qk_nope_head_dim = 0"),
        ("deepseek2", "attention.temperature_scale", json!(0.1), "attention.temperature_scale = 0.1"),
        ("qwen35", "nextn_predict_layers", json!(3), "below the number of blocks, 3"),
        ("qwen35", "ssm.inner_size", json!(100), "a multiple of the 8 heads"),
        ("qwen35", "ssm.conv_kernel", json!(3), "it must be 4"),
        ("qwen35", "ssm.state_size", json!(null), "has no qwen35.ssm.state_size"),
        ("qwen35", "attention.recurrent_layers", json!([true, false]), "it must have 3 entries"),
        ("qwen35", "attention.recurrent_layers", json!([false, true, false]), "holds blk.0.attn_gate.weight"),
        ("granitehybrid", "attention.head_count_kv", json!([1, 2]), "the same in all layers"),
        ("granitehybrid", "attention.head_count_kv", json!([0, 0]), "at least one layer must have attention"),
        ("nemotron_h", "feed_forward_length", json!([0, 16, 32]), "the same in all layers"),
        ("nemotron_h_moe", "expert_gating_func", json!(1), "it must be 2, a sigmoid"),
    ] {
        let mut header = header_at(file_of(&format!("gguf-{model}")));
        header.metadata.insert(format!("{model}.{key}"), value);
        let message = check_headers(vec![header], &ModelOptions::default()).expect_err(words).to_string();
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn tensors_that_baton_cannot_read_are_refused_by_name() {
    const UP: &str = "blk.0.ffn_up.weight";
    assert_header_refused("holds blk.0.ffn_up.weight as IQ2_XXS", |header| tensor(header, UP).type_id = 16);
    assert_header_refused("as type 99", |header| tensor(header, UP).type_id = 99);
    assert_header_refused("overlaps another", |header| tensor(header, UP).offset = 0);
    assert_header_refused("has no valid shape or place", |header| tensor(header, UP).dimensions[1] = 48);
    assert_header_refused("holds blk.0.attn_qkv.weight", |header| {
        tensor(header, UP).name = "blk.0.attn_qkv.weight".into();
    });
    assert_header_refused("holds output_norm.weight quantized", |header| {
        tensor(header, "output_norm.weight").type_id = 8;
    });
}

#[test]
fn a_damaged_file_is_refused_with_what_is_wrong() {
    damaged(Vec::clear).is_refused("its 0 bytes end within its header");
    damaged(|bytes| bytes.truncate(5000)).is_refused("its 5000 bytes end within its header");
    damaged(|bytes| bytes.truncate(bytes.len() - 100)).is_refused("is cut off after");
    damaged(|bytes| bytes[0] = b'<').is_refused("does not start as a GGUF file does");
    damaged(|bytes| bytes[4] = 1).is_refused("has GGUF version 1");
    damaged(|bytes| bytes[4..8].reverse()).is_refused("is big-endian");
    damaged(|bytes| bytes[8..16].fill(0xff)).is_refused("a list of 18446744073709551615 entries");
    damaged(|bytes| *bytes = crate::files::LFS_POINTER.into()).is_refused("is a Git LFS pointer");
}

#[test]
fn a_split_set_must_have_its_own_parts_in_their_order() {
    Variant::of("gguf-split").without(PARTS[0]).is_refused("00002-of-00003.gguf is missing");
    let last = fs::read(tiny_model_path("gguf-split").join(PARTS[1])).unwrap();
    let doubled = Variant::of("gguf-split").with_bytes(PARTS[0], |bytes| bytes.clone_from(&last));
    doubled.is_refused("it is from a set of");
    damaged(|bytes| *bytes = last).is_refused("is part 3 of 3 by its header, but not by its name");
}

#[test]
fn a_weight_or_a_scale_that_is_not_finite_is_refused_as_it_loads() {
    for (name, words) in [
        ("blk.1.ffn_up.weight", "not finite, in row 0 of layers.1.mlp.up_proj.weight"),
        ("output_norm.weight", "loads as NaN, in output_norm.weight"),
    ] {
        let mut header = header_at(file_of("gguf-qwen2"));
        let start = (header.data_offset + tensor(&mut header, name).offset) as usize;
        let variant = damaged(|bytes| bytes[start..start + 4].fill(0xff));
        let message = load(&variant.open(), 1).unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    }
}

proptest! {
    #![proptest_config(test_runner::Config {
        cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..test_runner::Config::default()
    })]

    #[test]
    fn no_damaged_header_panics(
        model in select(&[
            "gguf-gemma2", "gguf-gpt-oss", "gguf-granite", "gguf-qwen3moe", "gguf-qwen35-joined",
            "gguf-granitehybrid", "gguf-nemotron_h_moe", "gguf-deepseek2",
        ][..]),
        edits in prop::collection::vec((any::<Index>(), any::<bool>(), select(&[0, 1, 3, 16, 127, 255u8][..])), 1..4),
    ) {
        // The settings are at the header's start and the tensors at its end, with the vocabulary between them.
        const END_BYTES: usize = 1500;
        let path = file_of(model);
        let end = header_at(path.clone()).data_offset as usize;
        let variant = Variant::of(model).with_bytes(path.file_name().unwrap().to_str().unwrap(), |bytes| {
            for (place, is_late, value) in edits {
                bytes[place.index(END_BYTES) + if is_late { end - END_BYTES } else { 0 }] = value;
            }
        });
        if let Err(error) = Checkpoint::open(&variant.options()).and_then(|checkpoint| load(&checkpoint, 1)) {
            prop_assert!(!error.to_string().contains('\n'));
        }
    }
}
