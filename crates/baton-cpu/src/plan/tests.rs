//! What gets fused, and that neither fusion nor the arrangement of operations changes a result.

use baton_check::{Dice, Trial};
use baton_core::{PageId, TokenId};
use baton_engine::{Input, Row, Step};
use baton_fixtures::{open_fixture, random_checkpoint};
use baton_model::program::*;
use baton_model::{Device, Receipt, Window};

use super::{Form, Fusion, Plan};
use crate::lanes::Kernels;
use crate::{Cpu, CpuDevice, CpuOptions};

/// The calls of a plan. One that adds its result to the residual ends in `+`.
fn listing(plan: &Plan) -> Vec<String> {
    plan.calls
        .iter()
        .map(|call| format!("{}{}", call.name, if call.add.is_some() { " +" } else { "" }))
        .collect()
}

#[test]
fn a_layer_with_head_norms_takes_eight_calls_and_four_regions() {
    let checkpoint = random_checkpoint(&[("model_type", "qwen3".into())]).unwrap();
    let plan = Plan::new(checkpoint.program(), Fusion::On);
    let expected = [
        "embed",
        "norm",
        "matmul (q_proj, k_proj, v_proj)",
        "write KV",
        "keep wanted",
        "attention",
        "matmul (o_proj) +",
        "norm",
        "matmul (gated)",
        "matmul (down_proj) +",
        "norm",
        "matmul (logits)",
    ];
    assert_eq!(listing(&plan), expected);

    let two_layers = Plan::new(open_fixture("qwen3").unwrap().program(), Fusion::On);
    let forms: Vec<Form> = two_layers.layout.regions.iter().map(|region| region.form).collect();
    assert_eq!(forms, [Form::Rows, Form::Rows, Form::Inputs, Form::Inputs]);
}

#[test]
fn a_gather_adds_to_the_residual_or_writes_matmul_inputs() {
    let shards = random_checkpoint(&[]).unwrap().program().shards(2).unwrap();
    let plan = Plan::new(&shards[1], Fusion::On);
    let gathers = plan.calls.iter().filter(|call| call.name == "gather");
    let found: Vec<_> =
        gathers.map(|call| (call.add.is_some(), plan.layout.form(call.outputs()[0]))).collect();
    assert_eq!(found, [(false, Form::Inputs), (true, Form::Rows)].repeat(2));
}

const WIDTH: usize = 64;
const HEAD_SIZE: usize = 32;
const EXPERTS: usize = 9;

/// Writes a valid program that no family would: any operation may read any earlier buffer. Most buffers
/// are equally wide, and recent ones are likelier, so that neighbours often match a rule or nearly do.
struct Shuffler {
    program: Program,
    dice: Dice,
    /// Only a program can make a vector, so new ones are copies of this.
    vector: Vector,
    /// The buffers that have a row of [`WIDTH`] for each token.
    plain: Vec<BufferId>,
}

impl Shuffler {
    fn program(seed: u64) -> Program {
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

        let mut shuffler = Self { program, dice: Dice::new(seed), vector, plain: Vec::new() };
        let output = shuffler.output();
        shuffler.push(Op::Embed(Embed { table: MatrixId(0), output }));
        shuffler.attention();
        for _ in 0..24 {
            shuffler.any_op();
        }
        shuffler.finish()
    }

    fn finish(mut self) -> Program {
        let input = self.latest(0);
        let input = self.norm(input, WIDTH);
        let (divisor, soft_cap) = (self.dice.choose(&[1.0, 3.0]), self.soft_cap());
        self.push(Op::Logits(Logits { input, head: MatrixId(0), divisor, soft_cap }));
        let ops = &mut self.program.ops;
        let earliest = 1 + ops.iter().rposition(|op| matches!(op, Op::WriteKv(_))).unwrap();
        ops.insert(earliest + self.dice.below(ops.len() - 1 - earliest), Op::KeepWanted);
        self.program
    }

