//! Mistakes that a device could make, planted in the interpreter to show that the checks catch them.

use baton_core::{AdapterSlot, Capacity, Draw};
use baton_engine::{DeviceError, Pick, StateWrite, Step, Transfer};
use baton_model::program::{MatrixId, Op, VectorId};
use baton_model::{AdapterWriter, Device, PAGE_TOKENS, Program};
use baton_quant::Packed;
use half::bf16;

use crate::interpreter::device::{InterpreterDevice, InterpreterReceipt};
use crate::{Inspect, KernelTrace, plain_draw};

type Result<T> = std::result::Result<T, DeviceError>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Fault {
    SwapsGateAndUp,
    WidensWindow,
    ReadsFreedPages,
    RotatesSinksInPlace,
    UsesOnePageTable,
    IgnoresBlocks,
    DependsOnBatch,
    ForgetsSlots,
    SkipsPageCopies,
    WritesStatesLate,
    AdvancesTheStateThatItReads,
    KeepsOneMoreThanTopK,
    IgnoresMinP,
    ReportsRawLogprobs,
    IgnoresAdapters,
    IgnoresSpans,
    IgnoresRotaryPositions,
    UsesTheFirstRowsAdapter,
    DrawsFromNan,
}

pub(super) struct FaultyDevice {
    device: InterpreterDevice,
    fault: Option<Fault>,
}

impl FaultyDevice {
    pub(super) fn new(mut device: InterpreterDevice, fault: Option<Fault>) -> Self {
        if let Some(fault) = fault {
            corrupt(&mut device.interpreter.program, fault);
        }
        Self { device, fault }
    }
}

fn corrupt(program: &mut Program, fault: Fault) {
    for op in &mut program.ops {
        match (fault, op) {
            (Fault::SwapsGateAndUp, Op::Activate(activate)) => {
                std::mem::swap(&mut activate.gate, &mut activate.up)
            }
            (Fault::RotatesSinksInPlace, Op::Rope(rope)) => rope.last_position = None,
            _ => {}
        }
    }
    for layer in &mut program.cache.layers {
        match (fault, &mut layer.window) {
            (Fault::WidensWindow, Some(window)) => window.size += 1,
            (Fault::ReadsFreedPages, Some(window)) => window.size += PAGE_TOKENS,
            (Fault::UsesOnePageTable, _) => layer.group = 0,
            _ => {}
        }
    }
}

impl Device for FaultyDevice {
    type Receipt = InterpreterReceipt;

    fn load_matrix(&mut self, id: MatrixId, values: &[bf16]) -> Result<()> {
        self.device.load_matrix(id, values)
    }

    fn load_packed(&mut self, id: MatrixId, matrix: Packed<'_>) -> Result<()> {
        self.device.load_packed(id, matrix)
    }

    fn load_vector(&mut self, id: VectorId, values: &[f32]) -> Result<()> {
        self.device.load_vector(id, values)
    }

    fn propose_capacity(&mut self, kv_tokens: Option<usize>) -> Result<Capacity> {
        self.device.propose_capacity(kv_tokens)
    }

    fn reserve(&mut self, capacity: Capacity) -> Result<()> {
        self.device.reserve(capacity)
    }

    fn adapter_writer(&mut self, slot: AdapterSlot) -> Result<AdapterWriter> {
        self.device.adapter_writer(slot)
    }

    fn aborter(&self) -> Box<dyn Fn() + Send + Sync> {
        self.device.aborter()
    }

    fn run(&mut self, step: &Step) -> Result<()> {
        let mut step = step.clone();
        if self.fault == Some(Fault::IgnoresBlocks) {
            step.rows.iter_mut().for_each(|row| row.block = 1);
        }
        match (self.fault, step.adapters.first().copied()) {
            (Some(Fault::IgnoresSpans), _) => step.bidirectional.clear(),
            (Some(Fault::IgnoresRotaryPositions), _) => step.rotary_positions.clear(),
            (Some(Fault::IgnoresAdapters), _) => step.adapters.clear(),
            (Some(Fault::UsesTheFirstRowsAdapter), Some(first)) => step.adapters.fill(first),
            _ => {}
        }
        for (row, state) in step.rows.iter().zip(&mut step.states) {
            let tokens = row.inputs.len() as u32;
            match (self.fault, state.read) {
                (Some(Fault::WritesStatesLate), _) => {
                    let writes =
                        &mut step.state_writes[state.writes.start as usize..state.writes.end as usize];
                    writes.iter_mut().for_each(|write| write.tokens = tokens.min(write.tokens + 1));
                }
                (Some(Fault::AdvancesTheStateThatItReads), Some(read)) if state.writes.is_empty() => {
                    let index = step.state_writes.len() as u32;
                    step.state_writes.push(StateWrite { tokens, state: read });
                    state.writes = index..index + 1;
                }
                _ => {}
            }
        }
        self.device.run(&step)?;
        if self.fault == Some(Fault::DependsOnBatch) && step.rows.len() > 3 {
            self.device.interpreter.hidden.iter_mut().for_each(|value| *value = value.next_up());
        }
        Ok(())
    }

    fn transfer(&mut self, transfer: Transfer) -> Result<()> {
        match (self.fault, transfer) {
            (Some(Fault::SkipsPageCopies), Transfer::Page { .. }) => Ok(()),
            _ => self.device.transfer(transfer),
        }
    }

    fn read_logits(&mut self, output: u32, logits: &mut Vec<f32>) -> Result<()> {
        self.device.read_logits(output, logits)
    }

    fn sample(&mut self, picks: &[Pick]) -> Result<InterpreterReceipt> {
        let mut picks = picks.to_vec();
        for Pick { slot, draw, .. } in &mut picks {
            match self.fault {
                Some(Fault::ForgetsSlots) => *slot = None,
                Some(Fault::KeepsOneMoreThanTopK) if draw.top_k > 0 => {
                    draw.top_k = draw.top_k.saturating_add(1)
                }
                Some(Fault::IgnoresMinP) => draw.min_p = 0.0,
                Some(Fault::ReportsRawLogprobs) => draw.processed_logprobs = false,
                _ => {}
            }
        }
        let mut receipt = self.device.sample(&picks)?;
        if self.fault == Some(Fault::DrawsFromNan) {
            for failed in receipt.drawn.iter_mut().filter(|drawn| drawn.is_none()) {
                *failed = plain_draw(&[0.0], &Draw::default());
            }
        }
        Ok(receipt)
    }
}

/// Each operation counts as a kernel.
impl Inspect for FaultyDevice {
    const SAMPLER: &'static str = "Sampler";

    fn trace(&mut self, step: &Step) -> Result<Vec<KernelTrace>> {
        self.run(step)?;
        let interpreter = &self.device.interpreter;
        let result = |output| (output, interpreter.values(output).unwrap());
        let kernel = |op: &Op| KernelTrace {
            name: op.name().into(),
            results: op.outputs().into_iter().map(result).collect(),
        };
        Ok(interpreter.program.ops.iter().map(kernel).collect())
    }
}
