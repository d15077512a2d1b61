//! Finds the runs of neighbouring operations that one kernel can do.

use baton_model::Program;
use baton_model::program::{Add, BufferId, Conv, Logits, MatMul, Norm, Op, Rope, WriteKv};

use super::packed::Product;
use crate::arguments::{MAX_CONVS, MAX_PRODUCTS};

/// Whether `norm` normalizes each head separately. Such a norm must run on the kernels for heads, which add in a
/// different order from `add_norm`.
pub(super) fn is_head_norm(program: &Program, norm: &Norm) -> bool {
    program[norm.input].head_size == Some(program[norm.weight].length)
}

/// Operations that `add_norm` does in one launch: a norm that is not over heads, with any addition just before it
/// and any logits just after it.
pub(super) struct NormRun<'a> {
    pub(super) add: Option<&'a Add>,
    pub(super) norm: &'a Norm,
    pub(super) logits: Option<&'a Logits>,
}

impl NormRun<'_> {
    pub(super) fn len(&self) -> usize {
        usize::from(self.add.is_some()) + 1 + usize::from(self.logits.is_some())
    }
}

/// Operations that `rotate` does in one launch: those between the QKV matmul and attention.
pub(super) struct RotateRun<'a> {
    /// The matmul that made the queries, keys and values, if `rotate` is to add its bias.
    pub(super) matmul: Option<&'a MatMul>,
    pub(super) query_norm: Option<&'a Norm>,
    pub(super) key_norm: Option<&'a Norm>,
    pub(super) query_rope: &'a Rope,
    pub(super) sink_rope: Option<&'a Rope>,
    pub(super) key_rope: &'a Rope,
    pub(super) write: &'a WriteKv,
}

impl RotateRun<'_> {
    pub(super) fn len(&self) -> usize {
        let optional = [
            self.matmul.is_some(),
            self.query_norm.is_some(),
            self.key_norm.is_some(),
            self.sink_rope.is_some(),
        ];
        3 + optional.into_iter().filter(|&is_there| is_there).count()
    }

    /// The queries, keys and values that it starts from.
    pub(super) fn inputs(&self) -> [BufferId; 3] {
        let queries = self.query_norm.map_or(self.query_rope.input, |norm| norm.input);
        let keys = self.key_norm.map_or(self.key_rope.input, |norm| norm.input);
        [queries, keys, self.write.values]
    }
}

pub(super) struct Matcher<'a> {
    program: &'a Program,
    readers: Vec<Vec<usize>>,
}

impl<'a> Matcher<'a> {
    pub(super) fn new(program: &'a Program) -> Self {
        Self { program, readers: program.readers() }
    }

