//! One rank's card as a [`Device`].

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::{Arc, OnceLock};

use baton_core::Capacity;
use baton_engine::{DeviceError, Pick, Step, Transfer};
use baton_model::{Device, HostMatrix, QkvWeights, Role, Shape};

use crate::collective::Collective;
use crate::driver::{Buffer, Gpu, Graph};
use crate::kernels::Kernels;
use crate::launches::Launches;
use crate::matmul::{Bench, Matmuls};
use crate::step::{Extent, buckets};
use crate::workspace::{self, Workspace};
use crate::{CudaMatrix, CudaReceipt, Result};

/// A digest of what decides a rank's bits, set when it is reserved if its matmuls are invariant.
pub(crate) type Promise = Arc<OnceLock<blake3::Hash>>;

/// A vector on the card.
pub struct CudaVector(pub(crate) Buffer<f32>);

/// One rank's card. [`Cuda::device`](crate::Cuda::device) makes it.
pub struct CudaDevice {
    /// By bucket, from the first step on. Before the collective, which cannot end while they live.
    graphs: BTreeMap<usize, Graph>,
    pub(crate) wants_graphs: bool,
    pub(crate) collective: Option<Collective>,
    pub(crate) promise: Promise,
    gpu: Arc<Gpu>,
    kernels: Rc<Kernels>,
    shape: Shape,
    matmuls: Matmuls,
    /// The first matrix of each role and shape.
    specimens: Vec<(Role, CudaMatrix)>,
    inverse_frequencies: Buffer<f32>,
    /// Set by `reserve`.
    memory: Option<Workspace>,
    extent: Extent,
    update_pending: bool,
}

fn reserved<T>(memory: Option<T>) -> Result<T> {
    memory.ok_or_else(|| DeviceError("the device was used before it was reserved, which is a bug".into()))
}

impl CudaDevice {
    /// A lone rank, without graphs.
    pub(crate) fn new(gpu: &Arc<Gpu>, kernels: &Rc<Kernels>, shape: &Shape) -> Result<Self> {
        Ok(Self {
            graphs: BTreeMap::new(),
            wants_graphs: false,
            collective: None,
            promise: Promise::default(),
            gpu: gpu.clone(),
            kernels: kernels.clone(),
            shape: shape.clone(),
            matmuls: Matmuls::new(gpu)?,
            specimens: Vec::new(),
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
            update_pending: &mut self.update_pending,
        })
    }

    /// Returns a digest of the probe rows' products, if every matmul is batch-invariant.
    fn prepare_matmuls(&mut self, memory: &Workspace) -> Result<Option<blake3::Hash>> {
        let mut digest = Some(blake3::Hasher::new_keyed(self.kernels.digest.as_bytes()));
        let is_head = |role: Role| role == Role::Vocabulary;
        // Two roles may share a shape. The head has fewer buckets, so it must not choose for the other.
        self.specimens.sort_by_key(|(role, _)| !is_head(*role));
        for (role, matrix) in &self.specimens {
            let outputs = match role {
                Role::Vocabulary => &memory.logits,
                Role::Qkv | Role::GateUp => &memory.fused,
                Role::Projection => &memory.update,
            };
            let most_rows = if is_head(*role) { memory.most_outputs } else { memory.most_tokens };
            let bench = Bench { kernels: &self.kernels, inputs: &memory.inputs, outputs, most_rows };
            match (self.matmuls.prepare(matrix, bench)?, &mut digest) {
                (Some(bits), Some(digest)) => _ = digest.update(bytemuck::cast_slice(&bits)),
                _ => digest = None,
            }
        }
        memory.inputs.clear()?;
        Ok(digest.map(|digest| digest.finalize()))
    }

