//! The tensors that the headers of safetensors files list, checked against the config without reading any weights.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use baton_core::ModelKind;
use candle_core::DType;
use safetensors::Dtype;
use safetensors::tensor::Metadata;

use super::entry::TensorEntry;
use super::quantized::{Mismatch, QuantizedTensor, is_calibration};
use crate::ModelError;
use crate::config::Config;
use crate::decoder::{EMBEDDING, HEAD};
use crate::layers::ExpertLayout;
use crate::program::TensorPart;

/// The start of a safetensors file.
pub(crate) struct Header {
    pub(super) tensors: Metadata,
    /// Where the tensors' data starts in the file.
    pub(super) data_offset: u64,
}

impl Header {
    /// `None` unless `start`, the first bytes of a file, holds a whole and valid header.
    pub(crate) fn parse(start: &[u8]) -> Option<Self> {
        let (length, rest) = start.split_first_chunk()?;
        let json = rest.get(..u64::from_le_bytes(*length).try_into().ok()?)?;
        Some(Self { tensors: serde_json::from_slice(json).ok()?, data_offset: 8 + json.len() as u64 })
    }
}

/// All tensors of a checkpoint, by their names in the program.
#[derive(Default)]
pub(crate) struct TensorTable {
    folder: PathBuf,
    paths: Vec<PathBuf>,
    entries: BTreeMap<String, TensorEntry>,
    /// The quantized weights, by their names in the program. Filled by [`Self::check`].
    pub(super) quantized: BTreeMap<String, QuantizedTensor>,
    /// Stored biases of quantized layers that have no bias in the program. GPTQ's tools write these, filled with zeros.
    zero_biases: BTreeSet<String>,
}

impl TensorTable {
    pub(crate) fn new(folder: &Path) -> Self {
        Self { folder: folder.to_owned(), ..Self::default() }
    }

    /// Adds the tensors of the folder's file `file_name`.
    pub(crate) fn add(
        &mut self,
        file_name: &str,
        header: &Header,
        config: &Config,
    ) -> Result<(), ModelError> {
        let path = self.folder.join(file_name);
        for (stored_name, info) in header.tensors.tensors() {
            // Older exports store RoPE's frequencies, which transformers too takes from the config.
            if stored_name.ends_with("rotary_emb.inv_freq") {
                continue;
            }
            let name = config.tensor_name(&stored_name);
            let offset = header.data_offset.saturating_add(info.data_offsets.0 as u64);
            let dtype = info.dtype;
            let dimensions = info.shape.clone();
            let entry = TensorEntry { stored_name, file: self.paths.len(), offset, dtype, dimensions };
            if let Some(duplicate) = self.entries.insert(name, entry) {
                return Err(ModelError::corrupt(&path, format!("it repeats {}", duplicate.stored_name)));
            }
        }
        self.paths.push(path);
        Ok(())
    }

    /// Checks that the files hold the tensors that `config` calls for, and no others except those that are safe to
    /// ignore. Returns the names of the ignored tensors.
    ///
    /// It also corrects `config` from the tensors: the layout of the experts, a missing output head, and tying. A tied
    /// model may store either its head or its embedding. If it stores both, it is untied.
    pub(crate) fn check(&mut self, config: &mut Config) -> Result<Vec<String>, ModelError> {
        let has_module = |weight: &str| self.entries.keys().any(|name| name.starts_with(module_of(weight)));
        let has_head = has_module(HEAD);
        if config.is_encoder() || (has_module(EMBEDDING) && has_head) {
            config.tied = false;
        }
        if config.tied
            && let Some(head) = self.entries.remove(HEAD)
        {
            self.entries.insert(EMBEDDING.to_owned(), head);
        }
        if config.expert_layout == ExpertLayout::Separate
            && self.entries.keys().any(|name| name.contains(".experts.down_proj"))
        {
            config.expert_layout = ExpertLayout::Stacked;
        }
        // A decoder that was trained to embed is often saved without its output head.
        if config.embedding.is_some() && config.kind == ModelKind::Generator && !config.tied && !has_head {
            config.kind = ModelKind::Embedder;
        }
        let program = config.program()?;
        let other_parts = config.other_parts()?;
        let parts = || program.parts().chain(&other_parts);
        parts().try_for_each(|part| self.check_part(part, config))?;
        let mut used: BTreeSet<&String> = parts().map(|part| &part.name).collect();
        used.extend(self.quantized.values().flat_map(|tensor| &tensor.members));
        let biases = self.quantized.keys().map(|weight| format!("{}bias", module_of(weight)));
        self.zero_biases =
            biases.filter(|bias| self.entries.contains_key(bias) && !used.contains(bias)).collect();

        let unused = || self.entries.iter().filter(|(name, _)| !used.contains(name));
        let is_ignorable = |name: &str| {
            config.is_ignorable(name)
                || self.zero_biases.contains(name)
                || (!config.formats.is_empty() && is_calibration(name))
        };
        match unused().find(|(name, _)| !is_ignorable(name)) {
            None => Ok(unused().map(|(_, entry)| entry.stored_name.clone()).collect()),
            Some((_, entry)) => Err(self.unused(entry)),
        }
    }

