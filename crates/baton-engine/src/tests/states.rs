//! Models with a recurrent state.

use std::num::NonZeroUsize;

use baton_core::Priority::*;

use super::*;

/// So a snapshot is spaced every 20 pages, which are 80 tokens.
pub(super) const STATE_PAGES: u32 = 10;
pub(super) const HYBRID: &[CacheKind] = &[CacheKind::Full, CacheKind::State { pages: STATE_PAGES as usize }];

fn hybrid(pages: u32) -> Run {
    Run::with_groups(HYBRID, pages, 8, EngineConfig::default())
}

fn speculating() -> EngineConfig {
    EngineConfig { speculate: true, ..EngineConfig::default() }
}

/// The tokens of a job's first choice so far.
pub(super) fn reply_of(run: &Run, id: u64) -> Vec<u32> {
    let token =
        |report: &Report| if let Report::Token { drawn, .. } = report { drawn.token.0 } else { panic!() };
    run.results[&id][&0].iter().map(token).collect()
}

/// Runs a job alone, and returns how many tokens of its prompt were cached.
fn run_alone(run: &mut Run, prompt: impl IntoIterator<Item = u32>, task: Task) -> u32 {
    let id = run.add(job(prompt, Standard, task));
    run.finish();
    run.check(id);
    run.cached_tokens[&id]
}

fn cached_tokens(run: &mut Run, prompt: impl IntoIterator<Item = u32>) -> u32 {
    run_alone(run, prompt, generate(1, 1, None))
}

/// After how many tokens of `text` a router would know of a snapshot.
fn snapshots(run: &Run, text: impl IntoIterator<Item = u32>) -> Vec<usize> {
    let tokens: Vec<_> = text.into_iter().map(TokenId).collect();
    let mask = run.engine.paging().groups()[1].report_mask.unwrap();
    let ends = (4..).step_by(4).zip(PageHash::root("", "").chain(&tokens, 4));
    ends.filter(|(_, hash)| run.index.contains(&(hash.short() ^ mask))).map(|(end, _)| end).collect()
}

#[test]
fn a_decoding_sequence_holds_one_state_and_writes_one_in_each_step() {
    let mut run =
        Run::with_groups(HYBRID, 1000, 1, EngineConfig { step_ahead: false, ..EngineConfig::default() });
    let id = run.add(job(20..30, Standard, generate(1, 60, None)));
    while run.tokens(id) < 50 {
        run.step();
    }
    // With 59 positions computed. The cache has the prompt's two snapshots and the reply's last.
    let load = run.engine.load();
    assert_eq!((load.used_pages, load.cached_pages), (15 + STATE_PAGES, 3 * STATE_PAGES));
    assert!(run.steps()[1..].iter().all(|step| step.state_writes.len() == 1));
    run.finish_and_check();
}

#[test]
fn snapshots_lie_at_the_spacing_and_at_the_ends_of_prompt_and_reply_and_take_no_steps() {
    let config = EngineConfig { prefill_tokens: NonZeroUsize::new(64), ..EngineConfig::default() };
    let mut run = Run::with_groups(HYBRID, 1000, 8, config);
    run_alone(&mut run, 20..210, generate(1, 70, None));
    assert_eq!(snapshots(&run, (20..210).chain(reply_of(&run, 0))), [80, 160, 184, 188, 240, 256]);
    assert_eq!((run.steps().len(), run.computed_tokens()), (3 + 69, 190 + 69));
}

#[test]
fn a_second_turn_computes_at_most_two_pages_before_its_first_new_or_changed_token() {
    for (config, length) in [EngineConfig::default(), speculating()]
        .iter()
        .flat_map(|config| (40..44).map(move |length| (config, length)))
    {
        let mut run = Run::with_groups(HYBRID, 1000, 8, config.clone());
        run_alone(&mut run, 20..20 + length, generate(1, 30, None));
        let first_turn: Vec<u32> = (20..20 + length).chain(reply_of(&run, 0)).collect();
        let last_of_prompt = (length - 1) / 4 * 4;
        // All of the first turn, a template that drops the reply, and two that rewrite the prompt's end.
        let cases = [
            (length + 30, (length + 29) / 4 * 4),
            (length - 1, last_of_prompt),
            (last_of_prompt - 1, last_of_prompt - 4),
            (length - 5, last_of_prompt - 4),
        ];
        for (new, (kept, cached)) in (500..).zip(cases) {
            let second_turn = first_turn[..kept as usize].iter().copied().chain([new; 20]);
            assert_eq!(cached_tokens(&mut run, second_turn), cached, "{kept} of {length}");
            assert!(kept - cached <= 2 * 4);
        }
        assert_eq!(cached_tokens(&mut run, 20..20 + length), last_of_prompt, "the same prompt again");
    }
}

