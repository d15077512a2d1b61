//! Damaged configs and safetensors headers give an error or a model that loads, and never a panic.

use std::fs;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};

use super::tests::{Variant, load};
use super::*;
use crate::files;

const QUANTIZED: [&str; 10] = [
    "fp8-blocks",
    "fp8-rows",
    "w8a8",
    "w8a16-w4a16",
    "w4a16-actorder",
    "awq",
    "gptq-desc-act",
    "gptq-8bit",
    "mxfp4-gpt-oss",
    "nvfp4",
];

/// A value to put in the place of one somewhere in a JSON document.
fn edit() -> impl Strategy<Value = (Index, Value)> {
    let numbers = [0, 1, 2, 16, 48, 1 << 24, (1 << 24) + 16, 1 << 32, 1 << 62, u64::MAX].map(Value::from);
    let others = json!([
        null,
        true,
        -1,
        0.5,
        1e-300,
        1e300,
        "",
        "yarn",
        "llama3",
        "sdar",
        "F32",
        "BOOL",
        [],
        [0, 0],
        {}
    ]);
    (any::<Index>(), select([&numbers[..], others.as_array().unwrap()].concat()))
}

fn edited(text: &[u8], edits: Vec<(Index, Value)>) -> Vec<u8> {
    fn places(value: &Value, path: String, found: &mut Vec<String>) {
        let keys = value.as_object().into_iter().flatten().map(|(key, value)| (key.clone(), value));
        let items =
            value.as_array().into_iter().flatten().enumerate().map(|(at, value)| (at.to_string(), value));
        keys.chain(items).for_each(|(step, value)| places(value, format!("{path}/{step}"), found));
        found.push(path);
    }
    let mut document: Value = serde_json::from_slice(text).unwrap();
    for (place, value) in edits {
        let mut paths = Vec::new();
        places(&document, String::new(), &mut paths);
        *document.pointer_mut(&paths[place.index(paths.len())]).unwrap() = value;
    }
    document.to_string().into()
}

/// Does all that a worker does before it needs a device, and reads the weights if they are stored.
fn try_to_load(options: &ModelOptions) {
    let checkpoint = match Checkpoint::open(options) {
        Ok(checkpoint) => checkpoint,
        Err(error) => return assert!(!error.to_string().contains('\n')),
    };
    for rope in &checkpoint.program().rotations {
        assert!(rope.inverse_frequencies.iter().chain([&rope.scale]).all(|value| value.is_finite()));
    }
    let shards = checkpoint.program().shards(2).or_else(|_| checkpoint.program().shards(1)).unwrap();
    assert!(shards[0].weight_bytes() > 0 && crate::program::costs::model_size(&shards).weight_bytes > 0.0);
    for part in shards[0].parts().filter(|_| !options.random_weights).take(3) {
        // A header that points at other bytes can give values that are not finite.
        let loaded = checkpoint.read_bf16(part, &mut vec![0; part.len()]);
        assert!(loaded.err().is_none_or(|error| error.to_string().contains("loads as")));
    }
}

proptest! {
    #![proptest_config(Config { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn no_config_panics(
        model in select(&["llama2", "llama3", "mistral", "qwen3", "sdar", "gemma4", "glm4_moe", "gpt_oss", "phi3", "smollm3", "qwen3_5_moe", "qwen3_next", "granitemoehybrid", "deepseek_v3"][..]),
        name in select(&[files::CONFIG, files::CONFIG, files::CONFIG, files::GENERATION_CONFIG][..]),
        edits in prop::collection::vec(edit(), 1..3),
    ) {
        let variant = Variant::of(model).with_bytes(name, |bytes| *bytes = edited(bytes, edits));
        try_to_load(&variant.options());
        try_to_load(&ModelOptions { random_weights: true, ..variant.options() });
    }

    #[test]
    fn no_header_panics(
        edits in prop::collection::vec(edit(), 0..3),
        flips in prop::collection::vec((prop_oneof![0..8usize, 0..2000usize], 0..8u8), 0..2),
    ) {
        let whole = fs::read(crate::fixtures::tiny_model_path("mistral").join(files::WEIGHTS)).unwrap();
        let (header, data) = whole[8..].split_at(u64::from_le_bytes(*whole.first_chunk().unwrap()) as usize);
        let header = edited(header, edits);
        let mut damaged = [&(header.len() as u64).to_le_bytes(), &header[..], data].concat();
        flips.into_iter().for_each(|(byte, bit)| damaged[byte] ^= 1 << bit);
        try_to_load(&Variant::of("mistral").with_bytes(files::WEIGHTS, |bytes| *bytes = damaged).options());
    }

    #[test]
    fn no_quantized_checkpoint_panics_with_a_config_that_is_not_its_own(
        [model, other] in [select(&QUANTIZED[..]), select(&QUANTIZED[..])],
        edits in prop::collection::vec(edit(), 0..2),
        is_swapped: bool,
    ) {
        let source = crate::fixtures::tiny_model_path(if is_swapped { other } else { model });
        let config: Value = serde_json::from_slice(&fs::read(source.join(files::CONFIG)).unwrap()).unwrap();
        let quantization = edited(config["quantization_config"].to_string().as_bytes(), edits);
        let changes = json!({"quantization_config": serde_json::from_slice::<Value>(&quantization).unwrap()});
        let variant = Variant::of(model).with_config(changes);
        let outcome = Checkpoint::open(&variant.options()).and_then(|checkpoint| load(&checkpoint, 2));
        assert!(outcome.err().is_none_or(|error| !error.to_string().contains('\n')));
    }
}
