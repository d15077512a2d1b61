//! Requests through a router get the same bits alone, in a crowd, and across a killed worker.

mod calls;
mod fleet;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use baton_check::mixed_jobs;
use baton_core::JobSpec;
use baton_proto::v1::generate_response::Event;
use baton_proto::v1::inference_client::InferenceClient;
use baton_proto::v1::{GenerateRequest, Sampling};
use tonic::transport::Channel;

use self::calls::{Answer, call};
use self::fleet::{Fleet, WORKERS};
use crate::doctor::device::{Device, MemoryNeed};
use crate::doctor::models::TestModel;
use crate::doctor::report::Log;

const KV_TOKENS: usize = 16 << 10;
/// How many copies of each job the crowd has. Each two copies share a cache, so some find their prefix there.
const COPIES: usize = 4;
/// The stream whose worker is killed is made to last about this long, so that it is still running at the kill.
const STREAM_TIME: Duration = Duration::from_secs(3);
const STREAM_PROMPT: [u32; 4] = [40, 41, 42, 43];
const SHORTEST_STREAM: u32 = 32;
const LONGEST_STREAM: u32 = 4000;

pub(super) fn run(device: Device, model: &TestModel, ranks: usize, log: &mut Log<'_>) -> Option<()> {
    let is_cuda = matches!(device, Device::Cuda(_));
    let have_own_cards = is_cuda && baton_cuda::card_count() >= WORKERS * ranks;
    let divide_machine = have_own_cards || !is_cuda;
    // The copies of the model that one card, or the host, must hold.
    let copies = if have_own_cards { 1 } else { WORKERS };
    let need = MemoryNeed { ranks, kv_tokens: KV_TOKENS, copies };
    let jobs = mixed_jobs();
    if let Err(reason) =
        require_support(model, &jobs).and_then(|()| device.require_room(&model.checkpoint, need))
    {
        log.skip("two workers", reason);
        return None;
    }
    let mut arguments = vec![
        format!("--model={}", model.source.location),
        "--random-weights".to_owned(),
        format!("--device={}", if is_cuda { "cuda" } else { "cpu" }),
        format!("--tensor-parallel={ranks}"),
        format!("--kv-tokens={KV_TOKENS}"),
    ];
    arguments.extend(model.storage.flags());

    let runtime = log.prepare("a runtime", tokio::runtime::Runtime::new)?;
    let mut fleet =
        log.prepare("starting two workers", || runtime.block_on(Fleet::start(&arguments, divide_machine)))?;
    if let Some(answers) =
        log.prepare("requests alone", || runtime.block_on(each_alone(&fleet.client, &jobs)))
    {
        let crowd = Crowd { client: fleet.client.clone(), jobs, answers };
        log.check("a crowd", || runtime.block_on(crowd.check("crowd")));
        let context = model.checkpoint.program().context as u32;
        log.check("a killed worker", || runtime.block_on(across_a_kill(&mut fleet, &crowd, context)));
    }
    runtime.block_on(fleet.stop());
    runtime.shutdown_background();
    Some(())
}

/// Fails if the model would refuse some of the jobs.
fn require_support(model: &TestModel, jobs: &[JobSpec]) -> Result<()> {
    let program = model.checkpoint.program();
    ensure!(model.checkpoint.diffusion().is_none(), "the requests use settings that block diffusion refuses");
    let highest = jobs.iter().flat_map(|job| &job.prompt).map(|token| token.index()).max().unwrap_or(0);
    ensure!(highest < program.vocab, "the requests need a vocabulary of more than {highest} tokens");
    ensure!(program.context >= 256, "the requests need a context of 256 tokens");
    Ok(())
}

async fn each_alone(client: &InferenceClient<Channel>, jobs: &[JobSpec]) -> Result<Vec<Answer>> {
    let mut answers = Vec::new();
    for (index, job) in jobs.iter().enumerate() {
        answers.push(
            call(client.clone(), job, format!("alone-{index}"))
                .await
                .with_context(|| format!("request {index}"))?,
        );
    }
    Ok(answers)
}

