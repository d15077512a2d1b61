//! The values of the Helm chart that deploy a simulated fleet.

use std::path::Path;

use serde_json::json;

use super::design::{FleetDesign, Speed, WorkerDesign};
use super::hardware::Hardware;
use crate::planning::{DeviceKind, gibibytes};

/// The hub id of the simulator's default model.
const DEFAULT_MODEL: &str = "meta-llama/Llama-3.1-8B-Instruct";
/// What a GPU worker asks of its host for each card, beside its host tier.
const CORES_PER_GPU: usize = 4;
const HOST_BYTES_PER_GPU: u64 = 16 << 30;
/// What a CPU worker asks for beside its model, its pool and its host tier.
const CPU_SPARE_BYTES: u64 = 1 << 30;

/// Returns YAML with one pool for each role of the fleet.
pub(super) fn values(fleet: &FleetDesign, hardware: &Hardware) -> String {
    let model = hardware.flags.model.as_deref().unwrap_or(DEFAULT_MODEL);
    let mut lines = Vec::new();
    if Path::new(model).exists() {
        lines.push(
            "# The model is a local path. Replace it with a hub id or a URL, or set modelVolume.".to_owned(),
        );
    }
    if let Speed::Datasheet(card) = &fleet.worker.speed {
        lines.push(format!("# Sized for {} cards. Add a nodeSelector if the cluster has others.", card.name));
    }
    lines.push("pools:".to_owned());
    let mut add_pool = |name: &str, role: &str, replicas: u16| {
        lines.push(format!("  - name: {name}"));
        // A JSON string is also a YAML string, whatever characters it has.
        lines.push(format!("    model: {}", json!(model)));
        lines.push(format!("    role: {role}"));
        lines.push(format!("    replicas: {replicas}"));
        lines.extend(worker_values(&fleet.worker, hardware).iter().map(|line| format!("    {line}")));
    };
    if fleet.prefill_workers == 0 {
        add_pool("default", "both", fleet.workers);
    } else {
        add_pool("prefill", "prefill", fleet.prefill_workers);
        add_pool("decode", "decode", fleet.workers - fleet.prefill_workers);
    }
    lines.join("\n") + "\n"
}

/// The keys of a pool that do not depend on its role.
fn worker_values(worker: &WorkerDesign, hardware: &Hardware) -> Vec<String> {
    let WorkerDesign { costs, storage, adapters, .. } = worker;
    let is_cpu = worker.device == DeviceKind::Cpu;
    let mut lines = vec![
        format!("device: {}", if is_cpu { "cpu" } else { "cuda" }),
        format!("tensorParallel: {}", costs.ranks),
        format!("kvHostTokens: {}", storage.kv_host_tokens),
    ];
    if storage.kv_disk_tokens > 0 {
        let disk = gibibytes(costs.tier_bytes(storage.kv_disk_tokens as usize)).ceil();
        lines.push(format!("kvDiskTokens: {} # {disk} GiB; see kvDiskVolume", storage.kv_disk_tokens));
    }
    if adapters.slots() > 0 {
        lines.push(format!("adapterSlots: {}", adapters.slots()));
    }

    let flags = &hardware.flags;
    let mut settings = Vec::new();
    settings.extend(flags.quantize.map(|quantize| format!("quantize: {quantize}")));
    if flags.kv_bits == 8.0 {
        settings.push("kv-bits: 8".to_owned());
    }
    // A GPU worker fills its card, but a CPU worker would size its pool from the memory limit below.
    if is_cpu || flags.kv_tokens.is_some() {
        settings.push(format!("kv-tokens: {}", worker.kv_tokens));
    }
    if !settings.is_empty() {
        lines.push(format!("settings: {{{}}}", settings.join(", ")));
    }

    let ranks = costs.ranks as u64;
    let host_tier_bytes = costs.tier_bytes(storage.kv_host_tokens as usize);
    let resources = |cores: usize, bytes: u64| {
        format!("{{cpu: {cores}, memory: {}Gi}}", gibibytes(bytes + host_tier_bytes).ceil())
    };
    lines.push("resources:".to_owned());
    match &worker.speed {
        Speed::Measured(rates) if is_cpu => {
            let rank_bytes = costs.rank_fixed_bytes() + costs.rank_pool_bytes(worker.kv_tokens as usize);
            let adapter_bytes = u64::from(adapters.slots()) * adapters.bytes();
            let amounts = resources(rates.threads, ranks * rank_bytes + adapter_bytes + CPU_SPARE_BYTES);
            lines.push(format!("  requests: {amounts}"));
            lines.push(format!("  limits: {amounts}"));
        }
        _ => lines.push(format!(
            "  requests: {}",
            resources(costs.ranks * CORES_PER_GPU, ranks * HOST_BYTES_PER_GPU)
        )),
    }
    lines
}
