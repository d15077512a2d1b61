//! The images in a check's sequence, as the engine would put them in a step.

use std::iter::repeat_n;
use std::sync::Arc;

use baton_core::{MediaSpan, grid_position};
use baton_engine::Step;
use baton_model::Program;

use crate::SeededRng;

#[derive(Clone, Default)]
pub(crate) struct Images {
    spans: Vec<MediaSpan>,
    /// For each span, a row for each of its tokens.
    features: Arc<[Vec<f32>]>,
    attend_both_ways: bool,
    have_grid_positions: bool,
}

impl Images {
    /// For a sequence of `program`.
    pub(crate) fn new(program: &Program, spans: Vec<MediaSpan>, features: Vec<Vec<f32>>) -> Self {
        Self {
            spans,
            features: features.into(),
            attend_both_ways: program.longest_bidirectional > 0,
            have_grid_positions: program.rotations.iter().any(|rotation| !rotation.axes.is_empty()),
        }
    }

    /// Random features, or no images if `program` takes none. All values of a token have one magnitude, as in a trial's
    /// embedding, which keeps the first norm exact.
    pub(crate) fn random(program: &Program, spans: &[MediaSpan], rng: &mut SeededRng) -> Self {
        let width = program.feature_width(&program.ops);
        if width == 0 {
            return Self::default();
        }
        let of_span = |span: &MediaSpan| {
            let sizes = (0..span.tokens()).flat_map(|token| repeat_n([0.25, 4.0][token % 2], width));
            sizes.map(|size: f32| rng.choose(&[-size, size])).collect()
        };
        Self::new(program, spans.to_vec(), spans.iter().map(of_span).collect())
    }

    /// Whether a row may end at `position`.
    #[cfg(any(test, feature = "conformance"))]
    pub(crate) fn allow_end_at(&self, position: usize) -> bool {
        let is_inside = |span: &MediaSpan| position > span.start as usize && position < span.positions().end;
        !self.attend_both_ways || !self.spans.iter().any(is_inside)
    }

    /// Adds the features, spans and rotary positions of the step's last row. Once a row of the step has rotary
    /// positions, this must be called for every later row.
    pub(crate) fn add_to_newest_row(&self, step: &mut Step) {
        let (row, earlier) = step.rows.split_last().expect("the step has a row");
        let first = row.position as usize;
        let end = row.position as usize + row.inputs.len();
        if self.have_grid_positions && step.rotary_positions.is_empty() {
            let positions =
                earlier.iter().flat_map(|row| row.position..row.position + row.inputs.len() as u32);
            step.rotary_positions.extend(positions.map(|position| [position; 3]));
        }
        if self.have_grid_positions || !step.rotary_positions.is_empty() {
            step.rotary_positions.extend((first..end).map(|position| grid_position(&self.spans, position)));
        }
        for (span, features) in self.spans.iter().zip(self.features.iter()) {
            let start = span.start as usize;
            let width = features.len() / span.tokens();
            let own = start.max(first)..span.positions().end.min(end);
            if own.is_empty() {
                continue;
            }
            let input = |position: usize| row.inputs.start + (position - first) as u32;
            step.fed.extend(input(own.start)..input(own.end));
            step.features.extend(&features[(own.start - start) * width..(own.end - start) * width]);
            if self.attend_both_ways {
                step.bidirectional.push(input(own.start)..input(own.end));
            }
        }
    }
}
