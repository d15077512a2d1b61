//! bf16 weights in 12 bits, without loss.
//!
//! The high byte of a bf16 is its sign and the top seven bits of its exponent. In nearly all weights of a matrix,
//! those seven bits have one of eight neighbouring values. So a four-bit *code* can stand for the high byte. The
//! few weights that no code stands for are stored apart, as *patches*.

use std::array::from_fn;

use bytemuck::{Pod, Zeroable};

use super::operand;

/// The weights in a block: two vectors of sixteen pairs.
pub(crate) const BLOCK_WEIGHTS: usize = 64;

/// The high byte that each code stands for.
pub(crate) type CodeTable = [u8; 16];

/// 64 weights in the 12-bit code. They are ordered so that interleaving low and high bytes, which SIMD does within
/// each 128 bits, gives the two vectors.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct CodedBlock {
    /// The low byte of each weight.
    pub(crate) low: [u8; BLOCK_WEIGHTS],
    /// The low halves of these bytes belong to the first 32 weights, and the high halves to the rest.
    pub(crate) codes: [u8; BLOCK_WEIGHTS / 2],
}

impl CodedBlock {
    /// Where weight `index` of the two vectors stands in a block.
    const fn place(index: usize) -> usize {
        index % 32 / 8 * 16 + index / 32 * 8 + index % 8
    }

    /// Weight `index` of the two vectors, before any patch.
    pub(crate) fn weight(&self, table: &CodeTable, index: usize) -> u16 {
        let place = Self::place(index);
        let code = (self.codes[place % 32] >> (place / 32 * 4)) & 15;
        u16::from_le_bytes([self.low[place], table[usize::from(code)]])
    }
}

/// A weight that no code stands for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Patch {
    /// The block that holds the weight, counted from the start of its panel.
    pub(crate) block: u32,
    pub(crate) index: u16,
    pub(crate) bits: u16,
}

impl Patch {
    /// Follows each panel's patches, so that a reader needs no other test for their end.
    pub(crate) const END: Self = Self { block: u32::MAX, index: 0, bits: 0 };
}

/// The code of one matrix. It covers eight consecutive magnitudes of the high byte, and this is the lowest of them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Code(u8);

impl Code {
    /// Chooses the code that covers most of a sample of `weights`. Returns `None` if so many weights would need
    /// patches that the code would save nothing.
    pub(crate) fn fit(weights: &[u16]) -> Option<Self> {
        const RUNS: usize = 1024;
        const WEIGHTS_PER_PATCH: u32 = 800;
        let mut counts = [0u32; 128];
        for weight in
            weights.chunks(BLOCK_WEIGHTS).step_by((weights.len() / BLOCK_WEIGHTS / RUNS) | 1).flatten()
        {
            counts[usize::from(operand::of_weight(*weight) >> 8) & 127] += 1;
        }
        let (covered, lowest) = counts.windows(8).map(|window| window.iter().sum::<u32>()).zip(0..).max()?;
        let sampled: u32 = counts.iter().sum();
        (sampled - covered <= sampled / WEIGHTS_PER_PATCH).then_some(Self(lowest))
    }

    pub(crate) fn table(self) -> CodeTable {
        from_fn(|code| (self.0 + (code as u8 & 7)) | (code as u8 & 8) << 4)
    }

    /// Encodes block number `block` of a panel, and adds its patches to `patches`.
    #[inline(always)]
    pub(crate) fn encode(
        self,
        weights: &[u16; BLOCK_WEIGHTS],
        block: usize,
        patches: &mut Vec<Patch>,
    ) -> CodedBlock {
        let magnitude = |weight: u16| ((weight >> 8) as u8 & 127).wrapping_sub(self.0);
        let mut placed = [0u16; BLOCK_WEIGHTS];
        for start in (0..BLOCK_WEIGHTS).step_by(8) {
            placed[CodedBlock::place(start)..][..8].copy_from_slice(&weights[start..][..8]);
        }
        let mut encoded = CodedBlock::zeroed();
        let mut codes = [0u8; BLOCK_WEIGHTS];
        let mut magnitude_bits = 0;
        for (place, &weight) in placed.iter().enumerate() {
            encoded.low[place] = weight as u8;
            codes[place] = (magnitude(weight) & 7) | ((weight >> 12) as u8 & 8);
            magnitude_bits |= magnitude(weight);
        }
        for (place, pair) in encoded.codes.iter_mut().enumerate() {
            *pair = codes[place] | codes[place + 32] << 4;
        }
        if magnitude_bits > 7 {
            let outliers = weights.iter().zip(0..).filter(|(weight, _)| magnitude(**weight) > 7);
            patches.extend(outliers.map(|(&bits, index)| Patch { block: block as u32, index, bits }));
        }
        encoded
    }
}
