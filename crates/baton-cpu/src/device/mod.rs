//! One rank's device: it loads a program's weights, runs its plan, and draws tokens.

mod attention_calls;
mod calls;
mod inspect;
mod receipt;
mod recurrent_calls;
mod reserved;

use baton_core::{AdapterSlot, Capacity, Drawn, TokenId};
use baton_engine::{DeviceError, Pick, Step, Transfer};
use baton_model::program::{MatrixId, VectorId};
use baton_model::{AdapterWriter, CopyReceipt, Device, Program, RankCopies};
use baton_quant::Packed;
use half::bf16;

use self::calls::{ForwardPass, StepState};
pub use self::receipt::CpuReceipt;
use self::reserved::{ReservedMemory, message_words};
use crate::batch::Batch;
use crate::kernels::attention::{Angles, AttentionSpace};
use crate::kernels::matmul::{Adapters, HostMatrix, RowOrder};
use crate::kernels::recurrent::StateTable;
use crate::kernels::{Threads, start_threads};
use crate::lanes::{Kernels, with_lanes};
use crate::plan::{Call, Fusion, Plan};
use crate::rank_group::RankMember;
use crate::stopwatch::Stopwatch;
use crate::weights::Weights;
use crate::workspace::Sources;
use crate::{CpuError, capacity};

type Result<T> = std::result::Result<T, DeviceError>;

/// What one rank may use.
#[derive(Clone, Copy)]
pub(crate) struct RankResources {
    pub(crate) kernels: Kernels,
    pub(crate) threads: usize,
    pub(crate) memory: usize,
}

/// One rank of a model on the CPU. [`Cpu::device`](crate::Cpu::device) makes it.
pub struct CpuDevice {
    program: Program,
    plan: Plan,
    resources: RankResources,
    threads: Threads,
    member: RankMember,
    weights: Weights,
    adapters: Adapters,
    /// Empty until [`Device::reserve`].
    memory: ReservedMemory,
    step: StepState,
    last_receipt: CpuReceipt,
    stopwatch: Stopwatch,
}

impl CpuDevice {
    pub(crate) fn new(
        program: &Program,
        resources: RankResources,
        fusion: Fusion,
        member: RankMember,
        stopwatch: Stopwatch,
    ) -> std::result::Result<Self, CpuError> {
        let plan = Plan::new(program, fusion);
        Ok(Self {
            program: program.clone(),
            resources,
            threads: start_threads(resources.threads, program)?,
            member,
            weights: Weights::new(program),
            adapters: Adapters::new(program),
            memory: ReservedMemory::new(program, &plan.layout, Capacity::default())?,
            plan,
            step: StepState {
                batch: Batch::default(),
                states: StateTable::default(),
                angles: Angles::new(program),
                attention_space: AttentionSpace::default(),
                hidden: Vec::new(),
            },
            last_receipt: CpuReceipt::default(),
            stopwatch,
        })
    }

    /// Fails if loading `bytes` as matrix `id` would exceed the rank's memory. A model that is too large thus gives
    /// an error before the system kills the process.
    fn require_room(&self, id: MatrixId, bytes: usize) -> std::result::Result<(), CpuError> {
        let needed = self.weights.bytes() - self.weights.bytes_of(id) + bytes;
        let ranks = self.program.rank.count;
        if needed <= self.resources.memory {
            return Ok(());
        }
        Err(CpuError::Memory {
            what: "the weights read so far".to_owned(),
            needed: needed * ranks,
            available: self.resources.memory * ranks,
            advice: "use a smaller model or more memory",
        })
    }

    fn row_order(&self, id: MatrixId) -> RowOrder {
        if self.plan.gated_matrices.contains(&id) { RowOrder::Gated } else { RowOrder::Plain }
    }

    /// Runs the plan on `step`. After each call, it passes the call and the buffers to `observe`.
    fn run_calls(&mut self, step: &Step, mut observe: impl FnMut(&Call, Sources<'_>)) -> Result<()> {
        let Self {
            program,
            plan,
            resources,
            threads,
            member,
            weights,
            adapters,
            memory,
            step: state,
            stopwatch,
            ..
        } = self;
        let Capacity { step_tokens, slots, .. } = memory.capacity;
        if step.inputs.len() > step_tokens as usize || step.outputs.len() > slots as usize {
            return Err(CpuError::Misuse("a step exceeds the capacity that was reserved").into());
        }
        if !step.adapters.iter().flatten().all(|&slot| adapters.is_filled(slot)) {
            return Err(CpuError::Misuse("a step names an adapter slot that is empty").into());
        }
        stopwatch.start();
        state.batch.begin(step, program.cache.groups.len(), &memory.slots);
        state.states.begin(step, &program.cache.state)?;
        state.angles.fill(program, &state.batch.tokens, &step.rotary_positions, threads);
        state.hidden.clear();
        memory.workspace.begin(step.inputs.len());

        let mut pass = ForwardPass {
            program,
            weights,
            adapters,
            threads,
            member,
            memory,
            step: state,
            engine_step: step,
        };
        for call in plan.calls_of(step.stages.as_ref()) {
            with_lanes!(resources.kernels, |lanes| pass.run(lanes, &call.kernel))?;
            stopwatch.lap(&call.name);
            observe(call, pass.memory.workspace.sources());
        }
        Ok(())
    }

    /// Draws on rank 0, and leaves the tokens in their slots.
    fn draw(&mut self, picks: &[Pick], drawn: &mut Vec<Option<Drawn>>) {
        let ReservedMemory { logits, slots, .. } = &mut self.memory;
        self.stopwatch.start();
        with_lanes!(self.resources.kernels, |lanes| logits.draw(lanes, &mut self.threads, picks, drawn));
        self.stopwatch.lap("sampler");
        for (pick, drawn) in picks.iter().zip(drawn) {
            if let Some(slot) = pick.slot {
                slots[slot.index()] = drawn.as_ref().map_or(TokenId(0), |drawn| drawn.token);
            }
        }
    }

    /// Copies the tokens that rank 0 drew into the slots of every other rank.
    fn share_slots(&mut self) -> Result<()> {
        let slots = &mut self.memory.slots;
        let messages = self.member.exchange(|message| {
            for (word, token) in message.iter_mut().zip(slots.iter()) {
                *word = f32::from_bits(token.0);
            }
        })?;
        for (token, word) in slots.iter_mut().zip(messages.of(0).iter()) {
            *token = TokenId(word.to_bits());
        }
        Ok(())
    }
}

impl Device for CpuDevice {
    type Receipt = CpuReceipt;

