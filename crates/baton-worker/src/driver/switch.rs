//! A switch of weights: the worker reads the checkpoint while it serves, drains, loads it, and ends its links.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::thread;
use std::time::Instant;

use baton_core::{Error, Reason, Report, Result};
use baton_engine::{DeviceError, JobKey};
use baton_proto::link::{Checkpoint, Found, Update};

use super::links::Links;
use super::transfers::transfer_events;
use super::{Driver, Event, GRACE_PERIOD, ServedRevision};
use crate::checkpoints::{Candidate, Replacement, replace_weights};
use crate::model::ServedModel;
use crate::pages::{LowerTiers, TransferEvent};
use crate::prepare::Preparer;
use crate::sources::bad_source;
use crate::watchdog::StepWatchdog;

pub(crate) enum SwitchEvent {
    /// A router asks whether the worker could switch to what a source holds.
    ReadSource { key: JobKey, source: String },
    /// The read for a `ReadSource` has ended.
    SourceRead { key: JobKey, candidate: Result<Candidate> },
    /// A router asks for a switch.
    Requested { key: JobKey, target: Checkpoint },
    /// The read for a switch to this revision has ended.
    TargetRead { revision: String, candidate: Result<Candidate> },
    /// The thread that loads the weights is about to end.
    Loaded,
}

/// A switch that has been asked for, and whose weights are not being loaded yet.
pub(super) struct Switch {
    target: Checkpoint,
    /// The routers' commands, which are answered only if the switch fails.
    requests: Vec<JobKey>,
    /// Set once the checkpoint has been read, and from then on the worker drains.
    model: Option<Arc<ServedModel>>,
    /// The earliest time to load. Until then, another worker may be fetching the pages of a stream that has moved to
    /// it.
    not_before: Instant,
}

fn superseded(by: &Checkpoint) -> Error {
    Error::new(
        Reason::Unavailable,
        format!("a later update moves the worker to the revision {}", by.revision),
    )
}

fn is_later(one: &Checkpoint, other: &Checkpoint) -> bool {
    (one.stamp, &one.revision) > (other.stamp, &other.revision)
}

impl Driver {
    pub(super) fn handle_switch(&mut self, event: SwitchEvent) {
        match event {
            SwitchEvent::ReadSource { key, source } => {
                self.read_checkpoint(source, move |candidate| SwitchEvent::SourceRead { key, candidate });
            }
            SwitchEvent::SourceRead { key, candidate } => {
                self.last_read = candidate.clone().ok();
                let found = |Candidate { source, model }| {
                    Found::Checkpoint(Checkpoint { source, revision: model.card.revision.clone(), stamp: 0 })
                };
                self.links.answer(key, candidate.map(found));
            }
            SwitchEvent::Requested { key, target } => self.request_switch(key, target),
            SwitchEvent::TargetRead { revision, candidate } => self.finish_target_read(&revision, candidate),
            SwitchEvent::Loaded => {}
        }
    }

    fn read_checkpoint(
        &mut self,
        source: String,
        event: impl FnOnce(Result<Candidate>) -> SwitchEvent + Send + 'static,
    ) {
        let events = self.events.clone();
        let served = Arc::clone(&self.served.preparer.model);
        self.checkpoints.read(source, served, move |candidate| {
            events.send(Event::Switch(event(candidate))).ok();
        });
    }

    /// Begins a switch to `target`. If routers ask for different switches, the one with the latest stamp wins.
    fn request_switch(&mut self, key: JobKey, target: Checkpoint) {
        let latest = self.switch.as_ref().map(|switch| &switch.target).or(self.hello.switched_to.as_ref());
        let target = match latest.filter(|latest| is_later(latest, &target)) {
            Some(latest) if latest.revision == target.revision => latest.clone(),
            Some(latest) => return self.links.answer(key, Err(superseded(latest))),
            None => target,
        };
        if let Some(switch) = self.switch.as_mut().filter(|switch| switch.target.revision == target.revision)
        {
            switch.target = target;
            switch.requests.push(key);
            return;
        }
        self.abandon_switch(&superseded(&target));
        if target.revision == self.hello.card.revision {
            self.hello.switched_to = Some(target.clone());
            return self.links.answer(key, Ok(Found::Checkpoint(target)));
        }

        let Checkpoint { source, revision, .. } = target.clone();
        self.switch = Some(Switch { target, requests: vec![key], model: None, not_before: Instant::now() });
        let already_read = self
            .last_read
            .take()
            .filter(|read| read.source == source && read.model.card.revision == revision);
        match already_read {
            _ if self.stopping => self.abandon_switch_to_stop(),
            Some(candidate) => self.finish_target_read(&revision, Ok(candidate)),
            None => self.read_checkpoint(source, |candidate| SwitchEvent::TargetRead { revision, candidate }),
        }
    }

