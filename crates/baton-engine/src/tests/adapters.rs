//! Who gets the slots for adapters, and what an engine keeps when its model's weights change.

use Priority::{Batch, Interactive, Standard};

use super::*;

fn engine(adapter_slots: usize) -> Run {
    let slots = AdapterSlots { count: adapter_slots, load_steps: 2 };
    Run::with_adapters(DENSE, 2000, 16, EngineConfig::default(), slots)
}

fn stream(adapter: Option<u8>, priority: Priority, max_tokens: u32) -> Job {
    adapted(job(0..9, priority, generate(1, max_tokens, None)), adapter)
}

impl Run {
    /// The number of the adapter of each load so far.
    fn loaded_adapters(&self) -> Vec<u8> {
        self.adapter_loads.iter().map(|load| load.adapter.0[0]).collect()
    }
}

#[test]
fn one_step_mixes_adapters_and_the_base_which_share_no_page() {
    let mut run = engine(2);
    for adapter in [Some(0), None, Some(1)] {
        run.add(stream(adapter, Standard, 20));
    }
    run.finish_and_check();
    let mixed = [None, Some(AdapterSlot(0)), Some(AdapterSlot(1))];
    assert!(run.steps().iter().any(|step| step.adapters == mixed));
    assert!(run.cached_tokens.values().all(|&tokens| tokens == 0));
    let again = run.add(stream(Some(1), Standard, 20));
    run.finish_and_check();
    assert_eq!(run.cached_tokens[&again], 8);
}

#[test]
fn the_least_recently_used_slot_is_reused() {
    let mut run = engine(3);
    for adapter in [0, 1, 2, 0, 3, 0, 2, 1] {
        run.add(stream(Some(adapter), Standard, 2));
        run.finish_and_check();
    }
    let replaced: Vec<_> = run.adapter_loads.iter().map(|load| load.replaces).collect();
    assert_eq!(run.loaded_adapters(), [0, 1, 2, 3, 1]);
    assert_eq!(replaced, [None, None, None, Some(digest(1)), Some(digest(3))]);
}

#[test]
fn a_waiter_for_a_slot_holds_up_neither_the_base_nor_a_loaded_adapter() {
    let mut run = engine(1);
    let holder = run.add(stream(Some(0), Standard, 100));
    run.await_result(holder);
    let waiter = run.add(stream(Some(1), Standard, 2));
    assert!(run.engine.load().has_room(Standard));
    for adapter in [None, Some(0)] {
        let later = run.add(stream(adapter, Standard, 2));
        assert!(run.await_result(later) <= 2);
    }
    assert_eq!((run.tokens(waiter), run.engine.load().waiting()), (0, 1));
    run.finish_and_check();
    assert_eq!(run.engine.load().preemptions, 0);
}

#[test]
fn steady_requests_for_the_loaded_adapters_starve_no_other_and_one_slot_stays_open_to_them() {
    for (theirs, ours, most_steps) in [(Standard, Standard, 60), (Standard, Batch, 800)] {
        let mut run = engine(2);
        let mut waiter = None;
        for step in 0.. {
            if step % 4 == 0 {
                run.add(stream(Some(0), theirs, 10));
                run.add(stream(Some(1), theirs, 20));
            }
            if step == 20 {
                waiter = Some(run.add(stream(Some(2), ours, 2)));
            }
            run.step();
            if waiter.is_some_and(|waiter| run.tokens(waiter) > 0) {
                break;
            }
            assert!(step < 20 + most_steps, "it starves as {ours:?}");
        }
        // The slot with the shorter generations was the one to close.
        assert_eq!(run.adapter_loads[2].replaces, Some(digest(0)));
        let newest_of_the_other = run.jobs.len() as u64 - 1;
        assert!(run.cached_tokens.contains_key(&newest_of_the_other));
        run.finish_and_check();
    }
}

#[test]
fn all_who_wait_for_one_adapter_share_its_load() {
    let mut run = engine(1);
    for adapter in [0, 1, 2, 1, 2, 1, 2] {
        run.add(stream(Some(adapter), Standard, 50));
    }
    run.finish_and_check();
    assert_eq!(run.loaded_adapters(), [0, 1, 2]);
}

