//! Notices a link that has gone silent, stalled in one direction, or slowed to a trickle.

use std::pin::pin;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use tonic::transport::Channel;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

use super::{LinkError, SILENCE};

/// The silence limit is waited out in this many parts. If the router itself stalls, that uses up only one
/// part, and does not count against the worker.
const SILENCE_PARTS: u32 = 8;
const PROBE_EVERY: Duration = Duration::from_millis(500);

/// Waits for `answer`, or returns `None` if it does not come within [`SILENCE`].
async fn within_silence_limit<T>(answer: impl Future<Output = T>) -> Option<T> {
    let mut answer = pin!(answer);
    for _ in 0..SILENCE_PARTS {
        if let Ok(answer) = timeout(SILENCE / SILENCE_PARTS, &mut answer).await {
            return Some(answer);
        }
    }
    None
}

pub(super) async fn unless_silent<T, E: Into<LinkError>>(
    answer: impl Future<Output = Result<T, E>>,
) -> Result<T, LinkError> {
    within_silence_limit(answer).await.ok_or(LinkError::Silent)?.map_err(Into::into)
}

/// Returns once a round trip on the link's connection takes too long.
///
/// Heartbeats cannot show that, since they go one way and may be old when they arrive. Nor can HTTP/2's
/// pings, which hyper sends only on a silent connection. A health check can: workers of every release answer
/// it, and it waits behind everything that is queued in either direction.
pub(super) async fn until_stalled(connection: Channel) -> LinkError {
    let probe = move || {
        let mut health = HealthClient::new(connection.clone());
        // Any answer will do. If the connection has failed, the link's own stream says why.
        async move { health.check(HealthCheckRequest::default()).await.ok() }
    };
    until_late(probe).await;
    LinkError::Stalled
}

async fn until_late<Answer: Future>(mut probe: impl FnMut() -> Answer) {
    loop {
        sleep(PROBE_EVERY).await;
        if within_silence_limit(probe()).await.is_none() {
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_probe_has_two_seconds_for_its_round_trip() {
        for (millis, is_late) in [(1900, false), (2100, true)] {
            let probing = until_late(|| sleep(Duration::from_millis(millis)));
            assert_eq!(timeout(10 * SILENCE, probing).await.is_ok(), is_late, "{millis} ms");
        }
    }
}
