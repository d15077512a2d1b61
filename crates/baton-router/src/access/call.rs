//! What a call's headers say.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::extract::Request;
use baton_core::Result;
use baton_edge::Arrived;
use tokio::time::{Instant, timeout_at};
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::Access;
use crate::fleet::{Lease, Model};
use crate::limits::MESSAGE_BYTES;
use crate::memory::Account;
use crate::time::deadline_passed;

/// tonic keeps its own timer until the response headers, and reports it as CANCELLED. Ours must
/// fire first, and timers round to a millisecond.
const AHEAD_OF_TONIC: Duration = Duration::from_millis(1);

/// What is known of a call, apart from its message.
#[derive(Clone)]
pub(crate) struct Call {
    pub(crate) arrived: Instant,
    pub(crate) deadline: Option<Instant>,
    /// The caller's W3C trace context.
    pub(crate) traceparent: Option<String>,
    pub(crate) access: Access,
    /// Whether an earlier part of the call was admitted. A quota then delays the rest instead of failing it.
    pub(crate) is_admitted: bool,
    /// How many prompts the request has. Each is a job, and has an even share of the request's backlog.
    pub(crate) prompts: usize,
    /// Whether the call is served as several generations or Scores, which begin one after another.
    pub(crate) has_several_requests: bool,
    /// Set by the first of those to begin. The others keep to it.
    pub(crate) settled: Arc<OnceLock<Settled>>,
    /// The most bytes that its message or body may have.
    pub(crate) message_bytes: usize,
    /// What the request's memory is charged to.
    pub(crate) account: Account,
    /// A router that is stopping waits for every one of these.
    pub(crate) _open: TaskTrackerToken,
}

/// The revision of a model or an adapter that serves a call.
pub(crate) struct Settled {
    pub(crate) model: Arc<Model>,
    /// Keeps the revision in the fleet for a call that has several requests.
    pub(crate) _lease: Option<Lease>,
}

impl Call {
    pub(crate) fn new(request: &Request, access: Access, account: Account, open: TaskTrackerToken) -> Self {
        let header = |name| request.headers().get(name).and_then(|value| value.to_str().ok());
        let arrived = request.extensions().get().map_or_else(Instant::now, |&Arrived(at)| at);
        let timeout = header("grpc-timeout").and_then(parse_timeout);
        Self {
            arrived,
            deadline: timeout.and_then(|timeout| arrived.checked_add(timeout.saturating_sub(AHEAD_OF_TONIC))),
            traceparent: header("traceparent").map(str::to_owned),
            access,
            is_admitted: false,
            prompts: 1,
            has_several_requests: false,
            settled: Arc::default(),
            message_bytes: MESSAGE_BYTES,
            account,
            _open: open,
        }
    }

    #[cfg(test)]
    pub(crate) fn for_test(arrived: Instant, deadline: Option<Instant>) -> Self {
        let account = crate::memory::Budget::new(1 << 30, Default::default()).open();
        let open = tokio_util::task::TaskTracker::new().token();
        Self { arrived, deadline, ..Self::new(&Request::default(), Access::default(), account, open) }
    }

    /// What serves the call, once that is settled.
    pub(crate) fn model(&self) -> Option<&Arc<Model>> {
        self.settled.get().map(|settled| &settled.model)
    }

    /// Runs `work` until the deadline.
    pub(crate) async fn in_time<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        match self.deadline {
            Some(deadline) => timeout_at(deadline, work).await.map_err(|_| deadline_passed())?,
            None => work.await,
        }
    }
}

/// At most eight digits and a unit, as gRPC over HTTP/2 defines it.
fn parse_timeout(header: &str) -> Option<Duration> {
    let (digits, unit) = header.split_at_checked(header.len().checked_sub(1)?)?;
    let count: u64 = digits.parse().ok().filter(|_| digits.len() <= 8)?;
    Some(match unit {
        "H" => Duration::from_secs(count * 3600),
        "M" => Duration::from_secs(count * 60),
        "S" => Duration::from_secs(count),
        "m" => Duration::from_millis(count),
        "u" => Duration::from_micros(count),
        "n" => Duration::from_nanos(count),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timeout_is_read_in_every_unit() {
        for header in ["1H", "60M", "3600S", "3600000m"] {
            assert_eq!(parse_timeout(header), Some(Duration::from_secs(3600)));
        }
        for header in ["1500u", "1500000n"] {
            assert_eq!(parse_timeout(header), Some(Duration::from_micros(1500)));
        }
        for header in ["", "S", "5", "5s", "-5S", "123456789S", "5é"] {
            assert_eq!(parse_timeout(header), None, "{header}");
        }
    }
}
