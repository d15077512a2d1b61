//! The start-up check's recurrent layers: a convolution and then a scan, under each rule.

use std::ops::Range;

use baton_check::require_same_bits;
use baton_core::{NoiseKey, PageId, TokenId};
use baton_engine::{DeviceError, Row, RowState, StateWrite, Step};
use baton_model::Program;
use baton_model::program::{BLOCK_BYTES, CONV_TAPS, Cache, State, StateLayer};

use super::Result;
use crate::kernels::attention::KvCache;
use crate::kernels::recurrent::{
    Convolution, Recurrence, ScanInputs, ScanRule, ScanSpace, StateTable, States,
};
use crate::kernels::rows::{Rows, Writer};
use crate::kernels::{Threads, start_threads};
use crate::lanes::{Kernels, LANES, with_lanes};

const TOKENS: usize = 12;
/// Where the second run cuts the tokens into two steps.
const CUT: usize = 5;

/// Returns the outputs of all layers. Fails if cutting the tokens into two steps changes a bit.
pub(super) fn outputs(kernels: Kernels, program: &Program) -> Result<Vec<f32>> {
    let threads = &mut start_threads(1, program)?;
    let mut all = Vec::new();
    for is_delta in [true, false] {
        // Heads of 32 values take the scan's wide tiles, and heads of 48 its narrow ones.
        for head_size in [32, 48] {
            let shape = Shape { is_delta, key_heads: 2, key_size: 32, heads: 2, head_size, shares: 2 };
            let mut layer = TestLayer::new(shape, TOKENS)?;
            let whole = layer.run(kernels, threads, &[TestRow::new(0..TOKENS, None, &[])])?;
            let mut cut = layer.run(kernels, threads, &[TestRow::new(0..CUT, None, &[(CUT, 0)])])?;
            cut.extend(layer.run(kernels, threads, &[TestRow::new(CUT..TOKENS, Some(0), &[])])?);
            require_same_bits(&cut, &whole, shape.values()).map_err(|error| {
                DeviceError(format!("cutting a prompt into steps changed a recurrence: {error}"))
            })?;
            all.extend(whole);
        }
    }
    Ok(all)
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    pub(crate) is_delta: bool,
    pub(crate) key_heads: usize,
    pub(crate) key_size: usize,
    /// At most sixteen.
    pub(crate) heads: usize,
    pub(crate) head_size: usize,
    pub(crate) shares: usize,
}

impl Shape {
    fn keys(self) -> usize {
        self.key_heads * self.key_size
    }

    pub(crate) fn values(self) -> usize {
        self.heads * self.head_size
    }

    /// The width of a token's inputs: values, queries, keys, time steps and strengths.
    pub(crate) fn inputs(self) -> usize {
        self.values() + 2 * self.keys() + 2 * LANES
    }

    /// The layout of the layer's state. Pages have three blocks, so that page edges fall inside tiles.
    fn state(self) -> State {
        let panels = self.values() / LANES / self.shares;
        let conv = 0..panels.div_ceil(4);
        let scan = conv.end..conv.end + panels * self.key_size / LANES;
        let layers = vec![StateLayer { blocks: conv }, StateLayer { blocks: scan }];
        State { layers, shares: self.shares, page_blocks: 3 }
    }
}

/// One row of a step. `read` and `writes` name states by their numbers in the pool.
pub(crate) struct TestRow {
    tokens: Range<usize>,
    read: Option<u32>,
    writes: Vec<StateWrite>,
}

impl TestRow {
    /// Each of `writes` is a position in the sequence and a state. That state is written after all tokens before
    /// the position.
    pub(crate) fn new(tokens: Range<usize>, read: Option<u32>, writes: &[(usize, u32)]) -> Self {
        let write = |&(end, state): &(usize, u32)| StateWrite { tokens: (end - tokens.start) as u32, state };
        Self { writes: writes.iter().map(write).collect(), tokens, read }
    }
}

/// A layer with random weights, the random inputs of one sequence, and a pool of a few states.
pub(crate) struct TestLayer {
    shape: Shape,
    /// A row of [`Shape::inputs`] for each token.
    pub(crate) inputs: Vec<f32>,
    /// Random numbers, from which every vector of weights takes a slice.
    weights: Vec<f32>,
    pub(crate) layout: State,
    pub(crate) cache: KvCache,
}

