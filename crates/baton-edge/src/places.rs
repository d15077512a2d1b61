//! How many connections a port takes, and the room that it keeps for probes.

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
/// A quarter of the open files, up to this many, is kept for links, name look-ups and files.
const MOST_RESERVED_FILES: usize = 4096;
/// The connections that a full port still takes, for health checks and scrapes.
const PROBE_PLACES: usize = 32;
/// How long one of those lasts.
const PROBE_TIME: Duration = Duration::from_secs(5);

/// Raises the process's limit on open files as far as it may go, and returns it.
pub(crate) fn raise_file_limit() -> usize {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    // If this is refused, the connections are fitted to the limit as it stands.
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).ok();
    getrlimit(Resource::Nofile).current.map_or(usize::MAX, |files| files as usize)
}

/// The most connections on each port of a process that may open this many files.
pub(crate) fn connections_within(files: usize) -> usize {
    let reserved = (files / 4).min(MOST_RESERVED_FILES);
    ((files - reserved) / PORTS).saturating_sub(PROBE_PLACES).clamp(1, Semaphore::MAX_PERMITS)
}

/// The places of one port.
pub(crate) struct Places {
    usual: Arc<Semaphore>,
    for_probes: Arc<Semaphore>,
    /// Each closes a connection that has a probe's place. The oldest is first.
    probes: VecDeque<CancellationToken>,
}

impl Places {
    pub(crate) fn new(limit: usize) -> Self {
        let semaphore = |permits| Arc::new(Semaphore::new(permits));
        Self { usual: semaphore(limit), for_probes: semaphore(PROBE_PLACES), probes: VecDeque::new() }
    }

    /// A place for a new connection. `None` while they come faster than the oldest can be closed.
    pub(crate) fn take(&mut self) -> Option<Place> {
        if let Ok(permit) = Arc::clone(&self.usual).try_acquire_owned() {
            return Some(Place { _permit: permit, probe: None });
        }
        let permit = Arc::clone(&self.for_probes).try_acquire_owned().ok()?;
        // Idle connections must not keep probes out, so the oldest goes. Closing takes a moment, and the
        // other half of the places is for those that are closing.
        if self.probes.len() == PROBE_PLACES / 2
            && let Some(oldest) = self.probes.pop_front()
        {
            oldest.cancel();
        }
        let displaced = CancellationToken::new();
        self.probes.push_back(displaced.clone());
        let expiry = tokio::time::timeout(PROBE_TIME, displaced.clone().cancelled_owned());
        let probe = Probe { displaced, expiry: expiry.map(drop).boxed().fuse() };
        Some(Place { _permit: permit, probe: Some(probe) })
    }
}

/// One connection's place, which is free again once this is dropped.
pub(crate) struct Place {
    _permit: OwnedSemaphorePermit,
    /// Set if the port was full.
    probe: Option<Probe>,
}

struct Probe {
    displaced: CancellationToken,
    /// Ends when the time is up, or when it is displaced.
    expiry: Fuse<BoxFuture<'static, ()>>,
}

impl Place {
    pub(crate) fn is_for_probes(&self) -> bool {
        self.probe.is_some()
    }

    /// What is cancelled when a newer connection needs this place.
    pub(crate) fn displaced(&self) -> CancellationToken {
        self.probe.as_ref().map(|probe| probe.displaced.clone()).unwrap_or_default()
    }

    /// Whether the connection must close. If not, the task is woken when it must.
    pub(crate) fn has_expired(&mut self, cx: &mut Context) -> bool {
        let Some(Probe { expiry, .. }) = &mut self.probe else { return false };
        expiry.is_terminated() || expiry.poll_unpin(cx).is_ready()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn full_ports_leave_files_for_links() {
        for files in [128, 1024, 20_000, 1 << 20] {
            let left = files - PORTS * (connections_within(files) + PROBE_PLACES);
            assert!(left >= (files / 4).min(MOST_RESERVED_FILES), "{left} of {files}");
        }
        assert_eq!([0, 1024].map(connections_within), [1, 352]);
        assert!(connections_within(1 << 16) > 10_000);
    }
}
