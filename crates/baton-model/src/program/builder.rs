//! Writes down a program, one operation at a time. It describes the whole model, and knows nothing of ranks.

use baton_core::Window;

use super::*;

/// A module in the checkpoint, such as `layers.3.self_attn`. Its tensors' names start with it.
#[derive(Clone)]
pub(crate) struct Scope(String);

impl Scope {
    pub(crate) fn new(path: impl Into<String>) -> Self {
        Self(path.into())
    }

    /// A module within this one.
    pub(crate) fn scope(&self, name: &str) -> Self {
        Self(format!("{}.{name}", self.0))
    }

    fn tensor(&self, name: &str, dimensions: &[usize]) -> Part {
        Part::whole(self.scope(name).0, dimensions)
    }

    fn last_name(&self) -> String {
        self.0.rsplit('.').next().unwrap_or_default().to_owned()
    }
}

/// One of the linear layers of a [`MatMul`].
pub(crate) struct Linear {
    module: Scope,
    outputs: usize,
    head_size: Option<usize>,
}

impl Linear {
    pub(crate) fn new(module: Scope, outputs: usize) -> Self {
        Self { module, outputs, head_size: None }
    }

    /// A layer whose outputs are attention heads.
    pub(crate) fn heads(module: Scope, heads: usize, head_size: usize) -> Self {
        Self { module, outputs: heads * head_size, head_size: Some(head_size) }
    }
}

pub(crate) struct Builder(Program);

impl Builder {
    pub(crate) fn new(vocab: usize, hidden: usize, context: usize) -> Self {
        Self(Program::empty(vocab, hidden, context))
    }

    pub(crate) fn finish(self) -> Program {
        let mut program = self.0;
        program.insert_keep_wanted();
        program.cache = Cache::group(program.cache.layers);
        program
    }

    pub(crate) fn hidden(&self) -> usize {
        self.0.hidden
    }

    /// Records the residual before the first layer, between two layers or after the last.
    pub(crate) fn mark_layer_bound(&mut self, residual: BufferId) {
        self.0.layer_bounds.push(residual);
    }

    /// The tensor `name`, which has one row for each token.
    pub(crate) fn vocab_matrix(&mut self, name: &str) -> MatrixId {
        self.matrix(vec![Part::whole(name.to_owned(), &[self.0.vocab, self.0.hidden])])
    }

    pub(crate) fn embed(&mut self, table: MatrixId) -> BufferId {
        let output = self.buffer("embedding".to_owned(), self.0.hidden, None);
        self.0.ops.push(Op::Embed(Embed { table, output }));
        output
    }

    /// Norms each whole row.
    pub(crate) fn rms_norm(&mut self, input: BufferId, module: Scope, epsilon: f32) -> BufferId {
        self.norm(input, self.0[input].width, module, epsilon)
    }

    /// Norms each head apart, all with the same weights.
    pub(crate) fn head_norm(&mut self, input: BufferId, module: Scope, epsilon: f32) -> BufferId {
        self.norm(input, self.head_size(input), module, epsilon)
    }

    /// Applies linear layers without a bias to one input, as one product.
    pub(crate) fn matmul<const N: usize>(&mut self, input: BufferId, linears: [Linear; N]) -> [BufferId; N] {
        self.stacked_matmul(input, linears, None)
    }

    /// Applies linear layers that all have a bias to one input, as one product.
    pub(crate) fn matmul_with_bias<const N: usize>(
        &mut self,
        input: BufferId,
        linears: [Linear; N],
    ) -> [BufferId; N] {
        let bias = |linear: &Linear| linear.module.tensor("bias", &[linear.outputs]);
        let bias = self.vector(linears.iter().map(bias).collect());
        self.stacked_matmul(input, linears, Some(bias))
    }

    /// SiLU(gate) × up.
    pub(crate) fn swiglu(&mut self, gate: BufferId, up: BufferId) -> BufferId {
        let output = self.buffer_like(gate, "activated".to_owned());
        self.0.ops.push(Op::Activate(Activate { gate, up, output }));
        output
    }

    pub(crate) fn add(&mut self, residual: BufferId, update: BufferId) -> BufferId {
        let output = self.buffer_like(residual, format!("after_{}", self.0[update].name));
        self.0.ops.push(Op::Add(Add { residual, update, output }));
        output
    }

    /// See [`Rope`].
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
        let head_size = self.head_size(keys);
        let kv_heads = self.0[keys].width / head_size;
        let layer = KvLayerId(self.0.cache.layers.len());
        // `finish` chooses the group and the offset, once it knows all layers.
        self.0.cache.layers.push(KvLayer { kv_heads, head_size, window, group: 0, offset: 0 });
        self.0.ops.push(Op::WriteKv(WriteKv { keys, values, layer }));
        layer
    }

    /// See [`Attend`].
    pub(crate) fn attend(
        &mut self,
        queries: BufferId,
        sink_queries: Option<BufferId>,
        layer: KvLayerId,
    ) -> BufferId {
        let score_divisor = (self.head_size(queries) as f32).sqrt();
        let output = self.buffer_like(queries, "attended".to_owned());
        self.0.ops.push(Op::Attend(Attend { queries, sink_queries, layer, score_divisor, output }));
        output
    }

    pub(crate) fn logits(&mut self, input: BufferId, head: MatrixId) {
        self.0.ops.push(Op::Logits(Logits { input, head }));
    }

    fn norm(&mut self, input: BufferId, length: usize, module: Scope, epsilon: f32) -> BufferId {
        let weight = self.vector(vec![module.tensor("weight", &[length])]);
        let output = self.buffer_like(input, module.last_name());
        self.0.ops.push(Op::Norm(Norm { input, weight, epsilon, output }));
        output
    }

    fn stacked_matmul<const N: usize>(
        &mut self,
        input: BufferId,
        linears: [Linear; N],
        bias: Option<VectorId>,
    ) -> [BufferId; N] {
        let inputs = self.0[input].width;
        let weight = |linear: &Linear| linear.module.tensor("weight", &[linear.outputs, inputs]);
        let matrix = self.matrix(linears.iter().map(weight).collect());
        let outputs =
            linears.map(|linear| self.buffer(linear.module.last_name(), linear.outputs, linear.head_size));
        self.0.ops.push(Op::MatMul(MatMul { input, matrix, bias, outputs: outputs.to_vec() }));
        outputs
    }

    fn head_size(&self, heads: BufferId) -> usize {
        self.0[heads].head_size.expect("the buffer comes from a `Linear::heads`")
    }

    fn buffer(&mut self, name: String, width: usize, head_size: Option<usize>) -> BufferId {
        self.0.add_buffer(Buffer { name, width, whole_width: width, head_size })
    }

    fn buffer_like(&mut self, other: BufferId, name: String) -> BufferId {
        self.buffer(name, self.0[other].width, self.0[other].head_size)
    }

    fn matrix(&mut self, parts: Vec<Part>) -> MatrixId {
        let outputs = parts.iter().map(|part| part.rows.len()).sum();
        self.0.matrices.push(Matrix { outputs, inputs: parts[0].row_length(), parts });
        MatrixId(self.0.matrices.len() - 1)
    }

    fn vector(&mut self, parts: Vec<Part>) -> VectorId {
        let length = parts.iter().map(|part| part.rows.len()).sum();
        self.0.vectors.push(Vector { length, parts });
        VectorId(self.0.vectors.len() - 1)
    }
}
