//! The settings of a simulated worker.

use baton_core::{CacheKind, Role};
use baton_proto::link::Version;
use rand::prelude::*;

use super::weights::AdapterSettings;

/// How one worker differs from another of the same model.
#[derive(Clone, Copy)]
pub(super) struct Settings {
    /// The pages of its KV pool beyond those of one whole context.
    pub(super) spare_pages: u32,
    pub(super) slots: u32,
    pub(super) version: Version,
    pub(super) role: Role,
    pub(super) host_pages: usize,
    pub(super) adapters: AdapterSettings,
}

impl Settings {
    pub(super) fn random(kinds: &[CacheKind], share_of_old: f64, random: &mut StdRng) -> Self {
        // Recurrent states take pages too. Without a larger pool, few sequences would run together or leave a
        // snapshot.
        let has_state = matches!(kinds.last(), Some(CacheKind::State { .. }));
        let spare_pages = random.random_range(0..if has_state { 40 } else { 12 });
        let slots = random.random_range(2..8);
        if random.random_bool(share_of_old) {
            return Self {
                spare_pages,
                slots,
                version: Version::EVEN_IF_DRAINING,
                role: Role::Both,
                host_pages: 0,
                adapters: AdapterSettings::default(),
            };
        }
        let role = *[Role::Both, Role::Prefill, Role::Decode].choose(random).unwrap();
        let host_pages = *[0, 6, 40].choose(random).unwrap();
        Self {
            spare_pages,
            slots,
            version: Version::NEWEST,
            role,
            host_pages,
            adapters: AdapterSettings::random(random),
        }
    }
}
