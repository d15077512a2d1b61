//! Block diffusion through real workers: against a plain PyTorch decoder, on a trained model, and in
//! the equivalence and hand-off suites.

use baton_core as core;
use baton_proto::v1::*;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::Value;
use tonic::Code;

use crate::caller::{ask, continue_ids};
use crate::equivalence::{Plain, Workers};
use crate::handoff::survive_every_loss;
use crate::process::{Server, fixture, pair, tiny, worker_command};

const MASK: u32 = 511;
const EOS: u32 = 2;

fn denoised(
    request: GenerateRequest,
    block_length: u32,
    steps: u32,
    remasking: Remasking,
) -> GenerateRequest {
    let block_length = Some(block_length);
    let denoising_steps = Some(steps);
    let diffusion = Diffusion { block_length, denoising_steps, remasking: remasking.into(), threshold: None };
    GenerateRequest { diffusion: Some(diffusion), logprobs: true, ..request }
}

/// All five strategies, on prompts that end before, on and after a block's edge, one with an EOS in
/// its last block. No case depends on a near-tie between two logits.
pub(crate) async fn match_the_plain_decoder(router: &Server) {
    let cases: Vec<Value> =
        serde_json::from_slice(&std::fs::read(fixture("expected/sdar.json")).unwrap()).unwrap();
    assert_eq!(cases.len(), 30);
    let check = async |case: &Value| {
        let number = |key: &str| case[key].as_f64().unwrap();
        let list = |key: &str| serde_json::from_value::<Vec<u32>>(case[key].clone()).unwrap();
        let remasking = format!("REMASKING_{}", case["remasking"].as_str().unwrap().to_uppercase());
        let mut request = denoised(
            continue_ids(list("prompt"), number("max_tokens") as u32),
            number("block_length") as u32,
            number("denoising_steps") as u32,
            Remasking::from_str_name(&remasking).unwrap(),
        );
        request.ignore_eos = case["ignore_eos"] == true;
        request.diffusion.as_mut().unwrap().threshold = Some(number("threshold") as f32);
        request.sampling = Some(Sampling {
            temperature: Some(number("temperature") as f32),
            top_k: Some(number("top_k") as u32),
            seed: Some(number("seed") as u64),
            ..Sampling::default()
        });
        let choice = router.complete(request).await.unwrap().choices.remove(0);
        assert_eq!(
            (&choice.token_ids, &choice.unmask_steps),
            (&list("tokens"), &list("unmask_steps")),
            "{case}"
        );
        for (got, wanted) in choice.logprobs.iter().zip(case["logprobs"].as_array().unwrap()) {
            assert!((f64::from(got.logprob) - wanted.as_f64().unwrap()).abs() < 0.06, "{got:?} in {case}");
        }
    };
    futures::future::join_all(cases.iter().map(check)).await;
}

#[tokio::test]
async fn tokens_and_steps_are_those_of_a_plain_decoder_on_any_rank_count() {
    for flags in [&[][..], &["--tensor-parallel=4"]] {
        let (router, _worker) = pair(&tiny("sdar"), flags).await;
        match_the_plain_decoder(&router).await;
        router.await_idle().await;
    }
}

#[tokio::test]
async fn a_trained_model_sorts_digits_in_fewer_passes_than_tokens() {
    let (router, _worker) = pair(&tiny("sdar-sort"), &[]).await;
    let mut random = StdRng::seed_from_u64(1);
    let mut solved = 0;
    let mut passes = 0;
    for _ in 0..50 {
        let mut digits: Vec<char> = (0..8).map(|_| random.random_range('0'..='9')).collect();
        let prompt = Some(format!("{}=", String::from_iter(&digits)));
        let sampling = Some(Sampling { temperature: Some(0.0), ..Sampling::default() });
        let mut call = router
            .open(GenerateRequest { prompt, sampling, max_tokens: Some(20), ..Default::default() })
            .await;
        call.finish().await;
        let Choice { text, token_ids, unmask_steps, finished, .. } = call.choices.remove(0);
        assert_eq!((finished.unwrap().reason(), token_ids.len()), (FinishReason::EndOfSequence, 9), "{text}");
        digits.sort_unstable();
        solved += usize::from(text == String::from_iter(digits));
        passes += unmask_steps.into_iter().max().unwrap();
    }
    assert!(solved >= 45 && passes < 225, "{solved} of 50 sorted, in {passes} passes for 450 tokens");
}

