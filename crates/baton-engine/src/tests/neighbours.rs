//! What one job may cost the others: late masks, host memory, and many choices.

use baton_core::Priority::{Batch, Interactive, Standard};
use proptest::prelude::*;
use proptest::sample::select;

use super::*;

fn within(running_bytes: usize) -> EngineConfig {
    EngineConfig { running_bytes, ..EngineConfig::default() }
}

fn kept_logits(run: &Run) -> usize {
    let transfers = run.engine.executor().transfers.iter();
    transfers.filter(|transfer| matches!(transfer, Transfer::KeepLogits { .. })).count()
}

#[test]
fn a_late_mask_delays_its_own_row_only_and_nothing_is_computed_twice() {
    for step_ahead in [true, false] {
        let masks = HeldMasks::new(|job| job == 1);
        let mut run =
            Run::new(64, 4, EngineConfig { step_ahead, ..EngineConfig::default() }).with_masks(masks.clone());
        let [slow, quick] =
            [20..23, 30..33].map(|prompt| run.add(job(prompt, Standard, guided(generate(1, 10, None), 1))));
        (0..11).for_each(|_| run.step());
        assert_eq!((run.tokens(slow), run.tokens(quick), kept_logits(&run)), (0, 10, 1));
        while !run.engine.is_idle() {
            masks.run_all();
            run.step();
        }
        run.finish_and_check();
        assert_eq!(run.computed_tokens(), 2 * (3 + 9));
    }
}

#[test]
fn masks_that_come_in_time_keep_the_pipeline() {
    let mut run = Run::new(64, 4, EngineConfig::default()).with_masks(HeldMasks::new(|_| true));
    run.add(job(20..25, Standard, guided(generate(1, 10, None), 1)));
    run.finish_and_check();
    assert_eq!((run.steps().len(), run.engine.executor().steps_ahead, kept_logits(&run)), (10, 9, 0));
}

#[test]
fn drafts_are_still_checked_when_some_of_their_masks_are_late() {
    let config = EngineConfig { speculate: true, ..EngineConfig::default() };
    let mut waits = 0;
    let mut run = Run::new(400, 16, config).with_masks(HeldMasks::new(move |_| {
        waits += 1;
        waits % 9 != 0
    }));
    run.add(job((0..48).map(|at| at % toy::VOCAB), Standard, guided(generate(1, 200, None), 1)));
    run.finish_and_check();
    assert!(kept_logits(&run) > 10 && run.steps().len() < 120, "{} steps", run.steps().len());
}

#[test]
fn choices_take_turns_within_the_memory_and_a_small_job_passes_them() {
    let mut run = Run::new(400, 32, within(40_000));
    run.add(job(20..24, Standard, guided(generate(16, 2, None), 5000)));
    let small = run.add(job(30..33, Standard, guided(generate(1, 1, None), 10)));
    let load = run.engine.load();
    assert_eq!((load.running(), load.classes[Standard as usize].blocked), (6 + 1, 0));
    assert_eq!(run.await_result(small), 2);
    run.finish_and_check();
}

#[test]
fn choices_that_wait_for_memory_leave_the_worker_open() {
    let mut run = Run::new(400, 32, within(10_000));
    run.add(job(20..24, Standard, guided(generate(1, 1, None), 6000)));
    run.add(job(100..500, Standard, guided(generate(32, 1, None), 6000)));
    let load = run.engine.load();
    assert!(load.waiting() == 32 && load.has_room(Standard));
    run.finish_and_check();
}

#[test]
fn a_steady_stream_of_small_choices_does_not_starve_a_large_one() {
    let mut run = Run::new(4000, 64, within(20_000));
    // Their lengths differ, so that they do not all end at once.
    let mut lengths = (3..14).cycle();
    let mut keep_full = |run: &mut Run| {
        while run.engine.load().waiting() < 20 {
            run.add(job(30..33, Standard, guided(generate(1, lengths.next().unwrap(), None), 100)));
        }
        run.step();
    };
    (0..20).for_each(|_| keep_full(&mut run));
    let large = run.add(job(20..24, Standard, guided(generate(1, 1, None), 12_000)));
    (0..40).for_each(|_| keep_full(&mut run));
    assert_eq!(run.tokens(large), 1);
    run.finish_and_check();
}

#[test]
fn preempted_choices_do_not_pile_up_copies_of_their_prompt() {
    let prompt = 400;
    let choices = 64;
    let budget = 40_000;
    let mut run = Run::new(4000, 64, within(budget));
    run.add(job(100..100 + prompt, Standard, guided(generate(choices, 30, None), 300)));
    let mut most = 0;
    while !run.engine.is_idle() {
        run.step();
        most = most.max(run.engine.idle_copy_bytes());
    }
    assert!(run.engine.load().preemptions > 0 && most <= budget, "{most}");
    run.finish_and_check();
}

