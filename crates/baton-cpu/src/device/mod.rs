//! One rank's device: the forward pass's operations, in terms of the kernels.

mod inspect;

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use baton_core::{Capacity, Drawn, TokenId};
use baton_engine::{DeviceError, Input, Pick, Step, Transfer};
use baton_model::{Device, HostMatrix, QkvWeights, Receipt, Role, Shape};

use crate::attention::{Attention, qkv_width};
use crate::batch::Batch;
use crate::group::Member;
use crate::lanes::{Kernels, Lanes, with_lanes};
use crate::matmul::{Inputs, Matrix, Sink, multiply};
use crate::memory::{Arena, Parts};
use crate::norm::{ROW_GRAIN, norm_in_place, norm_rows};
use crate::scratch::{Threads, start_threads};
use crate::stopwatch::Stopwatch;
use crate::workspace::{Workspace, logits_stride};
use crate::{CpuError, capacity};

type Result<T> = std::result::Result<T, DeviceError>;

/// What one rank may use.
#[derive(Clone, Copy)]
pub(crate) struct Share {
    pub(crate) kernels: Kernels,
    pub(crate) threads: usize,
    pub(crate) memory: usize,
}

/// One rank of a model on the CPU. [`Cpu::device`](crate::Cpu::device) makes it.
pub struct CpuDevice {
    shape: Shape,
    kernels: Kernels,
    memory: usize,
    threads: Threads,
    member: Member,
    weights: Arena,
    weight_bytes: usize,
    work: Workspace,
    batch: Batch,
    /// The states that the step wants read back, until its first `sample`.
    hidden: Vec<f32>,
    results: Arc<Mutex<Results>>,
    stopwatch: Stopwatch,
}

#[derive(Default)]
struct Results {
    drawn: Vec<Option<Drawn>>,
    hidden: Vec<f32>,
}

/// The results of a draw, which are ready as soon as it returns.
pub struct CpuReceipt(Arc<Mutex<Results>>);

impl Receipt for CpuReceipt {
    fn wait(self, drawn: &mut Vec<Option<Drawn>>, hidden: &mut Vec<f32>) -> Result<Option<Duration>> {
        // The caller's old buffers go back to the device for its next draw.
        let results = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        std::mem::swap(drawn, &mut results.drawn);
        std::mem::swap(hidden, &mut results.hidden);
        Ok(None)
    }
}

impl CpuDevice {
    pub(crate) fn new(
        shape: &Shape,
        share: Share,
        member: Member,
        stopwatch: Stopwatch,
    ) -> std::result::Result<Self, CpuError> {
        Ok(Self {
            shape: shape.clone(),
            kernels: share.kernels,
            memory: share.memory,
            threads: start_threads(share.threads, shape)?,
            member,
            weights: Arena::default(),
            weight_bytes: 0,
            work: Workspace::new(shape, Capacity::default())?,
            batch: Batch::new(shape),
            hidden: Vec::new(),
            results: Arc::default(),
            stopwatch,
        })
    }

    /// Norms the residual of every live token into the matmul inputs.
    fn norm(&mut self, weights: &[f32]) {
        let (Workspace { residual, normed, .. }, hidden) = (&mut self.work, self.shape.hidden);
        let rows = (self.batch.live.len(), rows_of(residual, hidden, None));
        with_lanes!(self.kernels, |lanes| norm_rows(
            lanes,
            &mut self.threads,
            rows,
            (weights, self.shape.norm_epsilon),
            normed
        ));
        self.stopwatch.lap("norm");
    }

    /// Adds the sum of what `post` writes on every rank to the residual.
    fn all_reduce(
        &mut self,
        post: impl FnOnce(&mut Threads, (&Batch, &Workspace), &mut [f32]),
    ) -> Result<()> {
        let (rows, hidden) = (self.batch.live.len(), self.shape.hidden);
        let posts = self
            .member
            .exchange(|to| post(&mut self.threads, (&self.batch, &self.work), &mut to[..rows * hidden]))?;
        let residual = Parts::new(&mut self.work.residual);
        self.threads.run(rows, ROW_GRAIN, &|_, rows| {
            // SAFETY: each row is one task's.
            posts.add_sum(rows.start * hidden, unsafe {
                residual.part(rows.start * hidden, rows.len() * hidden)
            });
        });
        Ok(())
    }

