//! Prefill apart from decode. A prefill worker hands each generation off after its first token, for as long as
//! a decoder can fetch from it. Without one it is a worker like any other.

use std::time::Duration;

use baton_core::Role;

use crate::cost::{Decoder, Streams};
use crate::pool::Pool;
use crate::worker::Worker;

impl Worker {
    /// Whether it could take a generation over from this prefill worker without computing it again.
    pub(crate) fn decodes_for(&self, prefiller: &Self) -> bool {
        self.role != Role::Prefill
            && !self.draining
            && self.peer_group.is_some()
            && self.peer_group == prefiller.peer_group
    }
}

impl Pool {
    /// Works out which workers hand off, after any change to the fleet.
    pub(crate) fn assign_roles(&mut self, now: Duration) {
        let prefillers = self.workers().filter(|worker| worker.role == Role::Prefill);
        let has_decoder = |prefiller| self.workers().any(|worker| worker.decodes_for(prefiller));
        let changed: Vec<_> = prefillers
            .filter(|&worker| worker.hands_off != has_decoder(worker))
            .map(|worker| worker.id)
            .collect();
        for id in changed {
            let Some(worker) = self.worker_mut(id) else { continue };
            worker.hands_off = !worker.hands_off;
            for serial in worker.books.jobs.values().copied().collect::<Vec<_>>() {
                self.review_move(now, serial);
            }
        }
    }

    /// Counts the running sequences, apart for the workers that hand off and those that keep them.
    pub(crate) fn count_streams(&self) -> Streams {
        let mean = |hands_off: bool| {
            let alike = self.workers().filter(|worker| worker.hands_off == hands_off);
            let (workers, running) = alike.fold((0.0, 0.0), |(workers, running), worker| {
                (workers + 1.0, running + worker.outlook.running)
            });
            running / f64::max(workers, 1.0)
        };
        if !self.workers().any(|worker| worker.hands_off) {
            return Streams { mean: mean(false), ..Streams::default() };
        }
        let decoders = self.workers().filter(|worker| worker.role != Role::Prefill && !worker.draining);
        let quietest =
            decoders.map(|worker| &worker.outlook).min_by(|one, other| one.running.total_cmp(&other.running));
        Streams {
            mean: mean(false),
            mean_on_prefillers: mean(true),
            decoder: quietest.map(|outlook| Decoder { running: outlook.running, copying: outlook.copying }),
        }
    }
}
