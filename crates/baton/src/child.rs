//! Runs `baton worker` as a child that cannot outlive this process.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::process::Stdio;

use anyhow::{Context, Result, bail};
use baton_worker::Share;
use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

use crate::run::FAILED;

/// The command of a worker that takes `share` of the machine, and listens on a free port of loopback.
pub(crate) fn worker_command(arguments: &[String], share: Share) -> Result<Command> {
    let program = std::env::current_exe().context("cannot find this program, to start its workers")?;
    let mut command = Command::new(program);
    command.arg("worker").args(arguments).arg(format!("--supervised={}/{}", share.index, share.count));
    // The arguments already hold the worker's settings, and any other `BATON_*` variable is meant for the router.
    for (name, _) in std::env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"BATON_") {
            command.env_remove(name);
        }
    }
    command.env("BATON_LISTEN", any_loopback_port().to_string());
    // A process group of its own keeps Ctrl-C from the worker, so that the router can finish its streams first.
    command.process_group(0);
    command.stdin(Stdio::piped()).stdout(Stdio::piped());
    Ok(command)
}

/// Port 0 of `127.0.0.1`, or of `::1` on a machine that lacks IPv4's loopback address.
pub(crate) fn any_loopback_port() -> SocketAddr {
    let has_ipv4 = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).is_ok();
    let ip: IpAddr = if has_ipv4 { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() };
    SocketAddr::new(ip, 0)
}

/// A running worker process.
pub(crate) struct Process {
    pub(crate) child: Child,
    output: Lines<BufReader<ChildStdout>>,
    /// The worker exits when this pipe closes. It is taken out of `child`, because `Child::wait` would close it.
    input: Option<ChildStdin>,
}

impl Process {
    pub(crate) fn spawn(command: &mut Command) -> Result<Self> {
        let mut child = command.spawn().context("cannot start a worker")?;
        let output = BufReader::new(child.stdout.take().context("a worker has no output")?).lines();
        Ok(Self { input: child.stdin.take(), child, output })
    }

    /// Gives the rest of the next line that starts with `prefix`. If the worker says that it cannot start, its cause
    /// is the error. If it ends without a word, as when it is killed, the result is `None`.
    pub(crate) async fn await_line(&mut self, prefix: &str) -> Result<Option<String>> {
        while let Some(line) = self.output.next_line().await? {
            if let Some(cause) = line.strip_prefix(FAILED) {
                bail!("{cause}");
            }
            if let Some(rest) = line.strip_prefix(prefix) {
                return Ok(Some(rest.into()));
            }
        }
        Ok(None)
    }

    /// Asks the worker to exit, and does not wait for it.
    pub(crate) fn request_exit(&mut self) {
        self.input = None;
    }
}
