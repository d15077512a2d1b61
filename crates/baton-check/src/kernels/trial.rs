//! Runs one random layer on a device, and keeps what each kernel gave.

use std::collections::HashMap;

use baton_core::{Capacity, Drawn, PageId};
use baton_engine::{DeviceError, Pick, Step};
use baton_model::{PAGE_TOKENS, Rank, Receipt, Shape, Window};

use super::weights::{DeviceWeights, HostWeights};
use super::{Activation, Inspect};
use crate::driver::Sequence;
use crate::{Dice, Outcome};

/// The tokens of the long sequence, which a GPU's attention cuts into two splits.
const LONG: usize = 261;
/// The tokens of the short one, and its diffusion block.
const SHORT: usize = 12;
const BLOCK: u32 = 4;
const PAGES: u32 = LONG.div_ceil(PAGE_TOKENS) as u32;
pub(super) const OUTPUTS: u32 = SHORT as u32;

/// What the device showed of one step.
pub(super) type Activations = HashMap<Activation, Vec<f32>>;

/// A random layer on one device.
pub struct Trial<D: Inspect> {
    pub(super) shape: Shape,
    pub(super) host: HostWeights,
    weights: DeviceWeights<D>,
    long: Sequence,
    short: Sequence,
    /// What each layer's attention gave in the prefill, once the kernels have been checked.
    pub(super) attended: Vec<Vec<f32>>,
    /// A caller may change how it computes, to compare the ways.
    pub device: D,
}

impl<D: Inspect> Trial<D> {
    /// Loads a layer with the widths of `model` on the device that `make_device` gives for it. The layer
    /// runs as number 0, which is causal, and as number 1, which has a window with sinks.
    pub fn new(
        model: &Shape,
        make_device: impl FnOnce(&Shape) -> Result<D, DeviceError>,
    ) -> Result<Self, DeviceError> {
        let shape = Shape {
            rank: Rank { index: 0, count: 1 },
            windows: vec![None, Some(Window { span: 37, sinks: 3 })],
            context: LONG,
            // Too small to change a mean square, which keeps the first norm exact.
            norm_epsilon: 1e-9,
            ..model.clone()
        };
        let host = HostWeights::new(&shape);
        let mut device = make_device(&shape)?;
        let weights = host.load(&mut device)?;
        let (page_tokens, step_tokens) = (PAGE_TOKENS as u32, (LONG + SHORT) as u32);
        device.reserve(Capacity { page_tokens, pages: 2 * PAGES, slots: OUTPUTS, step_tokens })?;

        // The pages of the two interleave, and run backwards.
        let mut dice = Dice::new(8);
        let mut sequence = |length, first_page, block| Sequence {
            tokens: dice.tokens(length, shape.vocab),
            pages: (0..PAGES).rev().map(|page| PageId(2 * page + first_page)).collect(),
            block,
        };
        let (long, short) = (sequence(LONG, 0, 1), sequence(SHORT, 1, BLOCK));
        Ok(Self { shape, host, weights, long, short, attended: Vec::new(), device })
    }

    /// Both sequences whole, with logits for some tokens of each.
    pub(super) fn prefill(&self) -> Step {
        let mut step = Step::default();
        self.short.add_row(&mut step, 0..SHORT);
        let end = self.long.add_row(&mut step, 0..LONG).end;
        step.outputs = (1..=OUTPUTS).map(|number| number * end / OUTPUTS - 1).collect();
        step.hidden = (0..end).collect();
        step
    }

    /// The last token of the prefill again.
    pub(super) fn decode(&self) -> Step {
        let mut step = Step { outputs: vec![0], hidden: vec![0], ..Step::default() };
        self.long.add_row(&mut step, LONG - 1..LONG);
        step
    }

    /// The short sequence alone, with logits for every token.
    pub(super) fn short_prefill(&self) -> Step {
        let mut step = Step::default();
        step.outputs = self.short.add_row(&mut step, 0..SHORT).collect();
        step.hidden = step.outputs.clone();
        step
    }

    /// The logits of a decode in which nothing is inspected, so that a device may replay it as a graph.
    pub(super) fn decode_logits(&mut self) -> Outcome<Vec<f32>> {
        self.run(0, &self.decode(), |_, _| Ok(()))?;
        let mut logits = Vec::new();
        self.device.read_logits(0, &mut logits)?;
        self.draw(&[])?;
        Ok(logits)
    }

    pub(super) fn attend(&mut self, layer: usize, step: &Step) -> Outcome<Vec<f32>> {
        let attended = self.inspect(layer, step)?.remove(&Activation::Attended(layer));
        Ok(attended.ok_or("the device does not show what attention gave")?)
    }

    /// Runs `step`, and returns every activation that the device shows.
    pub(super) fn inspect(&mut self, layer: usize, step: &Step) -> Outcome<Activations> {
        let mut shown = Activations::new();
        self.run(layer, step, |device, activations| {
            for &activation in activations {
                // A kernel's fault comes to light at the first wait after it.
                let values = device.read(activation, step).map_err(|error| {
                    let kernels: Vec<_> = activations.iter().map(|&each| device.kernel_name(each)).collect();
                    DeviceError(format!("in {}, {error}", kernels.join(" or ")))
                })?;
                shown.extend(values.map(|values| (activation, values)));
            }
            Ok(())
        })?;
        let (mut logits, mut row) = (Vec::new(), Vec::new());
        for output in 0..step.outputs.len() as u32 {
            self.device.read_logits(output, &mut row)?;
            logits.extend(&row);
        }
        let mut hidden = Vec::new();
        self.device.sample(&[])?.wait(&mut Vec::new(), &mut hidden)?;
        shown.extend([(Activation::Hidden, hidden), (Activation::Logits, logits)]);
        Ok(shown)
    }

    pub(super) fn draw(&mut self, picks: &[Pick]) -> Outcome<Vec<Option<Drawn>>> {
        let mut drawn = Vec::new();
        self.device.sample(picks)?.wait(&mut drawn, &mut Vec::new())?;
        Ok(drawn)
    }

    /// The forward pass. It calls `after` with the results of each operation.
    fn run(
        &mut self,
        layer: usize,
        step: &Step,
        mut after: impl FnMut(&mut D, &[Activation]) -> Result<(), DeviceError>,
    ) -> Result<(), DeviceError> {
        use Activation::*;
        let weights = &self.weights;
        self.device.run(step, |device| {
            device.embed(&weights.embedding)?;
            after(device, &[Embedded])?;
            device.project_qkv(layer, &weights.qkv)?;
            after(device, &[Normed, Qkv, Rotated(layer)])?;
            device.attend(layer)?;
            after(device, &[Attended(layer)])?;
            device.add_projection(&weights.output)?;
            after(device, &[AfterAttention])?;
            device.project_gated(&weights.qkv.norm, &weights.gate_up)?;
            after(device, &[MlpNormed, GateUp, Gated])?;
            device.add_projection(&weights.down)?;
            after(device, &[AfterMlp])?;
            device.project_logits(&weights.final_norm, &weights.embedding)
        })
    }
}
