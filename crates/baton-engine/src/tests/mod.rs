//! The engine against a toy model: whatever it schedules, every job gets what it would get alone.

mod adapters;
mod behaviour;
mod diffusion;
mod encoders;
mod groups;
mod guided;
mod images;
mod neighbours;
mod property;
mod states;
mod tiers;
mod toy;
mod toy_images;
mod toy_state;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use baton_core::*;
use proptest::test_runner::{Config, RngSeed};

use self::guided::{GuidedRules, HeldMasks, guided};
use self::images::RunImages;
use self::toy::{DENSE, Toy, ToyRules};
use self::toy_images::PlainJob;
use crate::*;

pub(crate) fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() }
}

fn job(prompt: impl IntoIterator<Item = u32>, priority: Priority, task: Task) -> Job {
    let prompt = prompt.into_iter().map(TokenId).collect();
    checked(JobSpec {
        prompt,
        media: vec![],
        cache_root: PageHash::root("", ""),
        adapter: None,
        priority,
        task,
    })
}

fn digest(adapter: u8) -> AdapterDigest {
    AdapterDigest([adapter; 16])
}

/// The same job, with the adapter of this number.
fn adapted(job: Job, adapter: Option<u8>) -> Job {
    let spec = |adapter| AdapterSpec { digest: digest(adapter), source: String::new(), bytes: 100_000 };
    checked(JobSpec { adapter: adapter.map(spec), ..JobSpec::clone(&job) })
}

fn checked(spec: JobSpec) -> Job {
    let denoises = matches!(&spec.task, Task::Generate(generation) if generation.diffusion.is_some());
    let diffusion = denoises.then_some(BlockDiffusion { block_size: 4, mask_token: toy::MASK });
    let images = Some(toy_images::image_card(ImageFamily::Idefics3));
    let card =
        ModelCard { context_length: 100_000, vocab_size: 1000, diffusion, images, ..ModelCard::default() };
    Job::new(spec, &card).unwrap()
}

fn generate(choices: usize, max_tokens: u32, stop: Option<u32>) -> Task {
    let tokens = stop.map(TokenId).into_iter().collect();
    let stopping =
        Stopping { max_tokens: Some(max_tokens), context_limit: 100_000, tokens, ..Stopping::default() };
    Task::Generate(Box::new(Generation {
        choices: vec![Some(vec![]); choices],
        stopping,
        ..Generation::default()
    }))
}

/// The hashes of the whole pages of a job's prompt.
fn page_hashes(job: &Job) -> Vec<PageHash> {
    let mut hashes = Vec::new();
    job.page_namer().extend(&mut hashes, &job.prompt, 4);
    hashes
}

/// A job's results, by choice.
type Results = BTreeMap<u32, Vec<Report>>;

/// What the job gives with no engine at all.
fn expected(plain: PlainJob, kinds: &[CacheKind]) -> Results {
    let job = plain.job;
    let mut prompt = Vec::new();
    let adapter = job.adapter.as_ref().map(|adapter| adapter.digest);
    toy::plain(&mut prompt, &job.prompt, kinds, plain);
    let only = |reports| Results::from([(0, reports)]);
    match &job.task {
        Task::Generate(generation) => {
            let run = |(choice, given): (u32, &[TokenId])| {
                if let Some(settings) = &generation.diffusion {
                    return (
                        choice,
                        diffusion::decode(&job.prompt, generation, settings, choice, adapter)
                            .split_off(given.len()),
                    );
                }
                let mut rules = ToyRules::new(generation, choice, job.prompt.len());
                let mut tokens = [&job.prompt, given].concat();
                let mut states = prompt.clone();
                let mut reports = vec![];
                while !matches!(reports.last(), Some(Report::Token { ending: Some(_), .. })) {
                    toy::plain(&mut states, &tokens, kinds, plain);
                    let mut draw = Draw::default();
                    rules.prepare(&mut draw, None).unwrap();
                    let drawn = states.last().unwrap().draw(&draw).unwrap();
                    tokens.push(drawn.token);
                    reports.push(Report::Token {
                        choice,
                        ending: rules.accept(drawn.token).unwrap(),
                        drawn,
                        unmask_step: None,
                    });
                }
                (choice, reports)
            };
            generation.running_choices().map(run).collect()
        }
        Task::Score(scoring) => {
            let score = |position: usize| {
                let logprob = prompt[position - 1].value();
                let token = job.prompt.get(position).map(|&token| TokenLogprob { token, logprob });
                let logits = if scoring.raw_logits { vec![logprob] } else { vec![] };
                Report::Scored(Scored { position: position as u32, token, top: vec![], logits })
            };
            only((scoring.first_position.max(1) as usize..=prompt.len()).map(score).collect())
        }
        Task::Embed(_) | Task::Rerank { .. } => {
            let pooled = match job.task {
                Task::Embed(Pooling::Mean) => &prompt[..],
                Task::Embed(Pooling::Last) => &prompt[prompt.len() - 1..],
                _ => &prompt[..1],
            };
            let sum =
                [pooled.iter().map(|state| f64::from(state.value())).sum::<f64>(), 1e6 * pooled.len() as f64];
            let norm = (sum[0] * sum[0] + sum[1] * sum[1]).sqrt();
            only(vec![Report::Embedded(sum.map(|value| (value / norm) as f32).into())])
        }
    }
}

