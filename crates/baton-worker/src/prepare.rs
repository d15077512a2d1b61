//! Turns a router's start into a job that the engine can take, off the step loop.

use std::collections::BTreeMap;
use std::sync::Arc;

use baton_core::{Draw, Ending, Error, Job, JobSpec, PageHash, Reason, Result, Rules, Task};
use baton_engine::BYTES_PER_TOKEN;
use baton_model::Adapter;
use baton_sampling::ChoiceState;
use tokio::sync::oneshot;

use crate::adapters::Adapters;
use crate::caller_memory::{CallerMemory, GrammarBytes, Reservation};
use crate::model::ServedModel;
use crate::thread_pool::{FairThreadPool, PoolWidth};

const POOL_WIDTH: PoolWidth = PoolWidth { cores_per_thread: 4, min_threads: 2 };

/// Below this size, and with no grammar, preparing takes less time than a hop to another thread.
const FEW_BYTES: usize = 8 << 10;
/// The memory of a waiting choice, without its tokens.
const CHOICE_BYTES: usize = 2 << 10;
/// The memory of one of a Score job's draws.
const SCORE_DRAW_BYTES: usize = 256;
/// A job's choices keep the grammar states that their given tokens led to, up to this many bytes in all. The other
/// choices replay their tokens again when they start to run.
const REPLAYED_BYTES: usize = 4 << 20;

/// A checked job, with the rules of its choices.
pub(crate) struct Prepared {
    pub(crate) job: Job,
    pub(crate) running: Vec<(u32, Box<dyn Rules>)>,
    /// The choices whose given tokens already reach an ending.
    pub(crate) ended: Vec<(u32, Ending)>,
    /// The draw at each position, for a Score job that asks for processed log-probs.
    pub(crate) score_draws: BTreeMap<usize, Draw>,
    pub(crate) resources: JobResources,
}

/// What a job holds in host memory, from before it is prepared until it ends.
pub(crate) struct JobResources {
    reservation: Reservation,
    pub(crate) adapter: Option<Arc<Adapter>>,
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

/// Checks jobs, gets their adapters, compiles their grammars and replays the tokens that they start from.
pub(crate) struct Preparer {
    pub(crate) model: Arc<ServedModel>,
    memory: Arc<CallerMemory>,
    adapters: Arc<Adapters>,
    /// For work that grows only with a job's size. All three pools are fair among cache roots, and so among tenants.
    ordinary: FairThreadPool<PageHash>,
    /// For compiling a new job's grammar, which can take seconds.
    compiling: FairThreadPool<PageHash>,
    /// For replaying tokens through a grammar. That can be as slow as compiling, but a running stream waits for it.
    replaying: FairThreadPool<PageHash>,
}

/// Whether preparing is sure to be quick.
pub(crate) fn is_quick(spec: &JobSpec) -> bool {
    spec.adapter.is_none() && has_quick_rules(spec)
}

fn has_quick_rules(spec: &JobSpec) -> bool {
    match &spec.task {
        Task::Generate(generation) => {
            job_bytes(spec) < FEW_BYTES && !generation.has_grammar() && generation.sampling.dry.is_none()
        }
        Task::Score(scoring) => scoring.processed.is_none(),
        Task::Embed(_) | Task::Rerank { .. } => true,
    }
}

/// Estimates the memory of a job, with the tokens that its choices will hold once it is prepared.
fn job_bytes(spec: &JobSpec) -> usize {
    let prompt = spec.prompt.len() * BYTES_PER_TOKEN;
    let files: usize = spec.media.iter().map(|media| media.bytes.len()).sum();
    let Task::Generate(generation) = &spec.task else { return prompt + files + CHOICE_BYTES };
    // A choice that has tokens has its own copy of the prompt too.
    let own_tokens = |given: usize| if given == 0 { 0 } else { prompt + 3 * given * BYTES_PER_TOKEN };
    let choices = generation.running_choices().map(|(_, given)| CHOICE_BYTES + own_tokens(given.len()));
    prompt + files + generation.bytes() + choices.sum::<usize>()
}

impl Preparer {
    pub(crate) fn new(model: Arc<ServedModel>, memory: Arc<CallerMemory>, adapters: Arc<Adapters>) -> Self {
        Self {
            model,
            memory,
            adapters,
            ordinary: FairThreadPool::new("prepare", POOL_WIDTH.threads()),
            compiling: FairThreadPool::new("compile", POOL_WIDTH.threads()),
            replaying: FairThreadPool::new("replay", POOL_WIDTH.threads()),
        }
    }

    /// Prepares a job without an adapter on this thread.
    pub(crate) fn prepare(&self, spec: JobSpec) -> Result<Prepared, NotPrepared> {
        let resources = self.reserve(&spec)?;
        prepare(spec, &self.model, resources, || false)
    }

    /// Reserves the job's memory now, and prepares the job on a thread pool unless the future is dropped first.
    pub(crate) fn queue(
        self: &Arc<Self>,
        spec: JobSpec,
    ) -> impl Future<Output = Result<Prepared, NotPrepared>> + use<> {
        let this = Arc::clone(self);
        let resources = self.reserve(&spec);
        async move { this.prepare_in_turn(spec, resources?).await }
    }

