//! Derives each rank's program from that of the whole model.
//!
//! Every matmul is split by its outputs, and its input is gathered first. So each sum is computed by one rank, in the
//! order that a single rank would use, and the number of ranks changes no bit.

use std::collections::{HashMap, HashSet};
use std::mem;
use std::ops::Range;

use super::ops::Operand;
use super::*;
use crate::ModelError;

/// Ranks split a row that has no heads at multiples of this many columns.
const COLUMN_UNIT: usize = 16;

impl Program {
    /// Splits the whole model among `count` ranks. If it cannot, the error lists the counts that work.
    pub fn shards(&self, count: usize) -> Result<Vec<Self>, ModelError> {
        if count == 1 {
            return Ok(vec![self.clone()]);
        }
        if self.splits_into(count) {
            return Ok((0..count).map(|index| ShardBuilder::split(self, Rank { index, count })).collect());
        }
        let Heads { queries, kv } = self.heads().next().expect("the model has attention");
        let counts: Vec<String> =
            (1..=queries).filter(|&count| self.splits_into(count)).map(|count| count.to_string()).collect();
        Err(ModelError::Unsupported(format!(
            "--tensor-parallel is {count}, but this model, with {queries} query heads, {kv} KV heads and {} \
             tokens, splits only among these numbers of ranks: {}",
            self.vocab,
            counts.join(", ")
        )))
    }

    fn splits_into(&self, count: usize) -> bool {
        let divides = |Heads { queries, kv }| {
            queries.is_multiple_of(count) && (kv.is_multiple_of(count) || count.is_multiple_of(kv))
        };
        self.heads().chain(self.recurrent_heads()).all(divides)
            && self.cache.state.shares.is_multiple_of(count)
            && (count - 1) * vocab_stride(self.vocab, count) < self.vocab
    }

    fn heads(&self) -> impl Iterator<Item = Heads> {
        self.ops.iter().filter_map(|op| match op {
            Op::Attend(Attend { queries, layer, .. })
            | Op::AttendLatent(AttendLatent { queries, layer, .. }) => {
                Some(Heads { queries: self[*queries].heads(), kv: self[*layer].kv_heads })
            }
            _ => None,
        })
    }

    /// The value heads of a scan share key heads, just as the query heads of attention share KV heads.
    fn recurrent_heads(&self) -> impl Iterator<Item = Heads> {
        self.ops.iter().filter_map(|op| {
            let Op::Scan(scan) = op else { return None };
            Some(Heads { queries: self[scan.values].heads(), kv: self[scan.keys].width / scan.key_size })
        })
    }
}

/// The numbers of heads in one attention layer.
struct Heads {
    queries: usize,
    kv: usize,
}

/// Rewrites a copy of the whole program into that of one rank.
struct ShardBuilder {
    program: Program,
    /// The buffers of which a rank holds only some columns. Each maps to its whole copy, once that has been gathered.
    split: HashMap<BufferId, Option<BufferId>>,
    /// See [`Program::gates`].
    gates: HashSet<BufferId>,
}

impl ShardBuilder {
    fn split(whole: &Program, rank: Rank) -> Program {
        let mut program = Program { rank, ..whole.clone() };
        let tokens = program.vocab_slice();
        for matrix in program.vocab_matrices() {
            program[matrix].outputs = tokens.len();
            program[matrix].parts[0].rows = tokens.clone();
        }
        for layer in &mut program.cache.layers {
            layer.kv_heads = layer.kv_heads.div_ceil(rank.count);
        }
        program.cache.state.shares /= rank.count;
        program.cache.lay_out_pages();

        let ops = mem::take(&mut program.ops);
        let mut splitter = Self { program, split: HashMap::new(), gates: whole.gates() };
        for op in ops {
            splitter.push(op);
        }
        splitter.program
    }

    fn push(&mut self, mut op: Op) {
        if self.works_on_parts(&op) {
            for output in op.outputs() {
                self.split_buffer(output);
            }
        } else {
            for operand in op.operands() {
                if let Operand::Input(input) = operand {
                    *input = self.whole(*input);
                }
            }
        }
        match &mut op {
            Op::MatMul(matmul) => {
                self.split_product(&matmul.outputs, &[matmul.matrix], matmul.bias.as_slice());
            }
            Op::ExpertMatMul(matmul) => self.split_product(&matmul.outputs, &matmul.matrices, &matmul.biases),
            Op::HeadMatMul(matmul) => self.split_product(&[matmul.output], &[matmul.matrix], &[]),
            Op::Conv(conv) => {
                let columns = self.split_buffer(conv.output);
                self.keep_values(conv.weights, &vec![columns.clone(); CONV_TAPS]);
                if let Some(bias) = conv.bias {
                    self.keep_values(bias, &[columns]);
                }
            }
            Op::Scan(scan) => {
                scan.first_head = self.program.rank.index * self.program[scan.values].heads();
                scan.queries = self.own_key_heads(scan.queries, scan.key_size);
                scan.keys = self.own_key_heads(scan.keys, scan.key_size);
            }
            Op::Slice(slice) if self.program[slice.output].head_size.is_some() => {
                slice.start += self.split_buffer(slice.output).start;
            }
            Op::Attend(Attend { null_logits: Some(logits), .. }) => {
                let Rank { index, count } = self.program.rank;
                let logits = &mut self.program[*logits];
                logits.length /= count;
                logits.parts[0].rows = index * logits.length..(index + 1) * logits.length;
            }
            _ => {}
        }
        self.program.ops.push(op);
    }

