//! Limits a port's connections. Each connection holds a slot, and a full port keeps a few short-lived slots for
//! probes, which are health checks and scrapes of metrics.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Context;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, Fuse, FusedFuture};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;

/// A router and a worker each have two ports at most.
const PORTS: usize = 2;
/// A quarter of the limit on open files, up to this many, is kept for links, DNS look-ups and files.
const MOST_RESERVED_FILES: usize = 4096;
/// The connections that a full port still takes, for probes.
const PROBE_SLOTS: usize = 32;
/// How long a connection may hold a probe slot.
const PROBE_TIME: Duration = Duration::from_secs(5);

/// Raises the process's limit on open files as far as it may go, and returns the limit.
pub(super) fn raise_file_limit() -> usize {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    // If this is refused, the connections are fitted to the limit as it stands.
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).ok();
    getrlimit(Resource::Nofile).current.map_or(usize::MAX, |files| files as usize)
}

/// The most connections on each port of a process that may open this many files.
pub(super) fn connections_within(files: usize) -> usize {
    let reserved = (files / 4).min(MOST_RESERVED_FILES);
    ((files - reserved) / PORTS).saturating_sub(PROBE_SLOTS).clamp(1, Semaphore::MAX_PERMITS)
}

/// The connection slots of one port.
pub(super) struct Slots {
    regular: Arc<Semaphore>,
    for_probes: Arc<Semaphore>,
    /// One token for each recent connection in a probe slot, oldest first. Cancelling it closes the connection.
    evictions: VecDeque<CancellationToken>,
}

impl Slots {
    pub(super) fn new(limit: usize) -> Self {
        Self {
            regular: Arc::new(Semaphore::new(limit)),
            for_probes: Arc::new(Semaphore::new(PROBE_SLOTS)),
            evictions: VecDeque::new(),
        }
    }

    /// A slot for a new connection. `None` while connections come faster than the oldest probes can be closed.
    pub(super) fn take(&mut self) -> Option<Slot> {
        if let Ok(permit) = Arc::clone(&self.regular).try_acquire_owned() {
            return Some(Slot { _permit: permit, probe: None });
        }
        let permit = Arc::clone(&self.for_probes).try_acquire_owned().ok()?;
        // Idle connections must not keep probes out, so the oldest is evicted once half the probe slots are taken.
        // Closing takes a moment, and the other half covers the connections that are still closing.
        if self.evictions.len() == PROBE_SLOTS / 2
            && let Some(oldest) = self.evictions.pop_front()
        {
            oldest.cancel();
        }
        let evicted = CancellationToken::new();
        self.evictions.push_back(evicted.clone());
        let expiry = tokio::time::timeout(PROBE_TIME, evicted.clone().cancelled_owned());
        let probe = ProbeLease { evicted, expiry: expiry.map(drop).boxed().fuse() };
        Some(Slot { _permit: permit, probe: Some(probe) })
    }
}

/// One connection's slot, which is free again once this is dropped.
pub(super) struct Slot {
    _permit: OwnedSemaphorePermit,
    /// Set if the port was full when the connection came.
    probe: Option<ProbeLease>,
}

/// How long a connection may keep its probe slot.
struct ProbeLease {
    evicted: CancellationToken,
    /// Completes after [`PROBE_TIME`], or when the connection is evicted.
    expiry: Fuse<BoxFuture<'static, ()>>,
}

impl Slot {
    pub(super) fn is_for_probes(&self) -> bool {
        self.probe.is_some()
    }

    /// A token that is cancelled when a newer connection needs this slot. A regular slot's token never is.
    pub(super) fn evicted(&self) -> CancellationToken {
        self.probe.as_ref().map(|probe| probe.evicted.clone()).unwrap_or_default()
    }

    /// Whether the connection must close now. If not, the task is woken when it must.
    pub(super) fn has_expired(&mut self, cx: &mut Context) -> bool {
        let Some(ProbeLease { expiry, .. }) = &mut self.probe else { return false };
        expiry.is_terminated() || expiry.poll_unpin(cx).is_ready()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn full_ports_leave_files_for_links() {
        for files in [128, 1024, 20_000, 1 << 20] {
            let left = files - PORTS * (connections_within(files) + PROBE_SLOTS);
            assert!(left >= (files / 4).min(MOST_RESERVED_FILES), "{left} of {files}");
        }
        assert_eq!([0, 1024].map(connections_within), [1, 352]);
        assert!(connections_within(1 << 16) > 10_000);
    }
}