    async fn prepare_in_turn(
        &self,
        spec: JobSpec,
        mut resources: JobResources,
    ) -> Result<Prepared, NotPrepared> {
        if let Some(adapter) = &spec.adapter {
            match self.adapters.get(adapter).await {
                Ok(adapter) => resources.adapter = Some(adapter),
                Err(error) if error.reason == Reason::Overloaded => return Err(NotPrepared::Refused),
                Err(error) => return Err(error.into()),
            }
        }
        if has_quick_rules(&spec) {
            return prepare(spec, &self.model, resources, || false);
        }
        let model = Arc::clone(&self.model);
        let (sender, prepared) = oneshot::channel();
        self.pool_for(&spec.task).spawn(spec.priority, spec.cache_root, job_bytes(&spec) as u64, move || {
            let prepared = prepare(spec, &model, resources, || sender.is_closed());
            sender.send(prepared).ok();
        });
        let panicked =
            |_| Error::new(Reason::Internal, "preparing the request failed; the worker's log says why");
        prepared.await.map_err(panicked)?
    }

    fn pool_for(&self, task: &Task) -> &FairThreadPool<PageHash> {
        let Task::Generate(generation) = task else { return &self.ordinary };
        let replays = generation.running_choices().any(|(_, given)| !given.is_empty());
        if replays && generation.has_grammar() {
            &self.replaying
        } else if self.model.model_rules.must_compile(generation) {
            &self.compiling
        } else {
            &self.ordinary
        }
    }

    fn reserve(&self, spec: &JobSpec) -> Result<JobResources, NotPrepared> {
        let mut reservation = self.memory.reservation(spec.priority);
        let grammars = GrammarBytes { all: self.model.model_rules.grammar_bytes(), own: 0 };
        if !reservation.resize(job_bytes(spec), grammars) {
            return Err(NotPrepared::Refused);
        }
        Ok(JobResources { reservation, adapter: None })
    }
}

fn prepare(
    spec: JobSpec,
    model: &ServedModel,
    mut resources: JobResources,
    is_cancelled: impl Fn() -> bool,
) -> Result<Prepared, NotPrepared> {
    let check_cancelled = || if is_cancelled() { Err(NotPrepared::Refused) } else { Ok(()) };
    check_cancelled()?;
    let job = Job::new(spec, &model.card)?;
    let mut running = Vec::new();
    let mut ended = Vec::new();
    if let Task::Generate(generation) = &job.task {
        let plan = model.model_rules.plan(&job)?;
        let grammars = GrammarBytes { all: model.model_rules.grammar_bytes(), own: plan.grammar_bytes() };
        if !resources.reservation.resize(job_bytes(&job) + plan.shared_bytes(), grammars) {
            return Err(NotPrepared::Refused);
        }
        let mut replayed = 0;
        for (choice, given) in generation.running_choices() {
            check_cancelled()?;
            match plan.start(choice, given)? {
                ChoiceState::Running(mut rules) => {
                    if replayed > REPLAYED_BYTES {
                        rules.suspend();
                    }
                    replayed += rules.running_bytes();
                    running.push((choice, rules));
                }
                ChoiceState::Ended(ending) => ended.push((choice, ending)),
            }
        }
    }
    let score_draws = model.model_rules.score_draws(&job)?;
    if !score_draws.is_empty() {
        let grammars = GrammarBytes { all: model.model_rules.grammar_bytes(), own: 0 };
        if !resources.reservation.resize(job_bytes(&job) + score_draws.len() * SCORE_DRAW_BYTES, grammars) {
            return Err(NotPrepared::Refused);
        }
    }
    Ok(Prepared { job, running, ended, score_draws, resources })
}

#[cfg(test)]
mod tests {
    use std::sync::{RwLock, mpsc};
    use std::time::Duration;

    use baton_core::{Constraint, Generation, Stopping, TokenId};

    use super::*;
    use crate::metrics::Metrics;
    use crate::testing::{job, tiny_model};

    #[test]
    fn a_replay_does_not_wait_for_the_grammars_of_new_jobs() {
        let loaded = tiny_model();
        let adapters = Adapters::new(loaded.adapters, Metrics::new("tiny".into()).0.adapters, || ());
        let preparer = Arc::new(Preparer::new(Arc::new(loaded.model), loaded.memory, adapters));
        let spec = job(Task::Generate(Box::new(Generation {
            choices: vec![Some(vec![TokenId(70)])],
            constraint: Some(Constraint::Regex("(?s).*".into())),
            stopping: Stopping { context_limit: 100, ..Stopping::default() },
            ..Generation::default()
        })));
        let gate = Arc::new(RwLock::new(()));
        let _closed = gate.write().unwrap();
        for _ in 0..POOL_WIDTH.threads() {
            let gate = Arc::clone(&gate);
            preparer.compiling.spawn(spec.priority, spec.cache_root, 1, move || drop(gate.read()));
        }
        let prepared = preparer.queue(spec);
        let (sender, outcome) = mpsc::channel();
        std::thread::spawn(move || sender.send(futures::executor::block_on(prepared).is_ok()));
        assert_eq!(outcome.recv_timeout(Duration::from_secs(60)), Ok(true));
    }
}
