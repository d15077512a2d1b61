//! The mix of requests that the equivalence suite and `baton doctor --thorough` run.

use baton_core::{
    Constraint, Dry, Generation, JobSpec, PageHash, Pooling, Priority, Sampling, Scoring, Stopping, Task,
    TokenId,
};

/// Jobs of every kind, whose prompts end before, on and after page edges and share prefixes.
///
/// A golden file records their results for each fingerprint, so a new setting belongs in a job of its own test.
pub fn mixed_jobs() -> Vec<JobSpec> {
    let job = |family: u32, length: u32, task| JobSpec {
        prompt: (0..length).map(|at| TokenId(40 + (family * 31 + at % 23 * at % 23 * 7) % 300)).collect(),
        cache_root: PageHash::root("", ""),
        media: Vec::new(),
        adapter: None,
        priority: Priority::Standard,
        task,
    };
    let generate = |max_tokens, change: &dyn Fn(&mut Generation)| {
        let stopping = Stopping {
            max_tokens: Some(max_tokens),
            context_limit: 208,
            ignore_eos: true,
            ..Stopping::default()
        };
        let sampling = Sampling { seed: 11, ..Sampling::default() };
        let mut generation = Generation {
            choices: vec![Some(vec![])],
            sampling,
            stopping,
            logprobs: Some(3),
            ..Generation::default()
        };
        change(&mut generation);
        Task::Generate(Box::new(generation))
    };
    let boost = |tokens: &[u32]| tokens.iter().map(|&token| (TokenId(token), 40.0)).collect();
    vec![
        job(0, 10, generate(110, &|job| job.choices.push(Some(vec![])))),
        job(1, 1, generate(8, &|job| job.sampling.temperature = 0.0)),
        job(1, 16, generate(8, &|job| job.sampling.temperature = 1e-4)),
        job(1, 48, generate(6, &|job| job.choices = vec![Some(vec![]); 3])),
        job(
            1,
            64,
            generate(12, &|job| {
                job.sampling.top_k = 40;
                job.sampling.top_p = 0.9;
                job.sampling.min_p = 0.02;
            }),
        ),
        job(
            1,
            150,
            generate(20, &|job| {
                job.sampling.dry = Some(Dry { multiplier: 0.8, ..Dry::default() });
                job.sampling.repetition_penalty = 1.3;
                job.sampling.frequency_penalty = 0.5;
                job.sampling.presence_penalty = -0.4;
                job.sampling.lz_penalty = 0.3;
            }),
        ),
        // This job stops before its limit, so with step-ahead one more row has been planned for it, and must be
        // discarded.
        job(
            2,
            15,
            generate(40, &|job| {
                job.sampling.logit_bias = boost(&[70, 71, 72]);
                job.stopping.min_tokens = 5;
                job.stopping.tokens = vec![TokenId(70), TokenId(71), TokenId(72)];
            }),
        ),
        // This job repeats one token, so its drafts are accepted.
        job(
            2,
            17,
            generate(30, &|job| {
                job.sampling.temperature = 0.0;
                job.sampling.logit_bias = boost(&[90]);
            }),
        ),
        job(
            3,
            33,
            generate(40, &|job| {
                job.constraint = Some(Constraint::Regex("[a-z]{3} is the answer [0-9]{2}".into()));
                job.sampling.adaptive = true;
            }),
        ),
        job(
            1,
            70,
            Task::Score(Scoring { first_position: 50, top_logprobs: 2, raw_logits: true, processed: None }),
        ),
        job(3, 40, Task::Embed(Pooling::Mean)),
        job(1, 49, Task::Embed(Pooling::Last)),
    ]
}
