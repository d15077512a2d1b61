//! Derives *probes*: one-layer programs with which a device checks its kernels before it serves a model.

use std::collections::HashMap;
use std::slice;

use baton_core::Window;

use super::ops::Operand;
use super::*;

const NARROW_VOCAB: usize = 301;
const NARROW_HIDDEN: usize = 64;
/// The width, in a narrow probe, of a buffer that has neither heads nor the hidden size.
const NARROW_COLUMNS: usize = 48;
const NARROW_KV_HEADS: usize = 2;
/// The most value heads that share a key head in a scan.
const NARROW_SCAN_GROUP: usize = 4;
/// Enough heads to fill more than one tile of a GPU's latent attention.
const NARROW_LATENT_HEADS: usize = 20;
/// A probe's windows are cut to this, so that they slide within its short sequence. Neither the sinks nor the
/// window ends at the edge of a page.
const LONGEST_WINDOW: Window = Window { size: 37, sinks: 3 };

/// The highest LoRA rank of the adapter that a probe has room for.
pub const PROBE_ADAPTER_RANK: usize = 48;

/// How wide a probe is. Its heads always have the model's size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProbeWidths {
    /// The model's widths, with this rank's number of heads.
    Real,
    /// Narrow enough to check in a moment.
    Narrow,
}

impl Program {
    /// One probe for each kind of layer in this program. A probe has the embedding, that layer and the logits. It runs
    /// on a single rank, and the caller makes up its weights.
    ///
    /// If this program has adapter slots, each probe comes a second time with one slot, which fits an adapter of LoRA
    /// rank [`PROBE_ADAPTER_RANK`] on every target.
    pub fn probes(&self, widths: ProbeWidths) -> Vec<Self> {
        let mut probes = self.layer_probes(widths);
        if self.adapter_slots.count > 0 {
            let with_slot = |probe: &Self| {
                let bytes = TargetShape::bytes(probe.adapter_targets(), PROBE_ADAPTER_RANK);
                Self { adapter_slots: AdapterSlots { count: 1, bytes }, ..probe.clone() }
            };
            probes.extend(probes.iter().map(with_slot).collect::<Vec<_>>());
        }
        probes
    }

