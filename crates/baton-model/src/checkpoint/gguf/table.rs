//! Finds each tensor of a program among those of the files, with no weights read.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use baton_quant::Encoding;

use super::architectures::{Architecture, StoredName};
use super::config::ROPE_FACTORS;
use super::tensors::{Storage, Tensor, Tensors};
use crate::ModelError;
use crate::config::Config;
use crate::program::Part;

/// Where one of a program's tensors is stored.
pub(super) struct Entry {
    pub(super) tensor: Tensor,
    /// Where its first row starts in the file. It may be one of several experts in `tensor`.
    pub(super) start: u64,
    /// The size of a stored row. Each value of a vector counts as a row.
    pub(super) row_bytes: usize,
    /// The size of a head, if its rows are stored in [pairs](Architecture::pairs_rows).
    pub(super) paired_head: Option<usize>,
    /// What has been added to each value.
    pub(super) offset: f32,
}

/// By the names in the program's parts.
pub(super) struct Table(pub(super) BTreeMap<String, Entry>);

impl Table {
    /// Checks that `tensors`, which are those of the model at `path`, are the ones that `config` calls for.
    pub(super) fn new(
        path: &Path,
        architecture: &Architecture,
        config: &Config,
        tensors: &Tensors,
    ) -> Result<Self, ModelError> {
        let program = config.program()?;
        let wanted: Vec<(&Part, StoredName)> =
            program.parts().map(|part| (part, architecture.stored_name(&part.name))).collect();
        let used: BTreeSet<&str> = wanted.iter().map(|(_, stored)| stored.tensor.as_str()).collect();
        if let Some(name) = tensors.keys().find(|name| *name != ROPE_FACTORS && !used.contains(name.as_str()))
        {
            return Err(ModelError::Unsupported(format!(
                "{} holds {name}, which Baton does not know as a part of this {} model; choose a file without it",
                path.display(),
                architecture.name
            )));
        }
        let experts = wanted.iter().filter_map(|(_, stored)| stored.expert).max().map_or(0, |last| last + 1);
        let head_size = config.attention_layers[0].shape.head_size;
        let mut entries = BTreeMap::new();
        for (part, stored) in wanted {
            let Some(tensor) = tensors.get(&stored.tensor) else {
                return Err(ModelError::corrupt(path, format!("it has no tensor {}", stored.tensor)));
            };
            let stack = stored.expert.map(|_| experts);
            let shape: Vec<usize> = stack.into_iter().chain(part.dimensions.iter().copied()).collect();
            check_shape(path, tensor, &shape)?;
            let row_bytes = row_bytes(path, tensor, part)?;
            let entry = Entry {
                tensor: tensor.clone(),
                start: tensor.bytes.start
                    + stored.expert.unwrap_or(0) as u64 * part.dimensions[0] as u64 * row_bytes,
                row_bytes: row_bytes as usize,
                paired_head: stored.has_paired_rows.then_some(head_size),
                offset: stored.offset,
            };
            entries.insert(part.name.clone(), entry);
        }
        Ok(Self(entries))
    }

    /// Those of the quantized tensors.
    pub(super) fn encodings(&self) -> BTreeMap<String, Encoding> {
        let encoding = |(name, entry): (&String, &Entry)| match entry.tensor.storage {
            Storage::Blocks(blocks) => Some((name.clone(), blocks.encoding())),
            Storage::Floats(_) => None,
        };
        self.0.iter().filter_map(encoding).collect()
    }
}

fn check_shape(path: &Path, tensor: &Tensor, shape: &[usize]) -> Result<(), ModelError> {
    // llama.cpp leaves out leading dimensions of 1.
    let stored = tensor.dimensions.iter().copied().skip_while(|&length| length == 1);
    if stored.eq(shape.iter().map(|&length| length as u64).skip_while(|&length| length == 1)) {
        return Ok(());
    }
    let Tensor { name, dimensions, .. } = tensor;
    Err(ModelError::corrupt(
        path,
        format!("{name} has the shape {dimensions:?}, but its metadata makes it {shape:?}"),
    ))
}

fn row_bytes(path: &Path, tensor: &Tensor, part: &Part) -> Result<u64, ModelError> {
    tensor.storage.bytes(part.row_length as u64).ok_or_else(|| {
        ModelError::Unsupported(format!(
            "{} holds {} quantized, which Baton supports only for matrices; choose another file",
            path.display(),
            tensor.name
        ))
    })
}
