//! A matrix of bf16 weights, packed into panels of sixteen outputs.
//!
//! A panel has one vector for each pair of inputs. Each lane holds the two bf16 weights of one output. Two vectors
//! make a block, which is stored either as plain bf16 or in the [12-bit code](crate::lanes::twelve_bit). Weights
//! that the code cannot hold are stored apart, as *patches*.

use bytemuck::{cast, cast_slice, cast_slice_mut};
use half::bf16;
use half::slice::HalfFloatSliceExt;

use super::{BLOCK_INPUTS, RowOrder, UNIT_PANELS};
use crate::CpuError;
use crate::kernels::Threads;
use crate::lanes::twelve_bit::{BLOCK_WEIGHTS, Code, CodeTable, CodedBlock, Patch};
use crate::lanes::{LANES, Lanes, Line, operand};
use crate::memory::{Arena, Buffer, SharedSlice};

/// A weight matrix before it is packed.
#[derive(Clone, Copy)]
pub(crate) struct HostMatrix<'a> {
    /// A row for each output.
    pub(crate) values: &'a [bf16],
    pub(crate) inputs: usize,
    /// The order in which its panels are to be stored.
    pub(crate) order: RowOrder,
}

pub(crate) struct Bf16Matrix {
    pub(crate) outputs: usize,
    pub(crate) inputs: usize,
    /// The number of panels. The matrix is padded to whole units with copies of its last output.
    pub(super) panels: usize,
    pub(super) blocks: Buffer,
    /// `None` if the blocks are plain bf16.
    coded: Option<Coded>,
}

struct Coded {
    table: CodeTable,
    /// Each panel's patches in order, and then [`Patch::END`].
    patches: Vec<Patch>,
    /// For each panel, the index of its first entry in `patches`.
    first_patches: Vec<usize>,
}

/// The bytes of a block.
pub(super) const fn block_bytes(coded: bool) -> usize {
    if coded { size_of::<CodedBlock>() } else { 2 * BLOCK_WEIGHTS }
}

impl Bf16Matrix {
    /// Packs `source`, in the 12-bit code if `may_code` is set and the weights suit it.
    pub(crate) fn pack<L: Lanes>(
        lanes: L,
        threads: &mut Threads,
        arena: &mut Arena,
        source: HostMatrix<'_>,
        may_code: bool,
    ) -> Result<Self, CpuError> {
        let HostMatrix { values, inputs, order } = source;
        let outputs = values.len() / inputs;
        assert!(inputs.is_multiple_of(LANES) && values.len() == outputs * inputs);
        let values = values.reinterpret_cast();
        let code = if may_code { Code::fit(values) } else { None };
        let panels = outputs.div_ceil(LANES).next_multiple_of(UNIT_PANELS);
        let panel_words = inputs / BLOCK_INPUTS * block_bytes(code.is_some()) / 4;
        let mut blocks = arena.take(panels * panel_words)?;
        let mut patches = vec![Vec::new(); panels];
        let all_blocks = SharedSlice::new(&mut blocks);
        let all_patches = SharedSlice::new(&mut patches);
        threads.run(panels, 2, &|_, claim| {
            for panel in claim {
                let first = order.first_output(panel, outputs);
                let rows =
                    std::array::from_fn(|lane| &values[(first + lane).min(outputs - 1) * inputs..][..inputs]);
                // SAFETY: only this task writes this panel.
                let (to, patches) = unsafe {
                    (all_blocks.part(panel * panel_words, panel_words), all_patches.part(panel, 1))
                };
                lanes.enter(
                    #[inline(always)]
                    || pack_panel(&rows, code, to, &mut patches[0]),
                );
            }
        });
        let coded = code.map(|code| {
            let mut coded = Coded { table: code.table(), patches: Vec::new(), first_patches: Vec::new() };
            for panel in patches {
                coded.first_patches.push(coded.patches.len());
                coded.patches.extend(panel.into_iter().chain([Patch::END]));
            }
            coded
        });
        Ok(Self { outputs, inputs, panels, blocks, coded })
    }

    pub(crate) fn is_coded(&self) -> bool {
        self.coded.is_some()
    }

    /// The memory that the matrix takes. A matmul reads all of it.
    pub(crate) fn bytes(&self) -> usize {
        4 * self.blocks.len() + self.coded.as_ref().map_or(0, |coded| size_of_val(&coded.patches[..]))
    }

    #[inline(always)]
    pub(super) fn panel_bytes(&self) -> usize {
        self.inputs / BLOCK_INPUTS * block_bytes(self.is_coded())
    }

    /// The address at which `panel` starts. The panel may lie past the end, for a prefetch.
    #[inline(always)]
    pub(super) fn panel_start(&self, panel: usize) -> *const u8 {
        self.blocks.as_ptr().cast::<u8>().wrapping_add(panel * self.panel_bytes())
    }

