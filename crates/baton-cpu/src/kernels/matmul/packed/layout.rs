//! Where the bytes of a unit lie. A unit is two panels, and so 32 outputs.
//!
//! They are stored in the order in which the kernel reads them. Before the codes of each block come the *factors*
//! and the *numbers* that first apply to that block. The numbers are the scales of the 32 outputs, and then their
//! offsets. Factors are second-level scales, which only some encodings have: first the factors of the scales, then
//! those of the offsets.

use baton_quant::{Encoding, Offsets};

use crate::kernels::matmul::UNIT_PANELS;
use crate::lanes::{LANES, prefetch_near};

pub(super) const UNIT_OUTPUTS: usize = UNIT_PANELS * LANES;
/// The prefetch distance, in bytes. Running past the end of a unit is useful, since the next unit follows it.
const PREFETCH_DISTANCE: usize = 4096;

#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub(super) encoding: Encoding,
    pub(super) inputs: usize,
    /// The inputs in a block. All of its weights are in one group.
    pub(super) block: usize,
    /// The number of inputs that share one factor.
    pub(super) factor_inputs: usize,
    /// The size of one stored scale.
    pub(super) scale_bytes: usize,
    factor_bytes: usize,
    number_bytes: usize,
    /// The size of one panel's codes in one block.
    pub(super) code_bytes: usize,
}

/// Where in its unit the bytes for one block start.
#[derive(Clone, Copy, Default)]
pub(super) struct Place {
    /// The block's first input.
    pub(super) column: usize,
    pub(super) factors: usize,
    pub(super) numbers: usize,
    pub(super) codes: usize,
}

impl Layout {
    pub(super) fn new(encoding: Encoding, inputs: usize, block: usize, code_bits: usize) -> Self {
        let scale = encoding.scales.bytes();
        let factor = if encoding.scales.weights_per_factor().is_some() { size_of::<f32>() } else { 0 };
        let (offset, offset_factor) = match encoding.offsets {
            Offsets::None => (0, 0),
            Offsets::ZeroPoints => (1, 0),
            Offsets::Stored => (scale, factor),
        };
        Self {
            encoding,
            inputs,
            block,
            factor_inputs: encoding.scales.weights_per_factor().unwrap_or(Encoding::WHOLE_ROW),
            scale_bytes: scale,
            factor_bytes: UNIT_OUTPUTS * (factor + offset_factor),
            number_bytes: UNIT_OUTPUTS * (scale + offset),
            code_bytes: LANES * block * code_bits / 8,
        }
    }

    pub(super) fn blocks(&self) -> usize {
        self.inputs / self.block
    }

    pub(super) fn unit_bytes(&self) -> usize {
        self.inputs.div_ceil(self.factor_inputs) * self.factor_bytes
            + self.encoding.groups(self.inputs) * self.number_bytes
            + self.blocks() * UNIT_PANELS * self.code_bytes
    }

    /// The places of a unit's blocks, in order.
    #[inline(always)]
    pub(super) fn places(&self) -> Places<'_> {
        Places { layout: self, next: Place::default(), next_factors: 0, next_numbers: 0 }
    }
}

pub(super) struct Places<'a> {
    layout: &'a Layout,
    /// The place of the next block, unless factors or numbers are stored before its codes.
    next: Place,
    /// The inputs at which the next factors and the next numbers begin to apply.
    next_factors: usize,
    next_numbers: usize,
}

impl Iterator for Places<'_> {
    type Item = Place;

    #[inline(always)]
    fn next(&mut self) -> Option<Place> {
        let layout = self.layout;
        let mut place = self.next;
        if place.column == layout.inputs {
            return None;
        }
        if place.column == self.next_factors {
            place.factors = place.codes;
            place.codes += layout.factor_bytes;
            self.next_factors += layout.factor_inputs;
        }
        if place.column == self.next_numbers {
            place.numbers = place.codes;
            place.codes += layout.number_bytes;
            self.next_numbers += layout.encoding.group;
        }
        let codes = place.codes + UNIT_PANELS * layout.code_bytes;
        self.next = Place { column: place.column + layout.block, codes, ..place };
        Some(place)
    }
}

/// Returns item number `index` of `bytes`, where an item is `N` bytes and at most a cache line, and prefetches
/// ahead of it. Every byte of a unit is read through this function, so the prefetches miss no line.
#[inline(always)]
pub(super) fn read<const N: usize>(bytes: &[u8], index: usize) -> &[u8; N] {
    let item = &bytes.as_chunks().0[index];
    prefetch_near(item.as_ptr().wrapping_add(PREFETCH_DISTANCE));
    item
}
