//! Turns the stored scales and offsets of a panel into f32, with the bits that [`baton_quant::Row`] gives them.

use baton_quant::{Offsets, Scales};
use bytemuck::cast;

use super::layout::{Layout, Place, UNIT_OUTPUTS, bytes_at};
use crate::lanes::{LANES, Lanes, line_of, operand};

/// Those of one group, for sixteen outputs.
#[derive(Clone, Copy)]
pub(super) struct Numbers<L: Lanes> {
    pub(super) scales: L::Vector,
    pub(super) offsets: L::Vector,
}

impl<L: Lanes> Numbers<L> {
    /// Those for the block at `place`, in the first or second `panel` of `unit`.
    #[inline(always)]
    pub(super) fn read(lanes: L, layout: &Layout, unit: &[u8], place: Place, panel: usize) -> Self {
        let kind = layout.encoding.scales;
        let first = panel * LANES;
        let scales = with_factors(lanes, kind, unit, place, first);
        let offsets = match layout.encoding.offsets {
            Offsets::None => lanes.splat(0.0),
            Offsets::ZeroPoints => {
                let zeros = signed_bytes(lanes, unit, place.numbers + UNIT_OUTPUTS * kind.bytes() + first);
                lanes.mul(lanes.xor(zeros, lanes.splat(-0.0)), scales)
            }
            Offsets::Stored => with_factors(lanes, kind, unit, place, UNIT_OUTPUTS + first),
        };
        Self { scales, offsets }
    }
}

/// Sixteen of a block's numbers, from number `first` on.
#[inline(always)]
fn with_factors<L: Lanes>(lanes: L, kind: Scales, unit: &[u8], place: Place, first: usize) -> L::Vector {
    let (numbers, factors) = (place.numbers, place.factors + 4 * first);
    match kind {
        Scales::F32 => floats(lanes, unit, numbers + 4 * first),
        Scales::F16 => lanes.widen_f16(bytes_at(unit, numbers + 2 * first)),
        Scales::Bf16 => {
            let halves: [u16; LANES] = cast(*bytes_at::<32>(unit, numbers + 2 * first));
            lanes.load(&line_of(halves, operand::widen))
        }
        Scales::Exponent => {
            let bytes = *bytes_at(unit, numbers + first);
            lanes.load(&line_of(bytes, |byte| f32::from_bits(u32::from(byte) << 23)))
        }
        Scales::Fp8 => {
            let values = lanes.load(&line_of(*bytes_at(unit, numbers + first), widen_fp8));
            lanes.mul(values, floats(lanes, unit, factors))
        }
        Scales::Int8 => lanes.mul(signed_bytes(lanes, unit, numbers + first), floats(lanes, unit, factors)),
    }
}

#[inline(always)]
pub(super) fn floats<L: Lanes>(lanes: L, bytes: &[u8], start: usize) -> L::Vector {
    lanes.load(&cast(*bytes_at::<64>(bytes, start)))
}

#[inline(always)]
fn signed_bytes<L: Lanes>(lanes: L, bytes: &[u8], start: usize) -> L::Vector {
    lanes.load(&line_of(*bytes_at(bytes, start), |byte| f32::from(byte.cast_signed())))
}

/// The value of an E4M3 byte that is not NaN, without a branch.
#[inline(always)]
pub(super) fn widen_fp8(byte: u8) -> f32 {
    let as_normal = f32::from_bits((u32::from(byte & 0x7f) << 20) + (120 << 23));
    // This is the lesser of the two for just those bytes whose exponent is zero.
    let as_denormal = 2.0 * as_normal - 1.0 / 64.0;
    let size = if as_denormal < as_normal { as_denormal } else { as_normal };
    f32::from_bits(size.to_bits() | u32::from(byte & 0x80) << 24)
}
