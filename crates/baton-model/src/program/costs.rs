//! What a step costs in memory traffic and arithmetic, over all ranks, for the engine's estimates.

use baton_core::{OtherExperts, Window};
use baton_engine::{CacheGroup, ModelSize};
use baton_quant::Codes;

use super::{Op, Program};

impl Program {
    /// The share of the weights that a token is multiplied by whose codes are integers. A CPU multiplies those
    /// in other instructions, with a higher peak.
    pub fn integer_share(&self) -> f64 {
        let (mut integers, mut all) = (0, 0);
        for op in &self.ops {
            let (matrix, count) = match op {
                Op::MatMul(matmul) => (&self[matmul.matrix], 1),
                Op::ExpertMatMul(matmul) => {
                    (&self[matmul.matrices[0]], self[matmul.outputs[0]].rows_per_token)
                }
                _ => continue,
            };
            all += count * matrix.size();
            if matrix.encoding.is_some_and(|encoding| encoding.codes != Codes::Fp8) {
                integers += count * matrix.size();
            }
        }
        integers as f64 / all.max(1) as f64
    }
}

/// The costs of the matmuls in `shards`.
pub(crate) fn model_size(shards: &[Program]) -> ModelSize {
    let mut size =
        ModelSize { weight_bytes: 0.0, other_experts: None, flops_per_token: 0.0, flops_per_output: 0.0 };
    for shard in shards {
        for op in &shard.ops {
            match op {
                Op::MatMul(matmul) => {
                    size.weight_bytes += shard[matmul.matrix].bytes() as f64;
                    size.flops_per_token += 2.0 * shard[matmul.matrix].size() as f64;
                }
                Op::ExpertMatMul(matmul) => {
                    let (expert, all) = (&shard[matmul.matrices[0]], matmul.matrices.len() as f64);
                    let chosen = shard[matmul.outputs[0]].rows_per_token as f64;
                    size.weight_bytes += chosen * expert.bytes() as f64;
                    size.flops_per_token += 2.0 * chosen * expert.size() as f64;
                    let others = OtherExperts { total: 0.0, token_share: chosen / all };
                    size.other_experts.get_or_insert(others).total += (all - chosen) * expert.bytes() as f64;
                }
                Op::Logits(logits) => {
                    size.weight_bytes += shard[logits.head].bytes() as f64;
                    size.flops_per_output += 2.0 * shard[logits.head].size() as f64;
                }
                _ => {}
            }
        }
    }
    size
}

/// The cache groups of `shards`, each with the costs of its layers' attention.
pub(crate) fn cache_groups(shards: &[Program]) -> Vec<CacheGroup> {
    let empty = |&window: &Option<Window>| CacheGroup {
        kind: window.into(),
        kv_bytes_per_token: 0.0,
        flops_per_pair: 0.0,
    };
    let mut groups: Vec<CacheGroup> = shards[0].cache.groups.iter().map(empty).collect();
    for shard in shards {
        for op in &shard.ops {
            let Op::Attend(attend) = op else { continue };
            let layer = &shard[attend.layer];
            groups[layer.group].kv_bytes_per_token += layer.token_bytes() as f64;
            groups[layer.group].flops_per_pair += 4.0 * shard[attend.queries].width as f64;
        }
    }
    groups
}
