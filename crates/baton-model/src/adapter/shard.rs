//! Cuts an adapter down to one rank's part.

use std::borrow::Cow;
use std::collections::HashMap;
use std::ops::Range;

use half::bf16;

use super::Adapter;
use crate::Program;
use crate::program::{AdapterShard, LowRank, Op, Target, TargetShape};

/// The part of one of the whole model's updates that one rank keeps.
struct RankUpdate {
    whole: LowRank,
    shape: TargetShape,
    /// The rows of `up` that the rank takes. Its remaining outputs are padding.
    rows: Range<usize>,
}

impl Adapter {
    /// The part of the adapter for `program`, which is the base model's program or one of its shards.
    pub fn shard(&self, program: &Program) -> Cow<'_, AdapterShard> {
        if program.rank.count == 1 {
            return Cow::Borrowed(&self.whole);
        }
        let mut shard = AdapterShard::default();
        for RankUpdate { whole, shape, rows } in self.rank_updates(program) {
            let update = LowRank { shape, offset: shard.values.len(), ..whole };
            let up = &self.whole.values[whole.up()];
            shard.values.extend(&self.whole.values[whole.down()]);
            shard.values.extend(&up[rows.start * whole.rank..rows.end * whole.rank]);
            shard.values.resize(update.up().end, bf16::ZERO);
            shard.updates.push(update);
        }
        Cow::Owned(shard)
    }

    /// The bytes of the values of [`Self::shard`], which a slot must hold.
    pub fn shard_bytes(&self, program: &Program) -> usize {
        let values = |share: &RankUpdate| share.whole.rank * (share.shape.inputs + share.shape.outputs);
        self.rank_updates(program).iter().map(values).sum::<usize>() * size_of::<bf16>()
    }

    fn rank_updates(&self, program: &Program) -> Vec<RankUpdate> {
        let updates: HashMap<Target, LowRank> =
            self.whole.updates.iter().map(|update| (update.shape.target, *update)).collect();
        let mut rank_updates = Vec::new();
        for op in &program.ops {
            for shape in program.targets_of(op) {
                let (target, rows) = in_whole_model(program, op, shape);
                rank_updates.extend(updates.get(&target).map(|&whole| RankUpdate { whole, shape, rows }));
            }
        }
        rank_updates
    }
}

/// Maps a rank's target `own` to the whole model's target, and to the range of its outputs that this rank computes.
fn in_whole_model(program: &Program, op: &Op, own: TargetShape) -> (Target, Range<usize>) {
    let rows = program.part_of(op, own.target).rows.clone();
    if matches!(op, Op::HeadMatMul(_)) {
        let first_head = rows.start / own.outputs;
        return (Target { index: first_head + own.target.index, ..own.target }, 0..own.outputs);
    }
    (own.target, rows)
}
