//! Checks step-ahead: a drawn token stays on the device, and the next step reads it there.

use baton_core::{Draw, Drawn, LogitEdits, NoiseKey, SlotId, TokenId};
use baton_engine::{Executor, Input, Pick, Step};

use crate::sequence::Sequence;
use crate::{Driver, Outcome, SeededRng, ensure};

const SLOT_STEPS: usize = 6;

impl Driver {
    /// Checks that tokens which stay in their slots on the device give the same draws as tokens that the host feeds in.
    pub fn check_slots(&mut self) -> Outcome {
        self.free_all_pages();
        let mut rng = SeededRng::new(3);
        let mut sequences = Vec::new();
        for prompt in [1, 13, 30] {
            let sequence = self.sequence(rng.tokens(prompt + SLOT_STEPS, self.vocab), 1);
            self.prefill(&sequence, prompt - 1)?;
            sequences.push(sequence);
        }
        let ahead = decode_ahead(self, &sequences)?;
        for (index, sequence) in sequences.iter_mut().enumerate() {
            self.rewind(sequence, sequence.tokens.len() - SLOT_STEPS - 1)?;
            for (round, ahead) in ahead.iter().enumerate() {
                let position = sequence.tokens.len() - SLOT_STEPS - 1 + round;
                let mut step = Step::default();
                step.outputs = sequence.add_row(&mut step, position..position + 1).collect();
                self.executor.forward(&step)?;
                let plain =
                    self.draw(&[Pick { output: 0, slot: None, draw: slot_draw(index, round) }])?.remove(0);
                let ahead = &ahead[index];
                ensure!(
                    plain == *ahead,
                    "sequence {index} drew {ahead:?} in round {round} through its slot, and {plain:?} without"
                );
                sequence.tokens[position + 1] = plain.map_or(TokenId(0), |drawn| drawn.token);
            }
        }
        Ok(())
    }
}

/// The draw of one sequence in one round. One of them masks every token and fails, which must leave token 0 in its
/// slot.
fn slot_draw(sequence: usize, round: usize) -> Draw {
    let allowed = if (sequence, round) == (1, 2) { vec![0] } else { Vec::new() };
    Draw {
        edits: LogitEdits { allowed, ..LogitEdits::default() },
        temperature: sequence as f32 * 0.7,
        noise: NoiseKey::new(4, sequence as u32, round as u32),
        logprobs: Some(2),
        ..Draw::default()
    }
}

/// The step-ahead loop. Returns each round's draws, one for each sequence.
fn decode_ahead(driver: &mut Driver, sequences: &[Sequence]) -> Outcome<Vec<Vec<Option<Drawn>>>> {
    let last_slot = driver.capacity.slots - 1;
    let slot = |index: usize| SlotId([last_slot, 0, 1][index]);
    let mut rounds = Vec::new();
    for round in 0..SLOT_STEPS {
        let mut step = Step::default();
        let mut picks = vec![Pick::default(); sequences.len()];
        // Rows change places from step to step, and picks are in another order than outputs.
        for index in (0..sequences.len()).map(|row| (row + round) % sequences.len()) {
            let position = sequences[index].tokens.len() - SLOT_STEPS - 1 + round;
            let input = sequences[index].add_row(&mut step, position..position + 1).start;
            if round > 0 {
                step.inputs[input as usize] = Input::Slot(slot(index));
            }
            step.outputs.push(input);
            picks[index] = Pick { output: input, slot: Some(slot(index)), draw: slot_draw(index, round) };
        }
        driver.executor.forward(&step)?;
        if round > 0 {
            rounds.push(driver.collect(picks.len())?);
        }
        driver.executor.sample(&picks)?;
    }
    rounds.push(driver.collect(sequences.len())?);
    Ok(rounds)
}
