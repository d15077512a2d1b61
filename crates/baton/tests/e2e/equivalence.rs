//! The promise: a job gives the same tokens and the same log-prob bits however it is run.

use baton_check::mixed_jobs;
use baton_core::*;
use baton_fixtures::{FAMILIES, HYBRIDS, LATENT_MODELS};
use tokio::process::Command;

use crate::link::{Link, Outcome};
use crate::process::{Server, real_model, tiny, worker_command};

/// Makes the command of a worker of the model and device under test, with these further flags.
pub(crate) type Workers<'a> = &'a dyn Fn(&[&str]) -> Command;

/// Two choices of the first job outgrow this pool together, so one of them is preempted.
const SMALL_POOL: [&str; 2] = ["--kv-tokens", "208"];

/// What each job gives alone, in one chunk, on one thread, with no cache and no step-ahead.
pub(crate) struct Plain {
    jobs: Vec<JobSpec>,
    outcomes: Vec<Outcome>,
    fingerprint: String,
}

impl Plain {
    pub(crate) async fn record(workers: Workers<'_>) -> Self {
        Self::of_jobs(workers, mixed_jobs()).await
    }

    pub(crate) async fn of_jobs(workers: Workers<'_>, jobs: Vec<JobSpec>) -> Self {
        let flags = [
            "--step-ahead=false",
            "--threads=1",
            "--prefill-tokens=512",
            "--speculate=off",
            "--kv-tokens=2048",
        ];
        let worker = Server::start(&mut workers(&flags)).await;
        let mut link = Link::dial(&worker).await;
        let mut outcomes = Vec::new();
        for (index, job) in jobs.iter().enumerate() {
            let uncached = JobSpec { cache_root: PageHash::root("", &index.to_string()), ..job.clone() };
            let outcome = link.run(&[uncached]).await.remove(0);
            assert!(
                outcome.cached_tokens == 0 && !matches!(outcome.results.last(), Some(Report::Failed(_))),
                "{outcome:?}"
            );
            outcomes.push(outcome);
        }
        assert_ne!(link.hello.fingerprint, "");
        Self { jobs, outcomes, fingerprint: link.hello.fingerprint }
    }

    /// Runs the jobs as one batch, again on the cache that this leaves, and then from the middle of
    /// their output. Gives the first difference, or else the number of preemptions.
    pub(crate) async fn compare(&self, mut worker: Command) -> Result<u64, String> {
        let worker = Server::start(&mut worker).await;
        self.compare_over(Link::dial(&worker).await).await
    }

    pub(crate) async fn compare_over(&self, mut link: Link) -> Result<u64, String> {
        self.run_whole(&mut link).await?;

        let again = link.run(&self.jobs).await;
        assert!(again.iter().any(|outcome| outcome.cached_tokens > 0));
        differences("on a cache hit", &self.outcomes, &again)?;

        self.run_second_halves(&mut link).await?;
        Ok(link.load.preemptions)
    }

    pub(crate) async fn run_whole(&self, link: &mut Link) -> Result<(), String> {
        assert_eq!(link.hello.fingerprint, self.fingerprint);
        differences("in a batch", &self.outcomes, &link.run(&self.jobs).await)
    }

    pub(crate) async fn run_second_halves(&self, link: &mut Link) -> Result<(), String> {
        let (resumed, rests): (Vec<_>, Vec<_>) =
            self.jobs.iter().zip(&self.outcomes).filter_map(second_half).unzip();
        differences("after a hand-off", &rests, &link.run(&resumed).await)
    }

    /// The whole suite on two more workers: one with the defaults, and one whose settings are all as tight as they can be.
    pub(crate) async fn compare_in_brief(&self, workers: Workers<'_>) -> Result<(), String> {
        self.compare(workers(&["--kv-tokens=2048", "--speculate=ngram"])).await?;
        let pressed = [&SMALL_POOL[..], &["--prefill-tokens=7", "--threads=3", "--speculate=off"]].concat();
        assert!(self.compare(workers(&pressed)).await? > 0, "nothing was preempted");
        Ok(())
    }
}

/// A generation that starts from the first half of its output, and what is left for it to give.
fn second_half((job, outcome): (&JobSpec, &Outcome)) -> Option<(JobSpec, Outcome)> {
    let mut job = job.clone();
    let mut rest = Outcome::default();
    let Task::Generate(generation) = &mut job.task else { return None };
    let half = outcome.results.len() / generation.running_choices().count() / 2;
    for report in &outcome.results {
        let Report::Token { choice, drawn, unmask_step, .. } = report else { panic!("{report:?}") };
        let Some(given) = generation.choices[*choice as usize].as_mut().filter(|given| given.len() < half)
        else {
            rest.results.push(report.clone());
            continue;
        };
        given.push(drawn.token);
        if let Some(Diffusion { unmask_steps, .. }) = &mut generation.diffusion {
            unmask_steps.resize(generation.choices.len(), Vec::new());
            unmask_steps[*choice as usize].extend(unmask_step);
        }
    }
    Some((job, rest))
}