    fn draw(&mut self, picks: &[Pick], drawn: &mut Vec<Option<Drawn>>) {
        let (kernels, vocab, stride) = (self.kernels, self.shape.vocab, logits_stride(&self.shape));
        drawn.resize(picks.len(), None);
        let (logits, drawn) = (&self.work.logits[..], Parts::new(drawn));
        self.threads.run(picks.len(), 1, &|scratch, claim| {
            let Pick { output, draw, .. } = &picks[claim.start];
            // SAFETY: each pick is one task's.
            let drawn = unsafe { &mut drawn.part(claim.start, 1)[0] };
            let (row, top) =
                (&logits[*output as usize * stride..], drawn.take().map(|old| old.top).unwrap_or_default());
            *drawn = with_lanes!(kernels, |lanes| scratch.sampler.draw(lanes, row, vocab, draw, top));
        });
    }
}

/// Gives the residual's row for each index, or for each of the tokens in `chosen`.
fn rows_of<'a>(
    residual: &'a [f32],
    hidden: usize,
    chosen: Option<(&'a Batch, &'a [u32])>,
) -> impl Fn(usize) -> &'a [f32] + Sync {
    move |index| {
        &residual[chosen.map_or(index, |(batch, tokens)| batch.row_of(tokens[index])) * hidden..][..hidden]
    }
}

fn product(kernels: Kernels, threads: &mut Threads, matrix: &Matrix, inputs: &Inputs, sink: Sink<'_>) {
    with_lanes!(kernels, |lanes| multiply(lanes, threads, matrix, inputs, &sink));
}

/// Writes each token's embedding to its row of `to`, or zeros if `table`, which starts at id `first`, lacks it.
fn look_up(
    threads: &mut Threads,
    (table, first): (&Matrix, usize),
    (batch, slots): (&Batch, &[TokenId]),
    to: &mut [f32],
) {
    let to = Parts::new(to);
    threads.run(batch.tokens.len(), ROW_GRAIN, &|_, claim| {
        for index in claim {
            let token = match batch.tokens[index].input {
                Input::Token(token) => token,
                Input::Slot(slot) => slots[slot.index()],
            };
            // SAFETY: each token is one task's.
            let row = unsafe { to.part(index * table.inputs, table.inputs) };
            match token.index().checked_sub(first).filter(|output| *output < table.outputs) {
                Some(output) => table.read_row(output, row),
                None => row.fill(0.0),
            }
        }
    });
}

impl Device for CpuDevice {
    type Matrix = Matrix;
    type Vector = Vec<f32>;
    type Receipt = CpuReceipt;

    fn load_matrix(&mut self, role: Role, matrix: HostMatrix<'_>) -> Result<Matrix> {
        // Checked before it is packed, so that a model too large is an error and not a kill.
        let (needed, ranks) = (self.weight_bytes + size_of_val(matrix.values), self.shape.rank.count);
        if needed > self.memory {
            let (what, advice) = ("the weights read so far".to_owned(), "use a smaller model or more memory");
            return Err(CpuError::Memory {
                what,
                needed: needed * ranks,
                available: self.memory * ranks,
                advice,
            }
            .into());
        }
        let (threads, arena, may_code) =
            (&mut self.threads, &mut self.weights, self.kernels.decodes_quickly());
        let matrix =
            with_lanes!(self.kernels, |lanes| Matrix::pack(lanes, threads, arena, (role, matrix), may_code))?;
        self.weight_bytes += matrix.bytes();
        Ok(matrix)
    }

    fn load_vector(&mut self, values: &[f32]) -> Result<Vec<f32>> {
        Ok(values.to_vec())
    }

    fn propose_capacity(&mut self, kv_tokens: Option<usize>) -> Result<Capacity> {
        tracing::debug!(rank = self.shape.rank.index, bytes = self.weight_bytes, "packed the weights");
        Ok(capacity::propose(&self.shape, self.memory, self.weight_bytes, kv_tokens)?)
    }

    fn reserve(&mut self, capacity: Capacity) -> Result<()> {
        self.work = Workspace::new(&self.shape, capacity)?;
        Ok(self.member.reserve(Workspace::post_words(&self.shape, capacity))?)
    }

