//! Threads for work off the step loop, shared out by class and then fairly among its owners.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;

use baton_core::Priority;

/// Grammars recurse deeply. Untouched stack costs no memory.
const STACK_BYTES: usize = 64 << 20;

type Task = Box<dyn FnOnce() + Send>;

/// A task starts while fewer than `width` of its class and higher ones run. So it never waits for a lower
/// class, not even for a task that has already begun. One owner leaves a thread to the others, if there are two.
pub(crate) struct Pool<Owner>(Arc<Shared<Owner>>);

struct Shared<Owner> {
    name: &'static str,
    width: usize,
    state: Mutex<State<Owner>>,
    can_start: Condvar,
}

struct State<Owner> {
    /// By [`Priority`], lowest first.
    classes: [Class<Owner>; 3],
    /// Threads that have no task. They are made as they are needed, and stay.
    idle: usize,
    is_closed: bool,
}

/// A self-clocked fair queue. Tasks go in the order in which they would end if all owners worked at one rate.
struct Class<Owner> {
    queue: BTreeMap<Turn, (Owner, Task)>,
    arrivals: u64,
    /// The latest end of a task that has started.
    clock: u64,
    /// The end of each owner's newest task.
    ends: HashMap<Owner, u64>,
    /// The owner of each task that runs.
    running: Vec<Owner>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Turn {
    end: u64,
    arrival: u64,
}

impl<Owner: Copy + Eq + Hash> Class<Owner> {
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

    /// The first task whose owner runs fewer than `most`.
    fn next_turn(&self, most: usize) -> Option<Turn> {
        let may_start =
            |owner: &Owner| self.running.iter().filter(|running| *running == owner).count() < most;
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

impl<Owner: Copy + Eq + Hash + Send + 'static> Pool<Owner> {
    pub(crate) fn new(name: &'static str, width: usize) -> Self {
        let state = State { classes: std::array::from_fn(|_| Class::new()), idle: 0, is_closed: false };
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

impl<Owner> Drop for Pool<Owner> {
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
            // The panic hook logs it, and the task's owner sees that it never finished.
            catch_unwind(AssertUnwindSafe(task)).ok();
            state = self.state();
            state.classes[class].finish(owner);
            state.idle += 1;
        }
    }
}

/// A width of one thread for every `cores` of the machine's, and at least `least`.
pub(crate) fn width(cores: usize, least: usize) -> usize {
    const WIDEST: usize = 8;
    (thread::available_parallelism().map_or(1, usize::from) / cores).clamp(least, WIDEST)
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use Priority::{Batch, Interactive, Standard};

    use super::*;

    /// Runs a task that holds its thread until the result is dropped.
    fn occupy(pool: &Pool<char>, priority: Priority) -> mpsc::Sender<()> {
        let ((release, released), (begin, begun)) = (mpsc::channel(), mpsc::channel());
        pool.spawn(priority, 'x', 1, move || {
            begin.send(()).unwrap();
            released.recv().ok();
        });
        begun.recv().unwrap();
        release
    }

    #[test]
    fn a_task_never_waits_for_a_lower_class() {
        let pool = Pool::new("test", 1);
        let held = Priority::ALL.map(|priority| occupy(&pool, priority));
        assert!(pool.0.state().classes.iter().all(|class| class.running.len() == 1));
        drop(held);
    }

    #[test]
    fn tasks_go_by_class_and_then_fairly_by_their_owners_cost() {
        let pool = Pool::new("test", 1);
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
        let pool = Pool::new("test", 2);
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
        let pool = Pool::new("test", 1);
        pool.spawn(Standard, 'a', 1, || panic!("on purpose"));
        occupy(&pool, Standard);
        assert_eq!(pool.0.state().classes[Standard as usize].queue.len(), 0);
    }
}
