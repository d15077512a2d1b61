use baton_model::Checkpoint;
use baton_quant::{Codes, Encoding, Offsets, Packed, Scales};
use half::bf16;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::codes::CodeForm;
use super::{BAND_ROWS, PackedMatrix};
use crate::kernels::matmul::{Matrix, RowOrder, products};
use crate::kernels::{Threads, start_threads};
use crate::lanes::{Kernels, with_lanes};
use crate::memory::Arena;

const WIDEST: usize = 544;

fn threads(count: usize) -> Threads {
    let mut program = Checkpoint::self_test().program().clone();
    program.matrices[0].inputs = WIDEST;
    start_threads(count, &program).unwrap()
}

/// The samples, and combinations that no reader gives yet.
fn encodings() -> Vec<Encoding> {
    let with = |offsets, encoding| Encoding { offsets, ..encoding };
    let mut all = Encoding::SAMPLES.to_vec();
    all.extend([
        with(Offsets::Stored, Encoding::new(Codes::Fp8, 32, Scales::Fp8)),
        with(Offsets::ZeroPoints, Encoding::new(Codes::UINT4, 16, Scales::Int8)),
        with(Offsets::Stored, Encoding::new(Codes::FP4, 96, Scales::Exponent)),
        Encoding { reordered: true, ..Encoding::new(Codes::Fp8, 64, Scales::F16) },
    ]);
    all
}

struct Weights {
    encoding: Encoding,
    inputs: usize,
    bytes: Vec<u8>,
    order: Vec<u32>,
}

impl Weights {
    fn random(encoding: Encoding, outputs: usize, inputs: usize) -> Self {
        let mut bytes = vec![0; outputs * encoding.row_bytes(inputs)];
        encoding.fill_random(inputs, 0.1, 1, &mut bytes);
        Self { encoding, inputs, bytes, order: encoding.random_order(inputs, 2) }
    }

    fn map_codes(mut self, change: impl Fn(usize, u8) -> u8) -> Self {
        for (output, row) in self.bytes.chunks_mut(self.encoding.row_bytes(self.inputs)).enumerate() {
            for code in self.encoding.row_mut(self.inputs, row).codes {
                *code = change(output, *code);
            }
        }
        self
    }

    fn packed(&self) -> Packed<'_> {
        Packed { encoding: self.encoding, inputs: self.inputs, bytes: &self.bytes, order: &self.order }
    }

    /// The matrix for every kernel set, and for every dot product that the set has.
    fn in_every_form(&self, threads: &mut Threads) -> Vec<(Kernels, Matrix)> {
        let source = self.packed();
        let arena = &mut Arena::default();
        let mut all = Vec::new();
        for kernels in Kernels::under_test() {
            for form in with_lanes!(kernels, |lanes| CodeForm::options(lanes, &source)) {
                let matrix = PackedMatrix::pack_as(form, threads, arena, source, RowOrder::Plain).unwrap();
                all.push((kernels, Matrix::Packed(matrix)));
            }
        }
        all
    }

    /// Checks that every form gives the same bits for all of `rows` and for the last few, and returns them.
    fn products(&self, threads: &mut Threads, rows: &[f32]) -> Vec<f32> {
        let count = rows.len() / self.inputs;
        let outputs = self.packed().outputs();
        let mut expected = None;
        for (kernels, matrix) in self.in_every_form(threads) {
            for last in [count, 1, count.min(6)] {
                let rows = &rows[(count - last) * self.inputs..];
                let found = with_lanes!(kernels, |lanes| products(lanes, threads, &matrix, rows)).unwrap();
                let expected = &expected.get_or_insert_with(|| found.clone())[(count - last) * outputs..];
                assert!(same_bits(&found, expected), "{}, {kernels:?}, {last} rows", self.encoding);
            }
        }
        expected.unwrap()
    }

    /// Each input may be off by `error`, and the arithmetic by a little.
    fn assert_right(&self, threads: &mut Threads, rows: &[f32], error: f64) {
        let weights = self.packed().unpack();
        let mut found = self.products(threads, rows).into_iter();
        for row in rows.chunks(self.inputs) {
            for weights in weights.chunks(self.inputs) {
                let exact: f64 = row.iter().zip(weights).map(|(a, b)| f64::from(*a) * f64::from(*b)).sum();
                let length = weights.iter().map(|weight| f64::from(*weight).powi(2)).sum::<f64>().sqrt();
                let found = f64::from(found.next().unwrap());
                // Rounding errors are independent, and this is over five standard deviations of their sum.
                let tolerance = (3.0 * error + 1e-4) * length + 1e-7;
                assert!((found - exact).abs() <= tolerance, "{}: {found}", self.encoding);
            }
        }
    }
}

fn same_bits(a: &[f32], b: &[f32]) -> bool {
    let same = |(a, b): (&f32, &f32)| a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan();
    a.len() == b.len() && a.iter().zip(b).all(same)
}

