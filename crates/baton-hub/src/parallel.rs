//! Runs requests on threads of their own, since the caller's may belong to an async runtime.

use std::panic::resume_unwind;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

/// How many of the hub's files are fetched at once, each on its own connection.
pub(crate) const CONNECTIONS: usize = 8;

/// Runs `work` on a new thread, where it may block, and waits for its result.
pub(crate) fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join()).unwrap_or_else(|panic| resume_unwind(panic))
}

/// Gives the result of `work` for each item in order, or the error that came first. `work` also gets a
/// function that says whether another item has failed, so that it can stop early.
pub(crate) fn map<I: Sync, T: Send + Sync, E: Send + Sync>(
    items: &[I],
    work: impl Fn(&I, &dyn Fn() -> bool) -> Result<T, E> + Sync,
) -> Result<Vec<T>, E> {
    let results: Vec<OnceLock<T>> = items.iter().map(|_| OnceLock::new()).collect();
    let next = AtomicUsize::new(0);
    let first_error = OnceLock::new();
    let has_failed = || first_error.get().is_some();
    let take_items = || {
        while !has_failed() {
            let index = next.fetch_add(1, Ordering::Relaxed);
            let Some(item) = items.get(index) else { return };
            match work(item, &has_failed) {
                Ok(result) => _ = results[index].set(result),
                Err(error) => _ = first_error.set(error),
            }
        }
    };
    thread::scope(|scope| {
        for _ in 0..CONNECTIONS.min(items.len()) {
            scope.spawn(take_items);
        }
    });
    match first_error.into_inner() {
        Some(error) => Err(error),
        None => Ok(results.into_iter().filter_map(OnceLock::into_inner).collect()),
    }
}
