//! Random programs.

use baton_check::SeededRng;
use baton_fixtures::random_checkpoint;
use baton_model::Window;
use baton_model::program::*;

pub(super) const WIDTH: usize = 64;
const HEAD_SIZE: usize = 32;
const EXPERTS: usize = 9;
const SHARES: usize = 2;

/// Writes a valid program that no family would: any operation may read any earlier buffer. Most buffers
/// are equally wide, and recent ones are likelier, so that neighbours often match a rule or nearly do.
pub(super) struct Generator {
    program: Program,
    rng: SeededRng,
    /// Only a program can make a vector, so new ones are copies of this.
    vector: Vector,
    /// The buffers that have a row of [`WIDTH`] for each token.
    plain: Vec<BufferId>,
}

impl Generator {
    pub(super) fn program(seed: u64) -> Program {
        let checkpoint = random_checkpoint(&[("head_dim", HEAD_SIZE.into())]).unwrap();
        let mut program = checkpoint.program().probes(ProbeWidths::Narrow).remove(0);
        assert_eq!(program.hidden, WIDTH);
        program.matrices.truncate(1);
        program.ops.clear();
        program.buffers.clear();
        let vector = program.vectors.remove(0);
        program.vectors.clear();
        program.cache = Cache::default();
        // The second rotation turns only a part of each head.
        program.rotations.push(program.rotations[0].clone());
        program.rotations[1].inverse_frequencies.truncate(5);

        let mut generator = Self { program, rng: SeededRng::new(seed), vector, plain: Vec::new() };
        let output = generator.output();
        generator.push(Op::Embed(Embed { table: MatrixId(0), output }));
        generator.attention();
        for _ in 0..24 {
            generator.any_op();
        }
        generator.finish()
    }

    fn finish(mut self) -> Program {
        let input = self.latest(0);
        let input = self.norm(input, WIDTH);
        let divisor = self.rng.choose(&[1.0, 3.0]);
        let soft_cap = self.soft_cap();
        self.push(Op::Logits(Logits { input, head: MatrixId(0), divisor, soft_cap }));
        let ops = &mut self.program.ops;
        let writes = |op: &Op| matches!(op, Op::WriteKv(_) | Op::WriteLatent(_) | Op::Conv(_) | Op::Scan(_));
        let earliest = 1 + ops.iter().rposition(writes).unwrap();
        ops.insert(earliest + self.rng.below(ops.len() - 1 - earliest), Op::KeepWanted);
        self.program
    }

    fn any_op(&mut self) {
        let input = self.input();
        let other = self.earlier();
        match self.rng.below(20) {
            0 => {
                let length = self.rng.choose(&[WIDTH, HEAD_SIZE]);
                self.norm(input, length);
            }
            1 | 2 => {
                let outputs = self.rng.choose(&[1, 1, 2, 3]);
                self.matmul(input, outputs);
            }
            3 => {
                // A norm keeps the products from growing with each activation.
                let normed = self.norm(input, WIDTH);
                self.matmul(normed, 2);
                let back = self.rng.choose(&[1, 1, 1, 0]);
                let gate = self.latest(back);
                let up = self.input();
                let output = self.output();
                self.activate(gate, up, output);
            }
            4..7 => {
                let scale = self.rng.choose(&[1.0, 0.3]);
                let output = self.output();
                self.push(Op::Add(Add { residual: other, update: input, scale, output }));
            }
            7 => {
                let output = self.output();
                self.push(Op::Gather(Gather { input, output }));
            }
            8 => _ = self.rope(input),
            9 => {
                let learned = Factor::Learned(self.vector(1));
                let factors = [
                    Factor::Constant(0.7),
                    learned,
                    Factor::ByPosition { growth: 0.1, period: 4 },
                    Factor::Columns(self.vector(WIDTH)),
                    Factor::Sigmoid(self.heads()),
                ];
                let factor = self.rng.choose(&factors);
                let output = self.output();
                self.push(Op::Scale(Scale { input, factor, output }));
            }
            10 => {
                let matrix = self.matrix(2 * WIDTH);
                let wide = self.buffer(2 * WIDTH, 1);
                self.push(Op::MatMul(MatMul { input, matrix, bias: None, outputs: vec![wide] }));
                let output = self.output();
                self.push(Op::Slice(Slice { input: wide, start: 48, output }));
            }
            11 => self.experts(input),
            12 => self.conv(input),
            13 | 14 => self.scan(input),
            15 => self.head_matmul(input),
            16 => self.latent_attention(),
            17 => {
                let weight = self.vector(WIDTH);
                let bias = self.vector(WIDTH);
                let output = self.output();
                self.push(Op::LayerNorm(LayerNorm { input, weight, bias, epsilon: 1e-6, output }));
            }
            18 => {
                let is_exact = self.rng.choose(&[false, true]);
                let output = self.output();
                self.push(Op::Gelu(Gelu { input, is_exact, output }));
            }
            _ => self.attention(),
        }
    }

