//! Checks the matmuls with quantized weights on rows that are longer than those of the narrow probes that start-up
//! runs.

use std::sync::Arc;

use baton_check::{Finding, Outcome, SeededRng, require_close, require_same_bits};
use baton_quant::{Encoding, Packed};
use half::bf16;

use super::products_on_host;
use crate::Result;
use crate::arguments::{PackedMatMul, PackedProduct};
use crate::driver::{Address, Buffer, Gpu};
use crate::kernels::Kernels;
use crate::packed::{PackedKernel, PackedMatrix, PackedShape};

/// With this many inputs, a slice has more chunks than a kernel has pipeline stages, the last chunk is short, and
/// the last slice is empty.
const INPUTS: usize = 33 * 128 + 48;
/// The outputs and the rows both end partway through a block.
const OUTPUTS: usize = 48;
const ROWS: usize = 10;

/// The narrowest kernel must agree with the host, and the others must give its bits.
pub(super) fn check(gpu: &Arc<Gpu>, kernels: &Kernels, encoding: Encoding) -> Result<Vec<Finding>> {
    let kernels = kernels.for_packed(encoding);
    // These kernels never see the order of the columns.
    let shape =
        PackedShape { encoding: Encoding { reordered: false, ..encoding }, outputs: OUTPUTS, inputs: INPUTS };
    let mut bytes = vec![0; OUTPUTS * encoding.row_bytes(INPUTS)];
    encoding.fill_random(INPUTS, 1.0, 0, &mut bytes);
    let matrix = Packed { encoding: shape.encoding, inputs: INPUTS, bytes: &bytes, order: &[] };
    let rows: Vec<bf16> =
        SeededRng::new(3).floats(ROWS * INPUTS, 1.0).into_iter().map(bf16::from_f32).collect();

    let weights = Buffer::holding(gpu, &shape.arrange(matrix))?;
    let inputs = Buffer::holding(gpu, &rows)?;
    let multiply = |kernel: PackedKernel| {
        let results = Buffer::<f32>::zeroed(gpu, ROWS * OUTPUTS)?;
        let product = PackedProduct {
            matrix: PackedMatrix { start: weights.address(), shape }.into(),
            biases: Address::NULL,
            inputs: inputs.address(),
            results: results.address(),
        };
        let arguments = PackedMatMul::dense([product], ROWS, kernel.rows());
        kernels.multiply(kernel, arguments.tile_count as usize, arguments)?;
        results.to_vec(0..results.len())
    };
    let finding = |kernel: PackedKernel, outcome: Outcome<String>| {
        Finding::new(format!("{} ({encoding})", kernel.name().to_string_lossy()), outcome)
    };

    let narrow = multiply(PackedKernel::Narrow)?;
    let error = require_close(&narrow, &products_on_host(&matrix.unpack(), &rows, INPUTS), OUTPUTS);
    let accuracy = error.map(|error| format!("rows of {INPUTS}, within {:.2}%", 100.0 * error));
    let mut findings = vec![finding(PackedKernel::Narrow, accuracy)];
    for &kernel in &kernels.available()[1..] {
        let same_bits = require_same_bits(&multiply(kernel)?, &narrow, OUTPUTS);
        findings.push(finding(kernel, same_bits.map(|()| "the bits of packed_narrow".into())));
    }
    Ok(findings)
}
