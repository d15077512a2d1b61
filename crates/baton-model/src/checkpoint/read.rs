//! Reads the values of a part: as they are stored, quantized on the way, or random.

use baton_quant::{Encoding, Packed, Scheme};
use half::bf16;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};

use super::{Checkpoint, random};
use crate::ModelError;
use crate::program::TensorPart;

/// About how many weights are held in bf16 while they wait to be quantized.
const QUANTIZED_AT_ONCE: usize = 1 << 24;

impl Checkpoint {
    /// Fills `into` with the bits of the part's values as bf16.
    pub(crate) fn read_bf16(&self, part: &TensorPart, into: &mut [u16]) -> Result<(), ModelError> {
        match (&self.0.weights, self.0.encodings.stored(part)) {
            (Some(_), Some(encoding)) => self.unpack(part, encoding, into)?,
            (Some(weights), None) => weights.read_bf16(part, into)?,
            (None, _) => random::fill(part, into),
        }
        Ok(())
    }

    /// Rounds a part of a quantized tensor to bf16, for an operation that cannot take it packed.
    fn unpack(&self, part: &TensorPart, encoding: Encoding, into: &mut [u16]) -> Result<(), ModelError> {
        // Only whole rows can be unpacked, so take the rows of the tensor that the part's values lie in.
        let whole = part.tensor();
        let span = part.span();
        let rows = span.start / whole.row_length..span.end.div_ceil(whole.row_length);
        let tensor = TensorPart { rows, ..whole };
        let mut bytes = vec![0; tensor.rows.len() * encoding.row_bytes(tensor.row_length)];
        self.read_packed(&tensor, encoding, &mut bytes)?;
        let order = self.column_order(&tensor, encoding)?;
        let values = Packed { encoding, inputs: tensor.row_length, bytes: &bytes, order: &order }.unpack();
        let mut bits = vec![0; values.len()];
        bits.reinterpret_cast_mut::<bf16>().convert_from_f32_slice(&values);
        part.pick(&bits, tensor.rows.start * tensor.row_length, into);
        Ok(())
    }

    /// Fills `into` with the part's values.
    pub(crate) fn read_f32(&self, part: &TensorPart, into: &mut [f32]) -> Result<(), ModelError> {
        let Some(weights) = &self.0.weights else {
            let mut bits = vec![0; into.len()];
            random::fill(part, &mut bits);
            bits.reinterpret_cast::<bf16>().convert_to_f32_slice(into);
            return Ok(());
        };
        weights.read_f32(part, into)
    }

    /// Fills `into` with the part's rows in `encoding`, which is that of its matrix.
    pub(crate) fn read_packed(
        &self,
        part: &TensorPart,
        encoding: Encoding,
        into: &mut [u8],
    ) -> Result<(), ModelError> {
        let Some(weights) = &self.0.weights else {
            random::fill_packed(part, encoding, into);
            return Ok(());
        };
        if let Some(scheme) = self.0.encodings.scheme(encoding) {
            return self.quantize(part, scheme, into);
        }
        weights.read_packed(part, into)?;
        match (Packed { encoding, inputs: part.row_length, bytes: into, order: &[] }).first_not_finite() {
            None => Ok(()),
            Some(row) => Err(ModelError::Unsupported(format!(
                "the checkpoint holds a code or a scale that is not finite, in row {} of {}; download the model \
                 again, or choose a checkpoint whose weights are all finite",
                part.rows.start + row,
                part.name
            ))),
        }
    }

    /// The [`Packed::order`] of a matrix that is made of `part`.
    pub(crate) fn column_order(&self, part: &TensorPart, encoding: Encoding) -> Result<Vec<u32>, ModelError> {
        match &self.0.weights {
            Some(weights) if encoding.reordered => weights.column_order(part),
            _ => Ok(encoding.random_order(part.row_length, random::seed(part))),
        }
    }

    fn quantize(&self, part: &TensorPart, scheme: Scheme, into: &mut [u8]) -> Result<(), ModelError> {
        let row_bytes = scheme.encoding().row_bytes(part.row_length);
        let rows_at_once = QUANTIZED_AT_ONCE.div_ceil(part.row_length);
        let starts = part.rows.clone().step_by(rows_at_once);
        for (start, into) in starts.zip(into.chunks_mut(rows_at_once * row_bytes)) {
            let rows = TensorPart { rows: start..start + into.len() / row_bytes, ..part.clone() };
            let mut bits = vec![0; rows.len()];
            self.read_bf16(&rows, &mut bits)?;
            scheme.quantize(bits.reinterpret_cast(), part.row_length, into);
        }
        Ok(())
    }
}
