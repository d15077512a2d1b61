//! Threads for work outside the step loop. They go to tasks by priority class, and then fairly among the tasks' owners.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;

use baton_core::{Error, Priority, Reason, Result};

/// Grammars recurse deeply. Untouched stack costs no memory.
const STACK_BYTES: usize = 64 << 20;

type Task = Box<dyn FnOnce() + Send>;

/// A task starts when fewer than `width` tasks of its own class or a higher one are running. So a task never waits
/// for a lower class, even one that is already running. If `width` is at least 2, no owner gets every thread.
pub(crate) struct FairThreadPool<Owner>(Arc<Shared<Owner>>);

struct Shared<Owner> {
    name: &'static str,
    width: usize,
    state: Mutex<State<Owner>>,
    can_start: Condvar,
}

struct State<Owner> {
    /// One queue for each [`Priority`], lowest first.
    classes: [FairQueue<Owner>; 3],
    /// How many threads have no task. Threads start when they are needed, and end only with the pool.
    idle: usize,
    is_closed: bool,
}

/// A self-clocked fair queue. Each task gets a virtual finish time: when it would end if all owners were served at
/// the same rate. Tasks start in the order of those times.
struct FairQueue<Owner> {
    queue: BTreeMap<Turn, (Owner, Task)>,
    arrivals: u64,
    /// The virtual time, which is the latest finish time of any task that has started.
    clock: u64,
    /// The finish time of each owner's newest task.
    ends: HashMap<Owner, u64>,
    /// The owner of each task that runs.
    running: Vec<Owner>,
}

/// A task's place in its queue: by virtual finish time, and then by arrival.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Turn {
    end: u64,
    arrival: u64,
}

impl<Owner: Copy + Eq + Hash> FairQueue<Owner> {
    fn new() -> Self {
        Self { queue: BTreeMap::new(), arrivals: 0, clock: 0, ends: HashMap::new(), running: Vec::new() }
    }

    fn push(&mut self, owner: Owner, cost: u64, task: Task) {
        if self.ends.len() > 2 * self.queue.len() {
            self.ends.retain(|_, end| *end > self.clock);
        }
        let end = self.ends.entry(owner).or_default();
        *end = self.clock.max(*end) + cost.max(1);
        self.arrivals += 1;
        self.queue.insert(Turn { end: *end, arrival: self.arrivals }, (owner, task));
    }

    /// The first task whose owner has fewer than `max_running` running tasks.
    fn next_turn(&self, max_running: usize) -> Option<Turn> {
        let may_start =
            |owner: &Owner| self.running.iter().filter(|running| *running == owner).count() < max_running;
        self.queue.iter().find(|(_, (owner, _))| may_start(owner)).map(|(&turn, _)| turn)
    }

    fn start(&mut self, turn: Turn) -> (Owner, Task) {
        let (owner, task) = self.queue.remove(&turn).expect("the turn was just found");
        self.clock = self.clock.max(turn.end);
        self.running.push(owner);
        (owner, task)
    }

    fn finish(&mut self, owner: Owner) {
        let place = self.running.iter().position(|running| *running == owner).expect("its task was running");
        self.running.swap_remove(place);
    }
}

impl<Owner: Copy + Eq + Hash + Send + 'static> FairThreadPool<Owner> {
    pub(crate) fn new(name: &'static str, width: usize) -> Self {
        let state = State { classes: std::array::from_fn(|_| FairQueue::new()), idle: 0, is_closed: false };
        Self(Arc::new(Shared { name, width, state: Mutex::new(state), can_start: Condvar::new() }))
    }

    /// `cost` is a guess at the task's work, in any unit that the pool's other tasks use too.
    pub(crate) fn spawn(
        &self,
        priority: Priority,
        owner: Owner,
        cost: u64,
        task: impl FnOnce() + Send + 'static,
    ) {
        let mut state = self.0.state();
        state.classes[priority as usize].push(owner, cost, Box::new(task));
        self.0.wake_a_thread(&mut state);
    }
}

impl<Owner> Drop for FairThreadPool<Owner> {
    fn drop(&mut self) {
        self.0.state().is_closed = true;
        self.0.can_start.notify_all();
    }
}