    fn layer_probes(&self, widths: ProbeWidths) -> Vec<Self> {
        if !self.has_logits() {
            return vec![self.encoder_probe(widths)];
        }
        let ends_layer = |op: &Op| op.outputs().iter().any(|output| self.layer_bounds.contains(output));
        let sections: Vec<&[Op]> = self.ops.split_inclusive(ends_layer).collect();
        let [embedding, layers @ .., logits] = &sections[..] else {
            unreachable!("the layers lie between an embedding and the logits")
        };
        let producers = self.producers();
        let mut probes = Vec::new();
        for (layer, bounds) in layers.iter().zip(self.layer_bounds.windows(2)) {
            // A layer that reads another's keys and values cannot run alone, and has no kernels of its own.
            let attends = layer.iter().any(|op| matches!(op, Op::Attend(_)));
            let writes_kv = layer.iter().any(|op| matches!(op, Op::WriteKv(_)));
            if attends && !writes_kv {
                continue;
            }
            let mut copier = ProbeBuilder::new(self, &producers, widths, self.head_ratio(layer, widths));
            copier.plan_widths(layer);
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

    /// A probe of the first layer of an encoder. An encoder has no logits and may have no embedding, so the probe gets
    /// made-up ones, and adds features to the embedding.
    fn encoder_probe(&self, widths: ProbeWidths) -> Self {
        let before = self.layer_bounds[0];
        let after = self.layer_bounds[1];
        let end_of = |bound: BufferId| {
            self.ops.iter().position(|op| op.outputs().contains(&bound)).map_or(0, |at| at + 1)
        };
        let layer = &self.ops[end_of(before)..end_of(after)];
        let model = Self { vocab: NARROW_VOCAB, hidden: self[before].whole_width, ..self.clone() };
        let producers = self.producers();
        let mut copier = ProbeBuilder::new(&model, &producers, widths, self.head_ratio(layer, widths));
        copier.plan_widths(layer);

        let Self { vocab, hidden, .. } = copier.probe;
        let table = MatrixId(0);
        let [embedding, fed, entering, normed] = ["embedding", "fed", "embedding norm", "norm"]
            .map(|name| copier.probe.add_buffer(Buffer::new(name, hidden)));
        let vector = Vector { length: hidden, parts: Vec::new(), adjustment: Adjustment::NONE };
        let [weight, bias, last_weight] = [(); 3].map(|()| copier.probe.add_vector(vector.clone()));
        copier.probe.matrices.push(Matrix { outputs: vocab, inputs: hidden, ..Matrix::default() });
        copier.probe.ops.push(Op::Embed(Embed { table, output: embedding }));
        copier.probe.ops.push(Op::Feed(Feed { base: FeedBase::Added(embedding), start: 0, output: fed }));
        // BERT's layers have no norm before attention, and without one, large inputs would make attention too sharp to
        // check.
        copier.probe.ops.push(Op::LayerNorm(LayerNorm {
            input: fed,
            weight,
            bias,
            epsilon: 1e-6,
            output: entering,
        }));
        copier.buffers.insert(before, entering);
        copier.join(before, before);
        copier.copy_ops(layer);
        copier.join(after, after);
        copier.probe.ops.push(Op::Norm(Norm {
            input: copier.buffers[&after],
            weight: last_weight,
            epsilon: 1e-6,
            output: normed,
        }));
        copier.probe.ops.push(Op::Logits(Logits {
            input: normed,
            head: table,
            divisor: 1.0,
            soft_cap: None,
        }));
        copier.finish()
    }

    /// The operation that writes each buffer.
    fn producers(&self) -> HashMap<BufferId, &Op> {
        self.ops.iter().flat_map(|op| op.outputs().into_iter().map(move |output| (output, op))).collect()
    }

    fn head_ratio(&self, layer: &[Op], widths: ProbeWidths) -> HeadRatio {
        let of_op = |op: &Op| match op {
            Op::WriteKv(write) => {
                let model = self[write.layer].kv_heads;
                Some(HeadRatio { model, probe: model.min(NARROW_KV_HEADS) })
            }
            Op::AttendLatent(attend) => {
                let model = self[attend.queries].heads();
                Some(HeadRatio { model, probe: model.min(NARROW_LATENT_HEADS) })
            }
            Op::Scan(scan) => {
                let model = self[scan.values].heads();
                let key_heads = self[scan.keys].width / scan.key_size;
                let probe = key_heads.min(NARROW_KV_HEADS) * (model / key_heads).min(NARROW_SCAN_GROUP);
                Some(HeadRatio { model, probe })
            }
            _ => None,
        };
        let narrow = layer.iter().find_map(of_op).filter(|_| widths == ProbeWidths::Narrow);
        narrow.unwrap_or(HeadRatio { model: 1, probe: 1 })
    }

    fn fit_product(
        &mut self,
        input: BufferId,
        outputs: &[BufferId],
        matrices: &[MatrixId],
        biases: &[VectorId],
    ) {
        let inputs = self[input].width;
        let outputs = outputs.iter().map(|&output| self[output].width).sum();
        for &matrix in matrices {
            self[matrix].outputs = outputs;
            self[matrix].inputs = inputs;
        }
        for &bias in biases {
            self[bias].length = outputs;
        }
    }
}

/// A probe has `probe` heads for every `model` heads of the model.
#[derive(Clone, Copy)]
struct HeadRatio {
    model: usize,
    probe: usize,
}

/// Copies operations from a model's program into a probe, with all that they refer to.
struct ProbeBuilder<'a> {
    model: &'a Program,
    /// The operation that writes each of the model's buffers.
    producers: &'a HashMap<BufferId, &'a Op>,
    widths: ProbeWidths,
    head_ratio: HeadRatio,
    /// The widths that some of the model's buffers must have in the probe, instead of [`Self::usual_width`].
    planned_widths: HashMap<BufferId, usize>,
    probe: Program,
    /// For each buffer of the model that has been copied, its copy in the probe.
    buffers: HashMap<BufferId, BufferId>,
    kv_layers: HashMap<KvLayerId, KvLayerId>,
}

impl<'a> ProbeBuilder<'a> {
    fn new(
        model: &'a Program,
        producers: &'a HashMap<BufferId, &'a Op>,
        widths: ProbeWidths,
        head_ratio: HeadRatio,
    ) -> Self {
        let mut probe = match widths {
            ProbeWidths::Real => Program::empty(model.vocab, model.hidden, model.context),
            ProbeWidths::Narrow => Program::empty(NARROW_VOCAB, NARROW_HIDDEN, model.context),
        };
        probe.rotations.clone_from(&model.rotations);
        probe.longest_bidirectional = model.longest_bidirectional;
        Self {
            model,
            producers,
            widths,
            head_ratio,
            planned_widths: HashMap::new(),
            probe,
            buffers: HashMap::new(),
            kv_layers: HashMap::new(),
        }
    }

