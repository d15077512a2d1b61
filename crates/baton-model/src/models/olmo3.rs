//! OLMo 3: OLMo 2 with three sliding layers to each full one. Only the full ones scale their RoPE.

use super::Family;
use super::olmo2::OLMO2;
use crate::config::LayerType;

pub(super) const OLMO3: Family = Family {
    model_type: "olmo3",
    defaults: r#"{"max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "sliding_window": 4096, "default_theta": 5e5}"#,
    layer_types: |keys, layers| LayerType::with_period(keys, layers, 4),
    layer_keys: |keys, _, layer_type| keys.with_rope_of(layer_type),
    ..OLMO2
};
