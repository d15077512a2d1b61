//! Builds a plan: the launches so far, and where each buffer lies.
//!
//! A block's lifetime runs from the launch that it is allocated for to the last launch that reads it. The methods
//! take both to be the launch that is pushed next, so ask for a launch's operands just before you push it.

use std::collections::HashMap;
use std::mem;

use baton_model::Program;
use baton_model::program::{Buffer, BufferId, Lifetime, Op, Placement, Route};
use half::bf16;

use super::{Adapters, Block, Launch, Output, Plan, SortedChoices, Source, Stored, Target};
use crate::adapters::first_targets;
use crate::attention::AttentionKind;

/// The forms in which later operations read a buffer: *exact* is f32, and *rounded* is bf16.
#[derive(Clone, Copy, Default)]
struct Forms {
    exact: bool,
    rounded: bool,
}

impl Forms {
    fn is_only_rounded(self) -> bool {
        self.rounded && !self.exact
    }
}

/// Finds the forms in which each buffer is read. It walks the program backwards, since a gather needs its input in
/// the form in which its own output is read.
fn forms_of_buffers(program: &Program) -> Vec<Forms> {
    let mut forms = vec![Forms::default(); program.buffers.len()];
    for op in program.ops.iter().rev() {
        for input in op.inputs() {
            let reads_rounded = match op {
                Op::MatMul(_) | Op::HeadMatMul(_) | Op::Attend(_) | Op::AttendLatent(_) => true,
                Op::ExpertMatMul(matmul) => input == matmul.input,
                Op::Gather(gather) => forms[gather.output.0].is_only_rounded(),
                _ => false,
            };
            forms[input.0].rounded |= reads_rounded;
            forms[input.0].exact |= !reads_rounded;
        }
    }
    forms
}

pub(super) struct PlanBuilder<'a> {
    pub(super) program: &'a Program,
    /// Indexed by buffer, as are `exact` and `rounded`.
    forms: Vec<Forms>,
    exact: Vec<Option<Source>>,
    rounded: Vec<Option<Block>>,
    /// The sorted choices of each router, by the buffer of its choices.
    pub(super) sorted_choices: HashMap<BufferId, SortedChoices>,
    /// Like `sorted_choices`, for only the tokens that have adapters.
    pub(super) adapted_choices: HashMap<BufferId, SortedChoices>,
    /// See [`first_targets`]. `None` in a plan without adapters.
    first_targets: Option<HashMap<BufferId, usize>>,
    /// The lifetime of each block, with its size in bytes for each token.
    blocks: Vec<Lifetime>,
    launches: Vec<Launch>,
    stage_bounds: Vec<usize>,
    results: Vec<Vec<(BufferId, Stored)>>,
    /// What the launch that is pushed next stores.
    next_results: Vec<(BufferId, Stored)>,
    attention_kinds: Vec<AttentionKind>,
}

impl<'a> PlanBuilder<'a> {
    pub(super) fn new(program: &'a Program, adapters: Adapters) -> Self {
        Self {
            program,
            forms: forms_of_buffers(program),
            exact: vec![None; program.buffers.len()],
            rounded: vec![None; program.buffers.len()],
            sorted_choices: HashMap::new(),
            adapted_choices: HashMap::new(),
            first_targets: (adapters == Adapters::With).then(|| first_targets(program)),
            blocks: Vec::new(),
            launches: Vec::new(),
            stage_bounds: vec![0],
            results: Vec::new(),
            next_results: Vec::new(),
            attention_kinds: Vec::new(),
        }
    }

    pub(super) fn applies_adapters(&self) -> bool {
        self.first_targets.is_some()
    }

    /// The place in a slot's table of the first target of a product's `output`.
    pub(super) fn first_target(&self, output: BufferId) -> usize {
        self.first_targets.as_ref().expect("the plan applies adapters")[&output]
    }

    pub(super) fn push(&mut self, launch: Launch) {
        self.launches.push(launch);
        self.results.push(mem::take(&mut self.next_results));
    }

    /// Ends a stage of an encoder. Blocks are placed as if all stages ran in one step, so a block that a later
    /// stage reads is not overwritten in between.
    pub(super) fn end_stage(&mut self) {
        self.stage_bounds.push(self.launches.len());
    }

    pub(super) fn finish(mut self) -> Plan {
        self.end_stage();
        let Self { launches, stage_bounds, results, attention_kinds, blocks, .. } = self;
        let Placement { offsets, size } = Placement::of(&blocks);
        Plan { launches, stage_bounds, results, attention_kinds, token_bytes: size, offsets }
    }

    /// A new block for the next launch to write, with this many `values` of type `T` for each token.
    pub(super) fn allocate<T>(&mut self, values: usize) -> Block {
        let next = self.launches.len();
        self.blocks.push(Lifetime { kernels: next..=next, size: values * size_of::<T>() });
        Block(self.blocks.len() - 1)
    }

    /// Makes room for the next launch to sort the choices of `route` into tiles of this type.
    pub(super) fn allocate_sorted<Tile>(&mut self, route: &Route) -> SortedChoices {
        // Rounding up to a multiple of eight entries keeps the blocks aligned.
        let room = route.per_token.next_multiple_of(8);
        let list = self.allocate::<u32>(room);
        let tiles = self.allocate::<Tile>(room);
        SortedChoices { list, tiles, experts: route.experts, per_token: route.per_token }
    }

