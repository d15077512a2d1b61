//! The forms in which embedding models and models with images are published, and what is refused of them.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use baton_core::{ModelKind, PooledHead, Pooling, Window};
use baton_quant::KvEncoding;
use candle_core::Device::Cpu;
use candle_core::Tensor;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::fixtures::{open_fixture, tiny_model_path};
use crate::{Checkpoint, ModelOptions, files};

/// A copy of a tiny model, to be changed.
struct Folder {
    folder: TempDir,
    options: ModelOptions,
}

impl Folder {
    fn of(model: &str) -> Self {
        fn copy(from: &Path, to: &Path) {
            fs::create_dir_all(to).unwrap();
            for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
                let (from, to) = (entry.path(), to.join(entry.file_name()));
                if from.is_dir() { copy(&from, &to) } else { _ = fs::copy(from, to).unwrap() }
            }
        }
        let folder = tempfile::tempdir().unwrap();
        copy(&tiny_model_path(model), folder.path());
        Self { options: ModelOptions::new(folder.path().to_string_lossy()), folder }
    }

    fn with_json(self, file: &str, change: impl FnOnce(&mut Value)) -> Self {
        let path = self.folder.path().join(file);
        let mut value = fs::read(&path).map_or(json!({}), |bytes| serde_json::from_slice(&bytes).unwrap());
        change(&mut value);
        fs::write(path, value.to_string()).unwrap();
        self
    }

    fn with_key(self, file: &str, key: &str, value: Value) -> Self {
        self.with_json(file, |keys| keys[key] = value)
    }

    fn without(self, file: &str) -> Self {
        fs::remove_file(self.folder.path().join(file)).unwrap();
        self
    }

    /// `rename` gives each tensor's new name, or none to drop it.
    fn with_tensors(self, rename: impl Fn(&str) -> Option<String>) -> Self {
        let path = self.folder.path().join(files::WEIGHTS);
        let tensors = candle_core::safetensors::load(&path, &Cpu).unwrap();
        let renamed: HashMap<String, Tensor> =
            tensors.into_iter().filter_map(|(name, tensor)| Some((rename(&name)?, tensor))).collect();
        candle_core::safetensors::save(&renamed, path).unwrap();
        self
    }

    fn with_options(mut self, change: impl FnOnce(&mut ModelOptions)) -> Self {
        change(&mut self.options);
        self
    }

    fn open(&self) -> Checkpoint {
        Checkpoint::open(&self.options).unwrap()
    }
}

#[test]
fn sentence_transformers_files_give_the_pooling_the_norm_and_the_length() {
    let named = |mode: Value| {
        Folder::of("bert").with_json(files::POOLING, |keys| *keys = json!({"pooling_mode": mode}))
    };
    for (folder, pooling, normalizes, max_tokens) in [
        (Folder::of("bert"), Pooling::Mean, true, 48),
        (Folder::of("xlm-roberta"), Pooling::First, false, 48),
        (Folder::of("qwen3-embedder"), Pooling::Last, true, 48),
        (named(json!("cls")), Pooling::First, true, 48),
        (named(json!(["lasttoken"])), Pooling::Last, true, 48),
        // Two of XLM-RoBERTa's 66 positions are never used.
        (Folder::of("xlm-roberta").without(files::MODULES), Pooling::Mean, true, 64),
        (
            Folder::of("bert").with_key(files::SENTENCE_INPUT, "max_seq_length", json!(512)),
            Pooling::Mean,
            true,
            64,
        ),
    ] {
        let checkpoint = folder.open();
        let card = checkpoint.embedding().unwrap();
        assert_eq!((card.pooling, card.normalizes, card.max_tokens), (pooling, normalizes, max_tokens));
        assert_eq!(checkpoint.kind(), ModelKind::Embedder);
    }
    assert_ne!(
        named(json!("cls")).open().revision().unwrap(),
        named(json!("mean")).open().revision().unwrap()
    );
    let tied =
        Folder::of("qwen3-embedder").with_key(files::CONFIG, "tie_word_embeddings", json!(true)).open();
    assert!(tied.kind() == ModelKind::Generator && tied.embedding().is_some());
}

