//! Decides the encoding of each matrix, from the checkpoint's tensors or from `--quantize`.

use std::collections::BTreeMap;

use baton_quant::{Encoding, KvEncoding, Scheme};

use super::weights::Weights;
use crate::config::Config;
use crate::program::{MatrixRole, TensorPart};
use crate::{ModelError, ModelOptions, Program};

/// How a checkpoint's weights and its KV cache are encoded.
#[derive(Clone, Default)]
pub(super) struct Encodings {
    weights: WeightEncodings,
    kv: KvEncoding,
}

#[derive(Clone, Default)]
enum WeightEncodings {
    #[default]
    Bf16,
    /// The encodings of the checkpoint's quantized tensors, by name.
    Stored(BTreeMap<String, Encoding>),
    /// The checkpoint is bf16, and is quantized as it loads.
    AtLoad(Scheme),
    /// Random weights, for a config that names a quantization.
    Configured(Encoding),
    /// Random weights, for checking the kernels of one encoding.
    Uniform(Encoding),
}

impl Encodings {
    pub(super) fn new(
        config: &Config,
        stored: Option<&dyn Weights>,
        options: &ModelOptions,
    ) -> Result<Self, ModelError> {
        let published = match stored {
            Some(stored) => {
                Some(stored.encodings()).filter(|all| !all.is_empty()).map(WeightEncodings::Stored)
            }
            None => config.formats.first().map(|format| WeightEncodings::Configured(format.usual_encoding())),
        };
        let weights = match (published, options.quantize) {
            (Some(_), Some(scheme)) => return Err(already_quantized(scheme, &options.model)),
            (Some(published), None) => published,
            (None, Some(scheme)) => WeightEncodings::AtLoad(scheme),
            (None, None) => WeightEncodings::Bf16,
        };
        Ok(Self { weights, kv: options.kv_encoding })
    }

    pub(super) fn uniform(weights: Option<Encoding>, kv: KvEncoding) -> Self {
        Self { weights: weights.map_or(WeightEncodings::Bf16, WeightEncodings::Uniform), kv }
    }

    /// The program of the whole model.
    pub(super) fn program(&self, config: &Config) -> Result<Program, ModelError> {
        let mut program = config.program()?;
        program.encode_weights(|part, role| self.encoding(part, role))?;
        if self.kv != KvEncoding::Bf16 && program.cache.has_latents() {
            let refusal = "--kv-bits 8 does not apply to a model with latent attention, whose cache is compressed \
                           already; leave it out";
            return Err(ModelError::Unsupported(refusal.to_owned()));
        }
        program.encode_cache(self.kv);
        Ok(program)
    }

    /// The scheme that quantizes the stored weights into `encoding` as they load. `None` without `--quantize`.
    pub(super) fn scheme(&self, encoding: Encoding) -> Option<Scheme> {
        let WeightEncodings::AtLoad(scheme) = self.weights else { return None };
        Some(if scheme.encoding() == encoding { scheme } else { VOCABULARY_SCHEME })
    }

    /// The encoding in which the checkpoint stores the tensor of `part`, or `None` if that tensor is not quantized.
    pub(super) fn stored(&self, part: &TensorPart) -> Option<Encoding> {
        let WeightEncodings::Stored(all) = &self.weights else { return None };
        all.get(&part.name).copied()
    }

    fn encoding(&self, part: &TensorPart, role: MatrixRole) -> Option<Encoding> {
        match (&self.weights, role) {
            (WeightEncodings::Stored(_), _) => self.stored(part),
            (WeightEncodings::AtLoad(scheme), MatrixRole::Linear) => Some(scheme.encoding()),
            (WeightEncodings::AtLoad(_), MatrixRole::Vocabulary) => Some(VOCABULARY_SCHEME.encoding()),
            (WeightEncodings::Configured(encoding), MatrixRole::Linear) => Some(*encoding),
            (WeightEncodings::Uniform(encoding), MatrixRole::Linear | MatrixRole::Vocabulary) => {
                Some(*encoding)
            }
            _ => None,
        }
    }
}

/// The head's errors reach the logits directly, so it keeps eight bits under every scheme.
const VOCABULARY_SCHEME: Scheme = Scheme::Int8;

pub(crate) fn already_quantized(scheme: Scheme, model: &str) -> ModelError {
    ModelError::Unsupported(format!(
        "--quantize is {}, but {model} is quantized already; leave it out, or choose the model's bf16 release",
        scheme.name()
    ))
}
