//! Runs a program in the plainest way: on candle, in f32, one operation at a time.
//!
//! Tests compare it with transformers, which checks the programs. Each device's kernels are in turn compared with it.

mod adapters;
mod attention;
#[cfg(any(test, feature = "conformance"))]
pub(crate) mod device;
mod encoder;
mod experts;
mod recurrent;

use std::collections::HashMap;

use baton_core::{Capacity, TokenId};
use baton_engine::{Input, Step};
use baton_model::Program;
use baton_model::program::{
    Activate, Activation, BufferId, Embed, Factor, HeadMatMul, Logits, MatrixId, Norm, Op, Scale, VectorId,
};
use candle_core::Device::Cpu;
use candle_core::{D, DType, Result, Tensor, WithDType};

use self::adapters::Adapters;
use self::attention::{PagePool, positions};

/// candle's order of addition follows the shape of a product. So tokens are multiplied in tiles of one
/// size, which gives each the same bits in any step.
const TILE_TOKENS: usize = 16;
/// How many rows of a matrix are held in f32 at a time.
const TILE_OUTPUTS: usize = 1024;

/// Takes this rank's tensor, and returns those of all ranks in their order.
type AllGather = Box<dyn Fn(Tensor) -> Vec<Tensor>>;

pub(crate) struct Interpreter {
    pub(crate) program: Program,
    all_gather: AllGather,
    matrices: HashMap<MatrixId, Tensor>,
    vectors: HashMap<VectorId, Tensor>,
    pub(crate) adapters: Adapters,
    pool: PagePool,
    /// False if the keys and values that the interpreter is given have already been quantized.
    pub(crate) quantizes_cache: bool,
    /// The token that was last drawn for each slot.
    pub(crate) slots: Vec<TokenId>,
    /// The results of the newest step's operations, each with one row for each token.
    buffers: HashMap<BufferId, Tensor>,
    /// A row for each output of the newest step.
    pub(crate) logits: Vec<Vec<f32>>,
    /// The final hidden states that the newest step wanted, one after another.
    pub(crate) hidden: Vec<f32>,
}

impl Interpreter {
    /// For a program that is not split among ranks.
    pub(crate) fn new(program: &Program) -> Self {
        Self {
            program: program.clone(),
            all_gather: Box::new(|own| vec![own]),
            matrices: HashMap::new(),
            vectors: HashMap::new(),
            adapters: Adapters::default(),
            pool: PagePool::new(&program.cache, 0),
            quantizes_cache: true,
            slots: Vec::new(),
            buffers: HashMap::new(),
            logits: Vec::new(),
            hidden: Vec::new(),
        }
    }

    /// `values` are bf16, or the unpacked weights of a quantized matrix.
    pub(crate) fn set_matrix(&mut self, id: MatrixId, values: Vec<impl WithDType>) -> Result<()> {
        let matrix = &self.program[id];
        self.matrices.insert(id, Tensor::from_vec(values, (matrix.outputs, matrix.inputs), &Cpu)?);
        Ok(())
    }

    pub(crate) fn set_vector(&mut self, id: VectorId, values: Vec<f32>) -> Result<()> {
        self.vectors.insert(id, Tensor::from_vec(values, self.program[id].length, &Cpu)?);
        Ok(())
    }

    pub(crate) fn allocate(&mut self, capacity: Capacity) {
        self.pool = PagePool::new(&self.program.cache, capacity.pages as usize);
        self.slots = vec![TokenId(0); capacity.slots as usize];
    }

    /// The rows of `buffer`, one after another.
    pub(crate) fn values(&self, buffer: BufferId) -> Result<Vec<f32>> {
        self.buffers[&buffer].flatten_all()?.to_vec1()
    }

    /// Makes the operations that follow read these values for `buffer`.
    pub(crate) fn replace(&mut self, buffer: BufferId, values: &[f32]) -> Result<()> {
        self.buffers.insert(buffer, Tensor::from_slice(values, ((), self.program[buffer].width), &Cpu)?);
        Ok(())
    }

