//! An adapter's weights, packed into panels as a bf16 matrix is.

use std::ops::Range;

use baton_model::Program;
use baton_model::program::{AdapterShard, BufferId, LowRank, RANK_UNIT};
use half::bf16;
use half::slice::HalfFloatSliceExt;

use crate::CpuError;
use crate::kernels::matmul::panels::pack_panel;
use crate::lanes::{LANES, Lanes, Line, lines};
use crate::memory::Buffer;

/// The lines of one panel of `up`, for each unit of its rank.
pub(super) const UNIT_LINES: usize = RANK_UNIT / 2;

/// Numbers the matrix products of a program in order. A `MatMul` is one product, and an `ExpertMatMul` or a
/// `HeadMatMul` has one for each expert or head.
pub(crate) struct ProductTable {
    /// Indexed by [`BufferId`]. Only the entries of matmul outputs are set.
    outputs: Vec<OutputPlace>,
    count: usize,
}

#[derive(Clone, Copy, Default)]
struct OutputPlace {
    first_product: usize,
    /// The panel at which this output starts, in a matrix that stacks several outputs.
    first_panel: usize,
}

impl ProductTable {
    pub(crate) fn new(program: &Program) -> Self {
        let mut outputs = vec![OutputPlace::default(); program.buffers.len()];
        let mut count = 0;
        for op in &program.ops {
            let targets = program.targets_of(op);
            let mut first_panel = 0;
            for shape in targets.iter().filter(|shape| shape.target.index == 0) {
                outputs[shape.target.output.0] = OutputPlace { first_product: count, first_panel };
                first_panel += shape.outputs / LANES;
            }
            count += targets.last().map_or(0, |shape| shape.target.index + 1);
        }
        Self { outputs, count }
    }

    pub(crate) fn first_product(&self, output: BufferId) -> usize {
        self.outputs[output.0].first_product
    }

    fn product_of(&self, update: &LowRank) -> usize {
        self.first_product(update.shape.target.output) + update.shape.target.index
    }
}

/// One adapter's packed weights. For each product, the `down` matrices of all its updates are stacked into one, and
/// their `up` matrices follow.
pub(crate) struct AdapterWeights {
    words: Buffer,
    /// Indexed by the product's number.
    stacks: Vec<Stack>,
    updates: Vec<Update>,
}

#[derive(Clone, Default)]
struct Stack {
    /// The lines of the stacked `down`s.
    down: Range<usize>,
    updates: Range<usize>,
}

/// The update of one of a product's outputs.
pub(super) struct Update {
    /// The panels of the base matrix that it updates, as they lie in [`RowOrder::Plain`](crate::kernels::matmul::RowOrder).
    pub(super) panels: Range<usize>,
    /// Its panels of the stacked `down` matrix. Each panel computes one unit of its rank.
    pub(super) units: Range<usize>,
    pub(super) scale: f32,
    /// The lines of its `up`.
    up: Range<usize>,
}

impl AdapterWeights {
    pub(crate) fn pack<L: Lanes>(
        lanes: L,
        products: &ProductTable,
        shard: &AdapterShard,
    ) -> Result<Self, CpuError> {
        let mut words = Buffer::new(shard.values.len() / 2)?;
        let mut next_line = 0;
        let mut append = |values: &[bf16], inputs: usize| {
            let start = next_line;
            next_line += values.len() / (2 * LANES);
            pack_matrix(lanes, values, inputs, &mut words[start * LANES..next_line * LANES]);
            start..next_line
        };

        let mut sorted: Vec<&LowRank> = shard.updates.iter().collect();
        sorted.sort_by_key(|update| products.product_of(update));
        let mut stacks = vec![Stack::default(); products.count];
        let mut updates = Vec::new();
        for members in sorted.chunk_by(|a, b| products.product_of(a) == products.product_of(b)) {
            let downs =
                members.iter().map(|update| append(&shard.values[update.down()], update.shape.inputs));
            let down = downs.reduce(|first, next| first.start..next.end).expect("a chunk is not empty");
            let first_update = updates.len();
            let mut next_unit = 0;
            for update in members {
                let first_panel = products.outputs[update.shape.target.output.0].first_panel;
                let units = next_unit..next_unit + update.rank / RANK_UNIT;
                next_unit = units.end;
                updates.push(Update {
                    panels: first_panel..first_panel + update.shape.outputs / LANES,
                    units,
                    scale: update.scale,
                    up: append(&shard.values[update.up()], update.rank),
                });
            }
            stacks[products.product_of(members[0])] = Stack { down, updates: first_update..updates.len() };
        }
        Ok(Self { words, stacks, updates })
    }

    /// The updates of a product, in the order of their units. There are none if the adapter leaves the product
    /// alone.
    #[inline(always)]
    pub(super) fn updates(&self, product: usize) -> &[Update] {
        &self.updates[self.stacks[product].updates.clone()]
    }

    /// The stacked `down`s of a product, or nothing if the program has no such product.
    #[inline(always)]
    pub(super) fn down(&self, product: usize) -> &[Line] {
        self.stacks.get(product).map_or(&[], |stack| &lines(&self.words)[stack.down.clone()])
    }

    /// The `up` matrix of `update`. Each of its panels has [`UNIT_LINES`] lines for each unit of the rank.
    pub(super) fn up(&self, update: &Update) -> &[Line] {
        &lines(&self.words)[update.up.clone()]
    }
}

/// Packs rows of `inputs` values, which make whole panels.
fn pack_matrix<L: Lanes>(lanes: L, values: &[bf16], inputs: usize, to: &mut [f32]) {
    lanes.enter(
        #[inline(always)]
        || {
            let panels = values.reinterpret_cast().chunks_exact(LANES * inputs);
            for (panel, to) in panels.zip(to.chunks_exact_mut(LANES * inputs / 2)) {
                let rows = std::array::from_fn(|lane| &panel[lane * inputs..][..inputs]);
                pack_panel(&rows, None, to, &mut Vec::new());
            }
        },
    );
}
