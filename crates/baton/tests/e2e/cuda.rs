//! The binary's CUDA path, on the emulator.

#[path = "../../../../tests/cuda-emulator/emulator.rs"]
pub(crate) mod emulator;

use baton_proto::v1::{DrainWorkerRequest, GenerateRequest, Sampling};
use tokio::process::Command;

use self::emulator::{Environment, LIBRARIES};
use crate::caller::{ask, continue_ids};
use crate::equivalence::Plain;
use crate::pages::peers_are_equivalent;
use crate::process::{Server, baton, real_model, serve_command, tiny, worker_command};
use crate::{diffusion, fine_tunes};

fn cuda_worker(environment: &Environment, ranks: usize, flags: &[&str]) -> Command {
    let mut command = worker_command(&tiny("llama"), flags);
    command.args(["--device=cuda", &format!("--tensor-parallel={ranks}")]).envs(environment.clone());
    command
}

/// The reference run has no CUDA graphs, so this also shows that graphs change no bit.
async fn equivalence_holds(ranks: usize, drafts: &str) {
    let environment = emulator::environment(&LIBRARIES, &[]);
    let eager =
        |flags: &[&str]| cuda_worker(&environment, ranks, &[flags, &["--cuda-graphs=false"]].concat());
    let replayed = |flags: &[&str]| cuda_worker(&environment, ranks, flags);
    let plain = Plain::record(&eager).await;
    assert_eq!(plain.compare_in_brief(&replayed).await, Ok(()));
    let pressed = eager(&["--kv-tokens=208", "--prefill-tokens=29", &format!("--speculate={drafts}")]);
    assert!(plain.compare(pressed).await.unwrap() > 0, "nothing was preempted");
}

#[tokio::test]
async fn equivalence_holds_on_one_card() {
    equivalence_holds(1, "ngram").await;
}

#[tokio::test]
async fn equivalence_holds_on_two_cards_with_a_draft_model() {
    equivalence_holds(2, &tiny("llama")).await;
}

#[tokio::test]
async fn equivalence_holds_on_four_cards() {
    equivalence_holds(4, "off").await;
}

#[tokio::test]
async fn equivalence_holds_for_adapters_and_after_a_switch_of_weights() {
    let environment = emulator::environment(&LIBRARIES, &[]);
    let workers = |model: &str, flags: &[&str]| {
        let mut command = worker_command(model, flags);
        command.arg("--device=cuda").envs(environment.clone());
        command
    };
    fine_tunes::a_switched_worker_is_equivalent_to_a_fresh_one(&workers, "llama", &[]).await;
}

/// The first worker's pool is small, so most pages come from the host tier that it has by default.
#[tokio::test]
async fn a_job_goes_on_from_the_pages_of_a_peer_with_other_cards() {
    let environment = emulator::environment(&LIBRARIES, &[]);
    let workers = |flags: &[&str]| {
        let mut command = worker_command(&tiny("llama"), flags);
        command.arg("--device=cuda").envs(environment.clone());
        command
    };
    let plain = Plain::record(&workers).await;
    peers_are_equivalent(
        &workers,
        &plain,
        &["--kv-tokens=208", "--tensor-parallel=2"],
        &["--kv-tokens=2048"],
    )
    .await;
}

#[tokio::test]
async fn block_diffusion_matches_the_plain_decoder_and_is_equivalent() {
    let environment = emulator::environment(&LIBRARIES, &[]);
    let workers = |flags: &[&str]| {
        let mut command = worker_command(&tiny("sdar"), flags);
        command.arg("--device=cuda").envs(environment.clone());
        command
    };
    let worker = Server::start(&mut workers(&[])).await;
    diffusion::match_the_plain_decoder(&Server::router(&[&worker], &[]).await).await;
    diffusion::is_equivalent(&workers).await;
}

#[tokio::test]
async fn auto_takes_the_card_and_streams_through_the_router() {
    let environment = emulator::environment(&LIBRARIES, &[]);
    let mut command = worker_command(&tiny("llama"), &["--device=auto"]);
    let worker = Server::start(command.envs(environment)).await;
    let router = Server::router(&[&worker], &[]).await;
    let status = router.workers().await.remove(0);
    assert!(status.device.starts_with("cuda ") && !status.fingerprint.is_empty(), "{status:?}");

    let request = GenerateRequest { ignore_eos: true, ..ask("Hi", 12) };
    let mut call = router.open(request.clone()).await;
    call.finish().await;
    assert_eq!(call.choices[0].token_ids.len(), 12);
    assert_eq!(router.complete(request).await.unwrap().choices[0].token_ids, call.choices[0].token_ids);
}

