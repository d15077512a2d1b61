//! One rank's card as a [`Device`].

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::{Arc, OnceLock};

use baton_core::Capacity;
use baton_engine::{DeviceError, Pick, Step, Transfer};
use baton_model::{Device, HostMatrix, Profile, QkvWeights, Role, Shape};

use crate::attention::{AttentionKernel, Policy, WidestUse};
use crate::collective::Collective;
use crate::driver::{Buffer, Gpu};
use crate::kernels::Kernels;
use crate::launches::Launches;
use crate::matmul::{Invariance, Matmuls};
use crate::recording::{Recorder, Recording};
use crate::step::{Extent, bucket, buckets};
use crate::workspace::Workspace;
use crate::{CudaMatrix, CudaReceipt, Result, capacity, timing};

/// A vector on the card.
pub struct CudaVector(pub(crate) Buffer<f32>);

/// What a recorded step has in common with the steps that it can replay.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct GraphKey {
    tokens: usize,
    /// A step in which no attention is split needs one launch less in each layer.
    has_merges: bool,
}

/// One rank's card. [`Cuda::device`](crate::Cuda::device) makes it.
pub struct CudaDevice {
    /// Set while a step is recorded. First, so that a capture ends before anything waits for the card.
    recorder: Option<Recorder>,
    /// Filled at the first step.
    graphs: BTreeMap<GraphKey, Recording>,
    pub(crate) wants_graphs: bool,
    pub(crate) attention: Policy,
    pub(crate) collective: Option<Collective>,
    /// Set by `reserve`, for the worker's fingerprint.
    pub(crate) invariance: Arc<OnceLock<Invariance>>,
    pub(crate) profile: Profile,
    gpu: Arc<Gpu>,
    pub(crate) kernels: Rc<Kernels>,
    pub(crate) shape: Shape,
    matmuls: Matmuls,
    inverse_frequencies: Buffer<f32>,
    /// Set by `reserve`.
    memory: Option<Workspace>,
    pub(crate) extent: Extent,
    update_pending: bool,
}

fn reserved<T>(memory: Option<T>) -> Result<T> {
    memory.ok_or_else(|| DeviceError("the device was used before it was reserved, which is a bug".into()))
}

impl CudaDevice {
    /// A lone rank, without graphs or the widest attention.
    pub(crate) fn new(gpu: &Arc<Gpu>, kernels: &Rc<Kernels>, shape: &Shape) -> Result<Self> {
        Ok(Self {
            recorder: None,
            graphs: BTreeMap::new(),
            wants_graphs: false,
            attention: Policy { widest: WidestUse::Never, splits: true },
            collective: None,
            invariance: Arc::default(),
            profile: Profile::default(),
            gpu: gpu.clone(),
            kernels: kernels.clone(),
            shape: shape.clone(),
            matmuls: Matmuls::new(gpu)?,
            inverse_frequencies: Buffer::holding(gpu, &shape.rope.inverse_frequencies)?,
            memory: None,
            extent: Extent::default(),
            update_pending: false,
        })
    }

    pub(crate) fn memory(&self) -> Result<&Workspace> {
        reserved(self.memory.as_ref())
    }

    fn launches(&mut self) -> Result<Launches<'_>> {
        Ok(Launches {
            shape: &self.shape,
            kernels: &self.kernels,
            matmuls: &self.matmuls,
            collective: self.collective.as_ref(),
            inverse_frequencies: &self.inverse_frequencies,
            memory: reserved(self.memory.as_ref())?,
            extent: self.extent,
            recorder: &mut self.recorder,
            update_pending: &mut self.update_pending,
        })
    }

    fn prepare_collective(&self, memory: &Workspace) -> Result<()> {
        let Some(collective) = &self.collective else { return Ok(()) };
        self.meet()?;
        collective.connect(memory)?;
        collective.check(&self.kernels, memory)?;
        self.meet()
    }

    fn record_graphs(&mut self, pass: &mut impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        for tokens in buckets(self.memory()?.most_outputs) {
            for has_merges in [false, true] {
                let attention_blocks = self.memory()?.step.planner().graph_blocks(tokens, has_merges);
                self.extent = Extent { tokens, outputs: tokens, attention_blocks };
                let recording = self.record(pass).map_err(|error| {
                    DeviceError(format!("{error}; --cuda-graphs false runs without graphs"))
                })?;
                self.graphs.insert(GraphKey { tokens, has_merges }, recording);
            }
        }
        self.meet()
    }

    fn record(&mut self, pass: &mut impl FnMut(&mut Self) -> Result<()>) -> Result<Recording> {
        self.recorder = Some(Recorder::start(&self.gpu)?);
        let outcome = pass(self);
        let recorder = self.recorder.take();
        outcome?;
        recorder.expect("only a failure takes the recorder away").finish()
    }

    /// The graphs that can run the newest step, if it only decodes.
    fn recording(&self) -> Option<&Recording> {
        let launches = |kernel| self.extent.launches(kernel);
        let prefills = launches(AttentionKernel::Wide) || launches(AttentionKernel::Widest);
        let key = GraphKey { tokens: self.extent.tokens, has_merges: launches(AttentionKernel::Merge) };
        self.graphs.get(&key).filter(|_| !prefills && self.extent.outputs > 0)
    }

    /// Runs `work`, and times each of its launches if the first rank is asked for a profile.
    fn profiled(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        if self.shape.rank.index > 0 || !self.profile.is_recording() {
            return work(self);
        }
        let (gpu, kernels, profile) = (self.gpu.clone(), self.kernels.clone(), self.profile.clone());
        timing::profile(&gpu, &kernels, &profile, || work(self))
    }

    fn draw(&mut self, picks: &[Pick]) -> Result<()> {
        let Workspace { sampler, shared_sampling, logits, .. } = reserved(self.memory.as_mut())?;
        match (shared_sampling, &self.collective) {
            (Some(shared), Some(collective)) => {
                shared.sample(&self.kernels, &collective.links, sampler, logits, picks)
            }
            _ => sampler.sample(&self.kernels, logits.address(), self.shape.vocab_stride(), picks),
        }
    }

    fn meet(&self) -> Result<()> {
        self.gpu.finish()?;
        if self.collective.is_some() { self.gpu.watchdog.meet(self.shape.rank.count) } else { Ok(()) }
    }
}

