//! What a matmul does with its finished sums: it adds the bias, applies any gated activation, and writes the
//! results.

use baton_model::program::Activation;

use super::UNIT_PANELS;
use crate::kernels::activations::activation;
use crate::kernels::rows::Writer;
use crate::lanes::{LANES, Lanes, Line, lines};

#[derive(Clone, Copy)]
pub(crate) struct Epilogue<'a> {
    /// One value for each output, which is added to its sums.
    pub(crate) bias: Option<&'a [f32]>,
    /// The activation that combines each gate with its up projection. Set for a matrix in
    /// [`RowOrder::Gated`](super::RowOrder::Gated).
    pub(crate) gate: Option<Activation>,
    /// Takes the results. Its rows must have room for their number rounded up to a multiple of sixteen.
    pub(crate) to: &'a Writer<'a>,
    /// The column of `to` at which the results start.
    pub(crate) column: usize,
}

impl<'a> Epilogue<'a> {
    /// An epilogue that writes the sums unchanged.
    pub(crate) fn plain(to: &'a Writer<'a>) -> Self {
        Self { bias: None, gate: None, to, column: 0 }
    }

    /// Prefetches the lines to which one unit's results for `row` will be written.
    #[inline(always)]
    pub(super) fn prefetch<L: Lanes>(&self, row: usize, unit: usize) {
        if self.gate.is_some() {
            self.to.prefetch::<L>(row, self.column + unit * LANES);
        } else {
            (0..UNIT_PANELS).for_each(|panel| {
                self.to.prefetch::<L>(row, self.column + (unit * UNIT_PANELS + panel) * LANES)
            });
        }
    }

    /// Finishes and writes the `sums` of `row`, which start at `first_panel`.
    ///
    /// # Safety
    /// No other thread writes the same results.
    #[inline(always)]
    pub(super) unsafe fn finish<L: Lanes>(&self, lanes: L, row: usize, first_panel: usize, sums: &[Line]) {
        if let Some(function) = self.gate {
            let up_lines = self.bias.map_or(0, |bias| bias.len() / 2 / LANES);
            for (line, [gate, up]) in (first_panel / 2..).zip(sums.as_chunks().0) {
                let gate = self.biased(lanes, gate, line);
                let up = self.biased(lanes, up, up_lines + line);
                // SAFETY: guaranteed by the caller.
                unsafe {
                    self.to.write(
                        lanes,
                        row,
                        self.column + line * LANES,
                        activation(lanes, function, gate, up),
                    )
                };
            }
        } else {
            for (line, sums) in (first_panel..).zip(sums) {
                // SAFETY: guaranteed by the caller.
                unsafe {
                    self.to.write(lanes, row, self.column + line * LANES, self.biased(lanes, sums, line))
                };
            }
        }
    }

    #[inline(always)]
    fn biased<L: Lanes>(&self, lanes: L, sums: &Line, bias_line: usize) -> L::Vector {
        match self.bias {
            Some(bias) => lanes.add(lanes.load(sums), lanes.load(&lines(bias)[bias_line])),
            None => lanes.load(sums),
        }
    }
}
