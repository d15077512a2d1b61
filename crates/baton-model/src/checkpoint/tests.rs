use std::collections::HashMap;
use std::fs;
use std::time::Duration;

use candle_core::Device::Cpu;
use candle_core::{DType, Tensor};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;
use crate::decoder::HEAD;
use crate::files;
use crate::fixtures::{self, open_fixture, random_checkpoint, tiny_model_path};

const EMBEDDING: &str = "model.embed_tokens.weight";

/// A copy of a tiny model, to change.
pub(super) struct Variant(TempDir);

impl Variant {
    pub(super) fn of(model: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        for entry in fs::read_dir(tiny_model_path(model)).unwrap().map(Result::unwrap) {
            fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
        }
        Self(folder)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(super) fn with_bytes(self, name: &str, change: impl FnOnce(&mut Vec<u8>)) -> Self {
        let mut bytes = fs::read(self.path(name)).unwrap_or_default();
        change(&mut bytes);
        fs::write(self.path(name), bytes).unwrap();
        self
    }

    pub(super) fn without(self, name: &str) -> Self {
        fs::remove_file(self.path(name)).unwrap();
        self
    }

    /// Sets the keys of `changes`, and removes those whose value is "absent".
    pub(super) fn with_keys(self, name: &str, changes: Value) -> Self {
        self.with_bytes(name, |bytes| {
            let mut keys: serde_json::Map<String, Value> = serde_json::from_slice(bytes).unwrap();
            keys.extend(changes.as_object().unwrap().clone());
            keys.retain(|_, value| value != "absent");
            *bytes = serde_json::to_vec(&keys).unwrap();
        })
    }

    pub(super) fn with_config(self, changes: Value) -> Self {
        self.with_keys(files::CONFIG, changes)
    }

    fn with_tensors(self, change: impl FnOnce(&mut HashMap<String, Tensor>)) -> Self {
        let mut tensors = candle_core::safetensors::load(self.path(files::WEIGHTS), &Cpu).unwrap();
        change(&mut tensors);
        candle_core::safetensors::save(&tensors, self.path(files::WEIGHTS)).unwrap();
        self
    }

    pub(super) fn options(&self) -> ModelOptions {
        ModelOptions::new(self.0.path().to_str().unwrap())
    }

    pub(super) fn open(&self) -> Checkpoint {
        Checkpoint::open(&self.options()).unwrap()
    }

    #[track_caller]
    pub(super) fn is_refused(&self, words: &str) {
        assert_refused(&self.options(), words);
    }
}

#[track_caller]
pub(super) fn assert_refused(options: &ModelOptions, words: &str) {
    let message = Checkpoint::open(options).err().expect(words).to_string();
    assert!(message.contains(words) && !message.contains('\n'), "{message}");
}

pub(super) fn revision(options: &ModelOptions) -> String {
    Checkpoint::open(options).unwrap().revision().unwrap().to_owned()
}

#[test]
fn settings_that_change_the_arithmetic_are_refused_by_name() {
    let refusals = [
        (json!({"model_type": "falcon"}), "model_type = \"falcon\", which Baton does not support"),
        (json!({"hidden_act": "gelu"}), "hidden_act = \"gelu\""),
        (json!({"model_type": "qwen2", "mlp_bias": true}), "mlp_bias = true"),
        (json!({"model_type": "mistral", "attention_bias": true}), "attention_bias = true"),
        (json!({"rope_interleaved": true}), "rope_interleaved = true"),
        (json!({"final_logit_softcapping": 30.0}), "final_logit_softcapping = 30.0"),
        (json!({"is_causal": false}), "is_causal = false"),
        (json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor = 0.5"),
        (json!({"rope_parameters": {"partial_rotary_factor": 0.5}}), "rope_parameters.partial_rotary_factor"),
        (json!({"rope_scaling": {"type": "dynamic", "factor": 2.0}}), "rope_scaling.type = \"dynamic\""),
        (json!({"rope_parameters": {"rope_type": "longrope"}}), "has no rope_parameters.short_factor"),
        (json!({"rope_parameters": {"mrope_section": [8, 12]}}), "rope_parameters.mrope_section = [8,12]"),
        (json!({"rope_scaling": {"factor": 2.0}}), "has no rope_scaling.rope_type"),
        (json!({"auto_map": {"AutoModelForCausalLM": "own.Model"}}), "auto_map.AutoModelForCausalLM"),
        (json!({"model_type": "mistral", "layer_types": ["full_attention"]}), "layer_types"),
        (json!({"head_dim": 72}), "head_dim = 72"),
        (json!({"head_dim": null, "num_attention_heads": 6}), "num_attention_heads = 6"),
    ];
    refusals
        .into_iter()
        .for_each(|(changes, words)| Variant::of("llama").with_config(changes).is_refused(words));
}

#[test]
fn a_wrong_config_is_refused_with_its_key_and_value() {
    let refusals = [
        (json!({"hidden_size": "absent"}), "config.json has no hidden_size"),
        (json!({"vocab_size": "512"}), "vocab_size = \"512\""),
        (json!({"num_hidden_layers": 0}), "num_hidden_layers = 0"),
        (json!({"num_attention_heads": -2}), "num_attention_heads = -2"),
        (json!({"num_key_value_heads": 3}), "must divide the 2 attention heads"),
        (json!({"rms_norm_eps": 0}), "rms_norm_eps = 0"),
        (
            json!({"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}),
            "has no rope_scaling.low_freq_factor",
        ),
        (json!({"eos_token_id": "</s>"}), "eos_token_id = \"</s>\""),
        (
            json!({"intermediate_size": 256}),
            "mlp.gate_proj.weight with the shape [128, 128], but config.json makes it [256, 128]",
        ),
        (json!({"num_hidden_layers": 3}), "has no tensor model.layers.2."),
        (json!({"num_hidden_layers": 1}), "holds model.layers.1."),
        (json!({"tie_word_embeddings": false}), "has no tensor lm_head.weight"),
    ];
    refusals
        .into_iter()
        .for_each(|(changes, words)| Variant::of("llama3").with_config(changes).is_refused(words));
    Variant::of("qwen2")
        .with_config(json!({"model_type": "llama"}))
        .is_refused("k_proj.bias, which the model");
    Variant::of("llama3")
        .with_keys(files::GENERATION_CONFIG, json!({"top_p": 1.5}))
        .is_refused("top_p = 1.5");
}

/// All values that a checkpoint gives its program's weights, in order.
fn weights_of(checkpoint: &Checkpoint) -> Vec<f32> {
    let mut all = Vec::new();
    for part in checkpoint.program().parts() {
        let mut values = vec![0.0; part.len()];
        checkpoint.read_f32(part, &mut values).unwrap();
        all.extend(values);
    }
    all
}

#[test]
fn a_model_that_transformers_saves_anew_is_the_one_that_was_published() {
    let mut compared = 0;
    for entry in fs::read_dir(fixtures::path("resaved")).unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        let mut variant = Variant::of(&name);
        for file in fs::read_dir(entry.path()).unwrap().map(Result::unwrap) {
            let bytes = fs::read(file.path()).unwrap();
            variant = variant.with_bytes(file.file_name().to_str().unwrap(), |old| *old = bytes);
        }
        let (published, resaved) = (open_fixture(&name), variant.open());
        let (old, new) = (published.program(), resaved.program());
        assert_eq!((&old.ops, &old.rotations, &old.cache), (&new.ops, &new.rotations, &new.cache), "{name}");
        assert!(weights_of(&published) == weights_of(&resaved), "{name}");
        compared += 1;
    }
    assert!(compared >= 10);
}

#[test]
fn towers_and_draft_heads_are_passed_over_but_unknown_tensors_are_not() {
    let with = |model, name: &str| {
        let tensor = Tensor::zeros(16, DType::BF16, &Cpu).unwrap();
        Variant::of(model).with_tensors(|all| drop(all.insert(name.into(), tensor)))
    };
    for (model, name) in [
        ("gemma3", "vision_tower.more.weight"),
        ("glm4_moe", "model.layers.2.eh_proj.weight"),
        ("deepseek_v3", "model.layers.2.eh_proj.weight"),
        ("qwen3_5", "mtp.fc.weight"),
        ("nemotron_h", "mtp.layers.0.eh_proj.weight"),
        ("gemma4", "model.layers.3.self_attn.k_proj.weight"),
    ] {
        assert!(weights_of(&with(model, name).open()) == weights_of(&open_fixture(model)));
    }
    for (model, name) in [
        ("gemma3", "language_model.model.layers.0.more.weight"),
        ("gemma2", "vision_tower.more.weight"),
        ("glm4_moe", "model.layers.3.eh_proj.weight"),
    ] {
        with(model, name).is_refused(&format!("holds {name}, which"));
    }
}

#[test]
fn a_familys_own_keys_are_checked_before_its_weights() {
    for (model, changes, words) in [
        ("mixtral", json!({"num_experts_per_tok": 9}), "num_experts_per_tok = 9"),
        ("glm4_moe", json!({"n_group": 5}), "n_group = 5"),
        ("glm4_moe", json!({"partial_rotary_factor": 0.1}), "must be a multiple of 16"),
        ("gemma4", json!({"num_kv_shared_layers": 3}), "num_kv_shared_layers = 3"),
        ("gemma4", json!({"use_bidirectional_attention": "all"}), "must be causal"),
        ("smollm3", json!({"no_rope_layers": [1]}), "it must have 2 entries"),
    ] {
        let variant = Variant::of(model).with_config(changes).without(files::WEIGHTS);
        variant.is_refused(words);
    }
}

#[test]
fn sdar_needs_no_keys_beyond_those_that_it_is_published_with() {
    for model_type in ["sdar", "sdar_moe"] {
        let checkpoint = random_checkpoint(json!({
            "model_type": model_type, "vocab_size": 151_936, "num_experts_per_tok": 2,
            "moe_intermediate_size": 32, "num_experts": if model_type == "sdar" { Value::Null } else { 4.into() },
        }));
        assert_eq!(
            checkpoint.diffusion(),
            Some(BlockDiffusion { block_size: 4, mask_token: TokenId(151_669) })
        );
        assert_eq!(checkpoint.program().has_experts(), model_type == "sdar_moe");
    }
}

#[test]
fn a_missing_or_damaged_file_is_named() {
    let shard = "model-00002-of-00003.safetensors";
    for name in [files::CONFIG, files::TOKENIZER, shard] {
        Variant::of("llama3").without(name).is_refused(&format!("{name} is missing"));
    }
    for name in [files::CONFIG, files::GENERATION_CONFIG, files::TOKENIZER, files::WEIGHTS_INDEX, shard] {
        let whole = fs::metadata(tiny_model_path("llama3").join(name)).unwrap().len() as usize;
        for length in [0, 5, 40, whole - 3] {
            let copy = Variant::of("llama3").with_bytes(name, |bytes| bytes.truncate(length));
            copy.is_refused(&format!("{name} is cut off"));
        }
    }
    let damaged = |name, change: fn(&mut Vec<u8>)| Variant::of("llama3").with_bytes(name, change);
    damaged(shard, |bytes| bytes[8] = b'?').is_refused(&format!("{shard} is corrupt"));
    damaged(shard, |bytes| bytes.push(0)).is_refused(&format!("{shard} is corrupt"));
    damaged(shard, |bytes| *bytes = b"<html>Sign in</html>".into())
        .is_refused(&format!("{shard} is corrupt"));
    damaged(files::CONFIG, |bytes| bytes[9] = 0xFF).is_refused("config.json is not UTF-8");
    for name in [shard, files::TOKENIZER] {
        damaged(name, |bytes| *bytes = format!("{}/spec/v1\n", files::LFS_POINTER).into())
            .is_refused("git lfs pull");
    }
    Variant::of("mistral").without(files::WEIGHTS).is_refused("only as safetensors");
    let outside = json!({"weight_map": {"lm_head.weight": "../other.safetensors"}});
    Variant::of("llama3").with_keys(files::WEIGHTS_INDEX, outside).is_refused("outside its folder");
    let quantised = Variant::of("mistral").with_tensors(|all| {
        all.insert(HEAD.into(), Tensor::zeros((512, 64), DType::U8, &Cpu).unwrap());
    });
    quantised.is_refused("lm_head.weight as U8");
}

#[test]
fn a_tied_head_is_loaded_once_unless_its_stored_copy_differs() {
    let is_tied = |copy: Variant| copy.open().0.config.tied;
    assert!(is_tied(Variant::of("llama2")));
    assert!(is_tied(Variant::of("llama2").with_tensors(|all| drop(all.remove(EMBEDDING)))));
    assert!(!is_tied(Variant::of("mistral").with_config(json!({"tie_word_embeddings": true}))));
    let bare = |(name, tensor): (String, Tensor)| (name.replace("model.", ""), tensor);
    assert!(is_tied(Variant::of("qwen2").with_tensors(|all| *all = all.drain().map(bare).collect())));
}

/// Reads every part of every rank, as loading does.
pub(super) fn load(checkpoint: &Checkpoint, ranks: usize) -> Result<(), ModelError> {
    for shard in checkpoint.program().shards(ranks)? {
        for part in shard.vectors.iter().flat_map(|vector| &vector.parts) {
            checkpoint.read_f32(part, &mut vec![0.0; part.len()])?;
        }
        for matrix in &shard.matrices {
            for part in matrix.parts.iter().filter(|part| !part.rows.is_empty()) {
                let Some(encoding) = matrix.encoding else {
                    checkpoint.read_bf16(part, &mut vec![0; part.len()])?;
                    continue;
                };
                let size = part.rows.len() * encoding.row_bytes(matrix.inputs);
                checkpoint.read_packed(part, encoding, &mut vec![0; size])?;
                checkpoint.column_order(part, encoding)?;
            }
        }
    }
    Ok(())
}

#[test]
fn a_weight_that_is_not_finite_is_refused_with_its_tensor_and_place() {
    let down = "model.layers.1.mlp.down_proj.weight";
    for (name, dtype, value, loaded) in [
        (down, DType::BF16, f32::NAN, "NaN"),
        (down, DType::F16, f32::NEG_INFINITY, "-inf"),
        (down, DType::F32, f32::MAX, "inf"),
        (EMBEDDING, DType::BF16, f32::INFINITY, "inf"),
        ("model.norm.weight", DType::BF16, f32::NAN, "NaN"),
    ] {
        let mut last_place = Vec::new();
        let damaged = Variant::of("llama").with_tensors(|all| {
            let shape = all[name].shape().clone();
            last_place = shape.dims().iter().map(|length| length - 1).collect();
            let mut values = vec![0.5; shape.elem_count()];
            values[shape.elem_count() - 1] = value;
            all.insert(name.into(), Tensor::from_vec(values, shape, &Cpu).unwrap().to_dtype(dtype).unwrap());
        });
        for ranks in [1, 2] {
            let message = load(&damaged.open(), ranks).unwrap_err().to_string();
            assert!(
                message.contains(&format!("loads as {loaded}, at {last_place:?} of {name};")),
                "{message}"
            );
        }
    }
}

#[cfg(target_os = "linux")]
#[test]
fn missing_and_misshapen_tensors_are_found_before_any_weights_are_read() {
    let bytes_read = || -> u64 {
        let counts = fs::read_to_string("/proc/thread-self/io").unwrap();
        counts.split_whitespace().nth(1).unwrap().parse().unwrap()
    };
    // This fixture stores its tied head twice, and comparing the copies would read them.
    let with = |changes| Variant::of("llama2").with_config(changes);
    for (copy, words) in [
        (with(json!({"num_hidden_layers": 9})), "has no tensor"),
        (with(json!({"intermediate_size": 1024})), "with the shape"),
    ] {
        let mut weights = fs::File::open(copy.path(files::WEIGHTS)).unwrap();
        let mut header_bytes = [0; 8];
        std::io::Read::read_exact(&mut weights, &mut header_bytes).unwrap();
        let before = bytes_read();
        copy.is_refused(words);
        let configs = 4096;
        assert!(bytes_read() - before < u64::from_le_bytes(header_bytes) + configs);
    }
}

#[test]
fn a_remembered_digest_is_used_only_while_its_file_and_its_entry_are_unchanged() {
    let copy = Variant::of("mistral");
    let cache = DigestCache { folder: copy.path("digests"), least_bytes: 0, settled: Duration::ZERO };
    let open = || weights::WeightFile::open(copy.path(files::WEIGHTS)).unwrap();
    let digest = |cache| {
        let mut digest = blake3::Hasher::new();
        digest::add_files(&mut digest, &[open()], cache).unwrap();
        digest.finalize()
    };
    let plain = digest(None);
    assert_eq!([digest(Some(&cache)), digest(Some(&cache))], [plain; 2]);

    // A false cache entry changes the digest, which shows that the file is not read.
    cache.put(cache.key(&open()).unwrap(), b"planted");
    assert_eq!(digest(Some(&cache)), blake3::hash(b"planted"));
    let entry = fs::read_dir(&cache.folder).unwrap().next().unwrap().unwrap().path();
    for length in [35, 0] {
        fs::write(&entry, &fs::read(&entry).unwrap()[..length]).unwrap();
        assert_eq!(digest(Some(&cache)), plain);
    }

    // One byte changes in place, a tick of the clock later, and the time of modification is put back.
    std::thread::sleep(Duration::from_millis(20));
    let file = fs::File::options().write(true).open(copy.path(files::WEIGHTS)).unwrap();
    let before = file.metadata().unwrap();
    std::os::unix::fs::FileExt::write_all_at(&file, &[0x55], before.len() - 2).unwrap();
    file.set_modified(before.modified().unwrap()).unwrap();
    assert!(digest(Some(&cache)) == digest(None) && digest(None) != plain);

    let wary =
        DigestCache { folder: copy.path("digests"), least_bytes: 0, settled: Duration::from_secs(3600) };
    assert!(wary.key(&open()).is_none());
}

#[test]
fn windows_follow_each_architectures_rules() {
    let spans = |model, changes| {
        let checkpoint = Variant::of(model).with_config(changes).open();
        let span = |shape: &AttentionShape| shape.window.map_or(0, |window| window.size);
        checkpoint.attention_shapes().iter().map(span).collect::<Vec<_>>()
    };
    assert_eq!(spans("mistral", json!({})), [40, 40]);
    assert_eq!(spans("mistral", json!({"sliding_window": null})), [0, 0]);
    assert_eq!(spans("mistral", json!({"sliding_window": 512})), [0, 0]);
    let absent = json!({"sliding_window": "absent", "max_position_embeddings": 8192});
    assert_eq!(spans("mistral", absent), [4096, 4096]);
    assert_eq!(spans("llama3", json!({"sliding_window": 40})), [0, 0]);
    assert_eq!(spans("qwen2", json!({})), [0, 0]);
    assert_eq!(spans("qwen2", json!({"use_sliding_window": true})), [16, 16]);
    assert_eq!(spans("qwen2", json!({"use_sliding_window": true, "max_window_layers": 1})), [0, 16]);
    let types = ["sliding_attention", "full_attention"];
    assert_eq!(spans("qwen2", json!({"use_sliding_window": true, "layer_types": types})), [16, 0]);
}

#[test]
fn the_window_flags_cover_all_layers_and_lift_the_context() {
    let options = |model, size, sinks| ModelOptions {
        window: Some(Window { size, sinks }),
        ..ModelOptions::new(tiny_model_path(model).to_str().unwrap())
    };
    let checkpoint = Checkpoint::open(&options("llama3", 508, 4)).unwrap();
    assert_eq!(checkpoint.program().cache.groups, [Some(Window { size: 508, sinks: 4 })]);
    assert_eq!(checkpoint.program().context, 131_072);
    assert_refused(&options("llama3", 509, 4), "at most the 512 tokens");
    assert_refused(&options("mistral", 64, 0), "at most the 40 tokens");
    assert_refused(&options("llama3", 0, 4), "--sliding-window is 0");
}

#[test]
fn yarn_added_to_a_config_stretches_its_context() {
    let yarn = json!({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512.0});
    assert_eq!(
        Variant::of("qwen2").with_config(json!({"rope_scaling": yarn})).open().program().context,
        2048
    );
    assert_eq!(open_fixture("qwen3").program().context, 512);
}

#[test]
fn rope_frequencies_are_those_of_transformers() {
    #[derive(serde::Deserialize)]
    struct Case {
        config: Value,
        inverse_frequencies: Vec<f32>,
        scale: f32,
    }
    let cases: Vec<Case> =
        serde_json::from_slice(&fs::read(fixtures::path("expected/rope.json")).unwrap()).unwrap();
    for Case { config, inverse_frequencies, scale } in cases {
        let rope = random_checkpoint(config.clone()).program().rotations[0].clone();
        assert_eq!(rope.inverse_frequencies.len(), inverse_frequencies.len());
        let pairs =
            rope.inverse_frequencies.into_iter().zip(inverse_frequencies).chain([(rope.scale, scale)]);
        pairs.for_each(|(got, wanted)| {
            assert!((got / wanted - 1.0).abs() < 2e-6, "{config}: {got} is not {wanted}")
        });
    }
}

#[test]
fn a_diffusion_model_gives_its_block_and_mask() {
    let sdar = |changes| {
        let own_code = json!({"AutoModelForCausalLM": "modeling_sdar.SDARForCausalLM"});
        let keys = json!({"model_type": "sdar", "block_size": 4, "mask_token_id": 511, "auto_map": own_code});
        Variant::of("qwen3").with_config(keys).with_config(changes)
    };
    assert_eq!(
        sdar(json!({})).open().diffusion(),
        Some(BlockDiffusion { block_size: 4, mask_token: TokenId(511) })
    );
    assert_eq!(open_fixture("qwen3").diffusion(), None);
    sdar(json!({"block_size": 0})).is_refused("block_size = 0");
    sdar(json!({"block_size": 6})).is_refused("must divide the page size");
    sdar(json!({"mask_token_id": 512})).is_refused("mask_token_id = 512");
}

#[test]
fn eos_and_defaults_come_from_both_configs() {
    let eos = |copy: Variant| copy.open().eos().iter().map(|token| token.0).collect::<Vec<_>>();
    assert_eq!(eos(Variant::of("llama")), [0, 2]);
    assert_eq!(
        eos(Variant::of("llama3").with_keys(files::GENERATION_CONFIG, json!({"eos_token_id": 9}))),
        [0, 2, 9]
    );
    let stray = json!({"eos_token_id": [-1, 511, 512]});
    assert_eq!(eos(Variant::of("llama3").without(files::GENERATION_CONFIG).with_config(stray)), [511]);

    let defaults = |model| open_fixture(model).defaults();
    let none = ModelDefaults::default();
    assert_eq!(defaults("llama"), none);
    let likeliest_only = Variant::of("llama3").with_keys(files::GENERATION_CONFIG, json!({"top_p": 0}));
    assert_eq!(likeliest_only.open().defaults().top_p, Some(f32::MIN_POSITIVE));
    assert_eq!(defaults("llama3"), ModelDefaults { temperature: Some(0.6), top_p: Some(0.9), ..none });
    assert_eq!(
        defaults("mistral"),
        ModelDefaults { temperature: Some(0.0), max_new_tokens: Some(48), ..none }
    );
    assert_eq!(defaults("qwen2"), ModelDefaults { top_k: Some(20), repetition_penalty: Some(1.05), ..none });
}

/// Callers pin revisions, and workers of two releases share a generation only if theirs agree.
#[test]
fn the_revisions_of_other_formats_and_options_do_not_change() {
    let plain = |name: &str| ModelOptions::new(tiny_model_path(name).to_string_lossy());
    let window = Some(Window { size: 64, sinks: 4 });
    for (options, expected) in [
        (plain("llama"), "6c00d2f1a6fed34eb03a82d11b8c2af4"),
        (ModelOptions { window, ..plain("llama") }, "e9c113014b9f6ffb84cd4b3916233ecd"),
        (ModelOptions { quantize: Some(Scheme::Int8), ..plain("llama") }, "9e99be3940f80a5470ab00daba2df943"),
        (plain("gguf-qwen2"), "c222756c4f4dbac675214606cccbf099"),
        (plain("bert"), "05f5f22d472b0ad96b28161b4e5cf64c"),
        (plain("qwen3_vl"), "b0503d3dd07054c66033fb80d5fd3366"),
    ] {
        assert_eq!(Checkpoint::open(&options).unwrap().revision().unwrap(), expected, "{options:?}");
    }
}

#[test]
fn the_revision_follows_all_that_changes_the_output_and_nothing_else() {
    let plain = Variant::of("llama3");
    let template = Variant::of("llama3").with_bytes("mine.jinja", |bytes| *bytes = b"{{ messages }}".into());
    let flip_last = |bytes: &mut Vec<u8>| *bytes.last_mut().unwrap() ^= 1;
    let mut all = vec![
        revision(&plain.options()),
        revision(&ModelOptions { random_weights: true, ..plain.options() }),
        revision(&ModelOptions { window: Some(Window { size: 64, sinks: 0 }), ..plain.options() }),
        revision(&ModelOptions { window: Some(Window { size: 64, sinks: 4 }), ..plain.options() }),
        revision(&ModelOptions { chat_template: Some(template.path("mine.jinja")), ..plain.options() }),
        revision(&Variant::of("llama3").with_bytes("model-00003-of-00003.safetensors", flip_last).options()),
        revision(&Variant::of("llama3").with_config(json!({"rms_norm_eps": 1e-5})).options()),
    ];
    for name in [files::GENERATION_CONFIG, files::TOKENIZER, files::TOKENIZER_CONFIG] {
        all.push(revision(&Variant::of("llama3").with_keys(name, json!({"top_k": 5})).options()));
    }
    assert_eq!(all.iter().collect::<std::collections::BTreeSet<_>>().len(), all.len());

    let from_windows = |bytes: &mut Vec<u8>| {
        *bytes = format!("\u{feff}{}", String::from_utf8_lossy(bytes).replace('\n', "\r\n")).into();
    };
    let names = [files::CONFIG, files::GENERATION_CONFIG, files::TOKENIZER_CONFIG, files::WEIGHTS_INDEX];
    let resaved = names.iter().fold(template, |copy, name| copy.with_bytes(name, from_windows));
    assert_eq!(revision(&resaved.options()), all[0]);
}

#[test]
fn revisions_are_those_of_the_last_release() {
    let recorded = fs::read_to_string(tiny_model_path("../releases/57f9fe8/revisions.txt")).unwrap();
    let line = |model| format!("{model} {}\n", open_fixture(model).revision().unwrap());
    assert_eq!(["llama", "llama3", "sdar"].map(line).concat(), recorded);
}

#[test]
fn a_template_file_replaces_the_models() {
    let copy = Variant::of("llama3").with_bytes(files::CHAT_TEMPLATE, |bytes| *bytes = b"theirs".into());
    let copy = copy.with_bytes("mine.jinja", |bytes| *bytes = "\u{feff}a\r\nb".into());
    let options = |name| ModelOptions { chat_template: Some(copy.path(name)), ..copy.options() };
    assert_eq!(copy.open().text_files()[files::CHAT_TEMPLATE], b"theirs");
    assert_eq!(Checkpoint::open(&options("mine.jinja")).unwrap().text_files()[files::CHAT_TEMPLATE], b"a\nb");
    assert_refused(&options("none.jinja"), "none.jinja is not a file; --chat-template");
}

#[test]
fn blank_lines_after_a_template_files_last_tag_are_dropped() {
    let open = |text: &str| {
        let copy = Variant::of("llama3").with_bytes("mine.jinja", |bytes| *bytes = text.into());
        let options = ModelOptions { chat_template: Some(copy.path("mine.jinja")), ..copy.options() };
        Checkpoint::open(&options).map(|checkpoint| checkpoint.text_files()[files::CHAT_TEMPLATE].clone())
    };
    assert_eq!(open("{% endif %}\r\n \r\n\r\n").unwrap(), b"{% endif %}");
    assert_eq!(open("assistant\n\n").unwrap(), b"assistant\n\n");
    assert!(open("\n").unwrap_err().to_string().contains("mine.jinja is empty"));
}

#[test]
fn random_weights_need_only_a_config() {
    let copy = Variant::of("qwen2").without(files::WEIGHTS).without(files::TOKENIZER);
    let file = ModelOptions::new(copy.path(files::CONFIG).to_str().unwrap());
    assert_refused(&file, "is a file; give the folder");
    let checkpoint = Checkpoint::open(&ModelOptions { random_weights: true, ..file }).unwrap();
    let tokenizer = tokenizers::Tokenizer::from_bytes(&checkpoint.text_files()[files::TOKENIZER]).unwrap();
    assert_eq!(tokenizer.get_vocab_size(true), 512);
    let text = "a é\u{ad}\n日\0";
    let mut ids: Vec<u32> = text.bytes().map(u32::from).collect();
    assert_eq!(tokenizer.encode(text, false).unwrap().get_ids(), ids);
    ids.push(511);
    assert_eq!(tokenizer.decode(&ids, false).unwrap(), format!("{text} t511"));
}
