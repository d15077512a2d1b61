//! The interpreter's convolutions and scans, one token and one value at a time.

use baton_core::PageId;
use baton_engine::Step;
use baton_model::Program;
use baton_model::program::{BLOCK_BYTES, BufferId, CONV_TAPS, Conv, Rule, Scan, StateLayerId, VectorId};
use candle_core::Device::Cpu;
use candle_core::{Result, Tensor};

use super::Interpreter;

const BLOCK_VALUES: usize = BLOCK_BYTES / 4;

/// The part of a state that one layer keeps, with the same number of values for each of its columns.
struct Columns {
    layer: StateLayerId,
    count: usize,
    length: usize,
}

impl Columns {
    /// Where each value lies in the pool, column after column, for the state that starts at `pages`.
    fn places(&self, program: &Program, pages: &[PageId], page_length: usize) -> Vec<usize> {
        let state = &program.cache.state;
        let share_values = self.count / state.shares * self.length;
        let place = |index: usize| {
            let (share, within) = (index / share_values, index % share_values);
            let block = state.place(share, program[self.layer].blocks.start + within / BLOCK_VALUES);
            pages[block.page].index() * page_length + block.offset / 4 + within % BLOCK_VALUES
        };
        (0..self.count * self.length).map(place).collect()
    }
}

impl Interpreter {
    pub(super) fn conv(&mut self, conv: &Conv, step: &Step) -> Result<Tensor> {
        let inputs = self.rows(conv.input)?;
        let weights = self.weights(conv.weights)?;
        let width = self.program[conv.input].width;
        let bias = conv.bias.map_or(Ok(vec![0.0; width]), |bias| self.weights(bias))?;
        let columns = Columns { layer: conv.layer, count: width, length: CONV_TAPS };
        self.recur(step, &columns, |token, column, latest| {
            latest.rotate_left(1);
            latest[CONV_TAPS - 1] = inputs[token][column];
            let weighted = (0..CONV_TAPS).map(|tap| weights[tap * width + column] * latest[tap]);
            let sum = weighted.sum::<f32>() + bias[column];
            sum * sigmoid(sum)
        })
    }

    pub(super) fn scan(&mut self, scan: &Scan, step: &Step) -> Result<Tensor> {
        let mut queries = self.rows(scan.queries)?;
        let mut keys = self.rows(scan.keys)?;
        let values = self.rows(scan.values)?;
        let time_steps = self.rows(scan.time_steps)?;
        let time_bias = self.weights(scan.time_bias)?;
        let log_rates = self.weights(scan.log_rates)?;
        let (strengths, skips) = match scan.rule {
            Rule::Delta { strengths } => (self.rows(strengths)?, Vec::new()),
            Rule::Mamba { skips, .. } => (Vec::new(), self.weights(skips)?),
        };
        let size = scan.key_size;
        if let Rule::Delta { .. } = scan.rule {
            set_lengths(&mut queries, size, (size as f32).sqrt().recip());
            set_lengths(&mut keys, size, 1.0);
        }
        let width = self.program[scan.values].width;
        let heads = self.program[scan.values].heads();
        let columns_per_key = width / (self.program[scan.keys].width / size);
        let columns = Columns { layer: scan.layer, count: width, length: size };
        self.recur(step, &columns, |token, column, state| {
            let head = scan.first_head + column / (width / heads);
            let first_key = column / columns_per_key * size;
            let query = &queries[token][first_key..][..size];
            let key = &keys[token][first_key..][..size];
            let value = values[token][column];
            let mut time_step = softplus(time_steps[token][head] + time_bias[head]);
            if let Rule::Mamba { least_step, most_step, .. } = scan.rule {
                time_step = time_step.clamp(least_step, most_step);
            }
            let decay = (-log_rates[head].exp() * time_step).exp();
            state.iter_mut().for_each(|kept| *kept *= decay);
            let (update, skipped) = match scan.rule {
                Rule::Delta { .. } => (sigmoid(strengths[token][head]) * (value - dot(key, state)), 0.0),
                Rule::Mamba { .. } => (time_step * value, skips[head] * value),
            };
            state.iter_mut().zip(key).for_each(|(kept, key)| *kept += key * update);
            dot(query, state) + skipped
        })
    }

    /// Takes each row's tokens in order, reading and writing its states as the step says. `advance` gets a token's
    /// index in the step, a column and that column's state. It updates the state, and returns the column's output.
    fn recur(
        &mut self,
        step: &Step,
        columns: &Columns,
        advance: impl Fn(usize, usize, &mut [f32]) -> f32,
    ) -> Result<Tensor> {
        let program = &self.program;
        let page_length = self.pool.page_length;
        let places = |state: u32| columns.places(program, &step.state_pages[state as usize..], page_length);
        let mut outputs = Vec::new();
        for (row, row_state) in step.rows.iter().zip(&step.states) {
            let mut state = match row_state.read {
                Some(read) => places(read).into_iter().map(|place| self.pool.values[place]).collect(),
                None => vec![0.0; columns.count * columns.length],
            };
            for (taken, token) in (1..).zip(row.inputs.clone()) {
                for (column, own) in state.chunks_exact_mut(columns.length).enumerate() {
                    outputs.push(advance(token as usize, column, own));
                }
                let Some(write) = step.writes_of(row_state).iter().find(|write| write.tokens == taken) else {
                    continue;
                };
                for (place, &value) in places(write.state).into_iter().zip(&state) {
                    self.pool.values[place] = value;
                }
            }
        }
        Tensor::from_vec(outputs, (step.inputs.len(), columns.count), &Cpu)
    }

    fn rows(&self, buffer: BufferId) -> Result<Vec<Vec<f32>>> {
        self.buffers[&buffer].to_vec2()
    }

    fn weights(&self, vector: VectorId) -> Result<Vec<f32>> {
        self.vectors[&vector].to_vec1()
    }
}

/// Scales each head of `size` to `length`.
fn set_lengths(rows: &mut [Vec<f32>], size: usize, length: f32) {
    for head in rows.iter_mut().flat_map(|row| row.chunks_exact_mut(size)) {
        let factor = length / (dot(head, head) + Scan::LENGTH_EPSILON).sqrt();
        head.iter_mut().for_each(|value| *value *= factor);
    }
}

fn dot(left: &[f32], right: &[f32]) -> f32 {
    left.iter().zip(right).map(|(left, right)| left * right).sum()
}

fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}
