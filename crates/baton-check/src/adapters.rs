//! Checks that adapters which share a step affect neither one another nor the base model.

use std::ops::Range;
use std::sync::Arc;

use baton_core::AdapterSlot;
use baton_engine::Step;
use baton_model::program::{AdapterSlots, MAX_ADAPTER_RANK};
use baton_model::{Adapter, Checkpoint};

use crate::batches::{compare, same_bits};
use crate::{Baseline, Driver, Outcome, SeededRng, ensure};

const TOKENS: usize = 24;
/// The positions that every sequence computes in each shared step: a long chunk, a short chunk, and two decodes.
const SHARED_ROWS: [Range<usize>; 4] = [0..19, 19..22, 22..23, 23..24];

/// A check with random adapters for one model.
pub struct AdapterCheck {
    /// The model, with a slot for each adapter. The check's driver must run this checkpoint.
    pub checkpoint: Checkpoint,
    /// The first has LoRA rank 16 on every layer, and the second has varying ranks. The third updates only a few
    /// layers, and has the highest possible rank on the first of them.
    adapters: [Arc<Adapter>; 3],
}

impl AdapterCheck {
    /// Makes the random adapters.
    pub fn new(checkpoint: &Checkpoint) -> Self {
        let random = |seed, rank_of: fn(usize) -> usize| {
            Arc::new(Adapter::random(checkpoint.program(), seed, rank_of))
        };
        let adapters = [
            random(1, |_| 16),
            random(2, |place| [4, 0, 40, 8, 17][place % 5]),
            random(3, |place| if place == 0 { MAX_ADAPTER_RANK } else { 8 * usize::from(place % 4 == 3) }),
        ];
        let bytes = adapters.iter().map(|adapter| adapter.spec().bytes as usize).max().unwrap_or(0);
        Self {
            checkpoint: checkpoint.with_adapter_slots(AdapterSlots { count: adapters.len(), bytes }),
            adapters,
        }
    }

    /// Runs one list of tokens with the base model and with each adapter: alone, then all in the same steps, then after
    /// one adapter has replaced another in its slot. Returns the results of running alone, with the base model's first.
    pub fn run(&self, driver: &mut Driver) -> Outcome<Vec<Baseline>> {
        driver.free_all_pages();
        let mut alone = vec![record(driver, None)?];
        for (slot, adapter) in (0..).map(AdapterSlot).zip(&self.adapters) {
            driver.executor.load_adapter_now(slot, Arc::clone(adapter))?;
            let own = record(driver, Some(slot))?;
            ensure!(own.require_same_as(&alone[0]).is_err(), "the adapter in slot {slot} has no effect");
            alone.push(own);
        }
        check_together(driver, &alone)?;

        let slot = AdapterSlot(0);
        let sparse = self.adapters.len() - 1;
        driver.executor.load_adapter_now(slot, Arc::clone(&self.adapters[sparse]))?;
        let outcome = record(driver, Some(slot))?.require_same_as(&alone[1 + sparse]);
        outcome.map_err(|error| format!("in a slot that held another adapter, {error}"))?;
        let outcome = record(driver, None)?.require_same_as(&alone[0]);
        outcome.map_err(|error| format!("for the base model, once adapters have run, {error}"))?;
        Ok(alone)
    }
}

pub(crate) fn record(driver: &mut Driver, adapter: Option<AdapterSlot>) -> Outcome<Baseline> {
    let sequence = driver.sequence(SeededRng::new(7).tokens(TOKENS, driver.vocab), 1);
    Baseline::of(driver, sequence.with_adapter(adapter))
}

/// Runs the sequences again in shared steps. One adapter has two rows, which are not adjacent.
fn check_together(driver: &mut Driver, alone: &[Baseline]) -> Outcome {
    let order = [1, 0, 2, 1, 3].map(|index| &alone[index]);
    let sequences =
        order.map(|own| driver.sequence(own.sequence.tokens.clone(), 1).with_adapter(own.sequence.adapter));
    for positions in SHARED_ROWS {
        let mut step = Step::default();
        for sequence in &sequences {
            sequence.add_row(&mut step, positions.clone());
        }
        let inputs = 0..step.inputs.len() as u32;
        let results = driver.run_step(step, inputs)?;
        for (found, own) in results.chunks(positions.len()).zip(order) {
            let whose = own
                .sequence
                .adapter
                .map_or("the base model".into(), |slot| format!("the adapter in slot {slot}"));
            compare(positions.start, found, &own.results[positions.clone()], same_bits)
                .map_err(|error| format!("for {whose}, among other adapters, {error}"))?;
        }
    }
    Ok(())
}
