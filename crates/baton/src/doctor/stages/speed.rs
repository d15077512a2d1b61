//! The speed of three workloads as shares of the device's measured limits, and each kernel's part of their time.

use std::fmt::{self, Display};

use baton_check::{Outcome, Workload};
use baton_engine::Executor;
use serde::Serialize;

use crate::doctor::device::{Device, Limits, Loaded, MemoryNeed};
use crate::doctor::models::TestModel;
use crate::doctor::report::Log;

const MOST_STREAMS: usize = 256;
const LONG_PROMPT: usize = 8000;

#[derive(Serialize)]
struct Speed {
    tokens_per_second: f64,
    bandwidth_share: f64,
    arithmetic_share: f64,
    /// The time in which no kernel ran: the gaps between launches, and waits for the host.
    idle_share: f64,
    /// The longest first.
    kernels: Vec<KernelShare>,
}

#[derive(Serialize)]
struct KernelShare {
    name: String,
    launches: usize,
    seconds: f64,
    /// This kernel's share of the time of all kernels.
    share: f64,
}

pub(super) fn measure_limits(device: Device, ranks: usize, log: &mut Log<'_>) -> Option<Limits> {
    let limits = log.prepare("limits", || device.measure_limits(ranks))?;
    log.measured("limits", &limits);
    Some(limits)
}

pub(super) fn run(
    device: Device,
    model: &TestModel,
    ranks: usize,
    limits: Limits,
    log: &mut Log<'_>,
) -> Option<()> {
    let program = model.checkpoint.program();
    let context = program.context;
    let kv_tokens =
        workloads(context, MOST_STREAMS).iter().map(|(_, workload)| workload.kv_tokens(program)).max()?;
    if let Err(error) = device.require_room(&model.checkpoint, MemoryNeed { ranks, kv_tokens, copies: 1 }) {
        log.skip("the workloads", error);
        return None;
    }
    let mut loaded = log.prepare("loading the model", || device.load(&model.checkpoint, ranks, kv_tokens))?;
    let integer_share = program.integer_share();
    for (name, workload) in workloads(context, MOST_STREAMS.min(loaded.executor.capacity().slots as usize)) {
        let speed = log.prepare(&name, || measure(&workload, &mut loaded, limits, integer_share))?;
        log.measured(&name, &speed);
    }
    drop(loaded);
    super::adapter_speed::run(device, &model.checkpoint, ranks, log)
}

/// The three workloads with their names. Each is shortened to fit the model's `context`.
fn workloads(context: usize, streams: usize) -> [(String, Workload); 3] {
    let decode = |prompts: Vec<usize>, steps: usize| {
        let steps = steps.min(context / 2);
        Workload { prompts: prompts.into_iter().map(|prompt| prompt.min(context - steps)).collect(), steps }
    };
    // Prompts of 8 to 327 tokens, in mixed order. During the decode, the mean context is then 200 tokens.
    let mixed = (0..streams).map(|stream| 8 + stream * 97 % 320).collect();
    let long = LONG_PROMPT.min(context);
    [
        ("one stream".into(), decode(vec![128], 256)),
        (format!("{streams} streams"), decode(mixed, 64)),
        (format!("a prompt of {long} tokens"), Workload { prompts: vec![long], steps: 0 }),
    ]
}

fn measure(workload: &Workload, loaded: &mut Loaded, limits: Limits, integer_share: f64) -> Outcome<Speed> {
    let measurement = workload.measure(&mut loaded.executor)?;
    let times = workload.profile(&mut loaded.executor, &loaded.profile)?;
    let elapsed = measurement.elapsed.as_secs_f64();
    let busy: f64 = times.values().map(|kernel| kernel.time.as_secs_f64()).sum();
    let mut kernels = Vec::new();
    for (name, kernel) in times {
        let seconds = kernel.time.as_secs_f64();
        kernels.push(KernelShare { name, launches: kernel.launches, seconds, share: seconds / busy });
    }
    kernels.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    let integer_ops = integer_share * measurement.matmul_flops;
    let arithmetic = integer_ops / limits.integer_ops_per_second.unwrap_or(limits.flops_per_second)
        + (measurement.flops - integer_ops) / limits.flops_per_second;
    Ok(Speed {
        tokens_per_second: measurement.tokens as f64 / elapsed,
        bandwidth_share: measurement.bytes / elapsed / limits.bytes_per_second,
        arithmetic_share: arithmetic / elapsed,
        idle_share: (1.0 - busy / elapsed).max(0.0),
        kernels,
    })
}

impl Display for Limits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.1} GB/s, {:.0} GFLOP/s", self.bytes_per_second / 1e9, self.flops_per_second / 1e9)?;
        self.integer_ops_per_second.map_or(Ok(()), |ops| write!(f, ", {:.0} GOP/s", ops / 1e9))
    }
}

impl Display for Speed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [bandwidth, arithmetic, idle] =
            [self.bandwidth_share, self.arithmetic_share, self.idle_share].map(|share| 100.0 * share);
        write!(
            f,
            "{:.0} tokens/s, {bandwidth:.1}% of the bandwidth, {arithmetic:.1}% of the arithmetic, {idle:.1}% idle",
            self.tokens_per_second
        )?;
        for KernelShare { name, launches, seconds, share } in &self.kernels {
            let each = 1e6 * seconds / *launches as f64;
            write!(f, "\n{:>5.1}%  {name:<28} {launches:>6} × {each:.1} µs", 100.0 * share)?;
        }
        Ok(())
    }
}
