//! Decides when to dial a worker again.

use std::time::Duration;

use tokio::time::{sleep, timeout};
use tonic::transport::Channel;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use super::LinkError;

/// The pause after a failed dial starts at this, and doubles up to a limit that depends on the failure.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
/// A dial that nothing answers costs little, and the worker may begin to listen at any moment.
const UNREACHABLE_PAUSE: Duration = Duration::from_millis(200);
/// For a loading worker whose health service does not tell when it is ready.
const LOADING_PAUSE: Duration = Duration::from_secs(2);
/// For a failure that will most likely repeat, such as a wrong secret. This pause does not start short.
const UNUSABLE_PAUSE: Duration = Duration::from_secs(2);
/// A loading worker is dialled again after this long in any case, as its machine may have vanished without a word.
const LOADING_RECHECK: Duration = Duration::from_secs(10);

pub(super) struct Backoff {
    next_pause: Duration,
}

impl Default for Backoff {
    fn default() -> Self {
        Self { next_pause: FIRST_PAUSE }
    }
}

impl Backoff {
    pub(super) async fn wait_after(&mut self, failure: &LinkError) {
        let is_lasting = matches!(failure, LinkError::Unusable(_) | LinkError::Duplicate);
        sleep(if is_lasting { UNUSABLE_PAUSE } else { self.take_pause(UNREACHABLE_PAUSE) }).await;
    }

    /// Waits for a worker that has said on `connection` that it is loading its model. That can take minutes, so the
    /// router watches the worker's health instead of dialling, and learns at once when it is ready.
    pub(super) async fn wait_for_load(&mut self, connection: Channel) {
        if timeout(LOADING_RECHECK, watch_until_serving(connection)).await == Ok(None) {
            sleep(self.take_pause(LOADING_PAUSE)).await;
        }
    }

    fn take_pause(&mut self, longest: Duration) -> Duration {
        let pause = self.next_pause.min(longest);
        self.next_pause = 2 * pause;
        pause
    }
}

/// Returns `Some` when the worker's health turns to serving. Returns `None` if the watch fails, or if the worker is
/// serving from the start, as one is that reloads its weights.
async fn watch_until_serving(connection: Channel) -> Option<()> {
    let mut changes =
        HealthClient::new(connection).watch(HealthCheckRequest::default()).await.ok()?.into_inner();
    if changes.message().await.ok()??.status() == ServingStatus::Serving {
        return None;
    }
    while changes.message().await.ok()??.status() != ServingStatus::Serving {}
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_doubles_up_to_the_limit_of_its_failure() {
        let mut backoff = Backoff::default();
        let mut pauses =
            |longest, count| Vec::from_iter((0..count).map(|_| backoff.take_pause(longest).as_millis()));
        assert_eq!(pauses(UNREACHABLE_PAUSE, 7), [10, 20, 40, 80, 160, 200, 200]);
        assert_eq!(pauses(LOADING_PAUSE, 5), [400, 800, 1600, 2000, 2000]);
        assert_eq!(pauses(UNREACHABLE_PAUSE, 1), [200]);
    }
}