    /// Runs one operation. Those before it must have run on the same step.
    pub(crate) fn run_op(&mut self, op: &Op, step: &Step) -> Result<()> {
        let program = &self.program;
        let buffers = &self.buffers;
        let mut results = match op {
            Op::Embed(embed) => vec![self.embed(embed, step)?],
            Op::Norm(norm) => vec![self.norm(norm)?],
            Op::MatMul(matmul) => self
                .split(&self.linear(&buffers[&matmul.input], matmul.matrix, matmul.bias)?, &matmul.outputs)?,
            Op::Activate(activate) => vec![self.activate(activate)?],
            Op::Add(add) => {
                vec![(&buffers[&add.residual] + (&buffers[&add.update] * f64::from(add.scale))?)?]
            }
            Op::Scale(scale) => vec![self.scale(scale, step)?],
            Op::Slice(slice) => {
                vec![buffers[&slice.input].narrow(1, slice.start, program[slice.output].width)?]
            }
            Op::Gather(gather) => {
                let parts = (self.all_gather)(buffers[&gather.input].clone());
                vec![Tensor::cat(&parts, 1)?.narrow(1, 0, program[gather.output].width)?]
            }
            Op::Rope(rope) => vec![attention::rotate(program, rope, &buffers[&rope.input], step)?],
            Op::WriteKv(write) => {
                let rows = Tensor::cat(&[&buffers[&write.keys], &buffers[&write.values]], 1)?;
                self.pool.write(&program[write.layer], step, &rows, self.quantizes_cache)?;
                Vec::new()
            }
            Op::Attend(attend) => vec![self.attend(attend, step)?],
            Op::HeadMatMul(matmul) => vec![self.head_matmul(matmul)?],
            Op::WriteLatent(write) => {
                let rows = Tensor::cat(&[&buffers[&write.latents], &buffers[&write.rotated_keys]], 1)?;
                self.pool.write(&program[write.layer], step, &rows, false)?;
                Vec::new()
            }
            Op::AttendLatent(attend) => vec![self.attend_latent(attend, step)?],
            Op::Conv(conv) => vec![self.conv(conv, step)?],
            Op::Scan(scan) => vec![self.scan(scan, step)?],
            Op::Route(route) => vec![self.route(route)?],
            Op::ExpertMatMul(matmul) => self.expert_matmul(matmul)?,
            Op::Combine(combine) => vec![self.combine(combine)?],
            Op::LayerNorm(norm) => vec![self.layer_norm(norm)?],
            Op::Gelu(gelu) if gelu.is_exact => vec![buffers[&gelu.input].gelu_erf()?],
            Op::Gelu(gelu) => vec![buffers[&gelu.input].gelu()?],
            Op::Feed(feed) => vec![self.feed(feed, step)?],
            Op::Output(output) => {
                self.hidden = self.rows_of(output.input, &step.hidden)?;
                Vec::new()
            }
            Op::KeepWanted | Op::Pause => Vec::new(),
            Op::Logits(logits) => {
                self.finish(logits, step)?;
                Vec::new()
            }
        };
        self.add_adapters(op, step, &mut results)?;
        for (output, result) in op.outputs().into_iter().zip(results) {
            self.buffers.insert(output, result.contiguous()?);
        }
        Ok(())
    }

    fn embed(&self, embed: &Embed, step: &Step) -> Result<Tensor> {
        let tables = (self.all_gather)(self.matrices[&embed.table].clone());
        let stride = self.program.vocab_stride();
        let row = |input: &Input| {
            let token = match *input {
                Input::Token(token) => token.index(),
                Input::Slot(slot) => self.slots[slot.index()].index(),
            };
            tables[token / stride].get(token % stride)
        };
        let rows = step.inputs.iter().map(row).collect::<Result<Vec<_>>>()?;
        Tensor::stack(&rows, 0)?.to_dtype(DType::F32)
    }

    fn norm(&self, norm: &Norm) -> Result<Tensor> {
        let input = &self.buffers[&norm.input];
        let weight = &self.vectors[&norm.weight];
        let runs = input.reshape(((), weight.elem_count()))?;
        let mean_squares = runs.sqr()?.mean_keepdim(D::Minus1)?;
        let sizes = (mean_squares + f64::from(norm.epsilon))?.sqrt()?;
        runs.broadcast_div(&sizes)?.broadcast_mul(weight)?.reshape(input.shape())
    }

    fn linear(&self, rows: &Tensor, matrix: MatrixId, bias: Option<VectorId>) -> Result<Tensor> {
        let product = multiply(rows, &self.matrices[&matrix])?;
        bias.map_or(Ok(product.clone()), |bias| product.broadcast_add(&self.vectors[&bias]))
    }

    fn head_matmul(&self, matmul: &HeadMatMul) -> Result<Tensor> {
        let heads = self.program[matmul.input].heads();
        let inputs = self.buffers[&matmul.input].chunk(heads, 1)?;
        let matrices = self.matrices[&matmul.matrix].chunk(heads, 0)?;
        let products =
            inputs.iter().zip(&matrices).map(|(input, matrix)| multiply(&input.contiguous()?, matrix));
        Tensor::cat(&products.collect::<Result<Vec<_>>>()?, 1)
    }

