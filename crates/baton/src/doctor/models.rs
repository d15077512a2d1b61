//! The models that the stages run. All have random weights, so only their shapes matter.

use anyhow::{Context, Result};
use baton_model::{Checkpoint, ModelOptions};
use baton_quant::{KvEncoding, Scheme};
use tempfile::TempDir;

use super::flag_value;

struct BuiltIn {
    name: &'static str,
    config: &'static str,
}

macro_rules! built_in {
    ($name:literal) => {
        BuiltIn { name: $name, config: include_str!(concat!("configs/", $name, ".json")) }
    };
}

/// The widths and the vocabulary of these are no multiples of the usual tiles. The first is a plain transformer,
/// and each of the others has another way of keeping a sequence.
const SMALL_SHAPES: [BuiltIn; 4] =
    [built_in!("small"), built_in!("small-delta"), built_in!("small-mamba"), built_in!("small-latent")];

/// An encoder of text, and two models with an encoder of images whose heads are padded to a multiple of 16.
const ENCODER_SHAPES: [BuiltIn; 3] =
    [built_in!("small-bert"), built_in!("small-gemma3"), built_in!("small-qwen3-vl")];
/// A shape with a tower takes images only if it has this file. Qwen's tiles then have up to 16 tokens.
const PREPROCESSOR_CONFIG: &str = r#"{"max_pixels": 1024}"#;

/// From the smallest up.
const REAL_SHAPES: [BuiltIn; 8] = [
    built_in!("granite-4.0-h-350m"),
    built_in!("qwen3.5-0.8b"),
    built_in!("llama-3.2-1b"),
    built_in!("llama-3.1-8b-awq"),
    built_in!("llama-3.1-8b-fp8"),
    built_in!("llama-3.1-8b"),
    built_in!("moonlight-16b-a3b"),
    built_in!("qwen3-30b-a3b"),
];

/// The flags of a worker that choose how a model is stored.
#[derive(Clone, Copy, Default, clap::Args)]
pub(super) struct Storage {
    /// Quantize the model's weights, as a worker would
    #[arg(long, requires = "model")]
    quantize: Option<Quantize>,
    /// The size of cached keys and values
    #[arg(long, requires = "deep", default_value = "16")]
    kv_bits: KvBits,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Quantize {
    Int8,
    Int4,
    Fp8,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum KvBits {
    #[default]
    #[value(name = "16")]
    Sixteen,
    #[value(name = "8")]
    Eight,
}

impl Storage {
    /// As a worker or another doctor takes them.
    pub(super) fn flags(self) -> impl Iterator<Item = String> {
        let quantize = self.quantize.map(|scheme| format!("--quantize={}", flag_value(&scheme)));
        quantize.into_iter().chain([format!("--kv-bits={}", flag_value(&self.kv_bits))])
    }

    /// The same for a built-in shape that the user did not name. If that refuses `--kv-bits 8`, it keeps 16 bits.
    pub(super) fn for_shape(self, name: &str) -> Self {
        if Model::open(name, self).is_ok() { self } else { Self { kv_bits: KvBits::Sixteen, ..self } }
    }

    fn options(self, source: &str) -> ModelOptions {
        ModelOptions {
            random_weights: true,
            quantize: self.quantize.map(|quantize| match quantize {
                Quantize::Int8 => Scheme::Int8,
                Quantize::Int4 => Scheme::Int4,
                Quantize::Fp8 => Scheme::Fp8,
            }),
            kv_encoding: match self.kv_bits {
                KvBits::Sixteen => KvEncoding::Bf16,
                KvBits::Eight => KvEncoding::Int8,
            },
            ..ModelOptions::new(source)
        }
    }
}

pub(super) struct Model {
    pub(super) name: String,
    /// What a worker takes as `--model`.
    pub(super) source: String,
    pub(super) storage: Storage,
    pub(super) checkpoint: Checkpoint,
    /// Holds a built-in shape's config.json.
    _folder: Option<TempDir>,
}

impl Model {
    /// Deep enough for one layer's results to pass through another, and quick at any width.
    pub(super) fn two_layers(&self) -> Checkpoint {
        self.checkpoint.first_layers(2)
    }

    /// `name` is a built-in shape, or else what a worker takes as `--model`.
    pub(super) fn open(name: &str, storage: Storage) -> Result<Self> {
        let built_in =
            SMALL_SHAPES.iter().chain(&ENCODER_SHAPES).chain(&REAL_SHAPES).find(|shape| shape.name == name);
        let folder = built_in
            .map(write_config)
            .transpose()
            .context("cannot write to the temporary folder; set TMPDIR")?;
        let source =
            folder.as_ref().map_or(name.into(), |folder| folder.path().to_string_lossy().into_owned());
        let checkpoint = Checkpoint::open(&storage.options(&source))?;
        Ok(Self { name: name.to_owned(), source, storage, checkpoint, _folder: folder })
    }
}

/// The small shapes after [`SMALL`].
pub(super) fn other_small_shapes() -> impl Iterator<Item = &'static str> {
    SMALL_SHAPES[1..].iter().map(|shape| shape.name)
}

pub(super) fn encoder_shapes() -> impl Iterator<Item = &'static str> {
    ENCODER_SHAPES.iter().map(|shape| shape.name)
}

/// The shapes that only a GPU runs unasked. A CPU would take far too long over them.
pub(super) fn real_shapes() -> impl Iterator<Item = &'static str> {
    REAL_SHAPES.iter().map(|shape| shape.name)
}

pub(super) const SMALL: &str = "small";
pub(super) const FOUR_BITS: &str = "llama-3.1-8b-awq";
pub(super) const WITH_EXPERTS: &str = "qwen3-30b-a3b";

fn write_config(shape: &BuiltIn) -> Result<TempDir> {
    let folder = tempfile::tempdir()?;
    std::fs::write(folder.path().join("config.json"), shape.config)?;
    if encoder_shapes().any(|name| name == shape.name) {
        std::fs::write(folder.path().join("preprocessor_config.json"), PREPROCESSOR_CONFIG)?;
    }
    Ok(folder)
}
