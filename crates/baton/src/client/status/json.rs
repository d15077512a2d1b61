//! The output of `baton status --json`. Fields are named as in `admin.proto`, and durations are in seconds.

use baton_proto::v1::{Latency, ListWorkersResponse, ModelStatus, TierStatus, WorkerStatus};
use serde_json::{Value, json};

use super::{is_linked, role_name, seconds, state_name};

pub(super) fn fleet(fleet: &ListWorkersResponse) -> Value {
    json!({
        "queued": fleet.queued,
        "models": fleet.models.iter().map(model).collect::<Value>(),
        "workers": fleet.workers.iter().map(worker).collect::<Value>(),
    })
}

fn model(model: &ModelStatus) -> Value {
    json!({
        "name": model.name,
        "ready_workers": model.ready_workers,
        "running": model.running,
        "queued_interactive": model.queued_interactive,
        "queued_standard": model.queued_standard,
        "queued_batch": model.queued_batch,
        "queue": model.queue.as_ref().map(latency),
        "first_token": model.first_token.as_ref().map(latency),
        "per_token": model.per_token.as_ref().map(latency),
        "prompt_tokens": model.prompt_tokens,
        "cached_tokens": model.cached_tokens,
        "output_tokens": model.output_tokens,
    })
}

fn latency(latency: &Latency) -> Value {
    json!({
        "samples": latency.samples,
        "p50_seconds": seconds(latency.p50),
        "p90_seconds": seconds(latency.p90),
        "p99_seconds": seconds(latency.p99),
    })
}

fn worker(worker: &WorkerStatus) -> Value {
    if !is_linked(worker) {
        let model = Some(&worker.loading_model).filter(|name| !name.is_empty());
        return json!({ "address": worker.address, "state": state_name(worker), "model": model });
    }
    json!({
        "address": worker.address,
        "state": state_name(worker),
        "model": worker.model,
        "revision": worker.revision,
        "fingerprint": worker.fingerprint,
        "device": worker.device,
        "tensor_parallel": worker.tensor_parallel,
        "role": role_name(worker),
        "running": worker.running,
        "waiting": worker.waiting,
        "preemptions": worker.preemptions,
        "page_tokens": worker.page_tokens,
        "total_pages": worker.total_pages,
        "used_pages": worker.used_pages,
        "cached_pages": worker.cached_pages,
        "host": worker.host.as_ref().map(tier),
        "disk": worker.disk.as_ref().map(tier),
        "peer_bytes_per_second": worker.peer_bytes_per_second,
        "adapter_slots": worker.adapter_slots,
        "device_adapters": worker.device_adapters,
        "host_adapters": worker.host_adapters,
    })
}

fn tier(tier: &TierStatus) -> Value {
    json!({
        "total_pages": tier.total_pages,
        "cached_pages": tier.cached_pages,
        "bytes_per_second": tier.bytes_per_second,
    })
}
