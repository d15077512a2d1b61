//! Each kernel's arithmetic, written the obvious way in f32. Activations are one row for each token.

use baton_model::{HostMatrix, Shape, Window};
use half::bf16;
use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;

/// A weight with one row for each output.
pub(super) struct Matrix {
    pub(super) values: Vec<bf16>,
    pub(super) inputs: usize,
}

impl Matrix {
    pub(super) fn as_host(&self) -> HostMatrix<'_> {
        HostMatrix { outputs: self.values.len() / self.inputs, inputs: self.inputs, values: &self.values }
    }

    pub(super) fn row(&self, output: usize) -> Vec<f32> {
        self.values[output * self.inputs..][..self.inputs].to_f32_vec()
    }

    pub(super) fn multiply(&self, rows: &[f32]) -> Vec<f32> {
        let column = |output| {
            let weights = self.row(output);
            rows.chunks(self.inputs).map(|row| dot(row, &weights)).collect()
        };
        let columns: Vec<Vec<f32>> = (0..self.as_host().outputs).into_par_iter().map(column).collect();
        (0..rows.len() / self.inputs).flat_map(|row| columns.iter().map(move |column| column[row])).collect()
    }
}

/// Where a token lies in its step, whose rows all start at position 0.
#[derive(Clone, Copy)]
pub(super) struct Place {
    /// The index of its row's first token.
    pub(super) row_start: usize,
    pub(super) position: usize,
    pub(super) block: usize,
}

/// What is applied to the QKV product before attention.
pub(super) struct HeadWeights {
    pub(super) bias: Vec<f32>,
    pub(super) query_norm: Vec<f32>,
    pub(super) key_norm: Vec<f32>,
}

/// Every width is a multiple of 16, and that many separate sums let the compiler use vectors.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let mut sums = [0.0; 16];
    for (a, b) in a.as_chunks::<16>().0.iter().zip(b.as_chunks::<16>().0) {
        for lane in 0..16 {
            sums[lane] += a[lane] * b[lane];
        }
    }
    sums.iter().sum()
}

pub(super) fn add(a: &[f32], b: &[f32]) -> Vec<f32> {
    a.iter().zip(b).map(|(a, b)| a + b).collect()
}

pub(super) fn rms_norm(rows: &[f32], weights: &[f32], epsilon: f32) -> Vec<f32> {
    let mut normed = Vec::new();
    for row in rows.chunks(weights.len()) {
        let scale = 1.0 / (dot(row, row) / row.len() as f32 + epsilon).sqrt();
        normed.extend(row.iter().zip(weights).map(|(value, weight)| value * scale * weight));
    }
    normed
}

pub(super) fn silu_multiply(rows: &[f32], intermediate: usize) -> Vec<f32> {
    let pairs = rows.chunks(2 * intermediate).flat_map(|row| row.iter().zip(&row[intermediate..]));
    pairs.map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up).collect()
}

/// Adds the bias, and norms and rotates the query and key heads of each token for its position.
pub(super) fn rotate(
    shape: &Shape,
    qkv: &[f32],
    weights: &HeadWeights,
    positions: impl Iterator<Item = usize>,
) -> Vec<f32> {
    let mut rotated = Vec::new();
    for (row, position) in qkv.chunks(weights.bias.len()).zip(positions) {
        for (index, head) in add(row, &weights.bias).chunks(shape.head_size).enumerate() {
            if index >= shape.heads + shape.kv_heads {
                rotated.extend(head);
                continue;
            }
            let norm = if index < shape.heads { &weights.query_norm } else { &weights.key_norm };
            let mut head = rms_norm(head, norm, shape.norm_epsilon);
            let (lows, highs) = head.split_at_mut(shape.head_size / 2);
            for ((low, high), frequency) in lows.iter_mut().zip(highs).zip(&shape.rope.inverse_frequencies) {
                let (sine, cosine) = (position as f32 * frequency).sin_cos();
                (*low, *high) = (*low * cosine - *high * sine, *high * cosine + *low * sine);
            }
            rotated.extend(head.iter().map(|value| value * shape.rope.scale));
        }
    }
    rotated
}

/// Attention over what [`rotate`] gave. Sinks meet the queries of `for_sinks` instead.
pub(super) fn attend(
    shape: &Shape,
    window: Window,
    places: &[Place],
    rotated: &[f32],
    for_sinks: &[f32],
) -> Vec<f32> {
    let Shape { heads, kv_heads, head_size, .. } = *shape;
    let offset = |token: usize, head: usize| (token * (heads + 2 * kv_heads) + head) * head_size;
    let attend_head = |token: usize, head: usize| {
        let Place { row_start, position, block } = places[token];
        let key_head = heads + head / (heads / kv_heads);
        let seen = (0..(position / block + 1) * block)
            .filter(|&key| key < window.sinks || key + window.span > position);
        let score = |key: usize| {
            let queries = if key < window.sinks { for_sinks } else { rotated };
            let query = &queries[offset(token, head)..][..head_size];
            dot(query, &rotated[offset(row_start + key, key_head)..][..head_size]) / (head_size as f32).sqrt()
        };
        let scores: Vec<f32> = seen.clone().map(score).collect();
        let top = scores.iter().copied().fold(f32::MIN, f32::max);
        let total: f32 = scores.iter().map(|score| (score - top).exp()).sum();
        let mut attended = vec![0.0; head_size];
        for (key, score) in seen.zip(scores) {
            let weight = (score - top).exp() / total;
            let values = &rotated[offset(row_start + key, key_head + kv_heads)..];
            attended.iter_mut().zip(values).for_each(|(sum, value)| *sum += weight * value);
        }
        attended
    };
    let all = (0..places.len() * heads).into_par_iter();
    all.flat_map_iter(|index| attend_head(index / heads, index % heads)).collect()
}
