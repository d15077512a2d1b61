//! A call's hold on one job.

use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};

use baton_core::{Report, Result, Scored};
use baton_dispatch::Ticket;
use baton_proto::v1::Candidate;
use futures::FutureExt;
use tokio::sync::mpsc::error::TrySendError;
use tokio::sync::{mpsc, oneshot};

use super::{Order, Outcome, stopping};
use crate::memory::{Account, Charge};

/// The most reports taken at once, which keeps a message made of them well under 4 MiB.
const BATCH: usize = 256;

/// Set by the fleet on admission, which comes before any cancel since orders keep their order.
pub(super) type TicketCell = Arc<OnceLock<Ticket>>;

/// The first worker to take a job.
#[derive(Default)]
pub(crate) struct Placement {
    /// Empty unless the request asked for them.
    pub(crate) candidates: Vec<Candidate>,
    /// See [`Outcome::fingerprint`].
    pub(crate) fingerprint: String,
}

/// The fleet's end of a [`Run`].
pub(super) struct Outlet {
    /// Taken when a worker first accepts the job.
    pub(super) placed: Option<oneshot::Sender<Placement>>,
    pub(super) reports: ReportSender,
    /// Apart from the reports, so that it gets through when they are backed up.
    pub(super) outcome: oneshot::Sender<Result<Outcome>>,
}

/// Charges each report to the call, from when it is sent until the call has dealt with it.
pub(super) struct ReportSender {
    sender: mpsc::Sender<Report>,
    backlog: Arc<Charge>,
}

impl ReportSender {
    pub(super) fn try_send(&self, report: Report) -> Result<(), TrySendError<()>> {
        let room = self.sender.try_reserve()?;
        self.backlog.add(report_bytes(&report));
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
    Over(Outcome),
}

/// Ends one job. The reports that wait, and an outcome, still come.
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

/// A job in the fleet. Its tokens, scores or embedding come as one unbroken series of reports,
/// whichever workers make them. Dropping it cancels the job.
pub(crate) struct Run {
    pub(crate) canceller: Canceller,
    placed: oneshot::Receiver<Placement>,
    reports: mpsc::Receiver<Report>,
    backlog: Arc<Charge>,
    /// The size of the reports that the latest poll gave, which count until the next.
    taken_bytes: usize,
    outcome: oneshot::Receiver<Result<Outcome>>,
    /// From when a worker has taken the job until `placed` is called.
    placement: Option<Placement>,
    /// The outcome of a job that was cancelled before its placement.
    early_outcome: Option<Outcome>,
}

impl Run {
    pub(super) fn open(
        orders: mpsc::UnboundedSender<Order>,
        backlog: usize,
        account: &Account,
    ) -> (Self, Outlet) {
        let (placed, reports, outcome) = (oneshot::channel(), mpsc::channel(backlog), oneshot::channel());
        let backlog = Arc::new(account.charge(0));
        let sender = ReportSender { sender: reports.0, backlog: Arc::clone(&backlog) };
        let outlet = Outlet { placed: Some(placed.0), reports: sender, outcome: outcome.0 };
        let (placed, reports, outcome) = (placed.1, reports.1, outcome.1);
        let canceller = Canceller { orders, ticket: TicketCell::default() };
        let (placement, early_outcome) = (None, None);
        (
            Self { canceller, placed, reports, backlog, taken_bytes: 0, outcome, placement, early_outcome },
            outlet,
        )
    }

    pub(super) fn ticket(&self) -> TicketCell {
        Arc::clone(&self.canceller.ticket)
    }

    /// Waits until a worker has taken the job, or it is refused or cancelled. Call it once at most.
    pub(crate) async fn placed(&mut self) -> Result<Placement> {
        self.await_placement().await?;
        Ok(self.placement.take().unwrap_or_default())
    }

    /// Waits for the same, and keeps the placement for [`Self::placed`].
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

    /// Adds the reports that wait to `reports`. Not to be polled after an error or [`Progress::Over`].
    pub(crate) fn poll(&mut self, cx: &mut Context, reports: &mut Vec<Report>) -> Poll<Result<Progress>> {
        self.backlog.subtract(std::mem::take(&mut self.taken_bytes));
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

    /// Every report of a job that has few.
    pub(crate) async fn collect(mut self) -> Result<Vec<Report>> {
        let mut reports = Vec::new();
        while let Progress::More = std::future::poll_fn(|cx| self.poll(cx, &mut reports)).await? {}
        Ok(reports)
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        if !self.reports.is_closed() {
            self.canceller.cancel();
        }
    }
}