impl Device for CudaDevice {
    type Matrix = CudaMatrix;
    type Vector = CudaVector;
    type Receipt = CudaReceipt;

    fn load_matrix(&mut self, role: Role, matrix: HostMatrix<'_>) -> Result<CudaMatrix> {
        // Every rank's head has the same size, and rows of logits stay aligned.
        let outputs = if role == Role::Vocabulary { self.shape.vocab_stride() } else { matrix.outputs };
        self.matmuls.load(role, matrix, outputs)
    }

    fn load_vector(&mut self, values: &[f32]) -> Result<CudaVector> {
        Buffer::holding(&self.gpu, values).map(CudaVector)
    }

    fn propose_capacity(&mut self, kv_tokens: Option<usize>) -> Result<Capacity> {
        capacity::propose(&self.gpu, &self.kernels, &self.shape, kv_tokens)
    }

    fn reserve(&mut self, capacity: Capacity) -> Result<()> {
        // Tuning has buffers of its own, which must be gone before the pool takes the free memory.
        let [tokens, outputs] = [capacity.step_tokens, capacity.slots].map(|rows| bucket(rows as usize));
        let invariance = self.matmuls.tune(&self.kernels, tokens, outputs)?;
        self.invariance.get_or_init(|| invariance);
        let memory = Workspace::new(&self.gpu, &self.kernels, &self.shape, capacity)?;
        memory.inputs.clear()?;
        self.prepare_collective(&memory)?;
        self.memory = Some(memory);
        Ok(())
    }

    fn aborter(&self) -> Box<dyn Fn() + Send + Sync> {
        let watchdog = self.gpu.watchdog.clone();
        Box::new(move || drop(watchdog.fail(DeviceError("the GPUs' work was aborted".into()))))
    }

    fn run(&mut self, step: &Step, mut pass: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        if self.wants_graphs && self.graphs.is_empty() {
            self.record_graphs(&mut pass)?;
        }
        let memory = reserved(self.memory.as_mut())?;
        memory.trays.next().forward.start.record()?;
        self.extent = memory.step.send(step, self.attention)?;
        // A profile needs an event after each launch, which a graph has no place for.
        match self.recording().filter(|_| !self.profile.is_recording()) {
            Some(recording) => {
                let (memory, tokens) = (self.memory()?, self.extent.tokens);
                let sum = |collective: &Collective| collective.sum(&self.kernels, memory, tokens);
                recording.replay(|| self.collective.as_ref().map_or(Ok(()), sum))?;
            }
            None => self.profiled(pass)?,
        }
        let mut tray = self.memory()?.trays.next();
        tray.step_states = Some(step.hidden.len() * self.shape.hidden);
        tray.forward.end.record()
    }

    fn embed(&mut self, table: &CudaMatrix) -> Result<()> {
        self.launches()?.embed(table)
    }

    fn project_qkv(&mut self, layer: usize, weights: &QkvWeights<Self>) -> Result<()> {
        self.launches()?.project_qkv(layer, weights)
    }

    fn attend(&mut self, layer: usize) -> Result<()> {
        self.launches()?.attend(layer)
    }

    fn project_gated(&mut self, norm: &CudaVector, gate_up: &CudaMatrix) -> Result<()> {
        self.launches()?.project_gated(norm, gate_up)
    }

    fn add_projection(&mut self, matrix: &CudaMatrix) -> Result<()> {
        self.launches()?.add_projection(matrix)
    }

    fn project_logits(&mut self, norm: &CudaVector, head: &CudaMatrix) -> Result<()> {
        self.launches()?.project_logits(norm, head)
    }

    fn transfer(&mut self, transfer: Transfer) -> Result<()> {
        self.memory()?.transfer(&self.kernels, &self.shape, transfer)
    }

    fn read_logits(&mut self, output: u32, logits: &mut Vec<f32>) -> Result<()> {
        let (memory, output, vocab) = (self.memory()?, output as usize, self.shape.vocab);
        let (Some(shared), Some(collective)) = (&memory.shared_sampling, &self.collective) else {
            let start = output * self.shape.vocab_stride();
            return memory.logits.read(start..start + vocab, logits);
        };
        shared.gather_row(&collective.links, &memory.logits, output)?;
        if self.shape.rank.index == 0 { shared.rows.read(0..vocab, logits) } else { Ok(()) }
    }

    fn sample(&mut self, picks: &[Pick]) -> Result<CudaReceipt> {
        self.memory()?.trays.next().sample.start.record()?;
        self.profiled(|device| device.draw(picks))?;
        let Workspace { sampler, trays, states, .. } = reserved(self.memory.as_mut())?;
        let mut tray = trays.next();
        if self.shape.rank.index == 0 {
            tray.fetch(picks, self.shape.vocab, &sampler.drawn, states)?;
        }
        tray.sample.end.record()?;
        drop(tray);
        Ok(trays.hand_over())
    }
}
