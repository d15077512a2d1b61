//! Turns products with quantized matrices into launches.

use baton_model::Program;
use baton_model::program::{BufferId, MatrixId, Op, VectorId};
use half::bf16;

use super::adapters::{self, Operands};
use super::builder::PlanBuilder;
use super::{Block, Launch, PackedMatMul, PackedProduct, PackedRows, ReorderInputs, Reordering, Source};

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
        let product = match op {
            Op::MatMul(op) => Self {
                input: op.input,
                choices: None,
                matrix: op.matrix,
                bias: op.bias,
                outputs: &op.outputs,
            },
            Op::ExpertMatMul(op) => Self {
                input: op.input,
                choices: Some(op.choices),
                matrix: op.matrices[0],
                bias: op.biases.first().copied(),
                outputs: &op.outputs,
            },
            _ => return None,
        };
        program[product.matrix].encoding.is_some().then_some(product)
    }

    /// Whether one launch can compute both products. This matters for matrices with reordered columns, which cannot
    /// be stacked into one.
    pub(super) fn can_share_launch(&self, program: &Program, other: &Self) -> bool {
        let key = |product: &Self| (product.input, product.choices, program[product.matrix].encoding);
        key(self) == key(other)
    }
}

/// Adds one launch for all products of `run`, each of which must pass [`Product::can_share_launch`] with the first.
pub(super) fn products(builder: &mut PlanBuilder<'_>, run: &[Product<'_>]) {
    let Product { input, choices, .. } = run[0];
    let rows = choices.map_or(PackedRows::Tokens, |choices| {
        let sorted = builder.sorted_choices[&choices];
        PackedRows::Choices { sorted, per_input: sorted.per_token / builder.program[input].rows_per_token }
    });
    let matrices: Vec<MatrixId> = run.iter().map(|product| product.matrix).collect();
    let input = builder.rounded(input);
    let choices = choices.map(|choices| builder.exact(choices));
    let (rows, inputs) = in_order_of(builder, &matrices, input, rows, choices);
    if let PackedRows::Choices { sorted, .. } = rows {
        builder.read(sorted.list);
        builder.read(sorted.tiles);
    }

    let product = |(product, input): (&Product<'_>, Block)| PackedProduct {
        input: builder.read(input),
        matrix: product.matrix,
        bias: product.bias,
        results: Some(builder.allocate_side_by_side(product.outputs)),
    };
    let products = run.iter().zip(inputs).map(product).collect();
    let outputs: Vec<BufferId> = run.iter().flat_map(|product| product.outputs).copied().collect();
    // Adapters read the input in its own order, and not in that of a matrix.
    let operands = Operands { input: run[0].input, outputs: &outputs, choices: run[0].choices, heads: 1 };
    let last_launch =
        adapters::update(builder, Launch::PackedMatMul(PackedMatMul { products, rows }), operands);
    builder.push_product(last_launch, &outputs);
}

/// The product that gives the logits.
pub(super) fn head(builder: &mut PlanBuilder<'_>, matrix: MatrixId, input: Block) {
    let (rows, inputs) = in_order_of(builder, &[matrix], input, PackedRows::Outputs, None);
    let products = vec![PackedProduct { input: builder.read(inputs[0]), matrix, bias: None, results: None }];
    builder.push(Launch::PackedMatMul(PackedMatMul { products, rows }));
}

/// Returns how the `matrices` read their rows, and the input block of each. If their columns are reordered, it
/// first pushes a launch that copies `input` into each matrix's order.
fn in_order_of(
    builder: &mut PlanBuilder<'_>,
    matrices: &[MatrixId],
    input: Block,
    rows: PackedRows,
    choices: Option<Source>,
) -> (PackedRows, Vec<Block>) {
    let first = &builder.program[matrices[0]];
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
    let blocks: Vec<Block> =
        matrices.iter().map(|_| builder.allocate::<bf16>(copies * first.inputs)).collect();
    let targets =
        matrices.iter().zip(&blocks).map(|(&matrix, &reordered)| Reordering { matrix, reordered }).collect();
    builder.push(Launch::ReorderInputs(ReorderInputs { input, rows, choices, targets }));
    (copied_rows, blocks)
}
