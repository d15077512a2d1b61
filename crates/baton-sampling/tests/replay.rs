use baton_core::{Constraint, Dry, Generation, Reason, TokenId, ToolChoice};
use baton_sampling::ChoiceState;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use crate::support::{EOS, FAMILIES, Request, VOCAB_SIZE, allowed, ids, prepare, running};

/// A request with a random half of the features turned on.
fn random_request(rng: &mut StdRng) -> Request {
    let features: [fn(&mut Generation); _] = [
        |job| (job.sampling.repetition_penalty, job.sampling.frequency_penalty) = (1.2, 0.3),
        |job| {
            (job.sampling.lz_penalty, job.sampling.dry) =
                (0.4, Some(Dry { multiplier: 1.0, allowed_length: 1, ..Dry::default() }))
        },
        |job| (job.sampling.adaptive, job.sampling.logit_bias) = (true, vec![(EOS, 3.0)]),
        |job| (job.stopping.min_tokens, job.stopping.tokens) = (12, ids([4, 20])),
        |job| job.stopping.strings = vec!["]".into(), "e\"".into()],
        |job| job.stopping.ignore_eos = true,
        |job| job.keep_special_tokens = true,
        |job| job.reasoning_open = true,
        |job| job.thinking_budget = Some(2),
    ];
    let mut request =
        Request::new(FAMILIES.choose(rng).unwrap()).with(|job| job.stopping.max_tokens = Some(48));
    features.iter().filter(|_| rng.random()).for_each(|feature| feature(&mut request.generation));
    match rng.random_range(0..4) {
        0 => request.with(|job| job.constraint = Some(Constraint::JsonSchema("{}".into()))),
        1 => request.with_tools(ToolChoice::Required, &[("f", ""), ("g", "")]),
        2 => request.with_tools(ToolChoice::Auto, &[("f", "")]),
        _ => request,
    }
}

#[test]
fn a_choice_resumed_anywhere_draws_and_ends_the_same() {
    for seed in 0..100 {
        let mut rng = StdRng::seed_from_u64(seed);
        let request = random_request(&mut rng);
        let model_rules = request.model_rules();
        let job = request.job();
        let plan = model_rules.plan(&job).unwrap();
        let walk = request.walk(running(plan.start(0, &[])).as_mut(), seed);
        assert!(
            !request.generation.stopping.strings.iter().any(|stop| walk.output.text.contains(stop))
                || request.generation.stopping.min_tokens > 0
        );

        for cut in [(); 4].map(|()| rng.random_range(0..walk.tokens.len())) {
            let mut rules = running(plan.start(0, &walk.tokens[..cut]));
            let draws = [prepare(rules.as_mut()), prepare(rules.as_mut())];
            assert!(draws.iter().all(|draw| *draw == walk.draws[cut]), "seed {seed}, cut {cut}");
        }
        assert!(
            matches!(plan.start(0, &walk.tokens), Ok(ChoiceState::Ended(ending)) if ending == walk.ending)
        );
        let too_many = plan.start(0, &[&walk.tokens[..], &[TokenId(30)]].concat());
        assert_eq!(too_many.err().unwrap().reason, Reason::ResumeMismatch);
    }
}

#[test]
fn replay_refuses_the_tokens_that_a_draw_masks() {
    for seed in 100..160 {
        let mut rng = StdRng::seed_from_u64(seed);
        let request = random_request(&mut rng);
        let model_rules = request.model_rules();
        let job = request.job();
        let plan = model_rules.plan(&job).unwrap();
        let walk = request.walk(running(plan.start(0, &[])).as_mut(), seed);
        let cut = rng.random_range(0..walk.tokens.len());
        let allowed = allowed(&walk.draws[cut]);
        let tags = ["<think>", "</think>", "<tool_call>"].map(|tag| request.tokens(tag)[0]);
        let others = [20, u32::MAX, rng.random_range(0..VOCAB_SIZE), rng.random_range(0..VOCAB_SIZE)];
        for token in ids((0..7).chain(others)).into_iter().chain(tags) {
            let refusal =
                plan.start(0, &[&walk.tokens[..cut], &[token]].concat()).err().map(|error| error.reason);
            let expected = (!allowed.contains(&token)).then_some(Reason::ResumeMismatch);
            assert_eq!(refusal, expected, "seed {seed}, token {token} at {cut}");
        }
    }
}
