//! `baton serve` and the commands that call it.

use rustix::process::Signal;
use tokio::net::TcpStream;

use crate::caller::{ask, continue_ids};
use crate::process::{Server, baton, eventually, run, send, serve_command, tiny, worker_command};

#[tokio::test]
async fn serve_restarts_a_worker_and_leaves_no_child_behind() {
    for ending in [Signal::TERM, Signal::INT, Signal::KILL] {
        let mut server = Server::start(&mut serve_command(&["--workers=2", "--model", &tiny("llama")])).await;
        assert!(server.line("  grpcurl -plaintext -d ").await.ends_with("baton.v1.Inference/Generate"));
        server.await_ready_workers(2).await;
        let first = server.children().await;
        send(first[0], Signal::KILL);
        let replaced = async || server.children().await.iter().any(|child| !first.contains(child));
        eventually("a restart", async || replaced().await.then_some(())).await;
        server.await_ready_workers(2).await;

        let workers = server.workers().await;
        server.signal(ending);
        assert_eq!(server.exit().await.success(), ending != Signal::KILL);
        for worker in workers {
            eventually("the worker to end", async || TcpStream::connect(&worker.address).await.err()).await;
        }
    }
}

#[tokio::test]
async fn what_cannot_start_says_why_in_one_line() {
    let taken = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (taken, empty, llama) =
        (taken.local_addr().unwrap().to_string(), tempfile::tempdir().unwrap(), tiny("llama"));
    let adapter = baton_fixtures::adapter_path("lora-llama").display().to_string();
    let (named, unnamed) = (format!("--adapter=tuned={adapter}"), format!("--adapter={adapter}"));
    for (command, words) in [
        (serve_command(&["--model", &adapter]), "as --model, and add --adapter NAME="),
        (serve_command(&["--model", &tiny("phi3"), &named]), "it was trained on llama"),
        (serve_command(&["--model", &llama, &unnamed]), "NAME=SOURCE"),
        (serve_command(&["--model", empty.path().to_str().unwrap()]), "config.json"),
        (serve_command(&["--model", &llama, "--tensor-parallel=3"]), "1, 2"),
        (serve_command(&["--model", &llama, "--listen", &taken]), "already in use"),
        (serve_command(&["--model", &llama, "--kv-tokens=99999999999"]), "lower --kv-tokens"),
        (serve_command(&["--threads=none"]), r#"--threads is "none""#),
        (worker_command(&llama, &["--listen", &taken]), "already in use"),
        (worker_command(&llama, &["--attention-sinks=4"]), "set sliding-window too"),
        (worker_command(&llama, &["--max-model-len=999999"]), "at most the model's context"),
        (baton(&["router"]), "--worker"),
        (baton(&["--config=missing.toml", "status"]), "cannot read missing.toml"),
    ] {
        let (success, _, error) = run(command, "").await;
        assert!(!success && error.lines().count() == 1 && error.contains(words), "{error:?} lacks {words:?}");
    }
}

#[tokio::test]
async fn generate_chat_and_status_talk_to_a_router() {
    let server = Server::start(&mut serve_command(&["--model", &tiny("llama")])).await;
    let client = |arguments: &[&str]| {
        let mut command = baton(arguments);
        command.env("BATON_ROUTER", &server.address);
        command
    };
    let mut request = ask("Hi", 20);
    let first = server.complete(request.clone()).await.unwrap().choices.remove(0).text;
    request.messages.extend(ask(&first, 20).messages.into_iter().chain(ask("Go on", 20).messages));
    request.messages[1].role = "assistant".into();
    let second = server.complete(request).await.unwrap().choices.remove(0).text;

    let flags = ["--seed=1", "--temperature=1", "--max-tokens=20"];
    assert_eq!(run(client(&[&["generate", "Hi"], &flags[..]].concat()), "").await.1, format!("{first}\n"));
    assert_eq!(
        run(client(&[&["chat"], &flags[..]].concat()), "Hi\n\nGo on\n").await.1,
        format!("{first}\n{second}\n")
    );
    let (success, _, error) = run(client(&["generate", "Hi", "--temperature", "-1"]), "").await;
    assert!(!success && error.starts_with("error: temperature is -1"), "{error}");

    let table = run(client(&["status"]), "").await.1;
    let row: Vec<_> = table.lines().nth(1).unwrap().split_whitespace().take(4).collect();
    assert_eq!(row, [&*server.workers().await[0].address, "ready", "llama", "cpu"]);
}

#[tokio::test]
async fn max_model_len_ends_answers_and_refuses_prompts() {
    let server = Server::start(&mut serve_command(&["--model", &tiny("llama"), "--max-model-len=40"])).await;
    let reply = server.complete(continue_ids(0..30, 99)).await.unwrap();
    assert_eq!(reply.choices[0].token_ids.len(), 10);
    let refusal = server.complete(continue_ids(0..41, 1)).await.unwrap_err();
    assert!(refusal.message().contains("--max-model-len holds 40"), "{refusal}");
}