    fn prepare_collective(&self, memory: &Workspace) -> Result<()> {
        let Some(collective) = &self.collective else { return Ok(()) };
        self.meet()?;
        collective.connect(memory, self.shape.vocab_stride())?;
        collective.check(&self.kernels, memory, false)?;
        if self.wants_graphs {
            collective.check(&self.kernels, memory, true)?;
        }
        self.meet()
    }

    fn capture_graphs(&mut self, pass: &mut impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        for tokens in buckets(self.memory()?.most_outputs) {
            let attention_blocks = self.memory()?.step.planner().graph_blocks(tokens);
            self.extent = Extent { tokens, outputs: tokens, attention_blocks };
            let graph = Graph::capture(&self.gpu.clone(), || pass(self))
                .map_err(|error| DeviceError(format!("{error}; --cuda-graphs false runs without graphs")))?;
            self.graphs.insert(tokens, graph);
        }
        self.meet()
    }

    fn meet(&self) -> Result<()> {
        self.gpu.finish()?;
        if self.collective.is_some() { self.gpu.watchdog.meet(self.shape.rank.count) } else { Ok(()) }
    }

    fn logit_stride(&self) -> usize {
        self.shape.rank.count * self.shape.vocab_stride()
    }
}

impl Device for CudaDevice {
    type Matrix = CudaMatrix;
    type Vector = CudaVector;
    type Receipt = CudaReceipt;

    fn load_matrix(&mut self, role: Role, matrix: HostMatrix<'_>) -> Result<CudaMatrix> {
        // Every rank's head has the same size, and rows of logits stay aligned.
        let outputs = if role == Role::Vocabulary { self.shape.vocab_stride() } else { matrix.outputs };
        let values = Buffer::zeroed(&self.gpu, outputs * matrix.inputs)?;
        values.write(matrix.values)?;
        let matrix = CudaMatrix { values: Arc::new(values), outputs, inputs: matrix.inputs };
        if !self.specimens.iter().any(|(its_role, seen)| (*its_role, seen.inputs) == (role, matrix.inputs)) {
            self.specimens.push((role, matrix.clone()));
        }
        Ok(matrix)
    }

    fn load_vector(&mut self, values: &[f32]) -> Result<CudaVector> {
        Buffer::holding(&self.gpu, values).map(CudaVector)
    }

    fn propose_capacity(&mut self, kv_tokens: Option<usize>) -> Result<Capacity> {
        workspace::propose_capacity(&self.gpu, &self.shape, kv_tokens)
    }

    fn reserve(&mut self, capacity: Capacity) -> Result<()> {
        let memory = Workspace::new(&self.gpu, &self.shape, capacity)?;
        if let Some(digest) = self.prepare_matmuls(&memory)? {
            self.promise.get_or_init(|| digest);
        }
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
            self.capture_graphs(&mut pass)?;
        }
        let memory = reserved(self.memory.as_mut())?;
        memory.trays.next().forward.start.record()?;
        self.extent = memory.step.send(step)?;
        let is_decode = self.extent.attention_blocks.wide == 0 && self.extent.outputs > 0;
        match self.graphs.get(&self.extent.tokens).filter(|_| is_decode) {
            Some(graph) => graph.launch()?,
            None => pass(self)?,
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
        let start = output as usize * self.logit_stride();
        self.memory()?.logits.read(start..start + self.shape.vocab, logits)
    }

    fn sample(&mut self, picks: &[Pick]) -> Result<CudaReceipt> {
        let stride = self.logit_stride();
        let Workspace { sampler, trays, logits, states, .. } = reserved(self.memory.as_mut())?;
        let mut tray = trays.next();
        tray.sample.start.record()?;
        // Every rank draws the same tokens from the same logits, so none has to be told them.
        sampler.sample(&self.kernels, logits.address(), stride, picks)?;
        if self.shape.rank.index == 0 {
            tray.fetch(picks, self.shape.vocab, &sampler.drawn, states)?;
        }
        tray.sample.end.record()?;
        drop(tray);
        Ok(trays.hand_over())
    }
}
