//! Real processes beside callers that take all that the limits allow.

#[path = "../../../baton-router/tests/router/support/extremes.rs"]
mod extremes;

use baton_proto::v1::TokenizeRequest;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::process::Command;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

use crate::caller::continue_ids;
use crate::process::{Server, eventually, pair, patiently, tiny, worker_command};

const MOST_GROWTH: u64 = 300_000_000;

/// The most memory that the process has had, in bytes.
fn peak_memory(server: &Server) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.pid())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    1024 * line.trim().trim_end_matches(" kB").parse::<u64>().unwrap()
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "reads /proc")]
async fn calls_at_several_limits_at_once_change_no_innocent_token_and_take_little_memory() {
    let (router, worker) = pair(&tiny("qwen3"), &["--kv-tokens=32768", "--tool-format=hermes"]).await;
    let innocent = async || router.complete(continue_ids(10..30, 20)).await.unwrap().choices;
    let alone = innocent().await;
    let channel = router.channel().await;
    let before = [&router, &worker].map(peak_memory);

    let storm = async {
        let dense = TokenizeRequest { prompt: Some("a1 ".repeat(400_000)), ..TokenizeRequest::default() };
        let mut client = router.inference().await;
        let (served, tokenized) =
            tokio::join!(extremes::call_all(&channel, 100..116), client.tokenize(dense));
        assert!(served >= 8 && tokenized.is_ok(), "{served} were served; {:?}", tokenized.err());
    };
    let innocents = async {
        loop {
            assert_eq!(innocent().await, alone);
        }
    };
    tokio::select! {
        () = patiently("the calls", storm) => {}
        never = innocents => never,
    }
    router.await_idle().await;
    for ((name, process), before) in [("router", &router), ("worker", &worker)].into_iter().zip(before) {
        let growth = peak_memory(process) - before;
        assert!(growth < MOST_GROWTH, "the {name} grew by {growth} bytes");
    }
}

/// A router whose limits on open files are set by these `ulimit` commands.
async fn limited_router(limits: &str, worker: &Server) -> Server {
    let mut command = Command::new("sh");
    command.args(["-c", &format!("{limits} && exec \"$@\""), "sh", env!("CARGO_BIN_EXE_baton"), "router"]);
    command.args(["--listen=127.0.0.1:0", "--http-listen=127.0.0.1:0", "--worker", &worker.address]);
    Server::start(command.env_clear().env("RUST_LOG", "error").kill_on_drop(true)).await
}

async fn idle_connections(address: &str, count: usize) -> Vec<TcpStream> {
    let mut connections = Vec::new();
    for _ in 0..count {
        connections.push(TcpStream::connect(address).await.unwrap());
    }
    connections
}

async fn get(address: &str, path: &str) -> Option<String> {
    let mut socket = TcpStream::connect(address).await.ok()?;
    let mut response = String::new();
    socket.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await.ok()?;
    socket.read_to_string(&mut response).await.ok()?;
    Some(response).filter(|response| response.starts_with("HTTP/1.0 200"))
}

#[tokio::test]
async fn idle_connections_stop_neither_probes_nor_links_whatever_the_limit_on_open_files() {
    let model = tiny("llama");
    let mut worker = Server::worker(&model, &[]).await;

    let mut router = limited_router("ulimit -S -n 128", &worker).await;
    let http = router.line("HTTP on ").await;
    let idle = idle_connections(&http, 150).await;
    assert!(patiently("the models", get(&http, "/v1/models")).await.is_some(), "the soft limit is raised");
    drop((idle, router));

    let mut router = limited_router("ulimit -n 256", &worker).await;
    let http = router.line("HTTP on ").await;
    let mut early_caller = router.inference().await;
    let _idle = (idle_connections(&http, 270).await, idle_connections(&router.address, 270).await);
    eventually("an HTTP probe", async || get(&http, "/healthz").await).await;
    let probe =
        async || HealthClient::new(router.channel().await).check(HealthCheckRequest::default()).await.ok();
    eventually("a gRPC probe", probe).await;
    assert_eq!(get(&http, "/v1/models").await, None);

    worker.signal(rustix::process::Signal::KILL);
    worker.exit().await;
    let _successor = Server::start(&mut worker_command(&model, &["--listen", &worker.address])).await;
    eventually("a new link", async || early_caller.complete(continue_ids(10..20, 2)).await.ok()).await;
}
