//! `baton doctor`: what this machine offers, whether Baton gives right results on it, and what a model needs.

mod brief;
mod device;
mod isolation;
mod models;
mod report;
mod requirements;
mod stages;

use std::num::{NonZeroU32, NonZeroUsize};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;

use self::device::DeviceChoice;
use self::models::{Storage, TestModel};
use self::report::{Log, Outcome, StageReport};
use self::stages::Stage;
use crate::run::say;

/// The flags of `baton doctor`.
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("deep").args(["thorough", "stage"]).multiple(true))]
#[command(group = clap::ArgGroup::new("with_model").args(["thorough", "stage", "model"]).multiple(true))]
pub(crate) struct Args {
    /// Prove the device: its kernels, their bits, a served fleet, several ranks and the speed
    #[arg(long)]
    thorough: bool,
    /// Run one stage of --thorough in this process, for a sanitizer or a profiler
    #[arg(long, value_name = "NAME")]
    stage: Option<Stage>,
    /// The device to prove
    #[arg(long, requires = "deep", default_value = "auto")]
    device: DeviceChoice,
    /// A hub id, a folder, a GGUF file, a config.json, or a built-in shape such as small, llama-3.1-8b or
    /// qwen3-30b-a3b. Alone, say whether it is supported and what memory it needs. With --thorough, run its shape
    /// with random weights [default: the small shapes, and on a GPU the others where they fit]
    #[arg(long)]
    model: Option<String>,
    #[command(flatten)]
    storage: Storage,
    /// The ranks of the stages `serving`, `speed` and `steps`, or those to check --model for
    #[arg(long, requires = "with_model", value_name = "N", default_value = "1")]
    tensor_parallel: NonZeroUsize,
    /// A check that takes longer fails, as does one wait for a card that takes a quarter of it
    #[arg(long, requires = "deep", value_name = "SECONDS", default_value = "180")]
    stuck_seconds: NonZeroU32,
    /// Print the report as JSON, and the progress to standard error
    #[arg(long, requires = "with_model")]
    json: bool,
    /// Print each event of the stage as a line of JSON, for the parent process
    #[arg(long, hide = true, requires = "stage")]
    events: bool,
}

impl Args {
    /// How long one check may take.
    fn check_timeout(&self) -> Duration {
        Duration::from_secs(self.stuck_seconds.get().into())
    }
}

pub(crate) fn run(args: &Args) -> Result<ExitCode> {
    if !args.thorough && args.stage.is_none() {
        return match &args.model {
            Some(name) => requirements::run(name, args.storage, args.tensor_parallel.get(), args.json),
            None => brief::run().map(|()| ExitCode::SUCCESS),
        };
    }
    // A model that cannot be opened is the caller's mistake, so it is an error and not a failed check.
    let model = TestModel::open(args.model.as_deref().unwrap_or(models::SMALL), args.storage)?;
    if let Some(stage) = args.stage
        && args.events
    {
        stage.run(args, &model, &mut Log::new(&mut |event| say(event.to_json())));
        return Ok(ExitCode::SUCCESS);
    }

    let mut reports = Vec::new();
    for &stage in Stage::value_variants().iter().filter(|&&stage| args.stage.is_none_or(|only| only == stage))
    {
        let mut report = StageReport::start(flag_value(&stage), args.json);
        match args.stage {
            Some(_) => stage.run(args, &model, &mut Log::new(&mut |event| report.add(event))),
            None => crate::on_one_thread(isolation::run(stage, args, &mut report))?,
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