    /// Notes the buffers that cannot have the usual width. Gates and latents keep the model's widths, and the input of
    /// a slice gets only the columns that the slice takes.
    fn plan_widths(&mut self, ops: &[Op]) {
        self.planned_widths.extend(self.model.gates().into_iter().map(|id| (id, self.model[id].width)));
        for op in ops {
            match op {
                Op::Route(route) => {
                    self.planned_widths.insert(route.choices, self.model[route.choices].width);
                }
                Op::WriteLatent(write) => {
                    for id in [write.latents, write.rotated_keys] {
                        self.plan_width_back_to_weights(id, self.model[id].width);
                    }
                }
                Op::Scan(scan) => {
                    let width = match self.widths {
                        ProbeWidths::Real => self.model[scan.keys].width,
                        ProbeWidths::Narrow => {
                            self.model[scan.keys].width.min(NARROW_KV_HEADS * scan.key_size)
                        }
                    };
                    self.plan_width_back_to_weights(scan.queries, width);
                    self.plan_width_back_to_weights(scan.keys, width);
                }
                Op::Slice(slice) => {
                    self.plan_width_back_to_weights(slice.input, self.usual_width(slice.output))
                }
                _ => {}
            }
        }
    }

    /// Sets the width of `buffer`, and of the buffers that it is computed from, back to the nearest matmul.
    fn plan_width_back_to_weights(&mut self, buffer: BufferId, width: usize) {
        self.planned_widths.insert(buffer, width);
        let producer = self.producers[&buffer];
        if !matches!(producer, Op::MatMul(_)) {
            for input in producer.inputs() {
                self.plan_width_back_to_weights(input, width);
            }
        }
    }

    /// Makes the operations that read the residual `after` read the residual `before`, skipping the layers between.
    fn join(&mut self, before: BufferId, after: BufferId) {
        let residual = self.buffers[&before];
        self.buffers.insert(after, residual);
        self.probe.layer_bounds.push(residual);
    }

    fn copy_ops(&mut self, ops: &[Op]) {
        for op in ops {
            // A layer may read a buffer that an earlier layer computed for all layers, so that operation is copied too.
            for input in op.inputs() {
                if !self.buffers.contains_key(&input) {
                    self.copy_ops(slice::from_ref(self.producers[&input]));
                }
            }
            match op {
                Op::Gather(Gather { input, output }) => {
                    self.buffers.insert(*output, self.buffers[input]);
                }
                Op::KeepWanted | Op::Pause => {}
                // The head shares the embedding's matrix if their encodings allow it, since those are by far the
                // largest weights to make up.
                Op::Logits(logits) if self.model[logits.head].encoding == self.probe.matrices[0].encoding => {
                    let input = self.buffers[&logits.input];
                    self.probe.ops.push(Op::Logits(Logits { input, head: MatrixId(0), ..logits.clone() }));
                }
                _ => self.copy_op(op),
            }
        }
    }

    fn copy_op(&mut self, original: &Op) {
        // A probe has no gathers, so a row that the model normalizes whole may have only this rank's heads here.
        if let Op::Norm(Norm { input, output, .. }) | Op::Scale(Scale { input, output, .. }) = original {
            self.planned_widths.insert(*output, self.probe[self.buffers[input]].width);
        }
        let mut op = original.clone();
        for operand in op.operands() {
            match operand {
                Operand::Input(id) => *id = self.buffers[id],
                Operand::Output(id) => *id = self.copy_buffer(*id),
                Operand::Matrix(id) => *id = self.new_matrix(*id),
                Operand::Vector(id) => *id = self.copy_vector(*id),
                Operand::KvLayer(id) => *id = self.copy_kv_layer(*id),
                Operand::StateLayer(id) => *id = self.probe.add_state_layer(),
            }
        }
        self.fit_to_buffers(&mut op, original);
        self.probe.ops.push(op);
    }

    fn usual_width(&self, id: BufferId) -> usize {
        let original = &self.model[id];
        match (original.head_size, self.widths) {
            (Some(_), _) => self.heads(original.width),
            (None, ProbeWidths::Real) => original.whole_width,
            (None, ProbeWidths::Narrow) if original.whole_width == self.model.hidden => NARROW_HIDDEN,
            (None, ProbeWidths::Narrow) => NARROW_COLUMNS,
        }
    }

