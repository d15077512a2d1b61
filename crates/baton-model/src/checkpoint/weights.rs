//! What every kind of weight file gives to a [`Checkpoint`](super::Checkpoint).

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use baton_quant::Encoding;

use crate::ModelError;
use crate::program::TensorPart;

/// Weight files whose tensors have been checked against the program. Tensors are named as in the program.
pub(super) trait Weights: Send + Sync {
    /// The files that the revision digests.
    fn files(&self) -> &[WeightFile];

    /// The encodings of the quantized tensors.
    fn encodings(&self) -> BTreeMap<String, Encoding>;

    /// Fills `into` with the bits of the part's values as bf16, all of which must be finite.
    fn read_bf16(&self, part: &TensorPart, into: &mut [u16]) -> Result<(), ModelError>;

    /// Fills `into` with the part's values, all of which must be finite.
    fn read_f32(&self, part: &TensorPart, into: &mut [f32]) -> Result<(), ModelError>;

    /// Fills `into` with the packed rows of a part of a quantized tensor. The part has at least one row.
    fn read_packed(&self, part: &TensorPart, into: &mut [u8]) -> Result<(), ModelError>;

    /// The [order](baton_quant::Packed::order) of the columns of a tensor whose encoding is reordered.
    fn column_order(&self, _part: &TensorPart) -> Result<Vec<u32>, ModelError> {
        Ok(Vec::new())
    }
}

/// An open file of weights. It is read with `pread` and never mapped, so that its pages do not count as the process's
/// memory, and so that a file that shrinks gives an error instead of a signal.
pub(super) struct WeightFile {
    pub(super) path: PathBuf,
    file: File,
    pub(super) bytes: u64,
}

impl WeightFile {
    pub(super) fn open(path: PathBuf) -> Result<Self, ModelError> {
        let opened = File::open(&path).and_then(|file| Ok((file.metadata()?.len(), file)));
        let (bytes, file) = opened.map_err(|error| ModelError::unreadable(&path, &error))?;
        Ok(Self { path, file, bytes })
    }

    pub(super) fn read(&self, offset: u64, into: &mut [u8]) -> Result<(), ModelError> {
        self.file.read_exact_at(into, offset).map_err(|error| ModelError::unreadable(&self.path, &error))
    }

    pub(super) fn metadata(&self) -> std::io::Result<std::fs::Metadata> {
        self.file.metadata()
    }

    pub(super) fn require_bytes(&self, needed: u64) -> Result<(), ModelError> {
        if self.bytes >= needed {
            return Ok(());
        }
        let problem = format!(
            "is cut off after {} of at least {needed} bytes; delete it and download it again",
            self.bytes
        );
        Err(ModelError::file(&self.path, problem))
    }
}
