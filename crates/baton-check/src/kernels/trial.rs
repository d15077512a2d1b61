//! Runs a probe on a device, and keeps what each kernel gave.

use baton_core::{AdapterSlot, Capacity, Drawn, MediaSpan, PageId};
use baton_engine::{DeviceError, Pick, Step};
use baton_model::program::{
    Activate, Activation, BufferId, Factor, Op, PROBE_ADAPTER_RANK, Rule, Scale, Scan,
};
use baton_model::{Adapter, PAGE_TOKENS, Program, Receipt};

use super::{Inspect, KernelTrace, weights};
use crate::images::Images;
use crate::interpreter::Interpreter;
use crate::sequence::{CacheShape, Sequence, Snapshot};
use crate::{Outcome, SeededRng};

/// The tokens of the long sequence, which a GPU's attention cuts into two splits.
const LONG: usize = 261;
/// The tokens of the short sequence.
const SHORT: usize = 12;
/// The size of the short sequence's diffusion blocks.
const BLOCK: u32 = 4;
const PAGES: u32 = LONG.div_ceil(PAGE_TOKENS) as u32;
/// Where the long sequence has images, if the probe takes features. The second reaches across a GPU's split.
const IMAGES: [MediaSpan; 2] =
    [MediaSpan { start: 3, rows: 2, columns: 5 }, MediaSpan { start: 109, rows: 15, columns: 10 }];
pub(super) const OUTPUTS: u32 = SHORT as u32;

/// Everything that a device exposed of one step.
pub(super) struct Trace {
    pub(super) kernels: Vec<KernelTrace>,
    pub(super) hidden: Vec<f32>,
    pub(super) logits: Vec<f32>,
}

impl Trace {
    /// Each copy of `buffer` that a kernel stored, with that kernel's index. A later copy may be rounded.
    pub(super) fn copies_of(&self, buffer: BufferId) -> impl Iterator<Item = (usize, &[f32])> {
        self.kernels.iter().enumerate().filter_map(move |(index, kernel)| {
            let (_, values) = kernel.results.iter().find(|(shown, _)| *shown == buffer)?;
            Some((index, &values[..]))
        })
    }

    /// The first copy of a buffer that every device must show.
    pub(super) fn require(&self, buffer: BufferId) -> Outcome<(usize, &[f32])> {
        Ok(self
            .copies_of(buffer)
            .next()
            .ok_or("the device does not show the results of its embedding, its attention and its scans")?)
    }

    /// The names of the kernels that may be at fault for a result of kernel `last`: that kernel, and those just before
    /// it that exposed nothing.
    pub(super) fn suspect_kernels(&self, last: usize) -> String {
        let shown = self.kernels[..last].iter().rposition(|kernel| !kernel.results.is_empty());
        let first = shown.map_or(0, |shown| shown + 1);
        let mut names: Vec<&str> =
            self.kernels[first..=last].iter().map(|kernel| kernel.name.as_str()).collect();
        names.dedup();
        names.join(" and ")
    }
}

/// Runs one of a model's [probes](Program::probes), with random weights, on both a device and the interpreter. If the
/// probe has an adapter slot, one of the two sequences uses an adapter.
pub struct Trial<D: Inspect> {
    pub(super) interpreter: Interpreter,
    long: Sequence,
    short: Sequence,
    /// What the device showed of the prefill, once the kernels have been checked.
    pub(super) checked_prefill: Option<Trace>,
    /// The device. A caller may change its settings between checks, to compare two ways of computing.
    pub device: D,
}

impl<D: Inspect> Trial<D> {
    /// Loads `probe` on the device that `make_device` gives for it.
    pub fn new(
        probe: &Program,
        make_device: impl FnOnce(&Program) -> Result<D, DeviceError>,
    ) -> Result<Self, DeviceError> {
        let probe = with_sensitive_settings(probe);
        let mut device = make_device(&probe)?;
        let mut interpreter = Interpreter::new(&probe);
        interpreter.quantizes_cache = !D::SHOWS_CACHE;
        weights::load(&probe, &mut device, &mut interpreter)
            .map_err(|error| DeviceError(error.to_string()))?;
        let shape = CacheShape::of(&probe);
        let sequence_pages = PAGES * shape.groups as u32 + shape.state_pages as u32;
        let capacity = Capacity {
            page_tokens: PAGE_TOKENS as u32,
            pages: 2 * sequence_pages,
            slots: OUTPUTS,
            step_tokens: (LONG + SHORT) as u32,
        };
        device.reserve(capacity)?;
        interpreter.allocate(capacity);
        let slot = (probe.adapter_slots.count > 0).then_some(AdapterSlot(0));
        if let Some(slot) = slot {
            let adapter = Adapter::random(&probe, 1, |place| [16, PROBE_ADAPTER_RANK, 5][place % 3]);
            device.adapter_writer(slot)?(&adapter.shard(&probe))?;
            interpreter.adapters.set(slot, &adapter.shard(&probe));
        }

        // The pages of the two sequences interleave, and run backwards.
        let mut rng = SeededRng::new(8);
        let mut sequence = |length, first_page| {
            let mut pages = (0..sequence_pages).rev().map(|page| PageId(2 * page + first_page));
            Sequence::new(rng.tokens(length, probe.vocab), shape, 1, &mut pages)
        };
        let block = if probe.cache.takes_blocks() { BLOCK } else { 1 };
        let long = sequence(LONG, 0).with_adapter(slot);
        let short = sequence(SHORT, 1).in_blocks(block);
        let long = long.with_images(Images::random(&probe, &IMAGES, &mut rng));
        Ok(Self { interpreter, long, short, checked_prefill: None, device })
    }

