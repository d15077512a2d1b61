//! The kinds of layer, and the ways in which configs list them.

use serde_json::Value;

use crate::ModelError;
use crate::keys::ConfigKeys;

/// transformers' kinds of layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum LayerType {
    Full,
    Sliding,
    Recurrent,
    /// An MLP that is a layer of its own.
    Mlp,
    /// Experts that are a layer of their own.
    Experts,
}

impl LayerType {
    pub(crate) fn sliding_if(condition: bool) -> Self {
        if condition { Self::Sliding } else { Self::Full }
    }

    /// As a config spells it.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Full => "full_attention",
            Self::Sliding => "sliding_attention",
            Self::Recurrent => "linear_attention",
            Self::Mlp => "mlp",
            Self::Experts => "moe",
        }
    }

    /// The types that `key` lists, if it is set. Each must be among the `known` ones.
    pub(crate) fn read(
        keys: &ConfigKeys,
        key: &str,
        layers: usize,
        known: &[Self],
    ) -> Result<Option<Vec<Self>>, ModelError> {
        let parse = |name: &String| {
            // Hybrids were published with other names.
            let name = match name.as_str() {
                "attention" => Self::Full.name(),
                "mamba" => Self::Recurrent.name(),
                name => name,
            };
            known.iter().copied().find(|known| known.name() == name).ok_or_else(|| {
                let names: Vec<&str> = known.iter().map(|known| known.name()).collect();
                keys.unsupported(key, &format!("a layer must be {}", names.join(" or ")))
            })
        };
        keys.list::<String>(key, layers)?.map(|names| names.iter().map(parse).collect()).transpose()
    }

    /// The config's `layer_types`, or else what `default` gives for each layer's index.
    pub(crate) fn list(
        keys: &ConfigKeys,
        layers: usize,
        default: impl Fn(usize) -> Self,
    ) -> Result<Vec<Self>, ModelError> {
        let listed = Self::read(keys, "layer_types", layers, &[Self::Full, Self::Sliding])?;
        Ok(listed.unwrap_or_else(|| (0..layers).map(default).collect()))
    }

    /// [`Self::list`], where by default every `period`-th layer is full and the others slide.
    pub(crate) fn with_period(
        keys: &ConfigKeys,
        layers: usize,
        period: usize,
    ) -> Result<Vec<Self>, ModelError> {
        Self::list(keys, layers, |index| Self::sliding_if(!(index + 1).is_multiple_of(period)))
    }
}

impl ConfigKeys {
    /// These keys with only the RoPE settings of one type of layer, for families that have separate settings for each
    /// type. The older spelling, `rope_scaling`, applies only to the full layers.
    pub(crate) fn with_rope_of(&self, layer_type: LayerType) -> Result<Self, ModelError> {
        let all = self.nested("rope_parameters")?;
        let is_type =
            |name: &str| [LayerType::Full, LayerType::Sliding].iter().any(|known| known.name() == name);
        if let Some(name) = all.names().find(|name| !is_type(name)) {
            return Err(all.invalid(name, "it must be under full_attention or sliding_attention"));
        }
        let own = self.clone().with("rope_parameters", all.nested(layer_type.name())?);
        Ok(if layer_type == LayerType::Sliding { own.with("rope_scaling", Value::Null) } else { own })
    }
}
