//! One rank's card as a [`Device`].

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::{Arc, OnceLock};

use baton_core::{AdapterSlot, Capacity};
use baton_engine::{DeviceError, Pick, Step, Transfer};
use baton_model::program::{MatrixId, Op, VectorId};
use baton_model::{AdapterWriter, CopyReceipt, Device, HostMemory, PinGuard, Profile, Program, RankCopies};
use baton_quant::Packed;
use half::bf16;

use crate::attention::{AttentionKernel, AttentionPolicy, WidestUse};
use crate::collective::Collective;
use crate::driver::{self, Buffer, Gpu};
use crate::kernels::Kernels;
use crate::launcher::{ForcedKernels, Launcher};
use crate::matmul::Invariance;
use crate::plan::{Adapters, Fusion, Plans};
use crate::recording::Recording;
use crate::step::{StepShape, bucket, buckets};
use crate::weights::Weights;
use crate::workspace::Workspace;
use crate::{CudaReceipt, Result, capacity, timing};

/// Selects the graphs that can replay a step.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct GraphKey {
    tokens: usize,
    /// A step in which no attention is split needs one launch less in each layer.
    has_merges: bool,
    adapters: Adapters,
}

/// One rank's card. [`Cuda::device`](crate::Cuda::device) makes it.
pub struct CudaDevice {
    /// All graphs, which are recorded just before the first step.
    graphs: BTreeMap<GraphKey, Recording>,
    pub(crate) wants_graphs: bool,
    pub(crate) attention: AttentionPolicy,
    pub(crate) forced: ForcedKernels,
    pub(crate) collective: Option<Collective>,
    /// Set by `reserve`, for the worker's fingerprint.
    pub(crate) invariance: Arc<OnceLock<Invariance>>,
    pub(crate) profile: Profile,
    pub(crate) gpu: Arc<Gpu>,
    kernels: Rc<Kernels>,
    program: Program,
    plans: Plans,
    weights: Weights,
    /// All memory but the weights. It is `None` until `reserve`.
    memory: Option<Workspace>,
    /// The shape of the newest step.
    shape: StepShape,
}

fn reserved<T>(memory: Option<T>) -> Result<T> {
    memory.ok_or_else(|| DeviceError("the device was used before it was reserved, which is a bug".into()))
}

impl CudaDevice {
    /// Makes a device that has no other ranks, and uses neither graphs nor the widest attention kernel. The caller
    /// sets the fields that enable those.
    pub(crate) fn new(
        gpu: &Arc<Gpu>,
        kernels: &Rc<Kernels>,
        program: &Program,
        fusion: Fusion,
    ) -> Result<Self> {
        Ok(Self {
            graphs: BTreeMap::new(),
            wants_graphs: false,
            attention: AttentionPolicy { widest: WidestUse::Never, splits: true },
            forced: ForcedKernels::default(),
            collective: None,
            invariance: Arc::default(),
            profile: Profile::default(),
            gpu: gpu.clone(),
            kernels: kernels.clone(),
            program: program.clone(),
            plans: Plans::new(program, fusion),
            weights: Weights::new(gpu, program)?,
            memory: None,
            shape: StepShape::default(),
        })
    }

    /// Gives each operation a launch of its own from now on. The weights and the cache stay.
    pub(crate) fn stop_fusing(&mut self) -> Result<()> {
        let plans = Plans::new(&self.program, Fusion::Off);
        let memory = reserved(self.memory.as_mut())?;
        memory.blocks = Buffer::new(&self.gpu, memory.max_tokens * plans.token_bytes())?;
        self.graphs.clear();
        self.plans = plans;
        Ok(())
    }

