//! The interpreter's routing and experts.

use baton_model::program::{Combine, ExpertGroups, ExpertMatMul, Route, Scoring, VectorId};
use candle_core::Device::Cpu;
use candle_core::{Result, Tensor};

use super::{Interpreter, softmax};

impl Interpreter {
    pub(super) fn route(&self, route: &Route) -> Result<Tensor> {
        let logits = self.buffers[&route.logits].narrow(1, 0, route.experts)?;
        let scores = match route.scoring {
            Scoring::Softmax => softmax(&logits)?,
            Scoring::Sigmoid => (logits.neg()?.exp()? + 1.0)?.recip()?,
        };
        let each_expert = |vector: Option<VectorId>, default: f32| match vector {
            Some(id) => self.vectors[&id].to_vec1(),
            None => Ok(vec![default; route.experts]),
        };
        let biases = each_expert(route.selection_bias, 0.0)?;
        let scales = each_expert(route.expert_scales, 1.0)?;
        let width = self.program[route.choices].width;
        let mut rows = Vec::new();
        for scores in scores.to_vec2::<f32>()? {
            let biased: Vec<f32> = scores.iter().zip(&biases).map(|(score, bias)| score + bias).collect();
            let mut chosen = best(eligible(&biased, route.groups), &biased, route.per_token);
            chosen.sort_unstable();
            let total = if route.normalize { chosen.iter().map(|&expert| scores[expert]).sum() } else { 1.0 };
            let mut row: Vec<f32> = chosen.iter().map(|&expert| expert as f32).collect();
            row.extend(chosen.iter().map(|&expert| scores[expert] / total * route.scale * scales[expert]));
            row.resize(width, 0.0);
            rows.push(row);
        }
        Tensor::new(rows, &Cpu)
    }

    pub(super) fn expert_matmul(&self, matmul: &ExpertMatMul) -> Result<Vec<Tensor>> {
        let per_token = self.program[matmul.outputs[0]].rows_per_token;
        let experts =
            self.buffers[&matmul.choices].narrow(1, 0, per_token)?.flatten_all()?.to_vec1::<f32>()?;
        let choices_per_input = per_token / self.program[matmul.input].rows_per_token;
        let mut rows = vec![None; experts.len()];
        for (expert, &matrix) in matmul.matrices.iter().enumerate() {
            let choices: Vec<usize> =
                (0..experts.len()).filter(|&choice| experts[choice] as usize == expert).collect();
            if choices.is_empty() {
                continue;
            }
            let inputs =
                choices.iter().map(|choice| self.buffers[&matmul.input].get(choice / choices_per_input));
            let inputs = Tensor::stack(&inputs.collect::<Result<Vec<_>>>()?, 0)?;
            let product = self.linear(&inputs, matrix, matmul.biases.get(expert).copied())?;
            for (index, choice) in choices.into_iter().enumerate() {
                rows[choice] = Some(product.get(index)?);
            }
        }
        let rows: Vec<Tensor> = rows.into_iter().flatten().collect();
        self.split(&Tensor::stack(&rows, 0)?, &matmul.outputs)
    }

    pub(super) fn combine(&self, combine: &Combine) -> Result<Tensor> {
        let input = &self.program[combine.input];
        let per_token = input.rows_per_token;
        let weights = self.buffers[&combine.choices].narrow(1, per_token, per_token)?.unsqueeze(2)?;
        self.buffers[&combine.input].reshape(((), per_token, input.width))?.broadcast_mul(&weights)?.sum(1)
    }
}

/// The experts that a token may choose, in rising order.
fn eligible(scores: &[f32], groups: Option<ExpertGroups>) -> Vec<usize> {
    let Some(ExpertGroups { count, kept }) = groups else { return (0..scores.len()).collect() };
    let size = scores.len() / count;
    let members = |group: usize| (group * size..(group + 1) * size).collect::<Vec<_>>();
    let group_score = |group| best(members(group), scores, 2).iter().map(|&expert| scores[expert]).sum();
    let group_scores: Vec<f32> = (0..count).map(group_score).collect();
    let kept = best((0..count).collect(), &group_scores, kept);
    (0..scores.len()).filter(|expert| kept.contains(&(expert / size))).collect()
}

/// The `count` of the `candidates` that score highest. The sort is stable, so a tie goes to the earlier one.
fn best(mut candidates: Vec<usize>, scores: &[f32], count: usize) -> Vec<usize> {
    candidates.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    candidates.truncate(count);
    candidates
}
