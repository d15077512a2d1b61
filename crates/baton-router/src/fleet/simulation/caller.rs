//! A caller that checks each token as it comes, and resumes after any error that allows it.

use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use baton_core::{
    Error, Generation, Job, JobSpec, PageHash, Priority, Report, Sampling, Stopping, Task, TokenId,
};
use rand::prelude::*;
use tokio::time::Instant;

use super::weights::FIRST_REVISION;
use super::{images, toy};
use crate::fleet::testing::submission;
use crate::fleet::{Catalog, Fleet, JobHandle, JobOutcome, Progress, ServedModel};
use crate::telemetry::Metrics;

pub(super) struct Asked {
    pub(super) tenant: &'static str,
    pub(super) priority: Priority,
    pub(super) prompt: Vec<TokenId>,
    pub(super) choices: usize,
    pub(super) max_tokens: u32,
    pub(super) seed: u64,
}

pub(super) struct Caller {
    job: Job,
    tenant: &'static str,
    /// The request's `model`. `pinned` is its `revision`.
    pub(super) name: &'static str,
    pub(super) pinned: &'static str,
    /// The model of the latest try.
    model: Option<Arc<ServedModel>>,
    /// Whether the latest try ended because its revision was gone or full.
    pub(super) lost_revision: bool,
    /// Whether the latest try has received a token.
    pub(super) gained_tokens: bool,
    expected: Vec<Vec<TokenId>>,
    /// How many of the expected tokens each choice has received.
    received: Vec<usize>,
    /// Which choices have had their ending in this try.
    ended: Vec<bool>,
    pub(super) deadline: Option<Instant>,
    /// The current try, and the index of its router.
    pub(super) run: Option<(JobHandle, usize)>,
    pub(super) asleep: bool,
    pub(super) cancelled: bool,
    pub(super) done: bool,
}

impl Caller {
    pub(super) fn new(random: &mut StdRng) -> Self {
        let tenant = *["a", "b"].choose(random).unwrap();
        let shared = random.random_range(0..16);
        let own = random.random_range(1..12);
        let prompt = (0..shared).chain((0..own).map(|_| random.random_range(0..30))).map(TokenId).collect();
        let choices = random.random_range(1..=3);
        let max_tokens = random.random_range(1..24);
        let priority = *Priority::ALL.choose(random).unwrap();
        let caller =
            Self::asking(Asked { tenant, priority, prompt, choices, max_tokens, seed: random.random() });
        if random.random_bool(0.3) { caller.showing(random.random_range(0..2)) } else { caller }
    }

    /// Puts this image in the caller's prompt, if the prompt is long enough.
    fn showing(self, file: u8) -> Self {
        let mut spec = self.job.into_spec();
        spec.media.extend(images::place(file, &mut spec.prompt));
        Self { job: Job::new(spec, &toy::card(FIRST_REVISION)).unwrap(), ..self }
    }

    pub(super) fn asking(Asked { tenant, priority, prompt, choices, max_tokens, seed }: Asked) -> Self {
        let max_tokens = Some(max_tokens);
        let generation = Generation {
            choices: vec![Some(Vec::new()); choices],
            sampling: Sampling { seed, ..Sampling::default() },
            stopping: Stopping { max_tokens, context_limit: toy::CONTEXT, ..Stopping::default() },
            ..Generation::default()
        };
        let task = Task::Generate(Box::new(generation));
        let spec = JobSpec {
            prompt,
            media: Vec::new(),
            cache_root: PageHash::root(tenant, ""),
            adapter: None,
            priority,
            task,
        };
        Self {
            job: Job::new(spec, &toy::card(FIRST_REVISION)).unwrap(),
            tenant,
            name: "",
            pinned: "",
            model: None,
            lost_revision: false,
            gained_tokens: false,
            expected: vec![Vec::new(); choices],
            received: vec![0; choices],
            ended: Vec::new(),
            deadline: None,
            run: None,
            asleep: false,
            cancelled: false,
            done: false,
        }
    }

    pub(super) fn has_tokens(&self) -> bool {
        self.received.iter().any(|&count| count > 0)
    }

    pub(super) fn has_adapter(&self) -> bool {
        self.job.adapter.is_some()
    }