    fn finish_target_read(&mut self, revision: &str, candidate: Result<Candidate>) {
        let is_awaited = |switch: &&mut Switch| switch.target.revision == revision && switch.model.is_none();
        let Some(switch) = self.switch.as_mut().filter(is_awaited) else { return };
        match candidate {
            Ok(Candidate { model, .. }) if model.card.revision == revision => {
                tracing::info!(revision, "draining, to switch weights");
                switch.model = Some(model);
            }
            Ok(Candidate { source, model }) => self.abandon_switch(&bad_source(format!(
                "{source} has the revision {} on this worker, not {revision}; its files have changed, or the \
                 workers' settings differ",
                model.card.revision
            ))),
            Err(error) => self.abandon_switch(&error),
        }
    }

    /// Ends the switch that is under way, if there is one.
    fn abandon_switch(&mut self, cause: &Error) {
        let Some(Switch { target, requests, .. }) = self.switch.take() else { return };
        tracing::warn!(revision = target.revision, "the weights are not switched: {cause}");
        self.metrics.switches.failed.inc();
        for key in requests {
            self.links.answer(key, Err(cause.clone()));
        }
    }

    pub(super) fn abandon_switch_to_stop(&mut self) {
        self.abandon_switch(&Error::new(Reason::Unavailable, "the worker is stopping"));
    }

    pub(super) fn drains_to_switch(&self) -> bool {
        self.switch.as_ref().is_some_and(|switch| switch.model.is_some())
    }

    /// Gives the worker to which a stream has moved the time to fetch its pages.
    pub(super) fn postpone_switch(&mut self) {
        if let Some(switch) = &mut self.switch {
            switch.not_before = Instant::now() + GRACE_PERIOD;
        }
    }

    /// When an idle worker may load the new weights. `None` if an event must come first.
    pub(super) fn switch_time(&self) -> Option<Instant> {
        let switch =
            self.switch.as_ref().filter(|_| self.drains_to_switch() && !self.links.any_holds_switch())?;
        let awaits_return = self.links.any_hold_is_unknown();
        Some(if awaits_return { switch.not_before.max(self.grace_until) } else { switch.not_before })
    }

    /// Loads the new weights on another thread, while this one goes on answering routers.
    pub(super) fn switch_weights(
        &mut self,
        events: &Receiver<Event>,
        watchdog: &StepWatchdog,
    ) -> Result<(), DeviceError> {
        let Some(new) = self.switch.as_ref().and_then(|switch| switch.model.clone()) else { return Ok(()) };
        let began = Instant::now();
        let abort = Arc::clone(&self.abort);
        let draining = Update { load: self.load(), draining: true, ..Update::default() };
        let engine = &mut self.engine;
        let old = &self.served;
        let config = self.checkpoints.config();
        let done = &self.events;
        let mut load = || {
            let replaced =
                replace_weights(engine, &old.preparer.model.checkpoint, &new.checkpoint, watchdog)?;
            Ok(match replaced {
                Replacement::Refused(error) => Err(error),
                Replacement::Done => {
                    engine.forget_pages();
                    Ok(old.transfers.tiers.reopen(config, &new.fingerprint))
                }
            })
        };
        let (loaded, deferred) = thread::scope(|scope| {
            let loading = scope.spawn(|| {
                let loaded = catch_unwind(AssertUnwindSafe(&mut load));
                done.send(Event::Switch(SwitchEvent::Loaded)).ok();
                loaded
            });
            let deferred = answer_while_loading(events, &mut self.links, &draining);
            if deferred.is_none() {
                abort(DeviceError("the worker is stopping".into()));
            }
            (loading.join().flatten(), deferred)
        });
        let Some(deferred) = deferred else {
            self.has_stopped = true;
            return Ok(());
        };
        match loaded.unwrap_or_else(|_| Err(DeviceError("loading the new weights panicked".into())))? {
            Ok(tiers) => {
                self.serve_revision(new, tiers);
                let seconds = format_args!("{:.2}", began.elapsed().as_secs_f64());
                tracing::info!(revision = self.hello.card.revision, seconds, "switched weights");
            }
            Err(error) => self.abandon_switch(&error),
        }
        for event in deferred {
            self.handle(event)?;
        }
        self.publish()
    }

