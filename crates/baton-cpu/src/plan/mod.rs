//! Turns a program into the kernel calls of one step, and decides where each buffer lies.

mod fuse;
mod layout;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use baton_model::Program;
use baton_model::program::{Activate, Add, Attend, BufferId, MatrixId, Norm, Op, Rope, WriteKv};

pub(crate) use self::layout::{Form, Layout, Place};

/// The kernel calls of a step, and the layout of its buffers. It is made once, with the device.
pub(crate) struct Plan {
    pub(crate) calls: Vec<Call>,
    /// The index of each stage's first call, and then the number of calls.
    stage_starts: Vec<usize>,
    pub(crate) layout: Layout,
    pub(crate) gated_matrices: HashSet<MatrixId>,
    /// The matrix of each `HeadMatMul`, with its number of heads.
    pub(crate) head_matrices: HashMap<MatrixId, usize>,
}

/// Tests turn fusion off, to show that it changes no bit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fusion {
    On,
    /// Every operation is a call of its own, and every buffer is stored in f32.
    #[cfg_attr(not(test), expect(dead_code))]
    Off,
}

impl Plan {
    pub(crate) fn new(program: &Program, fusion: Fusion) -> Self {
        let calls = match fusion {
            Fusion::On => fuse::fuse(program),
            Fusion::Off => {
                program.ops.iter().map(|op| Call::new(program, Kernel::Unfused(op.clone()))).collect()
            }
        };
        let pauses =
            (0..calls.len()).filter(|&index| matches!(calls[index].kernel, Kernel::Unfused(Op::Pause)));
        Self {
            stage_starts: [0].into_iter().chain(pauses).chain([calls.len()]).collect(),
            layout: Layout::new(program, &calls, fusion),
            gated_matrices: Self::gated_matrices(&calls),
            head_matrices: Self::head_matrices(program),
            calls,
        }
    }

    /// The calls of a step that runs these of the program's `stages`, or all of them.
    pub(crate) fn calls_of(&self, stages: Option<&Range<u32>>) -> &[Call] {
        let start_of = |stage: u32| self.stage_starts[stage as usize];
        stages.map_or(&self.calls, |stages| &self.calls[start_of(stages.start)..start_of(stages.end)])
    }

    fn head_matrices(program: &Program) -> HashMap<MatrixId, usize> {
        let heads = |op: &Op| match op {
            Op::HeadMatMul(op) => Some((op.matrix, program[op.input].width / program[op.matrix].inputs)),
            _ => None,
        };
        program.ops.iter().filter_map(heads).collect()
    }

    /// The matrices of every [`Kernel::Gated`], which needs them packed in another order.
    fn gated_matrices(calls: &[Call]) -> HashSet<MatrixId> {
        let mut matrices = HashSet::new();
        for call in calls {
            if let Kernel::Gated { matmul, .. } = &call.kernel {
                matrices.extend(multiplied_matrices(matmul));
            }
        }
        matrices
    }
}

/// The matrices that a `MatMul` or an `ExpertMatMul` multiplies by. Other operations have none.
fn multiplied_matrices(op: &Op) -> &[MatrixId] {
    match op {
        Op::MatMul(matmul) => std::slice::from_ref(&matmul.matrix),
        Op::ExpertMatMul(matmul) => &matmul.matrices,
        _ => &[],
    }
}

/// One call of a kernel.
pub(crate) struct Call {
    /// The name in profiles and messages. It repeats from layer to layer.
    pub(crate) name: String,
    pub(crate) kernel: Kernel,
    /// Set if this `Add` is fused into the call. The kernel's result is then added to the residual in place.
    pub(crate) add: Option<Add>,
}

/// One operation, or several neighbours that a kernel does at once.
pub(crate) enum Kernel {
    Unfused(Op),
    /// A `MatMul` or an `ExpertMatMul` of a gate and an up projection, and their activation.
    Gated {
        matmul: Op,
        activate: Activate,
    },
    /// A write to the cache that reads `keys` in place of the operation's own keys.
    WriteKv {
        write: WriteKv,
        keys: HeadSource,
    },
    /// Attention that reads `queries` and `sink_queries` in place of the operation's own.
    Attend {
        attend: Attend,
        queries: HeadSource,
        sink_queries: HeadSource,
    },
}

