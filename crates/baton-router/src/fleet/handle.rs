//! The channels between a call and one of its jobs in the fleet.

use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};

use baton_core::{Report, Result, Scored};
use baton_dispatch::Ticket;
use baton_proto::v1::Candidate;
use futures::FutureExt;
use tokio::sync::mpsc::error::TrySendError;
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use super::{Order, stopping};
use crate::memory::{Account, Charge};

/// The most reports taken in one poll. This keeps a message that is made of them well under gRPC's 4 MiB.
const BATCH: usize = 256;

/// The dispatcher's ticket for a job. The fleet sets it on admission, which comes before any cancel since
/// orders arrive in sequence.
pub(super) type TicketCell = Arc<OnceLock<Ticket>>;

/// What is known once the first worker has accepted a job.
#[derive(Default)]
pub(crate) struct Placement {
    /// The workers that were considered. Empty unless the request has `explain`.
    pub(crate) candidates: Vec<Candidate>,
    /// See [`JobOutcome::fingerprint`].
    pub(crate) fingerprint: String,
}

/// The statistics of a job that has ended.
pub(crate) struct JobOutcome {
    pub(crate) submitted: Instant,
    /// When the job was sent to the first worker that accepted it.
    pub(crate) placed: Option<Instant>,
    /// Unset until the first token.
    pub(crate) tokens: Option<TokenTimes>,
    /// The prompt tokens that were cached on the first worker that began the job.
    pub(crate) cached_tokens: Option<u32>,
    pub(crate) handoffs: u32,
    /// The fingerprint that all the job's workers share, or empty if they differ. `None` until a worker has
    /// accepted the job.
    pub(crate) fingerprint: Option<String>,
}

/// When a job's tokens reached the router.
#[derive(Clone, Copy)]
pub(crate) struct TokenTimes {
    pub(crate) first: Instant,
    pub(crate) latest: Instant,
}

/// The fleet's end of a [`JobHandle`].
pub(super) struct JobSender {
    /// Taken when a worker first accepts the job.
    pub(super) placed: Option<oneshot::Sender<Placement>>,
    pub(super) reports: ReportSender,
    /// A channel of its own, so that the outcome gets through even when the reports are backed up.
    pub(super) outcome: oneshot::Sender<Result<JobOutcome>>,
}

/// Charges each report to the call, from when it is sent until the call has handled it.
pub(super) struct ReportSender {
    sender: mpsc::Sender<Report>,
    unread_charge: Arc<Charge>,
}

impl ReportSender {
    pub(super) fn try_send(&self, report: Report) -> Result<(), TrySendError<()>> {
        let room = self.sender.try_reserve()?;
        self.unread_charge.add(report_bytes(&report));
        room.send(report);
        Ok(())
    }

    pub(super) fn max_capacity(&self) -> usize {
        self.sender.max_capacity()
    }
}

fn report_bytes(report: &Report) -> usize {
    let lists = match report {
        Report::Token { drawn, .. } => size_of_val(drawn.top.as_slice()),
        Report::Scored(Scored { top, logits, .. }) => {
            size_of_val(top.as_slice()) + size_of_val(logits.as_slice())
        }
        Report::Embedded(values) => size_of_val(values.as_slice()),
        _ => 0,
    };
    size_of::<Report>() + lists
}

pub(crate) enum Progress {
    /// Reports were added.
    More,
    /// There are no more reports. The job is complete, unless it was cancelled.
    Over(JobOutcome),
}

/// Cancels one job. The reports that are already waiting, and the outcome, are still delivered.
#[derive(Clone)]
pub(crate) struct Canceller {
    orders: mpsc::UnboundedSender<Order>,
    ticket: TicketCell,
}

impl Canceller {
    pub(crate) fn cancel(&self) {
        self.orders.send(Order::Cancel(Arc::clone(&self.ticket))).ok();
    }
}

/// A call's handle on a job in the fleet. The job's tokens, scores or embedding come as one unbroken series
/// of reports, whichever workers compute them. Dropping the handle cancels the job.
pub(crate) struct JobHandle {
    pub(crate) canceller: Canceller,
    placed: oneshot::Receiver<Placement>,
    reports: mpsc::Receiver<Report>,
    unread_charge: Arc<Charge>,
    /// The size of the reports that the latest poll returned. They stay charged until the next poll.
    taken_bytes: usize,
    outcome: oneshot::Receiver<Result<JobOutcome>>,
    /// Set from when a worker has accepted the job until `placed` is called.
    placement: Option<Placement>,
    /// The outcome of a job that was cancelled before its placement.
    early_outcome: Option<JobOutcome>,
}

impl JobHandle {
    pub(super) fn open(
        orders: mpsc::UnboundedSender<Order>,
        max_unread: usize,
        account: &Account,
    ) -> (Self, JobSender) {
        let (placed_sender, placed) = oneshot::channel();
        let (report_sender, reports) = mpsc::channel(max_unread);
        let (outcome_sender, outcome) = oneshot::channel();
        let unread_charge = Arc::new(account.charge(0));
        let sender = JobSender {
            placed: Some(placed_sender),
            reports: ReportSender { sender: report_sender, unread_charge: Arc::clone(&unread_charge) },
            outcome: outcome_sender,
        };
        let handle = Self {
            canceller: Canceller { orders, ticket: TicketCell::default() },
            placed,
            reports,
            unread_charge,
            taken_bytes: 0,
            outcome,
            placement: None,
            early_outcome: None,
        };
        (handle, sender)
    }

    pub(super) fn ticket_cell(&self) -> TicketCell {
        Arc::clone(&self.canceller.ticket)
    }

    /// Waits until a worker has taken the job, or it is refused or cancelled. Call it once at most.
    pub(crate) async fn placed(&mut self) -> Result<Placement> {
        self.await_placement().await?;
        Ok(self.placement.take().unwrap_or_default())
    }

    /// Waits like [`Self::placed`], and keeps the placement for a later call of that.
    pub(crate) async fn await_placement(&mut self) -> Result<()> {
        if self.placement.is_none() {
            let placed = (&mut self.placed).await;
            if placed.is_err() {
                self.early_outcome = Some((&mut self.outcome).await.map_err(|_| stopping())??);
            }
            self.placement = Some(placed.unwrap_or_default());
        }
        Ok(())
    }

    /// Appends the waiting reports to `reports`. It must not be polled again after an error or
    /// [`Progress::Over`].
    pub(crate) fn poll(&mut self, cx: &mut Context, reports: &mut Vec<Report>) -> Poll<Result<Progress>> {
        self.unread_charge.subtract(std::mem::take(&mut self.taken_bytes));
        let taken = ready!(self.reports.poll_recv_many(cx, reports, BATCH));
        if taken > 0 {
            self.taken_bytes = reports.iter().rev().take(taken).map(report_bytes).sum();
            return Poll::Ready(Ok(Progress::More));
        }
        let outcome = match self.early_outcome.take() {
            Some(outcome) => outcome,
            None => ready!(self.outcome.poll_unpin(cx)).map_err(|_| stopping())??,
        };
        Poll::Ready(Ok(Progress::Over(outcome)))
    }

    /// Waits for the job's end, and returns all its reports. Only for a job that has few.
    pub(crate) async fn collect(mut self) -> Result<Vec<Report>> {
        let mut reports = Vec::new();
        while let Progress::More = std::future::poll_fn(|cx| self.poll(cx, &mut reports)).await? {}
        Ok(reports)
    }
}

impl Drop for JobHandle {
    fn drop(&mut self) {
        if !self.reports.is_closed() {
            self.canceller.cancel();
        }
    }
}
