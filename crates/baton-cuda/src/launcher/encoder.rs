//! The launches of encoders, and the one that brings their features into a language model.

use baton_model::program::LayerNorm;

use super::Launcher;
use crate::grid::threads_for;
use crate::plan::{Feed, Output, Source, Target};
use crate::{Result, arguments};

impl Launcher<'_> {
    pub(super) fn layer_norm(&self, norm: &LayerNorm, input: Source, output: Target) -> Result<()> {
        let arguments = arguments::LayerNorm {
            input: self.source(input),
            weight: self.weights.vector(norm.weight),
            bias: self.weights.vector(norm.bias),
            output: self.target(output),
            epsilon: norm.epsilon,
        };
        // The number of threads decides the order of the sums, so it must depend only on the row's length.
        let threads = threads_for(output.width / 4, 1024);
        self.kernels.layer_norm.launch([self.rows_of(Output::Rows(output)), 1, 1], threads, arguments)
    }

    pub(super) fn gelu(&self, input: Source, is_exact: bool, output: Target) -> Result<()> {
        let arguments = arguments::Gelu {
            input: self.source(input),
            output: self.target(output),
            is_exact: is_exact.into(),
        };
        self.on_rows(&self.kernels.gelu, output, arguments)
    }

    pub(super) fn feed(&self, launch: &Feed) -> Result<()> {
        let step = &self.memory.step;
        let width = self.shape.feature_width;
        if width == 0 && launch.is_in_place() {
            return Ok(());
        }
        let arguments = arguments::Feed {
            tokens: step.tokens(),
            base: self.optional_source(launch.base),
            features: arguments::Source::new(step.features(), width, launch.start),
            output: self.target(launch.output),
            is_added: launch.is_added.into(),
        };
        self.on_rows(&self.kernels.feed, launch.output, arguments)
    }
}
