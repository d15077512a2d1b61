use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Barrier, Condvar};

use baton_core::{Drawn, LogitEdit, PageId, SlotId, TokenId};
use baton_engine::{Input, Row};

use super::*;
use crate::Receipt;
use crate::fixtures::random_checkpoint;
use crate::program::{MatrixId, VectorId};

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct CountingAllocator;

// SAFETY: every call goes to the system's allocator unchanged.
#[allow(unsafe_code)]
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller upholds this method's contract, which is also the system allocator's.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `alloc` got `pointer` from the system allocator, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

/// Blocks threads until it is opened.
#[derive(Default)]
struct Gate(Mutex<bool>, Condvar);

impl Gate {
    fn open(&self) {
        *self.0.lock().unwrap() = true;
        self.1.notify_all();
    }

    fn pass(&self) {
        drop(self.1.wait_while(self.0.lock().unwrap(), |open| !*open).unwrap());
    }
}

/// Gets the name of each of a device's calls, and its rank.
type Script = Arc<dyn Fn(&str, usize) -> Result<()> + Send + Sync>;

/// Computes nothing, and does what its script says.
struct Puppet {
    rank: usize,
    script: Script,
}

impl Puppet {
    fn act(&self, call: &str) -> Result<()> {
        (self.script)(call, self.rank)
    }
}

impl Drop for Puppet {
    fn drop(&mut self) {
        self.act("drop").unwrap();
    }
}

/// Reports the device's own time if there are exactly three picks.
struct PuppetReceipt(usize);
const OWN_TIME: Duration = Duration::from_secs(3600);

impl Receipt for PuppetReceipt {
    fn wait(self, drawn: &mut Vec<Option<Drawn>>, _: &mut Vec<f32>) -> Result<Option<Duration>> {
        drawn.resize(self.0, None);
        Ok((self.0 == 3).then_some(OWN_TIME))
    }
}

impl Device for Puppet {
    type Receipt = PuppetReceipt;

    fn load_matrix(&mut self, _: MatrixId, _: &[half::bf16]) -> Result<()> {
        self.act("load")
    }
    fn load_packed(&mut self, _: MatrixId, _: baton_quant::Packed<'_>) -> Result<()> {
        self.act("load")
    }
    fn load_vector(&mut self, _: VectorId, _: &[f32]) -> Result<()> {
        Ok(())
    }
    fn propose_capacity(&mut self, _: Option<usize>) -> Result<Capacity> {
        let rank = self.rank as u32;
        Ok(Capacity { page_tokens: 16, pages: 9 - rank, slots: 4 + rank, step_tokens: 8 })
    }
    fn reserve(&mut self, _: Capacity) -> Result<()> {
        self.act("reserve")
    }
    fn aborter(&self) -> Box<dyn Fn() + Send + Sync> {
        let script = self.script.clone();
        let rank = self.rank;
        Box::new(move || script("abort", rank).unwrap())
    }
    fn run(&mut self, _: &Step) -> Result<()> {
        self.act("forward")
    }
    fn transfer(&mut self, _: Transfer) -> Result<()> {
        Ok(())
    }
    fn read_logits(&mut self, _: u32, _: &mut Vec<f32>) -> Result<()> {
        self.act("read_logits")
    }
    fn sample(&mut self, picks: &[Pick]) -> Result<PuppetReceipt> {
        self.act("sample").map(|()| PuppetReceipt(picks.len()))
    }
}

fn start(
    ranks: usize,
    script: impl Fn(&str, usize) -> Result<()> + Send + Sync + 'static,
) -> Result<ModelExecutor> {
    let script: Script = Arc::new(script);
    ModelExecutor::start(&random_checkpoint(serde_json::json!({})), ranks, None, move |shard| {
        script("make", shard.rank.index)?;
        Ok(Puppet { rank: shard.rank.index, script: script.clone() })
    })
}

fn step() -> Step {
    Step {
        rows: vec![Row { position: 14, inputs: 0..4, pages: 0..2, block: 1 }],
        inputs: vec![Input::Token(TokenId(7)); 4],
        pages: vec![PageId(3), PageId(0)],
        outputs: vec![1, 2, 3],
        ..Step::default()
    }
}