#[derive(Clone, Copy, Debug)]
struct AdapterSlots {
    count: usize,
    /// The steps that a load takes.
    load_steps: usize,
}

/// An engine, and all that it has said.
struct Run {
    engine: Engine<Toy>,
    kinds: Vec<CacheKind>,
    jobs: Vec<Job>,
    results: BTreeMap<u64, Results>,
    cached_tokens: BTreeMap<u64, u32>,
    /// What a router would know of the cache.
    index: std::collections::BTreeSet<u64>,
    /// What the grammars of all choices hold now.
    grammar_bytes: Arc<AtomicUsize>,
    masks: Option<HeldMasks>,
    /// The page loads that nobody has served yet.
    loads: Vec<PageLoad>,
    /// Every adapter load that the engine has asked for.
    adapter_loads: Vec<AdapterLoad>,
    /// The adapter loads that have not ended, each with the steps that it still takes.
    loading_adapters: Vec<(AdapterLoad, usize)>,
    /// The steps that an adapter load takes in all.
    adapter_load_steps: usize,
    images: RunImages,
}

impl Run {
    fn new(pages: u32, slots: u32, config: EngineConfig) -> Self {
        Self::with_groups(DENSE, pages, slots, config)
    }

    fn with_groups(kinds: &[CacheKind], pages: u32, slots: u32, config: EngineConfig) -> Self {
        Self::with_adapters(kinds, pages, slots, config, AdapterSlots { count: 0, load_steps: 0 })
    }

    fn with_adapters(
        kinds: &[CacheKind],
        pages: u32,
        slots: u32,
        config: EngineConfig,
        adapter_slots: AdapterSlots,
    ) -> Self {
        let mut toy = Toy::new(Capacity { page_tokens: 4, pages, slots, step_tokens: 64 }, kinds);
        toy.adapters = vec![None; adapter_slots.count];
        let engine = Engine::new(toy, config).unwrap();
        Self {
            engine,
            kinds: kinds.to_vec(),
            jobs: vec![],
            results: BTreeMap::new(),
            cached_tokens: BTreeMap::new(),
            index: [].into(),
            grammar_bytes: Arc::default(),
            masks: None,
            loads: Vec::new(),
            adapter_loads: Vec::new(),
            loading_adapters: Vec::new(),
            adapter_load_steps: adapter_slots.load_steps,
            images: RunImages::default(),
        }
    }

    fn with_draft_model(self, pages: u32, kinds: &[CacheKind]) -> Self {
        let limits = DraftLimits { vocab: 1000, context: 500 };
        Self { engine: self.engine.with_draft_model(Toy::quick(pages, kinds), limits).unwrap(), ..self }
    }

    fn with_masks(self, masks: HeldMasks) -> Self {
        Self { engine: self.engine.with_mask_runner(masks.clone()), masks: Some(masks), ..self }
    }

    fn add(&mut self, job: Job) -> u64 {
        let id = self.jobs.len() as u64;
        let mut rules: Vec<(u32, Box<dyn Rules>)> = Vec::new();
        if let Task::Generate(generation) = &job.task {
            for (choice, _) in generation.running_choices() {
                let plain = ToyRules::new(generation, choice, job.prompt.len());
                if generation.has_grammar() {
                    rules.push((choice, Box::new(GuidedRules::new(plain, generation, &self.grammar_bytes))));
                } else {
                    rules.push((choice, Box::new(plain)));
                }
            }
        }
        self.engine.add(JobKey { link: 0, id }, &job, rules);
        self.jobs.push(job);
        id
    }

