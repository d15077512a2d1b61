//! What reading an adapter accepts and refuses. `baton-check` compares the results with PEFT's.

use std::collections::HashMap;
use std::fs;

use candle_core::Device::Cpu;
use candle_core::{DType, Tensor};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;
use crate::ModelOptions;
use crate::fixtures::{self, open_fixture};

const HIDDEN: usize = 128;
const QUERIES: &str = "base_model.model.model.layers.0.self_attn.q_proj";

/// A copy of one of the fixtures' adapters, to be changed.
struct Folder(TempDir);

impl Folder {
    fn of(name: &str) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        for file in [files::ADAPTER_CONFIG, files::ADAPTER_WEIGHTS] {
            fs::copy(fixtures::path("adapters").join(name).join(file), folder.path(file)).unwrap();
        }
        folder
    }

    fn path(&self, file: &str) -> std::path::PathBuf {
        self.0.path().join(file)
    }

    fn with_key(self, key: &str, value: Value) -> Self {
        self.with_bytes(files::ADAPTER_CONFIG, |bytes| {
            let mut config: Value = serde_json::from_slice(&bytes).unwrap();
            config[key] = value;
            config.to_string().into()
        })
    }

    fn with_bytes(self, file: &str, change: impl FnOnce(Vec<u8>) -> Vec<u8>) -> Self {
        fs::write(self.path(file), change(fs::read(self.path(file)).unwrap())).unwrap();
        self
    }

    fn with_tensors(self, change: impl FnOnce(&mut HashMap<String, Tensor>)) -> Self {
        let mut tensors = candle_core::safetensors::load(self.path(files::ADAPTER_WEIGHTS), &Cpu).unwrap();
        change(&mut tensors);
        candle_core::safetensors::save(&tensors, self.path(files::ADAPTER_WEIGHTS)).unwrap();
        self
    }

    fn with_tensor(self, name: &str, value: f32, shape: &[usize]) -> Self {
        self.with_tensors(|tensors| {
            drop(tensors.insert(name.to_owned(), Tensor::full(value, shape, &Cpu).unwrap()))
        })
    }

    fn with_module(self, name: &str, inputs: usize, outputs: usize) -> Self {
        self.with_tensor(&format!("{name}.lora_A.weight"), 1.0, &[4, inputs]).with_tensor(
            &format!("{name}.lora_B.weight"),
            1.0,
            &[outputs, 4],
        )
    }

    fn open(&self, base: &str) -> Result<Adapter, String> {
        let source = Source::parse(&self.0.path().to_string_lossy()).unwrap();
        Adapter::open(&source, &open_fixture(base), |_| Ok(())).map_err(|error| error.to_string())
    }

    fn digest(&self) -> AdapterDigest {
        self.open("llama").unwrap().spec().digest
    }
}

fn llama() -> Folder {
    Folder::of("lora-llama")
}

#[test]
fn the_digest_follows_the_results_and_not_how_the_files_were_saved() {
    let digest = llama().digest();
    // Resume tokens hold the digest, so it must not change.
    assert_eq!(digest.to_string(), "c75ca75c11f5a6711723a0168f7dea5d");
    assert_eq!(digest.to_string().parse(), Ok(digest));

    let as_on_windows = |bytes: Vec<u8>| {
        format!("\u{feff}{}", String::from_utf8(bytes).unwrap().replace('\n', "\r\n")).into()
    };
    let in_bf16 = |tensors: &mut HashMap<String, Tensor>| {
        tensors.values_mut().for_each(|tensor| *tensor = tensor.to_dtype(DType::BF16).unwrap());
    };
    let without_prefix = |tensors: &mut HashMap<String, Tensor>| {
        *tensors =
            tensors.drain().map(|(name, tensor)| (name.replace("base_model.model.", ""), tensor)).collect();
    };
    for same in [
        llama().with_bytes(files::ADAPTER_CONFIG, as_on_windows),
        llama().with_tensors(in_bf16),
        llama().with_tensors(without_prefix),
        llama().with_key("lora_alpha", json!(6.0)).with_key("r", json!(4.0)),
        llama().with_key("modules_to_save", json!([])).with_key("lora_dropout", json!(0.1)),
        llama().with_key("init_lora_weights", json!("gaussian")).with_key("a_later_key", json!(null)),
    ] {
        assert_eq!(same.digest(), digest);
    }
    for other in [
        llama().with_key("lora_alpha", json!(7)),
        llama().with_key("use_rslora", json!(true)),
        llama().with_key("alpha_pattern", json!({})),
        llama().with_tensor(&format!("{QUERIES}.lora_A.weight"), 1.0, &[4, HIDDEN]),
    ] {
        assert_ne!(other.digest(), digest);
    }
}

