use std::num::NonZeroUsize;

use baton_core::Priority::{Batch, Interactive, Standard};

use super::*;

fn chunks_of(tokens: usize) -> EngineConfig {
    EngineConfig { prefill_tokens: NonZeroUsize::new(tokens), ..EngineConfig::default() }
}

#[test]
fn every_decode_is_queued_ahead_and_reads_its_slot() {
    let mut run = Run::new(64, 4, EngineConfig::default());
    run.add(job(20..25, Standard, generate(1, 10, None)));
    run.finish_and_check();
    assert_eq!((run.steps().len(), run.engine.executor().steps_ahead), (10, 9));
    assert!(run.steps()[1..].iter().all(|step| matches!(step.inputs[..], [Input::Slot(_)])));
}

#[test]
fn without_step_ahead_nothing_is_queued_ahead() {
    let mut run = Run::new(64, 4, EngineConfig { step_ahead: false, ..EngineConfig::default() });
    run.add(job(20..25, Standard, generate(1, 10, None)));
    run.finish_and_check();
    assert_eq!(run.engine.executor().steps_ahead, 0);
}

#[test]
fn a_repeated_prompt_of_whole_pages_leaves_its_last_page_to_compute() {
    let mut run = Run::new(64, 4, EngineConfig::default());
    for _ in 0..2 {
        run.add(job(20..36, Standard, generate(1, 1, None)));
        run.finish_and_check();
    }
    assert_eq!((run.cached_tokens[&0], run.cached_tokens[&1], run.computed_tokens()), (0, 12, 20));
}

#[test]
fn output_pages_serve_the_next_turn_and_a_hand_off() {
    let mut run = Run::new(64, 4, EngineConfig::default());
    run.add(job(20..23, Standard, generate(1, 20, None)));
    run.finish_and_check();
    let token =
        |report: &Report| if let Report::Token { drawn, .. } = report { drawn.token } else { panic!() };
    let output: Vec<_> = run.results[&0][&0].iter().map(token).collect();

    let next_turn =
        run.add(job((20..23).chain(output.iter().map(|token| token.0)), Standard, generate(1, 1, None)));
    let Task::Generate(mut rest) = generate(1, 20, None) else { panic!() };
    rest.choices[0] = Some(output[..11].to_vec());
    let handed_off = run.add(job(20..23, Standard, Task::Generate(rest)));
    run.finish_and_check();
    assert_eq!((run.cached_tokens[&next_turn], run.cached_tokens[&handed_off]), (20, 3));
    assert_eq!(run.results[&handed_off][&0], run.results[&0][&0][11..]);
}

#[test]
fn choices_and_requests_that_arrive_together_compute_their_prefix_once() {
    let mut run = Run::new(64, 8, chunks_of(8));
    run.add(job(20..61, Standard, generate(4, 1, None)));
    let other = run.add(job((20..60).chain([7]), Standard, generate(1, 1, None)));
    run.finish_and_check();
    assert_eq!((run.computed_tokens(), run.cached_tokens[&other]), (40 + 5, 40));
}

#[test]
fn a_follower_takes_over_when_its_producer_is_cancelled_in_prefill() {
    let mut run = Run::new(64, 8, chunks_of(8));
    let [producer, follower] = [(); 2].map(|()| run.add(job(20..61, Standard, generate(1, 3, None))));
    (0..3).for_each(|_| run.step());
    run.engine.cancel(|job| job.id == producer);
    run.finish();
    run.check(follower);
    assert_eq!(run.cached_tokens[&follower], 16);
}

#[test]
fn the_deepest_pages_are_evicted_first() {
    let mut run = Run::new(10, 4, EngineConfig::default());
    for prompt in [20..53, 100..116, 20..53] {
        run.add(job(prompt, Standard, generate(1, 1, None)));
        run.finish_and_check();
    }
    assert_eq!(run.cached_tokens[&2], 24);
}

#[test]
fn a_cache_hit_loses_no_prompt_log_probs() {
    let mut run = Run::new(64, 4, EngineConfig::default());
    for first_position in [0, 0, 18] {
        run.add(job(20..50, Standard, Task::Score(Scoring { first_position, ..Scoring::default() })));
        run.finish_and_check();
    }
    assert_eq!(run.cached_tokens.values().collect::<Vec<_>>(), [&0, &0, &16]);
}

#[test]
fn pressure_on_the_pool_does_not_preempt_without_end() {
    let mut run = Run::new(40, 16, EngineConfig::default());
    for request in 0..16 {
        run.add(job(20 * request + 20..20 * request + 28, Standard, generate(1, 100, None)));
    }
    run.finish_and_check();
    assert!(run.engine.load().preemptions > 0);
    assert!(run.computed_tokens() < 2 * 16 * 108, "computed {}", run.computed_tokens());
}

