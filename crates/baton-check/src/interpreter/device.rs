//! The interpreter as a device, so that it serves as the reference for whole models and for their shards.

use std::collections::HashMap;
use std::sync::{Arc, Barrier, Mutex, PoisonError};
use std::time::Duration;

use baton_core::{AdapterSlot, Capacity, Drawn, SlotId, TokenId};
use baton_engine::{DeviceError, Pick, Step, Transfer};
use baton_model::program::{MatrixId, VectorId};
use baton_model::{AdapterWriter, Checkpoint, Device, ModelExecutor, PAGE_TOKENS, Program, Receipt};
use baton_quant::Packed;
use candle_core::Tensor;
use half::bf16;

use super::Interpreter;
use crate::plain_draw;

type Result<T> = std::result::Result<T, DeviceError>;

/// Loads a model on `ranks` interpreters. `adapt` gets each one first, and may wrap or change it.
pub(crate) fn start<D: Device + 'static>(
    checkpoint: &Checkpoint,
    ranks: usize,
    kv_tokens: usize,
    adapt: impl Fn(InterpreterDevice) -> D + Send + Sync + 'static,
) -> Result<ModelExecutor> {
    let exchange =
        Arc::new(Exchange { tensors: Mutex::new(vec![None; ranks]), barrier: Barrier::new(ranks) });
    ModelExecutor::start(checkpoint, ranks, Some(kv_tokens), move |program| {
        let rank = program.rank.index;
        let exchange = exchange.clone();
        let mut device = InterpreterDevice::alone(program);
        device.interpreter.all_gather = Box::new(move |own| exchange.all_gather(rank, own));
        Ok(adapt(device))
    })
}

/// Where the ranks' threads leave their tensors for one another.
struct Exchange {
    tensors: Mutex<Vec<Option<Tensor>>>,
    barrier: Barrier,
}

impl Exchange {
    fn all_gather(&self, rank: usize, own: Tensor) -> Vec<Tensor> {
        let tensors = || self.tensors.lock().unwrap_or_else(PoisonError::into_inner);
        tensors()[rank] = Some(own);
        self.barrier.wait();
        let all = tensors().iter().flatten().cloned().collect();
        // No rank may leave its next tensor before all have taken these.
        self.barrier.wait();
        all
    }
}

pub(crate) struct InterpreterDevice {
    pub(crate) interpreter: Interpreter,
    kept_logits: HashMap<SlotId, Vec<f32>>,
}

impl InterpreterDevice {
    pub(crate) fn alone(program: &Program) -> Self {
        Self { interpreter: Interpreter::new(program), kept_logits: HashMap::new() }
    }
}

pub(crate) struct InterpreterReceipt {
    pub(crate) drawn: Vec<Option<Drawn>>,
    hidden: Vec<f32>,
}

impl Receipt for InterpreterReceipt {
    fn wait(self, drawn: &mut Vec<Option<Drawn>>, hidden: &mut Vec<f32>) -> Result<Option<Duration>> {
        *drawn = self.drawn;
        *hidden = self.hidden;
        Ok(None)
    }
}

fn device_error(error: candle_core::Error) -> DeviceError {
    DeviceError(error.to_string())
}

impl Device for InterpreterDevice {
    type Receipt = InterpreterReceipt;

    fn load_matrix(&mut self, id: MatrixId, values: &[bf16]) -> Result<()> {
        self.interpreter.set_matrix(id, values.to_vec()).map_err(device_error)
    }

    fn load_packed(&mut self, id: MatrixId, matrix: Packed<'_>) -> Result<()> {
        self.interpreter.set_matrix(id, matrix.unpack()).map_err(device_error)
    }

    fn load_vector(&mut self, id: VectorId, values: &[f32]) -> Result<()> {
        self.interpreter.set_vector(id, values.to_vec()).map_err(device_error)
    }

    fn propose_capacity(&mut self, kv_tokens: Option<usize>) -> Result<Capacity> {
        let program = &self.interpreter.program;
        let pages = program.cache.pool_pages(kv_tokens.unwrap_or(program.context));
        let step_tokens = 96 + program.longest_bidirectional as u32;
        Ok(Capacity { page_tokens: PAGE_TOKENS as u32, pages: pages as u32, slots: 64, step_tokens })
    }

    fn reserve(&mut self, capacity: Capacity) -> Result<()> {
        self.interpreter.allocate(capacity);
        Ok(())
    }

    fn adapter_writer(&mut self, slot: AdapterSlot) -> Result<AdapterWriter> {
        let adapters = self.interpreter.adapters.clone();
        Ok(Box::new(move |shard| {
            adapters.set(slot, shard);
            Ok(())
        }))
    }

    fn aborter(&self) -> Box<dyn Fn() + Send + Sync> {
        Box::new(|| ())
    }

    fn run(&mut self, step: &Step) -> Result<()> {
        let program = &self.interpreter.program;
        let stages = program.stages();
        let all = 0..program.ops.len();
        let range = step
            .stages
            .as_ref()
            .map_or(all, |own| stages[own.start as usize].start..stages[own.end as usize - 1].end);
        let ops = program.ops[range].to_vec();
        ops.iter().try_for_each(|op| self.interpreter.run_op(op, step)).map_err(device_error)
    }

    fn transfer(&mut self, transfer: Transfer) -> Result<()> {
        let Interpreter { pool, logits, slots, .. } = &mut self.interpreter;
        match transfer {
            Transfer::Page { from, to } => {
                let start = from.index() * pool.page_length;
                pool.values.copy_within(start..start + pool.page_length, to.index() * pool.page_length);
            }
            Transfer::KeepLogits { output, slot } => {
                self.kept_logits.insert(slot, logits[output as usize].clone());
            }
            Transfer::RestoreLogits { slot, output } => {
                logits.resize(slots.len(), Vec::new());
                logits[output as usize].clone_from(&self.kept_logits[&slot]);
            }
        }
        Ok(())
    }

    fn read_logits(&mut self, output: u32, logits: &mut Vec<f32>) -> Result<()> {
        logits.clone_from(&self.interpreter.logits[output as usize]);
        Ok(())
    }

    fn sample(&mut self, picks: &[Pick]) -> Result<InterpreterReceipt> {
        let Interpreter { logits, slots, hidden, .. } = &mut self.interpreter;
        let mut all = Vec::new();
        for Pick { output, slot, draw } in picks {
            let drawn = plain_draw(&logits[*output as usize], draw);
            if let Some(slot) = slot {
                slots[slot.index()] = drawn.as_ref().map_or(TokenId(0), |drawn| drawn.token);
            }
            all.push(drawn);
        }
        Ok(InterpreterReceipt { drawn: all, hidden: std::mem::take(hidden) })
    }
}
