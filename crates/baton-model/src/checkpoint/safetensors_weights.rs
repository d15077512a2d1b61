//! Weights in safetensors files.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use baton_quant::Encoding;
use candle_core::{Tensor, WithDType};
use half::bf16;
use half::slice::HalfBitsSliceExt;
use safetensors::Dtype;
use safetensors::tensor::Metadata;

use super::entry::TensorEntry;
use super::finite::first_not_finite;
use super::table::{Header, TensorTable};
use super::weights::{WeightFile, Weights};
use crate::config::Config;
use crate::program::TensorPart;
use crate::{ModelError, files};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// How many values are converted or compared at a time.
const CHUNK: usize = 1 << 16;

impl WeightFile {
    fn header(&self) -> Result<Header, ModelError> {
        let mut first = [0; 8];
        self.require_bytes(8)?;
        self.read(0, &mut first)?;
        let length = u64::from_le_bytes(first);
        if files::LFS_POINTER.as_bytes().starts_with(&first) {
            return Err(files::lfs_pointer(&self.path));
        } else if length > MAX_HEADER_BYTES {
            return Err(ModelError::corrupt(&self.path, "it does not start as a safetensors file does"));
        }
        self.require_bytes(8 + length)?;
        let mut header = vec![0; length as usize];
        self.read(8, &mut header)?;
        let table: Metadata =
            serde_json::from_slice(&header).map_err(|error| ModelError::corrupt(&self.path, error))?;
        let end = (8 + length).saturating_add(table.data_len() as u64);
        self.require_bytes(end)?;
        if self.bytes > end {
            return Err(ModelError::corrupt(
                &self.path,
                format!("it has {} bytes too many", self.bytes - end),
            ));
        }
        Ok(Header { tensors: table, data_offset: 8 + length })
    }
}

pub(super) struct SafetensorsWeights {
    files: Vec<WeightFile>,
    table: TensorTable,
}

impl SafetensorsWeights {
    /// Checks the files against `config`, and unties its head from its embedding if they are stored and differ.
    pub(super) fn open(folder: &Path, config: &mut Config) -> Result<Self, ModelError> {
        if !files::has_safetensors(|name| files::is_listed(&folder.join(name))) {
            let problem = format!(
                "has neither {} nor {}; Baton reads weights only as safetensors",
                files::WEIGHTS,
                files::WEIGHTS_INDEX
            );
            return Err(ModelError::file(folder, problem));
        }
        let mut weights = Self { files: Vec::new(), table: TensorTable::new(folder) };
        for name in files::weight_files(folder)? {
            let file = WeightFile::open(folder.join(&name))?;
            weights.table.add(&name, &file.header()?, config)?;
            weights.files.push(file);
        }
        // Fine-tuning tools often drop the image encoder's weights, but copy its config files.
        if config.tower.as_ref().is_some_and(|tower| !weights.table.has(&tower.positions())) {
            config.tower = None;
            tracing::warn!(
                "{} has no weights for its image encoder, so it serves only text",
                folder.display()
            );
        }
        let was_tied = config.tied;
        let ignored = weights.table.check(config)?;
        if let Some(first) = ignored.first() {
            tracing::info!(
                "passing over {} tensors that generating text does not use, such as {first}",
                ignored.len()
            );
        }
        weights.table.zero_biases().try_for_each(|bias| weights.require_zeros(bias))?;
        // Comparing the two tensors reads both of them, so it comes after the cheap checks.
        if was_tied && let Some([embedding, head]) = weights.table.embedding_and_head() {
            config.tied = weights.are_equal(embedding, head)?;
        }
        Ok(weights)
    }

    fn require_zeros(&self, entry: &TensorEntry) -> Result<(), ModelError> {
        let mut values = vec![0f32; entry.length()];
        self.convert(entry, 0, &mut values)?;
        if values.iter().all(|&value| value == 0.0) { Ok(()) } else { Err(self.table.unused(entry)) }
    }

