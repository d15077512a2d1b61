//! A work-stealing thread pool. Each rank has one.
//!
//! A job is a number of tasks. Each thread starts with its own range of them, so that it reads memory in order and
//! can prefetch. When it runs out, it steals tasks from the ends of the other threads' ranges. A job ends when its
//! tasks are done, so a thread that is asleep or descheduled delays only a task that it has begun.

use std::cell::UnsafeCell;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::thread::JoinHandle;

use crate::CpuError;
use crate::signal::Signal;

type Work<'a, S> = dyn Fn(&mut S, Range<usize>) + Sync + 'a;

/// Keeps a value off its neighbours' cache lines.
#[derive(Default)]
#[repr(align(128))]
struct CachePadded<T>(T);

/// One thread's range of unclaimed tasks and the job's *grain*, which is the most tasks in one claim. They are
/// packed into one atomic word.
#[derive(Default)]
struct TaskRange(AtomicU64);

impl TaskRange {
    const BITS: u32 = 24;

    fn pack(tasks: Range<usize>, grain: usize) -> u64 {
        tasks.start as u64 | (tasks.end as u64) << Self::BITS | (grain as u64) << (2 * Self::BITS)
    }

    /// Claims some tasks atomically. Given the unclaimed tasks and the grain, `split` returns the tasks to claim
    /// and the tasks to leave.
    fn claim(&self, split: impl Fn(Range<usize>, usize) -> [Range<usize>; 2]) -> Option<Range<usize>> {
        let mut claimed = 0..0;
        let update = self.0.fetch_update(AcqRel, Acquire, |word| {
            let [start, end, grain] =
                [0, 1, 2].map(|field| (word >> (field * Self::BITS)) as usize % (1 << Self::BITS));
            let rest;
            [claimed, rest] = split(start..end, grain);
            (!claimed.is_empty()).then(|| Self::pack(rest, grain))
        });
        update.ok().map(|_| claimed)
    }

    fn claim_first(&self) -> Option<Range<usize>> {
        self.claim(|tasks, grain| {
            let cut = tasks.start + tasks.len().min(grain);
            [tasks.start..cut, cut..tasks.end]
        })
    }

    /// Steals tasks from the end of the range. It takes no more than half, so that the last tasks are shared out
    /// finely.
    fn steal(&self) -> Option<Range<usize>> {
        self.claim(|tasks, grain| {
            let cut = tasks.end - tasks.len().div_ceil(2).min(grain);
            [cut..tasks.end, tasks.start..cut]
        })
    }
}

struct Shared<S: 'static> {
    ranges: Vec<CachePadded<TaskRange>>,
    /// The current job's function. It is written only between jobs, and read only by a thread that has claimed a
    /// task.
    work: UnsafeCell<Option<&'static Work<'static, S>>>,
    /// The number of jobs that have been started.
    started: CachePadded<AtomicUsize>,
    unfinished: CachePadded<AtomicUsize>,
    panicked: AtomicBool,
    closed: AtomicBool,
    on_start: Signal,
    on_finish: Signal,
}

// SAFETY: `work` is the only field that is not `Sync`, and its comment says why it has no races.
unsafe impl<S> Sync for Shared<S> {}

impl<S> Shared<S> {
    fn claim(&self, thread: usize) -> Option<Range<usize>> {
        let mut others = self.ranges[thread + 1..].iter().chain(&self.ranges[..thread]);
        self.ranges[thread].0.claim_first().or_else(|| others.find_map(|other| other.0.steal()))
    }

    /// Claims and runs tasks until none is left.
    fn run_tasks(&self, thread: usize, scratch: &mut S) {
        let mut done = 0;
        while let Some(tasks) = self.claim(thread) {
            done += tasks.len();
            // SAFETY: the job cannot end, nor `work` change or dangle, until `done` is reported below.
            if let Some(work) = unsafe { *self.work.get() }
                && catch_unwind(AssertUnwindSafe(|| work(scratch, tasks))).is_err()
            {
                self.panicked.store(true, Relaxed);
            }
        }
        if done > 0 && self.unfinished.0.fetch_sub(done, AcqRel) == done {
            self.on_finish.notify();
        }
    }

    /// The main loop of a helper thread.
    fn serve(&self, thread: usize, mut scratch: S) {
        let mut seen = 0;
        while !self.closed.load(Acquire) {
            self.on_start.wait_until(|| self.started.0.load(Acquire) != seen || self.closed.load(Acquire));
            seen = self.started.0.load(Acquire);
            self.run_tasks(thread, &mut scratch);
        }
    }
}

/// The caller's thread and its helpers, each with a scratch space of type `S`.
pub(crate) struct ThreadPool<S: 'static> {
    shared: Arc<Shared<S>>,
    scratch: S,
    helpers: Vec<JoinHandle<()>>,
}

