//! For tests: the checkpoints and predictions under `tests/fixtures/`, and checkpoints made on the spot.

mod expected;
mod poison;

use std::fs;
use std::path::{Path, PathBuf};

use baton_model::{Adapter, Checkpoint, ModelOptions, Source, Window};
use baton_quant::KvEncoding;
use serde_json::{Value, json};

pub use self::expected::{Expected, ExpectedEmbedding, ExpectedTile, ExpectedWithImages, expected};
pub use self::poison::{POISON, poisoned};

type Outcome<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

const CONFIG: &str = "config.json";

/// The random checkpoints that transformers wrote. All have 2 layers and 512 logits.
///
/// | Name | Head size | Ranks | Form |
/// |---|---|---|---|
/// | `llama` | 64 | 1, 2, 4 | bf16, a context of 4,096 |
/// | `llama2` | 48 | 1, 2 | f16, linear RoPE, a tied head that is stored twice |
/// | `llama3` | 64 | 1, 2 | shards, llama3 RoPE, tied |
/// | `mistral` | 128 | 1, 2 | a window of 40 |
/// | `qwen2` | 64 | 1, 2 | f32, QKV bias, tied, a padded vocabulary |
/// | `qwen2-mixed` | 64 | 1, 2 | a window of 24 in the first layer alone, so two cache groups |
/// | `qwen3` | 128 | 1, 2, 4 | head norms, YaRN |
pub const TINY_MODELS: [&str; 7] = ["llama", "llama2", "llama3", "mistral", "qwen2", "qwen2-mixed", "qwen3"];

/// One random checkpoint for each further family, in the form in which it is published. All have 512 logits, and split
/// among 1 or 2 ranks. `tests/fixtures/scripts/families.py` writes them.
pub const FAMILIES: [&str; 17] = [
    "llama-biased",
    "granite",
    "olmo2",
    "olmo3",
    "smollm3",
    "phi3",
    "ministral3",
    "gemma2",
    "gemma3",
    "gemma4",
    "gemma4-moe",
    "mixtral",
    "qwen3_moe",
    "granitemoe",
    "gpt_oss",
    "glm4_moe",
    "minimax_m2",
];

/// Like [`FAMILIES`], for each family that keeps a recurrent state. All split among 1, 2 or 4 ranks.
pub const HYBRIDS: [&str; 5] = ["qwen3_5", "qwen3_5_moe", "qwen3_next", "nemotron_h", "granitemoehybrid"];

/// Like [`FAMILIES`], for each family with latent attention. Both split among 1, 2 or 4 ranks.
pub const LATENT_MODELS: [&str; 2] = ["deepseek_v3", "kimi_k2"];

/// One random checkpoint for each quantized format of safetensors, packed by that format's own library. All have
/// one layer of each type and 512 logits, and split among 1, 2 or 4 ranks.
pub const QUANTIZED: [&str; 17] = [
    "fp8-blocks",
    "fp8-tensors",
    "fp8-rows",
    "w8a8",
    "w8a16-w4a16",
    "w4a16-actorder",
    "awq",
    "gptq",
    "gptq-desc-act",
    "gptq-8bit",
    "mxfp4-gpt-oss",
    "mxfp4",
    "nvfp4",
    "nvfp4-modelopt",
    "fp8-deepseek",
    "awq-qwen3-next",
    "nvfp4-nemotron",
];

/// Random models as llama.cpp's converter and quantizer wrote them, each in a folder of its own. All have 512
/// logits, and split among 1 or 2 ranks. Their [`Expected`] results are llama.cpp's, on the unpacked weights.
pub const GGUF_MODELS: [&str; 25] = [
    "gguf-llama",
    "gguf-split",
    "gguf-mixtral",
    "gguf-qwen2",
    "gguf-qwen3",
    "gguf-qwen3moe",
    "gguf-granite",
    "gguf-granitemoe",
    "gguf-gemma2",
    "gguf-gemma3",
    "gguf-gpt-oss",
    "gguf-olmo2",
    "gguf-smollm3",
    "gguf-qwen35",
    "gguf-qwen35-joined",
    "gguf-qwen35moe",
    "gguf-qwen3next",
    "gguf-qwen3next-early",
    "gguf-granitehybrid",
    "gguf-granitehybrid-dense",
    "gguf-granite4",
    "gguf-nemotron_h",
    "gguf-nemotron_h_moe",
    "gguf-deepseek2",
    "gguf-deepseek2-early",
];