    fn are_equal(&self, a: &TensorEntry, b: &TensorEntry) -> Result<bool, ModelError> {
        if (a.dtype, &a.dimensions) != (b.dtype, &b.dimensions) {
            return Ok(false);
        }
        let length = a.length();
        for start in (0..length).step_by(CHUNK) {
            let values = start..length.min(start + CHUNK);
            if self.bytes(a, values.clone())? != self.bytes(b, values)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The error for `value`, which was loaded at `index` of the part.
    fn not_finite(&self, entry: &TensorEntry, part: &TensorPart, index: usize, value: f32) -> ModelError {
        let mut rest = part.place(index);
        let mut place = part.dimensions.clone();
        for length in place.iter_mut().rev() {
            (*length, rest) = (rest % *length, rest / *length);
        }
        let problem = format!(
            "holds a weight that loads as {value}, at {place:?} of {}; download the model again, or choose a \
             checkpoint whose weights are all finite",
            entry.stored_name
        );
        ModelError::file(&self.files[entry.file].path, problem)
    }

    /// Fills `into` with the tensor's values from number `first` on, from whichever type they are stored in.
    fn convert<T: WithDType>(
        &self,
        entry: &TensorEntry,
        first: usize,
        into: &mut [T],
    ) -> Result<(), ModelError> {
        let dtype = self.table.dtype(entry)?;
        for (first, chunk) in (first..).step_by(CHUNK).zip(into.chunks_mut(CHUNK)) {
            let bytes = self.bytes(entry, first..first + chunk.len())?;
            let values = Tensor::from_raw_buffer(&bytes, dtype, &[chunk.len()], &candle_core::Device::Cpu)
                .and_then(|stored| stored.to_dtype(T::DTYPE)?.to_vec1())
                .map_err(|error| ModelError::corrupt(&self.files[entry.file].path, error))?;
            chunk.copy_from_slice(&values);
        }
        Ok(())
    }

    fn bytes(&self, entry: &TensorEntry, values: Range<usize>) -> Result<Vec<u8>, ModelError> {
        let size = self.table.dtype(entry)?.size_in_bytes();
        entry.read(&self.files, values.start * size..values.end * size)
    }
}

impl Weights for SafetensorsWeights {
    fn files(&self) -> &[WeightFile] {
        &self.files
    }

    fn encodings(&self) -> BTreeMap<String, Encoding> {
        self.table.quantized.iter().map(|(name, tensor)| (name.clone(), tensor.encoding)).collect()
    }

    fn read_bf16(&self, part: &TensorPart, into: &mut [u16]) -> Result<(), ModelError> {
        let entry = self.table.entry(part)?;
        read_part(part, into, |first, run| {
            if entry.dtype == Dtype::BF16 {
                self.files[entry.file].read(entry.offset + 2 * first as u64, bytemuck::cast_slice_mut(run))
            } else {
                self.convert::<bf16>(entry, first, run.reinterpret_cast_mut())
            }
        })?;
        match first_not_finite(into) {
            None => Ok(()),
            Some(index) => Err(self.not_finite(entry, part, index, bf16::from_bits(into[index]).to_f32())),
        }
    }

    fn read_f32(&self, part: &TensorPart, into: &mut [f32]) -> Result<(), ModelError> {
        let entry = self.table.entry(part)?;
        read_part(part, into, |first, run| self.convert(entry, first, run))?;
        match into.iter().position(|value| !value.is_finite()) {
            None => Ok(()),
            Some(index) => Err(self.not_finite(entry, part, index, into[index])),
        }
    }

    fn read_packed(&self, part: &TensorPart, into: &mut [u8]) -> Result<(), ModelError> {
        self.table.quantized[&part.name].read(&self.files, part, into)
    }

    fn column_order(&self, part: &TensorPart) -> Result<Vec<u32>, ModelError> {
        self.table.quantized[&part.name].column_order(&self.files)
    }
}

/// Fills `into` with the part's values. `read` fills a slice with consecutive values of the tensor, from a given index
/// on.
fn read_part<T: Copy + Default>(
    part: &TensorPart,
    into: &mut [T],
    read: impl Fn(usize, &mut [T]) -> Result<(), ModelError>,
) -> Result<(), ModelError> {
    if part.is_contiguous() {
        return read(part.place(0), into);
    }
    let span = part.span();
    let mut stored = vec![T::default(); span.len()];
    read(span.start, &mut stored)?;
    part.pick(&stored, span.start, into);
    Ok(())
}