impl<S: Send> ThreadPool<S> {
    pub(crate) fn new(threads: usize, scratch: impl Fn() -> Result<S, CpuError>) -> Result<Self, CpuError> {
        let shared = Arc::new(Shared {
            ranges: (0..threads.max(1)).map(|_| CachePadded::default()).collect(),
            work: UnsafeCell::new(None),
            started: CachePadded::default(),
            unfinished: CachePadded::default(),
            panicked: AtomicBool::new(false),
            closed: AtomicBool::new(false),
            on_start: Signal::default(),
            on_finish: Signal::default(),
        });
        let mut pool = Self { shared, scratch: scratch()?, helpers: Vec::new() };
        for thread in 1..threads {
            let shared = pool.shared.clone();
            let scratch = scratch()?;
            let builder = std::thread::Builder::new().name(format!("baton-cpu-{thread}"));
            let helper = builder.spawn(move || shared.serve(thread, scratch));
            pool.helpers.push(helper.map_err(|source| CpuError::Spawn { threads, source })?);
        }
        Ok(pool)
    }

    pub(crate) fn threads(&self) -> usize {
        self.shared.ranges.len()
    }

    /// Calls `work` on ranges that together make `0..tasks`, none longer than `grain`.
    ///
    /// # Panics
    /// If `work` does, once no thread is in it any more.
    pub(crate) fn run(&mut self, tasks: usize, grain: usize, work: &Work<'_, S>) {
        let shared = &*self.shared;
        let threads = self.threads();
        if tasks <= grain || threads == 1 {
            for first in (0..tasks).step_by(grain) {
                work(&mut self.scratch, first..tasks.min(first + grain));
            }
            return;
        }
        assert!((1..1 << 16).contains(&grain) && tasks < 1 << TaskRange::BITS);
        // SAFETY: no thread holds a task, so none reads the cell. The longer lifetime is never used,
        // since this function does not return before the last task is done.
        unsafe { *shared.work.get() = Some(std::mem::transmute::<&Work<'_, S>, &Work<'static, S>>(work)) };
        shared.unfinished.0.store(tasks, Relaxed);
        let edge = |thread: usize| (thread * tasks).div_ceil(threads);
        for (thread, range) in shared.ranges.iter().enumerate() {
            range.0.0.store(TaskRange::pack(edge(thread)..edge(thread + 1), grain), Release);
        }
        shared.started.0.fetch_add(1, Release);
        shared.on_start.notify();
        shared.run_tasks(0, &mut self.scratch);
        shared.on_finish.wait_until(|| shared.unfinished.0.load(Acquire) == 0);
        assert!(!shared.panicked.swap(false, Relaxed), "a CPU kernel panicked");
    }
}

impl<S> Drop for ThreadPool<S> {
    fn drop(&mut self) {
        self.shared.closed.store(true, Release);
        self.shared.on_start.notify();
        for helper in self.helpers.drain(..) {
            // A helper never panics: it catches the panics of tasks, and `run` raises them again.
            let _ = helper.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::time::Duration;

    use super::*;

    #[test]
    fn every_task_runs_once_in_claims_no_longer_than_the_grain() {
        for threads in [1, 2, 5] {
            let mut pool = ThreadPool::new(threads, || Ok(())).unwrap();
            for job in 0..3000 {
                let tasks = job % 41;
                let grain = 1 + job % 3;
                let runs: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
                pool.run(tasks, grain, &|(), claim| {
                    assert!(claim.len() <= grain);
                    claim.for_each(|task| _ = runs[task].fetch_add(1, Relaxed));
                });
                assert!(runs.iter().all(|count| count.load(Relaxed) == 1));
            }
        }
    }

    #[test]
    fn sleeping_helpers_wake_for_a_job() {
        let mut pool = ThreadPool::new(3, || Ok(())).unwrap();
        for _ in 0..3 {
            std::thread::sleep(Duration::from_millis(10));
            let all_three = Barrier::new(3);
            let leaders = AtomicUsize::new(0);
            pool.run(3, 1, &|(), _| _ = leaders.fetch_add(all_three.wait().is_leader().into(), Relaxed));
            assert_eq!(leaders.into_inner(), 1);
        }
    }

    #[test]
    fn a_stalled_threads_tasks_are_taken_by_the_others() {
        let mut pool = ThreadPool::new(2, || Ok(())).unwrap();
        let done = AtomicUsize::new(0);
        let signal = Signal::default();
        pool.run(20, 1, &|(), claim| {
            if claim.start == 0 {
                signal.wait_until(|| done.load(Relaxed) == 19);
            }
            done.fetch_add(1, Relaxed);
            signal.notify();
        });
        assert_eq!(done.into_inner(), 20);
    }

    #[test]
    #[should_panic(expected = "a CPU kernel panicked")]
    fn a_panic_in_any_thread_reaches_the_caller() {
        ThreadPool::new(2, || Ok(())).unwrap().run(8, 1, &|(), claim| assert_ne!(claim.start, 7));
    }
}