fn run_step(executor: &mut ModelExecutor, step: &Step, picks: &[Pick]) -> Result<Readback> {
    let mut readback = Readback::default();
    executor.forward(step)?;
    executor.sample(picks)?;
    executor.wait(&mut readback).map(|()| readback)
}

fn failure(text: &str) -> Result<()> {
    Err(DeviceError(text.to_owned()))
}

#[test]
fn each_size_is_the_smallest_that_a_rank_proposes() {
    let executor = start(4, |_, _| Ok(())).unwrap();
    assert_eq!(executor.capacity(), Capacity { page_tokens: 16, pages: 6, slots: 4, step_tokens: 8 });
}

#[test]
fn the_host_goes_on_while_the_device_works() {
    let gate = Arc::new([Gate::default(), Gate::default()]);
    let forwards = AtomicUsize::new(0);
    let gates = gate.clone();
    let script = move |call: &str, _| {
        if call == "forward" {
            gates[forwards.fetch_add(1, Ordering::SeqCst)].pass();
        }
        Ok(())
    };
    let mut executor = start(1, script).unwrap();
    executor.forward(&step()).unwrap();
    executor.sample(&[Pick::default()]).unwrap();
    executor.forward(&step()).unwrap();
    gate[0].open();
    let mut readback = Readback::default();
    executor.wait(&mut readback).unwrap();
    assert_eq!(readback.drawn.len(), 1, "the first step came back while the second was held up");
    gate[1].open();
}

#[test]
fn steady_steps_allocate_nothing_on_the_host_or_on_a_rank() {
    let on_rank = Arc::new(AtomicUsize::new(0));
    let reported = on_rank.clone();
    let script = move |call: &str, rank| {
        if (call, rank) == ("sample", 0) {
            reported.store(ALLOCATIONS.get(), Ordering::SeqCst);
        }
        Ok(())
    };
    let mut executor = start(2, script).unwrap();
    let step = step();
    let mut picks = [Pick::default()];
    let mut readback = Readback::default();
    picks[0].draw.edits.sparse.push(LogitEdit::neutral(TokenId(1)));
    picks[0].draw.edits.allowed.push(2);
    run_step(&mut executor, &step, &picks).unwrap();
    executor.sample(&picks).unwrap();
    let before = ALLOCATIONS.get() + on_rank.load(Ordering::SeqCst);
    for _ in 0..500 {
        executor.forward(&step).unwrap();
        executor.wait(&mut readback).unwrap();
        executor.sample(&picks).unwrap();
    }
    // Buffers grow the first time that the queue gets as deep as it can, whenever that is.
    let allocations = ALLOCATIONS.get() + on_rank.load(Ordering::SeqCst) - before;
    assert!(allocations < 100, "{allocations} allocations in 500 steps");
}

#[test]
fn a_failure_at_any_point_aborts_the_other_rank_and_is_the_error_reported() {
    for (point, panics) in
        ["make", "load", "reserve", "forward", "sample"].into_iter().zip([false, true].into_iter().cycle())
    {
        let both_there = Barrier::new(2);
        let aborted = Arc::new(Gate::default());
        let was_aborted = aborted.clone();
        let script = move |call: &str, rank| {
            if call == "abort" && rank == 0 {
                aborted.open();
            }
            // Rank 0 cannot be aborted before its device is made, so it hangs one call later.
            if call != point && (point, call) != ("make", "load") || (call, rank) == ("make", 0) {
                return Ok(());
            }
            both_there.wait();
            if rank == 0 {
                aborted.pass();
                return failure("the collective was aborted");
            }
            assert!(!panics, "out of memory");
            failure("out of memory")
        };
        let error = start(2, script).and_then(|mut executor| {
            let error = run_step(&mut executor, &step(), &[]).unwrap_err();
            assert_eq!(executor.forward(&step()), Err(error.clone()));
            Err::<(), _>(error)
        });
        let cause = if panics { "the device panicked: out of memory" } else { "out of memory" };
        assert_eq!(error, failure(&format!("rank 1: {cause}")), "at {point}");
        was_aborted.pass();
    }
}