    /// Whether a rank can compute its part of the outputs from its parts of the inputs.
    fn works_on_parts(&self, op: &Op) -> bool {
        let inputs_are_split = op.inputs().iter().all(|input| self.split.contains_key(input));
        match op {
            Op::Embed(_) | Op::MatMul(_) | Op::Gather(_) | Op::KeepWanted | Op::Logits(_) => false,
            Op::Slice(_) | Op::Route(_) | Op::ExpertMatMul(_) => false,
            Op::LayerNorm(_) | Op::Feed(_) | Op::Output(_) | Op::Pause => false,
            Op::Scale(Scale { factor: Factor::Columns(_), .. }) => false,
            Op::Scale(Scale { input, factor: Factor::Sigmoid(_), .. }) => self.split.contains_key(input),
            // A rank has all of the latents and of a scan's gates, and the other inputs of these operations are its own
            // heads.
            Op::WriteLatent(_) | Op::Scan(_) => true,
            Op::Activate(_) | Op::Gelu(_) | Op::Add(_) | Op::Scale(_) | Op::Rope(_) => inputs_are_split,
            Op::Combine(combine) => self.split.contains_key(&combine.input),
            Op::Norm(norm) => {
                inputs_are_split
                    && self.program[norm.input].head_size == Some(self.program[norm.weight].length)
            }
            Op::WriteKv(_) | Op::Attend(_) | Op::HeadMatMul(_) | Op::AttendLatent(_) | Op::Conv(_) => {
                assert!(inputs_are_split, "a rank works on its own heads, which must not have been gathered");
                true
            }
        }
    }

    /// Returns a buffer that has all columns of `buffer`, and gathers one if there is none yet.
    fn whole(&mut self, buffer: BufferId) -> BufferId {
        let Some(gathered) = self.split.get_mut(&buffer) else { return buffer };
        *gathered.get_or_insert_with(|| {
            let part = &self.program[buffer];
            let whole =
                Buffer { name: format!("all_{}", part.name), width: part.whole_width, ..part.clone() };
            let output = self.program.add_buffer(whole);
            self.program.ops.push(Op::Gather(Gather { input: buffer, output }));
            output
        })
    }

    /// Returns a buffer with the query or key heads that this rank's value heads read in a scan. If there are fewer key
    /// heads than ranks, a rank has convolved only part of its head, so the rest is gathered.
    fn own_key_heads(&mut self, buffer: BufferId, key_size: usize) -> BufferId {
        let Rank { index, count } = self.program.rank;
        let heads = self.program[buffer].whole_width / key_size;
        if heads.is_multiple_of(count) {
            return buffer;
        }
        let input = self.whole(buffer);
        if heads == 1 {
            return input;
        }
        let output =
            self.program.add_buffer(Buffer::new(format!("own_{}", self.program[buffer].name), key_size));
        self.program.ops.push(Op::Slice(Slice { input, start: index * heads / count * key_size, output }));
        output
    }

    /// Narrows each output to this rank's columns, and the weights to the rows that compute those columns.
    fn split_product(&mut self, outputs: &[BufferId], matrices: &[MatrixId], biases: &[VectorId]) {
        let own_columns = |&output: &BufferId| match self.gates.contains(&output) {
            true => 0..self.program[output].width,
            false => self.split_buffer(output),
        };
        let columns: Vec<Range<usize>> = outputs.iter().map(own_columns).collect();
        let total = columns.iter().map(Range::len).sum();
        for &matrix in matrices {
            self.program[matrix].outputs = total;
            keep_rows(&mut self.program[matrix].parts, &columns);
        }
        for &bias in biases {
            self.keep_values(bias, &columns);
        }
    }

    /// Cuts each part of a vector down to its range of `values`.
    fn keep_values(&mut self, vector: VectorId, values: &[Range<usize>]) {
        self.program[vector].length = values.iter().map(Range::len).sum();
        keep_rows(&mut self.program[vector].parts, values);
    }

    /// Narrows `buffer` to this rank's columns, and returns them. On the last ranks they may reach past the end of the
    /// whole row.
    fn split_buffer(&mut self, buffer: BufferId) -> Range<usize> {
        let Rank { index, count } = self.program.rank;
        let Buffer { whole_width, head_size, .. } = self.program[buffer];
        let unit = head_size.unwrap_or(COLUMN_UNIT);
        let units = whole_width / unit;
        let width = units.div_ceil(count) * unit;
        let start = match head_size {
            // With fewer KV heads than ranks, neighbouring ranks hold the same head.
            Some(_) => index * units / count * unit,
            None => index * width,
        };
        self.program[buffer].width = width;
        self.split.insert(buffer, None);
        start..start + width
    }
}

/// Cuts each part down to its range of `rows`. Rows that lie past the part's end become padding.
fn keep_rows(parts: &mut [TensorPart], rows: &[Range<usize>]) {
    for (part, wanted) in parts.iter_mut().zip(rows) {
        let Range { start, end } = part.rows;
        part.rows = end.min(start + wanted.start)..end.min(start + wanted.end);
        part.padding = wanted.len() - part.rows.len();
    }
}
