//! The models that the stages run. All have random weights, so only their shapes matter.

use anyhow::{Context, Result};
use baton_bench::planning::Quantize;
use baton_model::{Checkpoint, ModelOptions};
use baton_quant::KvEncoding;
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

/// A plain transformer, two with recurrent layers and one with latent attention. Their widths and vocabularies are
/// not multiples of the kernels' tile sizes, so that partial tiles are tested.
const SMALL_SHAPES: [BuiltIn; 4] =
    [built_in!("small"), built_in!("small-delta"), built_in!("small-mamba"), built_in!("small-latent")];

/// An encoder of text, and two models with an encoder of images whose heads are padded to a multiple of 16.
const ENCODER_SHAPES: [BuiltIn; 3] =
    [built_in!("small-bert"), built_in!("small-gemma3"), built_in!("small-qwen3-vl")];
/// A model with an image encoder takes images only if it has this file. It limits Qwen's images to 16 tokens.
const PREPROCESSOR_CONFIG: &str = r#"{"max_pixels": 1024}"#;

/// The shapes of published models, from the smallest up.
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
    #[arg(long, requires = "with_model", default_value = "16")]
    kv_bits: KvBits,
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
    /// The flags that pass these settings on to a worker, or to a stage's process.
    pub(super) fn flags(self) -> impl Iterator<Item = String> {
        let quantize = self.quantize.map(|scheme| format!("--quantize={scheme}"));
        quantize.into_iter().chain([format!("--kv-bits={}", flag_value(&self.kv_bits))])
    }

    pub(super) fn options(self, location: &str) -> ModelOptions {
        ModelOptions {
            random_weights: true,
            quantize: self.quantize.map(Into::into),
            kv_encoding: match self.kv_bits {
                KvBits::Sixteen => KvEncoding::Bf16,
                KvBits::Eight => KvEncoding::Int8,
            },
            ..ModelOptions::new(location)
        }
    }
}

/// Where the config of a model is.
pub(super) struct ModelSource {
    /// What a worker takes as `--model`.
    pub(super) location: String,
    /// The temporary folder that holds a built-in shape's config.json. Dropping it deletes the folder.
    _folder: Option<TempDir>,
}

impl ModelSource {
    /// `name` is a built-in shape, or else what a worker takes as `--model`.
    pub(super) fn new(name: &str) -> Result<Self> {
        let mut shapes = SMALL_SHAPES.iter().chain(&ENCODER_SHAPES).chain(&REAL_SHAPES);
        let Some(shape) = shapes.find(|shape| shape.name == name) else {
            return Ok(Self { location: name.to_owned(), _folder: None });
        };
        let folder = write_config(shape).context("cannot write to the temporary folder; set TMPDIR")?;
        Ok(Self { location: folder.path().to_string_lossy().into_owned(), _folder: Some(folder) })
    }
}

/// A model's shape with random weights.
pub(super) struct TestModel {
    pub(super) name: String,
    pub(super) source: ModelSource,
    pub(super) storage: Storage,
    pub(super) checkpoint: Checkpoint,
}

impl TestModel {
    /// `name` is a built-in shape, or else what a worker takes as `--model`.
    pub(super) fn open(name: &str, storage: Storage) -> Result<Self> {
        let source = ModelSource::new(name)?;
        let checkpoint = Checkpoint::open(&storage.options(&source.location))?;
        Ok(Self { name: name.to_owned(), source, storage, checkpoint })
    }

    /// Opens a built-in shape that the user did not name. If the shape refuses `--kv-bits 8`, it keeps 16 bits.
    pub(super) fn open_unnamed(name: &str, storage: Storage) -> Result<Self> {
        match Self::open(name, storage) {
            Err(_) if matches!(storage.kv_bits, KvBits::Eight) => {
                Self::open(name, Storage { kv_bits: KvBits::Sixteen, ..storage })
            }
            opened => opened,
        }
    }

    /// Two layers are enough for one layer's results to pass through another, and are quick at any width.
    pub(super) fn two_layers(&self) -> Checkpoint {
        self.checkpoint.first_layers(2)
    }
}

/// The small shapes after [`SMALL`].
pub(super) fn other_small_shapes() -> impl Iterator<Item = &'static str> {
    SMALL_SHAPES[1..].iter().map(|shape| shape.name)
}

pub(super) fn encoder_shapes() -> impl Iterator<Item = &'static str> {
    ENCODER_SHAPES.iter().map(|shape| shape.name)
}

/// The shapes that run by default only on a GPU, since a CPU would take far too long over them.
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
