//! Builds the program of a whole model, one operation at a time. Sharding among ranks comes later.

use baton_core::Window;
use baton_quant::KvEncoding;

use super::*;

/// Each method appends an operation to the program, and returns the buffers that the operation writes.
pub(crate) struct Builder(Program);

/// The inputs of a [`WriteLatent`] and of the [`AttendLatent`] after it.
pub(crate) struct LatentInputs {
    pub(crate) latents: BufferId,
    pub(crate) rotated_keys: BufferId,
    pub(crate) queries: BufferId,
    pub(crate) rotated_queries: BufferId,
}

/// A depthwise convolution's weights for some of its columns.
pub(crate) struct ConvWeights {
    /// A row of [`CONV_TAPS`] values for each column.
    pub(crate) taps: TensorPart,
    pub(crate) bias: Option<TensorPart>,
}

impl Builder {
    pub(crate) fn new(vocab: usize, hidden: usize, context: usize) -> Self {
        Self(Program::empty(vocab, hidden, context))
    }

    pub(crate) fn finish(self) -> Program {
        let mut program = self.0;
        // Only the last stage has results that are wanted, but each stage needs every token of the one before it. So a
        // program with stages skips no tokens.
        if !program.ops.contains(&Op::Pause) {
            program.insert_keep_wanted();
        }
        program.lay_out_cache();
        program
    }

    /// Lets up to `longest` tokens attend to each other in both directions. See [`Program::longest_bidirectional`].
    pub(crate) fn allow_bidirectional(&mut self, longest: usize) {
        self.0.longest_bidirectional = longest;
    }

    pub(crate) fn width(&self, buffer: BufferId) -> usize {
        self.0[buffer].width
    }

    /// Records the residual before the first layer, between two layers or after the last.
    pub(crate) fn mark_layer_bound(&mut self, residual: BufferId) {
        self.0.layer_bounds.push(residual);
    }

    /// Declares the matrix in the tensor `name`, which has a row of `width` for each token of the vocabulary.
    pub(crate) fn vocab_matrix(&mut self, name: &str, width: usize) -> MatrixId {
        self.matrix(vec![TensorPart::whole(name.to_owned(), &[self.0.vocab, width])])
    }

    pub(crate) fn embed(&mut self, table: MatrixId) -> BufferId {
        let output = self.0.add_buffer(Buffer::new("embedding", self.0[table].inputs));
        self.0.ops.push(Op::Embed(Embed { table, output }));
        output
    }

    /// An RMS norm over each whole row.
    pub(crate) fn rms_norm(&mut self, input: BufferId, module: Scope, norm: RmsNorm) -> BufferId {
        self.norm_runs(input, self.width(input), module, norm)
    }

    /// An RMS norm over each run of `length` columns, such as a head. All runs use the same weights.
    pub(crate) fn norm_runs(
        &mut self,
        input: BufferId,
        length: usize,
        module: Scope,
        norm: RmsNorm,
    ) -> BufferId {
        let parts = norm.tensor.map(|name| module.tensor(name, &[length])).into_iter().collect();
        let weight = self.0.add_vector(Vector { length, parts, adjustment: norm.adjustment });
        let output = self.buffer_like(input, module.last_name());
        self.0.ops.push(Op::Norm(Norm { input, weight, epsilon: norm.epsilon, output }));
        output
    }

    pub(crate) fn layer_norm(&mut self, input: BufferId, module: Scope, epsilon: f32) -> BufferId {
        let width = self.width(input);
        let [weight, bias] = ["weight", "bias"].map(|name| self.vector(vec![module.tensor(name, &[width])]));
        let output = self.buffer_like(input, module.last_name());
        self.0.ops.push(Op::LayerNorm(LayerNorm { input, weight, bias, epsilon, output }));
        output
    }

    pub(crate) fn gelu(&mut self, input: BufferId, is_exact: bool) -> BufferId {
        let output = self.buffer_like(input, "activated".to_owned());
        self.0.ops.push(Op::Gelu(Gelu { input, is_exact, output }));
        output
    }

    /// Reads `width` columns of the step's features, from column `start` on.
    pub(crate) fn feed(&mut self, base: FeedBase, start: usize, width: usize) -> BufferId {
        let output = self.0.add_buffer(Buffer::new("fed", width));
        self.0.ops.push(Op::Feed(Feed { base, start, output }));
        output
    }

    pub(crate) fn output(&mut self, input: BufferId) {
        self.0.hidden = self.0.hidden.max(self.width(input));
        self.0.ops.push(Op::Output(Output { input }));
    }

    pub(crate) fn pause(&mut self) {
        self.0.ops.push(Op::Pause);
    }

    /// Applies several linear layers to one input, as one matmul. Either all of them have a bias, or none has.
    pub(crate) fn matmul<const N: usize>(&mut self, input: BufferId, linears: [Linear; N]) -> [BufferId; N] {
        let (matrix, bias) = self.stack(&linears);
        let outputs = linears.each_ref().map(|linear| self.linear_output(linear, 1));
        self.0.ops.push(Op::MatMul(MatMul { input, matrix, bias, outputs: outputs.to_vec() }));
        outputs
    }

