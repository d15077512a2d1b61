//! Finds NaN and infinite weights as they are loaded.

/// The exponent's bits in a bf16, which are all set in a NaN and in an infinity.
const EXPONENT: u16 = 0x7f80;
/// Multiplying by this repeats a `u16` in all eight lanes of a `u128`.
const EACH: u128 = u128::MAX / 0xffff;

/// The index of the first value that is not finite, among the bits of bf16 values.
pub(super) fn first_not_finite(values: &[u16]) -> Option<usize> {
    let is_not_finite = |bits: &u16| bits & EXPONENT == EXPONENT;
    // Every weight passes through here, so eight are tested at once, also in a build that is not optimised.
    let (head, words, tail) = bytemuck::pod_align_to::<u16, u128>(values);
    let mut carries = 0;
    for word in words {
        // Adding one to an exponent carries into the sign's place only if all its bits are set.
        carries |= (word & const { EXPONENT as u128 * EACH }).wrapping_add(const { 0x80 * EACH });
    }
    let has_any = carries & (0x8000 * EACH) != 0 || head.iter().chain(tail).any(is_not_finite);
    if has_any { values.iter().position(is_not_finite) } else { None }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_value_is_judged_as_the_plain_test_judges_it_wherever_it_stands() {
        for bits in 0..=u16::MAX {
            let mut values = [half::bf16::MIN.to_bits(); 29];
            let place = usize::from(bits) % 29;
            values[place] = bits;
            let expected = (!half::bf16::from_bits(bits).is_finite()).then_some(place);
            assert_eq!(first_not_finite(&values), expected, "{bits:#x}");
        }
    }
}