/// Every strategy and block length, from prompts that share prefixes.
pub(crate) fn jobs() -> Vec<core::JobSpec> {
    use core::Remasking::*;
    let job =
        |length: u32, choices: usize, max_tokens, (block_length, denoising_steps, remasking), temperature| {
            let mask_token = core::TokenId(MASK);
            let generation = core::Generation {
                choices: vec![Some(vec![]); choices],
                sampling: core::Sampling { seed: 5, temperature, top_p: 0.95, ..Default::default() },
                stopping: core::Stopping {
                    max_tokens: Some(max_tokens),
                    context_limit: 208,
                    ignore_eos: true,
                    ..Default::default()
                },
                logprobs: Some(2),
                diffusion: Some(core::Diffusion {
                    block_length,
                    denoising_steps,
                    remasking,
                    mask_token,
                    unmask_steps: vec![],
                }),
                ..Default::default()
            };
            core::JobSpec {
                prompt: (0..length).map(|at| core::TokenId(40 + at * at % 300)).collect(),
                media: Vec::new(),
                cache_root: core::PageHash::root("", ""),
                adapter: None,
                priority: core::Priority::Standard,
                task: core::Task::Generate(Box::new(generation)),
            }
        };
    vec![
        job(3, 2, 170, (4, 2, Static), 1.0),
        job(32, 1, 22, (4, 4, Dynamic(0.3)), 0.3),
        job(35, 1, 6, (4, 1, Sequential), 1.0),
        job(33, 1, 30, (8, 8, EntropyBounded(4.0)), 0.3),
        job(70, 2, 40, (16, 5, Random), 1.0),
        job(150, 1, 80, (4, 3, Sequential), 0.0),
        job(17, 1, 9, (1, 1, Static), 0.7),
    ]
}

pub(crate) async fn is_equivalent(workers: Workers<'_>) {
    assert_eq!(Plain::of_jobs(workers, jobs()).await.compare_in_brief(workers).await, Ok(()));
}

#[tokio::test]
async fn no_batch_chunk_cache_hit_preemption_or_replay_changes_a_bit() {
    for fixed in [&[][..], &["--tensor-parallel=2"]] {
        is_equivalent(&|flags: &[&str]| worker_command(&tiny("sdar"), &[fixed, flags].concat())).await;
    }
}

#[tokio::test]
async fn streams_are_the_same_through_kill_stop_term_drain_and_resume() {
    let request = GenerateRequest { n: Some(2), ..continue_ids(40..47, 2000) };
    survive_every_loss(&tiny("sdar"), &[], &[denoised(request, 4, 3, Remasking::LowConfidenceStatic)]).await;
}

#[tokio::test]
async fn a_stream_resumes_from_any_token_of_a_block() {
    let (router, _worker) = pair(&tiny("sdar"), &[]).await;
    let request = denoised(continue_ids(40..45, 14), 8, 3, Remasking::LowConfidenceStatic);
    let CompleteResponse { started, mut choices, .. } = router.complete(request.clone()).await.unwrap();
    let resume_token = started.unwrap().resume_token;
    let whole = choices.remove(0);
    let resume = async |token_ids: &[u32], unmask_steps: &[u32]| {
        let choices = vec![Received { token_ids: token_ids.into(), unmask_steps: unmask_steps.into() }];
        let resume = Some(Resume { resume_token: resume_token.clone(), choices });
        router.complete(GenerateRequest { resume, ..request.clone() }).await
    };
    for cut in 0..=whole.token_ids.len() {
        let rest =
            resume(&whole.token_ids[..cut], &whole.unmask_steps[..cut]).await.unwrap().choices.remove(0);
        assert_eq!(
            (&*rest.token_ids, &*rest.unmask_steps),
            (&whole.token_ids[cut..], &whole.unmask_steps[cut..])
        );
        assert_eq!(
            (&*rest.logprobs, &rest.finished),
            (&whole.logprobs[cut..], &whole.finished),
            "from {cut}"
        );
    }
    for (tokens, steps, words) in [
        (&[50, 51][..], &[][..], "2 tokens and 0 unmask_steps"),
        (&[50, 51], &[1, 0], "unmask_steps[1] is 0"),
        (&[50], &[u32::MAX], "unmask_steps[0] is 4294967295"),
        (&[MASK], &[1], "the mask token"),
    ] {
        let status = resume(tokens, steps).await.unwrap_err();
        assert!(status.code() == Code::InvalidArgument && status.message().contains(words), "{status}");
    }
}