fn differences(how: &str, expected: &[Outcome], found: &[Outcome]) -> Result<(), String> {
    for (job, (expected, found)) in expected.iter().zip(found).enumerate() {
        for place in 0..expected.results.len().max(found.results.len()) {
            // Debug prints the shortest digits that name a float, so equal text is equal bits.
            let [expected, found] =
                [expected, found].map(|outcome| format!("{:?}", outcome.results.get(place)));
            if expected != found {
                return Err(format!(
                    "{how}, result {place} of job {job} is {found:.300}, not {expected:.300}"
                ));
            }
        }
    }
    Ok(())
}

#[tokio::test]
async fn no_chunk_size_thread_count_pool_or_pipeline_changes_a_bit() {
    let workers = |flags: &[&str]| worker_command(&tiny("llama"), flags);
    let plain = Plain::record(&workers).await;
    for flags in [
        &["--step-ahead=true", "--speculate=off"][..],
        &["--step-ahead=false", "--threads=2"],
        &["--prefill-tokens=1", "--threads=5"],
        &["--prefill-tokens=16", "--speculate=ngram"],
        &["--prefill-tokens=37", "--step-ahead=false", "--speculate=ngram"],
    ] {
        assert_eq!(plain.compare(workers(flags)).await, Ok(0), "{flags:?}");
    }
    for pipeline in ["--step-ahead=true", "--step-ahead=false"] {
        assert!(plain.compare(workers(&[SMALL_POOL[0], SMALL_POOL[1], pipeline])).await.unwrap() > 0);
    }
}

