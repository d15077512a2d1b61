use std::collections::BTreeMap;

use baton_core::{Draw, Job, JobSpec, NoiseKey, Scoring, Task, TokenId};

use crate::support::{EOS, Request};

fn rollout(family: &str, temperature: f32) -> Request {
    Request::new(family).with(|generation| {
        (generation.logprobs, generation.processed_logprobs) = (Some(0), true);
        let sampling = &mut generation.sampling;
        (sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p) = (temperature, 40, 0.9, 0.01);
    })
}

fn score_draws(request: &Request, tokens: Vec<TokenId>, first_position: usize) -> BTreeMap<usize, Draw> {
    let processed = Some(request.generation.sampling.filters());
    let task =
        Task::Score(Scoring { first_position: first_position as u32, processed, ..Scoring::default() });
    let job = Job::new(JobSpec { prompt: tokens, task, ..JobSpec::clone(&request.job()) }, &request.card);
    request.model_rules().score_draws(&job.unwrap()).unwrap()
}

#[test]
fn a_score_has_the_draws_of_the_rollout_from_its_start_its_middle_or_an_earlier_turn() {
    for (family, temperature, output, distinct) in [
        ("qwen", 0.7, "<think>a b</think>c d", 3),
        ("llama3", 1e-6, "a b c d", 1),
        ("harmony", 1.0, "<|channel|>analysis<|message|>a b<|end|>", 3),
    ] {
        let request = rollout(family, temperature);
        let output = request.tokens(output);
        let earlier_turn = [&output[..], &[EOS]].concat();
        let prompt = request.prompt.len();
        let whole = [&request.prompt[..], &output].concat();
        assert_eq!(score_draws(&request, whole.clone(), prompt).len(), distinct, "{family}");

        let check = |draws: BTreeMap<usize, Draw>, start: usize, first: usize| {
            for place in first..=output.len() {
                let expected = Draw { noise: NoiseKey::default(), ..request.draw(&output[..place]) };
                assert!(expected.processed_logprobs && expected.edits.first_masked.is_some());
                let found = draws.range(..=start + place).next_back().unwrap().1;
                assert_eq!(*found, expected, "{family}, at {place} from {first}");
            }
        };
        for first in [0, output.len() - 2] {
            check(score_draws(&request, whole.clone(), prompt + first), prompt, first);
        }
        let two_turns = [&earlier_turn[..], &whole].concat();
        check(score_draws(&request, two_turns, 1), earlier_turn.len() + prompt, 0);
    }
}
