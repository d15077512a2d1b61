//! What a step costs in memory traffic and arithmetic, over all ranks, for the engine's estimates.

use baton_core::Window;
use baton_engine::{CacheGroup, ModelSize};

use super::{Op, Program};

/// The costs of the matmuls in `shards`.
pub(crate) fn model_size(shards: &[Program]) -> ModelSize {
    let (mut layer_weights, mut head_weights) = (0.0, 0.0);
    for shard in shards {
        for op in &shard.ops {
            match op {
                Op::MatMul(matmul) => layer_weights += shard[matmul.matrix].size() as f64,
                Op::ExpertMatMul(matmul) => {
                    let per_token = shard[matmul.outputs[0]].rows_per_token;
                    layer_weights += (per_token * shard[matmul.matrices[0]].size()) as f64;
                }
                Op::Logits(logits) => head_weights += shard[logits.head].size() as f64,
                _ => {}
            }
        }
    }
    ModelSize {
        weight_bytes: 2.0 * (layer_weights + head_weights),
        other_experts: None,
        flops_per_token: 2.0 * layer_weights,
        flops_per_output: 2.0 * head_weights,
    }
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
