//! Turns a program into the kernel calls of one step, and decides where each buffer lies.

mod fuse;
mod layout;
#[cfg(test)]
mod tests;

use baton_model::Program;
use baton_model::program::{Add, Attend, BufferId, MatrixId, Norm, Op, Rope, WriteKv};

pub(crate) use self::layout::{Form, Layout, Place};

/// All that is decided once, when the device is made.
pub(crate) struct Plan {
    pub(crate) calls: Vec<Call>,
    pub(crate) layout: Layout,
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
                program.ops.iter().map(|op| Call::new(program, Kernel::Alone(op.clone()))).collect()
            }
        };
        Self { layout: Layout::new(program, &calls, fusion), calls }
    }

    /// Whether `matrix` is that of a [`Kernel::GatedMatMul`], which needs it packed in another order.
    pub(crate) fn is_gated(&self, matrix: MatrixId) -> bool {
        let gates =
            |call: &Call| matches!(call.kernel, Kernel::GatedMatMul { matrix: id, .. } if id == matrix);
        self.calls.iter().any(gates)
    }
}

/// One job for the threads.
pub(crate) struct Call {
    /// For profiles and messages. It repeats from layer to layer.
    pub(crate) name: String,
    pub(crate) kernel: Kernel,
    /// Set if the kernel's result is this operation's update, and is added to the residual in place.
    pub(crate) add: Option<Add>,
}

/// One operation, or several neighbours that a kernel does at once.
pub(crate) enum Kernel {
    Alone(Op),
    /// A matmul of a gate and an up projection, and their activation.
    GatedMatMul {
        input: BufferId,
        matrix: MatrixId,
        output: BufferId,
    },
    /// `keys` replaces the operation's own.
    WriteKv {
        write: WriteKv,
        keys: HeadSource,
    },
    /// `queries` and `sink_queries` replace the operation's own.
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
    /// Follows the norm.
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

    /// The buffers that must be in the workspace when it starts.
    fn inputs(&self) -> Vec<BufferId> {
        let mut inputs = self.kernel.inputs();
        inputs.extend(self.add.as_ref().map(|add| add.residual));
        inputs
    }

    /// The buffers that it leaves in the workspace.
    pub(crate) fn outputs(&self) -> Vec<BufferId> {
        self.add.as_ref().map_or_else(|| self.kernel.outputs(), |add| vec![add.output])
    }
}

impl Kernel {
    fn name(&self, program: &Program) -> String {
        match self {
            Self::Alone(Op::MatMul(matmul)) => {
                let outputs: Vec<&str> = matmul.outputs.iter().map(|&id| program[id].name.as_str()).collect();
                format!("matmul ({})", outputs.join(", "))
            }
            Self::GatedMatMul { .. } => "matmul (gated)".to_owned(),
            Self::Alone(Op::Logits(_)) => "matmul (logits)".to_owned(),
            Self::Alone(Op::WriteKv(_)) | Self::WriteKv { .. } => "write KV".to_owned(),
            Self::Alone(Op::Attend(_)) | Self::Attend { .. } => "attention".to_owned(),
            Self::Alone(Op::KeepWanted) => "keep wanted".to_owned(),
            Self::Alone(op) => op.name().to_lowercase(),
        }
    }

    fn inputs(&self) -> Vec<BufferId> {
        match self {
            Self::Alone(op) => op.inputs(),
            Self::GatedMatMul { input, .. } => vec![*input],
            Self::WriteKv { write, keys } => vec![keys.buffer, write.values],
            Self::Attend { queries, sink_queries, .. } => vec![queries.buffer, sink_queries.buffer],
        }
    }

    fn outputs(&self) -> Vec<BufferId> {
        match self {
            Self::Alone(op) => op.outputs(),
            Self::GatedMatMul { output, .. } => vec![*output],
            Self::WriteKv { .. } => Vec::new(),
            Self::Attend { attend, .. } => vec![attend.output],
        }
    }

    /// The buffer that it multiplies by a matrix, if it is a matmul.
    fn matmul_input(&self) -> Option<BufferId> {
        match self {
            Self::Alone(Op::MatMul(matmul)) => Some(matmul.input),
            Self::GatedMatMul { input, .. } => Some(*input),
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
