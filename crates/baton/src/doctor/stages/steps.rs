//! Times steps of many sizes, and derives the rates that `baton simulate --measured` plans with.
//!
//! A step's time is taken to be that of its matmuls plus that of its attention. Attention's two rates come from how
//! much slower a step gets with a long context. What remains of the short steps is the time of their matmuls.

use std::time::Instant;

use anyhow::{Result, anyhow};
use baton_bench::planning::{MatmulPoint, MeasuredRates};
use baton_check::Workload;
use baton_cpu::CpuOptions;
use baton_engine::Executor;
use baton_model::ModelExecutor;

use crate::doctor::device::{Device, MemoryNeed};
use crate::doctor::models::TestModel;
use crate::doctor::report::Log;

/// The batches of decoding streams that are timed. Larger steps are timed as prompts.
const STREAM_COUNTS: [usize; 10] = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32];
const DECODE_STEPS: usize = 8;
const SHORTEST_PROMPT: usize = 64;
/// Reading the cache is timed with this many streams, whose contexts double up to the longest.
const LONG_STREAMS: usize = 8;
const LONGEST_CONTEXT: usize = 4096;
const LONGEST_PROMPT: usize = 16 << 10;
/// A workload runs up to this many times, or until it has taken this long, and its median counts.
const REPEATS: usize = 3;
const REPEAT_SECONDS: f64 = 1.0;
/// Lengths stop doubling once a workload takes this long.
const DOUBLING_SECONDS: f64 = 3.0;
/// Noise can make a difference of two times tiny or negative, so each counts as at least this share of the step.
const LEAST_SHARE: f64 = 0.02;

/// The work and the time of a workload's average step.
#[derive(Clone, Copy)]
struct TimedStep {
    weight_bytes: f64,
    matmul_flops: f64,
    /// The keys, values and recurrent states that it reads.
    cache_bytes: f64,
    attention_flops: f64,
    seconds: f64,
}

pub(super) fn run(device: Device, model: &TestModel, ranks: usize, log: &mut Log<'_>) -> Option<()> {
    let program = model.checkpoint.program();
    let context = program.context;
    if context < 2 * SHORTEST_PROMPT {
        log.skip(MeasuredRates::CHECK, format_args!("it needs a context of {} tokens", 2 * SHORTEST_PROMPT));
        return None;
    }
    let longest_context = LONGEST_CONTEXT.min(context - DECODE_STEPS);
    let largest_workloads = [decode(LONG_STREAMS, longest_context), decode(*STREAM_COUNTS.last()?, 1)];
    let kv_tokens = largest_workloads.iter().map(|workload| workload.kv_tokens(program)).max()?;
    if let Err(error) = device.require_room(&model.checkpoint, MemoryNeed { ranks, kv_tokens, copies: 1 }) {
        log.skip(MeasuredRates::CHECK, error);
        return None;
    }
    let memory_bytes = log.prepare("the free memory", || device.free_bytes())? as u64;
    let executor =
        log.prepare("loading the model", || device.load(&model.checkpoint, ranks, kv_tokens))?.executor;
    let capacity = executor.capacity();
    let mut timer = Timer { executor, log };

    let mut short_steps = Vec::new();
    for streams in STREAM_COUNTS {
        short_steps.push(timer.median(&decode(streams, 1))?);
    }
    let full_step = (capacity.step_tokens as usize).min(context / 2);
    for tokens in doubling(SHORTEST_PROMPT, full_step) {
        short_steps.push(timer.median(&prefill(tokens))?);
    }

    let long_decodes = doubling(256, longest_context).map(|context| decode(LONG_STREAMS, context));
    let kv_bytes_per_second =
        timer.attention_rate(&decode(LONG_STREAMS, 1), long_decodes, |step| step.cache_bytes)?;
    let long_prompts = doubling(2 * full_step, LONGEST_PROMPT.min(context)).map(prefill);
    let attention_flops_per_second =
        timer.attention_rate(&prefill(full_step), long_prompts, |step| step.attention_flops)?;

    let matmul_point = |step: &TimedStep| {
        let attention =
            (step.cache_bytes / kv_bytes_per_second).max(step.attention_flops / attention_flops_per_second);
        MatmulPoint {
            flops_per_byte: step.matmul_flops / step.weight_bytes,
            seconds_per_byte: (step.seconds - attention).max(LEAST_SHARE * step.seconds) / step.weight_bytes,
        }
    };
    let mut matmuls: Vec<_> = short_steps.iter().map(matmul_point).collect();
    matmuls.sort_by(|one, other| one.flops_per_byte.total_cmp(&other.flops_per_byte));
    let rates = MeasuredRates {
        device: device.kind(),
        ranks,
        threads: CpuOptions::default().threads,
        memory_bytes,
        slots: capacity.slots,
        step_tokens: capacity.step_tokens,
        weight_bytes: short_steps[0].weight_bytes,
        matmuls,
        kv_bytes_per_second,
        attention_flops_per_second,
    };
    log.measured(MeasuredRates::CHECK, &rates);
    Some(())
}

