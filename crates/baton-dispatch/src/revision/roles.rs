//! Disaggregated prefill and decode. A prefill worker hands each generation off after its first token, as long as
//! some decoding worker can fetch pages from it. Otherwise it is a worker like any other.

use std::time::Duration;

use baton_core::Role;

use super::RevisionState;
use crate::cost::{DecodeWorker, StreamCounts};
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

impl RevisionState {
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
            for serial in worker.details.jobs.values().copied().collect::<Vec<_>>() {
                self.review_move(now, serial);
            }
        }
    }

    /// Counts the running sequences, separately for the workers that hand generations off and for those that keep
    /// them.
    pub(crate) fn count_streams(&self) -> StreamCounts {
        let mean = |hands_off: bool| {
            let alike = self.workers().filter(|worker| worker.hands_off == hands_off);
            let running = alike.clone().fold(0.0, |sum, worker| sum + worker.load_summary.running);
            running / alike.count().max(1) as f64
        };
        if !self.workers().any(|worker| worker.hands_off) {
            return StreamCounts { mean: mean(false), ..StreamCounts::default() };
        }
        let decoders = self.workers().filter(|worker| worker.role != Role::Prefill && !worker.draining);
        let quietest = decoders
            .map(|worker| &worker.load_summary)
            .min_by(|one, other| one.running.total_cmp(&other.running));
        StreamCounts {
            mean: mean(false),
            mean_on_prefillers: mean(true),
            decoder: quietest.map(|load_summary| DecodeWorker {
                running: load_summary.running,
                copying: load_summary.copying,
            }),
        }
    }
}
