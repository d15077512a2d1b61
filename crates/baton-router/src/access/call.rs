//! A call that has passed the gate: its deadline, its permissions and its memory account.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::extract::Request;
use baton_core::Result;
use tokio::time::{Instant, timeout_at};
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::permissions::Access;
use crate::fleet::{Lease, ServedModel};
use crate::limits::MESSAGE_BYTES;
use crate::memory::Account;
use crate::telemetry::CallLog;
use crate::time::deadline_passed;

/// tonic runs its own timer for `grpc-timeout` until the response headers, and reports expiry as CANCELLED.
/// The router's timer must fire first, and timers round to a millisecond.
const AHEAD_OF_TONIC: Duration = Duration::from_millis(1);

/// What is known of a call, apart from its message.
#[derive(Clone)]
pub(crate) struct Call {
    pub(crate) log: Arc<CallLog>,
    pub(crate) deadline: Option<Instant>,
    pub(crate) access: Access,
    /// Whether an earlier job of this call was admitted. If so, a quota delays later jobs instead of failing
    /// them.
    pub(crate) is_admitted: bool,
    /// The number of prompts in the request. Each is a job, and gets an even share of the request's backlog.
    pub(crate) prompts: usize,
    /// Whether the call runs several generations or Scores, one after another.
    pub(crate) has_several_requests: bool,
    /// Set when the call's first generation or Score begins. All later ones use the same revision.
    pub(crate) chosen_model: Arc<OnceLock<ChosenModel>>,
    /// The size limit of the call's message or body.
    pub(crate) message_bytes: usize,
    /// What the request's memory is charged to.
    pub(crate) account: Account,
    /// A router that is stopping waits until every such token has been dropped.
    pub(crate) _open: TaskTrackerToken,
}

/// The revision of a model or an adapter that serves a call.
pub(crate) struct ChosenModel {
    pub(crate) model: Arc<ServedModel>,
    /// Keeps the revision in the fleet for a call that has several requests.
    pub(crate) _lease: Option<Lease>,
}

impl Call {
    pub(super) fn new(
        request: &Request,
        log: Arc<CallLog>,
        access: Access,
        account: Account,
        open: TaskTrackerToken,
    ) -> Self {
        let timeout =
            request.headers().get("grpc-timeout").and_then(|value| parse_timeout(value.to_str().ok()?));
        Self {
            deadline: timeout
                .and_then(|timeout| log.arrived.checked_add(timeout.saturating_sub(AHEAD_OF_TONIC))),
            log,
            access,
            is_admitted: false,
            prompts: 1,
            has_several_requests: false,
            chosen_model: Arc::default(),
            message_bytes: MESSAGE_BYTES,
            account,
            _open: open,
        }
    }

    /// The call of a generation that has just arrived on this Session. It has an account of its own, so that it can be
    /// aborted alone.
    pub(crate) fn for_session_generation(&self) -> Self {
        Self {
            log: Arc::new(self.log.for_session_message()),
            account: self.account.budget().open(),
            chosen_model: Arc::default(),
            ..self.clone()
        }
    }

    #[cfg(test)]
    pub(crate) fn for_test(metrics: Arc<crate::telemetry::Metrics>) -> Self {
        let log = Arc::new(CallLog::new(metrics, Instant::now(), "", None));
        let account = crate::memory::Budget::new(1 << 30, Default::default()).open();
        let open = tokio_util::task::TaskTracker::new().token();
        Self::new(&Request::default(), log, Access::default(), account, open)
    }

    /// The model that serves the call, once it has been chosen.
    pub(crate) fn model(&self) -> Option<&Arc<ServedModel>> {
        self.chosen_model.get().map(|chosen_model| &chosen_model.model)
    }

    /// Runs `work`, and fails with DEADLINE_EXCEEDED if the call's deadline comes first.
    pub(crate) async fn within_deadline<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        match self.deadline {
            Some(deadline) => timeout_at(deadline, work).await.map_err(|_| deadline_passed())?,
            None => work.await,
        }
    }
}

/// Parses `grpc-timeout`, which is at most eight digits and a unit.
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