impl TestLayer {
    const STATES: usize = 4;

    pub(crate) fn new(shape: Shape, tokens: usize) -> Result<Self> {
        let random = |seed, count: usize| {
            (0..count as u32).map(|index| 2.0 * NoiseKey(seed).uniform(TokenId(index)) - 1.0).collect()
        };
        let layout = shape.state();
        let page_bytes = layout.shares * layout.page_blocks * BLOCK_BYTES;
        let cache = KvCache::new(&Cache { page_bytes, ..Cache::default() }, Self::STATES * layout.pages())?;
        let inputs = random(3, tokens * shape.inputs());
        let weights = random(4, CONV_TAPS * shape.values());
        Ok(Self { shape, inputs, weights, layout, cache })
    }

    /// Runs one step, and gives the scan's outputs.
    pub(crate) fn run(
        &mut self,
        kernels: Kernels,
        threads: &mut Threads,
        rows: &[TestRow],
    ) -> Result<Vec<f32>> {
        let Self { shape, ref weights, ref layout, ref cache, .. } = *self;
        let mut table = StateTable::default();
        table.begin(&self.step(rows), layout)?;
        let states = |layer: usize| States { table: &table, cache, layout, layer: &layout.layers[layer] };

        let stride = shape.inputs();
        let width = shape.values();
        let of_row = |row: &TestRow| &self.inputs[row.tokens.start * stride..row.tokens.end * stride];
        let inputs: Vec<f32> = rows.iter().flat_map(of_row).copied().collect();
        let count = inputs.len() / stride;
        let mut column = 0;
        let [values, queries, keys, time_steps, strengths] =
            [width, shape.keys(), shape.keys(), LANES, LANES].map(|width| {
                column += width;
                Rows { values: &inputs[column - width..], count, width, stride }
            });

        let mut convolved = vec![0.0; count * width];
        let mut outputs = vec![0.0; count * width];
        let conv = Convolution { input: values, weights, bias: None, states: states(0) };
        with_lanes!(kernels, |lanes| conv.run(lanes, threads, &Writer::store(&mut convolved, width)));

        let [time_bias, log_rates, skips] = [0, 1, 2].map(|index| &weights[index * LANES..][..shape.heads]);
        let rule = match shape.is_delta {
            true => ScanRule::Delta { strengths },
            false => ScanRule::Mamba { skips, least_step: 0.3, most_step: 1.0 },
        };
        let scan = Recurrence {
            inputs: ScanInputs {
                queries,
                keys,
                key_size: shape.key_size,
                time_steps,
                time_bias,
                log_rates,
                rule,
            },
            values: Rows { values: &convolved, count, width, stride: width },
            head_size: shape.head_size,
            first_head: 0,
            states: states(1),
        };
        let space = &mut ScanSpace::new(2 * count * stride)?;
        with_lanes!(kernels, |lanes| scan.run(lanes, threads, space, &Writer::store(&mut outputs, width)));
        Ok(outputs)
    }

    /// A step with these `rows`, in which only the fields that a [`StateTable`] reads are filled in.
    fn step(&self, rows: &[TestRow]) -> Step {
        let pages = self.layout.pages() as u32;
        let state_pages = (0..Self::STATES as u32 * pages).map(PageId).collect();
        let mut step = Step { state_pages, ..Step::default() };
        let mut tokens = 0;
        for row in rows {
            let inputs = tokens..tokens + row.tokens.len() as u32;
            tokens = inputs.end;
            step.rows.push(Row { position: row.tokens.start as u32, inputs, pages: 0..0, block: 1 });
            let first_write = step.state_writes.len() as u32;
            let in_pages = |write: &StateWrite| StateWrite { state: write.state * pages, ..*write };
            step.state_writes.extend(row.writes.iter().map(in_pages));
            let writes = first_write..step.state_writes.len() as u32;
            step.states.push(RowState { read: row.read.map(|state| state * pages), writes });
        }
        step
    }
}
