//! Derives the small programs with which a device checks its kernels before it serves a model.

use std::collections::HashMap;

use baton_core::Window;

use super::ops::Operand;
use super::*;

const NARROW_VOCAB: usize = 301;
const NARROW_HIDDEN: usize = 64;
/// The width of any other buffer that has no heads.
const NARROW_COLUMNS: usize = 48;
const NARROW_KV_HEADS: usize = 2;
/// Short enough to slide in a probe's sequence. Neither part ends at the edge of a page.
const LONGEST_WINDOW: Window = Window { span: 37, sinks: 3 };

/// How wide a probe is. Its heads always have the model's size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProbeWidths {
    /// Those of the model, with this rank's heads.
    Real,
    /// Narrow enough to check in a moment.
    Narrow,
}

impl Program {
    /// A program for each kind of layer in this one: the embedding, that layer alone, and the logits.
    /// Each runs on a single rank, and its weights are for the caller to make up.
    pub fn probes(&self, widths: ProbeWidths) -> Vec<Self> {
        let ends_layer = |op: &Op| op.outputs().iter().any(|output| self.layer_bounds.contains(output));
        let sections: Vec<&[Op]> = self.ops.split_inclusive(ends_layer).collect();
        let [embedding, layers @ .., logits] = &sections[..] else {
            unreachable!("the layers lie between an embedding and the logits")
        };
        let mut probes = Vec::new();
        for (layer, bounds) in layers.iter().zip(self.layer_bounds.windows(2)) {
            let mut copier = Copier::new(self, widths);
            copier.copy_ops(embedding);
            copier.join(self.layer_bounds[0], bounds[0]);
            copier.copy_ops(layer);
            copier.join(bounds[1], self.layer_bounds[self.layers()]);
            copier.copy_ops(logits);
            let probe = copier.finish();
            if !probes.contains(&probe) {
                probes.push(probe);
            }
        }
        probes
    }
}

/// Copies operations from a model's program into a probe, with all that they refer to.
struct Copier<'a> {
    model: &'a Program,
    widths: ProbeWidths,
    probe: Program,
    /// A narrow probe has [`NARROW_KV_HEADS`] heads for each this many of the model's.
    kv_heads: usize,
    vocab_matrices: Vec<MatrixId>,
    buffers: HashMap<BufferId, BufferId>,
    matrices: HashMap<MatrixId, MatrixId>,
    kv_layers: HashMap<KvLayerId, KvLayerId>,
}

impl<'a> Copier<'a> {
    fn new(model: &'a Program, widths: ProbeWidths) -> Self {
        let mut probe = match widths {
            ProbeWidths::Real => Program::empty(model.vocab, model.hidden, model.context),
            ProbeWidths::Narrow => Program::empty(NARROW_VOCAB, NARROW_HIDDEN, model.context),
        };
        probe.rotations.clone_from(&model.rotations);
        let (buffers, matrices, kv_layers) = Default::default();
        Self {
            model,
            widths,
            probe,
            kv_heads: 1,
            vocab_matrices: model.vocab_matrices(),
            buffers,
            matrices,
            kv_layers,
        }
    }

    /// Makes the operations that read the residual `after` read the residual `before`, skipping the layers between.
    fn join(&mut self, before: BufferId, after: BufferId) {
        let residual = self.buffers[&before];
        self.buffers.insert(after, residual);
        self.probe.layer_bounds.push(residual);
    }

    fn copy_ops(&mut self, ops: &[Op]) {
        let kv_heads = |op: &Op| {
            if let Op::Attend(attend) = op { Some(self.model[attend.layer].kv_heads) } else { None }
        };
        self.kv_heads = ops.iter().find_map(kv_heads).unwrap_or(1);
        for op in ops {
            match op {
                Op::Gather(Gather { input, output }) => {
                    self.buffers.insert(*output, self.buffers[input]);
                }
                Op::KeepWanted => {}
                _ => self.copy_op(op),
            }
        }
    }

