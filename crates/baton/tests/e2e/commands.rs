//! `baton serve` and the commands that call it.

use std::process::Stdio;

use rustix::process::Signal;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use crate::caller::{ask, continue_ids};
use crate::process::{
    Server, baton, eventually, pair, patiently, run, send, serve_command, tiny, worker_command,
};

async fn scrape(server: &mut Server) -> String {
    let url = format!("http://{}/metrics", server.line("HTTP on ").await);
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    client.get(url).send().await.unwrap().text().await.unwrap()
}

#[tokio::test]
async fn serve_restarts_a_worker_shows_its_metrics_and_leaves_no_child_behind() {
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
        let metrics = scrape(&mut server).await;
        assert_eq!(metrics.matches("# TYPE baton_worker_step_seconds ").count(), 1, "{metrics}");
        for worker in &workers {
            let sample = format!("baton_worker_kv_pages{{worker=\"{}\",model=\"llama\",", worker.address);
            assert!(metrics.contains(&sample), "{metrics} lacks {sample}");
        }
        server.signal(ending);
        assert_eq!(server.exit().await.success(), ending != Signal::KILL);
        for worker in workers {
            eventually("the worker to end", async || TcpStream::connect(&worker.address).await.err()).await;
        }
    }
}

#[tokio::test]
async fn what_cannot_start_says_why_in_one_line() {
    let taken = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let taken = taken.local_addr().unwrap().to_string();
    let empty = tempfile::tempdir().unwrap();
    let llama = tiny("llama");
    let adapter = baton_fixtures::adapter_path("lora-llama").display().to_string();
    let named = format!("--adapter=tuned={adapter}");
    let unnamed = format!("--adapter={adapter}");
    for (command, words) in [
        (serve_command(&["--model", &adapter]), "as --model, and add --adapter NAME="),
        (serve_command(&["--model", &tiny("phi3"), &named]), "it was trained on llama"),
        (serve_command(&["--model", &llama, &unnamed]), "NAME=SOURCE"),
        (serve_command(&["--workers=2", "--model", empty.path().to_str().unwrap()]), "config.json"),
        (serve_command(&["--model", &llama, "--tensor-parallel=3"]), "1, 2"),
        (serve_command(&["--model", &llama, "--listen", &taken]), "already in use"),
        (serve_command(&["--model", &llama, "--kv-tokens=99999999999"]), "lower --kv-tokens"),
        (serve_command(&["--threads=none"]), r#"--threads is "none""#),
        (serve_command(&["--treads=1"]), "a similar argument exists: '--threads'"),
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
async fn serve_says_last_that_a_worker_was_killed_while_it_loaded() {
    // The workers keep loading for as long as this hub does not answer them.
    let silent_hub = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let folder = tempfile::tempdir().unwrap();
    let log = folder.path().join("log");
    let mut command = serve_command(&["--workers=2", "--model=acme/model"]);
    command.env("HF_ENDPOINT", format!("http://{}", silent_hub.local_addr().unwrap()));
    command.env("HF_HUB_CACHE", folder.path()).env("HF_HUB_OFFLINE", "0").env("NO_PROXY", "127.0.0.1");
    command.env("RUST_LOG", "info").stderr(std::fs::File::create(&log).unwrap());

    let mut server = Server::spawn(&mut command).await;
    send(server.children().await[0], Signal::KILL);
    assert!(!server.exit().await.success());
    let log = std::fs::read_to_string(log).unwrap();
    let last_line = log.lines().last().unwrap();
    assert!(last_line.starts_with("error: a worker ended before it was ready (signal: 9"), "{log}");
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

    let status: Value = serde_json::from_str(&run(client(&["status", "--json"]), "").await.1).unwrap();
    assert_eq!(status["workers"][0]["address"], row[0]);
    assert_eq!(status["models"][0]["name"], "llama");
    assert!(status["models"][0]["prompt_tokens"].as_u64().unwrap() > 0, "{status}");
}

#[tokio::test]
async fn status_watch_outlasts_a_router_and_ends_with_its_reader() {
    let (mut router, worker) = pair(&tiny("llama"), &[]).await;
    let mut command = baton(&["status", "--watch", "--json", "--interval=0.02", "--router", &router.address]);
    let mut watch = command.stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    let mut await_frame = async |is_wanted: fn(&Value) -> bool| {
        let reading = async {
            while !is_wanted(&serde_json::from_str(&lines.next_line().await.unwrap().unwrap()).unwrap()) {}
        };
        patiently("a frame", reading).await
    };
    let is_ready = |frame: &Value| frame["workers"][0]["state"] == "ready" && frame["time"].is_string();

    await_frame(is_ready).await;
    router.signal(Signal::KILL);
    router.exit().await;
    await_frame(|frame| frame["error"].is_string()).await;
    let _restarted = Server::router(&[&worker], &["--listen", &router.address]).await;
    await_frame(is_ready).await;
    drop(lines);
    assert!(patiently("the watch to end", watch.wait()).await.unwrap().success());
}

#[tokio::test]
async fn serve_suggests_the_call_that_its_model_answers() {
    for (model, method) in [("bert", "Embed"), ("bert-reranker", "Rerank")] {
        let mut server = Server::start(&mut serve_command(&["--model", &tiny(model)])).await;
        let suggestion = server.line("  grpcurl ").await;
        assert!(suggestion.ends_with(&format!("baton.v1.Inference/{method}")), "{suggestion}");
    }
}

#[tokio::test]
async fn a_fleet_works_over_ipv6() {
    if TcpListener::bind("[::1]:0").await.is_err() {
        return eprintln!("skipped: this machine has no IPv6 loopback");
    }
    let worker = Server::worker(&tiny("llama"), &["--listen=[::1]:0"]).await;
    let router = Server::router(&[&worker], &["--listen=[::]:0", "--http-listen=[::1]:0"]).await;
    let port = router.address.strip_prefix("[::]:").unwrap();
    for host in ["[::1]", "127.0.0.1"] {
        let command = baton(&["generate", "Hi", "--max-tokens=1", "--router", &format!("{host}:{port}")]);
        let (success, _, error) = run(command, "").await;
        assert!(success, "{host}: {error}");
    }
}

#[tokio::test]
async fn max_model_len_ends_answers_and_refuses_prompts() {
    let server = Server::start(&mut serve_command(&["--model", &tiny("llama"), "--max-model-len=40"])).await;
    let reply = server.complete(continue_ids(0..30, 99)).await.unwrap();
    assert_eq!(reply.choices[0].token_ids.len(), 10);
    let refusal = server.complete(continue_ids(0..41, 1)).await.unwrap_err();
    assert!(refusal.message().contains("--max-model-len holds 40"), "{refusal}");
}
