//! What adapters cost a batch: its speed with them, as a share of its speed without.

use std::fmt::{self, Display};
use std::sync::Arc;

use baton_check::{Outcome, Workload};
use baton_core::AdapterSlot;
use baton_model::program::AdapterSlots;
use baton_model::{Adapter, Checkpoint};
use serde::Serialize;

use crate::doctor::device::Device;
use crate::doctor::report::Log;

const STREAMS: usize = 32;
const ADAPTERS: u32 = 8;
const LORA_RANK: usize = 16;

#[derive(Serialize)]
struct AdapterSpeed {
    tokens_per_second: f64,
    share_of_base: f64,
}

pub(super) fn run(device: Device, base: &Checkpoint, ranks: usize, log: &mut Log<'_>) -> Option<()> {
    let name = format!("{STREAMS} streams over {ADAPTERS} adapters");
    let speed = log.prepare(&name, || measure(device, base, ranks))?;
    log.measured(&name, &speed);
    Some(())
}

fn measure(device: Device, base: &Checkpoint, ranks: usize) -> Outcome<AdapterSpeed> {
    let program = base.program();
    let length = (program.context / 8).clamp(1, 64);
    let workload = Workload { prompts: vec![length; STREAMS], steps: length };
    let targets = program.adapter_targets();
    // Real adapters seldom change experts, so these skip them. Only an expert's output has several rows per token.
    let rank_of =
        |place: usize| if program[targets[place].target.output].rows_per_token == 1 { LORA_RANK } else { 0 };
    let adapter = Arc::new(Adapter::random(program, 1, rank_of));

    let slots = AdapterSlots { count: ADAPTERS as usize, bytes: adapter.spec().bytes as usize };
    let mut executor =
        device.load(&base.with_adapter_slots(slots), ranks, workload.kv_tokens(program))?.executor;
    // Each slot has a copy of its own, so a step reads as much as it would of different adapters.
    let slots: Vec<_> = (0..ADAPTERS).map(AdapterSlot).collect();
    for &slot in &slots {
        executor.load_adapter_now(slot, Arc::clone(&adapter))?;
    }
    let plain = workload.measure(&mut executor)?;
    let adapted = workload.measure_with_adapters(&mut executor, &slots)?;
    Ok(AdapterSpeed {
        tokens_per_second: adapted.tokens as f64 / adapted.elapsed.as_secs_f64(),
        share_of_base: plain.elapsed.div_duration_f64(adapted.elapsed),
    })
}

impl Display for AdapterSpeed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{:.0} tokens/s, {:.1}% of the speed without",
            self.tokens_per_second,
            100.0 * self.share_of_base
        )
    }
}
