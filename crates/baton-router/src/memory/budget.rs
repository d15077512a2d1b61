//! Adds the accounts up, and aborts requests when the total is too large.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use baton_core::{Error, Reason};
use prometheus_client::metrics::gauge::Gauge;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use super::eviction::Eviction;
use super::status::RequestStatus;

/// The fixed cost of any open call: its task, its stream, its span and its channels.
const CALL_BYTES: isize = 12 << 10;
/// The least time between two releases of free memory, since each holds up the threads that allocate.
const RELEASE_EVERY: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub(crate) struct Budget(Arc<Mutex<Ledger>>);

/// Sizes are signed, since two threads may record the changes of one charge out of order.
struct Ledger {
    limit: isize,
    total: isize,
    gauge: Gauge,
    /// The open requests, by an id that rises with time. An aborted request is removed at once, since its
    /// memory is about to be freed.
    entries: HashMap<u64, Entry>,
    next_id: u64,
    /// The bytes released since `much_freed` was last notified.
    freed: isize,
    much_freed: Arc<Notify>,
}

struct Entry {
    bytes: isize,
    status: Arc<RequestStatus>,
}

impl Budget {
    /// `gauge` is kept equal to the total.
    pub(crate) fn new(limit: usize, gauge: Gauge) -> Self {
        let ledger = Ledger {
            limit: limit as isize,
            total: 0,
            gauge,
            entries: HashMap::new(),
            next_id: 0,
            freed: 0,
            much_freed: Arc::default(),
        };
        Self(Arc::new(Mutex::new(ledger)))
    }

    /// Enters a new request in the ledger, and returns its id.
    pub(super) fn register(&self, status: Arc<RequestStatus>) -> u64 {
        let mut ledger = self.ledger();
        let id = ledger.next_id;
        ledger.next_id += 1;
        ledger.entries.insert(id, Entry { bytes: 0, status });
        ledger.record_change(id, CALL_BYTES);
        id
    }

    /// Returns free memory to the system whenever requests have released much of it. Never returns.
    pub(crate) async fn release_freed(self) {
        let much_freed = Arc::clone(&self.ledger().much_freed);
        loop {
            much_freed.notified().await;
            // The pause also lets aborted requests drop what they hold.
            sleep(RELEASE_EVERY).await;
            tokio::task::spawn_blocking(baton_edge::release_free_memory).await.ok();
        }
    }

    pub(super) fn record_change(&self, id: u64, change: isize) {
        self.ledger().record_change(id, change);
    }

