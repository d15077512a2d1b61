//! Checks of keys and values in [`KvEncoding::Int8`].

use baton_quant::KvEncoding;

use super::{Conformance, Scenario};
use crate::Outcome;

impl Scenario {
    /// The same scenario with an int8 cache.
    pub const fn in_int8(self) -> Self {
        Self { kv_encoding: KvEncoding::Int8, ..self }
    }
}

impl Conformance<'_> {
    /// With an int8 cache, one of the tiny models matches the interpreter and keeps its bits under each of
    /// [`Scenario::masks`], and a copied page takes its scales along.
    pub fn works_with_an_int8_cache(&self, model: &'static str) -> Outcome {
        for mask in Scenario::masks(model) {
            let scenario = Scenario { tokens: 64, ..mask.in_int8() };
            self.matches_reference(scenario)?;
            self.is_invariant(scenario)?;
        }
        self.driver(&Scenario::of(model).in_int8().checkpoint()?, 64)?.check_transfers()
    }
}