    fn any_op(&mut self) {
        let (input, other) = (self.input(), self.earlier());
        match self.dice.below(13) {
            0 => {
                let length = self.dice.choose(&[WIDTH, HEAD_SIZE]);
                self.norm(input, length);
            }
            1 | 2 => {
                let outputs = self.dice.choose(&[1, 1, 2, 3]);
                self.matmul(input, outputs);
            }
            3 => {
                // A norm keeps the products from growing with each activation.
                let normed = self.norm(input, WIDTH);
                self.matmul(normed, 2);
                let (gate, up, output) = (self.latest(1), self.input(), self.output());
                self.activate(gate, up, output);
            }
            4..7 => {
                let (scale, output) = (self.dice.choose(&[1.0, 0.3]), self.output());
                self.push(Op::Add(Add { residual: other, update: input, scale, output }));
            }
            7 => {
                let output = self.output();
                self.push(Op::Gather(Gather { input, output }));
            }
            8 => _ = self.rope(input),
            9 => {
                let learned = Factor::Learned(self.vector(1));
                let factors = [Factor::Constant(0.7), learned, Factor::ByPosition { growth: 0.1, period: 4 }];
                let (factor, output) = (self.dice.choose(&factors), self.output());
                self.push(Op::Scale(Scale { input, factor, output }));
            }
            10 => {
                let (matrix, wide) = (self.matrix(2 * WIDTH), self.buffer(2 * WIDTH, 1));
                self.push(Op::MatMul(MatMul { input, matrix, bias: None, outputs: vec![wide] }));
                let output = self.output();
                self.push(Op::Slice(Slice { input: wide, start: 48, output }));
            }
            11 => self.experts(input),
            _ => self.attention(),
        }
    }

    fn activate(&mut self, gate: BufferId, up: BufferId, output: BufferId) {
        let functions = [Activation::Silu, Activation::Gelu, Activation::Clamped { slope: 1.7, limit: 2.0 }];
        let function = self.dice.choose(&functions);
        self.push(Op::Activate(Activate { function, gate, up, output }));
    }

