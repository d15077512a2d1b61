//! Keeps each rank on one NUMA node. Linux places memory on the node that first touches it, so the rank's weights
//! and KV pages are then local.

use std::fs;

use baton_model::Rank;

/// Binds this thread, and so the threads that it starts, to the node of `rank`. It does nothing unless the ranks
/// divide evenly among several nodes, and that node has a core for each of the `threads`.
pub(crate) fn bind(rank: Rank, threads: usize) {
    let read =
        |file: String| fs::read_to_string(format!("/sys/devices/system/node/{file}")).unwrap_or_default();
    let nodes =
        parse_list(&read("online".to_owned())).into_iter().map(|node| read(format!("node{node}/cpulist")));
    if let Some(cores) = cores_of(rank, nodes, &allowed_cores()).filter(|cores| cores.len() >= threads) {
        let bound = restrict_to(&cores);
        tracing::debug!(rank = rank.index, ?cores, bound, "chose a memory node");
    }
}

/// Reads a list such as `0-3,8`.
fn parse_list(list: &str) -> Vec<usize> {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        Some(first.parse::<usize>().ok()?..=last.parse().ok()?)
    };
    list.trim().split(',').filter_map(range).flatten().collect()
}

fn cores_of(rank: Rank, nodes: impl Iterator<Item = String>, allowed: &[usize]) -> Option<Vec<usize>> {
    let usable = |list: String| parse_list(&list).into_iter().filter(|core| allowed.contains(core)).collect();
    let mut nodes: Vec<Vec<usize>> = nodes.map(usable).filter(|cores: &Vec<_>| !cores.is_empty()).collect();
    let count = nodes.len();
    (count > 1 && rank.count.is_multiple_of(count))
        .then(|| nodes.swap_remove(rank.index * count / rank.count))
}

fn allowed_cores() -> Vec<usize> {
    // SAFETY: zeros are an empty set, the call is told its size, and every index is below its capacity.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sched_getaffinity(0, size_of::<libc::cpu_set_t>(), &mut set);
        (0..libc::CPU_SETSIZE as usize).filter(|core| libc::CPU_ISSET(*core, &set)).collect()
    }
}

/// Restricts this thread to `cores`, which must be among [`allowed_cores`]. Returns whether that worked.
fn restrict_to(cores: &[usize]) -> bool {
    // SAFETY: as in `allowed_cores`.
    unsafe {
        let mut set = std::mem::zeroed();
        cores.iter().for_each(|core| libc::CPU_SET(*core, &mut set));
        libc::sched_setaffinity(0, size_of::<libc::cpu_set_t>(), &set) == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_spread_over_the_nodes_that_have_allowed_cores() {
        let cores = |index, count, allowed: &[usize]| {
            let nodes = ["0-1,4\n", "\n", "2-3,5\n"].map(str::to_owned);
            cores_of(Rank { index, count }, nodes.into_iter(), allowed)
        };
        let allowed = [0, 1, 2, 4, 5];
        assert_eq!(cores(1, 4, &allowed), Some(vec![0, 1, 4]));
        assert_eq!(cores(2, 4, &allowed), Some(vec![2, 5]));
        assert_eq!([cores(0, 1, &allowed), cores(0, 3, &allowed), cores(0, 2, &[0, 1])], [None, None, None]);
    }

    #[test]
    fn threads_inherit_the_binding() {
        let core = allowed_cores()[0];
        let rank = std::thread::spawn(move || {
            (restrict_to(&[core]), std::thread::spawn(allowed_cores).join().unwrap())
        });
        assert_eq!(rank.join().unwrap(), (true, vec![core]));
    }
}
