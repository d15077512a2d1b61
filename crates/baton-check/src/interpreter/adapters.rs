//! The interpreter's adapters.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use baton_core::AdapterSlot;
use baton_engine::Step;
use baton_model::program::{AdapterShard, LowRank, Op, Target};
use candle_core::Device::Cpu;
use candle_core::{Result, Tensor};
use half::bf16;

use super::Interpreter;

/// The adapter in each slot. Clones share them, so that another thread can fill a slot.
#[derive(Clone, Default)]
pub(crate) struct Adapters(Arc<Mutex<HashMap<AdapterSlot, Arc<AdapterShard>>>>);

impl Adapters {
    pub(crate) fn set(&self, slot: AdapterSlot, shard: &AdapterShard) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).insert(slot, Arc::new(shard.clone()));
    }

    fn get(&self, slot: AdapterSlot) -> Arc<AdapterShard> {
        Arc::clone(&self.0.lock().unwrap_or_else(PoisonError::into_inner)[&slot])
    }
}

impl Interpreter {
    /// Adds the updates of each token's adapter to the `results` of `op`, if that is a product.
    pub(super) fn add_adapters(&self, op: &Op, step: &Step, results: &mut [Tensor]) -> Result<()> {
        if step.adapters.is_empty() || self.program.targets_of(op).is_empty() {
            return Ok(());
        }
        let inputs = self.values(op.inputs()[0])?;
        for (output, result) in op.outputs().into_iter().zip(results) {
            let mut values = result.flatten_all()?.to_vec1::<f32>()?;
            for (row, slot) in step.rows.iter().zip(&step.adapters) {
                let Some(adapter) = slot.map(|slot| self.adapters.get(slot)) else { continue };
                for token in row.inputs.clone() {
                    for Product { index, input, place } in self.products(op, token as usize)? {
                        let target = Target { output, index };
                        let Some(update) =
                            adapter.updates.iter().find(|update| update.shape.target == target)
                        else {
                            continue;
                        };
                        let input = &inputs[input * update.shape.inputs..][..update.shape.inputs];
                        let output = &mut values[place * update.shape.outputs..][..update.shape.outputs];
                        add_update(&adapter, update, input, output);
                    }
                }
            }
            *result = Tensor::from_vec(values, result.shape(), &Cpu)?;
        }
        Ok(())
    }

    /// The products that `op` computes for one token, for each of its outputs.
    fn products(&self, op: &Op, token: usize) -> Result<Vec<Product>> {
        Ok(match op {
            Op::ExpertMatMul(matmul) => {
                let count = self.program[matmul.outputs[0]].rows_per_token;
                let choices_per_input = count / self.program[matmul.input].rows_per_token;
                let experts = self.buffers[&matmul.choices].get(token)?.to_vec1::<f32>()?;
                let product = |choice: usize| {
                    let place = token * count + choice;
                    Product { index: experts[choice] as usize, input: place / choices_per_input, place }
                };
                (0..count).map(product).collect()
            }
            Op::HeadMatMul(matmul) => {
                let heads = self.program[matmul.input].heads();
                let product = |index: usize| Product {
                    index,
                    input: token * heads + index,
                    place: token * heads + index,
                };
                (0..heads).map(product).collect()
            }
            _ => vec![Product { index: 0, input: token, place: token }],
        })
    }
}

/// One product of a vector and a matrix.
struct Product {
    /// See [`Target::index`].
    index: usize,
    /// Which of the input's vectors it reads.
    input: usize,
    /// Which of the output's vectors it gives.
    place: usize,
}

fn add_update(adapter: &AdapterShard, update: &LowRank, input: &[f32], output: &mut [f32]) {
    let dot = |row: &[bf16], vector: &[f32]| row.iter().zip(vector).map(|(a, b)| a.to_f32() * b).sum::<f32>();
    let down_rows = adapter.values[update.down()].chunks(input.len());
    let narrow: Vec<f32> = down_rows.map(|row| update.scale * dot(row, input)).collect();
    for (value, row) in output.iter_mut().zip(adapter.values[update.up()].chunks(update.rank)) {
        *value += dot(row, &narrow);
    }
}
