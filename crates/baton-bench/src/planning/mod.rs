//! What is known of a worker before it runs: its model's costs, and its device's size and speed.
//!
//! `baton simulate` and `baton doctor` share these, so that both give the same answers.

mod cards;
mod costs;
pub(crate) mod rates;

use std::fmt;
use std::path::Path;

use anyhow::{Result, ensure};
use baton_model::{Checkpoint, ModelOptions};
use baton_quant::Scheme;
use clap::ValueEnum;

pub use self::cards::Card;
pub(crate) use self::costs::ElementBits;
pub use self::costs::{ModelCosts, gibibytes, usable_card_bytes};
pub use self::rates::{DeviceKind, MatmulPoint, MeasuredRates};

/// The values of `--quantize`.
#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Quantize {
    /// 8.5 bits for each weight
    Int8,
    /// 4.5 bits for each weight
    Int4,
    /// 8 bits for each weight, and a scale for each row
    Fp8,
}

impl From<Quantize> for Scheme {
    fn from(quantize: Quantize) -> Self {
        match quantize {
            Quantize::Int8 => Self::Int8,
            Quantize::Int4 => Self::Int4,
            Quantize::Fp8 => Self::Fp8,
        }
    }
}

impl fmt::Display for Quantize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_possible_value().map_or(Ok(()), |value| f.write_str(value.get_name()))
    }
}

/// Opens a model without downloading or reading its weights.
pub fn open_config(options: ModelOptions) -> Result<Checkpoint> {
    let name = &options.model;
    // `OWNER/REPO:TAG` names a GGUF model on the hub.
    let is_hub_gguf = name.rsplit_once(':').is_some_and(|(repository, tag)| {
        !tag.contains('/') && !Path::new(repository).exists() && !Path::new(name).exists()
    });
    ensure!(
        !is_hub_gguf,
        "{name} is a GGUF model, whose config is inside its weights file; download that file and give its path, \
         or give the original model with --quantize"
    );
    Ok(Checkpoint::open(&ModelOptions { random_weights: true, ..options })?)
}
