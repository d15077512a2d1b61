//! The addresses that are being dialled and have no link. They tell the router whether more models may still
//! appear.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

/// What is known of an address with no link.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum DialState {
    /// The first dial has not ended.
    Untried,
    /// Nothing has answered, but the router has just started, so a worker of any model may be starting along
    /// with it.
    Expected,
    /// The worker is loading the model of this name.
    Loading(String),
    /// Nothing answers, or what answers cannot be used.
    Down,
}

/// The models that workers which have no link yet may bring.
#[derive(Clone, Debug, Default)]
pub(super) struct ExpectedModels {
    pub(super) any_name: bool,
    pub(super) names: BTreeSet<String>,
}

#[derive(Default)]
pub(super) struct Addresses {
    states: BTreeMap<SocketAddr, DialState>,
    /// How far the router has got in trying each worker that it found at its start.
    first_round: FirstRound,
}

enum FirstRound {
    /// Some configured names have not been looked up yet. These addresses have been tried meanwhile.
    Resolving(BTreeSet<SocketAddr>),
    /// These addresses are left to try. The round is over when there are none.
    Trying(BTreeSet<SocketAddr>),
}

impl Default for FirstRound {
    fn default() -> Self {
        Self::Resolving(BTreeSet::new())
    }
}

impl Addresses {
    /// Takes the addresses from the first look-up of every configured worker.
    pub(super) fn discovered(&mut self, addresses: &BTreeSet<SocketAddr>) {
        if let FirstRound::Resolving(tried) = &self.first_round {
            self.first_round = FirstRound::Trying(addresses - tried);
        }
    }

    /// Sets the state of an address. `None` removes one that is now linked, or no longer dialled.
    pub(super) fn set(&mut self, address: SocketAddr, state: Option<DialState>) {
        if state != Some(DialState::Untried) {
            match &mut self.first_round {
                FirstRound::Resolving(tried) => tried.insert(address),
                FirstRound::Trying(left) => left.remove(&address),
            };
        }
        match state {
            Some(state) => self.states.insert(address, state),
            None => self.states.remove(&address),
        };
    }

    pub(super) fn unlinked(&self) -> impl Iterator<Item = SocketAddr> {
        self.states.keys().copied()
    }

    /// The name of the model that the worker at this address is loading, if it said so.
    pub(super) fn loading_model(&self, address: SocketAddr) -> Option<&str> {
        match self.states.get(&address)? {
            DialState::Loading(name) => Some(name),
            DialState::Untried | DialState::Expected | DialState::Down => None,
        }
    }

    pub(super) fn first_round_is_over(&self) -> bool {
        matches!(&self.first_round, FirstRound::Trying(left) if left.is_empty())
    }

    pub(super) fn expected(&self) -> ExpectedModels {
        let mut expected = ExpectedModels::default();
        for state in self.states.values() {
            match state {
                DialState::Expected => expected.any_name = true,
                DialState::Loading(name) => {
                    expected.names.insert(name.clone());
                }
                DialState::Untried | DialState::Down => {}
            }
        }
        expected
    }
}
