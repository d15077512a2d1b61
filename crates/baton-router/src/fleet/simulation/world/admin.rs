//! An operator who adds and removes adapters and updates the weights, and the checks that must hold once all
//! is quiet.

use std::collections::BTreeSet;
use std::task::{Context, Poll, Waker};

use baton_core::{Reason, Result};
use baton_dispatch::LinkEnd;
use baton_proto::v1::{AddAdapterRequest, UpdateWeightsRequest};
use futures::future::LocalBoxFuture;
use futures::{FutureExt, TryStreamExt};
use rand::prelude::*;

use super::{BUSY, Event, Flaw, World};
use crate::fleet::simulation::weights::{CONFIGURED, FIRST_REVISION, UNLOADABLE};

/// The names that callers may ask for, beside the base model's.
pub(super) const ADAPTER_NAMES: [&str; 3] = ["x", "y", CONFIGURED];

#[derive(Clone, Copy)]
pub(super) enum Change {
    Add {
        name: &'static str,
        source: &'static str,
    },
    Remove(&'static str),
    /// Updates the weights to this revision.
    Update(&'static str),
}

pub(super) struct AdminCall {
    change: Change,
    router: usize,
    /// Whether no other update has overlapped with this one.
    is_alone: bool,
    outcome: LocalBoxFuture<'static, Result<()>>,
}

/// The revision and the router of a successful update. Forgotten as soon as anything may have undone the
/// update.
pub(super) struct Updated {
    revision: &'static str,
    pub(super) router: usize,
}

impl World<'_> {
    pub(super) fn plan_changes(&mut self) {
        for (name, source) in [("x", "/1"), ("y", "/3")] {
            self.at(25, Event::Change(Change::Add { name, source }));
        }
        for _ in 0..self.random.random_range(1..6) {
            let at = self.random.random_range(25..BUSY);
            let name = *ADAPTER_NAMES.choose(&mut self.random).unwrap();
            let source = *["/1", "/2", "/3", "/nothing"].choose(&mut self.random).unwrap();
            let revision = *[FIRST_REVISION, "r1", "r1", "r2", "r2", UNLOADABLE, "nothing"]
                .choose(&mut self.random)
                .unwrap();
            let change = match self.random.random_range(0..8) {
                0 | 1 => Change::Add { name, source },
                2 => Change::Remove(name),
                _ => Change::Update(revision),
            };
            self.at(at, Event::Change(change));
            if self.random.random_bool(0.15) {
                let later = at + self.random.random_range(1..200);
                self.at(later, Event::CancelChange);
            }
        }
    }

    pub(super) fn change(&mut self, change: Change) {
        let router = self.random.random_range(0..self.routers.len());
        let fleet = self.routers[router].fleet.clone();
        let now = self.unix_micros();
        let mut is_alone = true;
        let outcome = match change {
            Change::Add { name, source } => {
                let request = AddAdapterRequest {
                    name: name.into(),
                    source: source.into(),
                    replace: true,
                    ..Default::default()
                };
                async move { fleet.add_adapter(request, now).await.map(drop) }.boxed_local()
            }
            Change::Remove(name) => async move { fleet.remove_adapter(name.into(), now).await }.boxed_local(),
            Change::Update(revision) => {
                self.updated = None;
                for other in
                    self.admin_calls.iter_mut().filter(|call| matches!(call.change, Change::Update(_)))
                {
                    other.is_alone = false;
                    is_alone = false;
                }
                let request = UpdateWeightsRequest { source: format!("/{revision}"), ..Default::default() };
                fleet.update_weights(request, now).try_for_each(async |_| Ok(())).boxed_local()
            }
        };
        self.admin_calls.push(AdminCall { change, router, is_alone, outcome });
    }

    pub(super) fn poll_admin_calls(&mut self) {
        for mut call in std::mem::take(&mut self.admin_calls) {
            match call.outcome.poll_unpin(&mut Context::from_waker(Waker::noop())) {
                Poll::Ready(outcome) => self.end_admin_call(&call, outcome),
                Poll::Pending => self.admin_calls.push(call),
            }
        }
    }

    fn end_admin_call(&mut self, call: &AdminCall, outcome: Result<()>) {
        let what = match (call.change, outcome) {
            (Change::Add { source: "/nothing", .. } | Change::Update(UNLOADABLE | "nothing"), Ok(())) => {
                panic!("a bad source was taken")
            }
            (Change::Add { .. }, Ok(())) => "added adapters",
            (Change::Remove(_), Ok(())) => "removed adapters",
            (Change::Update(revision), Ok(())) => {
                self.updated = call.is_alone.then_some(Updated { revision, router: call.router });
                "complete updates"
            }
            (change, Err(error)) => {
                let is_known =
                    [Reason::BadSource, Reason::Unavailable, Reason::ModelNotFound].contains(&error.reason);
                assert!(is_known, "nothing explains {error:?}");
                if matches!(change, Change::Update(_)) {
                    "failed updates"
                } else {
                    "failed changes of adapters"
                }
            }
        };
        self.tally.add(what, 1);
    }

    /// Begins the loads of adapters that a worker's engine has asked for, and that of new weights once it may.
    pub(super) fn begin_loads(&mut self, worker: usize) {
        let toy = &mut self.workers[worker].0;
        let instance = toy.instance;
        let loads = std::mem::take(&mut toy.adapter_loads);
        if toy.engine.is_idle() && toy.weights.begin_loading() {
            self.within(40, Event::WeightsLoaded { worker, instance });
        }
        for load in loads {
            if self.flaw != Some(Flaw::KeepsOldAdapter) {
                self.workers[worker].0.engine.executor_mut().adapters[load.slot.index()] = None;
            }
            self.tally.add("adapters pushed out of a slot", load.replaces.is_some().into());
            self.within(30, Event::AdapterLoaded { worker, instance, load });
        }
    }

    /// The end of a worker's load. If it has switched, its links end once their last messages have arrived.
    pub(super) fn finish_switch(&mut self, worker: usize) {
        if !self.workers[worker].0.finish_switch(self.random.random()) {
            return self.publish(worker);
        }
        if self.flaw == Some(Flaw::KeepsOldWeights) {
            self.workers[worker].0.engine.executor_mut().revision = FIRST_REVISION.into();
        }
        self.tally.add("switches", 1);
        let has_update = self.admin_calls.iter().any(|call| matches!(call.change, Change::Update(_)));
        self.tally.add("switches with no update under way", (!has_update).into());
        for key in self.keys(|link| link.worker == worker && link.at_worker) {
            self.links.get_mut(&key).unwrap().at_worker = false;
            self.send(key, Event::RouterNotices(key, LinkEnd::Closed));
        }
    }

    /// Routers and workers agree on the adapters, routers on the preferred revision, and an update has lasted.
    pub(super) fn check_agreement(&self) {
        assert!(self.admin_calls.is_empty(), "an admin call never ended");
        let current = || self.workers.iter().map(|(worker, _)| worker).filter(|worker| worker.can_switch());
        assert!(current().all(|worker| !worker.weights.is_switching()), "a switch never ended");
        let entries: BTreeSet<_> = current()
            .map(|worker| worker.weights.entries.values().filter(|entry| entry.stamp > 0))
            .map(|entries| {
                entries.map(|entry| (&entry.name, entry.stamp, &entry.adapter)).collect::<Vec<_>>()
            })
            .collect();
        assert!(entries.len() <= 1, "workers disagree on the adapters: {entries:?}");

        let mut lists = BTreeSet::new();
        for router in &self.routers {
            assert!(router.task.state.is_admin_idle(), "a router is still changing the fleet");
            let listed = router.fleet.catalog().borrow().listed();
            lists.insert(
                listed.iter().map(|model| (model.name().to_owned(), model.revision())).collect::<Vec<_>>(),
            );
        }
        assert_eq!(lists.len(), 1, "routers list different models: {lists:?}");

        if let Some(Updated { revision, .. }) = self.updated.as_ref().filter(|_| !self.had_old_worker) {
            assert!(
                current().all(|worker| worker.weights.revision == *revision),
                "a worker lacks {revision}"
            );
        }
    }
}