#[test]
fn interactive_work_goes_ahead_of_batch_prefill() {
    let mut run = Run::new(400, 8, chunks_of(8));
    for request in 0..3 {
        run.add(job(300 * request + 20..300 * request + 300, Batch, generate(1, 1, None)));
    }
    run.step();
    let urgent = run.add(job(0..8, Interactive, generate(1, 1, None)));
    assert_eq!(run.await_result(urgent), 2);
    run.finish_and_check();
}

#[test]
fn a_waiter_preempts_a_lower_class_and_never_its_own() {
    for (class, preemptions) in [(Batch, 0), (Standard, 1)] {
        for (pages, slots) in [(20, 4), (100, 1)] {
            let mut run = Run::new(pages, slots, EngineConfig::default());
            let first = run.add(job(20..60, Batch, generate(1, 30, None)));
            run.await_result(first);
            run.add(job(100..160, class, generate(1, 2, None)));
            run.finish_and_check();
            assert_eq!(run.engine.load().preemptions, preemptions);
        }
    }
}

#[test]
fn of_two_waiters_the_longer_starts_first_unless_the_other_has_waited() {
    for (head_start, winner) in [(0, 2), (5, 1)] {
        let mut run = Run::new(100, 1, EngineConfig::default());
        run.add(job(20..24, Standard, generate(1, 10, None)));
        run.add(job(100..104, Standard, generate(1, 5, None)));
        (0..head_start).for_each(|_| run.step());
        run.add(job(200..232, Standard, generate(1, 5, None)));
        run.await_result(winner);
        assert!(!run.results.contains_key(&(3 - winner)));
    }
}

#[test]
fn batch_prefill_moves_on_under_endless_interactive_prefill() {
    let mut run = Run::new(1000, 4, chunks_of(4));
    run.add(job(20..1000, Interactive, generate(1, 1, None)));
    let batch = run.add(job(0..4, Batch, generate(1, 1, None)));
    assert!(run.await_result(batch) < 70);
}

#[test]
fn a_long_prompt_is_cut_to_the_measured_step_time() {
    let capacity = Capacity { page_tokens: 4, pages: 300, slots: 4, step_tokens: 4096 };
    for (short_steps, expected) in [(false, 150..=180), (true, 25..=40)] {
        let engine =
            Engine::new(Toy::new(capacity, DENSE), EngineConfig { short_steps, ..EngineConfig::default() })
                .unwrap();
        let mut run = Run { engine, ..Run::new(1, 1, EngineConfig::default()) };
        run.add(job(20..1000, Standard, generate(1, 1, None)));
        run.finish_and_check();
        // The toy takes 10 ms a step and 1 ms a token.
        let chunks: Vec<_> = run.steps().iter().map(|step| step.inputs.len()).collect();
        assert!(chunks[..chunks.len() - 1].iter().all(|tokens| expected.contains(tokens)), "{chunks:?}");
    }
}

#[test]
fn nan_logits_fail_their_own_job_only() {
    let mut run = Run::new(64, 8, EngineConfig::default());
    let poisoned = run.add(job([1, toy::POISON.0, 2], Standard, generate(2, 10, None)));
    let sound = run.add(job(20..30, Standard, generate(1, 10, None)));
    run.finish();
    run.check(sound);
    assert!(
        matches!(&run.results[&poisoned][&0][..], [Report::Failed(error)] if error.message.contains("NaN"))
    );
}

#[test]
fn a_job_that_can_never_fit_fails_with_both_numbers() {
    let mut run = Run::new(4, 4, EngineConfig::default());
    run.add(job(20..30, Standard, generate(1, 7, None)));
    run.finish();
    let [Report::Failed(error)] = &run.results[&0][&0][..] else { panic!() };
    assert_eq!(error.message, "the request may come to 17 tokens; this KV pool holds 16");
}

#[test]
fn a_window_runs_far_past_the_pool_and_its_hit_needs_only_what_it_sees() {
    let window = CacheKind::Sliding(Window { size: 16, sinks: 2 });
    let mut run = Run::with_groups(&[window], 12, 4, EngineConfig::default());
    for max_tokens in [1, 300] {
        run.add(job(20..321, Standard, generate(1, max_tokens, None)));
        run.finish_and_check();
    }
    assert_eq!((run.cached_tokens[&1], run.engine.load().preemptions), (300, 0));
}

#[test]
fn drafts_save_steps_for_one_stream_and_back_off_in_a_crowd() {
    let steps = |speculate, requests| {
        let mut run = Run::new(4000, 64, EngineConfig { speculate, ..EngineConfig::default() });
        run.add(job((0..48).map(|at| at % toy::VOCAB), Standard, generate(requests, 200, None)));
        run.finish_and_check();
        (run.steps().len(), run.computed_tokens())
    };
    assert!(steps(true, 1).0 * 2 < steps(false, 1).0);
    assert!(steps(true, 48).1 < steps(false, 48).1 * 21 / 20);
}

