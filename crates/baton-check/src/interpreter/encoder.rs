//! The interpreter's layer norm and features.

use baton_engine::Step;
use baton_model::program::{Feed, FeedBase, LayerNorm};
use candle_core::Device::Cpu;
use candle_core::{D, Result, Tensor};

use super::Interpreter;

impl Interpreter {
    pub(super) fn layer_norm(&self, norm: &LayerNorm) -> Result<Tensor> {
        let input = &self.buffers[&norm.input];
        let centered = input.broadcast_sub(&input.mean_keepdim(D::Minus1)?)?;
        let deviations = (centered.sqr()?.mean_keepdim(D::Minus1)? + f64::from(norm.epsilon))?.sqrt()?;
        let normed = centered.broadcast_div(&deviations)?;
        normed.broadcast_mul(&self.vectors[&norm.weight])?.broadcast_add(&self.vectors[&norm.bias])
    }

    pub(super) fn feed(&self, feed: &Feed, step: &Step) -> Result<Tensor> {
        let width = self.program[feed.output].width;
        let mut rows = match feed.base {
            FeedBase::None => vec![vec![0.0; width]; step.inputs.len()],
            FeedBase::Replaced(base) | FeedBase::Added(base) => self.buffers[&base].to_vec2::<f32>()?,
        };
        for (index, &input) in step.fed.iter().enumerate() {
            let features = &step.features[index * step.feature_width() + feed.start..];
            for (value, feature) in rows[input as usize].iter_mut().zip(features) {
                *value = if let FeedBase::Added(_) = feed.base { *value + feature } else { *feature };
            }
        }
        Tensor::new(rows, &Cpu)
    }
}
