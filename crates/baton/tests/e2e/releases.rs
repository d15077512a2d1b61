//! This tree beside the last release. `tests/releases/run` runs the tests that need that release's binary.

use std::path::PathBuf;

use baton_proto::v1::constraint::Kind;
use baton_proto::v1::*;
use futures::TryStreamExt;
use rustix::process::Signal;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::process::Command;

use crate::caller::{ask, continue_ids, seeded};
use crate::handoff::drain;
use crate::process::{Server, fixture, pair, router_command, tiny, worker_command};
use crate::weights::{Sources, request};

fn release_fixture(name: &str) -> PathBuf {
    fixture("").join("releases/57f9fe8").join(name)
}

#[derive(Clone, Copy, Debug)]
enum Release {
    Old,
    New,
}

impl Release {
    /// Runs a command that was made for this tree's binary.
    async fn start(self, mut command: Command) -> Server {
        if let Self::Old = self {
            let mut old =
                Command::new(std::env::var_os("OLD_BATON").expect("tests/releases/run sets OLD_BATON"));
            old.args(command.as_std().get_args()).kill_on_drop(true);
            for (name, value) in command.as_std().get_envs() {
                match value {
                    Some(value) => old.env(name, value),
                    None => old.env_remove(name),
                };
            }
            command = old;
        }
        Server::start(&mut command).await
    }

    async fn worker(self, model: &str) -> Server {
        self.start(worker_command(&tiny(model), &["--threads=1"])).await
    }

    async fn router(self, workers: &[&Server]) -> Server {
        let router = self.start(router_command(workers, &[])).await;
        router.await_ready_workers(workers.len()).await;
        router
    }
}

/// A request that sets most of the fields of a generation.
fn elaborate() -> GenerateRequest {
    let sampling = Sampling {
        top_k: Some(50),
        top_p: Some(0.9),
        min_p: Some(0.01),
        repetition_penalty: Some(1.1),
        frequency_penalty: Some(0.2),
        presence_penalty: Some(0.1),
        lz_penalty: Some(0.1),
        dry: Some(Dry { multiplier: 0.5, ..Dry::default() }),
        logit_bias: [(7, -2.0)].into(),
        ..seeded(3).unwrap()
    };
    GenerateRequest {
        sampling: Some(sampling),
        n: Some(2),
        min_tokens: 6,
        stop: vec!["the end".into()],
        stop_token_ids: vec![9],
        stop_on_repetition: true,
        top_logprobs: 2,
        ..ask("Tell me a story.", 6)
    }
}

#[derive(Debug, Default, PartialEq)]
struct Answers {
    generations: Vec<Result<Vec<Choice>, tonic::Code>>,
    scores: Vec<ScoreResponse>,
    embeddings: EmbedResponse,
}

