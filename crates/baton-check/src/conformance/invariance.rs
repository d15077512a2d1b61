//! Checks that a token's bits depend only on the tokens before it.

use std::ops::Range;

use baton_core::PageId;
use baton_engine::Step;
use baton_fixtures::{self as fixtures, POISON};
use baton_model::{Checkpoint, PAGE_TOKENS, Window};

use super::{Conformance, Scenario};
use crate::driver::{TokenResult, cut_into_rows};
use crate::sequence::Sequence;
use crate::{Driver, Outcome, SeededRng, batches, ensure};

/// Row lengths, in blocks, that start and end on every side of a page's edge.
const RAGGED: [usize; 12] = [1, 1, 13, 1, 1, 17, 2, 33, 1, 7, 16, 70];
/// How many of a sequence's last blocks are run one block to a step, as in a decode.
const DECODED_BLOCKS: usize = 6;
const MAX_NEIGHBOURS: usize = 18;

impl Conformance<'_> {
    /// Checks that logits and hidden states have the same bits however the sequence is cut into rows, whatever shares
    /// its steps, and in any pages. To expose stray reads, NaN fills one neighbour, the unwritten ends of the
    /// sequence's pages, and the page that replaces those outside its window.
    pub fn is_invariant(&self, scenario: Scenario) -> Outcome {
        let checkpoint = fixtures::poisoned(scenario.model, scenario.window, scenario.kv_encoding, |_| ())?;
        self.is_invariant_on(&checkpoint, scenario.tokens, scenario.block)
            .map_err(|error| format!("{scenario:?}: {error}").into())
    }

    /// Logits and hidden states have the same bits as on `other`, which may have another number of ranks.
    pub fn has_the_bits_of(
        &self,
        other: &Conformance<'_>,
        checkpoint: &Checkpoint,
        tokens: usize,
    ) -> Outcome {
        compare(
            &other.results(checkpoint, tokens, 1)?,
            &self.results(checkpoint, tokens, 1)?,
            "between the two",
        )
    }

    /// [`Self::is_invariant`] for any model of at least 512 tokens. Unless it is [poisoned](fixtures::poisoned),
    /// the stale values are finite.
    pub fn is_invariant_on(&self, checkpoint: &Checkpoint, tokens: usize, block: u32) -> Outcome {
        let mut driver = self.driver(checkpoint, tokens)?;
        let mut rng = SeededRng::new(2);
        let sequence = driver.sequence(rng.tokens(tokens, POISON.index()), block);
        let plain = driver.run_alone(&sequence, driver.scorable_rows(tokens, block))?;
        ensure!(
            plain.iter().all(|result| result.hidden.iter().all(|x| x.is_finite())),
            "a state is not finite"
        );

        let whole = driver.run_alone(&sequence, cut_into_rows(tokens, &[driver.longest_row()]))?;
        compare(&plain, &whole, "in the longest rows")?;

        let stale = driver.sequence(vec![POISON; tokens.next_multiple_of(PAGE_TOKENS) + PAGE_TOKENS], 1);
        driver.prefill(&stale, stale.tokens.len())?;
        // Shuffling also moves pages from one cache group to another.
        let mut pages: Vec<PageId> = stale.pages().collect();
        for index in 1..pages.len() {
            pages.swap(index, rng.below(index + 1));
        }
        let stand_in = pages.pop().ok_or("the sequence has no pages")?;
        let groups = &checkpoint.program().cache.groups;
        let mut sequence =
            Sequence::new(sequence.tokens, driver.shape, 2, &mut pages.into_iter()).in_blocks(block);
        let neighbours = neighbours(&mut driver, &mut rng)?;
        let mut crowded = Vec::new();
        for positions in ragged_rows(tokens, block as usize, driver.longest_row()) {
            for (table, &window) in sequence.tables.iter_mut().zip(groups) {
                drop_unseen_pages(table, positions.start, window, stand_in);
            }
            crowded.extend(run_among_neighbours(&mut driver, &sequence, positions, &neighbours, &mut rng)?);
        }
        compare(&plain, &crowded, "in ragged rows, among others, in stale and shuffled pages")
    }

    /// [`Driver::check_slots`] on one of the tiny models.
    pub fn feeds_tokens_through_slots(&self, model: &str) -> Outcome {
        self.driver(&fixtures::open_fixture(model)?, 64)?.check_slots()
    }

    /// [`Driver::check_states`] on one of the tiny models.
    pub fn reads_and_writes_states(&self, model: &str) -> Outcome {
        self.driver(&fixtures::open_fixture(model)?, 64)?.check_states()
    }

    /// [`Driver::check_transfers`] on one of the tiny models.
    pub fn copies_pages_and_keeps_logits(&self, model: &str) -> Outcome {
        self.driver(&fixtures::open_fixture(model)?, 64)?.check_transfers()
    }
}

