use baton_model::Checkpoint;
use half::bf16;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::*;
use crate::kernels::start_threads;
use crate::lanes::portable::Portable;
use crate::lanes::{Kernels, operand, with_lanes};
use crate::memory::Arena;

fn threads(count: usize) -> Threads {
    start_threads(count, Checkpoint::self_test().program()).unwrap()
}

fn pack(threads: &mut Threads, values: &[bf16], inputs: usize, may_code: bool) -> Matrix {
    let source = HostMatrix { values, inputs, order: RowOrder::Plain };
    Matrix::Bf16(Bf16Matrix::pack(Portable, threads, &mut Arena::default(), source, may_code).unwrap())
}

fn is_coded(matrix: &Matrix) -> bool {
    matches!(matrix, Matrix::Bf16(matrix) if matrix.is_coded())
}

/// Values that the code suits, with a few that need patches: the first, the last, and two in one block.
fn weights(rng: &mut StdRng, count: usize) -> Vec<bf16> {
    let mut values: Vec<f32> =
        (0..count).map(|_| rng.random_range(0.01..1.0) * [1.0, -1.0][rng.random_range(0..2)]).collect();
    let strays = [
        (0, 3e4),
        (count - 1, -2e4),
        (count / 2, 0.0),
        (count / 2 + 1, 1e-9),
        (rng.random_range(0..count), 9e3),
    ];
    for (index, value) in strays.into_iter().take(count / 1000) {
        values[index] = value;
    }
    values.into_iter().map(bf16::from_f32).collect()
}

fn product(kernels: Kernels, threads: &mut Threads, matrix: &Matrix, rows: &[f32]) -> Vec<f32> {
    with_lanes!(kernels, |lanes| products(lanes, threads, matrix, rows)).unwrap()
}

#[test]
fn products_are_right_and_have_the_same_bits_however_they_are_computed() {
    let mut rng = StdRng::seed_from_u64(1);
    let mut alone = threads(1);
    let mut several = threads(3);
    for (outputs, inputs, rows) in [(1, 16, 7), (100, 208, 13), (160, 400, 11), (33, 192, 200)] {
        let values = weights(&mut rng, outputs * inputs);
        let [plain, coded] = [false, true].map(|may_code| pack(&mut several, &values, inputs, may_code));
        assert!(is_coded(&coded) && !is_coded(&plain));
        let all: Vec<f32> =
            (0..rows * inputs).map(|_| bf16::from_f32(rng.random_range(-1.0..1.0)).to_f32()).collect();
        for kernels in Kernels::under_test() {
            let whole = product(kernels, &mut alone, &plain, &all);
            for (index, actual) in whole.iter().enumerate() {
                let terms =
                    all[index / outputs * inputs..][..inputs].iter().zip(&values[index % outputs * inputs..]);
                let terms = terms.map(|(input, weight)| f64::from(*input) * weight.to_f64());
                let error = f64::from(*actual) - terms.clone().sum::<f64>();
                assert!(
                    error.abs() <= 1e-5 * terms.map(f64::abs).sum::<f64>(),
                    "{kernels:?}: off by {error}"
                );
            }
            for (count, matrix) in (1..=7).chain([rows]).flat_map(|count| [(count, &plain), (count, &coded)])
            {
                let part = product(kernels, &mut several, matrix, &all[(rows - count) * inputs..]);
                assert!(
                    part == whole[(rows - count) * outputs..],
                    "{kernels:?}: {count} rows of {outputs} × {inputs}"
                );
            }
        }
    }
}

#[test]
fn every_set_gives_the_same_products_even_where_they_would_be_denormal() {
    let mut rng = StdRng::seed_from_u64(4);
    let mut threads = threads(1);
    let (outputs, inputs) = (32, 48);
    for round in 0..200 {
        let mut values = |count: usize| -> Vec<f32> {
            let lowest = [-8, -58, -66, -100, -135][rng.random_range(0..5)];
            (0..count)
                .map(|_| libm::scalbnf(rng.random_range(-2.0..2.0), lowest + rng.random_range(0..8)))
                .collect()
        };
        let weights: Vec<bf16> = values(outputs * inputs).into_iter().map(bf16::from_f32).collect();
        let rows = values([1, 7, WIDE_ROWS][round % 3] * inputs);
        let matrix = pack(&mut threads, &weights, inputs, round % 2 == 0);
        let mut bits = |kernels| -> Vec<u32> {
            product(kernels, &mut threads, &matrix, &rows).into_iter().map(f32::to_bits).collect()
        };
        let portable = bits(Kernels::Portable(Portable));
        for kernels in Kernels::under_test() {
            assert!(bits(kernels) == portable, "{kernels:?}, round {round}");
        }
    }
}

#[test]
fn every_bit_pattern_survives_packing_but_the_tiniest_become_zero() {
    let mut threads = threads(2);
    let inputs = 4096;
    // The sample that chooses the code takes every 65th block, which leaves room to hide the others.
    let mut values = vec![bf16::ONE; 1024 * inputs];
    let unsampled = (0..values.len()).filter(|index| matches!(index / 64 % 65, 1 | 2));
    for (index, bits) in unsampled.zip(0..=u16::MAX) {
        values[index] = bf16::from_bits(bits);
    }
    for may_code in [false, true] {
        let matrix = pack(&mut threads, &values, inputs, may_code);
        let mut row = vec![0.0; inputs];
        assert_eq!(is_coded(&matrix), may_code);
        for (output, expected) in values.chunks(inputs).enumerate() {
            matrix.read_row(Portable, output, &mut row);
            for (read, weight) in row.iter().zip(expected) {
                let is_tiny = weight.to_f32().abs() < operand::LEAST;
                let kept = if is_tiny { bf16::ZERO.copysign(*weight) } else { *weight };
                assert_eq!(read.to_bits(), u32::from(kept.to_bits()) << 16);
            }
        }
    }
}

#[test]
fn the_code_saves_a_quarter_and_is_not_used_where_it_does_not_suit() {
    let mut rng = StdRng::seed_from_u64(2);
    let mut threads = threads(1);
    let mut values = weights(&mut rng, 64 * 512);
    assert!(pack(&mut threads, &values, 512, true).bytes() < size_of_val(&values[..]) * 76 / 100);
    values.iter_mut().step_by(2).for_each(|pruned| *pruned = bf16::ZERO);
    assert_eq!(pack(&mut threads, &values, 512, true).bytes(), size_of_val(&values[..]));
}