    #[inline(always)]
    pub(super) fn table(&self) -> CodeTable {
        self.coded.as_ref().map_or([0; 16], |coded| coded.table)
    }

    #[inline(always)]
    pub(super) fn patches(&self, panel: usize) -> Patches<'_> {
        Patches(
            self.coded.as_ref().map_or(&[Patch::END], |coded| &coded.patches[coded.first_patches[panel]..]),
        )
    }

    /// Writes the weights of one output to `row`.
    pub(crate) fn read_row(&self, output: usize, row: &mut [f32]) {
        let panel = output / LANES;
        let lane = output % LANES;
        let bytes = &cast_slice::<f32, u8>(&self.blocks)[panel * self.panel_bytes()..][..self.panel_bytes()];
        // The output's four weights in a block: its lane's pair in each of the two vectors.
        let indices = [0, 1, 32, 33].map(|index| index + 2 * lane);
        let table = self.table();
        let mut patches = self.patches(panel);
        let blocks = bytes.chunks_exact(block_bytes(self.is_coded()));
        for (block, (stored, values)) in blocks.zip(row.as_chunks_mut::<BLOCK_INPUTS>().0).enumerate() {
            let mut weights = [0; BLOCK_WEIGHTS];
            for index in indices {
                weights[index] = match self.coded {
                    Some(_) => bytemuck::from_bytes::<CodedBlock>(stored).weight(&table, index),
                    None => cast_slice(stored)[index],
                };
            }
            patches.apply(block, &mut weights);
            *values = indices.map(|index| operand::widen(weights[index]));
        }
    }
}

/// Packs the weights of sixteen outputs into one panel. With a `code`, it appends the panel's patches to `patches`.
#[inline(always)]
pub(super) fn pack_panel(
    rows: &[&[u16]; LANES],
    code: Option<Code>,
    to: &mut [f32],
    patches: &mut Vec<Patch>,
) {
    // Eight pairs of each row are taken at a time, so that the transposition stays in registers.
    for chunk in 0..rows[0].len() / LANES {
        let mut vectors = [[0u32; LANES]; 8];
        for (lane, row) in rows.iter().enumerate() {
            let pairs: [u32; 8] = cast(row.as_chunks::<LANES>().0[chunk]);
            for (vector, pair) in vectors.iter_mut().zip(pairs) {
                vector[lane] = pair;
            }
        }
        for weight in cast_slice_mut(&mut vectors) {
            *weight = operand::of_weight(*weight);
        }
        for (block, weights) in (4 * chunk..).zip(cast_slice::<_, [u16; BLOCK_WEIGHTS]>(&vectors)) {
            match code {
                Some(code) => cast_slice_mut(to)[block] = code.encode(weights, block, patches),
                None => cast_slice_mut(to)[block] = *weights,
            }
        }
    }
}

/// The patches of a panel that a reader has not passed yet.
#[derive(Clone, Copy)]
pub(super) struct Patches<'a>(pub(super) &'a [Patch]);

impl Patches<'_> {
    /// The number of the next block that has a patch, or a number beyond all blocks.
    #[inline(always)]
    pub(super) fn next_block(&self) -> usize {
        self.0[0].block as usize
    }

    #[inline(always)]
    fn apply(&mut self, block: usize, weights: &mut [u16; BLOCK_WEIGHTS]) {
        while self.next_block() == block {
            weights[usize::from(self.0[0].index) % BLOCK_WEIGHTS] = self.0[0].bits;
            self.0 = &self.0[1..];
        }
    }

    /// Applies the patches of block number `block` to its decoded `vectors`. Blocks must be visited in order.
    #[inline(always)]
    pub(super) fn patch_vectors<L: Lanes>(
        &mut self,
        lanes: L,
        block: usize,
        vectors: [L::Vector; 2],
    ) -> [L::Vector; 2] {
        if self.next_block() != block {
            return vectors;
        }
        let mut lines = [lanes.to_line(vectors[0]), lanes.to_line(vectors[1])];
        self.apply(block, bytemuck::cast_mut(&mut lines));
        [lanes.load(&lines[0]), lanes.load(&lines[1])]
    }
}

/// The two vectors of the block at `block`, before any patch.
///
/// # Safety
/// `block` points to a block of a matrix that is coded if `CODED` is set, and plain if not.
#[inline(always)]
pub(super) unsafe fn read_block<L: Lanes, const CODED: bool>(
    lanes: L,
    block: *const u8,
    table: &CodeTable,
) -> [L::Vector; 2] {
    // SAFETY: guaranteed by the caller.
    unsafe {
        if CODED {
            lanes.decode(&*block.cast(), table)
        } else {
            let [first, second] = &*block.cast::<[Line; 2]>();
            [lanes.load(first), lanes.load(second)]
        }
    }
}
