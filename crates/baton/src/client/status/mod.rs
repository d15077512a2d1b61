//! `baton status`: one router's view of the fleet, once or continuously, as tables or as JSON.

mod json;
mod tables;
mod watch;

use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use baton_client::Client;
use baton_proto::v1::admin_client::AdminClient;
use baton_proto::v1::{ListWorkersRequest, ListWorkersResponse, WorkerRole, WorkerState, WorkerStatus};
use clap::Args;

use super::ClientConfig;

#[derive(Args)]
pub(crate) struct StatusArgs {
    /// Print JSON. With --watch, print one object on each line
    #[arg(long)]
    json: bool,
    /// Keep the view up to date until Ctrl-C, and wait for a router that is away
    #[arg(long)]
    watch: bool,
    /// The time between two updates of --watch
    #[arg(long, value_name = "SECONDS", default_value = "1", requires = "watch", value_parser = parse_interval)]
    interval: Duration,
}

fn parse_interval(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.01..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("it must be a number from 0.01 to 86400")
}

pub(crate) async fn status(config: &ClientConfig, args: StatusArgs) -> Result<()> {
    if args.watch {
        return watch::watch(config, &args).await;
    }
    let fleet = list_workers(&config.client()?).await.map_err(|error| config.explain(error))?;
    let text = if args.json { format!("{:#}", json::fleet(&fleet)) } else { tables::fleet(&fleet) };
    Ok(writeln!(std::io::stdout(), "{text}")?)
}

async fn list_workers(client: &Client) -> baton_client::Result<ListWorkersResponse> {
    client.call(|router| async { AdminClient::new(router).list_workers(ListWorkersRequest {}).await }).await
}

/// Whether the router has a link to the worker. Without one, it knows little more than the worker's address.
fn is_linked(worker: &WorkerStatus) -> bool {
    matches!(worker.state(), WorkerState::Ready | WorkerState::Draining)
}

fn state_name(worker: &WorkerStatus) -> &'static str {
    match worker.state() {
        WorkerState::Ready => "ready",
        WorkerState::Draining => "draining",
        WorkerState::Connecting if !worker.loading_model.is_empty() => "loading",
        WorkerState::Connecting | WorkerState::Unspecified => "connecting",
    }
}

fn role_name(worker: &WorkerStatus) -> &'static str {
    match worker.role() {
        WorkerRole::Prefill => "prefill",
        WorkerRole::Decode => "decode",
        // A router of an earlier release knows no roles.
        WorkerRole::Both | WorkerRole::Unspecified => "both",
    }
}

/// Converts a protobuf duration that may be missing.
fn seconds(duration: Option<impl TryInto<Duration>>) -> Option<f64> {
    duration?.try_into().ok().map(|duration: Duration| duration.as_secs_f64())
}
