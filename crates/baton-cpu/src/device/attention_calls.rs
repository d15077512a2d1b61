//! Looks up the operands of the attention operations, and calls their kernels.

use baton_model::program::{Attend, AttendLatent, Rope, WriteKv, WriteLatent};

use super::calls::{ForwardPass, StepState};
use super::reserved::ReservedMemory;
use crate::batch::Batch;
use crate::kernels::attention::{Angles, Attention, HeadNorm, Heads, KvWrite, LatentWrite};
use crate::lanes::Lanes;
use crate::plan::HeadSource;
use crate::weights::Weights;
use crate::workspace::Sources;

impl ForwardPass<'_> {
    pub(super) fn rope<L: Lanes>(&mut self, lanes: L, rope: &Rope) {
        let StepState { batch, angles, .. } = &*self.step;
        let (from, to) = self.memory.workspace.open(lanes, rope.output);
        let source = HeadSource { rope: Some(rope.clone()), ..HeadSource::plain(rope.input) };
        let head_size = self.program[rope.input].head_size.expect("only heads are rotated");
        let reader = HeadReader { from, weights: self.weights, batch, angles };
        reader.heads(&source, head_size).copy_to(lanes, self.threads, &to);
    }

    pub(super) fn write_kv<L: Lanes>(&mut self, lanes: L, write: &WriteKv, keys: &HeadSource) {
        let StepState { batch, angles, .. } = &*self.step;
        let ReservedMemory { workspace, cache, .. } = self.memory;
        let from = workspace.sources();
        let layer = self.program[write.layer];
        let keys = HeadReader { from, weights: self.weights, batch, angles }.heads(keys, layer.head_size);
        KvWrite { batch, layer, keys, values: from.rows(write.values) }.run(lanes, self.threads, cache);
    }

    pub(super) fn attend<L: Lanes>(
        &mut self,
        lanes: L,
        attend: &Attend,
        queries: &HeadSource,
        sink_queries: &HeadSource,
    ) {
        let StepState { batch, angles, attention_space, .. } = self.step;
        let ReservedMemory { workspace, cache, .. } = self.memory;
        let (from, to) = workspace.open(lanes, attend.output);
        let layer = self.program[attend.layer];
        let reader = HeadReader { from, weights: self.weights, batch, angles };
        let attention = Attention {
            batch,
            cache,
            layer,
            queries: reader.heads(queries, layer.head_size),
            sink_queries: reader.heads(sink_queries, layer.head_size),
            rotated_queries: None,
            score_divisor: attend.score_divisor,
            soft_cap: attend.soft_cap,
            null_logits: attend.null_logits.map(|id| &self.weights[id]),
        };
        attention.run(lanes, self.threads, attention_space, &to);
    }

    pub(super) fn write_latent<L: Lanes>(&mut self, lanes: L, write: &WriteLatent) {
        let ReservedMemory { workspace, cache, .. } = self.memory;
        let from = workspace.sources();
        let write = LatentWrite {
            batch: &self.step.batch,
            layer: self.program[write.layer],
            latents: from.rows(write.latents),
            rotated_keys: from.rows(write.rotated_keys),
        };
        write.run(lanes, self.threads, cache);
    }

    pub(super) fn attend_latent<L: Lanes>(&mut self, lanes: L, attend: &AttendLatent) {
        let StepState { batch, angles, attention_space, .. } = self.step;
        let ReservedMemory { workspace, cache, .. } = self.memory;
        let (from, to) = workspace.open(lanes, attend.output);
        let layer = self.program[attend.layer];
        let reader = HeadReader { from, weights: self.weights, batch, angles };
        let queries = || reader.heads(&HeadSource::plain(attend.queries), layer.head_size);
        let attention = Attention {
            batch,
            cache,
            layer,
            queries: queries(),
            sink_queries: queries(),
            rotated_queries: Some(from.rows(attend.rotated_queries)),
            score_divisor: attend.score_divisor,
            soft_cap: None,
            null_logits: None,
        };
        attention.run(lanes, self.threads, attention_space, &to);
    }
}

/// Finds the values, weights and angles that a [`HeadSource`] names.
struct HeadReader<'a> {
    from: Sources<'a>,
    weights: &'a Weights,
    batch: &'a Batch,
    angles: &'a Angles,
}

impl<'a> HeadReader<'a> {
    fn heads(&self, source: &HeadSource, head_size: usize) -> Heads<'a> {
        let Self { from, weights, batch, angles } = *self;
        Heads {
            rows: from.rows(source.buffer),
            head_size,
            norm: source
                .norm
                .as_ref()
                .map(|norm| HeadNorm { weights: &weights[norm.weight], epsilon: norm.epsilon }),
            angles: source.rope.as_ref().map(|rope| angles.of(rope)),
            tokens: &batch.live,
        }
    }
}
