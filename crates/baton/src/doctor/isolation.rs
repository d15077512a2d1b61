//! Runs a stage in a process of its own, so that its crash or hang hides no later stage.

use std::collections::VecDeque;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;
use tokio::time::{Instant, sleep_until, timeout};

use super::report::StageReport;
use super::stages::Stage;
use super::{Args, flag_value};

/// How many lines of standard error a failure shows.
const LOG_LINES: usize = 12;
/// A process that is stuck in the driver may not end even when it is killed.
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) async fn run(stage: Stage, args: &Args, report: &mut StageReport) -> Result<()> {
    let mut child = command(stage, args)?.spawn().context("cannot start a stage's process")?;
    let mut events = BufReader::new(child.stdout.take().context("a stage has no output")?).split(b'\n');
    let mut errors = BufReader::new(child.stderr.take().context("a stage has no output")?).split(b'\n');
    let check_timeout = args.check_timeout();
    let mut deadline = Instant::now() + check_timeout;
    let mut log = VecDeque::new();

    // Both pipes are read to their end. The stage's workers share its standard error, and exit soon after it.
    let is_stuck = loop {
        let line = tokio::select! {
            line = next_line(&mut events, &mut errors) => line,
            () = sleep_until(deadline) => break true,
        };
        let Some(line) = line else { break false };
        match serde_json::from_slice(&line) {
            Ok(event) => {
                report.add(event);
                deadline = Instant::now() + check_timeout;
            }
            // NVIDIA's libraries also write to standard output.
            Err(_) => log.push_back(String::from_utf8_lossy(&line).into_owned()),
        }
        if log.len() > LOG_LINES {
            log.pop_front();
        }
    };
    report.log = log.into();

    if is_stuck {
        child.start_kill().ok();
    }
    match timeout(EXIT_TIMEOUT, child.wait()).await {
        _ if is_stuck => {
            report.cut_short(format!(
                "it did not end in {check_timeout:?}; if it is only slow, raise --stuck-seconds"
            ));
        }
        Ok(Ok(status)) if status.success() => {}
        Ok(Ok(status)) => report.cut_short(format!("the stage's process ended with {status}")),
        _ => report.cut_short("the stage's process did not exit".into()),
    }
    Ok(())
}

type Lines<R> = tokio::io::Split<BufReader<R>>;

/// The next line of either pipe, or `None` once both have ended.
async fn next_line(
    events: &mut Lines<tokio::process::ChildStdout>,
    errors: &mut Lines<tokio::process::ChildStderr>,
) -> Option<Vec<u8>> {
    tokio::select! {
        Ok(Some(line)) = events.next_segment() => Some(line),
        Ok(Some(line)) = errors.next_segment() => Some(line),
        else => None,
    }
}

fn command(stage: Stage, args: &Args) -> Result<Command> {
    let mut command =
        Command::new(std::env::current_exe().context("cannot find this program, to run a stage")?);
    command.args([
        "doctor",
        "--events",
        "--stage",
        &flag_value(&stage),
        "--device",
        &flag_value(&args.device),
    ]);
    command.arg(format!("--tensor-parallel={}", args.tensor_parallel));
    command.arg(format!("--stuck-seconds={}", args.stuck_seconds));
    command.args(args.model.iter().map(|model| format!("--model={model}")));
    command.args(args.storage.flags());
    if std::env::var_os("RUST_LOG").is_none() {
        command.env("RUST_LOG", "warn");
    }
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    Ok(command)
}
