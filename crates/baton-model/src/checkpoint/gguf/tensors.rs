//! The tensors that the headers of a model's files list.

use std::collections::BTreeMap;
use std::ops::Range;

use baton_quant::{BlockType, FloatType};

use super::header::{Header, TensorInfo};
use crate::ModelError;

/// How a tensor's values are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Storage {
    Floats(FloatType),
    Blocks(BlockType),
}

/// ggml's number and name for each type, and how Baton reads it if it does.
const TYPES: [(u32, &str, Option<Storage>); 36] = [
    (0, "F32", Some(Storage::Floats(FloatType::F32))),
    (1, "F16", Some(Storage::Floats(FloatType::F16))),
    (30, "BF16", Some(Storage::Floats(FloatType::Bf16))),
    (8, "Q8_0", Some(Storage::Blocks(BlockType::Q8_0))),
    (2, "Q4_0", Some(Storage::Blocks(BlockType::Q4_0))),
    (3, "Q4_1", Some(Storage::Blocks(BlockType::Q4_1))),
    (6, "Q5_0", Some(Storage::Blocks(BlockType::Q5_0))),
    (7, "Q5_1", Some(Storage::Blocks(BlockType::Q5_1))),
    (10, "Q2_K", Some(Storage::Blocks(BlockType::Q2_K))),
    (11, "Q3_K", Some(Storage::Blocks(BlockType::Q3_K))),
    (12, "Q4_K", Some(Storage::Blocks(BlockType::Q4_K))),
    (13, "Q5_K", Some(Storage::Blocks(BlockType::Q5_K))),
    (14, "Q6_K", Some(Storage::Blocks(BlockType::Q6_K))),
    (20, "IQ4_NL", Some(Storage::Blocks(BlockType::IQ4_NL))),
    (23, "IQ4_XS", Some(Storage::Blocks(BlockType::IQ4_XS))),
    (39, "MXFP4", Some(Storage::Blocks(BlockType::MXFP4))),
    (9, "Q8_1", None),
    (15, "Q8_K", None),
    (16, "IQ2_XXS", None),
    (17, "IQ2_XS", None),
    (18, "IQ3_XXS", None),
    (19, "IQ1_S", None),
    (21, "IQ3_S", None),
    (22, "IQ2_S", None),
    (24, "I8", None),
    (25, "I16", None),
    (26, "I32", None),
    (27, "I64", None),
    (28, "F64", None),
    (29, "IQ1_M", None),
    (34, "TQ1_0", None),
    (35, "TQ2_0", None),
    (40, "NVFP4", None),
    (41, "Q1_0", None),
    (42, "Q2_0", None),
    (43, "F8_E4M3", None),
];

impl Storage {
    /// The size of `values` values. `None` unless they are whole blocks.
    pub(super) fn bytes(self, values: u64) -> Option<u64> {
        let (unit, bytes) = match self {
            Self::Floats(floats) => (1, floats.bytes() as u64),
            Self::Blocks(blocks) => (blocks.weights() as u64, blocks.bytes() as u64),
        };
        (values / unit).checked_mul(bytes).filter(|_| values.is_multiple_of(unit))
    }
}

#[derive(Clone, Debug)]
pub(super) struct Tensor {
    pub(super) name: String,
    /// The index of its file among the model's files.
    pub(super) file: usize,
    /// Where it lies in that file.
    pub(super) bytes: Range<u64>,
    pub(super) storage: Storage,
    /// The length of a row is last.
    pub(super) dimensions: Vec<u64>,
}

/// All tensors of a model, by their names in its files.
pub(super) type Tensors = BTreeMap<String, Tensor>;

/// `name` is a tensor's name without its layer's prefix.
pub(super) fn has_in_some_layer(tensors: &Tensors, name: &str) -> bool {
    tensors.keys().filter_map(|stored| split_layer(stored)).any(|(_, own)| own == name)
}

/// The layer of a tensor that has one, and the rest of its name.
pub(super) fn split_layer(name: &str) -> Option<(usize, &str)> {
    let (layer, own) = name.strip_prefix("blk.")?.split_once('.')?;
    Some((layer.parse().ok()?, own))
}

pub(super) fn list(headers: &[Header]) -> Result<Tensors, ModelError> {
    let mut tensors = Tensors::new();
    for (file, header) in headers.iter().enumerate() {
        let mut infos: Vec<&TensorInfo> = header.tensors.iter().collect();
        infos.sort_by_key(|info| info.offset);
        let mut free_from = 0;
        for info in infos {
            let tensor = place(header, file, info)?;
            if tensor.bytes.start < free_from {
                return Err(ModelError::corrupt(&header.path, format!("{} overlaps another", info.name)));
            }
            free_from = tensor.bytes.end;
            if tensors.insert(info.name.clone(), tensor).is_some() {
                return Err(ModelError::corrupt(&header.path, format!("it repeats {}", info.name)));
            }
        }
    }
    Ok(tensors)
}

fn place(header: &Header, file: usize, info: &TensorInfo) -> Result<Tensor, ModelError> {
    let storage = storage(header, info)?;
    let locate = || {
        let (row_length, outer) = info.dimensions.split_last()?;
        let size =
            outer.iter().try_fold(storage.bytes(*row_length)?, |size, count| size.checked_mul(*count))?;
        let start = header.data_offset.checked_add(info.offset)?;
        info.offset.is_multiple_of(header.alignment).then_some(start..start.checked_add(size)?)
    };
    let Some(bytes) = locate() else {
        return Err(ModelError::corrupt(&header.path, format!("{} has no valid shape or place", info.name)));
    };
    Ok(Tensor { name: info.name.clone(), file, bytes, storage, dimensions: info.dimensions.clone() })
}

fn storage(header: &Header, info: &TensorInfo) -> Result<Storage, ModelError> {
    let name = match TYPES.iter().find(|(id, ..)| *id == info.type_id) {
        Some((_, _, Some(storage))) => return Ok(*storage),
        Some((_, name, None)) => (*name).to_owned(),
        None => format!("type {}", info.type_id),
    };
    let supported: Vec<&str> = TYPES.iter().filter_map(|(_, name, storage)| storage.map(|_| *name)).collect();
    Err(ModelError::Unsupported(format!(
        "{} holds {} as {name}, which Baton does not support; choose a file whose tensors are of the types {}",
        header.path.display(),
        info.name,
        supported.join(", ")
    )))
}
