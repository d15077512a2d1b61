//! `baton doctor`: what this machine offers, and whether Baton gives right results on it.

mod brief;
mod device;
mod isolation;
mod models;
mod report;
mod stages;

use std::num::{NonZeroU32, NonZeroUsize};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;

use self::device::DeviceChoice;
use self::models::{Model, Storage};
use self::report::{Log, Outcome, StageReport};
use self::stages::Stage;
use crate::run::say;

/// The flags of `baton doctor`.
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("deep").args(["thorough", "stage"]).multiple(true))]
pub(crate) struct Args {
    /// Prove the device: its kernels, their bits, a served fleet, several ranks and the speed
    #[arg(long)]
    thorough: bool,
    /// Run one stage of --thorough in this process, for a sanitizer or a profiler
    #[arg(long, value_name = "NAME")]
    stage: Option<Stage>,
    /// What to prove
    #[arg(long, requires = "deep", default_value = "auto")]
    device: DeviceChoice,
    /// Whose shape to run, with random weights: small, llama-3.2-1b, llama-3.1-8b, llama-3.1-8b-fp8, llama-3.1-8b-awq,
    /// qwen3-30b-a3b, a hub id, a folder, a GGUF file or a config.json [default: small, and on a GPU the others where
    /// they fit]
    #[arg(long, requires = "deep")]
    model: Option<String>,
    #[command(flatten)]
    storage: Storage,
    /// The ranks of the stages `serving` and `speed`
    #[arg(long, requires = "deep", value_name = "N", default_value = "1")]
    tensor_parallel: NonZeroUsize,
    /// A check that takes longer fails, as does one wait for a card that takes a quarter of it
    #[arg(long, requires = "deep", value_name = "SECONDS", default_value = "180")]
    stuck_seconds: NonZeroU32,
    /// Print the report as JSON, and the progress to standard error
    #[arg(long, requires = "deep")]
    json: bool,
    /// Print each event of the stage as a line of JSON, for the parent process
    #[arg(long, hide = true, requires = "stage")]
    events: bool,
}

impl Args {
    fn patience(&self) -> Duration {
        Duration::from_secs(self.stuck_seconds.get().into())
    }
}

pub(crate) fn run(args: &Args) -> Result<ExitCode> {
    if !args.thorough && args.stage.is_none() {
        return brief::run().map(|()| ExitCode::SUCCESS);
    }
    // A model that cannot be opened is the caller's mistake, and no finding about the machine.
    let model = Model::open(args.model.as_deref().unwrap_or(models::SMALL), args.storage)?;
    if let (Some(stage), true) = (args.stage, args.events) {
        stage.run(args, &model, &mut Log::new(&mut |event| say(event.to_json())));
        return Ok(ExitCode::SUCCESS);
    }

    let mut reports = Vec::new();
    for &stage in Stage::value_variants().iter().filter(|&&stage| args.stage.is_none_or(|only| only == stage))
    {
        let mut report = StageReport::start(stage, args.json);
        match args.stage {
            Some(_) => stage.run(args, &model, &mut Log::new(&mut |event| report.add(event))),
            None => crate::block_on(Some(1), isolation::run(stage, args, &mut report))?,
        }
        reports.push(report.finish());
    }
    if args.json {
        say(serde_json::to_string_pretty(
            &serde_json::json!({ "version": env!("CARGO_PKG_VERSION"), "stages": reports }),
        )?);
    } else {
        say(report::summary(&reports));
    }
    let has_failed = reports.iter().any(|report| report.outcome == Outcome::Failed);
    Ok(if has_failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

/// How a value is written on the command line.
fn flag_value(value: &impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}
