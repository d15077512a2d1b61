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
pub(crate) struct Group {
    /// Each rank's two outboxes, which it uses in turn. A rank can be one round ahead of another but never two, so
    /// one barrier in each round is enough, and nobody ever waits for these locks.
    boards: Vec<[RwLock<Buffer>; 2]>,
    /// Whether each rank has joined.
    seated: Vec<AtomicBool>,
    /// The number of messages that all ranks have sent so far.
    posts: AtomicUsize,
    aborted: AtomicBool,
    changed: Signal,
}

impl Group {
    pub(crate) fn new(ranks: usize) -> Result<Arc<Self>, CpuError> {
        let board = || Buffer::new(0).map(RwLock::new);
        Ok(Arc::new(Self {
            boards: (0..ranks).map(|_| Ok([board()?, board()?])).collect::<Result<_, CpuError>>()?,
            seated: (0..ranks).map(|_| AtomicBool::new(false)).collect(),
            posts: AtomicUsize::new(0),
            aborted: AtomicBool::new(false),
            changed: Signal::default(),
        }))
    }

    /// Joins the group as `rank`. Returns `None` if there is no such rank, or if it has joined already.
    pub(crate) fn seat(self: &Arc<Self>, rank: usize) -> Option<Member> {
        let taken = self.seated.get(rank)?.swap(true, AcqRel);
        (!taken).then(|| Member { group: self.clone(), rank, rounds: 0 })
    }

    /// Makes the current round and all later ones fail.
    pub(crate) fn abort(&self) {
        self.aborted.store(true, Release);
        self.changed.notify();
    }
}

/// One rank's handle on its group. Dropping it aborts the group, so that no rank waits for a dead one.
pub(crate) struct Member {
    pub(crate) group: Arc<Group>,
    rank: usize,
    rounds: usize,
}

impl Member {
    /// Makes room for messages of up to this many `words`.
    pub(crate) fn reserve(&mut self, words: usize) -> Result<(), CpuError> {
        for board in &self.group.boards[self.rank] {
            *board.write().unwrap_or_else(PoisonError::into_inner) = Buffer::new(words)?;
        }
        Ok(())
    }

    /// Runs one round: `write` fills this rank's outbox, and the call returns when every rank has filled its own.
    pub(crate) fn exchange(&mut self, write: impl FnOnce(&mut [f32])) -> Result<Posts<'_>, CpuError> {
        let (group, side) = (&*self.group, self.rounds % 2);
        if group.aborted.load(Acquire) {
            return Err(CpuError::Aborted);
        }
        write(&mut group.boards[self.rank][side].write().unwrap_or_else(PoisonError::into_inner));
        self.rounds += 1;
        let all = self.rounds * group.boards.len();
        if group.posts.fetch_add(1, AcqRel) + 1 == all {
            group.changed.notify();
        }
        let complete = || group.posts.load(Acquire) >= all;
        group.changed.wait_until(|| complete() || group.aborted.load(Acquire));
        if complete() { Ok(Posts { group, side }) } else { Err(CpuError::Aborted) }
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.group.abort();
    }
}

/// The messages of all ranks in one round.
pub(crate) struct Posts<'a> {
    group: &'a Group,
    side: usize,
}

impl Posts<'_> {
    pub(crate) fn of(&self, rank: usize) -> RwLockReadGuard<'_, Buffer> {
        self.group.boards[rank][self.side].read().unwrap_or_else(PoisonError::into_inner)
    }

    /// The number of ranks.
    pub(crate) fn count(&self) -> usize {
        self.group.boards.len()
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn every_rank_gets_each_rounds_posts_and_no_other_rounds() {
        let group = Group::new(3).unwrap();
        let word = |round: usize, rank: usize| (3 * round + rank) as f32;
        thread::scope(|scope| {
            for rank in 0..3 {
                let mut member = group.seat(rank).unwrap();
                scope.spawn(move || {
                    member.reserve(3000).unwrap();
                    for round in 1..300 {
                        let posts = member.exchange(|post| post.fill(word(round, rank))).unwrap();
                        for other in 0..posts.count() {
                            assert_eq!(posts.of(other)[..], [word(round, other); 3000]);
                        }
                    }
                });
            }
        });
    }

    #[test]
    fn an_abort_or_a_lost_rank_ends_the_wait() {
        for lose_rank in [false, true] {
            let group = Group::new(2).unwrap();
            let (mut waiter, mut other) = (group.seat(0).unwrap(), group.seat(1));
            assert!(group.seat(0).is_none() && group.seat(2).is_none());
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