#[test]
fn a_grammar_that_grows_is_preempted_and_its_small_neighbour_is_not() {
    let mut run = Run::new(400, 32, within(60_000));
    run.add(job(20..24, Interactive, guided(generate(4, 40, None), 1000)));
    let small = run.add(job(30..33, Batch, guided(generate(1, 60, None), 1)));
    (0..61).for_each(|_| run.step());
    assert!(run.tokens(small) == 60 && run.engine.load().preemptions > 0);
    run.finish_and_check();
}

#[test]
fn a_waiter_takes_memory_from_a_lower_class_and_never_from_its_own() {
    for (class, preemptions) in [(Batch, 0), (Standard, 1)] {
        let mut run = Run::new(400, 32, within(10_000));
        run.add(job(20..24, Batch, guided(generate(1, 1, None), 6000)));
        run.add(job(30..34, class, guided(generate(1, 1, None), 6000)));
        run.finish_and_check();
        assert_eq!(run.engine.load().preemptions, preemptions);
    }
}

#[test]
fn choices_compute_only_the_last_token_of_their_prompt() {
    for (prompt, step_ahead, max_tokens) in [(4, true, 1), (4, false, 1), (44, true, 3), (44, false, 3)] {
        let mut run = Run::new(200, 32, EngineConfig { step_ahead, ..EngineConfig::default() });
        run.add(job(20..20 + prompt, Standard, generate(20, max_tokens, None)));
        run.finish_and_check();
        assert_eq!(run.computed_tokens() as u32, prompt - 1 + 20 * max_tokens);
    }
}

const SLOTS: u32 = 48;
const RUNNING_BYTES: usize = 100_000;
const MOST_GROWTH: usize = 4000;

/// A job in which each size is either ordinary or at its limit.
fn extreme_job() -> impl Strategy<Value = Job> {
    let sizes = (select(&[1, 3, 128][..]), select(&[3, 40, 403][..]), select(&[1, 6][..]));
    let grammar = select(&[None, Some(1), Some(MOST_GROWTH)][..]);
    (sizes, grammar, select(&[Batch, Standard][..]), 0..3u32).prop_map(
        |((choices, prompt, max_tokens), grammar, priority, family)| {
            let task = generate(choices, max_tokens, None);
            let task = grammar.map_or(task.clone(), |bytes| guided(task, bytes));
            job((0..prompt).map(|at| (family + at) % toy::VOCAB), priority, task)
        },
    )
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn jobs_at_several_limits_at_once_neither_stall_a_stream_nor_pass_the_memory(
        jobs in prop::collection::vec(extreme_job(), 1..5),
        step_ahead in any::<bool>(),
        speculate in any::<bool>(),
    ) {
        // The stream's own masks come in time, and the others' seldom do.
        let mut throws = 0;
        let masks = HeldMasks::new(move |job| {
            throws += 1;
            job == 0 || NoiseKey::new(0, 0, throws).0.is_multiple_of(6)
        });
        let mut run = Run::new(2000, SLOTS, EngineConfig { step_ahead, speculate, ..within(RUNNING_BYTES) })
            .with_masks(masks.clone());
        let stream = run.add(job(20..23, Standard, guided(generate(1, 60, None), 1)));
        run.await_result(stream);
        jobs.into_iter().for_each(|job| _ = run.add(job));

        let mut steps_without_token = 0;
        while !run.engine.is_idle() {
            let tokens = run.tokens(stream);
            let computed = run.steps().len();
            run.step();
            // What a step's tokens add is taken back before the next one.
            let new_tokens: usize = run.steps()[computed..].iter().map(|step| step.outputs.len()).sum();
            let growth = (new_tokens + run.engine.load().running() as usize) * MOST_GROWTH;
            prop_assert!(run.engine.running_bytes() <= RUNNING_BYTES + growth);
            steps_without_token = if tokens == 60 || run.tokens(stream) > tokens { 0 } else { steps_without_token + 1 };
            prop_assert!(steps_without_token <= 1);
            if tokens == 60 && run.steps().len() == computed {
                masks.run_all();
            }
        }
        run.finish_and_check();
    }
}

#[test]
fn a_choice_is_not_held_back_by_the_prompt_copy_of_the_one_that_it_preempted() {
    let second_choice = |given: &[TokenId]| {
        let mut task = generate(2, 4, None);
        let Task::Generate(generation) = &mut task else { panic!() };
        generation.choices = vec![None, Some(given.to_vec())];
        task
    };
    // The pool holds only one of them, and the first one's copy alone is too many idle copies.
    let mut run =
        Run::new(14, 4, EngineConfig { prefill_tokens: std::num::NonZeroUsize::new(3), ..within(400) });
    run.add(job(20..60, Priority::Batch, second_choice(&[TokenId(1)])));
    run.step();
    run.add(job(100..120, Priority::Interactive, second_choice(&[])));
    run.finish_and_check();
    assert_eq!(run.engine.load().preemptions, 1);
}