/// The jobs, with what each gave alone.
struct Crowd {
    client: InferenceClient<Channel>,
    jobs: Vec<JobSpec>,
    answers: Vec<Answer>,
}

impl Crowd {
    /// Sends all jobs at once, and compares the answers. `name` keeps this crowd's cache apart from other crowds'.
    async fn check(&self, name: &str) -> Result<String> {
        let requests = COPIES * self.jobs.len();
        let check = async |number: usize| {
            let index = number % self.jobs.len();
            let copy = number / self.jobs.len();
            let answer = call(self.client.clone(), &self.jobs[index], format!("{name}-{}", copy / 2)).await;
            answer
                .and_then(|answer| answer.require_same_as(&self.answers[index]))
                .with_context(|| format!("request {index}"))
        };
        futures::future::try_join_all((0..requests).map(check)).await?;
        Ok(format!("{requests} requests at once have the bits that each has alone"))
    }
}

async fn across_a_kill(fleet: &mut Fleet, crowd: &Crowd, context: u32) -> Result<String> {
    let client = fleet.client.clone();
    let start = Instant::now();
    stream(&client, SHORTEST_STREAM, "pace", |_| Ok(())).await?;
    let tokens = (f64::from(SHORTEST_STREAM) * STREAM_TIME.div_duration_f64(start.elapsed())) as u32;
    let tokens = tokens.clamp(SHORTEST_STREAM, LONGEST_STREAM).min(context - STREAM_PROMPT.len() as u32);

    let (expected, _) = stream(&client, tokens, "quiet", |_| Ok(())).await?;
    let killed = stream(&client, tokens, "killed", |worker| fleet.kill(worker));
    let ((found, handoffs), _) = tokio::try_join!(killed, crowd.check("beside-a-kill"))?;
    ensure!(handoffs > 0, "the stream of {tokens} tokens ended before its worker was killed");
    found.require_same_as(&expected)?;
    Ok(format!(
        "a stream of {tokens} tokens moved to the other worker and kept its bits, as did a crowd beside it"
    ))
}

/// Streams `tokens` tokens, and calls `midway` with the worker's address after the first few. Returns the
/// answer and the number of hand-offs.
async fn stream(
    client: &InferenceClient<Channel>,
    tokens: u32,
    tenant: &str,
    midway: impl FnOnce(&str) -> Result<()>,
) -> Result<(Answer, u32)> {
    const FIRST_FEW: usize = 4;
    let request = GenerateRequest {
        prompt_token_ids: STREAM_PROMPT.into(),
        sampling: Some(Sampling { seed: Some(1), ignore_model_defaults: true, ..Sampling::default() }),
        max_tokens: Some(tokens),
        ignore_eos: true,
        top_logprobs: 2,
        tenant: tenant.to_owned(),
        explain: true,
        ..GenerateRequest::default()
    };
    let mut events = client.clone().generate(request).await?.into_inner();
    let mut midway = Some(midway);
    let mut worker = String::new();
    let mut received = Vec::new();
    let mut handoffs = 0;
    while let Some(response) = events.message().await? {
        match response.event {
            Some(Event::Started(started)) => {
                worker = started.candidates.first().context("no worker is named")?.worker.clone()
            }
            Some(Event::Delta(delta)) => received.extend(delta.logprobs),
            Some(Event::Summary(summary)) => handoffs = summary.handoffs,
            _ => {}
        }
        if let Some(midway) = midway.take_if(|_| received.len() >= FIRST_FEW) {
            midway(&worker)?;
        }
    }
    ensure!(received.len() == tokens as usize, "a stream brought {} tokens, not {tokens}", received.len());
    let mut answer = Answer::default();
    answer.add_tokens(0, &received);
    Ok((answer, handoffs))
}