    fn load_matrix(&mut self, id: MatrixId, values: &[bf16]) -> Result<()> {
        if values.len() != self.program[id].size() {
            return Err(CpuError::Misuse("a matrix has another size than in the program").into());
        }
        self.require_room(id, size_of_val(values))?;
        let source = HostMatrix { values, inputs: self.program[id].inputs, order: self.row_order(id) };
        let parts = self.plan.head_matrices.get(&id).copied().unwrap_or(1);
        Ok(self.weights.set_bf16(self.resources.kernels, &mut self.threads, id, source, parts)?)
    }

    fn load_packed(&mut self, id: MatrixId, matrix: Packed<'_>) -> Result<()> {
        let expected = &self.program[id];
        let order_length = if matrix.encoding.reordered { matrix.inputs } else { 0 };
        let fits = expected.encoding == Some(matrix.encoding)
            && expected.inputs == matrix.inputs
            && expected.bytes() == matrix.bytes.len()
            && order_length == matrix.order.len();
        if !fits {
            return Err(CpuError::Misuse("a matrix has another size or encoding than in the program").into());
        }
        self.require_room(id, matrix.bytes.len())?;
        let order = self.row_order(id);
        Ok(self.weights.set_packed(self.resources.kernels, &mut self.threads, id, matrix, order)?)
    }

    fn load_vector(&mut self, id: VectorId, values: &[f32]) -> Result<()> {
        if values.len() != self.program[id].length {
            return Err(CpuError::Misuse("a vector has another length than in the program").into());
        }
        self.weights.set_vector(id, values);
        Ok(())
    }

    fn propose_capacity(&mut self, kv_tokens: Option<usize>) -> Result<Capacity> {
        tracing::debug!(rank = self.program.rank.index, bytes = self.weights.bytes(), "packed the weights");
        let fixed = self.weights.bytes()
            + ReservedMemory::bytes(&self.program, &self.plan.layout, capacity::step_limits(&self.program));
        Ok(capacity::propose(&self.program, self.resources.memory, fixed, kv_tokens)?)
    }

    fn reserve(&mut self, capacity: Capacity) -> Result<()> {
        self.memory = ReservedMemory::new(&self.program, &self.plan.layout, capacity)?;
        Ok(self.member.reserve(message_words(&self.program, capacity))?)
    }

    /// Overwriting the slot is safe at once: a CPU step has ended when `run` returns, so no step still reads it.
    fn adapter_writer(&mut self, slot: AdapterSlot) -> Result<AdapterWriter> {
        Ok(self.adapters.writer(self.resources.kernels, slot)?)
    }

    fn aborter(&self) -> Box<dyn Fn() + Send + Sync> {
        let group = self.member.group.clone();
        Box::new(move || group.abort())
    }

    fn run(&mut self, step: &Step) -> Result<()> {
        self.run_calls(step, |_, _| ())
    }

    fn transfer(&mut self, transfer: Transfer) -> Result<()> {
        let ReservedMemory { cache, logits, .. } = &mut self.memory;
        match transfer {
            Transfer::Page { from, to } => cache.copy_page(from, to),
            Transfer::KeepLogits { output, slot } => logits.keep(output, slot),
            Transfer::RestoreLogits { slot, output } => logits.restore(slot, output),
        }
        Ok(())
    }

    /// Copies the pages before it returns. A step keeps every core busy, so copying in the background would gain
    /// nothing.
    fn copy_pages(&mut self, copies: RankCopies) -> Result<CopyReceipt> {
        self.memory.cache.copy_with_host(copies);
        Ok(Box::new(|| Ok(())))
    }

    fn read_logits(&mut self, output: u32, logits: &mut Vec<f32>) -> Result<()> {
        logits.clear();
        logits.extend_from_slice(self.memory.logits.of(output));
        Ok(())
    }

    fn sample(&mut self, picks: &[Pick]) -> Result<CpuReceipt> {
        let receipt = self.last_receipt.next();
        let mut results = receipt.results();
        if self.program.rank.index == 0 {
            self.draw(picks, &mut results.drawn);
        }
        if self.program.rank.count > 1 {
            self.share_slots()?;
        }
        results.hidden.clear();
        std::mem::swap(&mut results.hidden, &mut self.step.hidden);
        drop(results);
        Ok(receipt)
    }
}