    pub(crate) fn activate(&mut self, function: Activation, gate: BufferId, up: BufferId) -> BufferId {
        let output = self.buffer_like(gate, "activated".to_owned());
        self.0.ops.push(Op::Activate(Activate { function, gate, up, output }));
        output
    }

    pub(crate) fn add(&mut self, residual: BufferId, update: BufferId) -> BufferId {
        self.add_scaled(residual, update, 1.0)
    }

    pub(crate) fn add_scaled(&mut self, residual: BufferId, update: BufferId, scale: f32) -> BufferId {
        let output = self.buffer_like(residual, format!("after_{}", self.0[update].name));
        self.0.ops.push(Op::Add(Add { residual, update, scale, output }));
        output
    }

    pub(crate) fn scale(&mut self, input: BufferId, factor: Factor) -> BufferId {
        if factor == Factor::Constant(1.0) {
            return input;
        }
        let output = self.buffer_like(input, format!("{}_scaled", self.0[input].name));
        self.0.ops.push(Op::Scale(Scale { input, factor, output }));
        output
    }

    /// Copies `width` columns of `input`, from column `start` on.
    pub(crate) fn slice(&mut self, input: BufferId, start: usize, width: usize) -> BufferId {
        let output = self.0.add_buffer(Buffer::new(format!("{}_part", self.0[input].name), width));
        self.0.ops.push(Op::Slice(Slice { input, start, output }));
        output
    }

    /// Marks a buffer's columns as attention heads, so that each rank keeps only its own heads.
    pub(crate) fn split_heads(&mut self, input: BufferId, head_size: usize) -> BufferId {
        let output = self.slice(input, 0, self.width(input));
        self.0[output].head_size = Some(head_size);
        output
    }

    /// Rotates each head. [`Rope::last_position`] explains `last_position`.
    pub(crate) fn rope(
        &mut self,
        input: BufferId,
        rotation: &Rotation,
        last_position: Option<usize>,
    ) -> BufferId {
        let known = self.0.rotations.iter().position(|known| known == rotation);
        let index = known.unwrap_or_else(|| {
            self.0.rotations.push(rotation.clone());
            self.0.rotations.len() - 1
        });
        let suffix = if last_position.is_some() { "for_sinks" } else { "rotated" };
        let output = self.buffer_like(input, format!("{}_{suffix}", self.0[input].name));
        self.0.ops.push(Op::Rope(Rope { input, rotation: RotationId(index), last_position, output }));
        output
    }

    /// Keeps the keys and values in a new layer of the cache.
    pub(crate) fn write_kv(&mut self, keys: BufferId, values: BufferId, window: Option<Window>) -> KvLayerId {
        let head_size = self.0[keys].head_size.expect("keys are attention heads");
        let layer = self.kv_layer(self.0[keys].heads(), head_size);
        self.0[layer].window = window;
        self.0.ops.push(Op::WriteKv(WriteKv { keys, values, layer }));
        layer
    }

    /// Writes the keys and values to the cache's only layer, which each later layer overwrites. An encoder needs no
    /// more, because it computes a whole input in one step.
    pub(crate) fn write_scratch_kv(&mut self, keys: BufferId, values: BufferId) -> KvLayerId {
        if self.0.cache.layers.is_empty() {
            return self.write_kv(keys, values, None);
        }
        let layer = KvLayerId(0);
        self.0.ops.push(Op::WriteKv(WriteKv { keys, values, layer }));
        layer
    }

    /// Keeps the latents and the rotated keys in a new layer of the cache, and attends to them.
    pub(crate) fn attend_latent(&mut self, latent: LatentInputs, score_divisor: f32) -> BufferId {
        let LatentInputs { latents, rotated_keys, queries, rotated_queries } = latent;
        let layer = self.kv_layer(1, self.width(latents));
        self.0[layer].rotated_size = Some(self.width(rotated_keys));
        self.0.ops.push(Op::WriteLatent(WriteLatent { latents, rotated_keys, layer }));
        let output = self.buffer_like(queries, "attended".to_owned());
        self.0.ops.push(Op::AttendLatent(AttendLatent {
            queries,
            rotated_queries,
            layer,
            score_divisor,
            output,
        }));
        output
    }

    /// Multiplies each head by a matrix of its own. `weights` has the rows of those matrices, head after head.
    pub(crate) fn head_matmul(&mut self, input: BufferId, name: &str, weights: TensorPart) -> BufferId {
        let width = weights.rows.len();
        let head_size = Some(width / self.0[input].heads());
        let output = self.0.add_buffer(Buffer { head_size, ..Buffer::new(name, width) });
        let matrix = self.matrix(vec![weights]);
        self.0.ops.push(Op::HeadMatMul(HeadMatMul { input, matrix, output }));
        output
    }

