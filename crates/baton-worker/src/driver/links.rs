//! The routers that are linked, and what each has yet to be told.

use std::collections::HashMap;

use baton_core::{Report, Result};
use baton_engine::JobKey;
use baton_proto::link::{Answer, Found, Update};
use tokio::sync::mpsc;

struct Link {
    updates: mpsc::Sender<Update>,
    /// The reports, `prefetched` and `answers` wait here for the next update.
    reports: Vec<(u64, Report)>,
    prefetched: Vec<u64>,
    answers: Vec<Answer>,
    /// Whether the router last asked to hold a switch of weights back. `None` until it has said, which a router of an
    /// earlier release never does.
    holds_switch: Option<bool>,
}

/// The links by id. A message for a link that has ended is dropped.
#[derive(Default)]
pub(super) struct Links(HashMap<u64, Link>);

impl Links {
    pub(super) fn insert(&mut self, link: u64, updates: mpsc::Sender<Update>) {
        let state = Link {
            updates,
            reports: Vec::new(),
            prefetched: Vec::new(),
            answers: Vec::new(),
            holds_switch: None,
        };
        self.0.insert(link, state);
    }

    pub(super) fn remove(&mut self, link: u64) {
        self.0.remove(&link);
    }

    /// Each router gets the updates that have been sent, and then the end of its stream.
    pub(super) fn end_all(&mut self) {
        self.0.clear();
    }

    pub(super) fn contains(&self, link: u64) -> bool {
        self.0.contains_key(&link)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn report(&mut self, key: JobKey, report: Report) {
        if let Some(link) = self.0.get_mut(&key.link) {
            link.reports.push((key.id, report));
        }
    }

    pub(super) fn acknowledge_prefetch(&mut self, key: JobKey) {
        if let Some(link) = self.0.get_mut(&key.link) {
            link.prefetched.push(key.id);
        }
    }

    pub(super) fn answer(&mut self, key: JobKey, outcome: Result<Found>) {
        if let Some(link) = self.0.get_mut(&key.link) {
            link.answers.push(Answer { id: key.id, outcome });
        }
    }

    pub(super) fn set_hold(&mut self, link: u64, holds: bool) {
        if let Some(link) = self.0.get_mut(&link) {
            link.holds_switch = Some(holds);
        }
    }

    /// Whether some router may still send a job back that it has moved off this worker, and so needs the old weights.
    pub(super) fn any_holds_switch(&self) -> bool {
        self.0.values().any(|link| link.holds_switch == Some(true))
    }

    /// Whether some router has never said if it holds a switch back, and so might send a job back unannounced.
    pub(super) fn any_hold_is_unknown(&self) -> bool {
        self.0.values().any(|link| link.holds_switch.is_none())
    }

    /// Sends every link the update `common`, with that link's own reports and answers. Links that are closed or full
    /// are removed, and their ids returned.
    pub(super) fn send(&mut self, common: &Update) -> Vec<u64> {
        let is_lost = |id: &u64, link: &mut Link| {
            let sent = link.updates.try_send(Update {
                reports: std::mem::take(&mut link.reports),
                prefetched: std::mem::take(&mut link.prefetched),
                answers: std::mem::take(&mut link.answers),
                ..common.clone()
            });
            if matches!(sent, Err(mpsc::error::TrySendError::Full(_))) {
                tracing::warn!(link = id, "dropping a router that has fallen too far behind");
            }
            sent.is_err()
        };
        self.0.extract_if(is_lost).map(|(id, _)| id).collect()
    }
}
