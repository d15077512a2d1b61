//! How much of the host's memory this worker may use.

use sysinfo::{MemoryRefreshKind, Process, ProcessRefreshKind, ProcessesToUpdate, RefreshKind, System};

use crate::WorkerConfig;

/// This worker's part of the host's memory, in bytes.
pub(crate) fn own_memory(config: &WorkerConfig) -> Option<usize> {
    Some(usable_memory()? as usize / config.share.count.get())
}

/// [`own_memory`] divided by `divisor`. If the memory is unknown, the result is too large to limit anything.
pub(crate) fn memory_share(config: &WorkerConfig, divisor: usize) -> usize {
    own_memory(config).unwrap_or(usize::MAX) / divisor
}

/// The machine's memory, or the lowest limit of this process's cgroup and its ancestors. It is the total
/// rather than what is free now, so that a restarted worker gets a KV pool of the same size as before.
fn usable_memory() -> Option<u64> {
    let mut system = System::new_with_specifics(
        RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram()),
    )
    .ok()?;
    let pid = sysinfo::get_current_pid().ok()?;
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, ProcessRefreshKind::nothing());
    // The root cgroup's limit is that of the container. It can be read even if the process's own cgroup cannot be
    // found.
    let cgroups = [system.process(pid).and_then(Process::cgroup_limits), system.cgroup_limits()];
    let limits = cgroups.into_iter().flatten().map(|limits| limits.total_memory);
    Some(limits.fold(system.total_memory(), u64::min)).filter(|&bytes| bytes > 0)
}
