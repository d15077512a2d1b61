//! The models that the stages run. All have random weights, so only their shapes matter.

use anyhow::{Context, Result};
use baton_model::{Checkpoint, ModelOptions};
use tempfile::TempDir;

struct BuiltIn {
    name: &'static str,
    config: &'static str,
}

macro_rules! built_in {
    ($name:literal) => {
        BuiltIn { name: $name, config: include_str!(concat!("configs/", $name, ".json")) }
    };
}

/// From the smallest up. The first one's widths and vocabulary are no multiples of the usual tiles.
const BUILT_IN: [BuiltIn; 4] =
    [built_in!("small"), built_in!("llama-3.2-1b"), built_in!("llama-3.1-8b"), built_in!("qwen3-30b-a3b")];

pub(super) struct Model {
    pub(super) name: String,
    /// What a worker takes as `--model`.
    pub(super) source: String,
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
    pub(super) fn open(name: &str) -> Result<Self> {
        let built_in = BUILT_IN.iter().find(|shape| shape.name == name);
        let folder = built_in
            .map(write_config)
            .transpose()
            .context("cannot write to the temporary folder; set TMPDIR")?;
        let source =
            folder.as_ref().map_or(name.into(), |folder| folder.path().to_string_lossy().into_owned());
        let checkpoint =
            Checkpoint::open(&ModelOptions { random_weights: true, ..ModelOptions::new(&source) })?;
        Ok(Self { name: name.to_owned(), source, checkpoint, _folder: folder })
    }
}

/// The built-in shapes that a GPU runs after the small one. A CPU would take far too long over them.
pub(super) fn larger_shapes() -> impl Iterator<Item = &'static str> {
    BUILT_IN[1..].iter().map(|shape| shape.name)
}

pub(super) const SMALL: &str = BUILT_IN[0].name;
pub(super) const WITH_EXPERTS: &str = BUILT_IN[3].name;

fn write_config(shape: &BuiltIn) -> Result<TempDir> {
    let folder = tempfile::tempdir()?;
    std::fs::write(folder.path().join("config.json"), shape.config)?;
    Ok(folder)
}