    fn copy_buffer(&mut self, id: BufferId) -> BufferId {
        let width = self.planned_widths.get(&id).copied().unwrap_or_else(|| self.usual_width(id));
        let copy = self.probe.add_buffer(Buffer { width, whole_width: width, ..self.model[id].clone() });
        self.buffers.insert(id, copy);
        copy
    }

    /// Scales a number of heads, or of their columns, from the model to the probe.
    fn heads(&self, count: usize) -> usize {
        count / self.head_ratio.model * self.head_ratio.probe
    }

    /// Adds a matrix with no size yet. [`Self::fit_to_buffers`] sets that.
    fn new_matrix(&mut self, original: MatrixId) -> MatrixId {
        self.probe.matrices.push(Matrix { encoding: self.model[original].encoding, ..Matrix::default() });
        MatrixId(self.probe.matrices.len() - 1)
    }

    fn copy_vector(&mut self, id: VectorId) -> VectorId {
        self.probe.add_vector(Vector {
            length: self.model[id].length,
            parts: Vec::new(),
            adjustment: Adjustment::NONE,
        })
    }

    fn copy_kv_layer(&mut self, id: KvLayerId) -> KvLayerId {
        let original = self.model[id];
        let shorten = |Window { size, sinks }| Window {
            size: size.min(LONGEST_WINDOW.size),
            sinks: sinks.min(LONGEST_WINDOW.sinks),
        };
        let copy = KvLayer {
            kv_heads: if original.rotated_size.is_some() { 1 } else { self.heads(original.kv_heads) },
            window: original.window.map(shorten),
            ..original
        };
        *self.kv_layers.entry(id).or_insert_with(|| {
            self.probe.cache.layers.push(copy);
            KvLayerId(self.probe.cache.layers.len() - 1)
        })
    }

    /// Gives a copied operation and its weights the sizes that its buffers now have.
    fn fit_to_buffers(&mut self, op: &mut Op, original: &Op) {
        let model = self.model;
        let norms_runs =
            matches!(original, Op::Norm(norm) if model[norm.weight].length < model[norm.input].whole_width);
        let probe = &mut self.probe;
        match op {
            Op::Embed(embed) => {
                probe[embed.table].outputs = probe.vocab;
                probe[embed.table].inputs = probe[embed.output].width;
            }
            Op::Logits(logits) => {
                probe[logits.head].outputs = probe.vocab;
                probe[logits.head].inputs = probe[logits.input].width;
            }
            Op::MatMul(matmul) => {
                probe.fit_product(matmul.input, &matmul.outputs, &[matmul.matrix], matmul.bias.as_slice())
            }
            Op::ExpertMatMul(matmul) => {
                probe.fit_product(matmul.input, &matmul.outputs, &matmul.matrices, &matmul.biases)
            }
            Op::HeadMatMul(matmul) => {
                probe[matmul.matrix].outputs = probe[matmul.output].width;
                probe[matmul.matrix].inputs = probe[matmul.input].width / probe[matmul.input].heads();
            }
            Op::Conv(conv) => {
                probe[conv.weights].length = CONV_TAPS * probe[conv.input].width;
                if let Some(bias) = conv.bias {
                    probe[bias].length = probe[conv.input].width;
                }
            }
            Op::Scale(Scale { input, factor: Factor::Columns(weights), .. }) => {
                probe[*weights].length = probe[*input].width;
            }
            Op::Norm(norm)
                if !norms_runs || !probe[norm.input].width.is_multiple_of(probe[norm.weight].length) =>
            {
                probe[norm.weight].length = probe[norm.input].width;
            }
            Op::Attend(Attend { null_logits: Some(logits), queries, layer, .. }) => {
                probe[*logits].length = probe[*queries].width / probe[*layer].head_size;
            }
            Op::LayerNorm(norm) => {
                probe[norm.weight].length = probe[norm.input].width;
                probe[norm.bias].length = probe[norm.input].width;
            }
            Op::Feed(feed) => feed.start = feed.start.min(probe.hidden),
            Op::Slice(slice) => slice.start = 0,
            _ => {}
        }
    }

    fn finish(self) -> Program {
        let mut probe = self.probe;
        let window = probe.cache.layers.iter().find_map(|layer| layer.window);
        for op in &mut probe.ops {
            if let Op::Rope(Rope { last_position: last_position @ Some(_), .. }) = op {
                *last_position = window.map(|window| window.sinks + window.size - 1);
            }
        }
        probe.insert_keep_wanted();
        probe.lay_out_cache();
        probe
    }
}