    fn activate(&mut self, gate: BufferId, up: BufferId, output: BufferId) {
        let functions = [
            Activation::Silu,
            Activation::Gelu,
            Activation::Sigmoid,
            Activation::Relu,
            Activation::Clamped { slope: 1.7, limit: 2.0 },
        ];
        let function = self.rng.choose(&functions);
        self.push(Op::Activate(Activate { function, gate, up, output }));
    }

    fn experts(&mut self, input: BufferId) {
        let input = self.norm(input, WIDTH);
        let per_token = self.rng.choose(&[1, 3]);
        let choices = self.buffer(16, 1);
        let route = Route {
            logits: input,
            experts: EXPERTS,
            per_token,
            scoring: self.rng.choose(&[Scoring::Softmax, Scoring::Sigmoid]),
            selection_bias: self.optional_vector(EXPERTS),
            groups: self.rng.choose(&[None, Some(ExpertGroups { count: 3, kept: 2 })]),
            normalize: self.rng.choose(&[false, true]),
            scale: 1.5,
            expert_scales: self.optional_vector(EXPERTS),
            choices,
        };
        self.push(Op::Route(route));
        let [gate, up, activated, gathered, results] = [(); 5].map(|()| self.buffer(WIDTH, per_token));
        self.expert_matmul(input, choices, vec![gate, up]);
        self.activate(gate, up, activated);
        self.push(Op::Gather(Gather { input: activated, output: gathered }));
        self.expert_matmul(gathered, choices, vec![results]);
        let output = self.output();
        self.push(Op::Combine(Combine { input: results, choices, output }));
    }

    fn expert_matmul(&mut self, input: BufferId, choices: BufferId, outputs: Vec<BufferId>) {
        let rows = outputs.len() * WIDTH;
        let matrices = (0..EXPERTS).map(|_| self.matrix(rows)).collect();
        let biases = (0..self.rng.choose(&[0, EXPERTS])).map(|_| self.vector(rows)).collect();
        self.push(Op::ExpertMatMul(ExpertMatMul { input, choices, matrices, biases, outputs }));
    }

    fn soft_cap(&mut self) -> Option<f32> {
        self.rng.choose(&[None, Some(2.0)])
    }

    fn attention(&mut self) {
        let (keys, values, queries) = (self.heads(), self.earlier(), self.heads());
        let window =
            self.rng.choose(&[None, Some(Window { size: 9, sinks: 0 }), Some(Window { size: 7, sinks: 2 })]);
        let sink_queries = window.filter(|window| window.sinks > 0).map(|_| self.heads());

        let layer = self.kv_layer(window, None);
        self.push(Op::WriteKv(WriteKv { keys, values, layer }));
        let output = self.output();
        let soft_cap = self.soft_cap();
        let null_logits = self.optional_vector(WIDTH / HEAD_SIZE);
        let score_divisor = 9.0;
        self.push(Op::Attend(Attend {
            queries,
            sink_queries,
            layer,
            score_divisor,
            soft_cap,
            null_logits,
            output,
        }));
    }

    fn latent_attention(&mut self) {
        let (normed, queries, rotated_queries) = (self.heads(), self.heads(), self.heads());
        let [latents, rotated_keys] = [0, HEAD_SIZE].map(|start| {
            let output = self.buffer(HEAD_SIZE, 1);
            self.push(Op::Slice(Slice { input: normed, start, output }));
            output
        });
        let layer = self.kv_layer(None, Some(HEAD_SIZE));
        let output = self.output();
        self.push(Op::WriteLatent(WriteLatent { latents, rotated_keys, layer }));
        self.push(Op::AttendLatent(AttendLatent {
            queries,
            rotated_queries,
            layer,
            score_divisor: 9.0,
            output,
        }));
    }

    /// A layer in a cache group of its own.
    fn kv_layer(&mut self, window: Option<Window>, rotated_size: Option<usize>) -> KvLayerId {
        let cache = &mut self.program.cache;
        let layer = KvLayer {
            kv_heads: if rotated_size.is_some() { 1 } else { WIDTH / HEAD_SIZE },
            head_size: HEAD_SIZE,
            rotated_size,
            encoding: Default::default(),
            window,
            group: cache.groups.len(),
            offset: 0,
        };
        cache.layers.push(layer);
        cache.groups.push(window);
        cache.page_bytes = cache.page_bytes.max(layer.page_bytes());
        KvLayerId(cache.layers.len() - 1)
    }

    fn head_matmul(&mut self, input: BufferId) {
        let matrix = self.matrix(WIDTH);
        let output = self.output();
        self.program[matrix].inputs = HEAD_SIZE;
        self.push(Op::HeadMatMul(HeadMatMul { input, matrix, output }));
    }