#[test]
fn a_watchdog_frees_the_engine_from_a_stuck_rank() {
    let (stuck, release) = (Arc::new(Gate::default()), Arc::new(Gate::default()));
    let gates = (stuck.clone(), release.clone());
    let script = move |call: &str, _| {
        if call == "forward" {
            gates.0.open();
            gates.1.pass();
        }
        Ok(())
    };
    let mut executor = start(1, script).unwrap();
    let abort = executor.aborter();
    let watchdog = thread::spawn(move || {
        stuck.pass();
        abort(DeviceError("stuck".to_owned()));
    });
    assert_eq!(run_step(&mut executor, &step(), &[]).map(drop), failure("stuck"));
    watchdog.join().unwrap();
    release.open();
}

#[test]
fn dropping_the_executor_frees_every_device_first() {
    let dropped = Arc::new(AtomicUsize::new(0));
    let counter = dropped.clone();
    let script = move |call: &str, _| {
        counter.fetch_add(usize::from(call == "drop"), Ordering::SeqCst);
        Ok(())
    };
    let mut executor = start(4, script).unwrap();
    executor.forward(&step()).unwrap();
    drop(executor);
    assert_eq!(dropped.load(Ordering::SeqCst), 4);
}

#[test]
fn busy_time_is_the_ranks_unless_the_device_has_its_own() {
    let pause = Duration::from_millis(20);
    let script = move |call: &str, _| {
        thread::sleep(if call == "forward" { pause } else { Duration::ZERO });
        Ok(())
    };
    let begun = Instant::now();
    let mut executor = start(1, script).unwrap();
    thread::sleep(pause);
    let Readback { busy, idle, .. } = run_step(&mut executor, &step(), &[]).unwrap();
    assert!(busy >= pause && idle >= pause && busy + idle <= begun.elapsed(), "{busy:?} {idle:?}");
    let Readback { busy, idle, .. } = run_step(&mut executor, &step(), &vec![Pick::default(); 3]).unwrap();
    assert_eq!((busy, idle), (OWN_TIME, Duration::ZERO));
}

#[test]
fn a_step_or_pick_out_of_bounds_never_reaches_the_device() {
    type Mistake = fn(&mut Step, &mut Pick);
    let mistakes: [(Mistake, &str); 13] = [
        (|step, _| step.rows.clear(), "no rows"),
        (|step, _| step.inputs.resize(9, Input::Slot(SlotId(0))), "too many tokens"),
        (|step, _| step.inputs.push(Input::Slot(SlotId(0))), "do not cover"),
        (|step, _| step.inputs[0] = Input::Token(TokenId(512)), "outside the vocabulary"),
        (|step, _| step.inputs[0] = Input::Slot(SlotId(4)), "a slot"),
        (|step, _| step.pages[1] = PageId(9), "outside the pool"),
        (|step, _| step.rows[0].pages.end = 1, "too few pages"),
        (|step, _| step.rows[0].position = 2045, "beyond the context"),
        (|step, _| step.rows[0].block = 4, "whole blocks"),
        (|step, _| step.hidden = vec![4], "rising inputs"),
        (|_, pick| pick.output = 3, "the step lacks"),
        (|_, pick| pick.slot = Some(SlotId(4)), "a slot"),
        (|_, pick| pick.draw.edits.sparse.push(LogitEdit::neutral(TokenId(512))), "outside the vocabulary"),
    ];
    for (mistake, symptom) in mistakes {
        let mut executor =
            start(1, |call, _| if call == "sample" { failure("sampled") } else { Ok(()) }).unwrap();
        let mut step = step();
        let mut pick = Pick::default();
        mistake(&mut step, &mut pick);
        let DeviceError(message) = run_step(&mut executor, &step, &[pick]).unwrap_err();
        assert!(message.contains(symptom), "{message}");
    }
    let unasked = start(1, |_, _| Ok(())).unwrap().wait(&mut Readback::default());
    assert!(unasked.unwrap_err().0.contains("no sample"));
}
