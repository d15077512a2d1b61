//! Toy grammars, whose masks take as long as a test likes and whose state takes memory.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::*;

/// Gives a generation a grammar whose state grows by `bytes` with each token.
pub(super) fn guided(task: Task, bytes: usize) -> Task {
    let Task::Generate(generation) = task else { panic!() };
    Task::Generate(Box::new(Generation {
        constraint: Some(Constraint::Regex("x".repeat(bytes))),
        ..*generation
    }))
}

/// The same draws as the rules within, but only once a mask task has run.
pub(super) struct GuidedRules {
    inner: ToyRules,
    bytes_per_token: usize,
    tokens: usize,
    /// Set once the next mask's task has been handed out, and true once that has run.
    mask: Option<Arc<AtomicBool>>,
    /// What it holds now, which is part of `all_bytes`.
    bytes: usize,
    all_bytes: Arc<AtomicUsize>,
}

impl GuidedRules {
    pub(super) fn new(inner: ToyRules, generation: &Generation, all_bytes: &Arc<AtomicUsize>) -> Self {
        let bytes_per_token = generation.grammar_bytes();
        Self { inner, bytes_per_token, tokens: 0, mask: None, bytes: 0, all_bytes: Arc::clone(all_bytes) }
    }

    fn hold(&mut self, bytes: usize) {
        self.all_bytes.fetch_add(bytes, Relaxed);
        self.all_bytes.fetch_sub(std::mem::replace(&mut self.bytes, bytes), Relaxed);
    }
}

impl Rules for GuidedRules {
    fn mask_task(&mut self) -> Option<MaskTask> {
        if self.mask.is_some() {
            return None;
        }
        self.hold(self.running_bytes());
        let mask = Arc::clone(self.mask.insert(Arc::default()));
        Some(MaskTask { expected_work: 0, run: Box::new(move || mask.store(true, Relaxed)) })
    }

    fn is_ready(&self) -> bool {
        self.mask.as_ref().is_some_and(|mask| mask.load(Relaxed))
    }

    fn prepare(&mut self, draw: &mut Draw, logits: Option<&[f32]>) -> Result<()> {
        assert!(self.is_ready(), "the step loop would have computed a mask");
        self.inner.prepare(draw, logits)
    }

    fn accept(&mut self, token: TokenId) -> Result<Option<Ending>> {
        assert!(self.is_ready());
        self.mask = None;
        self.tokens += 1;
        self.inner.accept(token)
    }

    fn running_bytes(&self) -> usize {
        self.bytes_per_token * (self.tokens + 1)
    }

    fn suspend(&mut self) {
        self.mask = None;
        self.hold(0);
    }
}

impl Drop for GuidedRules {
    fn drop(&mut self) {
        self.hold(0);
    }
}

/// Holds mask tasks until the engine waits or a step begins. Then it runs those that `is_due` picks by their job's id.
#[derive(Clone)]
pub(super) struct HeldMasks(Arc<Mutex<Held>>);

struct Held {
    tasks: Vec<(JobKey, MaskTask)>,
    is_due: Box<dyn FnMut(u64) -> bool + Send>,
}

impl HeldMasks {
    pub(super) fn new(is_due: impl FnMut(u64) -> bool + Send + 'static) -> Self {
        Self(Arc::new(Mutex::new(Held { tasks: Vec::new(), is_due: Box::new(is_due) })))
    }

    /// Each task has one chance in `odds` each time.
    pub(super) fn seeded(seed: u64, odds: u64) -> Self {
        let mut throws = 0;
        Self::new(move |_| {
            throws += 1;
            NoiseKey::new(seed, 0, throws).0.is_multiple_of(odds)
        })
    }

    pub(super) fn run_due(&self) {
        let Held { tasks, is_due } = &mut *self.0.lock().unwrap();
        for (_, task) in tasks.extract_if(.., |(job, _)| is_due(job.id)) {
            (task.run)();
        }
    }

    pub(super) fn run_all(&self) {
        self.0.lock().unwrap().tasks.drain(..).for_each(|(_, task)| (task.run)());
    }
}

impl MaskRunner for HeldMasks {
    fn spawn(&mut self, job: JobKey, _: Priority, task: MaskTask) {
        self.0.lock().unwrap().tasks.push((job, task));
    }

    fn wait(&mut self, _: &mut dyn FnMut() -> bool, _: Duration) {
        self.run_due();
    }
}
