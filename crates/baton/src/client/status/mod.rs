//! `baton status`.

use std::io::Write;

use anyhow::Result;
use baton_proto::v1::admin_client::AdminClient;
use baton_proto::v1::{ListWorkersRequest, TierStatus, WorkerRole, WorkerState, WorkerStatus};
use comfy_table::{Table, presets};

use super::ClientConfig;

pub(crate) async fn status(config: &ClientConfig) -> Result<()> {
    let client = config.client()?;
    let listing =
        client.call(|router| async { AdminClient::new(router).list_workers(ListWorkersRequest {}).await });
    let fleet = listing.await.map_err(|error| config.explain(error))?;
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header([
        "ADDRESS",
        "STATE",
        "MODEL",
        "DEVICE",
        "ROLE",
        "RUNNING",
        "WAITING",
        "PAGES USED",
        "CACHED",
        "HOST",
        "DISK",
        "PREEMPTED",
        "ADAPTERS",
        "SLOTS USED",
        "REVISION",
        "FINGERPRINT",
    ]);
    table.add_rows(fleet.workers.into_iter().map(row));
    Ok(writeln!(std::io::stdout(), "{}\n\n{} queued in the router", table.trim_fmt(), fleet.queued)?)
}

fn row(worker: WorkerStatus) -> Vec<String> {
    let state = match worker.state() {
        WorkerState::Ready => "ready",
        WorkerState::Draining => "draining",
        WorkerState::Connecting | WorkerState::Unspecified => {
            return vec![worker.address, "connecting".into()];
        }
    };
    let role = match worker.role() {
        WorkerRole::Prefill => "prefill",
        WorkerRole::Decode => "decode",
        // A router of an earlier release knows no roles.
        WorkerRole::Both | WorkerRole::Unspecified => "both",
    };
    let fill = |tier: Option<TierStatus>| {
        tier.map_or_else(|| "-".into(), |tier| format!("{}/{}", tier.cached_pages, tier.total_pages))
    };
    vec![
        worker.address,
        state.into(),
        worker.model,
        worker.device,
        role.into(),
        worker.running.to_string(),
        worker.waiting.to_string(),
        format!("{}/{}", worker.used_pages, worker.total_pages),
        worker.cached_pages.to_string(),
        fill(worker.host),
        fill(worker.disk),
        worker.preemptions.to_string(),
        worker.host_adapters.to_string(),
        format!("{}/{}", worker.device_adapters, worker.adapter_slots),
        worker.revision,
        worker.fingerprint,
    ]
}