/// Makes a call of every kind that the link carries, one at a time.
async fn ask_everything(router: &Server, model: &str) -> Answers {
    let mut answers = Answers::default();
    let constrained =
        |kind| GenerateRequest { constraint: Some(Constraint { kind: Some(kind) }), ..ask("Hi", 6) };
    let tools = vec![Tool { name: "measure".into(), ..Tool::default() }];
    let chat = ChatOptions { tools, tool_choice: ToolChoice::Required.into(), ..ChatOptions::default() };
    let generations = match model {
        "sdar" => vec![GenerateRequest { logprobs: true, ..continue_ids(3..40, 8) }],
        _ => vec![
            elaborate(),
            constrained(Kind::JsonSchema(r#"{"type": "boolean"}"#.into())),
            constrained(Kind::Regex("[a-f]{3}".into())),
            constrained(Kind::Regex("(".into())),
            GenerateRequest { chat: Some(chat), ..ask("Hi", 6) },
        ],
    };
    for request in generations {
        let answer = router.complete(request).await;
        answers.generations.push(answer.map(|answer| answer.choices).map_err(|status| status.code()));
    }
    assert!(answers.generations[0].is_ok(), "{answers:?}");
    if model != "sdar" {
        let mut client = router.inference().await;
        let score =
            ScoreRequest { prompt_token_ids: vec![5, 6, 7], top_logprobs: 1, ..ScoreRequest::default() };
        answers.scores = client.score(score).await.unwrap().into_inner().try_collect().await.unwrap();
        let inputs = vec!["Hello".into()];
        let embed = EmbedRequest { inputs, mean_pooling: true, ..EmbedRequest::default() };
        answers.embeddings = client.embed(embed).await.unwrap().into_inner();
    }
    // The last release does not name the revision in these replies.
    for score in &mut answers.scores {
        score.revision.clear();
    }
    answers.embeddings.revision.clear();
    answers
}

/// Resumes [`elaborate`] after two tokens of each of the `whole` choices, and checks the rest against them.
async fn check_resume(router: &Server, resume_token: String, whole: &[Choice]) {
    let received =
        |choice: &Choice| Received { token_ids: choice.token_ids[..2].into(), ..Received::default() };
    let resume = Resume { resume_token, choices: whole.iter().map(received).collect() };
    let mut resumed = router.open(GenerateRequest { resume: Some(resume), ..elaborate() }).await;
    resumed.finish().await;
    assert_eq!(resumed.choices.len(), whole.len());
    for (rest, whole) in resumed.choices.iter().zip(whole) {
        assert_eq!((&rest.token_ids[..], &rest.finished), (&whole.token_ids[2..], &whole.finished));
    }
}

#[tokio::test]
async fn a_resume_token_of_the_last_release_still_resumes() {
    let (router, _worker) = pair(&tiny("llama"), &[]).await;
    let token = std::fs::read_to_string(release_fixture("resume_token.txt")).unwrap();
    check_resume(&router, token, &router.complete(elaborate()).await.unwrap().choices).await;
}

#[tokio::test]
#[ignore = "it needs the last release's binary"]
async fn mixed_routers_give_the_same_answers_from_a_worker_of_either_release() {
    for model in ["llama", "sdar"] {
        for release in [Release::Old, Release::New] {
            let worker = release.worker(model).await;
            let (old, new) = (Release::Old.router(&[&worker]).await, Release::New.router(&[&worker]).await);
            assert_eq!(
                ask_everything(&old, model).await,
                ask_everything(&new, model).await,
                "{release:?} {model}"
            );
        }
    }
}

#[tokio::test]
#[ignore = "it needs the last release's binary"]
async fn mixed_routers_resume_each_others_streams() {
    let worker = Release::New.worker("llama").await;
    let (old, new) = (Release::Old.router(&[&worker]).await, Release::New.router(&[&worker]).await);
    for (first, second) in [(&old, &new), (&new, &old)] {
        let mut call = first.open(elaborate()).await;
        call.finish().await;
        check_resume(second, call.started.resume_token, &call.choices).await;
    }
}

#[tokio::test]
#[ignore = "it needs the last release's binary"]
async fn mixed_workers_hand_streams_to_each_other_under_a_router_of_either_release() {
    use Release::{New, Old};
    for [router, from, to] in [[Old, Old, New], [Old, New, Old], [New, Old, New], [New, New, Old]] {
        let case = format!("{router:?} router, from {from:?} to {to:?}");
        let (mut leaving, staying) = (from.worker("llama").await, to.worker("llama").await);
        let router = router.router(&[&leaving, &staying]).await;
        let drain_staying = async |undo| {
            let request = DrainWorkerRequest { address: staying.address.clone(), undo };
            router.admin().await.drain_worker(request).await.unwrap();
        };
        drain_staying(false).await;
        let request = continue_ids(3..40, 3000);
        let unmoved = router.complete(request.clone()).await.unwrap().choices;
        let mut call = router.open(request).await;
        call.read_tokens(1).await;
        drain_staying(true).await;
        leaving.signal(Signal::TERM);
        let summary = call.finish().await;
        assert_eq!((summary.handoffs, summary.completion_tokens), (1, 3000), "{case}");
        // Two releases must give the same tokens only if they have the same fingerprint.
        assert!(call.choices == unmoved || summary.fingerprint.is_empty(), "{case}");
        assert!(leaving.exit().await.success(), "{case}");
    }
}

#[tokio::test]
#[ignore = "it needs the last release's binary"]
async fn mixed_routers_fill_a_pool_with_cache_groups_to_the_same_length() {
    // Of 16 pages, the window takes 3.
    let worker = Release::New.start(worker_command(&tiny("qwen2-mixed"), &["--kv-tokens=128"])).await;
    for release in [Release::Old, Release::New] {
        let router = release.router(&[&worker]).await;
        let request = GenerateRequest { max_tokens: None, ..continue_ids(3..43, 1) };
        let choice = router.complete(request).await.unwrap().choices.remove(0);
        assert_eq!(40 + choice.token_ids.len(), 13 * 16, "{release:?}");
    }
}

#[tokio::test]
#[ignore = "it needs the last release's binary"]
async fn mixed_routers_both_follow_a_worker_to_its_new_weights() {
    let sources = Sources::new();
    let worker = Server::worker(&tiny("llama"), &[&sources.allow()]).await;
    let (old, new) = (Release::Old.router(&[&worker]).await, Release::New.router(&[&worker]).await);
    new.add_adapter("tuned", &sources.adapter(0)).await.unwrap();
    let before = new.answer(request("llama", 1500)).await;
    let mut begun = old.open(request("llama", 1500)).await;
    new.update(&sources.checkpoint(0)).await.unwrap();
    begun.finish().await;
    assert!(begun.choices == before.choices);

    let after = new.answer(request("llama", 1500)).await;
    assert!(after.choices != before.choices);
    old.await_ready_workers(1).await;
    assert!(old.answer(request("llama", 1500)).await.choices == after.choices);
    assert_eq!(old.complete(request("tuned", 1)).await.unwrap_err().code(), tonic::Code::NotFound);
}

#[tokio::test]
#[ignore = "it needs the last release's binary"]
async fn mixed_workers_get_only_the_jobs_and_the_weights_that_they_know() {
    let sources = Sources::new();
    let old = Release::Old.worker("llama").await;
    let new = Server::worker(&tiny("llama"), &[&sources.allow()]).await;
    let router = Release::New.router(&[&old, &new]).await;
    assert_eq!(router.add_adapter("tuned", &sources.adapter(0)).await.unwrap().workers, 1);
    let processed = GenerateRequest { processed_logprobs: true, ..request("llama", 8) };
    for request in [request("tuned", 8), processed] {
        let explained = GenerateRequest { explain: true, ..request };
        for reply in futures::future::join_all((0..6).map(|_| router.complete(explained.clone()))).await {
            let candidates = reply.unwrap().started.unwrap().candidates;
            assert!(candidates.iter().map(|candidate| &candidate.worker).eq([&new.address]));
        }
    }
    let refusal = router.update(&sources.checkpoint(0)).await.unwrap_err();
    assert!(refusal.message().contains(&old.address), "{refusal}");
    drain(&router, &new, false).await;
    assert_eq!(router.answer(request("llama", 8)).await.choices[0].token_ids.len(), 8);
}

/// Passes one direction of a connection on, and returns all of it when it ends.
async fn tap(mut from: OwnedReadHalf, mut to: OwnedWriteHalf) -> Vec<u8> {
    let mut all = Vec::new();
    let mut buffer = [0; 4096];
    while let Ok(count @ 1..) = from.read(&mut buffer).await {
        all.extend(&buffer[..count]);
        to.write_all(&buffer[..count]).await.ok();
    }
    all
}

/// The body of the first stream in these HTTP/2 frames, which is the link.
fn link_body(mut frames: &[u8]) -> Vec<u8> {
    const DATA: u8 = 0;
    let mut body = Vec::new();
    while let Some((&[high, middle, low, kind, _flags, ref stream @ ..], rest)) =
        frames.split_first_chunk::<9>()
    {
        let (payload, rest) = rest.split_at(u32::from_be_bytes([0, high, middle, low]) as usize);
        if kind == DATA && u32::from_be_bytes(*stream) == 1 {
            body.extend(payload);
        }
        frames = rest;
    }
    body
}

#[tokio::test]
#[ignore = "it writes the fixtures, from the last release's binary"]
async fn record() {
    const PREFACE_BYTES: usize = 24;
    let mut requests = Vec::new();
    let mut responses = Vec::new();
    let mut revisions = String::new();
    std::fs::create_dir_all(release_fixture("")).unwrap();
    for model in ["llama", "llama3", "sdar"] {
        let worker = Release::Old.worker(model).await;
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let tapped = listener.local_addr().unwrap().to_string();
        let target = worker.address.clone();
        let recording = tokio::spawn(async move {
            let (from_router, to_router) = listener.accept().await.unwrap().0.into_split();
            let (from_worker, to_worker) = tokio::net::TcpStream::connect(target).await.unwrap().into_split();
            tokio::join!(tap(from_router, to_worker), tap(from_worker, to_router))
        });
        let router = Release::Old.start(router_command(&[], &["--worker", &tapped])).await;
        let listed = router.inference().await.list_models(ListModelsRequest {}).await.unwrap().into_inner();
        revisions += &format!("{model} {}\n", listed.models[0].revision);
        if model != "llama3" {
            ask_everything(&router, model).await;
        }
        if model == "llama" {
            let token = router.open(elaborate()).await.started.resume_token;
            std::fs::write(release_fixture("resume_token.txt"), token).unwrap();
            // A caller that leaves makes the router send a cancel.
            drop(router.open(continue_ids(3..9, 3000)).await);
            router.await_idle().await;
        }
        let drain = DrainWorkerRequest { address: tapped, undo: false };
        router.admin().await.drain_worker(drain).await.unwrap();
        drop(router);
        let (down, up) = recording.await.unwrap();
        requests.extend(link_body(&down[PREFACE_BYTES..]));
        responses.extend(link_body(&up));
    }
    std::fs::write(release_fixture("link_requests.bin"), requests).unwrap();
    std::fs::write(release_fixture("link_responses.bin"), responses).unwrap();
    std::fs::write(release_fixture("revisions.txt"), revisions).unwrap();
}
