use half::bf16;

use super::*;

fn packed(encoding: Encoding, inputs: usize, bytes: &[u8]) -> Packed<'_> {
    Packed { encoding, inputs, bytes, order: &[] }
}

fn root_mean_square(values: impl ExactSizeIterator<Item = f32>) -> f32 {
    let count = values.len() as f32;
    (values.map(|value| value * value).sum::<f32>() / count).sqrt()
}

/// Bell-shaped, as trained weights are.
fn weights(count: usize) -> Vec<bf16> {
    let encoding = Encoding::new(Codes::Int8, Encoding::WHOLE_ROW, Scales::F32);
    let mut bytes = vec![0; encoding.row_bytes(4 * count)];
    encoding.fill_random(4 * count, 0.01, 7, &mut bytes);
    packed(encoding, 4 * count, &bytes)
        .unpack()
        .chunks(4)
        .map(|run| bf16::from_f32(run.iter().sum()))
        .collect()
}

#[test]
fn made_up_rows_are_finite_and_of_the_size_asked_for_and_zero_bytes_are_zero_weights() {
    for encoding in Encoding::SAMPLES {
        let mut bytes = vec![0; 40 * encoding.row_bytes(304)];
        assert!(packed(encoding, 304, &bytes).unpack().iter().all(|&weight| weight == 0.0), "{encoding}");
        encoding.fill_random(304, 0.05, 1, &mut bytes);
        let matrix = packed(encoding, 304, &bytes);
        assert_eq!(matrix.first_not_finite(), None, "{encoding}");
        let size = root_mean_square(matrix.unpack().into_iter());
        assert!((0.04..0.07).contains(&size), "{encoding}: {size}");
    }
}

#[test]
fn each_scheme_is_as_close_as_its_bits_allow_at_any_width() {
    for (scheme, bound) in [(Scheme::Int8, 0.005), (Scheme::Int4, 0.08), (Scheme::Fp8, 0.028)] {
        for inputs in [16, 208, 576, 960] {
            let mut weights = weights(30 * inputs);
            weights[..inputs].fill(bf16::ZERO);
            let mut bytes = vec![0; 30 * scheme.encoding().row_bytes(inputs)];
            scheme.quantize(&weights, inputs, &mut bytes);
            let found = packed(scheme.encoding(), inputs, &bytes).unpack();
            let error = root_mean_square(found.iter().zip(&weights).map(|(a, b)| a - b.to_f32()));
            let share = error / root_mean_square(weights.iter().map(|weight| weight.to_f32()));
            assert!(share < bound, "{scheme:?} at {inputs}: {share}");
            assert!(found[..inputs].iter().all(|&weight| weight == 0.0));
        }
    }
}

/// A revision names only the scheme, so its bytes must be the same on every machine and in every release.
#[test]
fn each_scheme_gives_its_golden_bytes() {
    let digest = |scheme: Scheme| {
        let mut bytes = vec![0; 20 * scheme.encoding().row_bytes(208)];
        scheme.quantize(&weights(20 * 208), 208, &mut bytes);
        bytes.iter().fold(0u32, |digest, &byte| digest.wrapping_mul(31).wrapping_add(byte.into()))
    };
    assert_eq!([Scheme::Int8, Scheme::Int4, Scheme::Fp8].map(digest), [860419096, 2160046259, 764626549]);
}

#[test]
fn a_nan_code_or_an_infinite_scale_is_found_in_its_row() {
    let encoding = Scheme::Fp8.encoding();
    let size = encoding.row_bytes(32);
    let mut bytes = vec![0; 3 * size];
    encoding.row_mut(32, &mut bytes[2 * size..]).codes[31] = 0xff;
    assert_eq!(packed(encoding, 32, &bytes).first_not_finite(), Some(2));
    encoding.row_mut(32, &mut bytes[size..]).scales.copy_from_slice(&f32::INFINITY.to_le_bytes());
    assert_eq!(packed(encoding, 32, &bytes).first_not_finite(), Some(1));
}

#[test]
fn an_int8_head_is_within_half_a_step_and_needs_no_code_above_127() {
    for head in weights(64 * 200).chunks(64) {
        let exact: Vec<f32> = head.iter().map(|value| value.to_f32() * 37.3).collect();
        let largest = exact.iter().fold(0f32, |largest, value| largest.max(value.abs()));
        let scale = KvEncoding::int8_scale(largest).to_f32();
        assert!((125.9..=127.0).contains(&(largest / scale)));
        let mut rounded = exact.clone();
        KvEncoding::round_to_int8(&mut rounded);
        assert!(rounded.iter().zip(&exact).all(|(a, b)| (a - b).abs() <= 0.501 * scale));
    }
}