#[tokio::test]
async fn serve_streams_the_real_model_as_the_cpu_does() {
    let (model, _turn) = real_model().await;
    let request = GenerateRequest {
        prompt: Some("The capital of France is".into()),
        sampling: Some(Sampling { temperature: Some(0.0), ..Sampling::default() }),
        max_tokens: Some(4),
        ..GenerateRequest::default()
    };
    let mut on_card = baton(&["serve", "--device=cuda", "--model", model, "--kv-tokens=256"]);
    on_card
        .args(["--listen=127.0.0.1:0", "--http-listen=127.0.0.1:0"])
        .envs(emulator::environment(&LIBRARIES, &[]));
    let server = Server::start(&mut on_card).await;
    assert_eq!(server.workers().await[0].device, "cuda Emulated GPU");
    let mut call = server.open(request.clone()).await;
    call.finish().await;

    let on_cpu =
        Server::start(&mut serve_command(&["--model", model])).await.complete(request).await.unwrap();
    assert_eq!(call.choices[0].token_ids, on_cpu.choices[0].token_ids);
    assert!(call.choices[0].text.starts_with(" Paris"), "{:?}", call.choices[0].text);
}

#[tokio::test]
async fn equivalence_holds_where_small_batches_must_borrow_an_algorithm() {
    let environment = emulator::environment(&LIBRARIES, &[("MATMUL", "heuristic-varies")]);
    let workers = |flags: &[&str]| cuda_worker(&environment, 1, flags);
    assert_eq!(Plain::record(&workers).await.compare(workers(&["--kv-tokens=2048"])).await, Ok(0));
}

#[tokio::test]
async fn auto_names_an_unusable_card_instead_of_taking_the_cpu() {
    let environment = emulator::environment(&LIBRARIES, &[("DRIVER_VERSION", "11080")]);
    let worker = worker_command(&tiny("llama"), &["--device=auto"]).envs(environment).output().await.unwrap();
    let complaint = String::from_utf8_lossy(&worker.stderr);
    assert!(worker.status.code() == Some(1) && complaint.contains("supports CUDA 11.8"), "{worker:?}");
}

#[tokio::test]
async fn a_failed_rank_ends_its_worker_and_the_stream_goes_on_elsewhere() {
    // The ranks make eleven exchanges in a step, so this count is reached after start-up and before the stream ends.
    let failing = emulator::environment(&LIBRARIES, &[("RANK_FAILS_AFTER", "600")]);
    let mut doomed = Server::start(&mut cuda_worker(&failing, 2, &["--speculate=off"])).await;
    let sound = Server::start(&mut cuda_worker(&emulator::environment(&LIBRARIES, &[]), 2, &[])).await;
    let router = Server::router(&[&doomed, &sound], &[]).await;
    let drain = async |undo| {
        let request = DrainWorkerRequest { address: sound.address.clone(), undo };
        router.admin().await.drain_worker(request).await.unwrap();
    };

    let request = continue_ids(40..50, 110);
    let mut expected = Server::router(&[&sound], &[]).await.complete(request.clone()).await.unwrap();
    drain(false).await;
    router.await_ready_workers(1).await;
    let mut call = router.open(request).await;
    drain(true).await;
    call.finish().await;
    assert_eq!(call.choices[0].token_ids, expected.choices.remove(0).token_ids);
    assert!(!doomed.exit().await.success());
}

#[tokio::test]
async fn an_old_card_fails_the_doctor_and_the_worker_with_one_sentence() {
    let environment = emulator::environment(&LIBRARIES, &[("CAPABILITY", "75")]);
    let sentence = "GPU 0 (Emulated GPU) has compute capability 7.5; use a card of 8.0 (Ampere) or newer";
    let doctor = baton(&["doctor"]).envs(environment.clone()).output().await.unwrap();
    assert!(
        !doctor.status.success() && String::from_utf8_lossy(&doctor.stdout).contains(sentence),
        "{doctor:?}"
    );

    let worker = cuda_worker(&environment, 1, &[]).output().await.unwrap();
    let complaint = String::from_utf8_lossy(&worker.stderr);
    assert!(worker.status.code() == Some(1) && complaint.contains(sentence), "{worker:?}");
    assert_eq!(complaint.lines().count(), 1, "{complaint}");
}