    fn aborter(&self) -> Box<dyn Fn() + Send + Sync> {
        let group = self.member.group.clone();
        Box::new(move || group.abort())
    }

    fn run(&mut self, step: &Step, mut pass: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        if step.inputs.len() * self.shape.hidden > self.work.residual.len()
            || step.outputs.len() > self.work.slots.len()
        {
            return Err(CpuError::Misuse("a step exceeds the capacity that was reserved").into());
        }
        self.stopwatch.start();
        self.batch.begin(step, &self.shape, &mut self.threads);
        pass(self)?;
        self.stopwatch.lap("matmul (logits)");
        Ok(())
    }

    fn embed(&mut self, table: &Matrix) -> Result<()> {
        let table = (table, self.shape.vocab_slice().start);
        if self.shape.rank.count == 1 {
            look_up(&mut self.threads, table, (&self.batch, &self.work.slots), &mut self.work.residual);
        } else {
            self.work.residual[..self.batch.live.len() * self.shape.hidden].fill(0.0);
            self.all_reduce(|threads, (batch, work), to| look_up(threads, table, (batch, &work.slots), to))?;
        }
        self.stopwatch.lap("embed");
        Ok(())
    }

    fn project_qkv(&mut self, layer: usize, weights: &QkvWeights<Self>) -> Result<()> {
        self.norm(&weights.norm);
        let Workspace { normed, qkv, cache, .. } = &mut self.work;
        let sink = Sink::Store {
            to: Parts::new(qkv),
            stride: qkv_width(&self.shape),
            bias: weights.bias.as_deref(),
        };
        product(self.kernels, &mut self.threads, &weights.matrix, normed, sink);
        self.stopwatch.lap("matmul (QKV)");
        let head_norms = weights.head_norms.as_ref().map(|(queries, keys)| (&queries[..], &keys[..]));
        let attention = Attention { shape: &self.shape, batch: &self.batch, cache, layer };
        with_lanes!(self.kernels, |lanes| attention.store(lanes, &mut self.threads, qkv, head_norms));
        self.stopwatch.lap("rope");
        Ok(())
    }

    fn attend(&mut self, layer: usize) -> Result<()> {
        let (Workspace { residual, qkv, cache, kept, .. }, hidden) = (&mut self.work, self.shape.hidden);
        if layer + 1 == self.shape.layers() {
            self.batch.keep_wanted(&self.shape, self.threads.threads());
            for (row, token) in self.batch.live.iter().map(|token| *token as usize).enumerate() {
                residual.copy_within(token * hidden..(token + 1) * hidden, row * hidden);
            }
        }
        let attention = Attention { shape: &self.shape, batch: &self.batch, cache, layer };
        with_lanes!(self.kernels, |lanes| attention.attend(lanes, &mut self.threads, qkv, kept));
        self.stopwatch.lap("attention");
        Ok(())
    }

    fn project_gated(&mut self, norm: &Vec<f32>, gate_up: &Matrix) -> Result<()> {
        self.norm(norm);
        let Workspace { normed, kept, .. } = &mut self.work;
        let gated =
            with_lanes!(self.kernels, |lanes| kept.rewrite(lanes, normed.rows(), gate_up.outputs / 2));
        product(self.kernels, &mut self.threads, gate_up, normed, Sink::Gate(gated));
        self.stopwatch.lap("matmul (gate and up)");
        Ok(())
    }

    fn add_projection(&mut self, matrix: &Matrix) -> Result<()> {
        let (kernels, stride) = (self.kernels, self.shape.hidden);
        if self.shape.rank.count == 1 {
            let sink = Sink::Add { to: Parts::new(&mut self.work.residual), stride };
            product(kernels, &mut self.threads, matrix, &self.work.kept, sink);
        } else {
            self.all_reduce(|threads, (_, work), to| {
                let sink = Sink::Store { to: Parts::new(to), stride, bias: None };
                product(kernels, threads, matrix, &work.kept, sink);
            })?;
        }
        self.stopwatch.lap("matmul (output and down)");
        Ok(())
    }

