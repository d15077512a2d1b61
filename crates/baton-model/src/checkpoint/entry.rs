//! One tensor of a safetensors file.

use std::ops::Range;

use safetensors::Dtype;

use super::weights::WeightFile;
use crate::ModelError;

/// Where and how one tensor is stored.
#[derive(Clone)]
pub(super) struct TensorEntry {
    /// The name in the file, including any `model.`. Errors use this name.
    pub(super) stored_name: String,
    /// The index of its file, in the order in which the files were added.
    pub(super) file: usize,
    pub(super) offset: u64,
    pub(super) dtype: Dtype,
    pub(super) dimensions: Vec<usize>,
}

impl TensorEntry {
    /// The number of its values.
    pub(super) fn length(&self) -> usize {
        self.dimensions.iter().product()
    }

    pub(super) fn read(&self, files: &[WeightFile], bytes: Range<usize>) -> Result<Vec<u8>, ModelError> {
        let mut found = vec![0; bytes.len()];
        files[self.file].read(self.offset + bytes.start as u64, &mut found)?;
        Ok(found)
    }
}
