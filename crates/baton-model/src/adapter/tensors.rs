//! adapter_model.safetensors: a pair of matrices for each module.

use std::collections::BTreeMap;
use std::path::Path;

use candle_core::safetensors::Load;
use candle_core::{DType, Device};
use half::bf16;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use super::config::MERGE_ADVICE;
use crate::{ModelError, files};

/// PEFT puts this before the name that a module has in the base model.
const PREFIX: &str = "base_model.model.";

/// A `lora_A` or a `lora_B`, row after row.
pub(super) struct LoraMatrix {
    pub(super) rows: usize,
    pub(super) columns: usize,
    pub(super) values: Vec<bf16>,
}

impl LoraMatrix {
    pub(super) fn at(&self, row: usize, column: usize) -> bf16 {
        self.values[row * self.columns + column]
    }
}

/// The adapter of one module.
pub(super) struct Module {
    /// As transformers names it, such as `model.layers.0.self_attn.q_proj`.
    pub(super) name: String,
    /// `lora_A`.
    pub(super) down: LoraMatrix,
    /// `lora_B`.
    pub(super) up: LoraMatrix,
}

/// Returns the modules in order of name. `check_bytes` may refuse the file's size.
pub(super) fn read(
    path: &Path,
    check_bytes: impl FnOnce(u64) -> Result<(), ModelError>,
) -> Result<Vec<Module>, ModelError> {
    let unreadable = |error| ModelError::unreadable(path, &error);
    check_bytes(path.metadata().map_err(unreadable)?.len())?;
    let bytes = std::fs::read(path).map_err(unreadable)?;
    if bytes.starts_with(files::LFS_POINTER.as_bytes()) {
        return Err(files::lfs_pointer(path));
    }
    let file = SafeTensors::deserialize(&bytes).map_err(|error| {
        ModelError::file(
            path,
            format!("is cut off or corrupt ({error}); wait until it is saved, or save it again"),
        )
    })?;

    let tensors: BTreeMap<&str, TensorView<'_>> = file.iter().collect();
    let mut pairs: BTreeMap<&str, [Option<LoraMatrix>; 2]> = BTreeMap::new();
    for (name, view) in tensors {
        let (module, side) = match (name.strip_suffix(".lora_A.weight"), name.strip_suffix(".lora_B.weight"))
        {
            (Some(module), _) => (module, 0),
            (_, Some(module)) => (module, 1),
            _ => return Err(not_a_lora_matrix(path, name)),
        };
        let module = module.strip_prefix(PREFIX).unwrap_or(module);
        pairs.entry(module).or_default()[side] = Some(read_matrix(path, name, &view)?);
    }
    let module = |(name, pair): (&str, [Option<LoraMatrix>; 2])| match pair {
        [Some(down), Some(up)] => Ok(Module { name: name.to_owned(), down, up }),
        _ => Err(ModelError::file(
            path,
            format!("has only one of lora_A and lora_B for {name}; save it again"),
        )),
    };
    pairs.into_iter().map(module).collect()
}

fn not_a_lora_matrix(path: &Path, name: &str) -> ModelError {
    let what = if name.contains("lora_magnitude_vector") {
        "DoRA"
    } else if name.contains("lora_embedding") || name.contains("embed_tokens") || name.contains("lm_head") {
        "a changed embedding or output head"
    } else {
        "saved modules"
    };
    ModelError::file(path, format!("holds {name}, and an adapter with {what} is not served; {MERGE_ADVICE}"))
}

fn read_matrix(path: &Path, name: &str, view: &TensorView<'_>) -> Result<LoraMatrix, ModelError> {
    let refuse = |problem: String| Err(ModelError::file(path, format!("holds {name} {problem}")));
    let &[rows @ 1..=usize::MAX, columns @ 1..=usize::MAX] = view.shape() else {
        return refuse(format!(
            "with the shape {:?}; only the matrices of linear layers are served",
            view.shape()
        ));
    };
    if !matches!(view.dtype(), Dtype::BF16 | Dtype::F16 | Dtype::F32) {
        return refuse(format!("as {}; save the adapter in bf16, f16 or f32", view.dtype()));
    }
    let values =
        view.load(&Device::Cpu).and_then(|tensor| tensor.to_dtype(DType::BF16)?.flatten_all()?.to_vec1());
    let values: Vec<bf16> = values.map_err(|error| ModelError::corrupt(path, error))?;
    match values.iter().find(|value| !value.is_finite()) {
        Some(value) => {
            refuse(format!("with a weight that loads as {value}; choose an adapter whose weights are finite"))
        }
        None => Ok(LoraMatrix { rows, columns, values }),
    }
}