    pub(super) fn has(&self, part: &TensorPart) -> bool {
        self.entries.contains_key(&part.name)
    }

    /// The stored biases that the program does not use. The caller must check that they are all zeros.
    pub(super) fn zero_biases(&self) -> impl Iterator<Item = &TensorEntry> {
        self.zero_biases.iter().map(|name| &self.entries[name])
    }

    /// The error for a tensor that would change the model's results, but is not in its program.
    pub(super) fn unused(&self, entry: &TensorEntry) -> ModelError {
        ModelError::Unsupported(format!(
            "{} holds {}, which the model in config.json does not use, so Baton would compute another model than \
             the one trained; choose a checkpoint without it",
            self.paths[entry.file].display(),
            entry.stored_name
        ))
    }

    fn check_part(&mut self, part: &TensorPart, config: &Config) -> Result<(), ModelError> {
        let quantized = QuantizedTensor::find(part, &self.entries, &config.formats).map_err(
            |Mismatch { file, problem }| {
                ModelError::file(
                    &self.paths[file],
                    format!("{problem}; use the config that came with these weights"),
                )
            },
        )?;
        if let Some(tensor) = quantized {
            self.quantized.insert(part.name.clone(), tensor);
            return Ok(());
        }
        let entry = self.entry(part)?;
        self.dtype(entry)?;
        if entry.dimensions == part.dimensions {
            return Ok(());
        }
        let problem = format!(
            "holds {} with the shape {:?}, but config.json makes it {:?}; use the config that came with these \
             weights",
            entry.stored_name, entry.dimensions, part.dimensions
        );
        Err(ModelError::file(&self.paths[entry.file], problem))
    }

    /// `None` unless both are stored.
    pub(super) fn embedding_and_head(&self) -> Option<[&TensorEntry; 2]> {
        Some([self.entries.get(EMBEDDING)?, self.entries.get(HEAD)?])
    }

    pub(super) fn entry(&self, part: &TensorPart) -> Result<&TensorEntry, ModelError> {
        self.entries.get(&part.name).ok_or_else(|| {
            let prefix = if part.name == HEAD { "" } else { "model." };
            let problem = format!(
                "has no tensor {prefix}{} in its weights, though config.json calls for it; choose a whole \
                 checkpoint, with the config that came with it",
                part.name
            );
            ModelError::file(&self.folder, problem)
        })
    }

    pub(super) fn dtype(&self, entry: &TensorEntry) -> Result<DType, ModelError> {
        match entry.dtype {
            Dtype::BF16 => Ok(DType::BF16),
            Dtype::F16 => Ok(DType::F16),
            Dtype::F32 => Ok(DType::F32),
            other => Err(ModelError::Unsupported(format!(
                "{} holds {} as {other}, which Baton does not support unless config.json names its quantization; \
                 choose the model's bf16, f16 or f32 release",
                self.paths[entry.file].display(),
                entry.stored_name
            ))),
        }
    }
}

/// The start of the names of all tensors of a weight's module, with its dot.
fn module_of(weight: &str) -> &str {
    weight.strip_suffix("weight").unwrap_or(weight)
}
