//! The tables of `baton status`: the workers, then each model's queue and latencies.

use std::time::Duration;

use baton_proto::v1::{Latency, ListWorkersResponse, ModelStatus, TierStatus, WorkerStatus};
use comfy_table::{Table, presets};

use super::{is_linked, role_name, seconds, state_name};

const WORKER_COLUMNS: [&str; 16] = [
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
];
const MODEL_COLUMNS: [&str; 8] =
    ["MODEL", "WORKERS", "RUNNING", "QUEUED I/S/B", "QUEUE", "FIRST TOKEN", "PER TOKEN", "CACHE HITS"];
const LEGEND: &str = "I/S/B: interactive, standard, batch. Latencies: p50/p99 over the last minute.";
/// Fills a cell that has no value.
const BLANK: &str = "-";

/// An earlier reply of the same router, from which rates are computed.
pub(super) struct EarlierReply<'a> {
    pub(super) fleet: &'a ListWorkersResponse,
    pub(super) age: Duration,
}

pub(super) fn fleet(fleet: &ListWorkersResponse) -> String {
    render(fleet, model_table(&MODEL_COLUMNS, fleet.models.iter().map(model_row)))
}

/// As [`fleet`], with a column for each model's output tokens per second since `earlier`.
pub(super) fn fleet_with_rates(fleet: &ListWorkersResponse, earlier: Option<&EarlierReply>) -> String {
    let rows = fleet.models.iter().map(|model| {
        let rate = earlier.and_then(|earlier| output_rate(model, earlier));
        let mut row = model_row(model);
        row.push(rate.map_or(BLANK.into(), |rate| format!("{rate:.0}")));
        row
    });
    render(fleet, model_table(&[&MODEL_COLUMNS[..], &["TOKENS/S"]].concat(), rows))
}

fn render(fleet: &ListWorkersResponse, model_table: String) -> String {
    let mut sections = vec![table(&WORKER_COLUMNS, fleet.workers.iter().map(worker_row))];
    // A router of an earlier release reports no models.
    if !fleet.models.is_empty() {
        sections.push(model_table);
    }
    sections.push(format!("{} queued in the router", fleet.queued));
    sections.join("\n\n")
}

fn model_table(columns: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    format!("{}\n {LEGEND}", table(columns, rows))
}

fn table(columns: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(columns.iter().copied()).add_rows(rows);
    table.trim_fmt()
}

fn worker_row(worker: &WorkerStatus) -> Vec<String> {
    if !is_linked(worker) {
        return vec![worker.address.clone(), state_name(worker).into(), worker.loading_model.clone()];
    }
    vec![
        worker.address.clone(),
        state_name(worker).into(),
        worker.model.clone(),
        worker.device.clone(),
        role_name(worker).into(),
        worker.running.to_string(),
        worker.waiting.to_string(),
        format!("{}/{}", worker.used_pages, worker.total_pages),
        worker.cached_pages.to_string(),
        tier_cell(worker.host.as_ref()),
        tier_cell(worker.disk.as_ref()),
        worker.preemptions.to_string(),
        worker.host_adapters.to_string(),
        format!("{}/{}", worker.device_adapters, worker.adapter_slots),
        worker.revision.clone(),
        worker.fingerprint.clone(),
    ]
}

fn tier_cell(tier: Option<&TierStatus>) -> String {
    tier.map_or(BLANK.into(), |tier| format!("{}/{}", tier.cached_pages, tier.total_pages))
}

fn model_row(model: &ModelStatus) -> Vec<String> {
    let cache_hits = match model.prompt_tokens {
        0 => BLANK.into(),
        prompt_tokens => format!("{:.0}%", 100.0 * model.cached_tokens as f64 / prompt_tokens as f64),
    };
    vec![
        model.name.clone(),
        model.ready_workers.to_string(),
        model.running.to_string(),
        format!("{}/{}/{}", model.queued_interactive, model.queued_standard, model.queued_batch),
        latency_cell(model.queue.as_ref()).unwrap_or(BLANK.into()),
        latency_cell(model.first_token.as_ref()).unwrap_or(BLANK.into()),
        latency_cell(model.per_token.as_ref()).unwrap_or(BLANK.into()),
        cache_hits,
    ]
}

fn latency_cell(latency: Option<&Latency>) -> Option<String> {
    let p50 = seconds(latency?.p50)?;
    let p99 = seconds(latency?.p99)?;
    Some(if p50 >= 1.0 {
        format!("{p50:.1}/{p99:.1} s")
    } else {
        format!("{:.1}/{:.1} ms", p50 * 1e3, p99 * 1e3)
    })
}

/// `None` if the model is new, or if its total has fallen because the router has restarted.
fn output_rate(model: &ModelStatus, earlier: &EarlierReply) -> Option<f64> {
    let before = earlier.fleet.models.iter().find(|before| before.name == model.name)?;
    let tokens = model.output_tokens.checked_sub(before.output_tokens)?;
    Some(tokens as f64 / earlier.age.as_secs_f64())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fleet_with_output(output_tokens: u64) -> ListWorkersResponse {
        let latency = |p50_millis, p99_millis| Latency {
            p50: Duration::from_millis(p50_millis).try_into().ok(),
            p99: Duration::from_millis(p99_millis).try_into().ok(),
            ..Latency::default()
        };
        let model = ModelStatus {
            name: "llama".into(),
            ready_workers: 2,
            running: 7,
            queued_standard: 3,
            first_token: Some(latency(1500, 9600)),
            per_token: Some(latency(20, 45)),
            prompt_tokens: 400,
            cached_tokens: 100,
            output_tokens,
            ..ModelStatus::default()
        };
        ListWorkersResponse { models: vec![model], ..ListWorkersResponse::default() }
    }

    #[test]
    fn a_model_has_a_rate_unless_its_router_has_restarted() {
        let earlier = fleet_with_output(100);
        let earlier = EarlierReply { fleet: &earlier, age: Duration::from_secs(2) };
        for (output_tokens, rate) in [(160, "30"), (100, "0"), (5, "-")] {
            let text = fleet_with_rates(&fleet_with_output(output_tokens), Some(&earlier));
            let row = text.lines().find(|line| line.contains("llama")).unwrap();
            let cells = row.split_whitespace().collect::<Vec<_>>().join(" ");
            assert_eq!(cells, format!("llama 2 7 0/3/0 - 1.5/9.6 s 20.0/45.0 ms 25% {rate}"));
        }
    }

    #[test]
    fn a_router_that_reports_no_models_gets_no_table_of_them() {
        let text = fleet(&ListWorkersResponse { queued: 4, ..ListWorkersResponse::default() });
        assert!(text.ends_with("\n\n4 queued in the router") && !text.contains("FIRST TOKEN"), "{text}");
    }
}
