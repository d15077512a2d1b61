//! When callers come and go, and which errors they may meet.

use baton_core::{Error, Reason};
use baton_dispatch::spilled;
use rand::prelude::*;

use super::admin::ADAPTER_NAMES;
use super::{BUSY, Event, Router, World};
use crate::fleet::simulation::caller::Caller;
use crate::fleet::simulation::weights::FIRST_REVISION;

impl World<'_> {
    pub(super) fn plan_callers(&mut self) {
        for index in 0..self.random.random_range(4..12) {
            let mut caller = Caller::new(&mut self.random);
            if self.has_changes && self.random.random_bool(0.6) {
                caller.name = ADAPTER_NAMES.choose(&mut self.random).unwrap();
            }
            if self.has_changes && self.random.random_bool(0.2) {
                caller.pinned = FIRST_REVISION;
            }
            let at = self.random.random_range(0..BUSY);
            let later = at + self.random.random_range(1..200);
            self.at(at, Event::Call(index));
            match self.random.random_range(0..10) {
                0 => self.at(later, Event::Cancel(index)),
                1 => self.at(later, Event::Vanish(index)),
                2 => caller.deadline = Some(self.instant(later)),
                3 => {
                    self.at(at, Event::Sleep(index, true));
                    self.at(later + 100, Event::Sleep(index, false));
                }
                _ => {}
            }
            self.callers.push(caller);
        }
    }

    pub(super) fn call(&mut self, index: usize) {
        let now = self.instant(self.now);
        let router = self.random.random_range(0..self.routers.len());
        let caller = &mut self.callers[index];
        let Router { fleet, metrics, .. } = &self.routers[router];
        if caller.done {
            return;
        }
        match caller.call(now, router, fleet, metrics) {
            Ok(()) => self.tally.add("resumes", caller.has_tokens().into()),
            Err(error) if error.reason == Reason::Unavailable => self.within(50, Event::Call(index)),
            Err(error) => {
                assert!(self.has_changes, "nothing explains {error:?}");
                self.end(index, error.reason.name());
            }
        }
    }

    pub(super) fn failed(&mut self, caller: usize, error: &Error) {
        let is_its_own_fault = matches!(error.reason, Reason::SlowCaller | Reason::DeadlineExceeded);
        let was_cut_short = self.callers[caller].gained_tokens && !is_its_own_fault;
        assert!(self.has_lost_link || !was_cut_short, "no fault explains a stream's end with {error:?}");
        let lacks_slots =
            ["slots for adapters", "upgrade the workers"].iter().any(|words| error.message.contains(words));
        match error.reason {
            Reason::RevisionNotFound if self.has_changes && self.callers[caller].pinned.is_empty() => {
                assert!(!self.callers[caller].has_tokens(), "a stream was sent to another revision");
                self.tally.add("requests prepared again", 1);
                self.tally.add("spills", (*error == spilled()).into());
                self.callers[caller].lost_revision = true;
                self.within(5, Event::Call(caller));
            }
            Reason::RevisionNotFound if self.has_changes => self.end(caller, error.reason.name()),
            Reason::BadSource if self.callers[caller].has_adapter() => self.end(caller, error.reason.name()),
            Reason::Unavailable if lacks_slots && self.callers[caller].has_adapter() => {
                self.end(caller, "no slots")
            }
            Reason::Unavailable
                if error.message.contains("upgrade the workers") && self.callers[caller].has_image() =>
            {
                self.end(caller, "only earlier workers")
            }
            Reason::Quota | Reason::Overloaded | Reason::Unavailable | Reason::SlowCaller => {
                self.tally.add(error.reason.name(), 1);
                self.within(300, Event::Call(caller));
            }
            Reason::DeadlineExceeded
                if self.callers[caller].deadline.is_some_and(|at| at <= self.instant(self.now)) =>
            {
                self.end(caller, error.reason.name());
            }
            Reason::Internal if self.crashes >= 2 && error.message.contains("workers in a row died") => {
                self.end(caller, "present at two crashes");
            }
            _ => panic!("nothing explains {error:?}"),
        }
    }

    pub(super) fn end(&mut self, caller: usize, how: &'static str) {
        assert!(!std::mem::replace(&mut self.callers[caller].done, true), "a request ended twice");
        self.tally.add(how, 1);
    }
}