#[test]
fn drafts_stop_where_their_round_trips_cost_more_than_they_save() {
    let drafts = |restart_ms, redraw_ms| {
        let config = EngineConfig { speculate: true, ..EngineConfig::default() };
        let mut run = Run::new(4000, 64, config.clone());
        let mut toy = Toy::new(run.engine.capacity(), DENSE);
        [toy.restart, toy.redraw] = [restart_ms, redraw_ms].map(std::time::Duration::from_millis);
        run.engine = Engine::new(toy, config).unwrap();
        run.add(job((0..48).map(|at| at % toy::VOCAB), Standard, generate(1, 200, None)));
        run.finish_and_check();
        run.steps().iter().skip(1).map(|step| step.inputs.len() - 1).sum::<usize>()
    };
    // A step of the toy takes 11 ms.
    let free = drafts(0, 0);
    assert!(drafts(1, 1) > free / 2, "{} of {free}", drafts(1, 1));
    assert!(drafts(100, 0) < free / 5, "{} of {free}", drafts(100, 0));
    assert!(drafts(0, 20) < free / 5, "{} of {free}", drafts(0, 20));
}

#[test]
fn drafts_back_off_where_each_brings_experts_of_its_own() {
    let drafts = |other_experts| {
        let config = EngineConfig { speculate: true, ..EngineConfig::default() };
        let mut run = Run::new(4000, 64, config.clone());
        let mut toy = Toy::new(run.engine.capacity(), DENSE);
        toy.other_experts = other_experts;
        run.engine = Engine::new(toy, config).unwrap();
        run.add(job((0..48).map(|at| at % toy::VOCAB), Standard, generate(1, 200, None)));
        run.finish_and_check();
        let decodes = run.steps().iter().filter(|step| step.rows[0].position >= 48);
        decodes.map(|step| step.inputs.len() - 1).sum::<usize>()
    };
    // All the weights are experts, of which a token takes one in 64, so a draft costs nearly a whole step.
    let (dense, sparse) = (drafts(None), drafts(Some(OtherExperts { total: 63e6, token_share: 1.0 / 64.0 })));
    assert!(sparse < dense / 5, "{sparse} of {dense}");
}

#[test]
fn a_draft_model_saves_steps_where_no_ngram_repeats() {
    let mut run = Run::new(400, 16, EngineConfig { speculate: true, ..EngineConfig::default() })
        .with_draft_model(100, DENSE);
    run.add(job(20..60, Standard, generate(1, 16, None)));
    run.finish_and_check();
    assert!(run.steps().len() <= 10, "{} steps", run.steps().len());
}

#[test]
fn a_preempted_batch_job_ends_under_endless_standard_load() {
    let mut run = Run::new(64, 1, EngineConfig::default());
    let batch = run.add(job(20..24, Batch, generate(1, 40, None)));
    run.await_result(batch);
    for _ in 0..1000 {
        while run.engine.load().classes[Standard as usize].waiting < 2 {
            run.add(job(30..33, Standard, generate(1, 1, None)));
        }
        run.step();
    }
    run.check(batch);
}

#[test]
fn shared_pages_count_once_in_choosing_whom_to_preempt() {
    // The four choices hold 10 pages between them, which could not make room for 20.
    let mut run = Run::new(100, 8, EngineConfig::default());
    let jobs = [job(100..400, Standard, generate(1, 12, None)), job(20..61, Batch, generate(4, 12, None))];
    let [_, batch] = jobs.map(|job| run.add(job));
    run.await_result(batch);
    run.add(job(500..620, Standard, generate(1, 1, None)));
    run.step();
    assert_eq!(run.engine.load().preemptions, 0);
    run.finish_and_check();
}

#[test]
fn choices_under_a_window_start_only_as_many_as_the_pool_holds_apart() {
    let window = CacheKind::Sliding(Window { size: 32, sinks: 0 });
    let mut run = Run::with_groups(&[window], 32, 16, EngineConfig::default());
    run.add(job(20..221, Standard, generate(3, 100, None)));
    run.add(job(20..221, Standard, generate(3, 100, None)));
    run.finish_and_check();
    assert_eq!(run.engine.load().preemptions, 0);
}

#[test]
fn a_step_reads_few_rows_of_raw_logits_however_many_jobs_want_them() {
    let mut run = Run::new(200, 60, EngineConfig::default());
    for start in [20, 100, 200] {
        run.add(job(
            start..start + 40,
            Standard,
            Task::Score(Scoring { raw_logits: true, ..Scoring::default() }),
        ));
    }
    run.finish_and_check();
    assert_eq!(run.steps().iter().map(|step| step.outputs.len()).max(), Some(16));
}

#[test]
fn a_sequence_too_long_for_the_draft_pool_keeps_its_pipeline() {
    let mut run = Run::new(400, 16, EngineConfig { speculate: true, ..EngineConfig::default() })
        .with_draft_model(4, DENSE);
    run.add(job(20..60, Standard, generate(1, 8, None)));
    run.finish_and_check();
    assert_eq!(run.engine.executor().steps_ahead, 7);
}