    /// Both sequences whole, with logits for some tokens of each.
    pub(super) fn prefill(&self) -> Step {
        let mut step = Step::default();
        self.short.add_row(&mut step, 0..SHORT);
        let for_decode = self.long.states.first().map(|pages| Snapshot { tokens: LONG - 1, pages });
        let end = self.long.add_row_with(&mut step, 0..LONG, None, for_decode.as_slice()).end;
        step.outputs = (1..=OUTPUTS).map(|number| number * end / OUTPUTS - 1).collect();
        step.hidden = (0..end).collect();
        step
    }

    /// The last token of the prefill again.
    pub(super) fn decode(&self) -> Step {
        let mut step = Step { outputs: vec![0], hidden: vec![0], ..Step::default() };
        self.long.add_row_with(&mut step, LONG - 1..LONG, self.long.states.first().map(Vec::as_slice), &[]);
        step
    }

    /// The short sequence alone, with logits for every token.
    pub(super) fn short_prefill(&self) -> Step {
        let mut step = Step::default();
        step.outputs = self.short.add_row(&mut step, 0..SHORT).collect();
        step.hidden = step.outputs.clone();
        step
    }

    /// The logits of a decode in which nothing is traced, so that a device may replay it as a graph.
    pub(super) fn decode_logits(&mut self) -> Outcome<Vec<f32>> {
        let step = self.decode();
        self.device.run(&step)?;
        let mut logits = Vec::new();
        self.device.read_logits(0, &mut logits)?;
        self.draw(&[])?;
        Ok(logits)
    }

    pub(super) fn trace(&mut self, step: &Step) -> Outcome<Trace> {
        let mut trace = Trace { kernels: self.device.trace(step)?, hidden: Vec::new(), logits: Vec::new() };
        let mut row = Vec::new();
        for output in 0..step.outputs.len() as u32 {
            self.device.read_logits(output, &mut row)?;
            trace.logits.extend(&row);
        }
        self.device.sample(&[])?.wait(&mut Vec::new(), &mut trace.hidden)?;
        Ok(trace)
    }

    pub(super) fn draw(&mut self, picks: &[Pick]) -> Outcome<Vec<Option<Drawn>>> {
        let mut drawn = Vec::new();
        self.device.sample(picks)?.wait(&mut drawn, &mut Vec::new())?;
        Ok(drawn)
    }
}

/// Adjusts a probe's constants to the random weights and the short sequences of the check, so that every cap and limit
/// has an effect.
fn with_sensitive_settings(original: &Program) -> Program {
    const CAP: f32 = 2.0;
    let mut probe = original.clone();
    probe.context = LONG;
    if probe.longest_bidirectional > 0 {
        probe.longest_bidirectional = LONG;
    }
    for op in &mut probe.ops {
        match op {
            // This epsilon is too small to change a mean square, so the first norm's results stay exact.
            Op::Norm(norm) => norm.epsilon = 1e-9,
            Op::Attend(attend) => {
                attend.score_divisor = (original[attend.layer].head_size as f32).sqrt();
                attend.soft_cap = attend.soft_cap.and(Some(CAP));
            }
            Op::AttendLatent(attend) => {
                attend.score_divisor = (original[attend.layer].head_size as f32).sqrt()
            }
            Op::Scan(Scan { rule: Rule::Mamba { least_step, most_step, .. }, .. }) => {
                (*least_step, *most_step) = (0.1, CAP)
            }
            Op::Logits(logits) => logits.soft_cap = logits.soft_cap.and(Some(CAP)),
            Op::Activate(Activate { function: Activation::Clamped { limit, .. }, .. }) => *limit = CAP,
            Op::Scale(Scale { factor: Factor::ByPosition { period, .. }, .. }) => *period = LONG / 4,
            _ => {}
        }
    }
    probe
}
