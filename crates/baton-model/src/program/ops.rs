//! The operations that every device can run.

use super::{
    AttendLatent, BufferId, Combine, Conv, ExpertMatMul, Feed, FeedBase, Gelu, HeadMatMul, KvLayerId,
    LayerNorm, MatrixId, Output, RotationId, Route, Rule, Scan, StateLayerId, VectorId, WriteLatent,
};

/// One operation of a program. It is applied to every token of a step.
///
/// A device may round the inputs of its dot products to bf16: those of a matmul, and attention's queries,
/// keys, softmax weights and values. All else is f32.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs, reason = "each variant's struct says what it does")]
pub enum Op {
    Embed(Embed),
    Norm(Norm),
    MatMul(MatMul),
    Activate(Activate),
    Add(Add),
    Scale(Scale),
    Slice(Slice),
    Gather(Gather),
    Rope(Rope),
    WriteKv(WriteKv),
    Attend(Attend),
    HeadMatMul(HeadMatMul),
    WriteLatent(WriteLatent),
    AttendLatent(AttendLatent),
    Conv(Conv),
    Scan(Scan),
    Route(Route),
    ExpertMatMul(ExpertMatMul),
    Combine(Combine),
    LayerNorm(LayerNorm),
    Gelu(Gelu),
    Feed(Feed),
    Output(Output),
    /// Divides the program into stages, so that an image's encoder can run in slices between a language model's steps.
    ///
    /// A step may run only some [stages](baton_engine::Step::stages). Its first stage may read a buffer of an earlier
    /// stage, but only if the device's previous step had the same rows and ended just before it. So a device keeps its
    /// buffers between steps. Only a step's first stage may have a [`Feed`], and only its last an [`Output`]. Where a
    /// step pauses changes no bit.
    Pause,
    /// From here on, only the tokens whose logits or hidden states the step wants have any effect. A device
    /// may skip the others.
    KeepWanted,
    Logits(Logits),
}

/// Looks up each token's embedding. Every rank gets the row, from the rank that holds it.
#[derive(Clone, Debug, PartialEq)]
pub struct Embed {
    /// One row for each token of the rank's [`vocab_slice`](super::Program::vocab_slice).
    pub table: MatrixId,
    /// The embeddings.
    pub output: BufferId,
}

/// An RMS norm. Each run of columns as long as the weight is normalized separately. A run is the whole row, or one
/// head.
#[derive(Clone, Debug, PartialEq)]
pub struct Norm {
    /// The values to norm.
    pub input: BufferId,
    /// Multiplies the normed values.
    pub weight: VectorId,
    /// Is added to the mean square.
    pub epsilon: f32,
    /// As wide as the input.
    pub output: BufferId,
}

/// Multiplies by one or more weight matrices that are stacked, and adds their bias.
#[derive(Clone, Debug, PartialEq)]
pub struct MatMul {
    /// Whole on every rank, so that each sum is computed by a single rank.
    pub input: BufferId,
    /// The rows of the first output, then those of the second, and so on.
    pub matrix: MatrixId,
    /// One value for each row of the matrix, added to the finished sum.
    pub bias: Option<VectorId>,
    /// Their widths add up to the rows of the matrix. Ranks split each output, except the narrow ones of routers and
    /// gates.
    pub outputs: Vec<BufferId>,
}

/// A gated activation.
#[derive(Clone, Debug, PartialEq)]
pub struct Activate {
    /// How the two inputs are combined.
    pub function: Activation,
    /// The input of the nonlinearity.
    pub gate: BufferId,
    /// Multiplies the result of the nonlinearity. It may be the same buffer as `gate`.
    pub up: BufferId,
    /// As wide as either input.
    pub output: BufferId,
}

