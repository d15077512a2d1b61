//! SDAR: Qwen3's tensors, trained to fill in blocks of masked tokens.

use super::Family;
use super::qwen3::QWEN3;

pub(super) const SDAR: Family = Family { model_type: "sdar", diffusion: true, ..QWEN3 };
