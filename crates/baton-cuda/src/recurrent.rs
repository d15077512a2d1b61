//! The host's view of the kernels for recurrent layers, and the tables that tell them where a step's states are.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;

use baton_engine::{MAX_STATE_WRITES, Step};
use baton_model::Program;
use baton_model::program::{Op, Rule, Scan};
use bytemuck::Zeroable;

use crate::Result;
use crate::arguments::{self, NONE, StateRow, StateWrite};
use crate::driver::{Function, Gpu, Module};
use crate::grid::WARP;
use crate::source::KernelSource;

/// The columns of a convolution that one block of the state holds.
pub(crate) const CONV_BLOCK_COLUMNS: usize = 64;

/// The columns of a state that one block of a scan takes.
pub(crate) const STRIP_COLUMNS: usize = 16;
pub(crate) const SCAN_THREADS: usize = 4 * WARP;
/// The tokens whose inputs a scan copies to shared memory at a time.
const TILE_TOKENS: usize = 16;

/// What a scan's kernel is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ScanKind {
    pub(crate) key_size: usize,
    pub(crate) is_delta_rule: bool,
}

impl ScanKind {
    pub(crate) fn of(scan: &Scan) -> Self {
        Self { key_size: scan.key_size, is_delta_rule: matches!(scan.rule, Rule::Delta { .. }) }
    }

    pub(crate) fn all_in(program: &Program) -> BTreeSet<Self> {
        let kind = |op: &Op| if let Op::Scan(scan) = op { Some(Self::of(scan)) } else { None };
        program.ops.iter().filter_map(kind).collect()
    }

    pub(crate) fn source(self, capability: u32) -> KernelSource {
        let mut defines = vec![format!("-DKEY_SIZE={}", self.key_size)];
        defines.extend(self.is_delta_rule.then(|| "-DDELTA_RULE".to_owned()));
        KernelSource::new(capability, &["scan.cu"], defines)
    }

    pub(crate) fn load(self, gpu: &Arc<Gpu>) -> Result<Function<arguments::Scan>> {
        let module = Module::load(gpu, &self.source(gpu.card.capability).cubin()?)?;
        module.function(c"scan")?.with_shared_memory(self.shared_bytes())
    }

    /// The kernel's dynamic shared memory: two tiles of queries, keys, values and gates, and each warp's padded
    /// partial sums for one tile's outputs.
    fn shared_bytes(self) -> usize {
        let inputs = 2 * self.key_size + STRIP_COLUMNS + 8;
        let parts = SCAN_THREADS / WARP * (WARP + 4);
        TILE_TOKENS * (2 * inputs + parts) * size_of::<f32>()
    }
}

/// The most entries of [`Step::state_pages`] in a step of `rows`.
pub(crate) fn max_state_pages(program: &Program, rows: usize) -> usize {
    rows * (1 + MAX_STATE_WRITES) * program.cache.state.pages()
}

/// Fills `rows` with the rows of `step`, and pads it with empty ones. `state_pages` is the word of the upload at
/// which [`Step::state_pages`] starts.
pub(crate) fn describe_rows(step: &Step, state_pages: usize, rows: &mut [StateRow]) {
    let word_of = |state: u32| (state_pages + state as usize) as i32;
    rows.fill(StateRow::zeroed());
    for (described, (row, state)) in rows.iter_mut().zip(step.rows.iter().zip(&step.states)) {
        let writes = step.writes_of(state);
        described.first_token = row.inputs.start;
        described.tokens = row.inputs.len() as u32;
        described.read = state.read.map_or(NONE, word_of);
        described.write_count = writes.len() as u32;
        for (described, write) in described.writes.iter_mut().zip(writes) {
            *described = StateWrite { tokens: write.tokens, state: word_of(write.state) };
        }
    }
    // The card starts blocks in this order. A long row that started last would run on alone.
    rows[..step.states.len()].sort_unstable_by_key(|row| Reverse(row.tokens));
}
