use std::borrow::Cow;
use std::collections::BTreeSet;

use baton_quant::{KvEncoding, Scheme};
use safetensors::{SafeTensors, View};
use serde_json::{Value, json};

use super::*;
use crate::checkpoint::tests::{Variant, assert_refused, load, revision};
use crate::fixtures::open_fixture;
use crate::{Checkpoint, ModelOptions, files};

/// A tensor of any type. candle has no signed bytes.
struct Raw {
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

impl View for Raw {
    fn dtype(&self) -> Dtype {
        self.dtype
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        Cow::Borrowed(&self.bytes)
    }

    fn data_len(&self) -> usize {
        self.bytes.len()
    }
}

/// The model, with the tensor of its first layer's `o_proj` that has this `ending` changed or taken away.
fn with_tensor(model: &str, ending: &str, change: fn(Raw) -> Option<Raw>) -> Variant {
    Variant::of(model).with_bytes(files::WEIGHTS, |bytes| {
        let mut all = BTreeMap::new();
        for (name, view) in SafeTensors::deserialize(bytes).unwrap().tensors() {
            all.insert(
                name,
                Raw { dtype: view.dtype(), shape: view.shape().into(), bytes: view.data().into() },
            );
        }
        let name = format!("model.layers.0.self_attn.o_proj.{ending}");
        let changed = change(all.remove(&name).unwrap());
        all.extend(changed.map(|tensor| (name, tensor)));
        *bytes = safetensors::serialize(all, None).unwrap();
    })
}

fn with_quantization(model: &str, quantization: Value) -> Variant {
    Variant::of(model).with_config(json!({"quantization_config": quantization}))
}

fn compressed(weights: Value) -> Value {
    json!({"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}})
}

fn encodings(checkpoint: &Checkpoint) -> Vec<Option<Encoding>> {
    checkpoint.program().matrices.iter().map(|matrix| matrix.encoding).collect()
}

#[test]
fn an_unsupported_scheme_is_refused_by_name_from_the_config_alone() {
    for (quantization, words) in [
        (json!({"quant_method": "bitsandbytes", "load_in_4bit": true}), "quant_method = \"bitsandbytes\""),
        (json!({"quant_method": "awq", "version": "gemv"}), "version = \"gemv\""),
        (json!({"quant_method": "gptq", "bits": 3}), "bits = 3"),
        (json!({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}), "\"marlin\""),
        (json!({"quant_method": "gptq", "bits": 4, "group_size": 24}), "group_size = 24"),
        (json!({"quant_method": "fp8", "fmt": "e5m2"}), "fmt = \"e5m2\""),
        (json!({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}), "quant_algo = \"W4A8_AWQ\""),
        (json!({"quant_method": "compressed-tensors", "format": "marlin-24"}), "format = \"marlin-24\""),
        (compressed(json!({"num_bits": 2, "type": "int"})), "group_0.weights.num_bits = 2"),
        (json!({"bits": 4}), "has no quantization_config.quant_method"),
    ] {
        with_quantization("llama", quantization).without(files::WEIGHTS).is_refused(words);
    }
    Variant::of("llama").with_config(json!({"quantization": {"bits": 4}})).is_refused("MLX");
}

#[test]
fn other_spellings_of_a_scheme_give_the_same_model() {
    let layers = json!({"model.layers.0.mlp": {"quant_algo": "FP8"}, "model.layers.0.self_attn": {"quant_algo": "NVFP4"}});
    for (model, quantization) in [
        (
            "awq",
            json!({"quant_method": "awq", "group_size": 32.0, "version": "GEMM", "modules_to_not_convert": null}),
        ),
        ("gptq", json!({"quant_method": "gptq", "bits": 4, "group_size": 32, "is_marlin_format": false})),
        ("fp8-tensors", json!({"quant_method": "modelopt", "quant_algo": "FP8"})),
        ("nvfp4-modelopt", json!({"quantization": {"quant_algo": "NVFP4"}})),
        ("nvfp4-modelopt", json!({"quant_algo": "MIXED_PRECISION", "quantized_layers": layers})),
    ] {
        assert_eq!(
            encodings(&with_quantization(model, quantization).open()),
            encodings(&open_fixture(model))
        );
    }
    let beside = with_quantization("gptq", Value::Null).with_bytes(files::GPTQ_CONFIG, |bytes| {
        *bytes = "\u{feff}{\"bits\": 4,\r\n\"group_size\": 32}".into()
    });
    assert_eq!(encodings(&beside.open()), encodings(&open_fixture("gptq")));
}

#[test]
fn a_quantizers_file_beside_bf16_weights_leaves_their_revision() {
    let with_file =
        Variant::of("llama3").with_bytes(files::GPTQ_CONFIG, |bytes| *bytes = b"{\"bits\": 4}".into());
    assert_eq!(revision(&with_file.options()), open_fixture("llama3").revision().unwrap());
}

#[test]
fn tensors_that_contradict_their_config_are_named() {
    let gptq = |sym, desc_act| {
        let keys =
            json!({"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": sym, "desc_act": desc_act});
        with_quantization("gptq-desc-act", keys)
    };
    let filled = |tensor: Raw| Some(Raw { bytes: vec![0xff; tensor.bytes.len()], ..tensor });
    for (variant, words) in [
        (
            with_quantization("awq", json!({"quant_method": "awq", "group_size": 64})),
            "scales as F16 with the shape",
        ),
        (
            with_quantization("awq", json!({"quant_method": "gptq", "bits": 4})),
            "qweight as I32 with the shape",
        ),
        (with_quantization("fp8-blocks", Value::Null), "unless config.json names its quantization"),
        (gptq(true, true), "zero points, though the scheme is symmetric"),
        (gptq(false, false), "other groups than group_size and desc_act give"),
        (with_tensor("fp8-blocks", "weight_scale_inv", |_| None), "o_proj.weight without its scales"),
        (with_tensor("awq", "qzeros", |_| None), "o_proj.qweight without its zero points"),
        (with_tensor("nvfp4", "weight_global_scale", |_| None), "without its global scale"),
        (with_tensor("gptq-desc-act", "g_idx", |_| None), "without its g_idx"),
        (with_tensor("gptq-desc-act", "g_idx", filled), "other groups than"),
        (with_tensor("gptq", "bias", filled), "o_proj.bias, which the model in config.json does not use"),
        (with_tensor("fp8-blocks", "weight", filled), "not finite, in row 0 of layers.0.self_attn.o_proj"),
        (with_tensor("awq", "scales", filled), "not finite"),
        (with_tensor("mxfp4", "weight_scale", filled), "not finite"),
    ] {
        let outcome = Checkpoint::open(&variant.options()).and_then(|checkpoint| load(&checkpoint, 1));
        let message = outcome.expect_err(words).to_string();
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn quantizing_at_load_is_part_of_the_revision_and_spares_routers_and_the_head() {
    let plain = Variant::of("mixtral");
    let with = |quantize| ModelOptions { quantize, ..plain.options() };
    let schemes = [None, Some(Scheme::Int8), Some(Scheme::Int4), Some(Scheme::Fp8)];
    assert_eq!(BTreeSet::from(schemes.map(|scheme| revision(&with(scheme)))).len(), schemes.len());
    assert_eq!(
        revision(&ModelOptions { kv_encoding: KvEncoding::Int8, ..with(None) }),
        revision(&with(None))
    );

    for matrix in &Checkpoint::open(&with(Some(Scheme::Int4))).unwrap().program().matrices {
        let name = &matrix.parts[0].name;
        let scheme = match name.rsplit('.').nth(1).unwrap() {
            "gate" => None,
            "embed_tokens" | "lm_head" => Some(Scheme::Int8),
            _ => Some(Scheme::Int4),
        };
        assert_eq!(matrix.encoding, scheme.map(Scheme::encoding), "{name}");
    }

    let published = Variant::of("awq");
    assert_refused(
        &ModelOptions { quantize: Some(Scheme::Int8), ..published.options() },
        "is quantized already",
    );
}
