//! Checks a device's adapters, and its loading of new weights.

use std::sync::Arc;

use baton_core::AdapterSlot;
use baton_fixtures as fixtures;
use baton_model::program::AdapterSlots;
use baton_model::{Adapter, Checkpoint};

use super::{Agreement, Conformance};
use crate::adapters::record;
use crate::{AdapterCheck, Baseline, Driver, Outcome, ensure};

const SLOT: AdapterSlot = AdapterSlot(0);

impl Conformance<'_> {
    /// With one of the [`ADAPTERS`](fixtures::ADAPTERS), log-probs, greedy tokens and the last hidden state are those
    /// of PEFT in f32.
    pub fn matches_peft(&self, adapter: &str) -> Outcome<Agreement> {
        let (base, weights) = fixtures::open_adapter(adapter)?;
        let start = |tokens| self.driver_with(&base, Arc::new(weights), tokens);
        super::accuracy::score_cases(adapter, None, start, Some(SLOT))
    }

    /// Passes an [`AdapterCheck`], with results that are the interpreter's but for rounding. The base model has the
    /// bits that it has without slots.
    pub fn applies_adapters(&self, checkpoint: &Checkpoint) -> Outcome {
        let found = self.adapter_results(checkpoint)?;
        let expected = Self::reference().adapter_results(checkpoint)?;
        for (index, (found, expected)) in found.iter().zip(&expected).enumerate() {
            found.require_close_to(expected).map_err(|error| format!("for sequence {index}, {error}"))?;
        }
        let without_slots = record(&mut self.driver(checkpoint, 64)?, None)?;
        found[0]
            .require_same_as(&without_slots)
            .map_err(|error| format!("with and without slots, {error}").into())
    }

    /// Adapters give the same bits as on `other`, which may have another number of ranks.
    pub fn adapters_have_the_bits_of(&self, other: &Conformance<'_>, checkpoint: &Checkpoint) -> Outcome {
        let found = self.adapter_results(checkpoint)?;
        let expected = other.adapter_results(checkpoint)?;
        found.iter().zip(&expected).try_for_each(|(found, expected)| found.require_same_as(expected))
    }

    /// Checks that a device which has run other weights, and then loads `checkpoint`, gives the same bits as one that
    /// started with `checkpoint`, with and without an adapter. The checkpoint must not have random weights.
    pub fn loads_new_weights(&self, checkpoint: &Checkpoint) -> Outcome {
        let other = checkpoint.with_other_weights();
        let adapter = Arc::new(Adapter::random(checkpoint.program(), 1, |_| 8));
        let both = |driver: &mut Driver| Outcome::Ok([record(driver, None)?, record(driver, Some(SLOT))?]);
        let expected = both(&mut self.driver_with(checkpoint, Arc::clone(&adapter), 64)?)?;
        let mut driver = self.driver_with(&other, adapter, 64)?;
        let before = both(&mut driver)?;
        ensure!(
            before[0].require_same_as(&expected[0]).is_err(),
            "the two checkpoints have the same weights"
        );
        checkpoint.check_replaces(&other)?;
        driver.executor.reload(checkpoint)?;
        both(&mut driver)?
            .iter()
            .zip(&expected)
            .try_for_each(|(found, expected)| found.require_same_as(expected))
    }

    fn adapter_results(&self, checkpoint: &Checkpoint) -> Outcome<Vec<Baseline>> {
        let check = AdapterCheck::new(checkpoint);
        check.run(&mut self.driver(&check.checkpoint, 64)?)
    }

    /// [`Self::driver`], with `adapter` in its only slot.
    pub(super) fn driver_with(
        &self,
        base: &Checkpoint,
        adapter: Arc<Adapter>,
        tokens: usize,
    ) -> Outcome<Driver> {
        let slots = AdapterSlots { count: 1, bytes: adapter.spec().bytes as usize };
        let mut driver = self.driver(&base.with_adapter_slots(slots), tokens)?;
        driver.executor.load_adapter_now(SLOT, adapter)?;
        Ok(driver)
    }
}