    pub(crate) fn conv(&mut self, input: BufferId, weights: ConvWeights) -> BufferId {
        let bias = weights.bias.map(|bias| self.vector(vec![bias]));
        let weights = self.vector((0..CONV_TAPS).map(|tap| weights.taps.clone().column(tap)).collect());
        let layer = self.0.add_state_layer();
        let output = self.buffer_like(input, format!("{}_convolved", self.0[input].name));
        self.0.ops.push(Op::Conv(Conv { input, weights, bias, layer, output }));
        output
    }

    /// Appends a [`Scan`]. `complete` makes it, given its new state layer and its output buffer.
    pub(crate) fn scan(
        &mut self,
        values: BufferId,
        complete: impl FnOnce(StateLayerId, BufferId) -> Scan,
    ) -> BufferId {
        let output = self.buffer_like(values, "scanned".to_owned());
        let scan = complete(self.0.add_state_layer(), output);
        self.0.ops.push(Op::Scan(scan));
        output
    }

    /// Appends an [`Attend`]. `complete` makes it, given its output buffer.
    pub(crate) fn attend(
        &mut self,
        queries: BufferId,
        complete: impl FnOnce(BufferId) -> Attend,
    ) -> BufferId {
        let output = self.buffer_like(queries, "attended".to_owned());
        self.0.ops.push(Op::Attend(complete(output)));
        output
    }

    /// Appends a [`Route`]. `complete` makes it, given the buffer for its choices.
    pub(crate) fn route(&mut self, per_token: usize, complete: impl FnOnce(BufferId) -> Route) -> BufferId {
        let choices = self.0.add_buffer(Buffer::new("choices", (2 * per_token).next_multiple_of(16)));
        self.0.ops.push(Op::Route(complete(choices)));
        choices
    }

    /// A [`Self::matmul`] for each of the `per_token` experts that a token chose. `experts` has the linear layers of
    /// each expert.
    pub(crate) fn expert_matmul<const N: usize>(
        &mut self,
        input: BufferId,
        choices: BufferId,
        per_token: usize,
        experts: &[[Linear; N]],
    ) -> [BufferId; N] {
        let (matrices, biases): (Vec<_>, Vec<_>) = experts.iter().map(|linears| self.stack(linears)).unzip();
        let biases = biases.into_iter().flatten().collect();
        let outputs = experts[0].each_ref().map(|linear| self.linear_output(linear, per_token));
        self.0.ops.push(Op::ExpertMatMul(ExpertMatMul {
            input,
            choices,
            matrices,
            biases,
            outputs: outputs.to_vec(),
        }));
        outputs
    }

    pub(crate) fn combine(&mut self, input: BufferId, choices: BufferId) -> BufferId {
        let output = self.0.add_buffer(Buffer::new("combined", self.width(input)));
        self.0.ops.push(Op::Combine(Combine { input, choices, output }));
        output
    }

    pub(crate) fn logits(&mut self, logits: Logits) {
        self.0.ops.push(Op::Logits(logits));
    }

    pub(crate) fn vector(&mut self, parts: Vec<TensorPart>) -> VectorId {
        let length = parts.iter().map(TensorPart::height).sum();
        self.0.add_vector(Vector { length, parts, adjustment: Adjustment::NONE })
    }

    /// Adds a layer to the cache. [`Self::finish`] chooses its group and its offset, once all layers are known.
    fn kv_layer(&mut self, kv_heads: usize, head_size: usize) -> KvLayerId {
        let encoding = KvEncoding::Bf16;
        let layer =
            KvLayer { kv_heads, head_size, rotated_size: None, encoding, window: None, group: 0, offset: 0 };
        self.0.cache.layers.push(layer);
        KvLayerId(self.0.cache.layers.len() - 1)
    }

    fn matrix(&mut self, parts: Vec<TensorPart>) -> MatrixId {
        let outputs = parts.iter().map(TensorPart::height).sum();
        self.0.matrices.push(Matrix { outputs, inputs: parts[0].width(), encoding: None, parts });
        MatrixId(self.0.matrices.len() - 1)
    }

    /// Stacks the layers' weights into one matrix, and their biases into one vector.
    fn stack(&mut self, linears: &[Linear]) -> (MatrixId, Option<VectorId>) {
        let matrix = self.matrix(linears.iter().map(|linear| linear.weight.clone()).collect());
        let biases: Option<Vec<TensorPart>> = linears.iter().map(|linear| linear.bias.clone()).collect();
        (matrix, biases.map(|parts| self.vector(parts)))
    }

    fn linear_output(&mut self, linear: &Linear, rows_per_token: usize) -> BufferId {
        let buffer = Buffer::new(&linear.name, linear.width());
        self.0.add_buffer(Buffer { head_size: linear.head_size, rows_per_token, ..buffer })
    }

    fn buffer_like(&mut self, other: BufferId, name: String) -> BufferId {
        self.0.add_buffer(Buffer { name, ..self.0[other].clone() })
    }
}
