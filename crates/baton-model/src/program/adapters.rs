//! LoRA adapters as a device sees them.
//!
//! A program has no operation for adapters. If a row of a step names an [`AdapterSlot`](baton_core::AdapterSlot), every
//! [`MatMul`](super::MatMul), [`ExpertMatMul`](super::ExpertMatMul) and [`HeadMatMul`](super::HeadMatMul) adds that
//! adapter's [`LowRank`] updates to its outputs for the row's tokens. All other tokens, and the outputs that the
//! adapter does not update, have the same bits as in a program without slots.

use std::ops::Range;

use half::bf16;

use super::{BufferId, Op, Program, TensorPart};

/// The highest LoRA rank of an update.
pub const MAX_ADAPTER_RANK: usize = 256;
/// LoRA ranks are padded with zeros to a multiple of this.
pub const RANK_UNIT: usize = 16;

/// The room that each rank's device keeps for adapters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AdapterSlots {
    /// How many adapters the device holds at once. With 0, no step may name an adapter.
    pub count: usize,
    /// The size of a slot: the most bytes that an [`AdapterShard`]'s values may have.
    pub bytes: usize,
}

/// One linear layer within a matmul, which an adapter may update.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Target {
    /// The matmul's output buffer for this layer.
    pub output: BufferId,
    /// The expert in an `ExpertMatMul`, and the head among this rank's in a `HeadMatMul`. Otherwise 0.
    pub index: usize,
}

/// A [`Target`] with its sizes on one rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TargetShape {
    /// The linear layer.
    pub target: Target,
    /// The length of an input row, or of one head's part of it. A multiple of 16.
    pub inputs: usize,
    /// The width of the output, or of one head's part of it. A multiple of 16.
    pub outputs: usize,
}

impl TargetShape {
    /// The bytes of an adapter of LoRA rank `rank` that updates all of `shapes`.
    pub(super) fn bytes(shapes: impl IntoIterator<Item = Self>, rank: usize) -> usize {
        let widths: usize = shapes.into_iter().map(|shape| shape.inputs + shape.outputs).sum();
        widths * rank.next_multiple_of(RANK_UNIT) * size_of::<bf16>()
    }
}

/// Adds `up × (scale × (down × input))` to one target's result.
///
/// Every tensor-parallel rank holds all of `down`, and the rows of `up` for its own outputs, so no sum crosses ranks. A
/// device may round the inputs of both products to bf16, but never to 8 bits. Its order of addition must depend only on
/// the LoRA rank and the number of inputs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LowRank {
    /// The linear layer that is updated.
    pub shape: TargetShape,
    /// The LoRA rank: a multiple of [`RANK_UNIT`], and at most [`MAX_ADAPTER_RANK`].
    pub rank: usize,
    /// Multiplies `down × input`.
    pub scale: f32,
    /// Where its values start in [`AdapterShard::values`]. A multiple of 256.
    pub offset: usize,
}

impl LowRank {
    /// Where `down` lies in [`AdapterShard::values`]: `rank` rows of `inputs` values. PEFT calls it `lora_A`.
    pub fn down(&self) -> Range<usize> {
        self.offset..self.offset + self.rank * self.shape.inputs
    }

    /// Where `up` lies: `outputs` rows of `rank` values. PEFT calls it `lora_B`.
    pub fn up(&self) -> Range<usize> {
        let start = self.down().end;
        start..start + self.shape.outputs * self.rank
    }
}

/// One rank's part of an adapter.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct AdapterShard {
    /// In the order of [`Program::adapter_targets`], with at most one update for each target. Their LoRA ranks and
    /// scales may all differ.
    pub updates: Vec<LowRank>,
    /// The matrices of all updates, with no gaps. Every value is finite.
    pub values: Vec<bf16>,
}

impl Program {
    /// Every linear layer that an adapter may update, ordered by operation, then by output, then by index.
    pub fn adapter_targets(&self) -> Vec<TargetShape> {
        self.ops.iter().flat_map(|op| self.targets_of(op)).collect()
    }

    /// The [`Self::adapter_targets`] that belong to one operation.
    pub fn targets_of(&self, op: &Op) -> Vec<TargetShape> {
        let (inputs, count, heads) = match op {
            Op::MatMul(matmul) => (self[matmul.matrix].inputs, 1, 1),
            Op::ExpertMatMul(matmul) => (self[matmul.matrices[0]].inputs, matmul.matrices.len(), 1),
            Op::HeadMatMul(matmul) => {
                let heads = self[matmul.input].heads();
                (self[matmul.matrix].inputs, heads, heads)
            }
            _ => return Vec::new(),
        };
        let of_output = |output: BufferId| {
            let outputs = self[output].width / heads;
            (0..count).map(move |index| TargetShape { target: Target { output, index }, inputs, outputs })
        };
        op.outputs().into_iter().flat_map(of_output).collect()
    }

    /// The base weights of one of the targets of `op`. For a `HeadMatMul`, the part has the rows of all heads.
    pub(crate) fn part_of(&self, op: &Op, target: Target) -> &TensorPart {
        let (matrix, outputs) = match op {
            Op::MatMul(matmul) => (matmul.matrix, matmul.outputs.as_slice()),
            Op::ExpertMatMul(matmul) => (matmul.matrices[target.index], matmul.outputs.as_slice()),
            Op::HeadMatMul(matmul) => (matmul.matrix, std::slice::from_ref(&matmul.output)),
            _ => unreachable!("only products have targets"),
        };
        let place = outputs.iter().position(|&output| output == target.output);
        &self[matrix].parts[place.expect("the target is one of the operation's")]
    }

    /// The bytes that this rank holds of an adapter of LoRA rank `rank` on every linear layer but the experts.
    pub fn adapter_bytes(&self, rank: usize) -> usize {
        let dense = self.ops.iter().filter(|op| !matches!(op, Op::ExpertMatMul(_)));
        TargetShape::bytes(dense.flat_map(|op| self.targets_of(op)), rank)
    }
}
