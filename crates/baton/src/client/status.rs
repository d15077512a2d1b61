//! `baton status`.

use std::io::Write;

use anyhow::Result;
use baton_proto::v1::admin_client::AdminClient;
use baton_proto::v1::{ListWorkersRequest, WorkerState, WorkerStatus};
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
        "RUNNING",
        "WAITING",
        "PAGES USED",
        "CACHED",
        "PREEMPTED",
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
    vec![
        worker.address,
        state.into(),
        worker.model,
        worker.device,
        worker.running.to_string(),
        worker.waiting.to_string(),
        format!("{}/{}", worker.used_pages, worker.total_pages),
        worker.cached_pages.to_string(),
        worker.preemptions.to_string(),
        worker.fingerprint,
    ]
}