fn random_rows(count: usize) -> Vec<f32> {
    let mut rng = StdRng::seed_from_u64(3);
    (0..count).map(|_| bf16::from_f32(rng.random_range(-1.0..1.0)).to_f32()).collect()
}

#[test]
fn products_are_right_and_have_the_same_bits_however_they_are_computed() {
    let threads = &mut threads(2);
    for encoding in encodings() {
        let error = if encoding.codes == Codes::Fp8 { 0.0 } else { 0.5 / 127.0 };
        for (outputs, inputs, rows) in [(1, 16, 3), (70, 272, 7), (33, WIDEST, 9), (40, 64, BAND_ROWS + 5)] {
            let weights = Weights::random(encoding, outputs, inputs);
            weights.assert_right(threads, &random_rows(rows * inputs), error);
        }
    }
}

#[test]
fn the_largest_codes_and_inputs_do_not_saturate() {
    let threads = &mut threads(1);
    let rows: Vec<f32> = [1.0, -1.0].into_iter().flat_map(|input| [input; 64]).collect();
    for encoding in encodings().into_iter().filter(|encoding| encoding.codes != Codes::Fp8) {
        let extremes = |output: usize, _| [0x80, 0x7f, 0x00, 0xff, 0x77][output];
        Weights::random(encoding, 5, 64).map_codes(extremes).assert_right(threads, &rows, 0.0);
    }
}

#[test]
fn bytes_that_fit_six_bits_take_only_those() {
    let threads = &mut threads(1);
    for encoding in encodings().into_iter().filter(|encoding| encoding.codes == Codes::Int8) {
        let weights = Weights::random(encoding, 32, 256).map_codes(|_, code| (code as i8 >> 2) as u8);
        weights.assert_right(threads, &random_rows(5 * 256), 0.5 / 127.0);
        assert_reads_back(&weights, threads, weights.bytes.len() - 32 * 256 / 4);
    }
}

#[test]
fn rows_read_back_as_they_unpack_and_take_their_packed_size() {
    let threads = &mut threads(1);
    for (encoding, inputs) in encodings().into_iter().flat_map(|encoding| [(encoding, 48), (encoding, 288)]) {
        let weights = Weights::random(encoding, 64, inputs);
        assert_reads_back(&weights, threads, weights.bytes.len() + 4 * weights.order.len());
    }
}

fn assert_reads_back(weights: &Weights, threads: &mut Threads, bytes: usize) {
    let unpacked = weights.packed().unpack();
    let mut row = vec![0.0; weights.inputs];
    for (kernels, matrix) in weights.in_every_form(threads) {
        assert_eq!(matrix.bytes(), bytes, "{}", weights.encoding);
        for (output, expected) in unpacked.chunks(weights.inputs).enumerate() {
            with_lanes!(kernels, |lanes| matrix.read_row(lanes, output, &mut row));
            assert!(same_bits(&row, expected), "{}, {kernels:?}", weights.encoding);
        }
    }
}

#[test]
fn every_fp8_code_is_widened_exactly() {
    let encoding = Encoding::new(Codes::Fp8, Encoding::WHOLE_ROW, Scales::F32);
    let weights = Weights::random(encoding, 255, 16)
        .map_codes(|output, _| if output == 127 { 0 } else { output as u8 });
    let one_input_each: Vec<f32> = (0..16 * 16).map(|index| f32::from(index % 17 == 0)).collect();
    let expected: Vec<f32> = weights.packed().unpack().into_iter().step_by(16).collect();
    assert_eq!(weights.products(&mut threads(1), &one_input_each), expected.repeat(16));
}

#[test]
fn zeros_and_tiny_values_agree_and_a_nan_spoils_only_its_own_row() {
    let threads = &mut threads(1);
    let (outputs, inputs) = (20, 96);
    let mut rows = random_rows(5 * inputs);
    rows[..inputs].fill(0.0);
    rows[inputs..2 * inputs].iter_mut().for_each(|input| *input *= 1e-16);
    (rows[2 * inputs + 40], rows[3 * inputs + 95]) = (f32::NAN, f32::INFINITY);
    for encoding in encodings() {
        let mut weights = Weights::random(encoding, outputs, inputs);
        // These scales are denormal as f16, and their products with those of the tiny row are as f32.
        for (size, row) in [1e-5, 1e-22].into_iter().zip(weights.bytes.chunks_mut(encoding.row_bytes(inputs)))
        {
            encoding.fill_random(inputs, size, 1, row);
        }
        let found = weights.products(threads, &rows);
        let row = |index: usize| found[index * outputs..][..outputs].iter();
        assert!(row(0).all(|sum| *sum == 0.0), "{encoding}");
        assert!(row(1).chain(row(4)).all(|sum| sum.is_finite()), "{encoding}");
        assert!(row(2).all(|sum| sum.is_nan()) && !row(3).any(|sum| sum.is_finite()), "{encoding}");
    }
}
