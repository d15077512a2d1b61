//! What gets fused, and that neither fusion nor the arrangement of operations changes a result.

mod generator;

use baton_check::Trial;
use baton_core::{PageId, TokenId};
use baton_engine::{Input, Row, RowState, Step};
use baton_fixtures::{open_fixture, random_checkpoint};
use baton_model::{Device, Program, Receipt};

use self::generator::{Generator, WIDTH};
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

fn trial(program: &Program, kernels: Kernels, fusion: Fusion) -> Trial<CpuDevice> {
    let mut cpu = Cpu::with_kernels(CpuOptions { threads: 2, ..CpuOptions::default() }, kernels).unwrap();
    cpu.fusion = fusion;
    Trial::new(program, |program| cpu.device(program)).unwrap()
}

/// The bits of some logits and hidden states of a prompt of 30 tokens. With `all`, the step wants every
/// token's state, so it drops none.
fn results(device: &mut CpuDevice, program: &Program, all: bool) -> Vec<u32> {
    const WANTED: [u32; 3] = [4, 17, 18];
    let step = Step {
        rows: vec![Row { position: 0, inputs: 0..30, pages: 0..2, block: 1 }],
        inputs: (0..30).map(|index| Input::Token(TokenId(7 * index))).collect(),
        pages: (0..2 * program.cache.groups.len() as u32).map(PageId).collect(),
        states: Vec::from_iter(
            (program.cache.state.pages() > 0).then_some(RowState { read: None, writes: 0..0 }),
        ),
        outputs: vec![17, 29],
        hidden: if all { (0..30).collect() } else { WANTED.to_vec() },
        ..Step::default()
    };
    device.run(&step).unwrap();
    let mut values = Vec::new();
    let mut logits = Vec::new();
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
        let program = Generator::program(seed);
        for finding in trial(&program, sets[seed as usize % sets.len()], Fusion::Off).check_kernels() {
            assert!(finding.outcome.is_ok(), "seed {seed}: {finding:?}\n{program}");
        }
    }
}

#[test]
fn fusion_and_dropped_tokens_change_no_bit_in_any_arrangement() {
    let sets = Kernels::under_test();
    let mut unseen = vec![
        "matmul (gated)",
        "matmul (gated) +",
        "activate",
        "add",
        "add +",
        "attention +",
        "gather +",
        "rope +",
        "combine +",
        "conv +",
        "scan +",
        "layernorm +",
        "gelu +",
        "expert matmul (gated)",
    ];
    let mut adds_to_heads = false;
    // Some fusions are rare, so it goes on past the hundredth program until it has met them all.
    for seed in 0..1000 {
        if seed >= 100 && unseen.is_empty() {
            break;
        }
        let program = Generator::program(seed);
        let kernels = sets[seed as usize % sets.len()];
        let [mut unfused, mut fused] =
            [Fusion::Off, Fusion::On].map(|fusion| trial(&program, kernels, fusion).device);
        let expected = results(&mut unfused, &program, true);
        for (how, device) in [("unfused", &mut unfused), ("fused", &mut fused)] {
            assert!(
                results(device, &program, false) == expected,
                "seed {seed}, {how}, {kernels:?}:\n{program}"
            );
        }
        let calls = listing(&Plan::new(&program, Fusion::On));
        unseen.retain(|wanted| !calls.iter().any(|call| call == wanted));
        adds_to_heads |= calls.iter().any(|call| call.starts_with("head matmul") && call.ends_with('+'));
    }
    assert!(adds_to_heads);
    assert!(unseen.is_empty(), "no program has the calls {unseen:?}");
}
