//! Matches neighbouring operations onto kernels that do several at once.
//!
//! A fused kernel does the arithmetic of its operations in their order, so it changes no bit. Whatever
//! matches no rule here runs alone.

use std::collections::{HashMap, HashSet};

use baton_model::Program;
use baton_model::program::{Add, BufferId, KvLayerId, Op};

use super::{Call, HeadSource, Kernel, multiplied_matrices, readers};

pub(super) fn fuse(program: &Program) -> Vec<Call> {
    let matcher = Matcher::new(program);
    let calls = program.ops.iter().map(|op| Call::new(program, matcher.kernel_for(op))).collect();
    fuse_adds(program, drop_unread(calls))
}

/// Chooses an operation's kernel by looking back at the operations that made its inputs. A kernel that absorbs such
/// an operation reads that operation's inputs instead. The absorbed operation's own call then has no reader, and
/// [`drop_unread`] removes it.
struct Matcher<'a> {
    program: &'a Program,
    /// The operation that writes each buffer.
    writers: HashMap<BufferId, &'a Op>,
    readers: Vec<Vec<usize>>,
    /// How many times each matrix is used.
    matrix_uses: Vec<usize>,
}

impl<'a> Matcher<'a> {
    fn new(program: &'a Program) -> Self {
        let mut matrix_uses = vec![0; program.matrices.len()];
        for matrix in program.ops.iter().flat_map(multiplied_matrices).chain(&program.vocab_matrices()) {
            matrix_uses[matrix.0] += 1;
        }
        let writes = |op: &'a Op| op.outputs().into_iter().map(move |output| (output, op));
        Self {
            program,
            writers: program.ops.iter().flat_map(writes).collect(),
            readers: program.readers(),
            matrix_uses,
        }
    }

    fn kernel_for(&self, op: &Op) -> Kernel {
        match op {
            Op::Activate(activate) => match self.gate_matmul([activate.gate, activate.up]) {
                Some(matmul) => Kernel::Gated { matmul: matmul.clone(), activate: activate.clone() },
                None => Kernel::Unfused(op.clone()),
            },
            Op::WriteKv(write) => {
                Kernel::WriteKv { write: write.clone(), keys: self.head_source(write.keys, write.layer) }
            }
            Op::Attend(attend) => Kernel::Attend {
                attend: attend.clone(),
                queries: self.head_source(attend.queries, attend.layer),
                sink_queries: self.head_source(attend.sink_queries.unwrap_or(attend.queries), attend.layer),
            },
            _ => Kernel::Unfused(op.clone()),
        }
    }

    /// The matmul whose only outputs are this gate and up projection, provided that nothing else reads them or uses
    /// its matrices.
    fn gate_matmul(&self, gate_and_up: [BufferId; 2]) -> Option<&'a Op> {
        // Only the two kinds of matmul have several outputs.
        let matmul = self.writers[&gate_and_up[0]];
        let fits = matmul.outputs() == gate_and_up
            && gate_and_up.iter().all(|buffer| self.readers[buffer.0].len() == 1)
            && multiplied_matrices(matmul).iter().all(|matrix| self.matrix_uses[matrix.0] == 1);
        fits.then_some(matmul)
    }

    /// Absorbs the rotation that made `heads`, if there is one, and the per-head norm before that.
    fn head_source(&self, heads: BufferId, layer: KvLayerId) -> HeadSource {
        let head_size = self.program[layer].head_size;
        let mut source = HeadSource::plain(heads);
        if let Op::Rope(rope) = self.writers[&source.buffer]
            && self.program[rope.input].head_size == Some(head_size)
        {
            source.buffer = rope.input;
            source.rope = Some(rope.clone());
        }
        if let Op::Norm(norm) = self.writers[&source.buffer]
            && self.program[norm.weight].length == head_size
        {
            source.buffer = norm.input;
            source.norm = Some(norm.clone());
        }
        source
    }
}

/// Drops the calls whose results no later call reads.
fn drop_unread(calls: Vec<Call>) -> Vec<Call> {
    let mut read = HashSet::new();
    let mut kept = Vec::new();
    for call in calls.into_iter().rev() {
        let outputs = call.outputs();
        if outputs.is_empty() || outputs.iter().any(|output| read.contains(output)) {
            read.extend(call.inputs());
            kept.push(call);
        }
    }
    kept.reverse();
    kept
}

/// Joins each [`Add`] to the call before it, if that call can add its result to the residual in place.
fn fuse_adds(program: &Program, calls: Vec<Call>) -> Vec<Call> {
    let readers = readers(program, &calls);
    // The outputs of a stacked matmul lie side by side in one buffer, so none of them can be overwritten alone.
    let stacked: HashSet<BufferId> =
        calls.iter().map(Call::outputs).filter(|outputs| outputs.len() > 1).flatten().collect();
    let mut fused: Vec<Call> = Vec::new();
    for (index, call) in calls.into_iter().enumerate() {
        if let Kernel::Unfused(Op::Add(add @ Add { residual, update, .. })) = &call.kernel
            && let Some(previous) = fused.last_mut()
            && previous.add.is_none()
            && previous.outputs() == [*update]
            && readers[update.0] == [index]
            && readers[residual.0].last() == Some(&index)
            && !previous.inputs().contains(residual)
            && !stacked.contains(residual)
        {
            previous.add = Some(add.clone());
        } else {
            fused.push(call);
        }
    }
    fused
}
