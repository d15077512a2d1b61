//! Checks every way in which the engine reads and writes recurrent states.

use std::ops::Range;

use baton_core::PageId;
use baton_engine::{MAX_STATE_WRITES, Step};
use baton_model::PAGE_TOKENS;

use crate::batches::{compare, same_bits};
use crate::driver::TokenResult;
use crate::sequence::{Sequence, Snapshot};
use crate::{Driver, Outcome, SeededRng, ensure};

const TOKENS: usize = 40;
/// After how many tokens a state is written. The first is within the convolution's width of the start, and the last two
/// are adjacent.
const SNAPSHOTS: [usize; MAX_STATE_WRITES] = [2, 16, 31, 32];

impl Driver {
    /// Checks that a state gives the same bits whether it was written inside a row, at a row's end or over the state
    /// that the row read. Also checks that a row which writes elsewhere or nowhere, as with rejected drafts, leaves the
    /// state unchanged.
    pub fn check_states(&mut self) -> Outcome {
        ensure!(self.is_recurrent(), "the model has no recurrent layers");
        self.free_all_pages();
        let sequence =
            self.sequence_with_states(SeededRng::new(12).tokens(TOKENS, self.vocab), MAX_STATE_WRITES + 1);
        let (spare, states) = sequence.states.split_first().ok_or("the sequence has no state")?;
        let snapshot = |(tokens, pages): (usize, _)| Snapshot { tokens, pages };
        let snapshots: Vec<_> =
            SNAPSHOTS.into_iter().zip(states.iter().map(Vec::as_slice)).map(snapshot).collect();
        let plain = self.run_with_states(&sequence, 0..TOKENS, None, &snapshots)?;
        let require = |how: &str, start: usize, found: Vec<TokenResult>| -> Outcome {
            compare(start, &found, &plain[start..], same_bits)
                .map_err(|error| format!("{how}, {error}").into())
        };

        for &Snapshot { tokens: start, pages } in &snapshots {
            let found = self.run_with_states(&sequence, start..TOKENS, Some(pages), &[])?;
            require("after a snapshot inside a row", start, found)?;
            let found = self.run_with_states(
                &sequence,
                start..start + 1,
                Some(pages),
                &[Snapshot { tokens: 1, pages: spare }],
            )?;
            require("after a row that wrote no state", start, found)?;
            let found = self.run_with_states(&sequence, start + 1..TOKENS, Some(spare), &[])?;
            require("after a decode that wrote another state", start + 1, found)?;
        }

        // One accepted token and three drafts. The two states written are for accepting none of the drafts, and all.
        let Snapshot { tokens: start, pages } = snapshots[1];
        let writes = [Snapshot { tokens: 1, pages }, Snapshot { tokens: 4, pages: spare }];
        self.run_with_states(&sequence, start..start + 4, Some(pages), &writes)?;
        for Snapshot { tokens, pages } in writes {
            let found = self.run_with_states(&sequence, start + tokens..TOKENS, Some(pages), &[])?;
            require("after a row that wrote over its own state", start + tokens, found)?;
        }

        let Snapshot { tokens: start, pages } = snapshots[3];
        require(
            "beside another row that read its state",
            start,
            self.run_beside_fork(&sequence, start, pages)?,
        )
    }

    fn run_with_states(
        &mut self,
        sequence: &Sequence,
        positions: Range<usize>,
        read: Option<&[PageId]>,
        writes: &[Snapshot<'_>],
    ) -> Outcome<Vec<TokenResult>> {
        let mut step = Step::default();
        let inputs = sequence.add_row_with(&mut step, positions, read, writes);
        self.run_step(step, inputs)
    }

    /// Continues the sequence from `state`, at the page boundary `start`. An earlier row of the same step continues
    /// from that state with other tokens.
    fn run_beside_fork(
        &mut self,
        sequence: &Sequence,
        start: usize,
        state: &[PageId],
    ) -> Outcome<Vec<TokenResult>> {
        let mut fork = self.sequence_with_states(SeededRng::new(13).tokens(TOKENS, self.vocab), 1);
        let shared = start / PAGE_TOKENS;
        for (table, own) in fork.tables.iter_mut().zip(&sequence.tables) {
            table[..shared].copy_from_slice(&own[..shared]);
        }
        let mut step = Step::default();
        let write = Snapshot { tokens: TOKENS - start, pages: &fork.states[0] };
        fork.add_row_with(&mut step, start..TOKENS, Some(state), &[write]);
        let inputs = sequence.add_row_with(&mut step, start..TOKENS, Some(state), &[]);
        self.run_step(step, inputs)
    }
}
