//! A mixture of experts: choosing a token's experts, and adding up their results.
//!
//! Their products are a [grouped matmul](crate::kernels::matmul::GroupedInputs).

mod route;

pub(crate) use self::route::{ExpertRouter, RouteScratch};
use crate::kernels::Threads;
use crate::kernels::matmul::GroupedRow;
use crate::kernels::rows::{Rows, Writer, for_rows};
use crate::lanes::{LANES, Lanes};

/// The experts that a router chose. A token's row has `per_token` expert numbers, and then their weights. Choices
/// are numbered through the whole step, token after token.
#[derive(Clone, Copy)]
pub(crate) struct Choices<'a> {
    pub(crate) rows: Rows<'a>,
    pub(crate) per_token: usize,
}

impl Choices<'_> {
    /// For each choice, its expert and its number.
    pub(crate) fn entries(&self) -> impl Iterator<Item = GroupedRow> {
        let experts = (0..self.rows.count).flat_map(|token| &self.rows.row(token)[..self.per_token]);
        experts.zip(0..).map(|(&expert, row)| GroupedRow { matrix: expert as u32, row })
    }

    /// Writes each token's weighted sum of its rows of `results`, which has one for each choice.
    pub(crate) fn combine<L: Lanes>(
        &self,
        lanes: L,
        threads: &mut Threads,
        results: Rows<'_>,
        to: &Writer<'_>,
    ) {
        for_rows(
            lanes,
            threads,
            self.rows.count,
            #[inline(always)]
            |_, tokens| {
                for token in tokens {
                    let weights = &self.rows.row(token)[self.per_token..][..self.per_token];
                    for line in 0..results.width / LANES {
                        let mut sum = lanes.splat(0.0);
                        for (choice, &weight) in (token * self.per_token..).zip(weights) {
                            let result = lanes.load(&results.lines(choice)[line]);
                            sum = lanes.mul_then_add(result, lanes.splat(weight), sum);
                        }
                        // SAFETY: only this task writes this token.
                        unsafe { to.write(lanes, token, line * LANES, sum) };
                    }
                }
            },
        );
    }
}
