//! The interpreter's rotations, its pages and its attention.

use std::ops::Range;

use baton_core::Window;
use baton_engine::{Row, Step};
use baton_model::program::{Attend, AttendLatent, Cache, KvLayer, Rope};
use baton_model::{PAGE_TOKENS, Program};
use baton_quant::KvEncoding;
use candle_core::Device::Cpu;
use candle_core::{Result, Tensor};

use super::{Interpreter, soft_cap, softmax};

/// The interpreter's page pool. Within a layer, each token has its keys and then its values. The pool has one f32 for
/// each element of the cache's encoding, which is more room than a recurrent state needs.
pub(super) struct PagePool {
    pub(super) values: Vec<f32>,
    pub(super) page_length: usize,
}

impl PagePool {
    pub(super) fn new(cache: &Cache, pages: usize) -> Self {
        let page_length =
            cache.page_bytes / cache.layers.first().map_or(1, |layer| layer.encoding.element_bytes());
        Self { values: vec![0.0; pages * page_length], page_length }
    }

    /// `rows` has the keys and values of each token of the step.
    pub(super) fn write(
        &mut self,
        layer: &KvLayer,
        step: &Step,
        rows: &Tensor,
        quantizes: bool,
    ) -> Result<()> {
        let mut rows = rows.to_vec2::<f32>()?;
        if quantizes && layer.encoding == KvEncoding::Int8 {
            rows.iter_mut()
                .flat_map(|row| row.chunks_mut(layer.head_size))
                .for_each(KvEncoding::round_to_int8);
        }
        for row in &step.rows {
            for (input, position) in row.inputs.clone().zip(positions(row)) {
                let place = self.place(layer, step, row, position);
                self.values[place].copy_from_slice(&rows[input as usize]);
            }
        }
        Ok(())
    }

    /// The keys and the values up to the end of `row`, each as [KV head, position, head size].
    fn read(&self, layer: &KvLayer, step: &Step, row: &Row) -> Result<[Tensor; 2]> {
        let all = self.read_rows(layer, step, row)?.reshape(((), 2, layer.kv_heads, layer.head_size))?;
        let all = all.permute((1, 2, 0, 3))?.contiguous()?;
        Ok([all.get(0)?, all.get(1)?])
    }

    /// What was written for each position up to the end of `row`.
    fn read_rows(&self, layer: &KvLayer, step: &Step, row: &Row) -> Result<Tensor> {
        let length = positions(row).end;
        let mut all = Vec::new();
        for position in 0..length {
            all.extend_from_slice(&self.values[self.place(layer, step, row, position)]);
        }
        Tensor::from_vec(all, (length, ()), &Cpu)
    }

    fn place(&self, layer: &KvLayer, step: &Step, row: &Row, position: usize) -> Range<usize> {
        let page = step.pages[row.page_table(layer.group)][position / PAGE_TOKENS];
        let within_page = layer.offset + position % PAGE_TOKENS * layer.token_bytes();
        let start = page.index() * self.page_length + within_page / layer.encoding.element_bytes();
        let second_size = layer.rotated_size.unwrap_or(layer.head_size);
        start..start + layer.kv_heads * (layer.head_size + second_size)
    }
}

pub(super) fn positions(row: &Row) -> Range<usize> {
    row.position as usize..row.position as usize + row.inputs.len()
}

pub(super) fn rotate(program: &Program, rope: &Rope, input: &Tensor, step: &Step) -> Result<Tensor> {
    let rotation = &program[rope.rotation];
    let tokens = step.inputs.len();
    let pairs = rotation.inverse_frequencies.len();
    let last_position = rope.last_position.unwrap_or(usize::MAX);
    let mut of_pairs = Vec::new();
    for (input, position) in step.rows.iter().flat_map(positions).enumerate() {
        of_pairs.extend((0..pairs).map(|pair| {
            match (step.rotary_positions.get(input), rotation.axes.get(pair)) {
                (Some(on_axes), Some(&axis)) => on_axes[usize::from(axis)] as f32,
                _ => position.min(last_position) as f32,
            }
        }));
    }
    let positions = Tensor::from_vec(of_pairs, (tokens, 1, pairs), &Cpu)?;
    let angles = positions.broadcast_mul(&Tensor::new(&rotation.inverse_frequencies[..], &Cpu)?)?;
    let scale = f64::from(rotation.scale);
    let cos = (angles.cos()? * scale)?;
    let sin = (angles.sin()? * scale)?;

    let head_size = program[rope.input].head_size.expect("only heads are rotated");
    let heads = input.reshape((tokens, (), head_size))?;
    let low = heads.narrow(2, 0, pairs)?;
    let high = heads.narrow(2, pairs, pairs)?;
    let rotated_low = (low.broadcast_mul(&cos)? - high.broadcast_mul(&sin)?)?;
    let rotated_high = (high.broadcast_mul(&cos)? + low.broadcast_mul(&sin)?)?;
    let mut parts = vec![rotated_low, rotated_high];
    if 2 * pairs < head_size {
        parts.push(heads.narrow(2, 2 * pairs, head_size - 2 * pairs)?);
    }
    Tensor::cat(&parts, 2)?.reshape(input.shape())
}

