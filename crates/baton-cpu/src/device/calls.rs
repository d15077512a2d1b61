//! Runs each kernel of a plan. A new operation needs an arm in [`ForwardPass::run_unfused`], and nothing else here.

use baton_engine::Step;
use baton_model::Program;
use baton_model::program::{
    self, Activate, BufferId, ExpertMatMul, Factor, Feed, FeedBase, HeadMatMul, MatMul, Op, Scale,
};

use super::reserved::ReservedMemory;
use crate::CpuError;
use crate::batch::Batch;
use crate::kernels::activations::sigmoid;
use crate::kernels::attention::{Angles, AttentionSpace};
use crate::kernels::embed::EmbeddingLookup;
use crate::kernels::experts::{Choices, ExpertRouter};
use crate::kernels::gather::gather;
use crate::kernels::logits::OutputHead;
use crate::kernels::matmul::{AdapterContext, Adapters, Epilogue, GroupedRow, multiply};
use crate::kernels::norm::{layer_norm_rows, norm_rows};
use crate::kernels::recurrent::StateTable;
use crate::kernels::rows::{Writer, copy_rows};
use crate::kernels::{Threads, elementwise};
use crate::lanes::Lanes;
use crate::plan::{HeadSource, Kernel};
use crate::rank_group::RankMember;
use crate::weights::Weights;

/// What the kernels need to know of the current step. It keeps its memory from one step to the next.
pub(super) struct StepState {
    pub(super) batch: Batch,
    pub(super) states: StateTable,
    pub(super) angles: Angles,
    pub(super) attention_space: AttentionSpace,
    /// The hidden states that the step wants read back. The next call of `sample` moves them into its receipt.
    pub(super) hidden: Vec<f32>,
}

/// Borrows the parts of a device that its kernels use during one step.
pub(super) struct ForwardPass<'a> {
    pub(super) program: &'a Program,
    pub(super) weights: &'a Weights,
    pub(super) adapters: &'a Adapters,
    pub(super) threads: &'a mut Threads,
    pub(super) member: &'a mut RankMember,
    pub(super) memory: &'a mut ReservedMemory,
    pub(super) step: &'a mut StepState,
    /// The step as the engine gave it.
    pub(super) engine_step: &'a Step,
}