    fn step(&mut self) {
        if let Some(masks) = &self.masks {
            masks.run_due();
        }
        self.finish_adapter_loads();
        self.images.finish_decodings(&mut self.engine);
        self.engine.step().unwrap();
        let news = self.engine.take_output();
        self.images.take_output(news.images);
        self.loads.extend(news.loads);
        for load in news.adapter_loads {
            assert_eq!(self.engine.executor_mut().adapters[load.slot.index()].take(), load.replaces);
            self.adapter_loads.push(load);
            self.loading_adapters.push((load, self.adapter_load_steps));
        }
        for (JobKey { id, .. }, report) in news.reports {
            let choice = if let Report::Token { choice, .. } = report { choice } else { 0 };
            match report {
                Report::Began { cached_tokens } => {
                    assert!(self.cached_tokens.insert(id, cached_tokens).is_none())
                }
                _ => self.results.entry(id).or_default().entry(choice).or_default().push(report),
            }
        }
        for event in news.pages {
            match event {
                PageEvent::Stored(Tier::Device, page) => assert!(self.index.insert(page)),
                PageEvent::Evicted(Tier::Device, page) => assert!(self.index.remove(&page)),
                other => panic!("{other:?} from an engine without tiers"),
            }
        }
        assert_eq!(self.index, self.engine.shareable_pages().collect());
        assert!(
            self.grammar_bytes.load(Ordering::Relaxed) <= self.engine.running_bytes(),
            "a waiter holds memory"
        );
    }

    fn finish_adapter_loads(&mut self) {
        for (load, _) in self.loading_adapters.extract_if(.., |(_, steps)| *steps == 0) {
            self.engine.executor_mut().adapters[load.slot.index()] = Some(load.adapter);
            self.engine.finish_adapter_load(load.slot);
        }
        self.loading_adapters.iter_mut().for_each(|(_, steps)| *steps -= 1);
    }

    /// From the events alone, a router can tell how much of each job's prompt the engine would find cached.
    fn check_predicted_hits(&self) {
        let paging = Paging::new(4, &self.kinds);
        for job in &self.jobs {
            let hashes = page_hashes(job);
            let predicted = paging.longest_hit(hashes.len(), |group, mut indices| {
                let mask = paging.groups()[group].report_mask?;
                indices.find(|&index| !self.index.contains(&(hashes[index].short() ^ mask)))
            });
            assert_eq!(predicted, self.engine.longest_hit(&hashes));
        }
    }

    /// Whether its model could run this job. The plain decoder for block diffusion attends to everything.
    fn can_run(&self, job: &Job) -> bool {
        let can_denoise = self.kinds.contains(&CacheKind::Full) && !self.engine.paging().has_state();
        self.holds_spans_of(job)
            && job
                .diffusion()
                .is_none_or(|blocks| can_denoise && blocks.block_length <= self.engine.capacity().slots)
    }

    fn tokens(&self, id: u64) -> usize {
        self.results.get(&id).map_or(0, |choices| choices.values().map(Vec::len).sum())
    }

    /// Steps until `id` has a result, and returns how many steps that took.
    fn await_result(&mut self, id: u64) -> usize {
        (0..10_000).find(|_| self.results.contains_key(&id) || (self.step(), false).1).unwrap()
    }

    fn finish(&mut self) {
        for _ in 0..20_000 {
            self.step();
            if self.engine.is_idle() {
                let load = self.engine.load();
                assert_eq!(load.used_pages, 0);
                // Routers are told of only one group of each kind.
                let cached = load.cached_pages as usize;
                let reported = self.index.len();
                assert!(if self.kinds.len() == 1 { cached == reported } else { cached >= reported });
                return assert_eq!(load.classes, Load::default().classes);
            }
        }
        panic!("the engine never ends");
    }

    fn expected(&self, id: u64) -> Results {
        expected(PlainJob { job: &self.jobs[id as usize], family: self.images.setup.family }, &self.kinds)
    }

    fn check(&self, id: u64) {
        assert_eq!(self.results[&id], self.expected(id), "job {id}");
    }

    fn finish_and_check(&mut self) {
        self.finish();
        (0..self.jobs.len() as u64).for_each(|id| self.check(id));
    }

    /// The steps since the warm-up.
    fn steps(&self) -> &[Step] {
        &self.engine.executor().steps[3..]
    }

    fn computed_tokens(&self) -> usize {
        self.steps().iter().map(|step| step.inputs.len()).sum()
    }
}
