//! Starts and ends `baton` processes.

use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};
use tokio::sync::{Mutex, MutexGuard};

/// How long any wait in a test may take. It allows for a busy machine and a first download, and only ends hangs.
const PATIENCE: Duration = Duration::from_secs(600);

pub(crate) fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(path).canonicalize().unwrap()
}

/// A tiny random checkpoint with a tokenizer and a chat template.
pub(crate) fn tiny(architecture: &str) -> String {
    fixture("models").join(architecture).to_str().unwrap().into()
}

/// The real model's id. Tests that use it take turns, as each keeps every core busy.
pub(crate) async fn real_model() -> (&'static str, MutexGuard<'static, ()>) {
    static TURN: Mutex<()> = Mutex::const_new(());
    ("HuggingFaceTB/SmolLM2-135M-Instruct", TURN.lock().await)
}

pub(crate) async fn patiently<T>(what: &str, work: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, work).await.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}

/// Polls until `check` gives something.
pub(crate) async fn eventually<T>(what: &str, mut check: impl AsyncFnMut() -> Option<T>) -> T {
    patiently(what, async {
        loop {
            if let Some(found) = check().await {
                return found;
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    })
    .await
}

/// The binary, with no settings from the environment of the tests.
pub(crate) fn baton(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_baton"));
    for (name, _) in
        std::env::vars().filter(|(name, _)| name.starts_with("BATON_") || name.starts_with("OTEL_"))
    {
        command.env_remove(name);
    }
    command
        .args(arguments)
        .env("RUST_LOG", std::env::var("RUST_LOG").unwrap_or("error".into()))
        .kill_on_drop(true);
    command
}

/// A worker on a free port, on the CPU unless `flags` say otherwise.
pub(crate) fn worker_command(model: &str, flags: &[&str]) -> Command {
    let mut command = baton(&["worker", "--model", model]);
    command.args(flags).env("BATON_LISTEN", "127.0.0.1:0").env("BATON_DEVICE", "cpu");
    command
}

/// A router on free ports.
pub(crate) fn router_command(workers: &[&Server], flags: &[&str]) -> Command {
    let mut command = baton(&["router"]);
    command.args(workers.iter().flat_map(|worker| ["--worker", &worker.address])).args(flags);
    command.env("BATON_LISTEN", "127.0.0.1:0").env("BATON_HTTP_LISTEN", "127.0.0.1:0");
    command
}

/// `baton serve` on free ports.
pub(crate) fn serve_command(flags: &[&str]) -> Command {
    let mut command = baton(&["serve", "--device=cpu"]);
    command.args(flags).env("BATON_LISTEN", "127.0.0.1:0").env("BATON_HTTP_LISTEN", "127.0.0.1:0");
    command
}

/// Runs a command to its end. Gives whether it succeeded, its standard output, and its standard error.
pub(crate) async fn run(mut command: Command, input: &str) -> (bool, String, String) {
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).await.unwrap();
    let output = patiently("the command", child.wait_with_output()).await.unwrap();
    (
        output.status.success(),
        String::from_utf8(output.stdout).unwrap(),
        String::from_utf8(output.stderr).unwrap(),
    )
}

/// A running router, worker or `serve`. It is killed when dropped.
pub(crate) struct Server {
    pub(crate) address: String,
    child: Child,
    output: Lines<BufReader<ChildStdout>>,
    /// The lines of its standard output that have been read.
    lines: Vec<String>,
}

impl Server {
    /// Returns once the process listens, which may be before it is ready.
    pub(crate) async fn spawn(command: &mut Command) -> Self {
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        let output = BufReader::new(child.stdout.take().unwrap()).lines();
        let mut server = Self { address: String::new(), child, output, lines: Vec::new() };
        server.address = server.line("listening on ").await;
        server
    }

    /// Returns once the process is ready.
    pub(crate) async fn start(command: &mut Command) -> Self {
        let mut server = Self::spawn(command).await;
        server.line("ready").await;
        server
    }

    pub(crate) async fn worker(model: &str, flags: &[&str]) -> Self {
        Self::start(&mut worker_command(model, flags)).await
    }

    /// Returns once all its workers are ready.
    pub(crate) async fn router(workers: &[&Self], flags: &[&str]) -> Self {
        let router = Self::start(&mut router_command(workers, flags)).await;
        router.await_ready_workers(workers.len()).await;
        router
    }

    /// The rest of the first line of its standard output that starts with `prefix`.
    pub(crate) async fn line(&mut self, prefix: &str) -> String {
        loop {
            if let Some(rest) = self.lines.iter().find_map(|line| line.strip_prefix(prefix)) {
                return rest.into();
            }
            let line = patiently(prefix, self.output.next_line()).await.unwrap();
            self.lines.push(line.unwrap_or_else(|| panic!("the process ended before it printed {prefix:?}")));
        }
    }

    pub(crate) fn pid(&self) -> u32 {
        self.child.id().unwrap()
    }

    /// The process ids of the workers of `serve`.
    pub(crate) async fn children(&self) -> Vec<u32> {
        let mut pgrep = Command::new("pgrep");
        pgrep.args(["-P", &self.pid().to_string()]);
        run(pgrep, "").await.1.lines().map(|pid| pid.parse().unwrap()).collect()
    }

    pub(crate) fn signal(&self, signal: Signal) {
        send(self.pid(), signal);
    }

    pub(crate) async fn exit(&mut self) -> ExitStatus {
        patiently("the process to end", self.child.wait()).await.unwrap()
    }
}

pub(crate) fn send(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

/// A router over one worker.
pub(crate) async fn pair(model: &str, worker_flags: &[&str]) -> (Server, Server) {
    let worker = Server::worker(model, worker_flags).await;
    (Server::router(&[&worker], &[]).await, worker)
}