    /// A launcher for the newest step.
    pub(crate) fn launcher(&self) -> Result<Launcher<'_>> {
        self.launcher_for(&self.shape)
    }

    fn launcher_for<'a>(&'a self, shape: &'a StepShape) -> Result<Launcher<'a>> {
        Ok(Launcher {
            program: &self.program,
            plan: self.plans.for_step(shape.adapters),
            kernels: &self.kernels,
            weights: &self.weights,
            collective: self.collective.as_ref(),
            memory: self.memory()?,
            shape,
            forced: self.forced,
        })
    }

    /// Uploads `step`. The caller must then queue its launches, and call [`Self::end_step`].
    pub(crate) fn start_step(&mut self, step: &Step) -> Result<()> {
        let memory = reserved(self.memory.as_mut())?;
        memory.page_copies.order_step(step)?;
        memory.readbacks.next().forward.start.record()?;
        memory.step.send(step, self.attention, &mut self.shape)
    }

    pub(crate) fn end_step(&self, step: &Step) -> Result<()> {
        let mut readback = self.memory()?.readbacks.next();
        readback.hidden_values = Some(step.hidden.len() * self.hidden_width(step));
        readback.forward.end.record()
    }

    /// The length of each hidden state that `step` reads back.
    fn hidden_width(&self, step: &Step) -> usize {
        let program = &self.program;
        let end_of = |stages: &Range<u32>| program.stages()[stages.end as usize - 1].end;
        match program.ops[..step.stages.as_ref().map_or(program.ops.len(), end_of)].last() {
            Some(Op::Output(output)) => program[output.input].width,
            _ => program.hidden,
        }
    }

    fn memory(&self) -> Result<&Workspace> {
        reserved(self.memory.as_ref())
    }

    /// With several ranks, checks their connections, and makes every kind of NCCL call once.
    fn prepare_collective(&self, memory: &Workspace) -> Result<()> {
        let Some(collective) = &self.collective else { return Ok(()) };
        self.barrier()?;
        collective.check()?;
        self.barrier()?;
        collective.connect(&self.plans.base, memory)?;
        self.barrier()
    }

    fn record_graphs(&mut self) -> Result<()> {
        for tokens in buckets(self.memory()?.max_outputs) {
            for has_merges in [false, true] {
                for &adapters in self.plans.kinds() {
                    let key = GraphKey { tokens, has_merges, adapters };
                    self.graphs.insert(key, self.record(key)?);
                }
            }
        }
        self.barrier()
    }

    fn record(&self, key: GraphKey) -> Result<Recording> {
        let shape = self.memory()?.step.graph_shape(key.tokens, key.has_merges, key.adapters);
        Recording::new(&self.gpu, &self.launcher_for(&shape)?)
            .map_err(|error| DeviceError(format!("{error}; --cuda-graphs false runs without graphs")))
    }

    /// The graphs that can replay `step`, which must be the one that was uploaded last. Only steps that do nothing
    /// but decode have graphs.
    fn recording(&self, step: &Step) -> Option<&Recording> {
        let launches = |kernel| self.shape.launches(kernel);
        let prefills = launches(AttentionKernel::Wide) || launches(AttentionKernel::Widest);
        let StepShape { tokens, adapters, .. } = self.shape;
        let key = GraphKey { tokens, has_merges: launches(AttentionKernel::Merge), adapters };
        let is_plain = step.fed.is_empty() && step.stages.is_none();
        self.graphs.get(&key).filter(|_| is_plain && !prefills && self.shape.outputs > 0)
    }

    /// Runs `work`, and times each of its launches if the first rank is asked for a profile.
    fn profiled(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        if self.program.rank.index > 0 || !self.profile.is_recording() {
            return work(self);
        }
        let gpu = self.gpu.clone();
        let kernels = self.kernels.clone();
        let profile = self.profile.clone();
        timing::profile(&gpu, &kernels, &profile, || work(self))
    }

    fn draw(&mut self, picks: &[Pick]) -> Result<()> {
        let Workspace { sampler, shared_sampling, logits, .. } = reserved(self.memory.as_mut())?;
        match (shared_sampling, &self.collective) {
            (Some(shared), Some(collective)) => {
                shared.sample(&self.kernels, &collective.exchange, sampler, logits, picks)
            }
            _ => sampler.sample(&self.kernels, logits.address(), self.program.vocab_stride(), picks),
        }
    }

    fn barrier(&self) -> Result<()> {
        self.gpu.finish()?;
        if self.collective.is_some() { self.gpu.watchdog.barrier(self.program.rank.count) } else { Ok(()) }
    }
}

impl Device for CudaDevice {
    type Receipt = CudaReceipt;

    fn load_matrix(&mut self, id: MatrixId, values: &[bf16]) -> Result<()> {
        self.weights.load_matrix(id, values)
    }

