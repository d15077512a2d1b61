//! Checks the copies that a device makes within its own memory.

use baton_core::{Draw, SlotId};
use baton_engine::{Executor, Input, Pick, Step, Transfer};

use crate::sequence::Sequence;
use crate::{Driver, Outcome, SeededRng, ensure};

/// One whole page, and part of a second.
const PROMPT: usize = 27;

impl Driver {
    /// Checks that a copied page gives the same logits as its original. Also checks that logits which are kept across
    /// other steps give the same draw, and leave its token in the slot on every rank.
    pub fn check_transfers(&mut self) -> Outcome {
        self.free_all_pages();
        let mut rng = SeededRng::new(5);
        let mut original = self.sequence(rng.tokens(PROMPT + 1, self.vocab), 1);
        let other = self.sequence(rng.tokens(PROMPT, self.vocab), 1);
        self.prefill(&original, PROMPT - 1)?;
        self.prefill(&other, PROMPT)?;
        self.executor.forward(&one_token(&original, PROMPT - 1))?;
        let plain = self.draw(&[pick(0, None)])?;

        let mut copy = original.clone();
        for (table, others) in copy.tables.iter_mut().zip(&other.tables) {
            self.executor.transfer(&[Transfer::Page { from: table[1], to: others[1] }])?;
            table[1] = others[1];
        }
        if let Some(index) = copy.state_at(PROMPT - 1) {
            for (page, &to) in copy.states[index].iter_mut().zip(&other.states[0]) {
                self.executor.transfer(&[Transfer::Page { from: *page, to }])?;
                *page = to;
            }
        }
        self.executor.forward(&one_token(&copy, PROMPT - 1))?;
        let copied = self.draw(&[pick(0, None)])?;
        ensure!(copied == plain, "a copied page gave {copied:?}, and its original {plain:?}");

        let slot = SlotId(self.capacity.slots - 1);
        self.executor.forward(&one_token(&original, PROMPT - 1))?;
        self.executor.transfer(&[Transfer::KeepLogits { output: 0, slot }])?;
        self.draw(&[])?;
        self.executor.forward(&one_token(&other, 0))?;
        self.executor.transfer(&[Transfer::RestoreLogits { slot, output: 2 }])?;
        let kept = self.draw(&[pick(2, Some(slot))])?;
        ensure!(kept == plain, "kept logits gave {kept:?}, and fresh ones {plain:?}");

        original.tokens[PROMPT] = plain[0].as_ref().ok_or("no token was drawn")?.token;
        let by_host = one_token(&original, PROMPT);
        let by_slot = Step { inputs: vec![Input::Slot(slot)], ..by_host.clone() };
        let same = logits_of(self, &by_slot)? == logits_of(self, &by_host)?;
        ensure!(same, "the token of kept logits did not reach its slot");
        Ok(())
    }
}

fn one_token(sequence: &Sequence, position: usize) -> Step {
    let mut step = Step::default();
    step.outputs = sequence.add_row(&mut step, position..position + 1).collect();
    step
}

fn pick(output: u32, slot: Option<SlotId>) -> Pick {
    Pick { output, slot, draw: Draw { logprobs: Some(20), ..Draw::default() } }
}

fn logits_of(driver: &mut Driver, step: &Step) -> Outcome<Vec<f32>> {
    driver.executor.forward(step)?;
    let logits = driver.read_logits(0)?;
    driver.draw(&[])?;
    Ok(logits)
}
