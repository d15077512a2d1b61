//! Checks a device's sampler on models that are made to test it.

use baton_core::{Draw, LogitEdit, LogitEdits, TokenId};
use baton_engine::{Executor, Pick, Step};
use baton_fixtures::{self as fixtures, POISON};
use baton_quant::KvEncoding;

use super::Conformance;
use crate::sampling::{check_draw, check_random_draws};
use crate::{Driver, Outcome, ensure};

impl Conformance<'_> {
    /// [`Driver::check_sampler`] over `vocab` logits.
    pub fn samples_as_the_plain_sampler(&self, vocab: usize, draws: usize) -> Outcome {
        let checkpoint = fixtures::random_checkpoint(&[("vocab_size", vocab.into())])?;
        self.driver(&checkpoint, 64)?.check_sampler(draws)
    }

    /// Checks that filters keep ties together and that the lowest id wins one, that a row with NaN or with every token
    /// masked fails alone, and that one forward pass can be sampled in several calls.
    pub fn samples_ties_and_failures(&self) -> Outcome {
        // Each logit comes four times, a quarter of the vocabulary apart.
        let checkpoint = fixtures::poisoned("llama", None, KvEncoding::Bf16, |head| {
            let quarter = head.len() / 4;
            for copy in 1..4 {
                head.copy_within(..quarter, copy * quarter);
            }
        })?;
        let mut driver = self.driver(&checkpoint, 64)?;
        check_random_draws(&mut driver, POISON.index(), 64)?;
        check_failures(&mut driver)
    }
}

fn check_failures(driver: &mut Driver) -> Outcome {
    let warm = Draw { temperature: 0.8, top_p: 0.9, logprobs: Some(3), ..Draw::default() };
    let masked = |edits: LogitEdits, draw: &Draw| Draw { edits, ..draw.clone() };
    let only_token_3 = LogitEdits { allowed: vec![1 << 3], ..LogitEdits::default() };
    let banned = vec![LogitEdit { penalty: f32::INFINITY, ..LogitEdit::neutral(TokenId(3)) }];
    let cases = [
        (POISON, Draw::default()),
        (TokenId(1), warm.clone()),
        (POISON, warm.clone()),
        (TokenId(2), masked(LogitEdits { sparse: banned, ..only_token_3.clone() }, &warm)),
        (POISON, Draw { given: Some(TokenId(5)), logprobs: Some(0), ..Draw::default() }),
        (
            TokenId(3),
            masked(LogitEdits { first_masked: Some(TokenId(3)), ..only_token_3.clone() }, &Draw::default()),
        ),
        (TokenId(4), masked(only_token_3, &warm)),
    ];
    driver.free_all_pages();
    let mut step = Step { hidden: vec![1], ..Step::default() };
    for (token, _) in &cases {
        let inputs = driver.sequence(vec![*token], 1).add_row(&mut step, 0..1);
        step.outputs.extend(inputs);
    }
    driver.executor.forward(&step)?;
    let picks: Vec<Pick> =
        (0..).zip(cases).map(|(output, (_, draw))| Pick { output, slot: None, draw }).collect();
    for (call, picks) in picks.chunks(3).enumerate() {
        let logits = picks.iter().map(|pick| driver.read_logits(pick.output as usize));
        let logits = logits.collect::<Outcome<Vec<_>>>()?;
        for ((pick, raw), drawn) in picks.iter().zip(&logits).zip(driver.draw(picks)?) {
            let output = pick.output;
            let should_succeed = [1, 6].contains(&pick.output);
            ensure!(drawn.is_some() == should_succeed, "output {output} gave {drawn:?} for {:?}", pick.draw);
            check_draw(raw, &pick.draw, drawn.as_ref())?;
        }
        let has_hidden = !driver.readback.hidden.is_empty();
        ensure!(
            has_hidden == (call == 0),
            "hidden states must come with a step's first readback, and no other"
        );
    }
    Ok(())
}