    /// The [`NormRun`] that starts at operation `first`, if there is one. Other operations may read its buffers
    /// too, since the sum is always stored and nothing follows the logits.
    pub(super) fn norm_run(&self, first: usize) -> Option<NormRun<'a>> {
        let (add, norm, rest) = match &self.program.ops[first..] {
            [Op::Add(add), Op::Norm(norm), rest @ ..] if norm.input == add.output => (Some(add), norm, rest),
            [Op::Norm(norm), rest @ ..] => (None, norm, rest),
            _ => return None,
        };
        let logits = match rest {
            [Op::Logits(logits)] if logits.input == norm.output => Some(logits),
            _ => None,
        };
        (!is_head_norm(self.program, norm)).then_some(NormRun { add, norm, logits })
    }

    /// The [`RotateRun`] that starts at operation `first`, if there is one.
    pub(super) fn rotate_run(&self, first: usize) -> Option<RotateRun<'a>> {
        let Op::MatMul(matmul @ MatMul { bias: Some(_), .. }) = &self.program.ops[first] else {
            return self.rotate_run_without_bias(first);
        };
        // The kernels for quantized weights add a bias themselves.
        if self.program[matmul.matrix].encoding.is_some() {
            return None;
        }
        let run = RotateRun { matmul: Some(matmul), ..self.rotate_run_without_bias(first + 1)? };
        // `rotate` adds the bias as it reads the outputs, so any other reader would get them without it.
        let is_private = |&output: &BufferId| self.is_read_only_before(output, first + run.len());
        (matmul.outputs == run.inputs() && matmul.outputs.iter().all(is_private)).then_some(run)
    }

    /// The products with quantized matrices, from operation `first` on, that one launch can compute.
    pub(super) fn packed_run(&self, first: usize) -> Option<Vec<Product<'a>>> {
        let products = self.program.ops[first..].iter().map_while(|op| Product::of(self.program, op));
        let leader = products.clone().next()?;
        Some(
            products
                .take_while(|product| product.can_share_launch(self.program, &leader))
                .take(MAX_PRODUCTS)
                .collect(),
        )
    }

    /// The convolutions, from operation `first` on, that one launch can compute: none reads another's output.
    pub(super) fn conv_run(&self, first: usize) -> Option<Vec<&'a Conv>> {
        let mut run: Vec<&Conv> = Vec::new();
        for op in self.program.ops[first..].iter().take(MAX_CONVS) {
            match op {
                Op::Conv(conv) if run.iter().all(|earlier| earlier.output != conv.input) => run.push(conv),
                _ => break,
            }
        }
        (!run.is_empty()).then_some(run)
    }

    fn rotate_run_without_bias(&self, first: usize) -> Option<RotateRun<'a>> {
        let (query_norm, key_norm, rest) = match &self.program.ops[first..] {
            [Op::Norm(queries), Op::Norm(keys), rest @ ..] => (Some(queries), Some(keys), rest),
            rest => (None, None, rest),
        };
        let (query_rope, sink_rope, key_rope, write) = match rest {
            [Op::Rope(queries), Op::Rope(sinks), Op::Rope(keys), Op::WriteKv(write), ..] => {
                (queries, Some(sinks), keys, write)
            }
            [Op::Rope(queries), Op::Rope(keys), Op::WriteKv(write), ..] => (queries, None, keys, write),
            _ => return None,
        };
        let run = RotateRun { matmul: None, query_norm, key_norm, query_rope, sink_rope, key_rope, write };
        (self.suits_the_kernel(&run) && self.stands_alone(&run, first)).then_some(run)
    }

    /// Whether each operation reads the result of the one before it, as the kernel's steps do, and all use the one
    /// rotation and epsilon that the kernel takes.
    fn suits_the_kernel(&self, run: &RotateRun<'_>) -> bool {
        let RotateRun { query_rope, key_rope, write, .. } = run;
        let norms_fit = run.query_norm.zip(run.key_norm).is_none_or(|(queries, keys)| {
            let feeds =
                |norm: &Norm, rope: &Rope| is_head_norm(self.program, norm) && norm.output == rope.input;
            feeds(queries, query_rope) && feeds(keys, key_rope) && queries.epsilon == keys.epsilon
        });
        let sinks_fit = run
            .sink_rope
            .is_none_or(|sinks| sinks.input == query_rope.input && sinks.rotation == query_rope.rotation);
        let pairs = self.program[key_rope.rotation].inverse_frequencies.len();
        let ropes_fit = query_rope.rotation == key_rope.rotation
            && 2 * pairs == self.program[write.layer].head_size
            && self.program[query_rope.input].head_size == Some(2 * pairs)
            && query_rope.last_position.is_none()
            && key_rope.last_position.is_none();
        norms_fit && sinks_fit && ropes_fit && write.keys == key_rope.output
    }

    /// Whether all of the run's inputs are made before it, and no later operation reads a result that the kernel
    /// does not store.
    fn stands_alone(&self, run: &RotateRun<'_>, first: usize) -> bool {
        let end = first + run.len();
        let made: Vec<BufferId> = self.program.ops[first..end].iter().flat_map(Op::outputs).collect();
        let normed = [run.query_norm, run.key_norm].into_iter().flatten().map(|norm| norm.output);
        let mut dropped = normed.chain([run.key_rope.output]);
        run.inputs().iter().all(|input| !made.contains(input))
            && dropped.all(|buffer| self.is_read_only_before(buffer, end))
    }

    fn is_read_only_before(&self, buffer: BufferId, end: usize) -> bool {
        self.readers[buffer.0].iter().all(|&reader| reader < end)
    }
}
