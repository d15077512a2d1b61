//! Checks the copies that a device makes within its own memory.

use baton_core::{Draw, SlotId};
use baton_engine::{Input, Pick, Step, Transfer};

use super::driver::{Driver, Sequence};
use super::{Conformance, Dice, Outcome, ensure, fixtures};

/// One whole page, and part of a second.
const PROMPT: usize = 27;

impl Conformance<'_> {
    /// A copied page gives the logits that its original gives. Logits that are kept over other steps
    /// give the same draw, and leave it in its slot on every rank.
    pub fn copies_pages_and_keeps_logits(&self, model: &str) -> Outcome {
        let checkpoint = fixtures::open_fixture(model)?;
        let (mut driver, mut dice) = (self.driver(&checkpoint, 64)?, Dice::new(5));
        let mut original = driver.sequence(dice.tokens(PROMPT + 1, checkpoint.shape().vocab), 1);
        let other = driver.sequence(dice.tokens(PROMPT, checkpoint.shape().vocab), 1);
        driver.prefill(&original, PROMPT - 1)?;
        driver.prefill(&other, PROMPT)?;
        driver.executor.forward(&one_token(&original, PROMPT - 1))?;
        let plain = driver.draw(&[pick(0, None)])?;

        let copy = Sequence { pages: vec![original.pages[0], other.pages[1]], ..original.clone() };
        driver.executor.transfer(&[Transfer::Page { from: original.pages[1], to: copy.pages[1] }])?;
        driver.executor.forward(&one_token(&copy, PROMPT - 1))?;
        let copied = driver.draw(&[pick(0, None)])?;
        ensure!(copied == plain, "{model}: a copied page gave {copied:?}, and its original {plain:?}");

        let slot = SlotId(driver.capacity.slots - 1);
        driver.executor.forward(&one_token(&original, PROMPT - 1))?;
        driver.executor.transfer(&[Transfer::KeepLogits { output: 0, slot }])?;
        driver.draw(&[])?;
        driver.executor.forward(&one_token(&other, 3))?;
        driver.executor.transfer(&[Transfer::RestoreLogits { slot, output: 2 }])?;
        let kept = driver.draw(&[pick(2, Some(slot))])?;
        ensure!(kept == plain, "{model}: kept logits gave {kept:?}, and fresh ones {plain:?}");

        original.tokens[PROMPT] = plain[0].as_ref().ok_or("no token was drawn")?.token;
        let by_host = one_token(&original, PROMPT);
        let by_slot = Step { inputs: vec![Input::Slot(slot)], ..by_host.clone() };
        let same = logits_of(&mut driver, &by_slot)? == logits_of(&mut driver, &by_host)?;
        ensure!(same, "{model}: the token of kept logits did not reach its slot");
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