/// The function of an [`Activate`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    /// SiLU(gate) × up.
    Silu,
    /// GELU(gate) × up, with the GELU that is approximated by tanh.
    Gelu,
    /// sigmoid(gate) × up.
    Sigmoid,
    /// max(gate, 0) × up. With one buffer as both, it is the squared ReLU.
    Relu,
    /// gate × sigmoid(`slope` × gate) × (up + 1), as in gpt-oss, after both inputs have been clamped.
    Clamped {
        /// Multiplies the gate inside the sigmoid.
        slope: f32,
        /// The gate is clamped to at most this, and up to within ± this.
        limit: f32,
    },
}

/// Adds an update to the residual.
#[derive(Clone, Debug, PartialEq)]
pub struct Add {
    /// A device can add in place if nothing later reads this.
    pub residual: BufferId,
    /// As wide as the residual.
    pub update: BufferId,
    /// Multiplies the update first.
    pub scale: f32,
    /// The sum.
    pub output: BufferId,
}

/// Multiplies each value by a factor.
#[derive(Clone, Debug, PartialEq)]
pub struct Scale {
    /// The values.
    pub input: BufferId,
    /// The factor.
    pub factor: Factor,
    /// As wide as the input.
    pub output: BufferId,
}

/// What a [`Scale`] multiplies by.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Factor {
    /// A number from the config.
    Constant(f32),
    /// A learned weight, which is a vector of one value.
    Learned(VectorId),
    /// A weight for each column. The input is whole on every rank.
    Columns(VectorId),
    /// The sigmoid of the first value in the token's row of this buffer, which is whole on every rank.
    Sigmoid(BufferId),
    /// 1 + `growth` × ln(1 + position ÷ `period`), where the division rounds down.
    ByPosition {
        /// How fast the factor grows.
        growth: f32,
        /// The number of positions that share one factor.
        period: usize,
    },
}

/// Copies some columns of each row.
#[derive(Clone, Debug, PartialEq)]
pub struct Slice {
    /// Whole on every rank.
    pub input: BufferId,
    /// The first column. A multiple of 16.
    pub start: usize,
    /// The buffer's width sets the number of columns to copy.
    pub output: BufferId,
}

/// An all-gather: gives every rank the columns of all ranks, in rank order. Activations cross ranks in no other way,
/// and a gather does no arithmetic, so the number of ranks cannot change a bit.
#[derive(Clone, Debug, PartialEq)]
pub struct Gather {
    /// This rank's columns.
    pub input: BufferId,
    /// If it is narrower than all ranks' inputs together, the columns beyond it are padding and are dropped.
    pub output: BufferId,
}

/// Rotates each head for its token's position, or for its [rotary positions](baton_engine::Step::rotary_positions).
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// Queries or keys.
    pub input: BufferId,
    /// The angles.
    pub rotation: RotationId,
    /// Tokens after this position are rotated as if they were at this position. It is set only for
    /// [`Attend::sink_queries`].
    pub last_position: Option<usize>,
    /// As wide as the input.
    pub output: BufferId,
}

/// Writes each token's keys and values to its page.
#[derive(Clone, Debug, PartialEq)]
pub struct WriteKv {
    /// One head for each of the layer's KV heads.
    pub keys: BufferId,
    /// As wide as the keys.
    pub values: BufferId,
    /// The layer of the cache to write to.
    pub layer: KvLayerId,
}

/// Attends to the cached keys and values, under the layer's window, each row's block mask and the step's bidirectional ranges.
#[derive(Clone, Debug, PartialEq)]
pub struct Attend {
    /// Query head `h` reads KV head `h / (heads / kv_heads)`.
    pub queries: BufferId,
    /// The queries that score the window's attention sinks, if they differ from `queries`. They are rotated as if the
    /// window had never slid, which keeps the sinks at a distance that the model was trained on.
    pub sink_queries: Option<BufferId>,
    /// The keys and values. Several layers of a model may attend to the same ones.
    pub layer: KvLayerId,
    /// Divides the scores before the softmax.
    pub score_divisor: f32,
    /// If it is `c`, each divided score `s` becomes c × tanh(s ÷ c).
    pub soft_cap: Option<f32>,
    /// gpt-oss's learned sinks: one score for each query head, which joins the softmax undivided and uncapped, as if
    /// for a key whose value is zero.
    pub null_logits: Option<VectorId>,
    /// As wide as the queries.
    pub output: BufferId,
}

