//! Calls that are at several limits at once. Every field is within its own limit.

use baton_proto::v1::inference_client::InferenceClient;
use baton_proto::v1::session_request::Action;
use baton_proto::v1::session_response::Outcome;
use baton_proto::v1::*;
use futures::{TryStreamExt, future, stream};
use rand::prelude::*;
use tonic::transport::Channel;
use tonic::{Code, Status};

/// The ids that every tiny model has, and the context that every one holds.
const VOCABULARY: u32 = 448;
const CONTEXT: usize = 512;
const MAX_TOKENS: u32 = 4;

fn longest_strings(random: &mut StdRng) -> Vec<String> {
    (0..64).map(|index| format!("{index:a<1020}{:04}", random.random_range(0..10_000))).collect()
}

fn longest_prompt(random: &mut StdRng) -> Vec<u32> {
    (0..CONTEXT - MAX_TOKENS as usize).map(|_| random.random_range(10..VOCABULARY)).collect()
}

fn most_tools() -> Vec<Tool> {
    let schema = r#"{"type": "object", "properties": {"a": {"type": "integer"}}}"#;
    (0..512)
        .map(|index| Tool {
            name: format!("{index:f<250}{index}"),
            parameters: schema.into(),
            ..Tool::default()
        })
        .collect()
}

/// Each setting is at its limit or unset, with even odds.
fn generation(random: &mut StdRng) -> GenerateRequest {
    let mut sampling = Sampling { seed: Some(random.random()), ..Sampling::default() };
    let mut request = GenerateRequest { max_tokens: Some(MAX_TOKENS), ..GenerateRequest::default() };
    request.prompt_token_ids = if random.random() { longest_prompt(random) } else { vec![10] };
    request.n = random.random_bool(0.5).then_some(128);
    request.top_logprobs = if random.random() { 20 } else { 0 };
    if random.random() {
        request.stop = longest_strings(random);
    }
    if random.random() {
        request.stop_token_ids = vec![5; 1024];
    }
    if random.random() {
        request.tenant = "t".repeat(256);
        request.cache_salt = "s".repeat(256);
        request.request_id = "r".repeat(256);
    }
    if random.random() {
        sampling.logit_bias = (0..VOCABULARY).map(|token| (token, random.random())).collect();
    }
    if random.random() {
        sampling.dry =
            Some(Dry { multiplier: 1.0, sequence_breakers: longest_strings(random), ..Dry::default() });
    }
    if random.random() {
        let tool_choice = *[ToolChoice::Unspecified, ToolChoice::Required].choose(random).unwrap();
        request.chat = Some(ChatOptions {
            tools: most_tools(),
            tool_choice: tool_choice.into(),
            ..ChatOptions::default()
        });
    } else if random.random() {
        let regex = constraint::Kind::Regex("[a-z ]*[a-m][a-z ]{24}".into());
        request.constraint = Some(Constraint { kind: Some(regex) });
    }
    GenerateRequest { sampling: Some(sampling), ..request }
}

/// Makes one call that is drawn from `seed`, and reads its reply.
async fn call(channel: Channel, seed: u64) -> Result<(), Status> {
    let random = &mut StdRng::seed_from_u64(seed);
    let mut client = InferenceClient::new(channel).max_decoding_message_size(usize::MAX);
    match seed % 8 {
        0..3 => {
            client.generate(generation(random)).await?.into_inner().try_for_each(|_| future::ok(())).await
        }
        3 => client.complete(GenerateRequest { best_of: Some(128), ..generation(random) }).await.map(drop),
        4 => {
            let start = |id: u32| SessionRequest {
                id: id.to_string(),
                action: Some(Action::Generate(generation(random))),
            };
            let responses =
                client.session(stream::iter(Vec::from_iter((0..2).map(start)))).await?.into_inner();
            let check = |response: SessionResponse| match response.outcome {
                Some(Outcome::Error(error)) => future::err(Status::new(error.code.into(), error.message)),
                _ => future::ok(()),
            };
            responses.try_for_each(check).await
        }
        5 => {
            let prompt_token_ids = longest_prompt(random);
            let request = ScoreRequest {
                prompt_token_ids,
                top_logprobs: 20,
                raw_logits: true,
                ..ScoreRequest::default()
            };
            client.score(request).await?.into_inner().try_for_each(|_| future::ok(())).await
        }
        6 => {
            let request = DetokenizeRequest { token_ids: vec![300; 1 << 20], ..DetokenizeRequest::default() };
            client.detokenize(request).await.map(drop)
        }
        _ => {
            let request = EmbedRequest {
                inputs: vec!["a".into(); 2048],
                mean_pooling: random.random(),
                ..EmbedRequest::default()
            };
            client.embed(request).await.map(drop)
        }
    }
}

/// Makes the calls of all `seeds` at once, and returns how many were served. The rest must be refused for want of
/// room, or for a grammar's work.
pub(crate) async fn call_all(channel: &Channel, seeds: std::ops::Range<u64>) -> usize {
    let calls = seeds.clone().map(|seed| tokio::spawn(call(channel.clone(), seed)));
    let mut served = 0;
    for (seed, ended) in seeds.zip(future::join_all(calls).await) {
        match ended.unwrap() {
            Ok(()) => served += 1,
            Err(status) => {
                let says = |word| status.message().contains(word);
                let is_fair = match status.code() {
                    Code::ResourceExhausted => true,
                    Code::Unavailable => says("stopped reading"),
                    Code::InvalidArgument => says("grammar") || says("constraint"),
                    _ => false,
                };
                assert!(is_fair, "seed {seed}: {status:?}");
            }
        }
    }
    served
}