#[test]
fn requests_that_share_a_system_prompt_compute_it_once_together_and_twice_one_after_another() {
    let prompt = |user: u32| (20..70).chain(100 * user..100 * user + 20);
    let mut apart = hybrid(1000);
    assert_eq!([1, 2, 3, 4].map(|user| cached_tokens(&mut apart, prompt(user))), [0, 0, 48, 48]);

    for (steps_between, cached) in [(0, [0, 48, 48, 48]), (1, [0, 0, 48, 48])] {
        let config = EngineConfig { prefill_tokens: NonZeroUsize::new(64), ..EngineConfig::default() };
        let mut run = Run::with_groups(HYBRID, 1000, 8, config);
        let ids = [1, 2, 3, 4].map(|user| {
            let id = run.add(job(prompt(user), Standard, generate(1, 1, None)));
            (0..steps_between).for_each(|_| run.step());
            id
        });
        run.finish_and_check();
        assert_eq!(ids.map(|id| run.cached_tokens[&id]), cached);
        assert_eq!(run.computed_tokens(), 4 * 70 - cached.iter().sum::<u32>() as usize);
    }
}

#[test]
fn choices_fork_the_state_at_the_end_of_their_prompt() {
    for length in [103, 3] {
        let mut run = hybrid(400);
        run_alone(&mut run, 20..20 + length, generate(4, 5, None));
        assert_eq!(run.computed_tokens(), length as usize + 3 + 4 * 4);
        assert_eq!(run.engine.executor().transfers.len(), 3, "only the page of KV is copied");
    }
}

#[test]
fn a_score_goes_on_from_its_last_window_and_an_embedding_leaves_no_snapshot_of_its_end() {
    let mut run = hybrid(1000);
    let score = |first_position| Task::Score(Scoring { first_position, ..Scoring::default() });
    assert_eq!(run_alone(&mut run, 20..50, score(1)), 0);
    assert_eq!(run_alone(&mut run, 20..80, score(31)), 28);
    assert_eq!(run_alone(&mut run, 20..90, Task::Embed(Pooling::Last)), 56);
    assert_eq!(run_alone(&mut run, 20..90, Task::Embed(Pooling::Mean)), 0);
    assert_eq!(snapshots(&run, 20..90), [24, 28, 52, 56, 60]);
}

#[test]
fn a_snapshot_is_evicted_whole_and_its_prefix_is_then_no_hit() {
    let mut run = hybrid(53);
    cached_tokens(&mut run, 20..41);
    assert_eq!(snapshots(&run, 20..41), [16, 20]);
    // Its 19 pages of KV and its state need one page more than is blank.
    run.add(job(100..176, Standard, Task::Embed(Pooling::Mean)));
    assert_eq!(run.engine.load().cached_pages, 5 + STATE_PAGES);
    run.finish_and_check();
    run.check_predicted_hits();
    assert_eq!(snapshots(&run, 20..41), [20]);
    assert_eq!(cached_tokens(&mut run, (20..37).chain([500])), 0);
}

#[test]
fn the_longest_sequence_runs_in_the_smallest_pool_and_a_pool_without_room_for_states_is_refused() {
    let mut run = Run::with_groups(HYBRID, 25 + 2 * STATE_PAGES, 8, speculating());
    for _ in 0..2 {
        run.add(job(20..60, Standard, generate(2, 60, None)));
    }
    let too_long = run.add(job(20..60, Standard, generate(1, 61, None)));
    run.finish();
    (0..too_long).for_each(|id| run.check(id));
    let [Report::Failed(error)] = &run.results[&too_long][&0][..] else { panic!() };
    assert_eq!(error.message, "the request may come to 101 tokens; this KV pool holds 100");

    let toy = Toy::new(Capacity { page_tokens: 4, pages: 2 * STATE_PAGES, slots: 1, step_tokens: 8 }, HYBRID);
    assert_eq!(
        Engine::new(toy, EngineConfig::default()).err().unwrap().0,
        "the KV pool has 20 pages, and the model needs one for each of its 1 cache groups and 20 for a sequence's \
         recurrent state; raise kv-tokens"
    );
}

#[test]
fn states_are_admitted_and_preempted_with_the_pages() {
    // Each takes a state and 3 pages, and may grow by 4. One more state is left for snapshots.
    let mut run = hybrid(3 * (STATE_PAGES + 3 + 4) + STATE_PAGES);
    for start in [20, 40, 60, 80] {
        run.add(job(start..start + 10, Batch, generate(1, 100, None)));
    }
    assert_eq!((run.engine.load().running(), run.engine.load().used_pages), (3, 3 * (STATE_PAGES + 3)));
    let urgent = run.add(job(100..160, Interactive, generate(1, 1, None)));
    assert_eq!(run.engine.load().preemptions, 1);
    assert!(run.await_result(urgent) < 10);
    run.finish_and_check();
}

