//! Turns a program into a *plan*: a list of kernel launches over one workspace. A plan is made once, at load, and
//! making it needs no card.
//!
//! Every operation can run in a launch of its own, and some runs of neighbouring operations can share one. Both
//! ways give the same bits.

mod adapters;
mod builder;
mod encoder;
mod experts;
mod fusion;
mod launch;
mod lower;
mod packed;
mod recurrent;
#[cfg(test)]
mod tests;

use std::ops::Range;

use baton_model::Program;
use baton_model::program::BufferId;

pub(crate) use self::launch::{
    AdaptedOutput, AdapterProduct, AddNorm, AllGather, Attend, Block, Conv, ExpertMatMul, Feed, Launch,
    Output, PackedMatMul, PackedProduct, PackedRows, ReorderInputs, Reordering, Rotate, Scan, SortedChoices,
    Source, Stored, Target,
};
use crate::attention::AttentionKind;

/// Whether neighbouring operations may share a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fusion {
    On,
    /// Every operation gets its own launch. Only checks use this.
    Off,
}

/// Whether a plan's products add the updates of adapters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Default)]
pub(crate) enum Adapters {
    #[default]
    Without,
    With,
}

/// A rank's plans: one for steps without adapters, and one for steps with them. Having adapter slots thus costs the
/// other steps nothing.
pub(crate) struct Plans {
    pub(crate) base: Plan,
    /// The plan with adapters, or `None` if there are no slots. It has the same attention and gathers as `base`,
    /// and uses the same workspace.
    adapted: Option<Plan>,
}

impl Plans {
    pub(crate) fn new(program: &Program, fusion: Fusion) -> Self {
        let has_slots = program.adapter_slots.count > 0;
        let adapted = has_slots.then(|| lower::lower(program, fusion, Adapters::With));
        Self { base: Plan::new(program, fusion), adapted }
    }

    /// The kinds of step that there is a plan for.
    pub(crate) fn kinds(&self) -> &'static [Adapters] {
        if self.adapted.is_some() { &[Adapters::Without, Adapters::With] } else { &[Adapters::Without] }
    }

    pub(crate) fn for_step(&self, adapters: Adapters) -> &Plan {
        match adapters {
            Adapters::Without => &self.base,
            Adapters::With => self.adapted.as_ref().expect("only a program with slots gets adapters"),
        }
    }

    /// The bytes for each token that a workspace needs to run either plan.
    pub(crate) fn token_bytes(&self) -> usize {
        self.base.token_bytes.max(self.adapted.as_ref().map_or(0, |plan| plan.token_bytes))
    }
}

/// The forward pass of one rank.
pub(crate) struct Plan {
    pub(crate) launches: Vec<Launch>,
    /// The launch at which each stage starts, and then the number of launches.
    stage_bounds: Vec<usize>,
    /// For each launch, the program's buffers that it stores. Only a trace reads these.
    pub(crate) results: Vec<Vec<(BufferId, Stored)>>,
    /// Each different way in which the layers attend. A step has task lists for each.
    pub(crate) attention_kinds: Vec<AttentionKind>,
    /// The size of the workspace, for each token that it has room for.
    token_bytes: usize,
    /// Where each block starts, in bytes for each token.
    offsets: Vec<usize>,
}

impl Plan {
    /// Makes the plan for steps without adapters.
    fn new(program: &Program, fusion: Fusion) -> Self {
        lower::lower(program, fusion, Adapters::Without)
    }

    /// The launches of these stages, or of all.
    pub(crate) fn launches_of(&self, stages: Option<&Range<u32>>) -> &[Launch] {
        let bound = |stage: u32| self.stage_bounds[stage as usize];
        stages.map_or(&self.launches, |stages| &self.launches[bound(stages.start)..bound(stages.end)])
    }

    /// The first byte of `block`, in a workspace with room for `tokens`. Rows are multiples of 32 bytes and buckets
    /// are multiples of 8 tokens, so the offset is a multiple of 256, as cuBLASLt requires.
    pub(crate) fn offset(&self, block: Block, tokens: usize) -> usize {
        self.offsets[block.0] * tokens
    }

    /// The launches that involve other ranks.
    pub(crate) fn all_gathers(&self) -> impl Iterator<Item = &AllGather> {
        self.launches.iter().filter_map(Launch::as_all_gather)
    }
}