    fn copy_op(&mut self, original: &Op) {
        let mut op = original.clone();
        for operand in op.operands() {
            match operand {
                Operand::Input(id) => *id = self.buffers[id],
                Operand::Output(id) => *id = self.copy_buffer(*id),
                Operand::Matrix(id) => *id = self.copy_matrix(*id),
                Operand::Vector(id) => *id = self.copy_vector(*id),
                Operand::KvLayer(id) => *id = self.copy_kv_layer(*id),
            }
        }
        self.fit_weights(&op);
        self.probe.ops.push(op);
    }

    fn copy_buffer(&mut self, id: BufferId) -> BufferId {
        let original = &self.model[id];
        let width = match (original.head_size, self.widths) {
            (Some(_), _) => self.heads(original.width),
            (None, ProbeWidths::Real) => original.whole_width,
            (None, ProbeWidths::Narrow) if original.whole_width == self.model.hidden => NARROW_HIDDEN,
            (None, ProbeWidths::Narrow) => NARROW_COLUMNS,
        };
        let copy = self.probe.add_buffer(Buffer { width, whole_width: width, ..original.clone() });
        self.buffers.insert(id, copy);
        copy
    }

    /// The probe's number of heads, or of their columns, for the model's.
    fn heads(&self, count: usize) -> usize {
        match self.widths {
            ProbeWidths::Real => count,
            ProbeWidths::Narrow => count / self.kv_heads * self.kv_heads.min(NARROW_KV_HEADS),
        }
    }

    fn copy_matrix(&mut self, id: MatrixId) -> MatrixId {
        // The head is tied to the embedding, since these are by far the largest weights to make up.
        let id = if self.vocab_matrices.contains(&id) { self.vocab_matrices[0] } else { id };
        *self.matrices.entry(id).or_insert_with(|| {
            // This is the size of the embedding and the head. `fit_weights` corrects that of any other.
            let (outputs, inputs) = (self.probe.vocab, self.probe.hidden);
            self.probe.matrices.push(Matrix { outputs, inputs, parts: Vec::new() });
            MatrixId(self.probe.matrices.len() - 1)
        })
    }

    fn copy_vector(&mut self, id: VectorId) -> VectorId {
        self.probe.vectors.push(Vector { length: self.model[id].length, parts: Vec::new() });
        VectorId(self.probe.vectors.len() - 1)
    }

    fn copy_kv_layer(&mut self, id: KvLayerId) -> KvLayerId {
        let original = self.model[id];
        let shorten = |Window { span, sinks }| Window {
            span: span.min(LONGEST_WINDOW.span),
            sinks: sinks.min(LONGEST_WINDOW.sinks),
        };
        let copy = KvLayer {
            kv_heads: self.heads(original.kv_heads),
            window: original.window.map(shorten),
            ..original
        };
        *self.kv_layers.entry(id).or_insert_with(|| {
            self.probe.cache.layers.push(copy);
            KvLayerId(self.probe.cache.layers.len() - 1)
        })
    }

    /// Gives the weights of a copied operation the sizes that its buffers now have.
    fn fit_weights(&mut self, op: &Op) {
        let probe = &mut self.probe;
        match op {
            Op::MatMul(matmul) => {
                let outputs = matmul.outputs.iter().map(|&output| probe[output].width).sum();
                probe[matmul.matrix].outputs = outputs;
                probe[matmul.matrix].inputs = probe[matmul.input].width;
                if let Some(bias) = matmul.bias {
                    probe[bias].length = outputs;
                }
            }
            Op::Norm(norm) if probe[norm.input].head_size != Some(probe[norm.weight].length) => {
                probe[norm.weight].length = probe[norm.input].width;
            }
            _ => {}
        }
    }

    fn finish(self) -> Program {
        let mut probe = self.probe;
        let window = probe.cache.layers.iter().find_map(|layer| layer.window);
        for op in &mut probe.ops {
            if let Op::Rope(Rope { last_position: last_position @ Some(_), .. }) = op {
                *last_position = window.map(|window| window.sinks + window.span - 1);
            }
        }
        probe.insert_keep_wanted();
        probe.cache = Cache::group(probe.cache.layers);
        probe
    }
}
