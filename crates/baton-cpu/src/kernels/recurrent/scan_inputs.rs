//! The part of a scan that needs no state. It is done once for each token and head, before any tile reads it.

use std::f32::consts::LOG2_E;

use baton_model::Program;
use baton_model::program::{Op, Scan};

use super::DENORMAL_GUARD;
use crate::CpuError;
use crate::kernels::Threads;
use crate::kernels::activations::{bounded_power, softplus, times_sigmoid};
use crate::kernels::norm::sum_of_squares;
use crate::kernels::rows::{Rows, for_rows};
use crate::lanes::{LANES, Lanes, Line, lines, lines_mut};
use crate::memory::{Buffer, SharedSlice};

/// The operands of a [`Scan`] other than its values. The fields are documented there.
pub(crate) struct ScanInputs<'a> {
    pub(crate) queries: Rows<'a>,
    pub(crate) keys: Rows<'a>,
    pub(crate) key_size: usize,
    pub(crate) time_steps: Rows<'a>,
    pub(crate) time_bias: &'a [f32],
    pub(crate) log_rates: &'a [f32],
    pub(crate) rule: ScanRule<'a>,
}

/// A [`Rule`](baton_model::program::Rule), with its operands.
#[derive(Clone, Copy)]
pub(crate) enum ScanRule<'a> {
    Delta { strengths: Rows<'a> },
    Mamba { skips: &'a [f32], least_step: f32, most_step: f32 },
}

/// Holds one scan's [`Prepared`] inputs at a time.
pub(crate) struct ScanSpace(Buffer);

impl ScanSpace {
    pub(crate) fn new(words: usize) -> Result<Self, CpuError> {
        Ok(Self(Buffer::new(words)?))
    }

    /// The most words that any scan of `program` needs for a token.
    pub(crate) fn token_words(program: &Program) -> usize {
        let words = |op: &Op| match op {
            Op::Scan(scan) => 2 * (program[scan.keys].width + program[scan.time_steps].width),
            _ => 0,
        };
        program.ops.iter().map(words).max().unwrap_or(0)
    }
}

/// What the tiles of a scan read of each token.
pub(super) struct Prepared<'a> {
    /// The scaled queries, ordered by head and then by token, as a tile reads them. `keys` has the same order.
    queries: &'a [f32],
    keys: &'a [f32],
    key_size: usize,
    tokens: usize,
    /// Each token's decay, with a column for each head of the whole model.
    pub(super) decays: Rows<'a>,
    /// What multiplies a head's update: the sigmoid of its strength, or in Mamba its time step.
    pub(super) gains: Rows<'a>,
}

impl Prepared<'_> {
    #[inline(always)]
    pub(super) fn query(&self, key_head: usize, token: usize) -> &[Line] {
        lines(&self.queries[(key_head * self.tokens + token) * self.key_size..][..self.key_size])
    }

    #[inline(always)]
    pub(super) fn key(&self, key_head: usize, token: usize) -> &[Line] {
        lines(&self.keys[(key_head * self.tokens + token) * self.key_size..][..self.key_size])
    }
}

impl ScanInputs<'_> {
    pub(super) fn prepare<'a, L: Lanes>(
        &self,
        lanes: L,
        threads: &mut Threads,
        space: &'a mut ScanSpace,
    ) -> Prepared<'a> {
        let tokens = self.keys.count;
        let key_size = self.key_size;
        let heads = self.time_steps.width;
        let (queries, rest) = space.0.split_at_mut(tokens * self.keys.width);
        let (keys, rest) = rest.split_at_mut(tokens * self.keys.width);
        let (decays, gains) = rest.split_at_mut(tokens * heads);
        let sides = [
            (self.queries, SharedSlice::new(queries), 1.0 / (key_size as f32).sqrt()),
            (self.keys, SharedSlice::new(keys), 1.0),
        ];
        let all_decays = SharedSlice::new(decays);
        let all_gains = SharedSlice::new(gains);
        for_rows(
            lanes,
            threads,
            tokens,
            #[inline(always)]
            |_, claim| {
                for token in claim {
                    for (from, to, length) in &sides {
                        for (head, values) in from.row(token).chunks_exact(key_size).enumerate() {
                            // SAFETY: only this task writes this token.
                            let to = unsafe { to.part((head * tokens + token) * key_size, key_size) };
                            self.scale_head(lanes, values, *length, to);
                        }
                    }
                    // SAFETY: as above.
                    let (decays, gains) = unsafe {
                        (all_decays.part(token * heads, heads), all_gains.part(token * heads, heads))
                    };
                    self.fill_factors(lanes, token, decays, gains);
                }
            },
        );
        let by_head = |values| Rows { values, count: tokens, width: heads, stride: heads };
        Prepared { queries, keys, key_size, tokens, decays: by_head(decays), gains: by_head(gains) }
    }

    /// Copies a query or a key. The delta rule scales it to `length`.
    #[inline(always)]
    fn scale_head<L: Lanes>(&self, lanes: L, values: &[f32], length: f32, to: &mut [f32]) {
        let scale = lanes.splat(match self.rule {
            ScanRule::Delta { .. } => length / (sum_of_squares(lanes, values) + Scan::LENGTH_EPSILON).sqrt(),
            ScanRule::Mamba { .. } => 1.0,
        });
        for (line, to) in lines(values).iter().zip(lines_mut(to)) {
            lanes.store(to, lanes.mul_then_add(lanes.load(line), scale, lanes.splat(DENORMAL_GUARD)));
        }
    }

    /// Computes one token's decay and gain for every head.
    #[inline(always)]
    fn fill_factors<L: Lanes>(&self, lanes: L, token: usize, decays: &mut [f32], gains: &mut [f32]) {
        for (index, (decay, gain)) in lines_mut(decays).iter_mut().zip(lines_mut(gains)).enumerate() {
            let bias = lanes.load(&padded_line(self.time_bias, index));
            let mut step = softplus(lanes, lanes.add(lanes.load(&self.time_steps.lines(token)[index]), bias));
            match self.rule {
                ScanRule::Delta { strengths } => {
                    let strength = lanes.load(&strengths.lines(token)[index]);
                    lanes.store(gain, times_sigmoid(lanes, lanes.splat(1.0), 1.0, strength));
                }
                ScanRule::Mamba { least_step, most_step, .. } => {
                    step = lanes.min(lanes.splat(most_step), lanes.max(lanes.splat(least_step), step));
                    lanes.store(gain, step);
                }
            }
            let log_rate = lanes.load(&padded_line(self.log_rates, index));
            let rate = bounded_power(lanes, lanes.mul(log_rate, lanes.splat(LOG2_E)));
            let exponent = lanes.mul(lanes.mul(rate, step), lanes.splat(-LOG2_E));
            lanes.store(decay, lanes.max(lanes.splat(DENORMAL_GUARD), lanes.exp2(exponent)));
        }
    }
}

/// Sixteen of `values`, with zeros past their end.
#[inline(always)]
fn padded_line(values: &[f32], index: usize) -> Line {
    if let Some(line) = lines(values).get(index) {
        return *line;
    }
    let mut line = [0.0; LANES];
    let rest = values.get(index * LANES..).unwrap_or(&[]);
    line[..rest.len()].copy_from_slice(rest);
    line
}
