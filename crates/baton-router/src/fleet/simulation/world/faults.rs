//! Crashes of processes, and faults of links.

use baton_dispatch::LinkEnd;
use rand::prelude::*;

use super::{BUSY, Event, World};

/// How long a router takes to give up on a silent link.
const SILENCE: u64 = 2000;

impl World<'_> {
    pub(super) fn plan_faults(&mut self) {
        for _ in 0..self.random.random_range(0..6) {
            let at = self.random.random_range(0..BUSY);
            let router = self.random.random_range(0..self.routers.len());
            let worker = self.random.random_range(0..self.workers.len());
            match self.random.random_range(0..8) {
                0 | 1 => self.at(at, Event::CrashWorker(worker)),
                2 => self.at(at, Event::CrashRouter(router)),
                3 => self.at(at, Event::Partition),
                4 | 5 => self.at(at, Event::Cut),
                _ => {
                    let undone = at + self.random.random_range(1..400);
                    self.at(at, Event::Drain(worker, true));
                    self.at(undone, Event::Drain(worker, false));
                }
            }
        }
    }

    pub(super) fn crash_worker(&mut self, worker: usize) {
        self.workers[worker].0 = self.new_worker();
        self.crashes += 1;
        self.has_lost_link = true;
        for key in self.keys(|link| link.worker == worker && link.at_worker) {
            self.links.get_mut(&key).unwrap().at_worker = false;
            // Some of the worker's last messages still get through.
            self.within(self.longest_delay, Event::RouterNotices(key, LinkEnd::Closed));
        }
    }

    pub(super) fn crash_router(&mut self, router: usize) {
        self.routers[router] = self.new_router(router);
        self.updated.take_if(|updated| updated.router == router);
        self.has_lost_link = true;
        for key in self.keys(|link| link.router == router && link.at_router.is_some()) {
            self.links.get_mut(&key).unwrap().at_router = None;
            self.within(self.longest_delay, Event::WorkerNotices(key));
        }
    }

    pub(super) fn partition(&mut self) {
        self.has_lost_link = true;
        if let Some(&key) = self.keys(|link| link.at_router.is_some()).choose(&mut self.random) {
            self.links.get_mut(&key).unwrap().cut = true;
            self.at(self.now + SILENCE, Event::RouterNotices(key, LinkEnd::GivenUp));
            self.within(2 * SILENCE, Event::WorkerNotices(key));
        }
    }

    pub(super) fn cut(&mut self) {
        self.has_lost_link = true;
        if let Some(&key) = self.keys(|link| link.at_router.is_some()).choose(&mut self.random) {
            self.links.get_mut(&key).unwrap().cut = true;
            self.within(self.longest_delay, Event::RouterNotices(key, LinkEnd::Closed));
            self.within(self.longest_delay, Event::WorkerNotices(key));
        }
    }
}