#[test]
fn what_is_not_served_is_refused_by_name() {
    let (down, up) = (format!("{QUERIES}.lora_A.weight"), format!("{QUERIES}.lora_B.weight"));
    let as_integers = |tensors: &mut HashMap<String, Tensor>| {
        tensors.insert(down.clone(), tensors[&down].to_dtype(DType::U8).unwrap());
    };
    let cases = [
        (llama().with_key("use_dora", json!(true)), "with DoRA is not served"),
        (llama().with_key("modules_to_save", json!(["lm_head"])), "modules_to_save = [\"lm_head\"]"),
        (llama().with_key("peft_type", json!("IA3")), "only LORA"),
        (llama().with_key("bias", json!("all")), "trained biases"),
        (llama().with_key("alora_invocation_tokens", json!([5])), "activated LoRA"),
        (llama().with_key("init_lora_weights", json!("pissa_niter_4")), "changes the base model's weights"),
        (llama().with_key("r", json!(8)), "adapter_config.json calls for 8"),
        (llama().with_key("r", json!(0)), "adapter_config.json calls for 0"),
        (llama().with_key("r", json!(257)), "rank 257, and the most is 256"),
        (llama().with_key("r", json!(null)), "has no r"),
        (llama().with_key("lora_alpha", json!(1e300)), "a scale of inf"),
        (llama().with_key("rank_pattern", json!({"(": 4})), "no pattern"),
        (llama().with_tensor(&format!("{QUERIES}.lora_magnitude_vector"), 1.0, &[4]), "with DoRA"),
        (llama().with_tensor("base_model.model.model.norm.weight", 1.0, &[4]), "saved modules"),
        (llama().with_tensor("model.embed_tokens.lora_embedding_A", 1.0, &[4, 4]), "a changed embedding"),
        (llama().with_module("base_model.model.lm_head", HIDDEN, 512), "only the layers of blocks"),
        (llama().with_module("model.layers.2.mlp.up_proj", 4, 4), "not one of this model's linear layers"),
        (llama().with_tensor(&down, 1.0, &[4, 48]), "as a layer of 48 inputs"),
        (llama().with_tensor(&down, 1.0, &[4, 8, 8]), "only the matrices of linear layers"),
        (llama().with_tensor(&up, f32::NAN, &[4, 4]), "loads as NaN"),
        (llama().with_tensor(&up, f32::MAX, &[4, 4]), "loads as inf"),
        (llama().with_tensors(as_integers), "as U8"),
        (llama().with_tensors(|tensors| drop(tensors.remove(&up))), "only one of lora_A and lora_B"),
        (llama().with_tensors(HashMap::clear), "adapts no linear layer"),
        (llama().with_bytes(files::ADAPTER_WEIGHTS, |bytes| bytes[..bytes.len() / 2].into()), "is cut off"),
        (llama().with_bytes(files::ADAPTER_WEIGHTS, |_| files::LFS_POINTER.into()), "Git LFS pointer"),
        (llama().with_bytes(files::ADAPTER_CONFIG, |bytes| bytes[..50].into()), "is cut off"),
        (Folder::of("lora-olmo2"), "it was trained on olmo2"),
    ];
    for (folder, words) in cases {
        let error = folder.open("llama").expect_err(words);
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn experts_cannot_be_adapted_both_stacked_and_one_by_one() {
    let both = Folder::of("lora-mixtral").with_module("model.layers.0.block_sparse_moe.experts.1.w1", 32, 48);
    assert!(both.open("mixtral").unwrap_err().contains("adapts the same weights twice"));
}

#[test]
fn the_wrong_kind_of_folder_is_told_what_to_do() {
    let as_model = Checkpoint::open(&ModelOptions::new(llama().0.path().to_string_lossy()));
    assert!(as_model.err().unwrap().to_string().contains("as --model, and add --adapter NAME="));

    let pickled = llama();
    fs::rename(pickled.path(files::ADAPTER_WEIGHTS), pickled.path("adapter_model.bin")).unwrap();
    assert!(pickled.open("llama").unwrap_err().contains("does not read adapter_model.bin"));

    let model = fixtures::tiny_model_path("llama");
    for (path, words) in
        [(model.join(files::CONFIG), "neither a folder nor a hub id"), (model, "it is a whole model")]
    {
        let source = Source::parse(&path.to_string_lossy()).unwrap();
        let error = Adapter::open(&source, &open_fixture("llama"), |_| Ok(())).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn no_damage_to_the_files_panics() {
    let base = open_fixture("mixtral");
    for seed in 0..60 {
        let noise = NoiseKey::new(seed, 0, 0);
        let file = [files::ADAPTER_CONFIG, files::ADAPTER_WEIGHTS][seed as usize % 2];
        let folder = Folder::of("lora-mixtral").with_bytes(file, |mut bytes| {
            // Changing a digit alters a size, an offset or a rank, and keeps the JSON valid.
            let digits: Vec<usize> =
                (0..bytes.len().min(3000)).filter(|&at| bytes[at].is_ascii_digit()).collect();
            let place = digits[(noise.uniform(TokenId(0)) * digits.len() as f32) as usize];
            bytes[place] = b'0' + (noise.uniform(TokenId(1)) * 10.0) as u8;
            bytes
        });
        let source = Source::parse(&folder.0.path().to_string_lossy()).unwrap();
        if let Ok(adapter) = Adapter::open(&source, &base, |_| Ok(())) {
            assert_eq!(adapter.spec().bytes as usize, adapter.shard_bytes(base.program()));
        }
    }
}

/// An adapter is fitted through variants of the program, and is kept when the weights are replaced.
#[test]
fn targets_are_the_same_however_a_checkpoint_stores_its_tensors() {
    use crate::config::Config;
    use crate::layers::ExpertLayout::{Interleaved, Separate, Stacked};

    for model in
        ["gpt_oss", "granitemoehybrid", "qwen3_next", "deepseek_v3", "nemotron_h", "awq", "gguf-qwen3next"]
    {
        let checkpoint = open_fixture(model);
        for (expert_layout, splits_projections) in [(Separate, true), (Stacked, false), (Interleaved, false)]
        {
            let variant = Config { expert_layout, splits_projections, ..checkpoint.config().clone() };
            assert_eq!(
                variant.program().unwrap().adapter_targets(),
                checkpoint.program().adapter_targets(),
                "{model}"
            );
        }
    }
}

#[test]
fn a_slot_of_the_default_size_holds_a_dense_adapter_of_that_rank_on_every_rank() {
    let program = open_fixture("llama").program().clone();
    let adapter = Adapter::random(&program, 1, |_| 20);
    for shard in [1, 4].into_iter().flat_map(|ranks| program.shards(ranks).unwrap()) {
        assert_eq!(adapter.shard_bytes(&shard), size_of_val(adapter.shard(&shard).values.as_slice()));
        assert_eq!(adapter.shard_bytes(&shard), shard.adapter_bytes(20));
    }
}