fn decode(streams: usize, context: usize) -> Workload {
    Workload { prompts: vec![context; streams], steps: DECODE_STEPS }
}

fn prefill(tokens: usize) -> Workload {
    Workload { prompts: vec![tokens], steps: 0 }
}

/// `first`, twice that, and so on while that is below `last`, and then `last`.
fn doubling(first: usize, last: usize) -> impl Iterator<Item = usize> {
    std::iter::successors(Some(first), |size| Some(2 * size))
        .take_while(move |&size| size < last)
        .chain([last])
}

/// Runs workloads on a loaded model. Each method logs its own failure, and then returns `None`.
struct Timer<'a, 'b> {
    executor: ModelExecutor,
    log: &'a mut Log<'b>,
}

impl Timer<'_, '_> {
    fn median(&mut self, workload: &Workload) -> Option<TimedStep> {
        let name = format!("steps of {} × {} tokens", workload.prompts.len(), workload.prompts[0]);
        let began = Instant::now();
        let mut runs = Vec::new();
        while runs.len() < REPEATS && (runs.is_empty() || began.elapsed().as_secs_f64() < REPEAT_SECONDS) {
            runs.push(self.log.prepare(&name, || TimedStep::measure(workload, &mut self.executor))?);
        }
        runs.sort_by(|one, other| one.seconds.total_cmp(&other.seconds));
        Some(runs[(runs.len() - 1) / 2])
    }

    /// Returns the rate of attention's `work`, from how much slower a long workload is than the `short` one. It tries
    /// the ever `longer` ones until a step takes twice as long, or until it has no time for the next.
    fn attention_rate(
        &mut self,
        short: &Workload,
        longer: impl Iterator<Item = Workload>,
        work: fn(&TimedStep) -> f64,
    ) -> Option<f64> {
        let before = self.median(short)?;
        let mut long = before;
        for workload in longer {
            let began = Instant::now();
            long = self.median(&workload)?;
            if long.seconds >= 2.0 * before.seconds || began.elapsed().as_secs_f64() >= DOUBLING_SECONDS {
                break;
            }
        }
        // The short step is timed before and after, so that a drift in the machine's speed cancels out.
        let seconds = before.seconds.midpoint(self.median(short)?.seconds);
        Some(long.rate_beyond(TimedStep { seconds, ..before }, work))
    }
}

impl TimedStep {
    fn measure(workload: &Workload, executor: &mut ModelExecutor) -> Result<Self> {
        let total = workload.measure(executor).map_err(|error| anyhow!(error))?;
        let steps = match workload.steps {
            0 => total.tokens.div_ceil(executor.capacity().step_tokens as usize),
            steps => steps,
        };
        let weight_bytes = executor.model_size().step_bytes(total.tokens / steps);
        let steps = steps as f64;
        Ok(Self {
            weight_bytes,
            matmul_flops: total.matmul_flops / steps,
            cache_bytes: total.bytes / steps - weight_bytes,
            attention_flops: (total.flops - total.matmul_flops) / steps,
            seconds: total.elapsed.as_secs_f64() / steps,
        })
    }

    /// The rate at which this step does the `work` that it has beyond a `short` step with the same matmuls.
    fn rate_beyond(self, short: Self, work: fn(&Self) -> f64) -> f64 {
        // The last step of a long prompt may not be full, so the short step is scaled to this one's average.
        let scale = self.matmul_flops / short.matmul_flops;
        let extra_seconds = (self.seconds - scale * short.seconds).max(LEAST_SHARE * self.seconds);
        // Under a narrow sliding window, a long context adds next to no work.
        let extra_work = (work(&self) - scale * work(&short)).max(LEAST_SHARE * work(&self));
        extra_work / extra_seconds
    }
}
