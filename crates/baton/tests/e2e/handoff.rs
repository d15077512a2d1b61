//! Streams of the real model through every way of losing a worker or a router.

use baton_proto::v1::*;
use rustix::process::Signal;

use crate::caller::{Call, ask};
use crate::process::{Server, eventually, pair, real_model, tiny};

/// Streams with seeds, penalties and stop strings, one of which keeps text held back.
fn requests() -> Vec<GenerateRequest> {
    let request = |content, sampling: Sampling| GenerateRequest {
        sampling: Some(Sampling { temperature: Some(0.9), ..sampling }),
        min_tokens: 40,
        logprobs: true,
        ..ask(content, 56)
    };
    let penalties = Sampling {
        seed: Some(2),
        repetition_penalty: Some(1.2),
        frequency_penalty: Some(0.4),
        presence_penalty: Some(0.3),
        dry: Some(Dry { multiplier: 0.8, ..Dry::default() }),
        ..Sampling::default()
    };
    let plain = Sampling { seed: Some(1), top_p: Some(0.95), ..Sampling::default() };
    vec![
        GenerateRequest {
            stop: vec!["e ".into(), " the end of it all".into()],
            ..request("Tell me a story.", plain)
        },
        GenerateRequest { n: Some(2), ..request("Écris un poème, s'il te plaît 🙂", penalties) },
    ]
}

async fn open_all(router: &Server, requests: &[GenerateRequest]) -> Vec<Call> {
    let mut calls =
        futures::future::join_all(requests.iter().map(|request| router.open(request.clone()))).await;
    for call in &mut calls {
        call.read_tokens(2).await;
    }
    calls
}

pub(crate) async fn drain(router: &Server, worker: &Server, undo: bool) {
    router
        .admin()
        .await
        .drain_worker(DrainWorkerRequest { address: worker.address.clone(), undo })
        .await
        .unwrap();
    let wanted = if undo { WorkerState::Ready } else { WorkerState::Draining };
    let done = async || {
        router
            .workers()
            .await
            .iter()
            .any(|status| status.address == worker.address && status.state() == wanted)
    };
    eventually("the drain state", async || done().await.then_some(())).await;
}

/// Reads what is left of a stream whose router has died, and gets the rest from `router`. Gives the whole choices.
pub(crate) async fn resume(mut broken: Call, router: &Server, request: &GenerateRequest) -> Vec<Choice> {
    while broken.next().await.is_ok_and(|more| more) {}
    assert_eq!(broken.summary, None);
    broken.choices.resize(request.n.unwrap_or(1) as usize, Choice::default());
    let received = |choice: &Choice| Received {
        token_ids: choice.token_ids.clone(),
        unmask_steps: choice.unmask_steps.clone(),
    };
    let resume = Resume {
        resume_token: broken.started.resume_token,
        choices: broken.choices.iter().map(received).collect(),
    };
    let mut resumed = router.open(GenerateRequest { resume: Some(resume), ..request.clone() }).await;
    resumed.choices = broken.choices.into_iter().map(|choice| Choice { finished: None, ..choice }).collect();
    resumed.finish().await;
    resumed.choices
}

/// Checks that `requests` give the same choices, however their worker or their router is lost.
pub(crate) async fn survive_every_loss(model: &str, flags: &[&str], requests: &[GenerateRequest]) {
    let spare = Server::worker(model, flags).await;
    let second_router = Server::router(&[&spare], &[]).await;
    let replies = requests.iter().map(async |request| second_router.complete(request.clone()).await.unwrap());
    let expected = futures::future::join_all(replies).await;

    for signal in [Some(Signal::KILL), Some(Signal::STOP), Some(Signal::TERM), None] {
        let mut victim = Server::worker(model, flags).await;
        let router = Server::router(&[&victim, &spare], &[]).await;
        drain(&router, &spare, false).await;
        let mut calls = open_all(&router, requests).await;
        // The worker that will be lost is paused, so that it cannot finish the streams during the set-up.
        victim.signal(Signal::STOP);
        drain(&router, &spare, true).await;
        if signal != Some(Signal::STOP) {
            signal.inspect(|&signal| victim.signal(signal));
            victim.signal(Signal::CONT);
        }
        if signal.is_none() {
            drain(&router, &victim, false).await;
        }
        for (call, expected) in calls.iter_mut().zip(&expected) {
            let summary = call.finish().await;
            assert_eq!(call.choices, expected.choices, "after {signal:?}");
            assert!(summary.handoffs >= 1, "after {signal:?}");
            assert_eq!(summary.fingerprint, expected.summary.as_ref().unwrap().fingerprint);
        }
        if signal == Some(Signal::TERM) {
            assert!(victim.exit().await.success());
        }
    }

    let router = Server::router(&[&spare], &[]).await;
    let calls = open_all(&router, requests).await;
    router.signal(Signal::KILL);
    for ((broken, request), expected) in calls.into_iter().zip(requests).zip(&expected) {
        assert_eq!(resume(broken, &second_router, request).await, expected.choices, "after a resume");
    }
    second_router.await_idle().await;
}