/// Heads that a kernel norms and rotates as it reads them.
#[derive(Clone)]
pub(crate) struct HeadSource {
    pub(crate) buffer: BufferId,
    pub(crate) norm: Option<Norm>,
    /// The rotation, which comes after the norm.
    pub(crate) rope: Option<Rope>,
}

impl HeadSource {
    /// The heads of `buffer` as they are.
    pub(crate) fn plain(buffer: BufferId) -> Self {
        Self { buffer, norm: None, rope: None }
    }
}

impl Call {
    fn new(program: &Program, kernel: Kernel) -> Self {
        Self { name: kernel.name(program), kernel, add: None }
    }

    /// The buffers that the call reads.
    fn inputs(&self) -> Vec<BufferId> {
        let mut inputs = self.kernel.inputs();
        inputs.extend(self.add.as_ref().map(|add| add.residual));
        inputs
    }

    /// The buffers that the call writes.
    pub(crate) fn outputs(&self) -> Vec<BufferId> {
        self.add.as_ref().map_or_else(|| self.kernel.outputs(), |add| vec![add.output])
    }
}

impl Kernel {
    fn name(&self, program: &Program) -> String {
        let names = |buffers: &[BufferId]| {
            buffers.iter().map(|&id| program[id].name.as_str()).collect::<Vec<_>>().join(", ")
        };
        match self {
            Self::Unfused(Op::MatMul(matmul)) => format!("matmul ({})", names(&matmul.outputs)),
            Self::Unfused(Op::ExpertMatMul(matmul)) => format!("expert matmul ({})", names(&matmul.outputs)),
            Self::Gated { matmul: Op::ExpertMatMul(_), .. } => "expert matmul (gated)".to_owned(),
            Self::Gated { .. } => "matmul (gated)".to_owned(),
            Self::Unfused(Op::Logits(_)) => "matmul (logits)".to_owned(),
            Self::Unfused(Op::HeadMatMul(matmul)) => format!("head matmul ({})", names(&[matmul.output])),
            Self::Unfused(Op::WriteKv(_) | Op::WriteLatent(_)) | Self::WriteKv { .. } => {
                "write KV".to_owned()
            }
            Self::Unfused(Op::Attend(_) | Op::AttendLatent(_)) | Self::Attend { .. } => {
                "attention".to_owned()
            }
            Self::Unfused(Op::KeepWanted) => "keep wanted".to_owned(),
            Self::Unfused(op) => op.name().to_lowercase(),
        }
    }

    fn inputs(&self) -> Vec<BufferId> {
        match self {
            Self::Unfused(op) | Self::Gated { matmul: op, .. } => op.inputs(),
            Self::WriteKv { write, keys } => vec![keys.buffer, write.values],
            Self::Attend { queries, sink_queries, .. } => vec![queries.buffer, sink_queries.buffer],
        }
    }

    fn outputs(&self) -> Vec<BufferId> {
        match self {
            Self::Unfused(op) => op.outputs(),
            Self::Gated { activate, .. } => vec![activate.output],
            Self::WriteKv { .. } => Vec::new(),
            Self::Attend { attend, .. } => vec![attend.output],
        }
    }

    /// The kernel's input, if it is a plain or gated `MatMul`. Only those can read [`Form::Inputs`].
    fn matmul_input(&self) -> Option<BufferId> {
        match self {
            Self::Unfused(Op::MatMul(matmul)) | Self::Gated { matmul: Op::MatMul(matmul), .. } => {
                Some(matmul.input)
            }
            _ => None,
        }
    }
}

/// For each of the program's buffers, the indices of the calls that read it, in rising order.
fn readers(program: &Program, calls: &[Call]) -> Vec<Vec<usize>> {
    let mut readers = vec![Vec::new(); program.buffers.len()];
    for (index, call) in calls.iter().enumerate() {
        for input in call.inputs() {
            readers[input.0].push(index);
        }
    }
    readers
}
