//! Sends a job of the equivalence suite through the public API, and keeps every number of the answer.

use anyhow::{Result, anyhow, bail, ensure};
use baton_check::require_same_bits;
use baton_core::{Constraint, Generation, JobSpec, Pooling, Task};
use baton_proto::v1::inference_client::InferenceClient;
use baton_proto::v1::{self, EmbedRequest, GenerateRequest, ScoreRequest, TokenLogprob};
use tonic::transport::Channel;

/// The parts of an answer in order, each with its name and its numbers. An f32 holds any token id exactly.
#[derive(Default)]
pub(super) struct Answer(Vec<(String, Vec<f32>)>);

impl Answer {
    pub(super) fn add_tokens(&mut self, choice: usize, tokens: &[TokenLogprob]) {
        for (index, token) in tokens.iter().enumerate() {
            let numbers = std::iter::once(token).chain(&token.top).flat_map(id_and_logprob).collect();
            self.0.push((format!("the ids and log-probs of choice {choice}, token {index}"), numbers));
        }
    }

    pub(super) fn require_same_as(&self, expected: &Self) -> Result<()> {
        for ((name, found), (_, expected)) in self.0.iter().zip(&expected.0) {
            require_same_bits(found, expected, expected.len())
                .map_err(|error| anyhow!("{name} differ: {error}"))?;
        }
        ensure!(
            self.0.len() == expected.0.len(),
            "the answer has {} parts, not {}",
            self.0.len(),
            expected.0.len()
        );
        Ok(())
    }
}

fn id_and_logprob(token: &TokenLogprob) -> [f32; 2] {
    [token.token_id as f32, token.logprob]
}

/// Requests share cached prefixes only within one `tenant`.
pub(super) async fn call(
    mut client: InferenceClient<Channel>,
    job: &JobSpec,
    tenant: String,
) -> Result<Answer> {
    let prompt_token_ids: Vec<u32> = job.prompt.iter().map(|token| token.0).collect();
    let mut answer = Answer::default();
    match &job.task {
        Task::Generate(generation) => {
            let request = GenerateRequest { prompt_token_ids, tenant, ..generate_request(generation)? };
            for (index, choice) in client.complete(request).await?.into_inner().choices.iter().enumerate() {
                answer.add_tokens(index, &choice.logprobs);
            }
        }
        Task::Score(scoring) => {
            let request = ScoreRequest {
                prompt_token_ids,
                first_position: scoring.first_position,
                top_logprobs: scoring.top_logprobs,
                raw_logits: scoring.raw_logits,
                tenant,
                ..ScoreRequest::default()
            };
            let mut positions = client.score(request).await?.into_inner();
            while let Some(scored) = positions.message().await? {
                let logits = scored.logits.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes));
                let numbers = logits.chain(scored.token.iter().chain(&scored.top).flat_map(id_and_logprob));
                answer.0.push((format!("the scores at position {}", scored.position), numbers.collect()));
            }
        }
        Task::Embed(pooling) => {
            // Embed takes only text.
            let text = prompt_token_ids.iter().map(|id| char::from(b'a' + (id % 26) as u8)).collect();
            let mean_pooling = *pooling == Pooling::Mean;
            let request =
                EmbedRequest { inputs: vec![text], mean_pooling, tenant, ..EmbedRequest::default() };
            let embeddings = client.embed(request).await?.into_inner().embeddings;
            answer.0.extend(
                embeddings.into_iter().map(|embedding| ("the embedding's values".into(), embedding.values)),
            );
        }
        Task::Rerank { .. } => bail!("a model that generates does not rerank"),
    }
    ensure!(!answer.0.is_empty(), "the answer is empty");
    Ok(answer)
}

fn generate_request(generation: &Generation) -> Result<GenerateRequest> {
    let Generation { sampling, stopping, .. } = generation;
    let kind = match &generation.constraint {
        None => None,
        Some(Constraint::Regex(regex)) => Some(v1::constraint::Kind::Regex(regex.clone())),
        Some(other) => bail!("the doctor cannot send {other:?}"),
    };
    Ok(GenerateRequest {
        sampling: Some(v1::Sampling {
            temperature: Some(sampling.temperature),
            top_k: Some(sampling.top_k),
            top_p: Some(sampling.top_p),
            min_p: Some(sampling.min_p),
            seed: Some(sampling.seed),
            repetition_penalty: Some(sampling.repetition_penalty),
            frequency_penalty: Some(sampling.frequency_penalty),
            presence_penalty: Some(sampling.presence_penalty),
            lz_penalty: Some(sampling.lz_penalty),
            dry: sampling
                .dry
                .as_ref()
                .map(|dry| v1::Dry { multiplier: dry.multiplier, ..v1::Dry::default() }),
            logit_bias: sampling.logit_bias.iter().map(|&(token, bias)| (token.0, bias)).collect(),
            adaptive: sampling.adaptive,
            ignore_model_defaults: true,
            bad_words: Vec::new(),
            allowed_token_ids: sampling.allowed_tokens.iter().map(|token| token.0).collect(),
        }),
        max_tokens: stopping.max_tokens,
        min_tokens: stopping.min_tokens,
        stop_token_ids: stopping.tokens.iter().map(|token| token.0).collect(),
        ignore_eos: stopping.ignore_eos,
        n: Some(generation.choices.len() as u32),
        top_logprobs: generation.logprobs.unwrap_or(0),
        constraint: kind.map(|kind| v1::Constraint { kind: Some(kind) }),
        ..GenerateRequest::default()
    })
}
