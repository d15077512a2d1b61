//! When callers come and go, and which errors they may meet.

use baton_core::{Error, Reason};
use rand::prelude::*;

use super::{BUSY, Event, Router, World};
use crate::fleet::simulation::caller::Caller;

impl World<'_> {
    pub(super) fn plan_callers(&mut self) {
        for index in 0..self.random.random_range(4..12) {
            let mut caller = Caller::new(&mut self.random);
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
        let (now, router) = (self.instant(self.now), self.random.random_range(0..self.routers.len()));
        let (caller, Router { fleet, metrics, .. }) = (&mut self.callers[index], &self.routers[router]);
        if caller.done {
            return;
        }
        if caller.call(now, router, fleet, metrics) {
            self.tally.add("resumes", caller.has_tokens().into());
        } else {
            self.within(50, Event::Call(index));
        }
    }

    pub(super) fn failed(&mut self, caller: usize, error: &Error) {
        match error.reason {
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
