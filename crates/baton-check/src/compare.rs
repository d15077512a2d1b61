//! Compares two matrices, and names the first value that differs.

use crate::{Outcome, ensure};

/// A value may be off by this fraction of the sum of its row's root mean square and half its own magnitude. Rounding
/// one kernel's inputs and outputs to bf16 takes up to about half of that allowance.
pub(crate) const KERNEL_TOLERANCE: f32 = 0.06;
/// The factor by which a tolerance grows where a device rounds to 8 bits instead of bf16.
pub(crate) const INT8_TOLERANCE_FACTOR: f32 = 3.0;

/// Fails unless the rows of `width` values in `found` have the bits of those in `expected`.
pub fn require_same_bits(found: &[f32], expected: &[f32], width: usize) -> Outcome {
    ensure!(found.len() == expected.len(), "there are {} values, not {}", found.len(), expected.len());
    match found.iter().zip(expected).position(|(found, expected)| found.to_bits() != expected.to_bits()) {
        Some(index) => Err(describe(found, expected, width, index).into()),
        None => Ok(()),
    }
}

/// Fails unless `found` equals `expected` up to one kernel's rounding. Returns the largest error, measured like
/// [`KERNEL_TOLERANCE`].
pub fn require_close(found: &[f32], expected: &[f32], width: usize) -> Outcome<f32> {
    require_within(KERNEL_TOLERANCE, found, expected, width)
}

pub(crate) fn require_within(tolerance: f32, found: &[f32], expected: &[f32], width: usize) -> Outcome<f32> {
    ensure!(found.len() == expected.len(), "there are {} values, not {}", found.len(), expected.len());
    let mut largest = 0f32;
    for (row, wanted) in expected.chunks(width).enumerate() {
        let size = (wanted.iter().map(|value| value * value).sum::<f32>() / width as f32).sqrt();
        for (index, wanted) in (row * width..).zip(wanted) {
            let error = (found[index] - wanted).abs();
            let scale = size + wanted.abs() / 2.0;
            ensure!(error <= tolerance * scale, "{}", describe(found, expected, width, index));
            largest = largest.max(error / scale);
        }
    }
    Ok(largest)
}

/// A short digest of the bits of `values`, to compare with a recorded one.
pub fn digest_bits(values: &[f32]) -> String {
    let bytes: Vec<u8> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
    digest(&bytes)
}

pub(crate) fn digest(bytes: &[u8]) -> String {
    blake3::hash(bytes).to_hex()[..16].to_owned()
}

fn describe(found: &[f32], expected: &[f32], width: usize, index: usize) -> String {
    let rows = expected.len() / width;
    let row = index / width;
    let column = index % width;
    format!("row {row}, column {column} of {rows} × {width} is {:?}, not {:?}", found[index], expected[index])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_difference_is_named_and_a_nan_is_one() {
        let expected = [1.0, -1.0, 1.0, 0.0];
        let message = |outcome: Outcome<_>| outcome.unwrap_err().to_string();
        assert!((0.006..0.007).contains(&require_close(&[1.01, -1.0, 1.0, 0.0], &expected, 2).unwrap()));
        assert_eq!(
            message(require_close(&[1.0, -1.0, 1.1, 9.0], &expected, 2).map(drop)),
            "row 1, column 0 of 2 × 2 is 1.1, not 1.0"
        );
        assert!(
            message(require_close(&[1.0, f32::NAN, 1.0, 0.0], &expected, 2).map(drop)).contains("is NaN")
        );
        assert!(message(require_same_bits(&[1.0, -1.0, 1.0, -0.0], &expected, 4)).contains("column 3"));
        assert!(message(require_same_bits(&[1.0], &expected, 4)).contains("1 values, not 4"));
    }
}
