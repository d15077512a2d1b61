//! Runs `baton worker` as a child that cannot outlive this process.

use std::process::Stdio;

use anyhow::{Context, Result};
use baton_worker::Share;
use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

/// The command of a worker that takes `share` of the machine, and listens on a free port of loopback.
pub(crate) fn worker_command(arguments: &[String], Share { index, count }: Share) -> Result<Command> {
    let program = std::env::current_exe().context("cannot find this program, to start its workers")?;
    let mut command = Command::new(program);
    command.arg("worker").args(arguments).arg(format!("--supervised={index}/{count}"));
    // The arguments already hold every setting, and the rest are the router's.
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"BATON_")) {
        command.env_remove(name);
    }
    // In a group of its own, Ctrl-C reaches only the router, which first finishes its streams.
    command.env("BATON_LISTEN", "127.0.0.1:0").process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped());
    Ok(command)
}

/// One run of a worker.
pub(crate) struct Process {
    pub(crate) child: Child,
    output: Lines<BufReader<ChildStdout>>,
    /// The worker exits when this closes. `Child::wait` would close it, so it is kept apart.
    pub(crate) lifeline: Option<ChildStdin>,
}

impl Process {
    pub(crate) fn spawn(command: &mut Command) -> Result<Self> {
        let mut child = command.spawn().context("cannot start a worker")?;
        let output = BufReader::new(child.stdout.take().context("a worker has no output")?).lines();
        Ok(Self { lifeline: child.stdin.take(), child, output })
    }

    /// What follows `prefix` on the next line that starts with it, or `None` if the worker ends first.
    pub(crate) async fn await_line(&mut self, prefix: &str) -> Result<Option<String>> {
        while let Some(line) = self.output.next_line().await? {
            if let Some(rest) = line.strip_prefix(prefix) {
                return Ok(Some(rest.into()));
            }
        }
        Ok(None)
    }
}
