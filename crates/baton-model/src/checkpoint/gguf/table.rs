//! Finds each of a program's tensors in the GGUF files, without reading any weights.

use std::collections::BTreeMap;
use std::path::Path;

use baton_quant::Encoding;

use super::config::{Architecture, DRAFT_LAYERS, ROPE_FACTORS};
use super::names::{Place, StoredName};
use super::order::Orders;
use super::tensors::{Storage, Tensor, Tensors, split_layer};
use crate::ModelError;
use crate::config::Config;
use crate::program::TensorPart;

/// Where and how one of a program's tensors is stored.
pub(super) struct GgufEntry {
    pub(super) tensor: Tensor,
    /// Where the first row starts in the file. `tensor` may hold more than this entry, such as all experts of a layer.
    pub(super) start: u64,
    /// The size of a stored row. Each value of a vector counts as a row.
    pub(super) row_bytes: usize,
    pub(super) orders: Orders,
    /// Turns a stored value back into the value that transformers has.
    pub(super) restore: UndoConversion,
}

/// Undoes arithmetic that the converter did on a vector.
#[derive(Clone, Copy)]
pub(super) enum UndoConversion {
    Subtract(f32),
    /// A file has −exp(x) in the place of x.
    LogOfNegated,
}

impl UndoConversion {
    fn of(architecture: &Architecture, module: &str) -> Self {
        match module {
            "ssm_a" => Self::LogOfNegated,
            // The family's norm adds this offset again.
            _ if module.ends_with("norm") && module != "ssm_norm" => Self::Subtract(architecture.norm_offset),
            _ => Self::Subtract(0.0),
        }
    }

    pub(super) fn apply(self, stored: f32) -> f32 {
        match self {
            Self::Subtract(offset) => stored - offset,
            // `libm` gives the same bits on every worker.
            Self::LogOfNegated => libm::logf(-stored),
        }
    }
}

/// A whole tensor of the program, and where GGUF stores it.
struct ProgramTensor {
    whole: TensorPart,
    stored: StoredName,
}

/// An entry for each of the program's tensors, by its name in the program.
pub(super) struct GgufTable(pub(super) BTreeMap<String, GgufEntry>);

impl GgufTable {
    /// Checks that `tensors`, which are those of the model at `path`, are the ones that `config` calls for.
    pub(super) fn new(
        path: &Path,
        architecture: &Architecture,
        config: &Config,
        tensors: &Tensors,
    ) -> Result<Self, ModelError> {
        // What each stored tensor holds, in the order of its rows.
        let mut contents: BTreeMap<String, BTreeMap<Place, ProgramTensor>> = BTreeMap::new();
        for part in config.program()?.parts() {
            let stored = StoredName::of(&part.name, architecture, tensors);
            let members = contents.entry(stored.tensor.clone()).or_default();
            members.insert(stored.place, ProgramTensor { whole: part.tensor(), stored });
        }
        let layers = config.layer_types.len();
        let draft_layers = layers..layers + config.keys.get(DRAFT_LAYERS)?.unwrap_or(0);
        let is_ignorable = |name: &str| {
            name == ROPE_FACTORS || split_layer(name).is_some_and(|(layer, _)| draft_layers.contains(&layer))
        };
        if let Some(name) = tensors.keys().find(|name| !contents.contains_key(*name) && !is_ignorable(name)) {
            return Err(ModelError::Unsupported(format!(
                "{} holds {name}, which Baton does not know as a part of this {} model; choose a file without it",
                path.display(),
                architecture.name
            )));
        }

        let mut entries = BTreeMap::new();
        for (name, members) in contents {
            let Some(tensor) = tensors.get(&name) else {
                return Err(ModelError::corrupt(path, format!("it has no tensor {name}")));
            };
            let members: Vec<ProgramTensor> = members.into_values().collect();
            check_shape(path, tensor, &joint_shape(&members))?;
            let mut start = tensor.bytes.start;
            for ProgramTensor { whole, stored } in members {
                let row_bytes = row_bytes(path, tensor, &whole)?;
                let entry = GgufEntry {
                    tensor: tensor.clone(),
                    start,
                    row_bytes: row_bytes as usize,
                    orders: Orders::of(architecture, config, &stored.module, &whole)?,
                    restore: UndoConversion::of(architecture, &stored.module),
                };
                start += whole.rows.len() as u64 * row_bytes;
                entries.insert(whole.name, entry);
            }
        }
        Ok(Self(entries))
    }

    /// The encodings of the quantized tensors.
    pub(super) fn encodings(&self) -> BTreeMap<String, Encoding> {
        let encoding = |(name, entry): (&String, &GgufEntry)| match entry.tensor.storage {
            Storage::Blocks(blocks) => {
                let reordered = entry.orders.columns.is_some();
                Some((name.clone(), Encoding { reordered, ..blocks.encoding() }))
            }
            Storage::Floats(_) => None,
        };
        self.0.iter().filter_map(encoding).collect()
    }
}

/// The shape of the stored tensor that holds all `members`.
fn joint_shape(members: &[ProgramTensor]) -> Vec<usize> {
    let mut shape = members[0].whole.dimensions.clone();
    match members[0].stored.place {
        Place::Expert(_) => shape.insert(0, members.len()),
        Place::Rows(_) => shape[0] = members.iter().map(|member| member.whole.rows.len()).sum(),
    }
    shape
}

fn check_shape(path: &Path, tensor: &Tensor, shape: &[usize]) -> Result<(), ModelError> {
    // llama.cpp adds and drops dimensions of 1, and splits the first dimension of some tensors by head or group.
    let wanted: Vec<u64> = shape.iter().map(|&length| length as u64).filter(|&length| length != 1).collect();
    let mut stored: Vec<u64> = tensor.dimensions.iter().copied().filter(|&length| length != 1).collect();
    if stored.len() > wanted.len().max(1) {
        let groups = stored.remove(0);
        stored[0] = stored[0].saturating_mul(groups);
    }
    if stored == wanted {
        return Ok(());
    }
    let Tensor { name, dimensions, .. } = tensor;
    Err(ModelError::corrupt(
        path,
        format!("{name} has the shape {dimensions:?}, but its metadata makes it {shape:?}"),
    ))
}

fn row_bytes(path: &Path, tensor: &Tensor, part: &TensorPart) -> Result<u64, ModelError> {
    tensor.storage.bytes(part.row_length as u64).ok_or_else(|| {
        ModelError::Unsupported(format!(
            "{} holds {} quantized, which Baton supports only for matrices; choose another file",
            path.display(),
            tensor.name
        ))
    })
}