/// A sequence's rows after its prompt: those that start before the end of the one before fed a draft that was wrong.
fn rows_after_a_wrong_draft(run: &Run) -> usize {
    let rows: Vec<&Row> = run.steps().iter().flat_map(|step| &step.rows).collect();
    rows.windows(2).filter(|pair| pair[1].position < pair[0].position + pair[0].inputs.len() as u32).count()
}

#[test]
fn drafts_save_steps_and_wrong_ones_leave_no_trace_in_any_snapshot() {
    let prompt = || (0..40).map(|at| at % toy::VOCAB);
    // The smaller pool ends with no room for the state after the last draft.
    for pages in [1000, 60 + 2 * STATE_PAGES] {
        let mut run = Run::with_groups(HYBRID, pages, 16, speculating());
        run_alone(&mut run, prompt(), generate(1, 198, None));
        assert!(
            run.steps().len() < 120 && rows_after_a_wrong_draft(&run) > 10,
            "{} steps",
            run.steps().len()
        );
        let second_turn: Vec<u32> = prompt().chain(reply_of(&run, 0)).collect();
        assert_eq!(cached_tokens(&mut run, second_turn), 236);
    }
}

#[test]
fn an_over_run_leaves_no_snapshot_and_does_not_cost_the_one_before() {
    let mut free = hybrid(1000);
    run_alone(&mut free, 20..30, generate(1, 12, None));
    let reply = reply_of(&free, 0);
    // This token is the 16th, so the row that takes it in ends a page.
    assert!(!reply[..5].contains(&reply[5]));
    let mut run = hybrid(1000);
    run_alone(&mut run, 20..30, generate(1, 12, Some(reply[5])));
    assert_eq!(run.computed_tokens(), 16);
    assert_eq!(snapshots(&run, (20..30).chain(reply)), [4, 8, 12]);
}

#[test]
fn a_late_mask_in_the_middle_of_drafts_leaves_no_trace() {
    let mut run = Run::with_groups(HYBRID, 1000, 16, speculating()).with_masks(HeldMasks::seeded(1, 2));
    run_alone(&mut run, (0..40).map(|at| at % toy::VOCAB), guided(generate(1, 100, None), 0));
    let kept = run.engine.executor().transfers.iter();
    assert!(kept.filter(|transfer| matches!(transfer, Transfer::KeepLogits { output: 1.., .. })).count() > 3);
}

#[test]
fn a_draft_model_with_a_state_guesses_as_well_as_one_without() {
    let steps = |kinds: &[CacheKind]| {
        let mut run = Run::with_groups(kinds, 400, 16, speculating()).with_draft_model(100, kinds);
        run_alone(&mut run, 20..80, generate(1, 100, None));
        run.steps().len()
    };
    // The draft model is the model itself, so most guesses are right. The toy panics at a stale state.
    let (dense, hybrid) = (steps(DENSE), steps(HYBRID));
    assert!(dense < 36 && hybrid < 36, "{dense} and {hybrid} steps");
}

/// Computes 4 tokens into two states of 2 pages, one after the third token, and then decodes from these pages.
fn decode_from(state: [u32; 2]) {
    let kinds = [CacheKind::Full, CacheKind::State { pages: 2 }];
    let mut toy = Toy::new(Capacity { page_tokens: 4, pages: 6, slots: 1, step_tokens: 8 }, &kinds);
    let step = |position: u32, tokens: u32, state_pages: &[u32]| Step {
        rows: vec![Row { position, inputs: 0..tokens, pages: 0..(position + tokens).div_ceil(4), block: 1 }],
        inputs: vec![Input::Token(TokenId(0)); tokens as usize],
        pages: vec![PageId(4), PageId(5)],
        states: vec![RowState { read: (position > 0).then_some(0), writes: 0..tokens / 2 }],
        state_writes: vec![StateWrite { tokens: 3, state: 0 }, StateWrite { tokens: 4, state: 2 }],
        state_pages: state_pages.iter().copied().map(PageId).collect(),
        ..Step::default()
    };
    toy.forward(&step(0, 4, &[0, 1, 2, 3])).unwrap();
    toy.forward(&step(4, 1, &state)).unwrap();
}

#[test]
#[should_panic = "a stale state"]
fn the_toy_catches_a_state_with_one_stale_page() {
    decode_from([2, 1]);
}

#[test]
#[should_panic = "not this part of a state"]
fn the_toy_catches_a_state_whose_pages_are_out_of_order() {
    decode_from([3, 2]);
}
