//! The start-up check's products with quantized weights, one for each of [`Encoding::SAMPLES`].

use baton_check::require_same_bits;
use baton_core::{NoiseKey, TokenId};
use baton_engine::DeviceError;
use baton_model::Program;
use baton_quant::{Codes, Encoding, Packed};

use super::Result;
use crate::kernels::matmul::{self, Matrix, PackedMatrix, RowOrder};
use crate::kernels::start_threads;
use crate::lanes::{Kernels, with_lanes};
use crate::memory::Arena;

const OUTPUTS: usize = 32;
/// The rows of inputs: a whole tile, and one row more.
const ROWS: usize = 5;
/// The lengths of a row. With 48, an odd multiple of 16, every encoding uses blocks of 16 inputs. Both lengths fit
/// the scratch space that is sized for the check's model.
const WIDTHS: [usize; 2] = [160, 48];

/// Returns the results of all products, which have a spread of about 1. Fails unless a row has the same bits alone
/// as among other rows.
pub(super) fn products(kernels: Kernels, program: &Program) -> Result<Vec<f32>> {
    let threads = &mut start_threads(1, program)?;
    let arena = &mut Arena::default();
    let mut all = Vec::new();
    for (encoding, inputs) in
        Encoding::SAMPLES.into_iter().flat_map(|sample| WIDTHS.map(|width| (sample, width)))
    {
        let bytes = weights(encoding, inputs);
        let order = encoding.random_order(inputs, 1);
        let source = Packed { encoding, inputs, bytes: &bytes, order: &order };
        let input = |index: usize| 3.0 * (NoiseKey(2).uniform(TokenId(index as u32)) - 0.5);
        let rows: Vec<f32> = (0..ROWS * inputs).map(input).collect();
        with_lanes!(kernels, |lanes| {
            let matrix = Matrix::Packed(PackedMatrix::pack(lanes, threads, arena, source, RowOrder::Plain)?);
            let together = matmul::products(lanes, threads, &matrix, &rows)?;
            let alone = matmul::products(lanes, threads, &matrix, &rows[..inputs])?;
            require_same_bits(&alone, &together[..OUTPUTS], OUTPUTS).map_err(|error| {
                DeviceError(format!("a row's neighbours changed its product with {encoding}: {error}"))
            })?;
            all.extend(together);
        });
    }
    Ok(all)
}

fn weights(encoding: Encoding, inputs: usize) -> Vec<u8> {
    let mut bytes = vec![0; OUTPUTS * encoding.row_bytes(inputs)];
    encoding.fill_random(inputs, (inputs as f32).sqrt().recip(), 1, &mut bytes);
    // In GGUF only Q6_K has this encoding, so the codes are narrowed to six bits as its codes are.
    if encoding.codes == Codes::Int8 && encoding.group == 16 {
        for row in bytes.chunks_exact_mut(encoding.row_bytes(inputs)) {
            for code in encoding.row_mut(inputs, row).codes {
                *code = (code.cast_signed() >> 2).cast_unsigned();
            }
        }
    }
    bytes
}