/// Random models that embed or rerank, with the files of sentence-transformers. All split among 1 or 2 ranks. Their
/// results are [`ExpectedEmbedding`]s.
///
/// | Name | Kind | Has |
/// |---|---|---|
/// | `bert` | Embedder | The mean, normalised; WordPiece; 48 tokens |
/// | `bert-reranker` | Reranker | Token types, and no sigmoid |
/// | `xlm-roberta` | Embedder | The class token, not normalised; a default prompt |
/// | `xlm-roberta-reranker` | Reranker | A sigmoid |
/// | `qwen3-embedder` | Embedder | A decoder with no output head; the last token, which the tokenizer adds |
pub const TEXT_ENCODERS: [&str; 5] =
    ["bert", "bert-reranker", "xlm-roberta", "xlm-roberta-reranker", "qwen3-embedder"];

/// Random models that take images, with their processors' files. All split among 1 or 2 ranks. Their results are
/// [`ExpectedWithImages`], for a conversation with the files in `tests/fixtures/images/`.
pub const IMAGE_MODELS: [&str; 4] = ["idefics3", "gemma3-images", "qwen3_vl", "qwen3_5-images"];

/// Random LoRA adapters as PEFT saved them. Each is `lora-` and the name of its base model, maybe with `+` and a
/// variant. Their [`Expected`] results are PEFT's.
///
/// | Name | Has |
/// |---|---|
/// | `lora-llama` | Every linear layer, with `rank_pattern` and `alpha_pattern`, in f32 |
/// | `lora-llama+rs` | Queries and values alone, rsLoRA, and rank 256 in one layer |
/// | `lora-mixtral+modules` | A module for each expert, as transformers 4 had them |
/// | The others | Every linear layer, routers and stacked experts included |
pub const ADAPTERS: [&str; 17] = [
    "lora-llama",
    "lora-llama+rs",
    "lora-phi3",
    "lora-olmo2",
    "lora-gemma3",
    "lora-gemma4",
    "lora-mixtral",
    "lora-mixtral+modules",
    "lora-granitemoe",
    "lora-gpt_oss",
    "lora-qwen3_next",
    "lora-nemotron_h",
    "lora-granitemoehybrid",
    "lora-deepseek_v3",
    "lora-awq",
    "lora-fp8-blocks",
    "lora-gptq-desc-act",
];

/// The name of the fixture for SmolLM2-135M-Instruct, whose weights come from the hub or its cache.
pub const REAL_MODEL: &str = "smollm2-135m";

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures")
}

/// The folder of the checkpoint `name` in `tests/fixtures/models/`.
pub fn tiny_model_path(name: &str) -> PathBuf {
    root().join("models").join(name)
}

/// Opens a checkpoint of `tests/fixtures/models/`, or the [`REAL_MODEL`].
pub fn open_fixture(name: &str) -> Outcome<Checkpoint> {
    if name == REAL_MODEL {
        return Ok(Checkpoint::open(&ModelOptions::new("HuggingFaceTB/SmolLM2-135M-Instruct"))?);
    }
    open_folder(&tiny_model_path(name), None)
}

/// The folder of one of the [`ADAPTERS`].
pub fn adapter_path(name: &str) -> PathBuf {
    root().join("adapters").join(name)
}

/// Opens one of the [`ADAPTERS`], and its base model.
pub fn open_adapter(name: &str) -> Outcome<(Checkpoint, Adapter)> {
    let base = name
        .strip_prefix("lora-")
        .and_then(|rest| rest.split('+').next())
        .ok_or("it is no adapter's name")?;
    let base = open_fixture(base)?;
    let adapter = Adapter::open(&Source::parse(&adapter_path(name).to_string_lossy())?, &base, |_| Ok(()))?;
    Ok((base, adapter))
}

/// Opens a checkpoint, with `window` in place of its own.
pub fn open_folder(folder: &Path, window: Option<Window>) -> Outcome<Checkpoint> {
    open_with_cache(folder, window, KvEncoding::Bf16)
}

/// [`open_folder`], with keys and values in any encoding.
pub fn open_with_cache(
    folder: &Path,
    window: Option<Window>,
    kv_encoding: KvEncoding,
) -> Outcome<Checkpoint> {
    Ok(Checkpoint::open(&ModelOptions {
        window,
        kv_encoding,
        ..ModelOptions::new(folder.to_string_lossy())
    })?)
}

/// Random weights for a one-layer Llama with four heads of 64, whose config `changes` then overrides.
pub fn random_checkpoint(changes: &[(&str, Value)]) -> Outcome<Checkpoint> {
    let mut config = json!({
        "model_type": "llama", "vocab_size": 512, "hidden_size": 64, "intermediate_size": 64,
        "num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 64,
    });
    for (key, value) in changes {
        config[key] = value.clone();
    }
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join(CONFIG), config.to_string())?;
    let options = ModelOptions { random_weights: true, ..ModelOptions::new(folder.path().to_string_lossy()) };
    Ok(Checkpoint::open(&options)?)
}

/// The file of this name in `tests/fixtures/images/`.
pub fn image_path(name: &str) -> PathBuf {
    root().join("images").join(name)
}
