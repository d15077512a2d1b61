//! Matmuls through cuBLASLt, with algorithms under which a row's bits do not depend on its batch.

mod probe;
mod tuning;

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::Arc;

use baton_check::Dice;
use baton_engine::DeviceError;
use baton_model::{HostMatrix, Role};
use half::bf16;

use self::probe::Probe;
use crate::Result;
use crate::driver::{Address, Algorithm, Buffer, Cublas, Gpu, Operands, Problem};
use crate::kernels::Kernels;

/// How many outputs of each weight shape the host computes too.
const CHECKED_OUTPUTS: usize = 256;

/// A weight's shape. All matrices of one size share their algorithms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Size {
    pub(crate) outputs: usize,
    pub(crate) inputs: usize,
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} × {}", self.outputs, self.inputs)
    }
}

/// A weight on the card, as transformers stores it.
#[derive(Clone)]
pub struct CudaMatrix {
    pub(crate) values: Arc<Buffer<bf16>>,
    pub(crate) size: Size,
}

/// What tuning needs to know of the matrices of one size.
struct Group {
    first: CudaMatrix,
    /// Whether only rows of logits are multiplied by them, of which a step has fewer than it has tokens.
    is_head: bool,
    /// A random row of inputs.
    probe_row: Vec<bf16>,
    /// Some outputs, with what the host gets there for the probe row and the first matrix.
    expected: Vec<(usize, f32)>,
}

impl Group {
    fn new(first: HostMatrix<'_>, loaded: &CudaMatrix) -> Self {
        let probe_row: Vec<bf16> =
            Dice::new(0).floats(first.inputs, 1.0).into_iter().map(bf16::from_f32).collect();
        let product = |output: usize| {
            let weights = first.values[output * first.inputs..].iter().zip(&probe_row);
            (output, weights.map(|(weight, input)| weight.to_f32() * input.to_f32()).sum())
        };
        // From the last, where a tile's edge is likeliest to go wrong.
        let outputs = (0..first.outputs).rev().step_by(first.outputs.div_ceil(CHECKED_OUTPUTS).max(1) | 1);
        let expected = outputs.map(product).collect();
        Self { first: loaded.clone(), is_head: true, probe_row, expected }
    }
}

/// A digest of the bits that matmuls give, or else where they first depend on the batch.
pub(crate) type Invariance = std::result::Result<blake3::Hash, String>;

pub(crate) struct Matmuls {
    gpu: Arc<Gpu>,
    cublas: Cublas,
    groups: BTreeMap<Size, Group>,
    /// By size and rows.
    plans: HashMap<(Size, usize), (Problem, Algorithm)>,
}

impl Matmuls {
    pub(crate) fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        Ok(Self {
            gpu: gpu.clone(),
            cublas: Cublas::new(gpu)?,
            groups: BTreeMap::new(),
            plans: HashMap::new(),
        })
    }

    /// Copies `matrix` to the card, with rows of zeros up to `outputs`.
    pub(crate) fn load(&mut self, role: Role, matrix: HostMatrix<'_>, outputs: usize) -> Result<CudaMatrix> {
        let values = Buffer::zeroed(&self.gpu, outputs * matrix.inputs)?;
        values.write(matrix.values)?;
        let loaded = CudaMatrix { values: Arc::new(values), size: Size { outputs, inputs: matrix.inputs } };
        let group = self.groups.entry(loaded.size).or_insert_with(|| Group::new(matrix, &loaded));
        group.is_head &= role == Role::Vocabulary;
        Ok(loaded)
    }

    /// Chooses an algorithm for each size that was loaded, at every bucket up to these counts.
    pub(crate) fn tune(&mut self, kernels: &Kernels, tokens: usize, outputs: usize) -> Result<Invariance> {
        let mut digest = Ok(blake3::Hasher::new_keyed(kernels.digest.as_bytes()));
        for (&size, group) in &self.groups {
            let most_rows = if group.is_head { outputs } else { tokens.max(outputs) };
            let probe = Probe::new(&self.gpu, kernels, &self.cublas, group, most_rows)?;
            let choice = tuning::choose(&probe)?;
            probe.compare_with_host(&choice.algorithms[0])?;
            digest = digest.and_then(|mut digest| {
                digest.update(choice.invariance?.as_bytes());
                Ok(digest)
            });
            for (bucket, algorithm) in probe.buckets.into_iter().zip(choice.algorithms) {
                self.plans.insert((size, bucket.rows), (bucket.problem, algorithm));
            }
        }
        Ok(digest.map(|digest| digest.finalize()))
    }

    /// `rows` is a bucket that was tuned, or 0.
    pub(crate) fn multiply(
        &self,
        matrix: &CudaMatrix,
        inputs: Address,
        outputs: Address,
        rows: usize,
    ) -> Result<()> {
        match self.plans.get(&(matrix.size, rows)) {
            Some((problem, algorithm)) => self.cublas.multiply(
                problem,
                algorithm,
                Operands { weight: matrix.values.address(), inputs, outputs },
            ),
            None if rows == 0 => Ok(()),
            None => {
                Err(DeviceError("a matrix was loaded after the device was reserved, which is a bug".into()))
            }
        }
    }
}
