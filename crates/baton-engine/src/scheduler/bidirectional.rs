//! What the rows of images and of text encoders need besides their tokens.
//!
//! In a *bidirectional range*, a token also attends to the later tokens of the range, so no row may end inside one. A
//! row may start inside one, since a page's hash covers the whole of each image that the page holds a token of.

use std::ops::Range;

use baton_core::{Error, Job, Reason, Result};

use super::{RunningSequence, Scheduler, StepPlan};
use crate::Step;
use crate::sequence::PromptLayout;

impl RunningSequence {
    /// The fewest tokens that its next row can have.
    pub(super) fn least_tokens(&self) -> usize {
        self.sequence
            .layout
            .bidirectional_across(self.planned + 1)
            .map_or(1, |range| range.end - self.planned)
    }
}

impl Scheduler {
    /// How many pages beyond its windows a sequence of `length` tokens needs, to compute its longest bidirectional
    /// range from `position` on in one row.
    pub(super) fn bidirectional_pages(&self, layout: &PromptLayout, position: usize, length: usize) -> usize {
        let Some(longest) = layout.longest_bidirectional_from(position) else { return 0 };
        let range_pages = self.paging.pages_for(longest);
        let all_pages = self.paging.pages_for(length);
        self.paging
            .kv_groups()
            .iter()
            .map(|group| range_pages.min(all_pages - group.most_pages(length)))
            .sum()
    }

    /// Refuses a job with a bidirectional range that could never fit one row.
    pub(crate) fn check_bidirectional(&self, job: &Job, layout: &PromptLayout) -> Result<()> {
        let Some(longest) = layout.longest_bidirectional_from(0) else { return Ok(()) };
        let length = job.max_length();
        let pages = self.paging.most_pages(length) + self.bidirectional_pages(layout, 0, length);
        let lack = if longest > self.capacity.step_tokens as usize {
            format!("a step of this worker holds {}", self.capacity.step_tokens)
        } else if pages > self.capacity.pages as usize {
            "this KV pool does not hold them beside the model's window; raise --kv-tokens".to_owned()
        } else {
            return Ok(());
        };
        let message = format!("the request has {longest} tokens that must be computed together, and {lack}");
        Err(Error::new(Reason::ContextTooLong, message))
    }

    /// Adds to a step, once its rows are planned, their bidirectional ranges, image features, rotary positions and
    /// second segments.
    pub(super) fn describe_inputs(&self, plan: &StepPlan, step: &mut Step) {
        let runners = || plan.rows.iter().filter_map(|row| self.runner(row.slot)).enumerate();
        let has_grid = |runner: &RunningSequence| {
            runner.sequence.layout.images().is_some_and(|images| images.family.has_grid_positions())
        };
        let has_any_grid = runners().any(|(_, runner)| has_grid(runner));
        for (index, runner) in runners() {
            let sequence = &runner.sequence;
            let row = &step.rows[index];
            let first_input = row.inputs.start as usize;
            let positions = row.position as usize..row.position as usize + row.inputs.len();
            let inputs_of = |part: Range<usize>| {
                let input = |position: usize| (first_input + position - positions.start) as u32;
                input(part.start.max(positions.start))..input(part.end)
            };
            let ranges = sequence
                .layout
                .bidirectional_from(positions.start)
                .take_while(|range| range.start < positions.end);
            step.bidirectional.extend(ranges.map(inputs_of));
            if let PromptLayout::Whole { second_segment, .. } = sequence.layout
                && second_segment < positions.end
            {
                step.second_segments.push(inputs_of(second_segment..positions.end));
            }
            runner.tiles.feed(positions.clone(), first_input, step);
            match sequence.layout.images().filter(|_| has_grid(runner)) {
                Some(images) => step.rotary_positions.extend(positions.map(|at| images.rotary_position(at))),
                None if has_any_grid => step.rotary_positions.extend(positions.map(|at| [at as u32; 3])),
                None => {}
            }
        }
    }
}