/// Ends a step: computes the logits of the step's outputs, and keeps the hidden states that the step asks for.
#[derive(Clone, Debug, PartialEq)]
pub struct Logits {
    /// The final hidden states.
    pub input: BufferId,
    /// One row for each token of the rank's [`vocab_slice`](super::Program::vocab_slice). It may be the embedding.
    pub head: MatrixId,
    /// Divides the logits.
    pub divisor: f32,
    /// If it is `c`, each divided logit `x` becomes c × tanh(x ÷ c).
    pub soft_cap: Option<f32>,
}

/// A buffer, weight or cache layer that an operation refers to. It lets a pass rewrite operations without knowing their
/// kinds.
pub(super) enum Operand<'a> {
    Input(&'a mut BufferId),
    Output(&'a mut BufferId),
    Matrix(&'a mut MatrixId),
    Vector(&'a mut VectorId),
    KvLayer(&'a mut KvLayerId),
    StateLayer(&'a mut StateLayerId),
}

impl Op {
    /// The name of the variant.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Embed(_) => "Embed",
            Self::Norm(_) => "Norm",
            Self::MatMul(_) => "MatMul",
            Self::Activate(_) => "Activate",
            Self::Add(_) => "Add",
            Self::Scale(_) => "Scale",
            Self::Slice(_) => "Slice",
            Self::Gather(_) => "Gather",
            Self::Rope(_) => "Rope",
            Self::WriteKv(_) => "WriteKv",
            Self::Attend(_) => "Attend",
            Self::HeadMatMul(_) => "HeadMatMul",
            Self::WriteLatent(_) => "WriteLatent",
            Self::AttendLatent(_) => "AttendLatent",
            Self::Conv(_) => "Conv",
            Self::Scan(_) => "Scan",
            Self::Route(_) => "Route",
            Self::ExpertMatMul(_) => "ExpertMatMul",
            Self::Combine(_) => "Combine",
            Self::LayerNorm(_) => "LayerNorm",
            Self::Gelu(_) => "Gelu",
            Self::Feed(_) => "Feed",
            Self::Output(_) => "Output",
            Self::Pause => "Pause",
            Self::KeepWanted => "KeepWanted",
            Self::Logits(_) => "Logits",
        }
    }

    /// The buffers that the operation reads.
    pub fn inputs(&self) -> Vec<BufferId> {
        let input = |operand| if let Operand::Input(id) = operand { Some(*id) } else { None };
        self.clone().operands().into_iter().filter_map(input).collect()
    }

    /// The buffers that the operation writes.
    pub fn outputs(&self) -> Vec<BufferId> {
        let output = |operand| if let Operand::Output(id) = operand { Some(*id) } else { None };
        self.clone().operands().into_iter().filter_map(output).collect()
    }

    pub(super) fn operands(&mut self) -> Vec<Operand<'_>> {
        use Operand::{Input, KvLayer, Matrix, Output, StateLayer, Vector};
        match self {
            Self::Embed(Embed { table, output }) => vec![Matrix(table), Output(output)],
            Self::Norm(Norm { input, weight, output, .. }) => {
                vec![Input(input), Vector(weight), Output(output)]
            }
            Self::MatMul(MatMul { input, matrix, bias, outputs }) => {
                let mut operands = vec![Input(input), Matrix(matrix)];
                operands.extend(bias.as_mut().map(Vector));
                operands.extend(outputs.iter_mut().map(Output));
                operands
            }
            Self::Activate(Activate { gate, up, output, .. }) => vec![Input(gate), Input(up), Output(output)],
            Self::Add(Add { residual, update, output, .. }) => {
                vec![Input(residual), Input(update), Output(output)]
            }
            Self::Scale(Scale {
                input,
                factor: Factor::Learned(weight) | Factor::Columns(weight),
                output,
            }) => {
                vec![Input(input), Vector(weight), Output(output)]
            }
            Self::Scale(Scale { input, factor: Factor::Sigmoid(gates), output }) => {
                vec![Input(input), Input(gates), Output(output)]
            }
            Self::Scale(Scale { input, output, .. })
            | Self::Slice(Slice { input, output, .. })
            | Self::Gather(Gather { input, output })
            | Self::Gelu(Gelu { input, output, .. })
            | Self::Feed(Feed { base: FeedBase::Replaced(input) | FeedBase::Added(input), output, .. })
            | Self::Rope(Rope { input, output, .. }) => {
                vec![Input(input), Output(output)]
            }
            Self::WriteKv(WriteKv { keys, values, layer }) => {
                vec![Input(keys), Input(values), KvLayer(layer)]
            }
            Self::Attend(Attend { queries, sink_queries, layer, null_logits, output, .. }) => {
                let mut operands = vec![Input(queries), KvLayer(layer), Output(output)];
                operands.extend(sink_queries.as_mut().map(Input));
                operands.extend(null_logits.as_mut().map(Vector));
                operands
            }
            Self::HeadMatMul(HeadMatMul { input, matrix, output }) => {
                vec![Input(input), Matrix(matrix), Output(output)]
            }
            Self::WriteLatent(WriteLatent { latents, rotated_keys, layer }) => {
                vec![Input(latents), Input(rotated_keys), KvLayer(layer)]
            }
            Self::AttendLatent(AttendLatent { queries, rotated_queries, layer, output, .. }) => {
                vec![Input(queries), Input(rotated_queries), KvLayer(layer), Output(output)]
            }
            Self::Conv(Conv { input, weights, bias, layer, output }) => {
                let mut operands = vec![Input(input), Vector(weights), StateLayer(layer), Output(output)];
                operands.extend(bias.as_mut().map(Vector));
                operands
            }
            Self::Scan(Scan {
                queries,
                keys,
                values,
                time_steps,
                time_bias,
                log_rates,
                rule,
                layer,
                output,
                ..
            }) => {
                let mut operands = vec![Input(queries), Input(keys), Input(values), Input(time_steps)];
                operands.extend([Vector(time_bias), Vector(log_rates), StateLayer(layer), Output(output)]);
                operands.push(match rule {
                    Rule::Delta { strengths } => Input(strengths),
                    Rule::Mamba { skips, .. } => Vector(skips),
                });
                operands
            }
            Self::Route(Route { logits, selection_bias, expert_scales, choices, .. }) => {
                let mut operands = vec![Input(logits), Output(choices)];
                operands.extend(selection_bias.iter_mut().chain(expert_scales).map(Vector));
                operands
            }
            Self::ExpertMatMul(ExpertMatMul { input, choices, matrices, biases, outputs }) => {
                let mut operands = vec![Input(input), Input(choices)];
                operands.extend(matrices.iter_mut().map(Matrix));
                operands.extend(biases.iter_mut().map(Vector));
                operands.extend(outputs.iter_mut().map(Output));
                operands
            }
            Self::Combine(Combine { input, choices, output }) => {
                vec![Input(input), Input(choices), Output(output)]
            }
            Self::LayerNorm(LayerNorm { input, weight, bias, output, .. }) => {
                vec![Input(input), Vector(weight), Vector(bias), Output(output)]
            }
            Self::Feed(Feed { base: FeedBase::None, output, .. }) => vec![Output(output)],
            Self::Output(output) => vec![Input(&mut output.input)],
            Self::KeepWanted | Self::Pause => Vec::new(),
            Self::Logits(Logits { input, head, .. }) => vec![Input(input), Matrix(head)],
        }
    }
}