impl Interpreter {
    /// Attends one token at a time, and only to the keys that it sees.
    pub(super) fn attend(&self, attend: &Attend, step: &Step) -> Result<Tensor> {
        let layer = &self.program[attend.layer];
        let queries = &self.buffers[&attend.queries];
        let sink_queries = &self.buffers[&attend.sink_queries.unwrap_or(attend.queries)];
        let mut attended = Vec::new();
        for row in &step.rows {
            let [keys, values] = self.pool.read(layer, step, row)?;
            for (input, position) in row.inputs.clone().zip(positions(row)) {
                let end = match step.bidirectional.iter().find(|range| range.contains(&input)) {
                    Some(range) => position + (range.end - input) as usize,
                    None => (position + 1).next_multiple_of(row.block as usize),
                };
                let [sinks, recent] = visible(layer.window, position, end);
                let parts = [(sink_queries, sinks), (queries, recent)];
                let mut scores = Vec::new();
                let mut seen_values = Vec::new();
                for (queries, seen) in parts.into_iter().filter(|(_, seen)| !seen.is_empty()) {
                    let heads =
                        queries.get(input as usize)?.reshape((layer.kv_heads, (), layer.head_size))?;
                    scores.push(heads.matmul(&keys.narrow(1, seen.start, seen.len())?.t()?)?);
                    seen_values.push(values.narrow(1, seen.start, seen.len())?);
                }
                let weights = self.attention_weights(attend, Tensor::cat(&scores, 2)?)?;
                attended.push(weights.matmul(&Tensor::cat(&seen_values, 1)?)?.flatten_all()?);
            }
        }
        Tensor::stack(&attended, 0)
    }

    pub(super) fn attend_latent(&self, attend: &AttendLatent, step: &Step) -> Result<Tensor> {
        let layer = &self.program[attend.layer];
        let shape = (step.inputs.len(), self.program[attend.queries].heads(), ());
        let [plain, rotated] =
            [attend.queries, attend.rotated_queries].map(|id| self.buffers[&id].reshape(shape));
        let queries = Tensor::cat(&[plain?, rotated?], 2)?;
        let mut attended = Vec::new();
        for row in &step.rows {
            let keys = self.pool.read_rows(layer, step, row)?;
            let latents = keys.narrow(1, 0, layer.head_size)?.contiguous()?;
            for (input, position) in row.inputs.clone().zip(positions(row)) {
                let scores = queries.get(input as usize)?.matmul(&keys.narrow(0, 0, position + 1)?.t()?)?;
                let weights = softmax(&(scores / f64::from(attend.score_divisor))?)?;
                attended.push(weights.matmul(&latents.narrow(0, 0, position + 1)?)?.flatten_all()?);
            }
        }
        Tensor::stack(&attended, 0)
    }

    /// The softmax of one token's scores, which are laid out as [KV head, query head within it, key].
    fn attention_weights(&self, attend: &Attend, scores: Tensor) -> Result<Tensor> {
        let scores = soft_cap((scores / f64::from(attend.score_divisor))?, attend.soft_cap)?;
        let Some(null_logits) = attend.null_logits else { return softmax(&scores) };
        let (kv_heads, group, keys) = scores.dims3()?;
        let null_logits = self.vectors[&null_logits].reshape((kv_heads, group, 1))?;
        softmax(&Tensor::cat(&[scores, null_logits], 2)?)?.narrow(2, 0, keys)?.contiguous()
    }
}

/// The positions of the attention sinks, and those of the other keys, that the token at `position` sees. It sees
/// nothing from `end` on.
fn visible(window: Option<Window>, position: usize, end: usize) -> [Range<usize>; 2] {
    let Window { size, sinks } = window.unwrap_or(Window { size: end, sinks: 0 });
    let sinks = sinks.min(end);
    [0..sinks, (position + 1).saturating_sub(size).max(sinks)..end]
}
