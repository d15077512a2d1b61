//! The time that checking drafts costs the whole batch, beyond their arithmetic.

use std::time::Duration;

/// How far one measurement moves an estimate.
const LEARNING_RATE: f64 = 0.2;
/// The estimates shrink by this factor in each step without drafts. Only steps with drafts can correct them, so an
/// estimate that has stopped all drafting must not last.
const DECAY: f64 = 0.998;

/// The measured waits between host and device, in seconds. On a GPU they can be a large part of a step.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct RoundTrips {
    /// The device idles this long before a step that could not be queued ahead.
    pub(super) restart: f64,
    /// The time of each further draw from one step's logits. The host asks for such a draw after each accepted draft.
    pub(super) redraw: f64,
}

impl RoundTrips {
    pub(crate) fn observe_restart(&mut self, idle: Duration) {
        self.restart += LEARNING_RATE * (idle.as_secs_f64() - self.restart);
    }

    pub(crate) fn observe_redraw(&mut self, time: Duration) {
        self.redraw += LEARNING_RATE * (time.as_secs_f64() - self.redraw);
    }

    pub(crate) fn decay(&mut self) {
        self.restart *= DECAY;
        self.redraw *= DECAY;
    }
}
