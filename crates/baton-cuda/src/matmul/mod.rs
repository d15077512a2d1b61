//! Matmuls through cuBLASLt, with algorithms under which a row's bits do not depend on its batch.

mod order;
mod tester;
mod tuning;

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::Arc;

use baton_check::SeededRng;
use baton_engine::DeviceError;
use half::bf16;

use self::tester::AlgorithmTester;
use crate::Result;
use crate::driver::{Address, Algorithm, Buffer, Cublas, Gpu, Operands, Problem};
use crate::kernels::Kernels;

/// How many outputs of each size of matrix are checked against the host's arithmetic.
const CHECKED_OUTPUTS: usize = 256;

/// A weight's shape. All matrices of one size share their algorithms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct MatrixSize {
    pub(crate) outputs: usize,
    pub(crate) inputs: usize,
}

impl fmt::Display for MatrixSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} × {}", self.outputs, self.inputs)
    }
}

/// A weight on the card, as transformers stores it.
#[derive(Clone)]
pub(crate) struct CudaMatrix {
    pub(crate) values: Arc<Buffer<bf16>>,
    pub(crate) size: MatrixSize,
    /// Whether it is the output head. The head multiplies only the rows that get logits, so it is tuned for fewer
    /// rows.
    pub(crate) is_head: bool,
}

/// What tuning needs to know of the matrices of one size.
struct SizeGroup {
    first: CudaMatrix,
    /// Whether all of them are heads.
    is_head: bool,
    /// A random row of inputs.
    test_row: Vec<bf16>,
    /// Some output numbers, each with the host's product of `test_row` and that row of the first matrix.
    expected: Vec<(usize, f32)>,
}

impl SizeGroup {
    /// `values` are the weights of `first`, without the rows of zeros that pad it.
    fn new(first: &CudaMatrix, values: &[bf16]) -> Self {
        let inputs = first.size.inputs;
        let test_row: Vec<bf16> =
            SeededRng::new(0).floats(inputs, 1.0).into_iter().map(bf16::from_f32).collect();
        let product = |output: usize| {
            let weights = values[output * inputs..].iter().zip(&test_row);
            (output, weights.map(|(weight, input)| weight.to_f32() * input.to_f32()).sum())
        };
        // Start from the last output, since the edge of a tile is likeliest to go wrong.
        let outputs = values.len() / inputs;
        let checked = (0..outputs).rev().step_by(outputs.div_ceil(CHECKED_OUTPUTS).max(1) | 1);
        let expected = checked.map(product).collect();
        Self { first: first.clone(), is_head: true, test_row, expected }
    }
}

/// Digests of the bits that one rank's matmuls give. Both also cover the kernels' machine code.
pub(crate) struct MatmulBits {
    /// A digest of products with this rank's own weights. It depends on the rank and on the number of ranks.
    pub(crate) shard: blake3::Hash,
    /// A digest of the order in which each matrix adds up an output, which does not depend on the rank or on their
    /// number. It is `None` unless every matrix was seen to use one order for all its outputs.
    pub(crate) orders: Option<blake3::Hash>,
}

/// The outcome of tuning: the bits that the matmuls give, or a message that says where they depend on the batch.
pub(crate) type Invariance = std::result::Result<MatmulBits, String>;

pub(crate) struct Matmuls {
    gpu: Arc<Gpu>,
    cublas: Cublas,
    groups: BTreeMap<MatrixSize, SizeGroup>,
    /// The tuned algorithm for each size of matrix and bucket of rows.
    plans: HashMap<(MatrixSize, usize), (Problem, Algorithm)>,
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

    /// Registers `matrix` for tuning. `values` are its weights, without any rows of padding.
    pub(crate) fn add(&mut self, matrix: &CudaMatrix, values: &[bf16]) {
        let group = self.groups.entry(matrix.size).or_insert_with(|| SizeGroup::new(matrix, values));
        group.is_head &= matrix.is_head;
    }

    /// Chooses an algorithm for each registered size, at every bucket up to `tokens` rows, or up to `outputs` rows
    /// for a head. `sizes` has the size of every matrix, in the program's order.
    pub(crate) fn tune(
        &mut self,
        kernels: &Kernels,
        sizes: &[MatrixSize],
        tokens: usize,
        outputs: usize,
    ) -> Result<Invariance> {
        let mut classes = Vec::new();
        let mut orders = HashMap::new();
        for (&size, group) in &self.groups {
            let max_rows = if group.is_head { outputs } else { tokens.max(outputs) };
            let tester = AlgorithmTester::new(&self.gpu, kernels, &self.cublas, group, max_rows)?;
            let choice = tuning::choose(&tester)?;
            tester.compare_with_host(&choice.algorithms[0])?;
            if let Some(order) = order::summation_order(&tester, &choice.algorithms[0])? {
                orders.insert(size, order);
            }
            classes.push(choice.class);
            for (bucket, algorithm) in tester.buckets.into_iter().zip(choice.algorithms) {
                self.plans.insert((size, bucket.rows), (bucket.problem, algorithm));
            }
        }

        let digest = |parts: Vec<blake3::Hash>| {
            let bytes: Vec<u8> = parts.iter().flat_map(blake3::Hash::as_bytes).copied().collect();
            blake3::keyed_hash(kernels.digest.as_bytes(), &bytes)
        };
        let orders: Option<Vec<_>> = sizes.iter().map(|size| orders.get(size).copied()).collect();
        let classes: std::result::Result<Vec<_>, _> = classes.into_iter().collect();
        Ok(classes.map(|classes| MatmulBits { shard: digest(classes), orders: orders.map(digest) }))
    }

    /// Queues a matmul. `rows` must be a bucket that was tuned, or 0.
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
            None => Err(DeviceError("a matrix was first loaded after tuning, which is a bug".into())),
        }
    }
}