    /// Keeps `block` until the next launch has run.
    pub(super) fn read(&mut self, block: Block) -> Block {
        let kernels = &mut self.blocks[block.0].kernels;
        *kernels = *kernels.start()..=self.launches.len();
        block
    }

    /// `buffer` in f32, for the next launch to read.
    pub(super) fn exact(&mut self, buffer: BufferId) -> Source {
        let source = self.exact[buffer.0].expect("a buffer is stored in each form that is read");
        self.read(source.block);
        source
    }

    /// `buffer` in bf16, for the next launch to read.
    pub(super) fn rounded(&mut self, buffer: BufferId) -> Block {
        self.read(self.rounded[buffer.0].expect("a buffer is stored in each form that is read"))
    }

    pub(super) fn is_only_read_rounded(&self, buffer: BufferId) -> bool {
        self.forms[buffer.0].is_only_rounded()
    }

    /// Makes room for the next launch to store `buffer`.
    pub(super) fn target(&mut self, buffer: BufferId) -> Target {
        let Buffer { width, rows_per_token, .. } = self.program[buffer];
        let forms = self.forms[buffer.0];
        let mut target = Target { width, rows_per_token, ..Target::default() };
        if !forms.is_only_rounded() {
            let block = self.allocate::<f32>(rows_per_token * width);
            self.set_exact(buffer, Source::whole(block, width));
            self.record_result(buffer, Stored::Exact(Source::whole(block, width)));
            target.exact = Some(block);
        }
        if forms.rounded {
            target.rounded = Some(self.allocate_rounded(buffer));
        }
        target
    }

    /// Lets the next launch store `buffer` in place over its `input`. Returns `None` unless the input has a block
    /// to itself, nothing else reads it, and `buffer` is needed only in f32.
    pub(super) fn target_over(&mut self, input: BufferId, buffer: BufferId) -> Option<Target> {
        let Buffer { width, rows_per_token, .. } = self.program[buffer];
        let source = self.exact(input);
        let sharers = self.exact.iter().flatten().filter(|other| other.block == source.block).count();
        let is_free = sharers == 1 && self.program.readers()[input.0].len() == 1;
        if !is_free || source != Source::whole(source.block, width) || self.forms[buffer.0].rounded {
            return None;
        }
        self.set_exact(buffer, source);
        self.record_result(buffer, Stored::Exact(source));
        Some(Target::exact(source.block, width, rows_per_token))
    }

    /// Makes room for the next launch to store `buffer` in bf16.
    pub(super) fn allocate_rounded(&mut self, buffer: BufferId) -> Block {
        let Buffer { width, rows_per_token, .. } = self.program[buffer];
        let block = self.allocate::<bf16>(rows_per_token * width);
        self.rounded[buffer.0] = Some(block);
        self.record_result(buffer, Stored::Rounded(block));
        block
    }

    /// One block for the next launch to store all `outputs` of a product in, side by side and in f32.
    pub(super) fn allocate_side_by_side(&mut self, outputs: &[BufferId]) -> Block {
        let pitch = outputs.iter().map(|&output| self.program[output].width).sum();
        let block = self.allocate::<f32>(self.program[outputs[0]].rows_per_token * pitch);
        let mut column = 0;
        for &output in outputs {
            self.set_exact(output, Source { block, column, pitch });
            column += self.program[output].width;
        }
        block
    }

    /// Pushes the launch that completes the `outputs` of a product, and any that round them.
    pub(super) fn push_product(&mut self, launch: Launch, outputs: &[BufferId]) {
        for &output in outputs {
            let source = self.exact(output);
            self.record_result(output, Stored::Exact(source));
        }
        self.push(launch);
        for &output in outputs {
            self.round_if_needed(output);
        }
    }

    /// Records where `buffer` lies in f32. Follow it with [`Self::round_if_needed`].
    pub(super) fn set_exact(&mut self, buffer: BufferId, source: Source) {
        self.exact[buffer.0] = Some(source);
    }

    /// Pushes a launch that makes the bf16 form of `buffer`, if something reads that.
    pub(super) fn round_if_needed(&mut self, buffer: BufferId) {
        if self.forms[buffer.0].rounded {
            let Buffer { width, rows_per_token, .. } = self.program[buffer];
            let input = self.exact(buffer);
            let target = Target::rounded(self.allocate_rounded(buffer), width, rows_per_token);
            self.push(Launch::Copy { input, output: Output::Rows(target) });
        }
    }

    /// Records, for traces, where the next launch leaves `buffer`. If this is called for both forms, the last call
    /// wins, and that is the bf16 form. A check must use the values that later kernels really read, since a sharp
    /// softmax magnifies any difference in its inputs.
    pub(super) fn record_result(&mut self, buffer: BufferId, stored: Stored) {
        self.next_results.retain(|(recorded, _)| *recorded != buffer);
        self.next_results.push((buffer, stored));
    }

    /// The index of `op`'s kind of attention in [`Plan::attention_kinds`], which is added if it is new.
    pub(super) fn attention_kind(&mut self, op: &Op) -> usize {
        let kind = AttentionKind::of(self.program, op).expect("the operation attends");
        self.attention_kinds.iter().position(|known| *known == kind).unwrap_or_else(|| {
            self.attention_kinds.push(kind);
            self.attention_kinds.len() - 1
        })
    }
}