    fn conv(&mut self, input: BufferId) {
        let weights = self.vector(CONV_TAPS * WIDTH);
        let bias = self.optional_vector(WIDTH);
        let layer = self.state_layer(1);
        let output = self.output();
        self.push(Op::Conv(Conv { input, weights, bias, layer, output }));
    }

    fn scan(&mut self, values: BufferId) {
        let queries = self.heads();
        let keys = self.heads();
        let time_steps = self.earlier();
        let key_size = self.rng.choose(&[HEAD_SIZE, WIDTH]);
        let first_head = self.rng.choose(&[0, 15]);
        let [time_bias, log_rates, skips] = [(); 3].map(|()| self.vector(first_head + WIDTH / HEAD_SIZE));
        let rules =
            [Rule::Delta { strengths: self.heads() }, Rule::Mamba { skips, least_step: 0.1, most_step: 0.5 }];
        let rule = self.rng.choose(&rules);
        let layer = self.state_layer(WIDTH / SHARES / 16 * key_size / 16);
        let output = self.output();
        self.push(Op::Scan(Scan {
            queries,
            keys,
            values,
            key_size,
            first_head,
            time_steps,
            time_bias,
            log_rates,
            rule,
            layer,
            output,
        }));
    }

    fn state_layer(&mut self, blocks: usize) -> StateLayerId {
        let state = &mut self.program.cache.state;
        (state.shares, state.page_blocks) = (SHARES, self.program.cache.page_bytes / SHARES / BLOCK_BYTES);
        state.layers.push(StateLayer { blocks: state.blocks()..state.blocks() + blocks });
        StateLayerId(state.layers.len() - 1)
    }

    /// Queries, keys or gates. They are always normed, which keeps the scores small and the gates from shutting.
    fn heads(&mut self) -> BufferId {
        let input = self.input();
        let length = self.rng.choose(&[WIDTH, HEAD_SIZE]);
        let normed = self.norm(input, length);
        if self.rng.below(3) == 0 { normed } else { self.rope(normed) }
    }

    fn norm(&mut self, input: BufferId, length: usize) -> BufferId {
        let weight = self.vector(length);
        let output = self.output();
        self.push(Op::Norm(Norm { input, weight, epsilon: 1e-6, output }));
        output
    }

    fn rope(&mut self, input: BufferId) -> BufferId {
        let last_position = self.rng.choose(&[None, None, Some(8)]);
        let output = self.output();
        let rotation = RotationId(self.rng.below(2));
        self.push(Op::Rope(Rope { input, rotation, last_position, output }));
        output
    }

    /// Now and then it shares the matrix of the matmul before it.
    fn matmul(&mut self, input: BufferId, outputs: usize) {
        let last = MatrixId(self.program.matrices.len() - 1);
        let rows = outputs * WIDTH;
        let shares = self.program[last].outputs == rows
            && self.program[last].inputs == WIDTH
            && self.rng.below(3) == 0;
        let matrix = if shares { last } else { self.matrix(rows) };
        let bias = self.optional_vector(rows);
        let outputs = (0..outputs).map(|_| self.output()).collect();
        self.push(Op::MatMul(MatMul { input, matrix, bias, outputs }));
    }

    fn matrix(&mut self, outputs: usize) -> MatrixId {
        let mut matrix = self.program.matrices[0].clone();
        matrix.outputs = outputs;
        self.program.matrices.push(matrix);
        MatrixId(self.program.matrices.len() - 1)
    }

    fn optional_vector(&mut self, length: usize) -> Option<VectorId> {
        self.rng.choose(&[false, true]).then(|| self.vector(length))
    }

    fn vector(&mut self, length: usize) -> VectorId {
        let mut vector = self.vector.clone();
        vector.length = length;
        self.program.vectors.push(vector);
        VectorId(self.program.vectors.len() - 1)
    }

    fn input(&mut self) -> BufferId {
        if self.rng.below(5) == 0 { self.earlier() } else { self.latest(0) }
    }

    fn earlier(&mut self) -> BufferId {
        let back = self.rng.below(self.plain.len().min(6));
        self.latest(back)
    }

    fn latest(&self, back: usize) -> BufferId {
        self.plain[self.plain.len() - 1 - back]
    }

    fn output(&mut self) -> BufferId {
        let output = self.buffer(WIDTH, 1);
        self.plain.push(output);
        output
    }

    fn buffer(&mut self, width: usize, rows_per_token: usize) -> BufferId {
        let buffers = &mut self.program.buffers;
        let name = format!("b{}", buffers.len());
        let head_size = Some(HEAD_SIZE);
        buffers.push(Buffer { name, width, whole_width: width, head_size, rows_per_token });
        BufferId(buffers.len() - 1)
    }

    fn push(&mut self, op: Op) {
        self.program.ops.push(op);
    }
}
