//! Turns products with quantized matrices into launches.

use baton_model::Program;
use baton_model::program::{BufferId, MatrixId, Op, VectorId};
use half::bf16;

use super::adapters::{self, Operands};
use super::draft::Draft;
use super::{Block, Launch, PackedMatMul, PackedProduct, PackedRows, ReorderInputs, Source};

/// A dense or an expert matmul whose matrices are quantized.
#[derive(Clone, Copy)]
pub(super) struct Product<'a> {
    input: BufferId,
    /// `None` without experts.
    choices: Option<BufferId>,
    /// With experts, `matrix` and `bias` are the first expert's.
    matrix: MatrixId,
    bias: Option<VectorId>,
    outputs: &'a [BufferId],
}

impl<'a> Product<'a> {
    pub(super) fn of(program: &Program, op: &'a Op) -> Option<Self> {
        let (input, choices, matrix, bias, outputs) = match op {
            Op::MatMul(op) => (op.input, None, op.matrix, op.bias, &op.outputs),
            Op::ExpertMatMul(op) => {
                (op.input, Some(op.choices), op.matrices[0], op.biases.first().copied(), &op.outputs)
            }
            _ => return None,
        };
        program[matrix].encoding.map(|_| Self { input, choices, matrix, bias, outputs })
    }

    /// Whether one launch can compute both products. This matters for matrices with reordered columns, which cannot
    /// be stacked into one.
    pub(super) fn goes_with(&self, program: &Program, other: &Self) -> bool {
        let key = |product: &Self| (product.input, product.choices, program[product.matrix].encoding);
        key(self) == key(other)
    }
}

/// Adds one launch for all products of `run`, each of which must [go with](Product::goes_with) the first.
pub(super) fn products(draft: &mut Draft<'_>, run: &[Product<'_>]) {
    let Product { input, choices, .. } = run[0];
    let rows = choices.map_or(PackedRows::Tokens, |choices| {
        let sorted = draft.sorted_choices[&choices];
        PackedRows::Choices { sorted, per_input: sorted.per_token / draft.program[input].rows_per_token }
    });
    let matrices: Vec<MatrixId> = run.iter().map(|product| product.matrix).collect();
    let (input, choices) = (draft.rounded(input), choices.map(|choices| draft.exact(choices)));
    let (rows, inputs) = in_order_of(draft, &matrices, input, rows, choices);
    if let PackedRows::Choices { sorted, .. } = rows {
        draft.read(sorted.list);
        draft.read(sorted.tiles);
    }

    let product = |(product, input): (&Product<'_>, Block)| PackedProduct {
        input: draft.read(input),
        matrix: product.matrix,
        bias: product.bias,
        results: Some(draft.allocate_side_by_side(product.outputs)),
    };
    let products = run.iter().zip(inputs).map(product).collect();
    let outputs: Vec<BufferId> = run.iter().flat_map(|product| product.outputs).copied().collect();
    // Adapters read the input in its own order, and not in that of a matrix.
    let operands = Operands { input: run[0].input, outputs: &outputs, choices: run[0].choices, heads: 1 };
    let last_launch =
        adapters::update(draft, Launch::PackedMatMul(PackedMatMul { products, rows }), operands);
    draft.push_product(last_launch, &outputs);
}

/// The product that gives the logits.
pub(super) fn head(draft: &mut Draft<'_>, matrix: MatrixId, input: Block) {
    let (rows, inputs) = in_order_of(draft, &[matrix], input, PackedRows::Outputs, None);
    let products = vec![PackedProduct { input: draft.read(inputs[0]), matrix, bias: None, results: None }];
    draft.push(Launch::PackedMatMul(PackedMatMul { products, rows }));
}

/// Returns how the `matrices` read their rows, and the input block of each. If their columns are reordered, it
/// first pushes a launch that copies `input` into each matrix's order.
fn in_order_of(
    draft: &mut Draft<'_>,
    matrices: &[MatrixId],
    input: Block,
    rows: PackedRows,
    choices: Option<Source>,
) -> (PackedRows, Vec<Block>) {
    let first = &draft.program[matrices[0]];
    if !first.encoding.is_some_and(|encoding| encoding.reordered) {
        return (rows, vec![input; matrices.len()]);
    }
    // Each expert has its own order, so each choice gets a row of its own.
    let (copies, copied_rows) = match rows {
        PackedRows::Choices { sorted, .. } => {
            (sorted.per_token, PackedRows::Choices { sorted, per_input: 1 })
        }
        _ => (1, rows),
    };
    let blocks: Vec<Block> = matrices.iter().map(|_| draft.allocate::<bf16>(copies * first.inputs)).collect();
    let targets = matrices.iter().copied().zip(blocks.clone()).collect();
    draft.push(Launch::ReorderInputs(ReorderInputs { input, rows, choices, targets }));
    (copied_rows, blocks)
}
