//! Checks the parts of a step that only encoders and images need.

use baton_engine::{DeviceError, Row, Step};

use super::require;
use crate::Program;
use crate::program::{Feed, FeedBase, Op};

/// What the program's stages allow of a step.
pub(super) struct StageLimits {
    stages: Vec<Stage>,
    has_logits: bool,
    /// Whether any RoPE takes three positions for each token.
    has_axes: bool,
    longest_bidirectional: usize,
    /// The rows of the previous step.
    previous_rows: Vec<Row>,
    /// The stage after the last one that the previous step ran.
    next_stage: usize,
}

struct Stage {
    feature_width: usize,
    /// Whether the stage starts from features alone, and so reads nothing from an earlier stage.
    starts_afresh: bool,
    has_output: bool,
}

impl StageLimits {
    pub(super) fn of(program: &Program) -> Self {
        let stage = |ops: &[Op]| Stage {
            feature_width: program.feature_width(ops),
            starts_afresh: matches!(ops[0], Op::Feed(Feed { base: FeedBase::None, .. })),
            has_output: matches!(ops.last(), Some(Op::Output(_) | Op::Logits(_))),
        };
        Self {
            stages: program.stages().into_iter().map(|ops| stage(&program.ops[ops])).collect(),
            has_logits: program.has_logits(),
            has_axes: program.rotations.iter().any(|rotation| !rotation.axes.is_empty()),
            longest_bidirectional: program.longest_bidirectional,
            previous_rows: Vec::new(),
            next_stage: 0,
        }
    }

    pub(super) fn check(&mut self, step: &Step) -> Result<(), DeviceError> {
        require(self.has_logits || step.outputs.is_empty(), "outputs for a model that has no logits")?;
        let positions = step.rotary_positions.len();
        require(
            positions == 0 || (self.has_axes && positions == step.inputs.len()),
            "rotary positions that do not fit",
        )?;
        self.check_bidirectional(step)?;

        let range = step
            .stages
            .clone()
            .map_or(0..self.stages.len(), |stages| stages.start as usize..stages.end as usize);
        let stages = self.stages.get(range.clone()).unwrap_or_default();
        let (Some((first, later)), Some((last, earlier))) = (stages.split_first(), stages.split_last())
        else {
            return require(false, "stages that the program lacks");
        };
        let are_joined = later.iter().all(|stage| stage.feature_width == 0)
            && earlier.iter().all(|stage| !stage.has_output);
        require(
            are_joined && (last.has_output || step.hidden.is_empty()),
            "stages that cannot run in one step",
        )?;
        let fits = step.features.len() == step.fed.len() * first.feature_width
            && (first.feature_width > 0 || step.fed.is_empty());
        require(
            fits && (!first.starts_afresh || step.fed.len() == step.inputs.len()),
            "features that do not fit",
        )?;
        if self.stages.len() > 1 {
            let goes_on = self.previous_rows == step.rows && self.next_stage == range.start;
            require(first.starts_afresh || goes_on, "a stage whose inputs it does not hold")?;
            self.previous_rows = step.rows.clone();
            self.next_stage = range.end;
        }
        Ok(())
    }

    fn check_bidirectional(&self, step: &Step) -> Result<(), DeviceError> {
        require(
            step.bidirectional.is_sorted_by(|a, b| a.end <= b.start),
            "bidirectional ranges that are out of order",
        )?;
        for range in &step.bidirectional {
            let row = step.rows.get(step.rows.partition_point(|row| row.inputs.end <= range.start));
            let is_within = row.is_some_and(|row| range.end <= row.inputs.end && row.block == 1);
            require(
                is_within && (1..=self.longest_bidirectional).contains(&range.len()),
                "a bidirectional range that does not fit its row",
            )?;
        }
        Ok(())
    }
}