#[tokio::test]
async fn streams_are_the_same_through_kill_stop_term_drain_and_resume() {
    let (model, _turn) = real_model().await;
    survive_every_loss(model, &[], &requests()).await;
}

#[tokio::test]
#[cfg(target_arch = "x86_64")]
async fn streams_are_the_same_from_one_rank_on_avx2_to_three_on_portable() {
    let (model, _turn) = real_model().await;
    let first = Server::worker(model, &["--cpu-kernels=avx2"]).await;
    let second = Server::worker(model, &["--cpu-kernels=portable", "--tensor-parallel=3"]).await;
    let router = Server::router(&[&first, &second], &[]).await;
    drain(&router, &second, false).await;
    let requests = requests();
    let replies = requests.iter().map(async |request| router.complete(request.clone()).await.unwrap());
    let expected = futures::future::join_all(replies).await;

    let mut calls = open_all(&router, &requests).await;
    // The first worker is paused, so that it cannot finish the streams while the second comes back.
    first.signal(Signal::STOP);
    drain(&router, &second, true).await;
    first.signal(Signal::KILL);
    for (call, expected) in calls.iter_mut().zip(expected) {
        let summary = call.finish().await;
        assert_eq!(summary.handoffs, 1);
        assert_eq!(call.choices, expected.choices);
        assert_ne!(summary.fingerprint, "");
        assert_eq!(summary.fingerprint, expected.summary.unwrap().fingerprint);
    }
}

#[tokio::test]
async fn a_stream_waits_for_its_only_worker_to_come_back() {
    let (router, mut worker) = pair(&tiny("llama"), &[]).await;
    let request = GenerateRequest { ignore_eos: true, ..ask("Hi", 3000) };
    let expected = router.complete(request.clone()).await.unwrap().choices;
    let mut call = router.open(request).await;
    call.read_tokens(1).await;
    worker.signal(Signal::KILL);
    worker.exit().await;
    let _restarted = Server::worker(&tiny("llama"), &["--listen", &worker.address]).await;
    assert_eq!((call.finish().await.handoffs, call.choices), (1, expected));
}

#[tokio::test]
async fn a_stopping_worker_takes_a_stream_back_and_finishes_it_if_the_hand_off_fails() {
    // No pages travel to another fingerprint, so the router moves the stream without waiting for a prefetch.
    let mut first = Server::worker(&tiny("llama"), &[]).await;
    let mut second = Server::worker(&tiny("llama"), &["--kv-bits=8"]).await;
    let router = Server::router(&[&first, &second], &[]).await;
    drain(&router, &second, false).await;
    let request = GenerateRequest { ignore_eos: true, ..ask("Hi", 3000) };
    let expected = router.complete(request.clone()).await.unwrap().choices;
    let mut call = router.open(request).await;
    drain(&router, &second, true).await;
    // The stream is taken from the first worker and sent to the second, which is lost before it reads the start.
    second.signal(Signal::STOP);
    first.signal(Signal::TERM);
    let is_emptied = |status: &WorkerStatus| status.state() == WorkerState::Draining && status.running == 0;
    eventually("the move", async || router.workers().await.iter().any(is_emptied).then_some(())).await;
    second.signal(Signal::KILL);
    assert_eq!((call.finish().await.handoffs, call.choices), (1, expected));
    assert!(first.exit().await.success() && !second.exit().await.success());
}

#[tokio::test]
async fn the_last_worker_finishes_all_inputs_of_an_embed_after_it_is_told_to_stop() {
    let (router, mut worker) = pair(&tiny("llama"), &[]).await;
    let inputs = (0..300).map(|index| format!("{index} {}", "and so on ".repeat(10))).collect();
    let request = EmbedRequest { inputs, mean_pooling: true, ..EmbedRequest::default() };
    let embed = async || router.inference().await.embed(request.clone()).await.unwrap().into_inner();
    let stop = async {
        let is_busy = |status: &WorkerStatus| status.running > 0;
        eventually("a job", async || router.workers().await.iter().any(is_busy).then_some(())).await;
        worker.signal(Signal::TERM);
    };
    let expected = embed().await;
    router.await_idle().await;
    assert_eq!(tokio::join!(embed(), stop).0, expected);
    assert!(worker.exit().await.success());
}

#[tokio::test]
async fn a_router_that_is_told_to_stop_finishes_its_streams() {
    let (mut router, _worker) = pair(&tiny("llama"), &[]).await;
    let mut call = router.open(GenerateRequest { ignore_eos: true, ..ask("Hi", 3000) }).await;
    router.signal(Signal::TERM);
    assert_eq!(call.finish().await.completion_tokens, 3000);
    assert!(router.exit().await.success());
}
