//! The sizes and settings of recurrent layers, which each family keeps under keys of its own.

use serde::Deserialize;

use super::Config;
use crate::ModelError;
use crate::keys::{ConfigKeys, MAX_COUNT};
use crate::layers::{Mamba, RecurrentShape};
use crate::program::{CONV_TAPS, Scan};

/// The config keys under which a family keeps the settings of its recurrent layers.
pub(crate) struct RecurrentKeys {
    pub(crate) key_heads: &'static str,
    pub(crate) key_size: &'static str,
    pub(crate) value_heads: &'static str,
    pub(crate) value_size: &'static str,
    pub(crate) conv_taps: &'static str,
    /// The activation after the convolution.
    pub(crate) activation: &'static str,
}

impl RecurrentKeys {
    pub(crate) fn read(&self, keys: &ConfigKeys) -> Result<RecurrentShape, ModelError> {
        if keys.require_size(self.conv_taps)? != CONV_TAPS {
            return Err(keys.unsupported(self.conv_taps, &format!("it must be {CONV_TAPS}")));
        }
        if keys.get::<String>(self.activation)?.is_some_and(|name| name != "silu" && name != "swish") {
            return Err(keys.unsupported(self.activation, "a recurrent layer's activation must be silu"));
        }
        let shape = RecurrentShape {
            key_heads: keys.require_count(self.key_heads)?,
            key_size: keys.require_head_size(self.key_size, Scan::MAX_KEY_SIZE)?,
            value_heads: keys.require_count(self.value_heads)?,
            value_size: keys.require_head_size(self.value_size, MAX_COUNT)?,
        };
        if !shape.value_heads.is_multiple_of(shape.key_heads) {
            let advice = format!("it must divide {}, which is {}", self.value_heads, shape.value_heads);
            return Err(keys.invalid(self.key_heads, &advice));
        }
        Ok(shape)
    }
}

/// A number as transformers saves it. Infinity is an object with the key `__float__`.
#[derive(Deserialize)]
#[serde(untagged)]
enum Float {
    Finite(f64),
    Tagged { __float__: String },
}

impl Float {
    fn value(&self) -> f32 {
        let value = match self {
            Self::Finite(value) => *value,
            Self::Tagged { __float__: text } => text.parse().unwrap_or(f64::NAN),
        };
        value.clamp(f32::MIN.into(), f32::MAX.into()) as f32
    }
}

impl Config {
    /// A Mamba-2 layer with no biases, whose sizes these `names` give.
    pub(crate) fn mamba(&self, names: &RecurrentKeys) -> Result<Mamba, ModelError> {
        let key = self.keys.first_set(["mamba_dt_limit", "time_step_limit"]);
        let limits = self.keys.list::<Float>(key, 2)?;
        let [least_step, most_step] =
            limits.map_or([0.0, f32::MAX], |limits| [limits[0].value(), limits[1].value()]);
        if !(0.0..=most_step).contains(&least_step) {
            return Err(self.keys.invalid(key, "it must be two numbers from 0 on, the smaller first"));
        }
        let shape = names.read(&self.keys)?;
        Ok(Mamba { shape, projection_bias: false, conv_bias: false, least_step, most_step, norm: self.norm })
    }
}
