//! The shared memory through which the ranks of one model exchange results.
//!
//! In a *round*, every rank writes a message to its outbox, waits until all ranks have done so, and then reads the
//! outboxes of the others.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

use crate::CpuError;
use crate::memory::Buffer;
use crate::signal::Signal;

/// What the ranks of one model share.
pub(crate) struct RankGroup {
    /// Each rank's two outboxes, which it uses in turn. A rank can be one round ahead of another but never two, so
    /// one barrier in each round is enough, and nobody ever waits for these locks.
    outboxes: Vec<[RwLock<Buffer>; 2]>,
    /// Whether each rank has joined.
    joined: Vec<AtomicBool>,
    /// The number of messages that all ranks have sent so far.
    sent: AtomicUsize,
    aborted: AtomicBool,
    changed: Signal,
}

impl RankGroup {
    pub(crate) fn new(ranks: usize) -> Result<Arc<Self>, CpuError> {
        let outbox = || Buffer::new(0).map(RwLock::new);
        Ok(Arc::new(Self {
            outboxes: (0..ranks).map(|_| Ok([outbox()?, outbox()?])).collect::<Result<_, CpuError>>()?,
            joined: (0..ranks).map(|_| AtomicBool::new(false)).collect(),
            sent: AtomicUsize::new(0),
            aborted: AtomicBool::new(false),
            changed: Signal::default(),
        }))
    }

    /// Joins the group as `rank`. Returns `None` if there is no such rank, or if it has joined already.
    pub(crate) fn join(self: &Arc<Self>, rank: usize) -> Option<RankMember> {
        let taken = self.joined.get(rank)?.swap(true, AcqRel);
        (!taken).then(|| RankMember { group: self.clone(), rank, rounds: 0 })
    }

    /// Makes the current round and all later ones fail.
    pub(crate) fn abort(&self) {
        self.aborted.store(true, Release);
        self.changed.notify();
    }
}

/// One rank's handle on its group. Dropping it aborts the group, so that no rank waits for a dead one.
pub(crate) struct RankMember {
    pub(crate) group: Arc<RankGroup>,
    rank: usize,
    rounds: usize,
}

impl RankMember {
    /// Makes room for messages of up to this many `words`.
    pub(crate) fn reserve(&mut self, words: usize) -> Result<(), CpuError> {
        for outbox in &self.group.outboxes[self.rank] {
            *outbox.write().unwrap_or_else(PoisonError::into_inner) = Buffer::new(words)?;
        }
        Ok(())
    }

    /// Runs one round: `write` fills this rank's outbox, and the call returns when every rank has filled its own.
    pub(crate) fn exchange(&mut self, write: impl FnOnce(&mut [f32])) -> Result<Messages<'_>, CpuError> {
        let group = &*self.group;
        let side = self.rounds % 2;
        if group.aborted.load(Acquire) {
            return Err(CpuError::Aborted);
        }
        write(&mut group.outboxes[self.rank][side].write().unwrap_or_else(PoisonError::into_inner));
        self.rounds += 1;
        let all = self.rounds * group.outboxes.len();
        if group.sent.fetch_add(1, AcqRel) + 1 == all {
            group.changed.notify();
        }
        let complete = || group.sent.load(Acquire) >= all;
        group.changed.wait_until(|| complete() || group.aborted.load(Acquire));
        if complete() { Ok(Messages { group, side }) } else { Err(CpuError::Aborted) }
    }
}

impl Drop for RankMember {
    fn drop(&mut self) {
        self.group.abort();
    }
}

/// The messages of all ranks in one round.
pub(crate) struct Messages<'a> {
    group: &'a RankGroup,
    side: usize,
}

impl Messages<'_> {
    pub(crate) fn of(&self, rank: usize) -> RwLockReadGuard<'_, Buffer> {
        self.group.outboxes[rank][self.side].read().unwrap_or_else(PoisonError::into_inner)
    }

    /// The number of ranks.
    pub(crate) fn count(&self) -> usize {
        self.group.outboxes.len()
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn every_rank_gets_each_rounds_messages_and_no_other_rounds() {
        let group = RankGroup::new(3).unwrap();
        let word = |round: usize, rank: usize| (3 * round + rank) as f32;
        thread::scope(|scope| {
            for rank in 0..3 {
                let mut member = group.join(rank).unwrap();
                scope.spawn(move || {
                    member.reserve(3000).unwrap();
                    for round in 1..300 {
                        let messages = member.exchange(|message| message.fill(word(round, rank))).unwrap();
                        for other in 0..messages.count() {
                            assert_eq!(messages.of(other)[..], [word(round, other); 3000]);
                        }
                    }
                });
            }
        });
    }

    #[test]
    fn an_abort_or_a_lost_rank_ends_the_wait() {
        for lose_rank in [false, true] {
            let group = RankGroup::new(2).unwrap();
            let mut waiter = group.join(0).unwrap();
            let mut other = group.join(1);
            assert!(group.join(0).is_none() && group.join(2).is_none());
            let waiting = thread::spawn(move || matches!(waiter.exchange(|_| ()), Err(CpuError::Aborted)));
            thread::sleep(std::time::Duration::from_millis(5));
            if lose_rank {
                drop(other.take())
            } else {
                group.abort()
            }
            assert!(waiting.join().unwrap());
        }
    }
}