#[test]
fn an_encoder_loads_under_its_older_names_and_with_its_newer_files() {
    let older = |name: &str| {
        Some(format!("bert.{name}").replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"))
    };
    assert!(Folder::of("bert").with_tensors(older).open().program() == open_fixture("bert").program());

    let has_sigmoid = |folder: Folder| matches!(folder.open().pooled_head(), Ok(PooledHead::Classify(head)) if head.has_sigmoid);
    assert!(has_sigmoid(Folder::of("xlm-roberta-reranker")));
    let resaved = Folder::of("xlm-roberta-reranker")
        .with_json(files::MODULES, |modules| {
            *modules = json!([{"path": "", "type": "sentence_transformers.Transformer"}])
        })
        .with_key(files::SENTENCE_MODEL, "activation_fn", json!("torch.nn.modules.linear.Identity"));
    assert!(!has_sigmoid(resaved));
}

#[test]
fn a_tower_is_served_only_with_its_weights_and_its_preprocessor() {
    let tile_tokens = |folder: Folder| folder.open().images().map(|card| card.tile_tokens);
    let qwen = || Folder::of("qwen3_vl");
    let limited = |most| qwen().with_options(|options| options.max_image_tokens = Some(most));
    let nested = json!({"size": {"longest_edge": 320}});
    let as_published = |name: &str| Some(name.replace("vision_tower.", "vision_tower.vision_model."));
    for (folder, expected) in [
        (qwen(), Some(40)),
        (limited(9), Some(9)),
        (limited(0), None),
        (qwen().with_key(files::PREPROCESSOR_CONFIG, "max_pixels", json!(160)), Some(10)),
        (qwen().with_key(files::PROCESSOR_CONFIG, "image_processor", nested), Some(20)),
        (qwen().without(files::PREPROCESSOR_CONFIG), None),
        (qwen().with_tensors(|name| (!name.contains("visual")).then(|| name.to_owned())), None),
        (Folder::of("gemma3-images").with_tensors(as_published), Some(25)),
    ] {
        assert_eq!(tile_tokens(folder), expected);
    }
    assert_ne!(limited(9).open().revision().unwrap(), qwen().open().revision().unwrap());
    let error = limited(9).open().check_replaces(&qwen().open()).unwrap_err();
    assert!(error.to_string().contains("its image encoder"));
    qwen().open().check_replaces(&open_fixture("qwen3_vl")).unwrap();
}

#[test]
fn what_is_not_served_is_refused_by_name() {
    let bert = |key, value| Folder::of("bert").with_key(files::CONFIG, key, value);
    let window = |options: &mut ModelOptions| options.window = Some(Window { size: 8, sinks: 0 });
    let dense = |modules: &mut Value| modules[2]["type"] = json!("sentence_transformers.models.Dense");
    let tower = |model, key: &str, value| {
        Folder::of(model).with_json(files::CONFIG, |keys| keys["vision_config"][key] = value)
    };
    for (folder, words) in [
        (bert("position_embedding_type", json!("relative_key")), "positions must be absolute"),
        (bert("hidden_act", json!("relu")), "must be a GELU"),
        (bert("is_decoder", json!(true)), "only as an encoder"),
        (bert("type_vocab_size", json!(3)), "token_type_embeddings.weight with the shape [2, 64]"),
        (Folder::of("xlm-roberta").with_key(files::CONFIG, "pad_token_id", json!(65)), "pad_token_id = 65"),
        (Folder::of("bert-reranker").with_key(files::CONFIG, "num_labels", json!(3)), "must give one score"),
        (Folder::of("bert").with_json(files::MODULES, dense), "\"Dense\""),
        (Folder::of("bert").without(files::POOLING), "1_Pooling/config.json, which its folder lacks"),
        (
            Folder::of("bert").with_key(files::POOLING, "pooling_mode_max_tokens", json!(true)),
            "pooling_mode_max_tokens",
        ),
        (Folder::of("bert").with_options(window), "does not apply to an encoder"),
        (Folder::of("bert").with_options(|options| options.kv_encoding = KvEncoding::Int8), "caches nothing"),
        (Folder::of("idefics3").with_options(window), "a model that takes images"),
        (Folder::of("idefics3").with_options(|options| options.max_image_tokens = Some(3)), "tiles has 4"),
        (Folder::of("idefics3").with_key(files::CONFIG, "image_token_id", json!(512)), "below vocab_size"),
        (Folder::of("idefics3").with_key(files::CONFIG, "scale_factor", json!(3)), "squares of 3"),
        (
            Folder::of("gemma3-images").with_key(files::CONFIG, "mm_tokens_per_image", json!(16)),
            "mm_tokens_per_image = 16",
        ),
        (tower("idefics3", "num_hidden_layers", json!(3)), "no tensor model.vision_model.encoder.layers.2"),
        (tower("qwen3_vl", "deepstack_visual_indexes", json!([1, 3])), "they must be layers"),
        (tower("qwen3_vl", "num_position_embeddings", json!(24)), "it must be a square"),
    ] {
        let error = Checkpoint::open(&folder.options).err().expect(words).to_string();
        assert!(error.contains(words), "{error}");
    }
}