    /// Replaces all that belongs to the old revision. Routers dial again, and so hear of the new one.
    fn serve_revision(&mut self, model: Arc<ServedModel>, tiers: LowerTiers) {
        self.links.end_all();
        self.fetches.clear();
        self.last_read = None;
        self.hello.instance = rand::random();
        self.hello.card = model.card.clone();
        self.hello.fingerprint = model.fingerprint.clone();
        self.hello.switched_to = self.switch.take().map(|switch| switch.target);
        let tiers = Arc::new(tiers);
        if !tiers.is_empty() {
            self.engine.set_tiers(Arc::clone(&tiers));
        }
        self.served = ServedRevision {
            preparer: Arc::new(Preparer::new(model, Arc::clone(&self.memory), Arc::clone(&self.adapters))),
            transfers: Arc::new(
                self.served.transfers.successor(tiers, transfer_events(&self.events, self.hello.instance)),
            ),
        };
        self.served_sender.send_replace(self.served.clone());
        self.metrics.switches.ok.inc();
    }
}

/// Answers what cannot wait until the weights have loaded, and returns the other events. `None` if the worker is
/// told to stop first: it has no job, so it need not wait for the load.
fn answer_while_loading(
    events: &Receiver<Event>,
    links: &mut Links,
    draining: &Update,
) -> Option<Vec<Event>> {
    let mut deferred = Vec::new();
    for event in events {
        match event {
            Event::Switch(SwitchEvent::Loaded) => break,
            Event::Stop => return None,
            Event::Linked { hello, .. } => drop(hello.send(None)),
            Event::Start { key, even_if_draining: false, .. } => links.report(key, Report::Refused),
            Event::Prefetch { key, .. } => links.acknowledge_prefetch(key),
            // Dropping the request tells the peer that there are no pages, so it computes them.
            Event::Transfer { event: TransferEvent::Find { .. } | TransferEvent::Export(_), .. } => {}
            other => deferred.push(other),
        }
        deferred.extend(links.send(draining).into_iter().map(Event::Unlinked));
    }
    Some(deferred)
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;

    use tokio::sync::{mpsc, oneshot};

    use super::*;
    use crate::prepare::NotPrepared;

    #[test]
    fn during_a_load_new_work_is_refused_at_once_and_a_stop_is_not_kept_waiting() {
        let mut links = Links::default();
        let (updates, mut sent) = mpsc::channel(16);
        links.insert(0, updates);
        let start = |id, even_if_draining| {
            let prepared = Err(NotPrepared::Refused);
            Event::Start { key: JobKey { link: 0, id }, prepared, even_if_draining, peer: None }
        };
        let (hello, mut greeted) = oneshot::channel();
        let (sender, events) = channel();
        let linked = Event::Linked { link: 1, hello, updates: mpsc::channel(1).0 };
        let loaded = Event::Switch(SwitchEvent::Loaded);
        for event in [start(1, false), start(2, true), linked, Event::Drain(true), loaded, Event::Stop] {
            sender.send(event).unwrap();
        }
        let deferred = answer_while_loading(&events, &mut links, &Update::default()).unwrap();
        assert!(matches!(deferred[..], [Event::Start { key: JobKey { id: 2, .. }, .. }, Event::Drain(true)]));
        assert_eq!(sent.try_recv().unwrap().reports, [(1, Report::Refused)]);
        assert_eq!(greeted.try_recv(), Ok(None));
        assert!(answer_while_loading(&events, &mut links, &Update::default()).is_none());
    }
}