#[tokio::test]
async fn a_block_is_committed_up_to_its_first_ending_and_never_holds_the_mask() {
    let (router, _worker) = pair(&tiny("sdar"), &[]).await;
    let run = async |bias: &[(u32, f32)], change: fn(&mut GenerateRequest)| {
        let mut request = denoised(continue_ids([40, 41, 42, 43, EOS], 10), 8, 1, Remasking::Sequential);
        request.sampling.as_mut().unwrap().logit_bias = bias.iter().copied().collect();
        change(&mut request);
        let choice = router.complete(request).await.unwrap().choices.remove(0);
        (choice.token_ids, choice.finished.unwrap().reason())
    };
    assert_eq!(
        run(&[(MASK, 100.0), (70, 50.0)], |r| r.ignore_eos = false).await,
        (vec![70; 10], FinishReason::MaxTokens)
    );
    assert_eq!(run(&[(EOS, 50.0)], |r| r.ignore_eos = false).await, (vec![EOS], FinishReason::EndOfSequence));
    assert_eq!(run(&[(70, 50.0)], |r| r.stop_token_ids = vec![70]).await, (vec![70], FinishReason::Stop));
    // Token 70 is "d".
    assert_eq!(
        run(&[(70, 50.0)], |r| r.stop = vec!["ddddd".into()]).await,
        (vec![70; 5], FinishReason::Stop)
    );
    // Tokens 507 and 508 are the think tags, whose order nothing can enforce within a block.
    let (tags, _) = run(&[(507, 50.0), (508, 50.0)], |r| r.max_tokens = Some(40)).await;
    assert!(tags.len() == 40 && tags.windows(3).any(|three| three == [507, 508, 507]), "{tags:?}");
    let to_the_end = |r: &mut GenerateRequest| (r.prompt_token_ids, r.max_tokens) = (vec![70; 4093], None);
    assert_eq!(run(&[(70, 50.0)], to_the_end).await, (vec![70; 3], FinishReason::ContextFull));
}

#[tokio::test]
async fn a_setting_that_cannot_apply_is_refused_by_name() {
    let (router, _worker) = pair(&tiny("sdar"), &[]).await;
    fn sampling(request: &mut GenerateRequest) -> &mut Sampling {
        request.sampling.get_or_insert_default()
    }
    fn diffusion(request: &mut GenerateRequest) -> &mut Diffusion {
        request.diffusion.get_or_insert_default()
    }
    fn chat(request: &mut GenerateRequest) -> &mut ChatOptions {
        let tools = vec![Tool { name: "f".into(), ..Tool::default() }];
        request.chat.insert(ChatOptions { tools, ..ChatOptions::default() })
    }
    type Change = fn(&mut GenerateRequest);
    let changes: [(Change, &str); _] = [
        (
            |r| r.constraint = Some(Constraint { kind: Some(constraint::Kind::Regex("a".into())) }),
            "constraint is set",
        ),
        (|r| r.min_tokens = 1, "min_tokens is set"),
        (|r| chat(r).set_tool_choice(ToolChoice::Required), "chat.tool_choice is set"),
        (|r| chat(r).tool_name = "f".into(), "chat.tool_name is set"),
        (|r| chat(r).thinking_budget = Some(9), "chat.thinking_budget is set"),
        (|r| sampling(r).repetition_penalty = Some(1.1), "repetition_penalty is set"),
        (|r| sampling(r).frequency_penalty = Some(0.1), "frequency_penalty is set"),
        (|r| sampling(r).presence_penalty = Some(0.1), "presence_penalty is set"),
        (|r| sampling(r).lz_penalty = Some(0.1), "lz_penalty is set"),
        (|r| sampling(r).dry = Some(Dry { multiplier: 1.0, ..Dry::default() }), "dry is set"),
        (|r| sampling(r).adaptive = true, "adaptive is set"),
        (|r| diffusion(r).block_length = Some(0), "block_length is 0"),
        (|r| diffusion(r).block_length = Some(32), "block_length is 32"),
        (|r| diffusion(r).denoising_steps = Some(0), "denoising_steps is 0"),
        (|r| diffusion(r).threshold = Some(f32::NAN), "threshold is NaN"),
        (|r| diffusion(r).remasking = 9, "remasking is 9"),
    ];
    for (change, words) in changes {
        let mut request = ask("Hi", 4);
        change(&mut request);
        let status = router.complete(request).await.unwrap_err();
        assert!(status.code() == Code::InvalidArgument && status.message().contains(words), "{status}");
    }
    let mut inference = router.inference().await;
    let score =
        inference.score(ScoreRequest { prompt: Some("Hi".into()), ..Default::default() }).await.unwrap_err();
    let embed =
        inference.embed(EmbedRequest { inputs: vec!["Hi".into()], ..Default::default() }).await.unwrap_err();
    assert!([score, embed].iter().all(|status| status.message().contains("block-diffusion model")));
    let mut with_tools = GenerateRequest { ignore_eos: true, ..ask("Hi", 4) };
    chat(&mut with_tools);
    assert_eq!(router.complete(with_tools).await.unwrap().choices[0].unmask_steps.len(), 4);
}
