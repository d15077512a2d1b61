//! Models with several cache groups.

use std::num::NonZeroUsize;

use baton_core::Priority::*;

use super::*;

/// A window of 4 pages, which touches 5 unless it starts at the start of one.
const SLIDING: CacheKind = CacheKind::Sliding(Window { size: 16, sinks: 0 });
const FIVE_TO_ONE: &[CacheKind] = &[SLIDING, SLIDING, SLIDING, SLIDING, SLIDING, CacheKind::Full];

fn five_to_one(pages: u32) -> Run {
    Run::with_groups(FIVE_TO_ONE, pages, 8, EngineConfig::default())
}

/// Runs a prompt of these tokens alone, and returns how many of them were cached.
fn cached_tokens(run: &mut Run, prompt: impl IntoIterator<Item = u32>) -> u32 {
    let id = run.add(job(prompt, Standard, generate(1, 1, None)));
    run.finish();
    run.check(id);
    run.cached_tokens[&id]
}

#[test]
fn a_long_sequence_holds_all_its_pages_in_the_full_group_and_a_window_in_each_other() {
    let held = |kinds: &[CacheKind]| {
        let mut run =
            Run::with_groups(kinds, 700, 1, EngineConfig { step_ahead: false, ..EngineConfig::default() });
        let id = run.add(job(20..320, Standard, generate(1, 110, None)));
        let pages = [101, 102, 104].map(|tokens| {
            while run.tokens(id) < tokens {
                run.step();
            }
            run.engine.load().used_pages
        });
        run.finish_and_check();
        pages
    };
    // With 400, 401 and 403 positions computed, the next token sees back to 385, 386 and 388.
    assert_eq!(held(FIVE_TO_ONE), [100 + 5 * 4, 101 + 5 * 5, 101 + 5 * 4]);
    assert_eq!(held(&[CacheKind::Full; 6]), [6 * 100, 6 * 101, 6 * 101]);
}

#[test]
fn the_longest_sequence_runs_in_the_whole_pool_and_a_longer_one_fails_with_both_numbers() {
    let mut run = five_to_one(100 + 5 * 5);
    let fits = run.add(job(20..320, Standard, generate(1, 100, None)));
    let too_long = run.add(job(20..320, Standard, generate(1, 101, None)));
    run.finish();
    run.check(fits);
    let [Report::Failed(error)] = &run.results[&too_long][&0][..] else { panic!() };
    assert_eq!(error.message, "the request may come to 401 tokens; this KV pool holds 400");
    assert_eq!((run.engine.window_pages(), run.engine.load().preemptions), (None, 0));
}

#[test]
fn a_pool_with_fewer_pages_than_groups_is_refused() {
    let toy = Toy::new(Capacity { page_tokens: 4, pages: 5, slots: 1, step_tokens: 8 }, FIVE_TO_ONE);
    let error = Engine::new(toy, EngineConfig::default()).err().unwrap();
    assert!(
        error.0.starts_with("the KV pool has 5 pages, and the model needs one for each of its 6"),
        "{error}"
    );
}

#[test]
fn pages_behind_a_window_serve_a_shorter_prefix_until_they_are_evicted() {
    for (pages, shorter_hit) in [(1000, 100), (130, 0)] {
        let mut run = five_to_one(pages);
        assert_eq!(cached_tokens(&mut run, 20..321), 0);
        assert_eq!(cached_tokens(&mut run, 20..321), 300, "the last span is enough, in {pages} pages");
        let shorter = || (20..120).chain([500]);
        assert_eq!(cached_tokens(&mut run, shorter()), shorter_hit, "in {pages} pages");
        assert_eq!(cached_tokens(&mut run, shorter()), 100, "in {pages} pages");
    }
}

#[test]
fn choices_compute_their_prompt_once_and_copy_its_last_page_in_every_group() {
    let mut run = five_to_one(400);
    run.add(job(20..123, Standard, generate(4, 5, None)));
    run.finish_and_check();
    assert_eq!(run.computed_tokens(), 103 + 3 + 4 * 4);
    assert_eq!(run.engine.executor().transfers.len(), 3 * 6);
}

#[test]
fn a_chunk_that_borrows_the_rest_of_the_pool_preempts_nobody() {
    let config = EngineConfig { prefill_tokens: NonZeroUsize::new(56), ..EngineConfig::default() };
    // In one of these, the streams need new pages while the first chunk is on the device.
    for delay in 0..4 {
        let mut run = Run::with_groups(FIVE_TO_ONE, 250, 8, config.clone());
        let streams = run.add(job(20..40, Standard, generate(2, 40, None)));
        run.await_result(streams);
        (0..4 + delay).for_each(|_| run.step());
        run.add(job(100..700, Standard, generate(1, 1, None)));
        run.finish_and_check();
        assert_eq!(run.engine.load().preemptions, 0, "after {delay} steps");
    }
}

#[test]
fn sequences_that_outgrow_the_pool_together_are_preempted_and_end_the_same() {
    let mut run = five_to_one(130);
    for start in [20, 100, 200] {
        run.add(job(start..start + 10, Standard, generate(1, 250, None)));
    }
    run.finish_and_check();
    assert!(run.engine.load().preemptions > 0);
}

#[test]
fn a_draft_model_frees_the_pages_behind_its_own_windows() {
    // Without that, its 60 pages would hold 40 tokens.
    let config = EngineConfig { speculate: true, ..EngineConfig::default() };
    let mut run = Run::new(400, 16, config).with_draft_model(60, FIVE_TO_ONE);
    run.add(job(20..80, Standard, generate(1, 16, None)));
    run.finish_and_check();
    assert!(run.steps().len() <= 12, "{} steps", run.steps().len());
}

/// Computes two pages in two groups, then decodes a token with these tables.
fn decode_with(tables: [u32; 6]) {
    let mut toy = Toy::new(
        Capacity { page_tokens: 4, pages: 6, slots: 1, step_tokens: 8 },
        &[SLIDING, CacheKind::Full],
    );
    let step = |position: u32, tokens: u32, pages: &[u32]| Step {
        rows: vec![Row { position, inputs: 0..tokens, pages: 0..pages.len() as u32 / 2, block: 1 }],
        inputs: vec![Input::Token(TokenId(0)); tokens as usize],
        pages: pages.iter().copied().map(PageId).collect(),
        ..Step::default()
    };
    toy.forward(&step(0, 8, &[0, 1, 3, 4])).unwrap();
    toy.forward(&step(8, 1, &tables)).unwrap();
}

#[test]
#[should_panic = "another group's page"]
fn the_toy_catches_a_page_of_the_wrong_group() {
    decode_with([3, 1, 2, 3, 4, 5]);
}

#[test]
#[should_panic = "holds other positions"]
fn the_toy_catches_a_page_that_was_freed_too_soon() {
    decode_with([1, 1, 2, 3, 4, 5]);
}
