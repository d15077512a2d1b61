//! Models without logits: text encoders, whose inputs are packed whole, and decoders that only embed.

use proptest::prelude::*;
use proptest::sample::select;

use super::property::config;
use super::*;

fn embedder(is_encoder: bool, pages: u32, slots: u32, config: EngineConfig) -> Run {
    let mut toy = Toy::new(Capacity { page_tokens: 4, pages, slots, step_tokens: 64 }, DENSE);
    (toy.is_encoder, toy.has_logits) = (is_encoder, false);
    Run { engine: Engine::new(toy, config).unwrap(), ..Run::new(1, 1, EngineConfig::default()) }
}

fn input(length: u32, priority: Priority, task: Task) -> Job {
    let kind = if matches!(task, Task::Rerank { .. }) { ModelKind::Reranker } else { ModelKind::Embedder };
    let card =
        ModelCard { context_length: 100, vocab_size: 100, kind, is_encoder: true, ..ModelCard::default() };
    let tokens = (0..length).map(|at| at % toy::VOCAB);
    Job::new(JobSpec { task, ..job(tokens, priority, Task::Embed(Pooling::Mean)).into_spec() }, &card)
        .unwrap()
}

#[test]
fn a_router_that_fills_the_room_keeps_the_steps_full_and_one_ahead() {
    // With the fewer slots, those run out before a step's tokens do.
    for (slots, least_tokens) in [(64, 60), (16, 36)] {
        let mut run = embedder(true, 200, slots, EngineConfig::default());
        while run.results.len() < 1000 {
            while run.jobs.len() < 1000 && run.engine.load().has_room(Priority::Standard) {
                run.add(input(
                    2 + run.jobs.len() as u32 * 7 % 8,
                    Priority::Standard,
                    Task::Embed(Pooling::First),
                ));
            }
            run.step();
        }
        run.finish_and_check();
        let steps = run.steps().len();
        assert!(run.computed_tokens() >= least_tokens * steps, "{} in {steps}", run.computed_tokens());
        assert_eq!(run.engine.executor().steps_ahead, steps - 1);
        assert!(run.steps().iter().all(|step| step.hidden.len() == step.rows.len()));
    }
}

#[test]
fn an_input_that_is_longer_than_the_budget_goes_first_in_a_step_and_is_not_starved() {
    let config = EngineConfig { prefill_tokens: std::num::NonZeroUsize::new(8), ..EngineConfig::default() };
    let mut run = embedder(true, 200, 16, config);
    let short = || input(3, Priority::Standard, Task::Embed(Pooling::Mean));
    run.add(short());
    let long = run.add(input(40, Priority::Standard, Task::Embed(Pooling::Mean)));
    for _ in 0..3 {
        run.add(short());
        run.step();
    }
    assert_eq!(run.tokens(long), 1);
    run.finish_and_check();
    assert_eq!(run.steps().iter().map(|step| step.inputs.len()).collect::<Vec<_>>(), [6, 40, 6]);

    let too_long = run.add(input(65, Priority::Standard, Task::Embed(Pooling::Mean)));
    run.finish();
    assert!(
        matches!(&run.results[&too_long][&0][..], [Report::Failed(error)] if error.reason == Reason::ContextTooLong)
    );
}

#[test]
fn a_decoder_without_logits_is_cached_and_chunked_and_its_head_ends_the_pooling() {
    let config = EngineConfig { prefill_tokens: std::num::NonZeroUsize::new(5), ..EngineConfig::default() };
    let mut run = embedder(false, 50, 4, config);
    let embed = |pooling| job(0..14, Priority::Standard, Task::Embed(pooling));
    for (pooling, cached_tokens) in [(Pooling::Last, 0), (Pooling::Last, 12), (Pooling::First, 0)] {
        let id = run.add(embed(pooling));
        run.finish_and_check();
        assert_eq!(run.cached_tokens[&id], cached_tokens);
    }
    run.engine.executor_mut().head = PooledHead::Keep;
    let id = run.add(embed(Pooling::Mean));
    run.finish();
    assert!(matches!(&run.results[&id][&0][..], [Report::Embedded(mean)] if mean[1] == 1e6));
}

#[test]
fn a_probe_of_the_weights_needs_no_logits() {
    for (is_encoder, has_bad_weights) in [(true, true), (true, false), (false, true), (false, false)] {
        let mut run = embedder(is_encoder, 50, 4, EngineConfig::default());
        run.engine.executor_mut().has_bad_weights = has_bad_weights;
        assert_eq!(run.engine.gives_finite_results(), Ok(!has_bad_weights));
    }
}

fn any_input() -> impl Strategy<Value = Job> {
    let embed = select(&[Pooling::First, Pooling::Mean, Pooling::Last][..]).prop_map(Task::Embed);
    (prop_oneof![1..8u32, 1..65u32], select(&Priority::ALL[..]), embed, prop::option::of(0..65u32)).prop_map(
        |(length, priority, embed, second)| {
            let rerank = second.map(|second| Task::Rerank { second_segment: second.min(length) });
            input(length, priority, rerank.unwrap_or(embed))
        },
    )
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn an_encoders_inputs_get_what_they_would_alone_and_leave_nothing_cached(
        config in config(),
        (pages, slots) in (16..80u32, 1..12u32),
        inputs in prop::collection::vec((any_input(), 0..3usize), 1..40),
    ) {
        let mut run = embedder(true, pages, slots, config);
        for (input, steps) in inputs {
            run.add(input);
            (0..steps).for_each(|_| run.step());
        }
        run.finish_and_check();
        prop_assert_eq!(run.engine.load().cached_pages, 0);
    }
}
