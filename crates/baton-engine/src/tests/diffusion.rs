//! Block diffusion on the toy model, against a decoder with no cache and no batch.

use super::toy::{MASK, State};
use super::*;

/// A generation of `prompt` whose choices start from the first `given` tokens of their output.
pub(super) fn denoise(
    prompt: Vec<u32>,
    priority: Priority,
    mut task: Task,
    diffusion: Diffusion,
    given: usize,
    adapter: Option<u8>,
) -> Job {
    let Task::Generate(generation) = &mut task else { panic!() };
    let tokens: Vec<_> = prompt.iter().copied().map(TokenId).collect();
    let mut unmask_steps = Vec::new();
    for choice in 0..generation.choices.len() {
        let reports = decode(&tokens, generation, &diffusion, choice as u32, adapter.map(digest));
        let received = reports[..given.min(reports.len() - 1)].iter().map(|report| match report {
            Report::Token { drawn, unmask_step, .. } => (drawn.token, unmask_step.unwrap()),
            _ => panic!(),
        });
        let (tokens, steps) = received.unzip();
        generation.choices[choice] = Some(tokens);
        unmask_steps.push(steps);
    }
    generation.diffusion = Some(Diffusion { unmask_steps, ..diffusion });
    adapted(job(prompt, priority, task), adapter)
}

pub(super) fn blocks_of(block_length: u32, denoising_steps: u32, remasking: Remasking) -> Diffusion {
    Diffusion { block_length, denoising_steps, remasking, mask_token: MASK, unmask_steps: vec![] }
}

/// The choice's whole output, whatever it is given.
pub(super) fn decode(
    prompt: &[TokenId],
    generation: &Generation,
    settings: &Diffusion,
    choice: u32,
    adapter: Option<AdapterDigest>,
) -> Vec<Report> {
    let block = settings.block_length as usize;
    let steps = settings.denoising_steps as usize;
    let fresh = Generation { choices: vec![Some(vec![]); choice as usize + 1], ..generation.clone() };
    let mut rules = ToyRules::new(&fresh, choice, prompt.len());
    let mut tokens = prompt.to_vec();
    let mut states = Vec::new();
    let mut reports = Vec::new();
    let mut passes = 0;
    loop {
        let known = tokens.len();
        let start = tokens.len() / block * block;
        tokens.resize(start + block, MASK);
        let mut revealed = BTreeMap::new();
        for pass in 0.. {
            toy::plain_blocks(&mut states, &tokens, block, adapter);
            let states: Vec<State> = states.split_off(start);
            let noise =
                |at: usize| NoiseKey::new(generation.sampling.seed, choice, at as u32).in_pass(pass as u32);
            let draw = |at: usize| {
                states[at - start].draw(&Draw { noise: noise(at), certainty: true, ..Draw::default() })
            };
            let masked = (known..start + block).filter(|&at| tokens[at] == MASK);
            let mut masks: Vec<_> = masked.map(|at| (at, draw(at).unwrap())).collect();
            if masks.is_empty() {
                break;
            }
            let order = |(at, drawn): &(usize, Drawn)| match settings.remasking {
                Remasking::Sequential => *at as f32,
                Remasking::Random => noise(*at).uniform(MASK),
                Remasking::EntropyBounded(_) => drawn.certainty.unwrap().entropy,
                Remasking::Static | Remasking::Dynamic(_) => -drawn.certainty.unwrap().confidence,
            };
            masks.sort_by(|a, b| order(a).total_cmp(&order(b)));
            let quota = block / steps + usize::from(pass < block % steps);
            let mut entropy = 0.0;
            passes += 1;
            for (rank, (at, mut drawn)) in masks.into_iter().enumerate() {
                let certainty = drawn.certainty.take().unwrap();
                entropy += certainty.entropy;
                let reveals = match settings.remasking {
                    Remasking::EntropyBounded(bound) => rank == 0 || entropy < bound,
                    Remasking::Dynamic(bar) => rank < quota || certainty.confidence > bar,
                    _ => rank < quota,
                };
                if reveals {
                    tokens[at] = drawn.token;
                    revealed.insert(at, (drawn, passes));
                }
            }
        }
        for (drawn, step) in revealed.into_values() {
            let ending = rules.accept(drawn.token).unwrap();
            reports.push(Report::Token { choice, drawn, ending, unmask_step: Some(step) });
            if ending.is_some() {
                return reports;
            }
        }
    }
}

fn plain_job(prompt: std::ops::Range<u32>, max_tokens: u32, diffusion: Diffusion) -> Job {
    let prompt = prompt.map(|token| token % toy::VOCAB).collect();
    denoise(prompt, Priority::Standard, generate(1, max_tokens, None), diffusion, 0, None)
}

#[test]
fn a_saving_pass_shares_its_row_with_the_next_blocks_first_pass() {
    let mut run = Run::new(20, 8, EngineConfig::default());
    run.add(plain_job(0..6, 6, blocks_of(4, 2, Remasking::Static)));
    run.finish_and_check();
    let shape = |step: &Step| (step.rows[0].position, step.inputs.len(), step.outputs.len());
    assert_eq!(run.steps().iter().map(shape).collect::<Vec<_>>(), [(0, 8, 2), (4, 8, 4), (8, 4, 2)]);
    assert_eq!(run.index.len(), 2, "the last block had no saving pass, so its page is not shared");
}

#[test]
fn passes_of_different_requests_share_steps_and_take_turns_at_the_outputs() {
    let mut run = Run::new(40, 8, EngineConfig::default());
    for family in 0..4 {
        run.add(plain_job(family..family + 4, 16, blocks_of(4, 1, Remasking::Static)));
    }
    run.step();
    run.step();
    assert_eq!(run.results.len(), 4);
    run.finish_and_check();
    assert_eq!(run.steps().len(), 8);
}

#[test]
fn pages_are_shared_only_under_one_block_length() {
    let mut run = Run::new(40, 8, EngineConfig::default());
    for block_length in [4, 2, 4] {
        run.add(plain_job(0..12, 3, blocks_of(block_length, 2, Remasking::Sequential)));
        run.finish_and_check();
    }
    assert_eq!(run.cached_tokens.values().copied().collect::<Vec<_>>(), [0, 0, 12]);
}

#[test]
fn given_tokens_stand_even_where_this_worker_would_draw_others() {
    let mut spec = plain_job(0..4, 8, blocks_of(4, 4, Remasking::Sequential)).into_spec();
    let Task::Generate(generation) = &mut spec.task else { panic!() };
    let foreign = vec![TokenId(100), TokenId(101)];
    generation.choices = vec![Some(foreign.clone())];
    generation.diffusion.as_mut().unwrap().unmask_steps = vec![vec![1, 2]];
    let mut run = Run::new(20, 8, EngineConfig::default());
    run.add(job(0..4, Priority::Standard, spec.task));
    run.finish();
    assert_eq!(run.results[&0][&0].len(), 6);
    assert_eq!(run.steps()[2].inputs[..2], foreign.into_iter().map(Input::Token).collect::<Vec<_>>());
}

#[test]
fn a_block_that_does_not_fit_the_worker_is_refused() {
    for (slots, block_length) in [(2, 4), (8, 8)] {
        let mut run = Run::new(20, slots, EngineConfig::default());
        run.add(plain_job(0..4, 8, blocks_of(block_length, 1, Remasking::Static)));
        run.finish();
        assert!(
            matches!(&run.results[&0][&0][..], [Report::Failed(error)] if error.message.contains("block_length"))
        );
    }
}
