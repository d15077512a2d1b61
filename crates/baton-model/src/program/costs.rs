//! What a step costs in memory traffic and arithmetic, over all ranks, for the engine's estimates.

use baton_core::{CacheKind, OtherExperts, Window};
use baton_engine::{CacheGroup, ModelSize};
use baton_quant::Codes;

use super::{CONV_TAPS, HeadMatMul, MatMul, Op, Program, Rule};

impl Program {
    /// The share of the weights that a token is multiplied by whose codes are integers. A CPU multiplies those
    /// in other instructions, with a higher peak.
    pub fn integer_share(&self) -> f64 {
        let (mut integers, mut all) = (0, 0);
        for op in &self.ops {
            let (matrix, count) = match op {
                Op::MatMul(MatMul { matrix, .. }) | Op::HeadMatMul(HeadMatMul { matrix, .. }) => {
                    (&self[*matrix], 1)
                }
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
pub fn model_size(shards: &[Program]) -> ModelSize {
    let mut size =
        ModelSize { weight_bytes: 0.0, other_experts: None, flops_per_token: 0.0, flops_per_output: 0.0 };
    for shard in shards {
        for op in &shard.ops {
            match op {
                Op::MatMul(MatMul { matrix, .. }) | Op::HeadMatMul(HeadMatMul { matrix, .. }) => {
                    size.weight_bytes += shard[*matrix].bytes() as f64;
                    size.flops_per_token += 2.0 * shard[*matrix].size() as f64;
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

/// The cache groups of `shards`, each with the costs of its layers' attention or recurrence.
pub fn cache_groups(shards: &[Program]) -> Vec<CacheGroup> {
    let empty = |&window: &Option<Window>| CacheGroup {
        kind: window.into(),
        kv_bytes_per_token: 0.0,
        flops_per_pair: 0.0,
    };
    let mut groups: Vec<CacheGroup> = shards[0].cache.groups.iter().map(empty).collect();
    for shard in shards {
        for op in &shard.ops {
            // A pair takes a product with the key, and one with the value.
            let (layer, products) = match op {
                Op::Attend(attend) => (&shard[attend.layer], 2 * shard[attend.queries].width),
                Op::AttendLatent(attend) => (
                    &shard[attend.layer],
                    2 * shard[attend.queries].width + shard[attend.rotated_queries].width,
                ),
                _ => continue,
            };
            groups[layer.group].kv_bytes_per_token += layer.token_bytes() as f64;
            groups[layer.group].flops_per_pair += 2.0 * products as f64;
        }
    }
    groups.extend(state_group(shards));
    groups
}

fn state_group(shards: &[Program]) -> Option<CacheGroup> {
    let pages = shards[0].cache.state.pages();
    let bytes: usize = shards.iter().map(|shard| shard.cache.state.bytes()).sum();
    let flops: usize = shards.iter().map(recurrent_flops).sum();
    // A row reads its state, and writes it.
    (pages > 0).then_some(CacheGroup {
        kind: CacheKind::State { pages },
        kv_bytes_per_token: 2.0 * bytes as f64,
        flops_per_pair: flops as f64,
    })
}

/// The arithmetic of one token in the recurrent operations.
fn recurrent_flops(shard: &Program) -> usize {
    let of_op = |op: &Op| match op {
        Op::Conv(conv) => 2 * CONV_TAPS * shard[conv.input].width,
        Op::Scan(scan) => {
            // Each value of the state decays, is updated and is read out. The delta rule reads it once more.
            let per_value = if matches!(scan.rule, Rule::Delta { .. }) { 7 } else { 5 };
            per_value * scan.key_size * shard[scan.values].width
        }
        _ => 0,
    };
    shard.ops.iter().map(of_op).sum()
}