    /// Cuts the columns of `product` into those of each output.
    fn split(&self, product: &Tensor, outputs: &[BufferId]) -> Result<Vec<Tensor>> {
        let mut parts = Vec::new();
        let mut start = 0;
        for &output in outputs {
            let width = self.program[output].width;
            parts.push(product.narrow(1, start, width)?);
            start += width;
        }
        Ok(parts)
    }

    fn activate(&self, activate: &Activate) -> Result<Tensor> {
        let gate = &self.buffers[&activate.gate];
        let up = &self.buffers[&activate.up];
        match activate.function {
            Activation::Silu => gate.silu()? * up,
            Activation::Gelu => gate.gelu()? * up,
            Activation::Sigmoid => sigmoid(gate)? * up,
            Activation::Relu => gate.relu()? * up,
            Activation::Clamped { slope, limit } => {
                let gate = gate.minimum(limit)?;
                let up = up.clamp(-limit, limit)?;
                let slope = f64::from(slope);
                ((gate * slope)?.silu()? / slope)? * (up + 1.0)?
            }
        }
    }

    fn scale(&self, scale: &Scale, step: &Step) -> Result<Tensor> {
        let factors = match scale.factor {
            Factor::Constant(factor) => Tensor::new(factor, &Cpu)?,
            Factor::Learned(weight) | Factor::Columns(weight) => self.vectors[&weight].clone(),
            Factor::Sigmoid(gates) => sigmoid(&self.buffers[&gates].narrow(1, 0, 1)?)?,
            Factor::ByPosition { growth, period } => {
                let factor = |position: usize| 1.0 + growth * ((position / period) as f32).ln_1p();
                Tensor::from_iter(step.rows.iter().flat_map(positions).map(factor), &Cpu)?.unsqueeze(1)?
            }
        };
        self.buffers[&scale.input].broadcast_mul(&factors)
    }

    /// The rows of `buffer` for these inputs, one after another.
    fn rows_of(&self, buffer: BufferId, inputs: &[u32]) -> Result<Vec<f32>> {
        let rows = self.buffers[&buffer].to_vec2::<f32>()?;
        Ok(inputs.iter().flat_map(|&input| &rows[input as usize]).copied().collect())
    }

    fn finish(&mut self, logits: &Logits, step: &Step) -> Result<()> {
        self.hidden = self.rows_of(logits.input, &step.hidden)?;
        self.logits.clear();
        if !step.outputs.is_empty() {
            let states = self.rows_of(logits.input, &step.outputs)?;
            let outputs = Tensor::from_vec(states, (step.outputs.len(), self.program.hidden), &Cpu)?;
            let slices = (self.all_gather)(multiply(&outputs, &self.matrices[&logits.head])?);
            let divided = (Tensor::cat(&slices, 1)? / f64::from(logits.divisor))?;
            self.logits = soft_cap(divided, logits.soft_cap)?.to_vec2()?;
        }
        Ok(())
    }
}

fn soft_cap(values: Tensor, cap: Option<f32>) -> Result<Tensor> {
    let Some(cap) = cap.map(f64::from) else { return Ok(values) };
    (values / cap)?.tanh()? * cap
}

fn sigmoid(values: &Tensor) -> Result<Tensor> {
    (values.neg()?.exp()? + 1.0)?.recip()
}

fn softmax(scores: &Tensor) -> Result<Tensor> {
    let powers = scores.broadcast_sub(&scores.max_keepdim(D::Minus1)?)?.exp()?;
    powers.broadcast_div(&powers.sum_keepdim(D::Minus1)?)
}

/// `rows` times the transpose of `matrix`.
fn multiply(rows: &Tensor, matrix: &Tensor) -> Result<Tensor> {
    let tokens = rows.dim(0)?;
    let outputs = matrix.dim(0)?;
    let tiles = tokens.div_ceil(TILE_TOKENS);
    let tiles = rows.pad_with_zeros(0, 0, tiles * TILE_TOKENS - tokens)?.chunk(tiles, 0)?;
    let mut columns = Vec::new();
    for first in (0..outputs).step_by(TILE_OUTPUTS) {
        let weights =
            matrix.narrow(0, first, TILE_OUTPUTS.min(outputs - first))?.to_dtype(DType::F32)?.t()?;
        let products = tiles.iter().map(|tile| tile.matmul(&weights)).collect::<Result<Vec<_>>>()?;
        columns.push(Tensor::cat(&products, 0)?);
    }
    Tensor::cat(&columns, 1)?.narrow(0, 0, tokens)
}