#[test]
fn a_higher_class_takes_the_slot_of_the_lowest_which_comes_back() {
    let mut run = engine(2);
    let holders = [run.add(stream(Some(0), Standard, 100)), run.add(stream(Some(1), Batch, 100))];
    run.await_result(holders[1]);
    let urgent = run.add(stream(Some(2), Interactive, 2));
    assert!(run.await_result(urgent) <= 6);
    run.finish_and_check();
    assert_eq!((run.loaded_adapters(), run.engine.load().preemptions), (vec![0, 1, 2, 1], 1));
}

#[test]
fn an_engine_sleeps_through_a_load_and_fails_a_job_that_it_has_no_slot_for() {
    let mut run = engine(1);
    run.add(stream(Some(0), Standard, 2));
    run.step();
    assert!(run.engine.is_waiting_for_loads());

    let mut run = engine(0);
    let id = run.add(stream(Some(0), Standard, 2));
    run.finish();
    assert!(
        matches!(&run.results[&id][&0][..], [Report::Failed(error)] if error.reason == Reason::BadSource)
    );
}

/// In the toy model an adapter doubles a token's time, which is ten times what its size suggests.
#[test]
fn the_time_of_adapters_stays_out_of_the_base_models_costs() {
    let per_token = |adapters: [Option<u8>; 2]| {
        let mut run = engine(1);
        for round in 0..100 {
            let prompt = (0..40).map(|at| (at * round + round / 16) % toy::VOCAB);
            let adapter = adapters[round as usize % 2];
            run.add(adapted(job(prompt, Standard, generate(1, 3, None)), adapter));
            run.finish();
        }
        run.engine.load().cost.per_token
    };
    let ratio = per_token([None, Some(0)]) / per_token([None, None]);
    assert!((0.85..1.15).contains(&ratio), "{ratio}");
}

#[test]
fn a_score_takes_each_positions_draw_even_in_chunks() {
    let config = EngineConfig { prefill_tokens: std::num::NonZeroUsize::new(3), ..EngineConfig::default() };
    let mut run = Run::new(100, 4, config);
    let draw = |top_k| Draw { top_k, processed_logprobs: true, ..Draw::default() };
    let job = job(0..9, Standard, Task::Score(Scoring { first_position: 2, ..Scoring::default() }));
    run.engine.add_scoring(JobKey { link: 0, id: 0 }, &job, [(2, draw(5)), (7, draw(6))].into());
    run.finish();
    let asked = run.engine.executor().draws.iter().filter(|draw| draw.processed_logprobs);
    let asked: Vec<_> = asked.map(|draw| (draw.given.map(|token| token.0), draw.top_k)).collect();
    let expected: Vec<_> = (2..=9).map(|at| ((at < 9).then_some(at), if at < 7 { 5 } else { 6 })).collect();
    assert_eq!(asked, expected);
}

#[test]
fn a_probe_of_the_weights_leaves_the_cache_alone_and_forgetting_leaves_the_adapters() {
    for kinds in [DENSE, states::HYBRID] {
        let slots = AdapterSlots { count: 1, load_steps: 0 };
        let mut run = Run::with_adapters(kinds, 200, 4, EngineConfig::default(), slots);
        let cached_tokens = |run: &mut Run| {
            let id = run.add(stream(Some(0), Standard, 2));
            run.finish_and_check();
            run.cached_tokens[&id]
        };
        cached_tokens(&mut run);
        for has_bad_weights in [true, false] {
            run.engine.executor_mut().has_bad_weights = has_bad_weights;
            assert_eq!(run.engine.gives_finite_results(), Ok(!has_bad_weights));
            let news = run.engine.take_output();
            assert!(news.reports.is_empty() && news.pages.is_empty());
        }
        assert_eq!(cached_tokens(&mut run), 8);
        run.engine.forget_pages();
        run.index.clear();
        assert_eq!((cached_tokens(&mut run), run.loaded_adapters()), (0, vec![0]));
    }
}