    fn load_packed(&mut self, id: MatrixId, matrix: Packed<'_>) -> Result<()> {
        self.weights.load_packed(id, matrix)
    }

    fn load_vector(&mut self, id: VectorId, values: &[f32]) -> Result<()> {
        self.weights.load_vector(id, values)
    }

    fn propose_capacity(&mut self, kv_tokens: Option<usize>) -> Result<Capacity> {
        capacity::propose(&self.gpu, &self.kernels, &self.program, &self.plans, kv_tokens)
    }

    fn reserve(&mut self, capacity: Capacity) -> Result<()> {
        // Tuning comes first, because its own buffers must be freed before the pool takes the remaining memory.
        let [tokens, outputs] = [capacity.step_tokens, capacity.slots].map(|rows| bucket(rows as usize));
        let invariance = self.weights.tune(&self.kernels, tokens, outputs)?;
        self.invariance.get_or_init(|| invariance);
        let memory = Workspace::new(&self.gpu, &self.kernels, &self.program, &self.plans, capacity)?;
        self.prepare_collective(&memory)?;
        self.memory = Some(memory);
        Ok(())
    }

    fn adapter_writer(&mut self, slot: AdapterSlot) -> Result<AdapterWriter> {
        let slots = self.memory()?.adapter_slots.as_ref();
        slots.ok_or_else(|| DeviceError("the device has no adapter slots".into()))?.writer(slot)
    }

    fn aborter(&self) -> Box<dyn Fn() + Send + Sync> {
        let watchdog = self.gpu.watchdog.clone();
        Box::new(move || drop(watchdog.fail(DeviceError("the GPUs' work was aborted".into()))))
    }

    fn run(&mut self, step: &Step) -> Result<()> {
        if self.wants_graphs && self.program.has_logits() && self.graphs.is_empty() {
            self.record_graphs()?;
        }
        self.start_step(step)?;
        // A profile needs an event after each launch, which a graph has no place for.
        match self.recording(step).filter(|_| !self.profile.is_recording()) {
            Some(recording) => recording.replay(&self.launcher()?)?,
            None => self.profiled(|device| {
                let launcher = device.launcher()?;
                launcher.launch_all(launcher.plan.launches_of(step.stages.as_ref()))
            })?,
        }
        self.end_step(step)
    }

    fn transfer(&mut self, transfer: Transfer) -> Result<()> {
        let memory = reserved(self.memory.as_mut())?;
        memory.page_copies.order_transfer(transfer)?;
        memory.transfer(&self.kernels, transfer)
    }

    fn pin(&mut self, memory: &HostMemory) -> Option<PinGuard> {
        let complain = |error: &DeviceError| {
            tracing::warn!("{error}; copies of KV pages will hold up steps, so lower --kv-host-tokens");
        };
        driver::pin(&self.gpu, memory).inspect_err(complain).ok()
    }

    fn copy_pages(&mut self, copies: RankCopies) -> Result<CopyReceipt> {
        let Workspace { page_copies, kv_cache, .. } = reserved(self.memory.as_mut())?;
        page_copies.queue(kv_cache, &copies)
    }

    fn read_logits(&mut self, output: u32, logits: &mut Vec<f32>) -> Result<()> {
        let memory = self.memory()?;
        let output = output as usize;
        let vocab = self.program.vocab;
        let (Some(shared), Some(collective)) = (&memory.shared_sampling, &self.collective) else {
            let start = output * self.program.vocab_stride();
            return memory.logits.read(start..start + vocab, logits);
        };
        shared.gather_row(&collective.exchange, &memory.logits, output)?;
        if self.program.rank.index == 0 { shared.rows.read(0..vocab, logits) } else { Ok(()) }
    }

    fn sample(&mut self, picks: &[Pick]) -> Result<CudaReceipt> {
        self.memory()?.readbacks.next().sample.start.record()?;
        self.profiled(|device| device.draw(picks))?;
        let Workspace { sampler, readbacks, hidden_states, .. } = reserved(self.memory.as_mut())?;
        let mut readback = readbacks.next();
        if self.program.rank.index == 0 {
            readback.fetch(picks, self.program.vocab, &sampler.drawn, hidden_states)?;
        }
        readback.sample.end.record()?;
        drop(readback);
        Ok(readbacks.hand_over())
    }
}