#[tokio::test]
async fn it_holds_for_further_samplers_and_strict_tools() {
    const TOOL_CALL: TokenId = TokenId(510);
    let changes: [fn(&mut Generation); _] = [
        |job| job.sampling.allowed_tokens = (70..74).map(TokenId).collect(),
        |job| {
            job.sampling.logit_bias = vec![(TokenId(70), 40.0), (TokenId(71), 40.0)];
            job.sampling.banned_runs = vec![vec![TokenId(70); 2], vec![TokenId(71); 3]];
        },
        // The bias makes a call begin after a few tokens of text.
        |job| {
            let tools = vec![Tool { name: "f".into(), parameters: r#"{"required": ["a"]}"#.into() }];
            job.tools = Some(ToolUse { tools, strict: true, described: true, ..ToolUse::default() });
            job.sampling.logit_bias = vec![(TOOL_CALL, 5.0)];
        },
    ];
    let change = |change: fn(&mut Generation)| {
        let mut job = mixed_jobs().swap_remove(0);
        let Task::Generate(generation) = &mut job.task else { panic!() };
        change(generation);
        JobSpec { prompt: job.prompt.repeat(2), ..job }
    };
    let workers = |flags: &[&str]| worker_command(&tiny("llama"), flags);
    let plain = Plain::of_jobs(&workers, changes.map(change).into()).await;
    let is_call = |report: &Report| matches!(report, Report::Token { drawn, .. } if drawn.token == TOOL_CALL);
    assert!(plain.outcomes[2].results.iter().any(is_call));
    assert_eq!(plain.compare_in_brief(&workers).await, Ok(()));
}

#[tokio::test]
async fn it_holds_for_other_architectures_ranks_windows_and_kernels() {
    for (model, fixed) in [
        ("qwen2", &[][..]),
        ("qwen3", &[]),
        ("llama", &["--tensor-parallel=2"]),
        ("llama", &["--cpu-kernels=portable"]),
        ("llama", &["--sliding-window=112", "--attention-sinks=4"]),
    ] {
        let workers = |flags: &[&str]| worker_command(&tiny(model), &[fixed, flags].concat());
        assert_eq!(
            Plain::record(&workers).await.compare_in_brief(&workers).await,
            Ok(()),
            "{model} {fixed:?}"
        );
    }
}

#[tokio::test]
async fn it_holds_where_a_window_frees_pages_in_a_pool_shorter_than_the_prompts() {
    for (model, fixed) in [("mistral", &[][..]), ("llama", &["--sliding-window=30", "--attention-sinks=4"])] {
        let workers = |flags: &[&str]| worker_command(&tiny(model), &[fixed, flags].concat());
        Plain::record(&workers).await.compare(workers(&["--kv-tokens=112"])).await.unwrap();
    }
}

#[tokio::test]
async fn it_holds_where_one_cache_group_frees_pages_beside_a_full_one() {
    let workers = |flags: &[&str]| worker_command(&tiny("qwen2-mixed"), flags);
    let plain = Plain::record(&workers).await;
    plain.compare(workers(&["--kv-tokens=2048", "--speculate=ngram"])).await.unwrap();
    // The window takes 3 of these 16 pages, so the longest sequence that fits is the same as in the small pool.
    let pressed = workers(&["--kv-tokens=128", "--prefill-tokens=7"]);
    assert!(plain.compare(pressed).await.unwrap() > 0, "nothing was preempted");
}

#[tokio::test]
async fn it_holds_for_every_family_from_one_rank_to_two() {
    for model in FAMILIES.into_iter().chain(HYBRIDS).chain(LATENT_MODELS) {
        let workers = |flags: &[&str]| worker_command(&tiny(model), flags);
        let pressed = ["--kv-tokens=512", "--prefill-tokens=29", "--speculate=ngram", "--tensor-parallel=2"];
        let outcome = Plain::record(&workers).await.compare(workers(&pressed)).await;
        assert!(outcome.is_ok(), "{model}: {outcome:?}");
    }
}

#[tokio::test]
async fn it_holds_for_every_encoding_from_one_rank_to_two_and_among_kernel_sets() {
    let published = baton_fixtures::QUANTIZED.map(|model| (model, &[][..]));
    let others = [
        ("llama", &["--quantize=int8"][..]),
        ("gpt_oss", &["--quantize=int4", "--kv-bits=8"]),
        ("gemma4", &["--quantize=fp8", "--kv-bits=8"]),
        ("qwen2-mixed", &["--kv-bits=8"]),
        ("qwen3_5", &["--quantize=int4", "--kv-bits=8"]),
        ("granitemoehybrid", &["--quantize=fp8"]),
        ("kimi_k2", &["--quantize=int8"]),
        ("gguf-qwen35", &[]),
        ("gguf-deepseek2", &[]),
    ];
    for (model, fixed) in published.into_iter().chain(others) {
        let workers = |flags: &[&str]| worker_command(&tiny(model), &[fixed, flags].concat());
        let pressed = ["--kv-tokens=512", "--prefill-tokens=29", "--speculate=ngram"];
        let elsewhere = [&pressed[..], &["--tensor-parallel=2", "--cpu-kernels=portable"]].concat();
        let outcome = Plain::record(&workers).await.compare(workers(&elsewhere)).await;
        assert!(outcome.is_ok(), "{model} {fixed:?}: {outcome:?}");
    }
}

#[tokio::test]
async fn it_holds_for_the_real_model() {
    let (model, _turn) = real_model().await;
    let workers = |flags: &[&str]| worker_command(model, flags);
    let pressed = workers(&[SMALL_POOL[0], SMALL_POOL[1], "--prefill-tokens=29", "--speculate=ngram"]);
    assert!(Plain::record(&workers).await.compare(pressed).await.unwrap() > 0);
}

fn ambiguous() -> Constraint {
    Constraint::Lark("start: s\ns: s s | s s s | s s s s | /./".into())
}

/// A job with this grammar, and otherwise the settings of the first of [`mixed_jobs`].
fn guided(constraint: Constraint, choices: usize, max_tokens: u32) -> JobSpec {
    let mut job = mixed_jobs().remove(0);
    let Task::Generate(generation) = &mut job.task else { panic!() };
    generation.constraint = Some(constraint);
    generation.choices = vec![Some(vec![]); choices];
    generation.stopping.max_tokens = Some(max_tokens);
    job
}

#[tokio::test]
async fn it_holds_beside_a_grammar_whose_masks_are_late() {
    let workers = |flags: &[&str]| worker_command(&tiny("llama"), flags);
    let plain = Plain::of_jobs(&workers, [mixed_jobs(), vec![guided(ambiguous(), 4, 16)]].concat()).await;
    plain.compare_in_brief(&workers).await.unwrap();
}

#[tokio::test]
async fn a_grammar_meets_its_limit_at_the_same_token_after_a_hand_off() {
    let mut job = guided(ambiguous(), 128, 190);
    let Task::Generate(generation) = &mut job.task else { panic!() };
    // The other choices have ended, so this choice is left with only its own small share.
    generation.choices[1..].fill(None);
    let [first, second] =
        [Server::worker(&tiny("llama"), &[]).await, Server::worker(&tiny("llama"), &[]).await];
    let quiet = Link::dial(&first).await.run(&[job.clone()]).await.remove(0);
    let [tokens @ .., Report::Failed(error)] = &quiet.results[..] else { panic!("the grammar met no limit") };
    assert!(error.reason == Reason::InvalidRequest && tokens.len() > 10, "{error}");

    let (job, mut rest) =
        second_half((&job, &Outcome { results: tokens.to_vec(), ..Outcome::default() })).unwrap();
    rest.results.push(Report::Failed(error.clone()));
    differences("after a hand-off", &[rest], &Link::dial(&second).await.run(&[job]).await).unwrap();
}

#[tokio::test]
async fn the_suite_fails_when_over_runs_are_not_dropped() {
    let workers = |flags: &[&str]| worker_command(&tiny("llama"), flags);
    let worker = Server::start(&mut workers(&[])).await;
    let mut faulty = Link::dial(&worker).await;
    faulty.fault = |reports| {
        let has_stopped =
            |report: &Report| matches!(report, Report::Token { ending: Some(Ending::StopToken(_)), .. });
        let over_runs: Vec<_> = reports.iter().filter(|(_, report)| has_stopped(report)).cloned().collect();
        reports.extend(over_runs);
    };
    let difference = Plain::record(&workers).await.compare_over(faulty).await.unwrap_err();
    assert!(difference.starts_with("in a batch") && difference.ends_with("not None"), "{difference}");
}
