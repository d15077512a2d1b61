//! New weights for running workers, and fleets that have two revisions.

use std::cell::Cell;

use baton_proto::v1::*;
use futures::future::join_all;
use rustix::process::Signal;
use tonic::Code;

use super::{Answer, Sources, request};
use crate::caller::seeded;
use crate::process::{Server, eventually, pair, send, serve_command, tiny};

/// The requests with which callers keep a fleet busy.
fn requests() -> [GenerateRequest; 3] {
    let long = GenerateRequest { sampling: seeded(2), ..request("llama", 400) };
    [request("llama", 8), request("tuned", 40), long]
}

/// What [`requests`] give on a worker that has never had another checkpoint.
async fn plain_answers(checkpoint: &str, adapter: &str) -> Vec<Answer> {
    let (router, _worker) =
        pair(checkpoint, &["--model-name=llama", &format!("--adapter=tuned={adapter}")]).await;
    join_all(requests().map(|request| router.answer(request))).await
}

#[tokio::test]
async fn every_stream_through_an_update_has_the_tokens_of_the_revision_that_it_names() {
    let sources = Sources::new();
    let adapter = sources.adapter(0);
    let first = sources.checkpoint(0);
    let second = sources.checkpoint(1);
    let (old, new) = tokio::join!(plain_answers(&first, &adapter), plain_answers(&second, &adapter));
    assert_ne!(old[0].choices, new[0].choices);

    for count in [2, 1] {
        let disk = tempfile::tempdir().unwrap();
        let mut command = serve_command(&["--model", &first, "--model-name=llama", &sources.allow()]);
        command
            .arg(format!("--workers={count}"))
            .arg("--kv-disk")
            .arg(disk.path())
            .arg("--kv-disk-tokens=9000");
        let server = Server::start(&mut command).await;
        server.await_ready_workers(count).await;
        server.add_adapter("tuned", &adapter).await.unwrap();
        let processes = server.children().await;
        let salted = || GenerateRequest { cache_salt: "its own".into(), ..request("llama", 1) };
        server.complete(salted()).await.unwrap();

        let mut begun = server.open(requests()[2].clone()).await;
        let is_updated = Cell::new(false);
        let keep_calling = async |(index, request): (usize, GenerateRequest)| {
            while !is_updated.get() {
                let answer = server.answer(request.clone()).await;
                assert!(answer == old[index] || answer == new[index], "request {index}, {count} workers");
            }
            assert!(server.answer(request).await == new[index], "request {index}, {count} workers");
        };
        let update = async {
            let last = server.update(&second).await.unwrap();
            is_updated.set(true);
            last
        };
        let (last, _) = tokio::join!(update, join_all(requests().into_iter().enumerate().map(keep_calling)));
        assert_eq!((&last.revision, last.updated_workers as usize), (&new[0].revision, count));
        begun.finish().await;
        assert!(Answer { revision: begun.started.revision, choices: begun.choices } == old[2]);
        assert_eq!(server.children().await, processes);
        assert_eq!(server.cached_tokens(salted()).await, 0);

        // `serve` starts the worker again from the first checkpoint.
        send(processes[0], Signal::KILL);
        let has_restarted = async || server.children().await.iter().any(|child| !processes.contains(child));
        eventually("a restart", async || has_restarted().await.then_some(())).await;
        server.await_revision(&last.revision).await;
        assert_eq!(server.answer(requests()[1].clone()).await, new[1]);

        assert_eq!(server.update(&first).await.unwrap().revision, old[0].revision);
        assert_eq!(server.answer(requests()[1].clone()).await, old[1]);
    }
}

#[tokio::test]
async fn a_bad_checkpoint_leaves_the_old_one_serving_and_a_late_worker_gets_a_good_one() {
    let sources = Sources::new();
    let (router, worker) = pair(&tiny("llama"), &[&sources.allow()]).await;
    let before = router.answer(request("llama", 400)).await;
    let mut bystander = router.open(request("llama", 400)).await;
    let copy = |model: &str, name, alter: fn(&mut Vec<u8>)| sources.copy(tiny(model).as_ref(), name, alter);
    for (source, words) in [
        (copy("llama", "cut", |file| file.truncate(file.len() / 2)), "cut off"),
        (copy("llama", "nan", |file| *file.last_chunk_mut().unwrap() = [0xc0, 0x7f]), "NaN"),
        (copy("llama3", "other", |_| ()), "differs from the one being served"),
        (sources.adapter(0), "is a LoRA adapter"),
        (tiny("llama3"), "--allow-source"),
    ] {
        let refusal = router.update(&source).await.unwrap_err();
        assert!(refusal.message().contains(words), "{refusal:?} lacks {words:?}");
        assert_eq!(router.workers().await[0].state(), WorkerState::Ready);
    }
    bystander.finish().await;
    assert!(bystander.choices == before.choices);
    let uncached = GenerateRequest { cache_salt: "anew".into(), ..request("llama", 400) };
    assert!(router.answer(uncached).await == before);

    let revision = router.update(&sources.checkpoint(0)).await.unwrap().revision;
    let after = router.answer(request("llama", 24)).await;
    drop(router);
    // A router that never saw the update learns of it from the first worker.
    let late = Server::worker(&tiny("llama"), &[&sources.allow()]).await;
    let router = Server::router(&[&worker, &late], &[]).await;
    router.await_revision(&revision).await;
    assert_eq!(Server::router(&[&late], &[]).await.answer(request("llama", 24)).await, after);
}

#[tokio::test]
async fn with_two_revisions_equal_requests_get_the_newer_and_a_pin_gets_either() {
    let sources = Sources::new();
    let (old_router, old_worker) = pair(&tiny("llama"), &[]).await;
    let (new_router, new_worker) = pair(&sources.checkpoint(0), &["--model-name=llama"]).await;
    let (old, new) = tokio::join!(old_router.answer(request("", 24)), new_router.answer(request("", 24)));
    assert_ne!(old.choices, new.choices);

    for workers in [[&old_worker, &new_worker], [&new_worker, &old_worker]] {
        let router = Server::router(&workers, &[]).await;
        let answers = join_all((0..12).map(|_| router.answer(request("", 24)))).await;
        let revisions: Vec<_> = answers.iter().map(|answer| &answer.revision).collect();
        assert!(answers.iter().all(|answer| *answer == new), "{revisions:?}");

        let pinned = |revision: &str| GenerateRequest { revision: revision.into(), ..request("", 24) };
        for expected in [&old, &new] {
            assert_eq!(&router.answer(pinned(&expected.revision)).await, expected);
        }
        let refusal = router.complete(pinned("0123")).await.unwrap_err();
        assert!(
            refusal.code() == Code::FailedPrecondition && refusal.message().contains("0123"),
            "{refusal}"
        );
    }
}