    fn experts(&mut self, input: BufferId) {
        let input = self.norm(input, WIDTH);
        let (per_token, choices) = (self.dice.choose(&[1, 3]), self.buffer(16, 1));
        let route = Route {
            logits: input,
            experts: EXPERTS,
            per_token,
            scoring: self.dice.choose(&[Scoring::Softmax, Scoring::Sigmoid]),
            selection_bias: self.optional_vector(EXPERTS),
            groups: self.dice.choose(&[None, Some(ExpertGroups { count: 3, kept: 2 })]),
            normalize: self.dice.choose(&[false, true]),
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
        let biases = (0..self.dice.choose(&[0, EXPERTS])).map(|_| self.vector(rows)).collect();
        self.push(Op::ExpertMatMul(ExpertMatMul { input, choices, matrices, biases, outputs }));
    }

    fn soft_cap(&mut self) -> Option<f32> {
        self.dice.choose(&[None, Some(2.0)])
    }

    fn attention(&mut self) {
        let (keys, values, queries) = (self.heads(), self.earlier(), self.heads());
        let window =
            self.dice.choose(&[None, Some(Window { span: 9, sinks: 0 }), Some(Window { span: 7, sinks: 2 })]);
        let sink_queries = window.filter(|window| window.sinks > 0).map(|_| self.heads());

        let cache = &mut self.program.cache;
        let (layer, group) = (KvLayerId(cache.layers.len()), cache.groups.len());
        let kv = KvLayer {
            kv_heads: WIDTH / HEAD_SIZE,
            head_size: HEAD_SIZE,
            encoding: Default::default(),
            window,
            group,
            offset: 0,
        };
        cache.layers.push(kv);
        cache.groups.push(window);
        cache.page_bytes = kv.page_bytes();
        self.push(Op::WriteKv(WriteKv { keys, values, layer }));
        let output = self.output();
        let (soft_cap, null_logits) = (self.soft_cap(), self.optional_vector(WIDTH / HEAD_SIZE));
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

    /// Queries or keys. They are always normed, which keeps the scores small.
    fn heads(&mut self) -> BufferId {
        let (input, length) = (self.input(), self.dice.choose(&[WIDTH, HEAD_SIZE]));
        let normed = self.norm(input, length);
        if self.dice.below(3) == 0 { normed } else { self.rope(normed) }
    }

    fn norm(&mut self, input: BufferId, length: usize) -> BufferId {
        let (weight, output) = (self.vector(length), self.output());
        self.push(Op::Norm(Norm { input, weight, epsilon: 1e-6, output }));
        output
    }

    fn rope(&mut self, input: BufferId) -> BufferId {
        let (last_position, output) = (self.dice.choose(&[None, None, Some(8)]), self.output());
        let rotation = RotationId(self.dice.below(2));
        self.push(Op::Rope(Rope { input, rotation, last_position, output }));
        output
    }

    /// Now and then it shares the matrix of the matmul before it.
    fn matmul(&mut self, input: BufferId, outputs: usize) {
        let (last, rows) = (MatrixId(self.program.matrices.len() - 1), outputs * WIDTH);
        let shares = self.program[last].outputs == rows && self.dice.below(3) == 0;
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
        self.dice.choose(&[false, true]).then(|| self.vector(length))
    }

    fn vector(&mut self, length: usize) -> VectorId {
        let mut vector = self.vector.clone();
        vector.length = length;
        self.program.vectors.push(vector);
        VectorId(self.program.vectors.len() - 1)
    }

    fn input(&mut self) -> BufferId {
        if self.dice.below(5) == 0 { self.earlier() } else { self.latest(0) }
    }

    fn earlier(&mut self) -> BufferId {
        let back = self.dice.below(self.plain.len().min(6));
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
        let (name, head_size) = (format!("b{}", buffers.len()), Some(HEAD_SIZE));
        buffers.push(Buffer { name, width, whole_width: width, head_size, rows_per_token });
        BufferId(buffers.len() - 1)
    }

    fn push(&mut self, op: Op) {
        self.program.ops.push(op);
    }
}

fn trial(program: &Program, kernels: Kernels, fusion: Fusion) -> Trial<CpuDevice> {
    let mut cpu = Cpu::with_kernels(CpuOptions { threads: 2, ..CpuOptions::default() }, kernels).unwrap();
    cpu.fusion = fusion;
    Trial::new(program, |program| cpu.device(program)).unwrap()
}

/// The bits of some logits and hidden states of a prompt of 30 tokens. With `all`, the step wants every
/// token's state, so it drops none.
fn results(device: &mut CpuDevice, groups: usize, all: bool) -> Vec<u32> {
    const WANTED: [u32; 3] = [4, 17, 18];
    let step = Step {
        rows: vec![Row { position: 0, inputs: 0..30, pages: 0..2, block: 1 }],
        inputs: (0..30).map(|index| Input::Token(TokenId(7 * index))).collect(),
        pages: (0..2 * groups as u32).map(PageId).collect(),
        outputs: vec![17, 29],
        hidden: if all { (0..30).collect() } else { WANTED.to_vec() },
    };
    device.run(&step).unwrap();
    let (mut values, mut logits) = (Vec::new(), Vec::new());
    device.sample(&[]).unwrap().wait(&mut Vec::new(), &mut values).unwrap();
    if all {
        values =
            WANTED.iter().flat_map(|&token| &values[token as usize * WIDTH..][..WIDTH]).copied().collect();
    }
    for output in 0..2 {
        device.read_logits(output, &mut logits).unwrap();
        values.extend(&logits);
    }
    assert!(values.iter().all(|value| value.is_finite()));
    values.into_iter().map(f32::to_bits).collect()
}

#[test]
fn operations_alone_agree_with_the_interpreter_in_any_arrangement() {
    let sets = Kernels::under_test();
    for seed in 0..8 {
        let program = Shuffler::program(seed);
        for finding in trial(&program, sets[seed as usize % sets.len()], Fusion::Off).check_kernels() {
            assert!(finding.outcome.is_ok(), "seed {seed}: {finding:?}\n{program}");
        }
    }
}

#[test]
fn fusion_and_dropped_tokens_change_no_bit_in_any_arrangement() {
    let sets = Kernels::under_test();
    let mut calls = Vec::new();
    for seed in 0..100 {
        let (program, kernels) = (Shuffler::program(seed), sets[seed as usize % sets.len()]);
        let groups = program.cache.groups.len();
        let [mut unfused, mut fused] =
            [Fusion::Off, Fusion::On].map(|fusion| trial(&program, kernels, fusion).device);
        let expected = results(&mut unfused, groups, true);
        for (how, device) in [("unfused", &mut unfused), ("fused", &mut fused)] {
            assert!(
                results(device, groups, false) == expected,
                "seed {seed}, {how}, {kernels:?}:\n{program}"
            );
        }
        calls.extend(listing(&Plan::new(&program, Fusion::On)));
    }
    for call in [
        "matmul (gated)",
        "matmul (gated) +",
        "activate",
        "add",
        "add +",
        "attention +",
        "gather +",
        "rope +",
        "combine +",
        "expert matmul (gated)",
    ] {
        assert!(calls.iter().any(|made| made == call), "no program has the call `{call}`");
    }
}
