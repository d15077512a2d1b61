//! Runs independent simulations at the same time.

use std::num::NonZeroUsize;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;

/// Returns the result of `work` for each case, in order. The number of cores changes no result.
pub(super) fn on_all_cores<C: Sync, T: Send + Sync>(
    cases: &[C],
    work: impl Fn(&C) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let results: Vec<_> = cases.iter().map(|_| OnceLock::new()).collect();
    let next = AtomicUsize::new(0);
    let cores = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
    std::thread::scope(|scope| {
        for _ in 0..cores.min(cases.len()) {
            scope.spawn(|| {
                let indices = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
                for index in indices.take_while(|&index| index < cases.len()) {
                    results[index].get_or_init(|| work(&cases[index]));
                }
            });
        }
    });
    results.into_iter().filter_map(OnceLock::into_inner).collect()
}