fn compare(plain: &[TokenResult], other: &[TokenResult], how: &str) -> Outcome {
    batches::compare(0, other, plain, batches::same_bits).map_err(|error| format!("{how}, {error}").into())
}

fn ragged_rows(tokens: usize, block: usize, longest: usize) -> Vec<Range<usize>> {
    let prefilled = tokens.saturating_sub(DECODED_BLOCKS * block);
    let mut rows = cut_into_rows(prefilled, &RAGGED.map(|blocks| longest.min(blocks * block)));
    rows.extend((prefilled..tokens).step_by(block).map(|start| start..start + block));
    rows
}

/// Replaces the pages that no token from `position` on can see with `stand_in`, as the engine does.
fn drop_unseen_pages(table: &mut [PageId], position: usize, window: Option<Window>, stand_in: PageId) {
    let Some(Window { size, sinks }) = window else { return };
    let unseen = sinks.div_ceil(PAGE_TOKENS)..(position + 1).saturating_sub(size) / PAGE_TOKENS;
    for page in unseen {
        table[page] = stand_in;
    }
}

/// Short sequences, computed in full so that any part of them can run again. The first is all NaN.
fn neighbours(driver: &mut Driver, rng: &mut SeededRng) -> Outcome<Vec<Sequence>> {
    let mut sequences = vec![driver.sequence(vec![POISON; 5], 1)];
    for index in 1..MAX_NEIGHBOURS.min(driver.capacity.slots as usize / 2) {
        sequences.push(driver.sequence(rng.tokens(if index < 3 { 21 } else { 1 }, POISON.index()), 1));
    }
    for sequence in sequences.iter().filter(|sequence| sequence.tokens.len() > 1) {
        driver.prefill(sequence, sequence.tokens.len())?;
    }
    Ok(sequences)
}

/// Runs one row of `sequence` at a random place among the rows of a random number of neighbours.
fn run_among_neighbours(
    driver: &mut Driver,
    sequence: &Sequence,
    positions: Range<usize>,
    neighbours: &[Sequence],
    rng: &mut SeededRng,
) -> Outcome<Vec<TokenResult>> {
    let crowd = &neighbours[..rng.choose(&[0, 1, 3, 4, 8, MAX_NEIGHBOURS]).min(neighbours.len())];
    let (before, after) = crowd.split_at(rng.below(crowd.len() + 1));
    let mut room = driver.capacity.step_tokens as usize - positions.len();
    // A step of decodes alone may take a path of its own on the device.
    let longest = rng.choose(&[1, 1, 20]);
    let mut add = |step: &mut Step, others: &[Sequence]| {
        for other in others {
            let end = other.tokens.len();
            let length = end.min(room).min(1 + rng.below(longest));
            if length > 0 {
                room -= length;
                let start = if other.can_start_at(end - length) { end - length } else { 0 };
                let inputs = other.add_row(step, start..start + length);
                step.outputs.push(inputs.end - 1);
            }
        }
    };
    let mut step = Step::default();
    add(&mut step, before);
    let inputs = sequence.add_row(&mut step, positions);
    add(&mut step, after);
    driver.run_step(step, inputs)
}