    pub(super) fn close(&self, id: u64) {
        self.ledger().remove(id);
    }

    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Ledger {
    fn record_change(&mut self, id: u64, change: isize) {
        let Some(entry) = self.entries.get_mut(&id) else { return };
        entry.bytes += change;
        let is_too_large = entry.bytes > self.request_limit();
        self.change_total(change);
        if is_too_large {
            self.abort(id);
        }
        if self.total > self.limit {
            self.make_room();
        }
    }

    /// Aborts requests until the total fits. They are ranked only once, since one large charge may displace
    /// hundreds.
    fn make_room(&mut self) {
        let now = Instant::now();
        let candidates = self.entries.iter().map(|(&id, entry)| entry.status.candidate(id, entry.bytes, now));
        let mut eviction = Eviction::new(candidates, self.limit);
        while self.total > self.limit
            && let Some(id) = eviction.next()
        {
            self.abort(id);
        }
    }

    fn change_total(&mut self, change: isize) {
        self.total += change;
        self.gauge.set(self.total as i64);
        self.freed -= change.min(0);
        if self.freed > self.limit / 8 {
            self.freed = 0;
            self.much_freed.notify_one();
        }
    }

    /// The most that one request may hold.
    fn request_limit(&self) -> isize {
        self.limit / 4 * 3
    }

    fn abort(&mut self, id: u64) {
        let Some(Entry { bytes, status }) = self.remove(id) else { return };
        let most = self.request_limit();
        let error = if status.is_unread(Instant::now()) {
            let message = "the caller stopped reading, and the router needed the reply's memory; retry, with \
                           resume if tokens arrived";
            Error::new(Reason::SlowCaller, message)
        } else if bytes > most {
            Error::invalid(format!(
                "the request needs over {most} bytes of the router's memory, the limit for one; ask for less at \
                 once, or raise caller-memory-mib"
            ))
        } else {
            let message = format!(
                "the router's memory for requests is full, and this one takes {bytes} bytes; retry later"
            );
            Error::new(Reason::Overloaded, message)
        };
        status.abort(error);
    }

    fn remove(&mut self, id: u64) -> Option<Entry> {
        let entry = self.entries.remove(&id)?;
        self.change_total(-entry.bytes);
        Some(entry)
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;
    use crate::memory::{Account, Charge};

    const KIB: usize = 1 << 10;
    const MIB: usize = 1 << 20;

    #[derive(Clone, Copy, Debug, PartialEq)]
    enum Stage {
        Waiting,
        Served,
        Unread,
        /// Served, and all that it holds is its job.
        LongPrompt,
        /// Its caller sends nothing.
        Idle,
    }
    use Stage::*;

    fn request(budget: &Budget, stage: Stage, bytes: usize) -> (Account, Charge) {
        let account = budget.open();
        account.set_served(!matches!(stage, Waiting | Idle));
        account.set_unread(stage == Unread);
        account.set_input_due((stage == Idle).then(Instant::now));
        let bytes = bytes - CALL_BYTES as usize;
        let charge = if stage == LongPrompt { account.charge_job(bytes) } else { account.charge(bytes) };
        (account, charge)
    }

    /// Which of the requests in a budget of 16 MiB are aborted when one more comes. That one is listed last.
    async fn aborted(held: &[(Stage, usize)], newcomer: usize) -> Vec<(usize, Reason)> {
        let budget = Budget::new(16 * MIB, Gauge::default());
        let mut requests = Vec::new();
        for &(stage, bytes) in held {
            requests.push(request(&budget, stage, bytes));
            tokio::time::advance(Duration::from_millis(1)).await;
        }
        tokio::time::advance(Duration::from_secs(2)).await;
        requests.push(request(&budget, Waiting, newcomer));
        let reasons = requests.iter().map(|(account, _)| account.abort_error().map(|error| error.reason));
        reasons.enumerate().filter_map(|(index, reason)| Some((index, reason?))).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn the_right_request_gives_way() {
        use Reason::{InvalidRequest, Overloaded, SlowCaller};
        let small_uploads = [&[(Served, 8 * MIB)], &[(Waiting, 256 * KIB); 32][..]].concat();
        let small_streams = [(Served, 256 * KIB); 64];
        let cases: [(_, &[_], _, &[_]); 9] = [
            ("there is room", &[(Waiting, 8 * MIB)], 8 * MIB, &[]),
            ("a larger upload", &[(Waiting, 9 * MIB), (Waiting, 7 * MIB)], MIB, &[(0, Overloaded)]),
            ("the newest of equals", &[(Waiting, 7 * MIB); 2], 7 * MIB, &[(2, Overloaded)]),
            ("an upload before a stream", &[(Served, 11 * MIB), (Waiting, 5 * MIB)], MIB, &[(1, Overloaded)]),
            ("a reply that is not read", &[(Served, 11 * MIB), (Unread, 5 * MIB)], MIB, &[(1, SlowCaller)]),
            (
                "a large newcomer before a stream",
                &[(Served, 8 * MIB), (Served, 7 * MIB)],
                2 * MIB,
                &[(2, Overloaded)],
            ),
            ("many small uploads before a stream", &small_uploads, 16 * KIB, &[(32, Overloaded)]),
            ("a newcomer before small streams", &small_streams, 16 * KIB, &[(64, Overloaded)]),
            ("one that could never fit", &[(Waiting, 8 * MIB)], 13 * MIB, &[(1, InvalidRequest)]),
        ];
        for (what, held, newcomer, expected) in cases {
            assert_eq!(aborted(held, newcomer).await, expected, "{what}");
        }
        let large_streams = [(Served, 9 * MIB), (Served, 7 * MIB)];
        assert_eq!(aborted(&large_streams, 16 * KIB).await, [(0, Overloaded)]);
    }

    #[tokio::test(start_paused = true)]
    async fn stalled_requests_give_way_and_a_job_does_not_count_against_its_stream() {
        let idle = [(Idle, 16 * KIB); 1024];
        let beside_idle = |stage| [&[(stage, 15 * MIB / 2); 2], &idle[..64]].concat();
        let trickles = [(Idle, 128 * KIB); 128];
        let cases: [(_, &[_], _, &[_]); 8] = [
            ("the longest idle", &idle, 32 * KIB, &[0, 1]),
            ("small trickles before a larger request", &trickles, MIB / 2 + 128 * KIB, &[0, 1, 2, 3, 4]),
            ("a few idle ones before a large reply", &beside_idle(Served), 16 * KIB, &[2]),
            ("a large upload before a few idle ones", &beside_idle(Waiting), 16 * KIB, &[1]),
            ("a newcomer before long prompts", &[(LongPrompt, MIB); 16], 16 * KIB, &[16]),
            (
                "a newcomer before a modest reply",
                &[(LongPrompt, 7 * MIB), (LongPrompt, 8 * MIB), (Served, MIB)],
                16 * KIB,
                &[3],
            ),
            ("a reply before a longer prompt", &[(LongPrompt, 11 * MIB), (Served, 5 * MIB)], 16 * KIB, &[1]),
            ("a large idle one first", &[(Waiting, 11 * MIB), (Idle, 16 * KIB), (Idle, 4 * MIB)], MIB, &[2]),
        ];
        for (what, held, newcomer, expected) in cases {
            let indexes: Vec<_> = aborted(held, newcomer).await.into_iter().map(|(index, _)| index).collect();
            assert_eq!(indexes, expected, "{what}");
        }
    }

    #[test]
    fn the_total_stays_within_the_limit_and_ends_at_zero() {
        let gauge = Gauge::<i64>::default();
        let random = &mut StdRng::seed_from_u64(0);
        let budget = Budget::new(16 * MIB, gauge.clone());
        let mut requests = Vec::new();
        for _ in 0..2000 {
            let bytes = CALL_BYTES as usize + (random.random_range(0..8 * MIB) >> random.random_range(0..12));
            match random.random_range(0..3) {
                0 if !requests.is_empty() => {
                    drop(requests.swap_remove(random.random_range(0..requests.len())))
                }
                1 => requests.push(request(
                    &budget,
                    *[Waiting, Served, LongPrompt, Idle].choose(random).unwrap(),
                    bytes,
                )),
                _ => {
                    if let Some((_, charge)) = requests.choose(random) {
                        charge.set(bytes);
                    }
                }
            }
            let live = requests.iter().filter(|(account, _)| account.abort_error().is_none());
            let (count, held) =
                live.fold((0, 0), |(count, held), (_, charge)| (count + 1, held + charge.bytes()));
            let total = gauge.get() as usize;
            assert!((held..=held + count * CALL_BYTES as usize).contains(&total) && total <= 16 * MIB);
        }
        requests.clear();
        assert_eq!((gauge.get(), budget.ledger().entries.len()), (0, 0));
    }
}