    pub(super) fn has_image(&self) -> bool {
        !self.job.media.is_empty()
    }

    /// Finds the caller's model as the API does. Until the caller has received a token, it expects the tokens
    /// of whichever model it gets.
    fn find_model(&mut self, catalog: &Catalog) -> Result<Arc<ServedModel>, Error> {
        let model = match &self.model {
            Some(first) if self.has_tokens() => return catalog.find_resumed(self.name, &first.revision()),
            Some(left) if self.lost_revision => catalog.find_instead(left)?,
            _ => catalog.find(self.name, self.pinned)?,
        };
        assert!(self.pinned.is_empty() || self.pinned == model.card.revision, "a pin was ignored");
        assert_eq!(model.adapter.is_some(), !self.name.is_empty());
        let adapter = model.adapter.as_ref().map(|adapter| adapter.spec.clone());
        self.job = Job::new(JobSpec { adapter, ..self.job.clone().into_spec() }, &model.card).unwrap();
        let Task::Generate(generation) = &self.job.task else { panic!("callers only generate") };
        for (choice, expected) in (0..).zip(&mut self.expected) {
            *expected = toy::expected(&self.job, generation, choice, &model.card.revision);
        }
        Ok(model)
    }

    /// Sends the request with the tokens received so far, unless the router has no model for it.
    pub(super) fn call(
        &mut self,
        now: Instant,
        router: usize,
        fleet: &Fleet,
        metrics: &Arc<Metrics>,
    ) -> Result<(), Error> {
        let model = self.find_model(&fleet.catalog().borrow())?;
        let adapter = model.adapter.as_ref().map(|adapter| adapter.spec.clone());
        let mut spec = JobSpec { adapter, ..self.job.clone().into_spec() };
        if let Task::Generate(generation) = &mut spec.task {
            let given =
                self.expected.iter().zip(&self.received).map(|(tokens, &count)| Some(tokens[..count].into()));
            generation.choices = given.collect();
        }
        let job = Job::new(spec, &model.card).unwrap();
        let mut submission = submission(job, &model, metrics, now, self.deadline);
        submission.request.tenant = self.tenant.into();
        submission.request.may_spill = self.pinned.is_empty() && !self.has_tokens() && !self.lost_revision;
        self.run = Some((fleet.submit(submission), router));
        self.ended = vec![false; self.expected.len()];
        self.model = Some(model);
        self.lost_revision = false;
        self.gained_tokens = false;
        Ok(())
    }

    /// Checks the waiting reports, and returns the end of this try once it has come.
    pub(super) fn read(&mut self) -> Option<Result<JobOutcome, Error>> {
        let mut reports = Vec::new();
        let end = loop {
            let (run, _) = self.run.as_mut().filter(|_| !self.asleep)?;
            match run.poll(&mut Context::from_waker(Waker::noop()), &mut reports) {
                Poll::Pending => return None,
                Poll::Ready(Ok(Progress::More)) => reports.drain(..).for_each(|report| self.check(report)),
                Poll::Ready(Ok(Progress::Over(outcome))) => break Ok(outcome),
                Poll::Ready(Err(error)) => break Err(error),
            }
        };
        assert!(
            end.is_err() || self.cancelled || self.ended.iter().all(|&ended| ended),
            "a choice has no ending"
        );
        self.run = None;
        Some(end)
    }

    fn check(&mut self, report: Report) {
        let (choice, token, ends) = match report {
            Report::Token { choice, drawn, ending, .. } => {
                (choice as usize, Some(drawn.token), ending.is_some())
            }
            Report::Ended { choice, .. } => (choice as usize, None, true),
            other => panic!("a caller got {other:?}"),
        };
        let expected = &self.expected[choice];
        let received = &mut self.received[choice];
        assert_eq!(token.as_ref(), expected.get(*received), "token {received} of choice {choice}");
        self.gained_tokens |= token.is_some();
        *received += usize::from(token.is_some());
        assert_eq!(ends, *received == expected.len(), "the ending of choice {choice}");
        assert!(!std::mem::replace(&mut self.ended[choice], ends), "choice {choice} ended twice");
    }
}
