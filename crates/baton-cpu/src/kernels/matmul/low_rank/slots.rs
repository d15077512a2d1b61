//! A rank's adapter slots, which other threads fill while steps run.

use std::ops::Index;
use std::sync::{Arc, OnceLock};

use baton_core::AdapterSlot;
use baton_model::program::BufferId;
use baton_model::{AdapterWriter, Program};

use super::weights::{AdapterWeights, ProductTable};
use crate::CpuError;
use crate::lanes::{Kernels, with_lanes};

pub(crate) struct Adapters {
    products: Arc<ProductTable>,
    /// One cell for each slot. Loading an adapter replaces the slot's cell with a new one, which the loading thread
    /// fills once. Steps can therefore read the slots without a lock.
    slots: Vec<Arc<OnceLock<AdapterWeights>>>,
    slot_bytes: usize,
}

impl Adapters {
    pub(crate) fn new(program: &Program) -> Self {
        Self {
            products: Arc::new(ProductTable::new(program)),
            slots: (0..program.adapter_slots.count).map(|_| Arc::default()).collect(),
            slot_bytes: program.adapter_slots.bytes,
        }
    }

    pub(crate) fn is_filled(&self, slot: AdapterSlot) -> bool {
        self.slots.get(slot.index()).is_some_and(|cell| cell.get().is_some())
    }

    /// The number, in the [`ProductTable`], of the first product of the operation that writes `output`.
    pub(crate) fn first_product(&self, output: BufferId) -> usize {
        self.products.first_product(output)
    }

    /// Empties `slot`, and returns a function that another thread calls to fill it.
    pub(crate) fn writer(&mut self, kernels: Kernels, slot: AdapterSlot) -> Result<AdapterWriter, CpuError> {
        let cell = self.slots.get_mut(slot.index()).ok_or(CpuError::Misuse("it has no such adapter slot"))?;
        let old = std::mem::take(cell);
        let cell = Arc::clone(cell);
        let products = Arc::clone(&self.products);
        let slot_bytes = self.slot_bytes;
        Ok(Box::new(move |shard| {
            // The old adapter is freed here, on the loading thread, because freeing it on the rank's thread would
            // delay a step.
            drop(old);
            if size_of_val(shard.values.as_slice()) > slot_bytes {
                return Err(CpuError::Misuse("an adapter is larger than its slot").into());
            }
            let weights = with_lanes!(kernels, |lanes| AdapterWeights::pack(lanes, &products, shard))?;
            cell.get_or_init(|| weights);
            Ok(())
        }))
    }
}

impl Index<AdapterSlot> for Adapters {
    type Output = AdapterWeights;

    #[inline(always)]
    fn index(&self, slot: AdapterSlot) -> &AdapterWeights {
        self.slots[slot.index()].get().expect("a step names only slots that are filled")
    }
}
