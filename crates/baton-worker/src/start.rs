//! Turns a router's start into a job that the engine can take, off the step loop.

use std::sync::Arc;

use baton_core::{Ending, Error, Generation, Job, JobSpec, PageHash, Reason, Result, Rules, Task};
use baton_engine::BYTES_PER_TOKEN;
use baton_sampling::Start;
use tokio::sync::oneshot;

use crate::load::Model;
use crate::memory::{CallerMemory, GrammarBytes, Reservation};
use crate::pool::{Pool, width};

/// Below this size, and with no grammar, preparing takes less time than a hop to another thread.
const FEW_BYTES: usize = 8 << 10;
/// The memory of a choice that waits, but for its tokens.
const CHOICE_BYTES: usize = 2 << 10;
/// Choices that have replayed their tokens keep their grammar's state up to this sum. Others replay them again.
const REPLAYED_BYTES: usize = 4 << 20;

/// A checked job, with the rules of its choices.
pub(crate) struct Prepared {
    pub(crate) job: Job,
    pub(crate) running: Vec<(u32, Box<dyn Rules>)>,
    /// The choices that their given tokens had already ended.
    pub(crate) ended: Vec<(u32, Ending)>,
    pub(crate) reservation: Reservation,
}

/// Why a job does not go to the engine.
pub(crate) enum NotPrepared {
    /// The worker has no room for it now.
    Refused,
    Failed(Error),
}

impl From<Error> for NotPrepared {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// Checks jobs, compiles their grammars and replays the tokens that they start from.
pub(crate) struct Preparer {
    model: Arc<Model>,
    memory: Arc<CallerMemory>,
    /// For work in step with a job's size. Both pools are fair among cache roots, and so among tenants.
    ordinary: Pool<PageHash>,
    /// For compiling a grammar or replaying tokens through one, which can take seconds.
    slow: Pool<PageHash>,
}

/// Whether preparing is sure to be quick.
pub(crate) fn is_quick(spec: &JobSpec) -> bool {
    let Task::Generate(generation) = &spec.task else { return true };
    bytes(spec) < FEW_BYTES && !generation.has_grammar() && generation.sampling.dry.is_none()
}

/// About the memory of a job before it is prepared, and of its choices' own tokens after.
fn bytes(spec: &JobSpec) -> usize {
    let prompt = spec.prompt.len() * BYTES_PER_TOKEN;
    let Task::Generate(generation) = &spec.task else { return prompt + CHOICE_BYTES };
    // A choice that has tokens has its own copy of the prompt too.
    let own_tokens = |given: usize| if given == 0 { 0 } else { prompt + 3 * given * BYTES_PER_TOKEN };
    let choices = generation.running_choices().map(|(_, given)| CHOICE_BYTES + own_tokens(given.len()));
    prompt + generation.bytes() + choices.sum::<usize>()
}

impl Preparer {
    pub(crate) fn new(model: Arc<Model>, memory: Arc<CallerMemory>) -> Self {
        Self {
            model,
            memory,
            ordinary: Pool::new("prepare", width(4, 2)),
            slow: Pool::new("compile", width(4, 2)),
        }
    }

    /// Prepares the job on this thread.
    pub(crate) fn prepare(&self, spec: JobSpec) -> Result<Prepared, NotPrepared> {
        let reservation = self.reserve(&spec)?;
        prepare(spec, &self.model, reservation, || false)
    }

    /// Prepares the job in its turn, unless the future has been dropped by then.
    pub(crate) fn queue(&self, spec: JobSpec) -> impl Future<Output = Result<Prepared, NotPrepared>> + use<> {
        let queued = self.reserve(&spec).map(|reservation| {
            let is_slow = matches!(&spec.task, Task::Generate(generation) if self.is_slow(generation));
            let pool = if is_slow { &self.slow } else { &self.ordinary };
            let (model, (sender, prepared)) = (Arc::clone(&self.model), oneshot::channel());
            pool.spawn(spec.priority, spec.cache_root, bytes(&spec) as u64, move || {
                let prepared = prepare(spec, &model, reservation, || sender.is_closed());
                sender.send(prepared).ok();
            });
            prepared
        });
        let panicked =
            || Error::new(Reason::Internal, "preparing the request failed; the worker's log says why");
        async move { queued?.await.map_err(|_| panicked())? }
    }

    fn is_slow(&self, generation: &Generation) -> bool {
        let replays = generation.running_choices().any(|(_, given)| !given.is_empty());
        replays && generation.has_grammar() || self.model.rulebook.must_compile(generation)
    }

    fn reserve(&self, spec: &JobSpec) -> Result<Reservation, NotPrepared> {
        let mut reservation = self.memory.reservation(spec.priority);
        let grammars = GrammarBytes { all: self.model.rulebook.grammar_bytes(), own: 0 };
        if reservation.resize(bytes(spec), grammars) { Ok(reservation) } else { Err(NotPrepared::Refused) }
    }
}

fn prepare(
    spec: JobSpec,
    model: &Model,
    mut reservation: Reservation,
    is_cancelled: impl Fn() -> bool,
) -> Result<Prepared, NotPrepared> {
    let go_on = || if is_cancelled() { Err(NotPrepared::Refused) } else { Ok(()) };
    go_on()?;
    let job = Job::new(spec, &model.card)?;
    let (mut running, mut ended) = (Vec::new(), Vec::new());
    if let Task::Generate(generation) = &job.task {
        let plan = model.rulebook.plan(&job)?;
        let grammars = GrammarBytes { all: model.rulebook.grammar_bytes(), own: plan.grammar_bytes() };
        if !reservation.resize(bytes(&job) + plan.shared_bytes(), grammars) {
            return Err(NotPrepared::Refused);
        }
        let mut replayed = 0;
        for (choice, given) in generation.running_choices() {
            go_on()?;
            match plan.start(choice, given)? {
                Start::Running(mut rules) => {
                    if replayed > REPLAYED_BYTES {
                        rules.suspend();
                    }
                    replayed += rules.running_bytes();
                    running.push((choice, rules));
                }
                Start::Ended(ending) => ended.push((choice, ending)),
            }
        }
    }
    Ok(Prepared { job, running, ended, reservation })
}
