//! Runs the work that grows with a request, such as parsing and tokenizing, away from the threads that relay tokens.

use std::sync::Arc;

use baton_core::{Error, Reason, Result};
use tokio::sync::Semaphore;

use super::size::Size;
use super::{Api, Call};

/// The memory that the tokenizer needs for each byte of a slice, and the size of a slice.
const TOKENIZER_BYTES_PER_BYTE: usize = 400;
const SLICE_BYTES: usize = 16 << 10;
/// About how many copies of a request are made on its way to tokens.
const COPIES: usize = 16;
/// Work on a larger request is followed by giving its memory back to the system.
const RELEASE_AFTER_BYTES: usize = 1 << 20;

/// Requests queue by size, so that none waits behind much larger ones.
pub(super) struct Queues {
    small: Queue,
    medium: Queue,
    large: Queue,
}

struct Queue {
    /// A permit is a KiB of working memory.
    permits: Arc<Semaphore>,
    total_kib: usize,
    /// The most work that runs at once.
    threads: usize,
}

impl Queue {
    fn new(bytes: usize, threads: usize) -> Self {
        let total_kib = bytes >> 10;
        Self { permits: Arc::new(Semaphore::new(total_kib)), total_kib, threads }
    }

    /// Work that needs more than all the memory runs alone.
    fn permits_for(&self, bytes: usize) -> u32 {
        (bytes >> 10).clamp(self.total_kib / self.threads, self.total_kib) as u32
    }
}

impl Queues {
    /// `bytes` is the working memory of all of them.
    pub(super) fn new(bytes: usize) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            small: Queue::new(bytes / 8, 2 * cores),
            medium: Queue::new(bytes / 4, cores),
            large: Queue::new(bytes / 8 * 5, cores.div_ceil(2)),
        }
    }

    fn for_request(&self, bytes: usize) -> &Queue {
        match bytes >> 10 {
            ..8 => &self.small,
            8..256 => &self.medium,
            256.. => &self.large,
        }
    }
}

impl Api {
    /// Runs `work`, whose input has this size, when its queue has a thread and the memory for it.
    pub(crate) async fn compute<T: Send + 'static>(
        &self,
        call: &Call,
        size: Size,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let _input = call.account.charge(size.bytes);
        let bytes = size.bytes + size.json.parsed_bytes / COPIES;
        let working_bytes = COPIES * bytes + TOKENIZER_BYTES_PER_BYTE * bytes.min(SLICE_BYTES);
        // A request's prompts queue as the one request that they are.
        let queue = self.queues.for_request(bytes * call.prompts);
        let permits = Arc::clone(&queue.permits).acquire_many_owned(queue.permits_for(working_bytes)).await;
        let computing = tokio::task::spawn_blocking(move || {
            let _permits = permits;
            let output = work();
            // Before the next work starts, as that may be on a thread with another arena.
            if bytes > RELEASE_AFTER_BYTES {
                baton_edge::release_free_memory();
            }
            output
        });
        computing.await.map_err(|_| Error::new(Reason::Internal, "the router failed to read the request"))?
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use futures::FutureExt;
    use tokio::time::Instant;

    use super::*;
    use crate::fleet::Fleet;
    use crate::telemetry::Metrics;

    #[tokio::test]
    async fn work_waits_for_memory_behind_its_own_size_and_no_other() {
        let (metrics, _) = Metrics::new();
        let (fleet, _) = Fleet::new(Default::default(), Arc::clone(&metrics), Instant::now()).unwrap();
        let api = Api::new(fleet, metrics, 128, 1 << 20);
        let call = Call::for_test(Instant::now(), None);
        let release = Arc::new(Barrier::new(2));
        let released = Arc::clone(&release);
        let mut hog = Box::pin(api.compute(&call, Size::plain(1 << 20), move || Ok(released.wait())));
        assert!((&mut hog).now_or_never().is_none());

        let many_prompts = Call { prompts: 128, ..call.clone() };
        let mut large = Box::pin(api.compute(&many_prompts, Size::plain(4 << 10), || Ok(())));
        assert!((&mut large).now_or_never().is_none());
        for bytes in [4 << 10, 100 << 10] {
            api.compute(&call, Size::plain(bytes), || Ok(())).await.unwrap();
        }
        assert!((&mut large).now_or_never().is_none());
        release.wait();
        hog.await.unwrap();
        large.await.unwrap();
    }
}
