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

/// Writes a valid program that no family would: any operation may read any earlier buffer. All buffers
/// are equally wide, and recent ones are likelier, so that neighbours often match a rule or nearly do.
struct Shuffler {
    program: Program,
    dice: Dice,
}

impl Shuffler {
    fn program(seed: u64) -> Program {
        let checkpoint = random_checkpoint(&[("head_dim", HEAD_SIZE.into())]).unwrap();
        let mut program = checkpoint.program().probes(ProbeWidths::Narrow).remove(0);
        assert_eq!(program.hidden, WIDTH);
        program.matrices.truncate(1);
        program.ops.clear();
        program.buffers.clear();
        program.vectors.clear();
        program.cache = Cache::default();

        let mut shuffler = Self { program, dice: Dice::new(seed) };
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
        self.push(Op::Logits(Logits { input, head: MatrixId(0) }));
        let ops = &mut self.program.ops;
        let earliest = 1 + ops.iter().rposition(|op| matches!(op, Op::WriteKv(_))).unwrap();
        ops.insert(earliest + self.dice.below(ops.len() - 1 - earliest), Op::KeepWanted);
        self.program
    }

    fn any_op(&mut self) {
        let (input, other) = (self.input(), self.earlier());
        match self.dice.below(10) {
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
                self.push(Op::Activate(Activate { gate, up, output }));
            }
            4..7 => {
                let output = self.output();
                self.push(Op::Add(Add { residual: other, update: input, output }));
            }
            7 => {
                let output = self.output();
                self.push(Op::Gather(Gather { input, output }));
            }
            8 => _ = self.rope(input),
            _ => self.attention(),
        }
    }

    fn attention(&mut self) {
        let (keys, values, queries) = (self.heads(), self.earlier(), self.heads());
        let window =
            self.dice.choose(&[None, Some(Window { span: 9, sinks: 0 }), Some(Window { span: 7, sinks: 2 })]);
        let sink_queries = window.filter(|window| window.sinks > 0).map(|_| self.heads());

        let cache = &mut self.program.cache;
        let (layer, group) = (KvLayerId(cache.layers.len()), cache.groups.len());
        let kv = KvLayer { kv_heads: WIDTH / HEAD_SIZE, head_size: HEAD_SIZE, window, group, offset: 0 };
        cache.layers.push(kv);
        cache.groups.push(window);
        cache.page_bytes = kv.page_bytes();
        self.push(Op::WriteKv(WriteKv { keys, values, layer }));
        let output = self.output();
        self.push(Op::Attend(Attend { queries, sink_queries, layer, score_divisor: 9.0, output }));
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
        self.push(Op::Rope(Rope { input, rotation: RotationId(0), last_position, output }));
        output
    }

    /// Now and then it shares the matrix of the matmul before it.
    fn matmul(&mut self, input: BufferId, outputs: usize) {
        let (matrices, rows) = (&mut self.program.matrices, outputs * WIDTH);
        if matrices[matrices.len() - 1].outputs != rows || self.dice.below(3) > 0 {
            let mut matrix = matrices[0].clone();
            matrix.outputs = rows;
            matrices.push(matrix);
        }
        let matrix = MatrixId(matrices.len() - 1);
        let bias = (self.dice.below(4) == 0).then(|| self.vector(rows));
        let outputs = (0..outputs).map(|_| self.output()).collect();
        self.push(Op::MatMul(MatMul { input, matrix, bias, outputs }));
    }

    fn vector(&mut self, length: usize) -> VectorId {
        let mut vector = Vector::default();
        vector.length = length;
        self.program.vectors.push(vector);
        VectorId(self.program.vectors.len() - 1)
    }

    fn input(&mut self) -> BufferId {
        if self.dice.below(5) == 0 { self.earlier() } else { self.latest(0) }
    }

    fn earlier(&mut self) -> BufferId {
        let back = self.dice.below(self.program.buffers.len().min(6));
        self.latest(back)
    }

    fn latest(&self, back: usize) -> BufferId {
        BufferId(self.program.buffers.len() - 1 - back)
    }

    fn output(&mut self) -> BufferId {
        let buffers = &mut self.program.buffers;
        let name = format!("b{}", buffers.len());
        buffers.push(Buffer { name, width: WIDTH, whole_width: WIDTH, head_size: Some(HEAD_SIZE) });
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
    for seed in 0..12 {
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
    for seed in 0..200 {
        let (program, kernels) = (Shuffler::program(seed), sets[seed as usize % sets.len()]);
        let groups = program.cache.groups.len();
        let expected = results(&mut trial(&program, kernels, Fusion::Off).device, groups, true);
        for fusion in [Fusion::Off, Fusion::On] {
            let found = results(&mut trial(&program, kernels, fusion).device, groups, false);
            assert!(found == expected, "seed {seed}, {fusion:?}, {kernels:?}:\n{program}");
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
    ] {
        assert!(calls.iter().any(|made| made == call), "no program has the call `{call}`");
    }
}
