//! The CUDA device on the emulator. On a real card, `baton doctor --thorough` takes these tests' place.
//!
//! A process finds its libraries when it starts, so each test runs itself again as a child.
#![cfg(test)]

mod adapters;
mod conformance;
#[path = "../../../../tests/cuda-emulator/emulator.rs"]
mod emulator;
mod encoders;
mod families;
mod faults;
mod latent;
mod matmuls;
mod pages;
mod programs;
mod quantized;
mod recurrent;
mod start_up;

use std::process::Command;
use std::{env, thread};

use baton_check::{Conformance, Workload};
use baton_cuda::{Cuda, Options};
use baton_engine::{DeviceError, Executor};
use baton_fixtures::random_checkpoint;
use baton_model::{Checkpoint, ModelExecutor};

use crate::emulator::{Environment, LIBRARIES};

const CHILD: &str = "CUDA_TEST_CHILD";

/// Runs `body` in a child with `environment`, and gives its output. Every call in one test must have the
/// same body, since the child runs the first.
fn in_child(
    environment: impl FnOnce() -> Option<Environment>,
    body: impl FnOnce(),
) -> Result<String, String> {
    if env::var_os(CHILD).is_some() {
        body();
        std::process::exit(0);
    }
    let Some(environment) = environment() else { return Ok(String::new()) };
    let output = Command::new(env::current_exe().unwrap())
        .args(["--exact", thread::current().name().unwrap(), "--nocapture"])
        .env(CHILD, "1")
        .envs(environment)
        .output()
        .unwrap();
    let text =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned()).concat();
    assert!(text.contains("running 1 test"), "the child ran no test:\n{text}");
    if output.status.success() { Ok(text) } else { Err(format!("{}\n{text}", output.status)) }
}

fn try_on_emulator(settings: &[(&str, &str)], body: impl FnOnce()) -> Result<String, String> {
    in_child(|| Some(emulator::environment(&LIBRARIES, settings)), body)
}

fn on_emulator(settings: &[(&str, &str)], body: impl FnOnce()) {
    try_on_emulator(settings, body).unwrap_or_else(|output| panic!("{output}"));
}

fn options(ranks: usize, graphs: bool) -> Options {
    Options { ranks, graphs, ..Options::default() }
}

/// Once so many `graphs` have been launched, `steps` must neither allocate nor wait for the card.
fn assert_steady_after(graphs: &str, steps: impl FnOnce() -> ModelExecutor) {
    let output = try_on_emulator(&[("STEADY_AFTER", graphs)], || {
        let mut executor = steps();
        println!("all steps ran");
        // This does wait, and so shows that the emulator was watching.
        executor.read_logits(0, &mut Vec::new()).unwrap();
    });
    let output = output.unwrap_err();
    assert!(
        output.contains("all steps ran") && output.contains("a steady step allocates or waits"),
        "{output}"
    );
}

fn start(
    options: Options,
    checkpoint: &Checkpoint,
    kv_tokens: usize,
) -> Result<(Cuda, ModelExecutor), DeviceError> {
    let cuda = Cuda::open(options)?;
    let devices = cuda.clone();
    let executor =
        ModelExecutor::start(checkpoint, options.ranks, Some(kv_tokens), move |shard| devices.device(shard))?;
    Ok((cuda, executor))
}

fn kit(options: Options) -> Conformance<'static> {
    Conformance::new(move |checkpoint, kv_tokens| {
        start(options, checkpoint, kv_tokens).map(|started| started.1)
    })
}

#[test]
fn decode_replays_graphs_and_neither_allocates_nor_waits_for_the_card() {
    // The self-check launches one graph, so the emulator turns strict at the first decode.
    assert_steady_after("2", || {
        let workload = Workload { prompts: vec![40, 3, 270], steps: 6 };
        let checkpoint = random_checkpoint(&[]).unwrap();
        let (_, mut executor) =
            start(Options::default(), &checkpoint, workload.kv_tokens(checkpoint.program())).unwrap();
        workload.measure(&mut executor).unwrap();
        executor
    });
}

#[test]
fn a_layer_of_a_decode_is_nine_launches_and_one_more_where_attention_is_split() {
    on_emulator(&[], || {
        let layers = 3;
        let checkpoint = random_checkpoint(&[("num_hidden_layers", layers.into())]).unwrap();
        let (cuda, mut executor) = start(Options::default(), &checkpoint, 512).unwrap();
        for (prompt, per_layer) in [(10, 9), (300, 10)] {
            let workload = Workload { prompts: vec![prompt], steps: 1 };
            workload.measure(&mut executor).unwrap();
            let kernels = workload.profile(&mut executor, cuda.profile()).unwrap();
            // The embedding, the last norm, the head and the sampler.
            assert_eq!(kernels.values().map(|kernel| kernel.launches).sum::<usize>(), layers * per_layer + 4);
        }
    });
}