    fn project_logits(&mut self, norm: &Vec<f32>, head: &Matrix) -> Result<()> {
        let Self { shape, batch, threads, kernels, work: Workspace { residual, normed, logits, .. }, .. } =
            self;
        let wanted = rows_of(residual, shape.hidden, Some((batch, &batch.hidden)));
        self.hidden.clear();
        for index in 0..batch.hidden.len() {
            self.hidden.extend_from_slice(wanted(index));
            let state = &mut self.hidden[index * shape.hidden..];
            with_lanes!(*kernels, |lanes| lanes.enter(
                #[inline(always)]
                || norm_in_place(lanes, state, norm, shape.norm_epsilon)
            ));
        }
        let (outputs, slice, stride) = (batch.outputs.len(), shape.vocab_stride(), logits_stride(shape));
        let rows = (outputs, rows_of(residual, shape.hidden, Some((batch, &batch.outputs))));
        with_lanes!(*kernels, |lanes| norm_rows(lanes, threads, rows, (norm, shape.norm_epsilon), normed));
        // Rank 0 alone samples. It writes its own slice in place, and copies in those of the others.
        let mut project = |to: &mut [f32], stride| {
            product(*kernels, threads, head, normed, Sink::Store { to: Parts::new(to), stride, bias: None });
        };
        if shape.rank.index > 0 {
            self.member.exchange(|post| project(post, slice))?;
            return Ok(());
        }
        project(logits, stride);
        let posts = self.member.exchange(|_| ())?;
        for (output, row) in logits.chunks_exact_mut(stride).take(outputs).enumerate() {
            for (rank, part) in row.chunks_exact_mut(slice).enumerate().skip(1) {
                part.copy_from_slice(&posts.of(rank)[output * slice..][..slice]);
            }
            row[shape.vocab..].fill(f32::NEG_INFINITY);
        }
        Ok(())
    }

    fn transfer(&mut self, transfer: Transfer) -> Result<()> {
        let Workspace { cache, logits, kept_logits, .. } = &mut self.work;
        let stride = logits_stride(&self.shape);
        let row = |index: u32| index as usize * stride..(index as usize + 1) * stride;
        match transfer {
            Transfer::Page { from, to } => cache.copy_page(from, to),
            // Only rank 0 has logits.
            _ if self.shape.rank.index > 0 => {}
            Transfer::KeepLogits { output, slot } => {
                kept_logits[row(slot.0)].copy_from_slice(&logits[row(output)])
            }
            Transfer::RestoreLogits { slot, output } => {
                logits[row(output)].copy_from_slice(&kept_logits[row(slot.0)])
            }
        }
        Ok(())
    }

    fn read_logits(&mut self, output: u32, logits: &mut Vec<f32>) -> Result<()> {
        logits.clear();
        if self.shape.rank.index == 0 {
            let start = output as usize * logits_stride(&self.shape);
            logits.extend_from_slice(&self.work.logits[start..][..self.shape.vocab]);
        }
        Ok(())
    }

    fn sample(&mut self, picks: &[Pick]) -> Result<CpuReceipt> {
        if Arc::get_mut(&mut self.results).is_none() {
            self.results = Arc::default();
        }
        let shared = self.results.clone();
        let mut results = shared.lock().unwrap_or_else(PoisonError::into_inner);
        if self.shape.rank.index == 0 {
            self.stopwatch.start();
            self.draw(picks, &mut results.drawn);
            self.stopwatch.lap("sampler");
            for (pick, drawn) in picks.iter().zip(&results.drawn) {
                if let Some(slot) = pick.slot {
                    self.work.slots[slot.index()] = drawn.as_ref().map_or(TokenId(0), |drawn| drawn.token);
                }
            }
        }
        if self.shape.rank.count > 1 {
            let slots = &mut self.work.slots;
            let posts = self.member.exchange(|post| {
                post.iter_mut().zip(slots.iter()).for_each(|(word, token)| *word = f32::from_bits(token.0));
            })?;
            slots
                .iter_mut()
                .zip(posts.of(0).iter())
                .for_each(|(token, word)| *token = TokenId(word.to_bits()));
        }
        results.hidden.clear();
        std::mem::swap(&mut results.hidden, &mut self.hidden);
        drop(results);
        Ok(CpuReceipt(shared))
    }
}