impl<Owner> Shared<Owner> {
    fn state(&self) -> MutexGuard<'_, State<Owner>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<Owner: Copy + Eq + Hash + Send + 'static> Shared<Owner> {
    /// The task that may start now, with its class.
    fn next_task(&self, state: &State<Owner>) -> Option<(usize, Turn)> {
        let mut running = 0;
        for (index, class) in state.classes.iter().enumerate().rev() {
            running += class.running.len();
            if running >= self.width {
                return None;
            }
            if let Some(turn) = class.next_turn((self.width - 1).max(1)) {
                return Some((index, turn));
            }
        }
        None
    }

    fn wake_a_thread(self: &Arc<Self>, state: &mut State<Owner>) {
        if self.next_task(state).is_none() {
            return;
        }
        if state.idle > 0 {
            return self.can_start.notify_one();
        }
        let shared = Arc::clone(self);
        match thread::Builder::new()
            .name(self.name.into())
            .stack_size(STACK_BYTES)
            .spawn(move || shared.work())
        {
            Ok(_) => state.idle += 1,
            Err(error) => tracing::warn!("cannot start another {} thread: {error}", self.name),
        }
    }

    fn work(self: Arc<Self>) {
        let mut state = self.state();
        while !state.is_closed {
            let Some((class, turn)) = self.next_task(&state) else {
                state = self.can_start.wait(state).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            let (owner, task) = state.classes[class].start(turn);
            state.idle -= 1;
            self.wake_a_thread(&mut state);
            drop(state);
            // The panic hook logs a panic, and the task's owner sees that the task never finished.
            catch_unwind(AssertUnwindSafe(task)).ok();
            state = self.state();
            state.classes[class].finish(owner);
            state.idle += 1;
        }
    }
}

/// A pool's width: one thread for every `cores_per_thread` of the machine's cores, and at least `min_threads`.
#[derive(Clone, Copy)]
pub(crate) struct PoolWidth {
    pub(crate) cores_per_thread: usize,
    pub(crate) min_threads: usize,
}

impl PoolWidth {
    pub(crate) fn threads(self) -> usize {
        const MAX_THREADS: usize = 8;
        let cores = thread::available_parallelism().map_or(1, usize::from);
        (cores / self.cores_per_thread).clamp(self.min_threads, MAX_THREADS)
    }
}

/// Turns a panic in `work` into an error, so that whoever waits for the result gets an answer even if a strange file
/// makes a parser panic. `activity` starts the error's message.
pub(crate) fn catch_panic<T>(reason: Reason, activity: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let panicked = |_| Err(Error::new(reason, format!("{activity} failed; the worker's log says why")));
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(panicked)
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use Priority::{Batch, Interactive, Standard};

    use super::*;

    /// Runs a task that holds its thread until the result is dropped.
    fn occupy(pool: &FairThreadPool<char>, priority: Priority) -> mpsc::Sender<()> {
        let (release, released) = mpsc::channel();
        let (begin, begun) = mpsc::channel();
        pool.spawn(priority, 'x', 1, move || {
            begin.send(()).unwrap();
            released.recv().ok();
        });
        begun.recv().unwrap();
        release
    }

    #[test]
    fn a_task_never_waits_for_a_lower_class() {
        let pool = FairThreadPool::new("test", 1);
        let held = Priority::ALL.map(|priority| occupy(&pool, priority));
        assert!(pool.0.state().classes.iter().all(|class| class.running.len() == 1));
        drop(held);
    }

    #[test]
    fn tasks_go_by_class_and_then_fairly_by_their_owners_cost() {
        let pool = FairThreadPool::new("test", 1);
        let held = occupy(&pool, Interactive);
        let (sender, order) = mpsc::channel();
        let many = [(Standard, 'a', 10); 3];
        for (priority, owner, cost) in
            [(Batch, 'z', 1)].into_iter().chain(many).chain([(Standard, 'b', 15), (Standard, 'c', 1)])
        {
            let sender = sender.clone();
            pool.spawn(priority, owner, cost, move || sender.send(owner).unwrap());
        }
        drop((held, sender));
        assert_eq!(order.iter().collect::<String>(), "cabaaz");
    }

    #[test]
    fn one_owner_leaves_a_thread_to_the_others() {
        let pool = FairThreadPool::new("test", 2);
        let held = occupy(&pool, Standard);
        let (sender, order) = mpsc::channel();
        for (owner, cost) in [('x', 1), ('a', 100)] {
            let sender = sender.clone();
            pool.spawn(Standard, owner, cost, move || sender.send(owner).unwrap());
        }
        assert_eq!(order.recv(), Ok('a'));
        drop(held);
        assert_eq!(order.recv(), Ok('x'));
    }

    #[test]
    fn a_panic_costs_no_thread() {
        let pool = FairThreadPool::new("test", 1);
        pool.spawn(Standard, 'a', 1, || panic!("on purpose"));
        occupy(&pool, Standard);
        assert_eq!(pool.0.state().classes[Standard as usize].queue.len(), 0);
    }
}
