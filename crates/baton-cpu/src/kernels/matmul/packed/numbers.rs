//! Turns the stored scales and offsets of a panel into f32, with the bits that [`baton_quant::Row`] gives them.

use baton_quant::{Offsets, Scales};
use bytemuck::cast;

use super::layout::{Layout, Place, UNIT_OUTPUTS, read};
use crate::lanes::{LANES, Lanes, line_of, operand};

/// Reads the stored numbers of `P` panels, starting at byte `$start` of the unit. `$line` converts one panel's
/// bytes to f32.
macro_rules! widen {
    ($lanes:ident, $unit:ident, $start:expr, |$bytes:ident: $size:literal| $line:expr) => {{
        let all = &$unit[$start..][..P * $size];
        let mut vectors = [$lanes.splat(0.0); P];
        for (panel, vector) in vectors.iter_mut().enumerate() {
            let $bytes = read::<$size>(all, panel);
            *vector = $lanes.load(&$line);
        }
        vectors
    }};
}

/// The scales and offsets of one group of inputs, for `P` panels.
#[derive(Clone, Copy)]
pub(super) struct ScalesAndOffsets<L: Lanes, const P: usize> {
    pub(super) scales: [L::Vector; P],
    pub(super) offsets: [L::Vector; P],
}

impl<L: Lanes, const P: usize> ScalesAndOffsets<L, P> {
    /// Reads the scales and offsets for the block at `place` in `unit`. `panel` is the first panel to read, 0 or 1.
    #[inline(always)]
    pub(super) fn read(lanes: L, layout: &Layout, unit: &[u8], place: Place, panel: usize) -> Self {
        let kind = layout.encoding.scales;
        let first = panel * LANES;
        let scales = with_factors(lanes, kind, unit, place, first);
        let offsets = match layout.encoding.offsets {
            Offsets::None => [lanes.splat(0.0); P],
            Offsets::ZeroPoints => {
                let start = place.numbers + UNIT_OUTPUTS * layout.scale_bytes + first;
                let negated =
                    widen!(lanes, unit, start, |bytes: 16| line_of(*bytes, |byte| -widen_int8(byte)));
                times(lanes, negated, scales)
            }
            Offsets::Stored => with_factors(lanes, kind, unit, place, UNIT_OUTPUTS + first),
        };
        Self { scales, offsets }
    }
}

/// Reads sixteen of a block's numbers for each panel, from number `first` on, and multiplies them by their factors
/// if they have any.
#[inline(always)]
fn with_factors<L: Lanes, const P: usize>(
    lanes: L,
    kind: Scales,
    unit: &[u8],
    place: Place,
    first: usize,
) -> [L::Vector; P] {
    let [one_byte, two_bytes, four_bytes] =
        [place.numbers + first, place.numbers + 2 * first, place.numbers + 4 * first];
    let numbers = match kind {
        Scales::F32 => return widen!(lanes, unit, four_bytes, |bytes: 64| cast(*bytes)),
        Scales::F16 => {
            return widen!(lanes, unit, two_bytes, |bytes: 32| lanes.to_line(lanes.widen_f16(bytes)));
        }
        Scales::Bf16 => {
            return widen!(lanes, unit, two_bytes, |bytes: 32| line_of(cast(*bytes), operand::widen));
        }
        Scales::Exponent => return widen!(lanes, unit, one_byte, |bytes: 16| line_of(*bytes, widen_exponent)),
        Scales::Fp8 => widen!(lanes, unit, one_byte, |bytes: 16| line_of(*bytes, widen_fp8)),
        Scales::Int8 => widen!(lanes, unit, one_byte, |bytes: 16| line_of(*bytes, widen_int8)),
    };
    times(lanes, numbers, widen!(lanes, unit, place.factors + 4 * first, |bytes: 64| cast(*bytes)))
}

#[inline(always)]
fn times<L: Lanes, const P: usize>(lanes: L, mut a: [L::Vector; P], b: [L::Vector; P]) -> [L::Vector; P] {
    for (a, b) in a.iter_mut().zip(b) {
        *a = lanes.mul(*a, b);
    }
    a
}

#[inline(always)]
fn widen_int8(byte: u8) -> f32 {
    f32::from(byte.cast_signed())
}

#[inline(always)]
fn widen_exponent(byte: u8) -> f32 {
    f32::from_bits(u32::from(byte) << 23)
}

/// The value of an E4M3 byte that is not NaN, without a branch.
#[inline(always)]
pub(super) fn widen_fp8(byte: u8) -> f32 {
    let as_normal = f32::from_bits((u32::from(byte & 0x7f) << 20) + (120 << 23));
    // `as_denormal` is the right value for a denormal, and only for a denormal is it below `as_normal`. So the
    // smaller of the two is always right.
    let as_denormal = 2.0 * as_normal - 1.0 / 64.0;
    let size = if as_denormal < as_normal { as_denormal } else { as_normal };
    f32::from_bits(size.to_bits() | u32::from(byte & 0x80) << 24)
}