impl ForwardPass<'_> {
    pub(super) fn run<L: Lanes>(&mut self, lanes: L, kernel: &Kernel) -> Result<(), CpuError> {
        match kernel {
            Kernel::Unfused(op) => self.run_unfused(lanes, op)?,
            Kernel::Gated { matmul: Op::MatMul(matmul), activate } => {
                self.matmul(lanes, matmul, Some(activate))
            }
            Kernel::Gated { matmul: Op::ExpertMatMul(matmul), activate } => {
                self.expert_matmul(lanes, matmul, Some(activate))
            }
            Kernel::Gated { .. } => unreachable!("only matmuls are gated"),
            Kernel::WriteKv { write, keys } => self.write_kv(lanes, write, keys),
            Kernel::Attend { attend, queries, sink_queries } => {
                self.attend(lanes, attend, queries, sink_queries)
            }
        }
        Ok(())
    }

    fn run_unfused<L: Lanes>(&mut self, lanes: L, op: &Op) -> Result<(), CpuError> {
        let program = self.program;
        let weights = self.weights;
        let threads = &mut *self.threads;
        let workspace = &mut self.memory.workspace;
        match op {
            Op::Embed(embed) => {
                let (_, to) = workspace.open(lanes, embed.output);
                let lookup =
                    EmbeddingLookup { program, table: &weights[embed.table], batch: &self.step.batch };
                lookup.run(lanes, threads, self.member, &to)?;
            }
            Op::Norm(norm) => {
                let (from, to) = workspace.open(lanes, norm.output);
                norm_rows(lanes, threads, from.rows(norm.input), &weights[norm.weight], norm.epsilon, &to);
            }
            Op::LayerNorm(norm) => {
                let (from, to) = workspace.open(lanes, norm.output);
                let gains = &weights[norm.weight];
                let biases = &weights[norm.bias];
                layer_norm_rows(lanes, threads, from.rows(norm.input), gains, biases, norm.epsilon, &to);
            }
            Op::Gelu(gelu) => {
                let (from, to) = workspace.open(lanes, gelu.output);
                elementwise::gelu(lanes, threads, gelu.is_exact, from.rows(gelu.input), &to);
            }
            Op::Feed(feed) => self.feed(lanes, feed),
            Op::MatMul(matmul) => self.matmul(lanes, matmul, None),
            &Op::Activate(Activate { function, gate, up, output }) => {
                let (from, to) = workspace.open(lanes, output);
                elementwise::activate(lanes, threads, function, from.rows(gate), from.rows(up), &to);
            }
            Op::Add(add) => {
                let (from, to) = workspace.open(lanes, add.output);
                elementwise::add(
                    lanes,
                    threads,
                    from.rows(add.residual),
                    from.rows(add.update),
                    add.scale,
                    &to,
                );
            }
            Op::Scale(scale) => self.scale(lanes, scale),
            Op::Slice(slice) => {
                let (from, to) = workspace.open(lanes, slice.output);
                let rows = from.rows(slice.input);
                let width = program[slice.output].width;
                copy_rows(lanes, threads, rows.count, |row| &rows.row(row)[slice.start..][..width], &to);
            }
            Op::Gather(program::Gather { input, output }) => {
                let (from, to) = workspace.open(lanes, *output);
                gather(lanes, threads, self.member, from.rows(*input), program[*output].width, &to)?;
            }
            Op::Rope(rope) => self.rope(lanes, rope),
            Op::WriteKv(write) => self.write_kv(lanes, write, &HeadSource::plain(write.keys)),
            Op::Attend(attend) => {
                let sink_queries = HeadSource::plain(attend.sink_queries.unwrap_or(attend.queries));
                self.attend(lanes, attend, &HeadSource::plain(attend.queries), &sink_queries);
            }
            Op::HeadMatMul(matmul) => self.head_matmul(lanes, matmul),
            Op::WriteLatent(write) => self.write_latent(lanes, write),
            Op::AttendLatent(attend) => self.attend_latent(lanes, attend),
            Op::Conv(conv) => self.conv(lanes, conv),
            Op::Scan(scan) => self.scan(lanes, scan),
            Op::Route(route) => {
                let (from, to) = workspace.open(lanes, route.choices);
                let router = ExpertRouter {
                    route,
                    selection_bias: route.selection_bias.map(|id| &weights[id]),
                    expert_scales: route.expert_scales.map(|id| &weights[id]),
                };
                router.run(lanes, threads, from.rows(route.logits), program[route.choices].width, &to);
            }
            Op::ExpertMatMul(matmul) => self.expert_matmul(lanes, matmul, None),
            Op::Combine(combine) => {
                let (from, to) = workspace.open(lanes, combine.output);
                let per_token = program[combine.input].rows_per_token;
                let choices = Choices { rows: from.rows(combine.choices), per_token };
                choices.combine(lanes, threads, from.rows(combine.input), &to);
            }
            Op::KeepWanted => {
                self.step.batch.keep_wanted();
                workspace.keep_rows(&self.step.batch.live);
            }
            Op::Logits(logits) => self.logits(lanes, logits)?,
            Op::Output(output) => self.keep_hidden(output.input),
            Op::Pause => {}
        }
        Ok(())
    }

    /// With `gate`, the two outputs are a gate and an up projection, and only their activation is written.
    fn matmul<L: Lanes>(&mut self, lanes: L, matmul: &MatMul, gate: Option<&Activate>) {
        let ReservedMemory { workspace, staged, quantized, low_rank, .. } = self.memory;
        let adapters = AdapterContext::new(self.adapters, &self.step.batch, matmul.outputs[0], low_rank);
        let (from, to) = workspace.open(lanes, gate.map_or(matmul.outputs[0], |gate| gate.output));
        let inputs = from.inputs(matmul.input).unwrap_or_else(|| {
            let rows = from.rows(matmul.input);
            let to = Writer::Inputs(staged.rewrite(lanes, rows.count, rows.width));
            copy_rows(lanes, self.threads, rows.count, |row| rows.row(row), &to);
            staged
        });
        let bias = matmul.bias.map(|bias| &self.weights[bias]);
        let epilogue = Epilogue { bias, gate: gate.map(|gate| gate.function), ..Epilogue::plain(&to) };
        multiply(lanes, self.threads, &self.weights[matmul.matrix], inputs, quantized, epilogue, adapters);
    }

    /// `gate` is as for [`Self::matmul`].
    fn expert_matmul<L: Lanes>(&mut self, lanes: L, matmul: &ExpertMatMul, gate: Option<&Activate>) {
        let program = self.program;
        let weights = self.weights;
        let ReservedMemory { workspace, grouped, low_rank, .. } = self.memory;
        let (from, to) = workspace.open(lanes, gate.map_or(matmul.outputs[0], |gate| gate.output));
        let per_token = program[matmul.outputs[0]].rows_per_token;
        let choices = Choices { rows: from.rows(matmul.choices), per_token };
        let rows = from.rows(matmul.input);
        let choices_per_row = per_token / program[matmul.input].rows_per_token;
        let matrix = |expert: usize| &weights[matmul.matrices[expert]];
        let choice_inputs = |entry: GroupedRow| rows.row(entry.row as usize / choices_per_row);
        grouped.fill(lanes, self.threads, choices.entries(), matrix, choice_inputs);
        let narrow_rows = AdapterContext::new(self.adapters, &self.step.batch, matmul.outputs[0], low_rank)
            .and_then(|adapters| {
                grouped.multiply_down(lanes, self.threads, adapters, per_token, choice_inputs)
            });
        grouped.multiply(lanes, self.threads, narrow_rows, |expert| {
            let bias = matmul.biases.get(expert).map(|&bias| &weights[bias]);
            (matrix(expert), Epilogue { bias, gate: gate.map(|gate| gate.function), ..Epilogue::plain(&to) })
        });
    }

    fn head_matmul<L: Lanes>(&mut self, lanes: L, matmul: &HeadMatMul) {
        let ReservedMemory { workspace, grouped, low_rank, .. } = self.memory;
        let (from, to) = workspace.open(lanes, matmul.output);
        let rows = from.rows(matmul.input);
        let heads = self.weights.heads(matmul.matrix);
        let inputs = heads[0].inputs();
        let outputs = heads[0].outputs();
        let of_head = |matrix| (0..rows.count as u32).map(move |row| GroupedRow { matrix, row });
        let head_inputs =
            |GroupedRow { matrix, row }| &rows.row(row as usize)[matrix as usize * inputs..][..inputs];
        grouped.fill(
            lanes,
            self.threads,
            (0..heads.len() as u32).flat_map(of_head),
            |head| &heads[head],
            head_inputs,
        );
        let narrow_rows = AdapterContext::new(self.adapters, &self.step.batch, matmul.output, low_rank)
            .and_then(|adapters| grouped.multiply_down(lanes, self.threads, adapters, 1, head_inputs));
        grouped.multiply(lanes, self.threads, narrow_rows, |head| {
            (&heads[head], Epilogue { column: head * outputs, ..Epilogue::plain(&to) })
        });
    }

    fn scale<L: Lanes>(&mut self, lanes: L, scale: &Scale) {
        let weights = self.weights;
        let batch = &self.step.batch;
        let threads = &mut *self.threads;
        let (from, to) = self.memory.workspace.open(lanes, scale.output);
        let rows = from.rows(scale.input);
        let rows_per_token = self.program[scale.input].rows_per_token;
        let factor: &(dyn Fn(usize) -> f32 + Sync) = match scale.factor {
            Factor::Columns(weight) => {
                return elementwise::scale_columns(lanes, threads, rows, &weights[weight], &to);
            }
            Factor::Constant(factor) => &move |_| factor,
            Factor::Learned(weight) => &move |_| weights[weight][0],
            Factor::Sigmoid(gates) => &move |row| sigmoid(from.rows(gates).row(row / rows_per_token)[0]),
            Factor::ByPosition { growth, period } => &move |row| {
                let periods = batch.token_of(row / rows_per_token).position / period;
                1.0 + growth * libm::log1pf(periods as f32)
            },
        };
        elementwise::scale(lanes, threads, rows, factor, &to);
    }

    fn feed<L: Lanes>(&mut self, lanes: L, feed: &Feed) {
        let batch = &self.step.batch;
        let engine_step = self.engine_step;
        let width = self.program[feed.output].width;
        let (from, to) = self.memory.workspace.open(lanes, feed.output);
        let features = |row: usize| {
            let start = batch.token_of(row).features? * engine_step.feature_width() + feed.start;
            Some(&engine_step.features[start..][..width])
        };
        match feed.base {
            FeedBase::None => {
                let row = |row| features(row).expect("the executor checks that every token has features");
                copy_rows(lanes, self.threads, batch.live.len(), row, &to);
            }
            FeedBase::Replaced(base) => {
                let base = from.rows(base);
                copy_rows(lanes, self.threads, base.count, |row| features(row).unwrap_or(base.row(row)), &to);
            }
            FeedBase::Added(base) => {
                elementwise::add_to_some(lanes, self.threads, from.rows(base), features, &to)
            }
        }
    }

    /// Keeps the rows of `buffer` that the step wants read back.
    fn keep_hidden(&mut self, buffer: BufferId) {
        let StepState { batch, hidden, .. } = self.step;
        let states = self.memory.workspace.sources().rows(buffer);
        for &token in &batch.hidden {
            hidden.extend_from_slice(states.row(batch.row_of(token)));
        }
    }

    fn logits<L: Lanes>(&mut self, lanes: L, op: &program::Logits) -> Result<(), CpuError> {
        self.keep_hidden(op.input);
        let batch = &self.step.batch;
        let ReservedMemory { workspace, staged, quantized, logits, .. } = self.memory;
        let states = workspace.sources().rows(op.input);
        let state_of = |token: u32| states.row(batch.row_of(token));
        let outputs = &batch.outputs;
        let to = Writer::Inputs(staged.rewrite(lanes, outputs.len(), states.width));
        copy_rows(lanes, self.threads, outputs.len(), |output| state_of(outputs[output]), &to);
        let head = OutputHead {
            matrix: &self.weights[op.head],
            quantized,
            divisor: op.divisor,
            soft_cap: op.soft_cap,
        };
        logits.compute(lanes, self.threads, self.member, head, staged)
    }
}
