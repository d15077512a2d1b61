//! What the rows of images and of text encoders need beside their tokens.
//!
//! The tokens of a span that attends both ways depend on its later ones, so no row ends inside it. A row may start
//! inside it, since a page's hash covers all of each image that the page holds a token of.

use std::ops::Range;

use baton_core::{Error, Job, Reason, Result};

use super::{Flight, Runner, Scheduler};
use crate::Step;
use crate::sequence::Layout;

impl Runner {
    /// The fewest tokens that its next row can have.
    pub(super) fn least_tokens(&self) -> usize {
        self.sequence.layout.span_across(self.planned + 1).map_or(1, |span| span.end - self.planned)
    }
}

impl Scheduler {
    /// The pages that a sequence of `length` tokens needs beyond its windows, for a row that holds its longest span
    /// from `position` on.
    pub(super) fn span_pages(&self, layout: &Layout, position: usize, length: usize) -> usize {
        let Some(longest) = layout.longest_span_from(position) else { return 0 };
        let (span, all) = (self.paging.pages_for(longest), self.paging.pages_for(length));
        self.paging.kv_groups().iter().map(|group| span.min(all - group.most_pages(length))).sum()
    }

    /// Refuses a job with a span that could never be one row.
    pub(crate) fn check_spans(&self, job: &Job, layout: &Layout) -> Result<()> {
        let Some(longest) = layout.longest_span_from(0) else { return Ok(()) };
        let length = job.max_length();
        let pages = self.paging.most_pages(length) + self.span_pages(layout, 0, length);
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

    /// Gives a step whose rows are planned its spans, features, rotary positions and second segments.
    pub(super) fn describe_inputs(&self, flight: &Flight, step: &mut Step) {
        let runners = || flight.rows.iter().filter_map(|row| self.runner(row.slot)).enumerate();
        let has_grid = |runner: &Runner| {
            runner.sequence.layout.images().is_some_and(|images| images.family.has_grid_positions())
        };
        let has_any_grid = runners().any(|(_, runner)| has_grid(runner));
        for (index, runner) in runners() {
            let (sequence, row) = (&runner.sequence, &step.rows[index]);
            let first_input = row.inputs.start as usize;
            let positions = row.position as usize..row.position as usize + row.inputs.len();
            let inputs_of = |part: Range<usize>| {
                let input = |position: usize| (first_input + position - positions.start) as u32;
                input(part.start.max(positions.start))..input(part.end)
            };
            let spans =
                sequence.layout.spans_from(positions.start).take_while(|span| span.start < positions.end);
            step.spans.extend(spans.map(inputs_of));
            if let Layout::Whole { second_segment, .. } = sequence.layout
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
