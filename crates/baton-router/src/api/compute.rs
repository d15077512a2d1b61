//! Runs the work that grows with a request, such as parsing and tokenizing, away from the threads that relay tokens.

use std::sync::Arc;

use baton_core::{Error, Reason, Result};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::size::RequestSize;
use super::{Api, Call};

/// The tokenizer's working memory for each byte of text. It works on one slice of `SLICE_BYTES` at a time.
const TOKENIZER_BYTES_PER_BYTE: usize = 400;
const SLICE_BYTES: usize = 16 << 10;
/// About how many copies of a request are made on its way to tokens.
const COPIES: usize = 16;
/// About how many copies of an image's file are made.
const FILE_COPIES: usize = 2;
/// After work on a request larger than this, free memory is returned to the system.
const RELEASE_AFTER_BYTES: usize = 1 << 20;

/// Limits how much of this work runs at once. Requests queue by size, so that none waits behind much larger
/// ones.
pub(super) struct WorkQueues {
    /// For small, medium and large requests.
    by_size: [Queue; 3],
}

struct Queue {
    /// A permit is a KiB of working memory.
    permits: Arc<Semaphore>,
    total_kib: usize,
    /// The most requests that the queue runs at once.
    threads: usize,
}

impl Queue {
    fn new(bytes: usize, threads: usize) -> Self {
        let total_kib = bytes >> 10;
        Self { permits: Arc::new(Semaphore::new(total_kib)), total_kib, threads }
    }

    /// The permits for work that needs `bytes`. Work that needs more than the queue's memory takes all of it,
    /// and so runs alone.
    fn permits_for(&self, bytes: usize) -> u32 {
        (bytes >> 10).clamp(self.total_kib / self.threads, self.total_kib) as u32
    }
}

impl WorkQueues {
    /// `bytes` is the working memory of all three queues together.
    pub(super) fn new(bytes: usize) -> Self {
        Self::for_cores(bytes, std::thread::available_parallelism().map_or(1, usize::from))
    }

    fn for_cores(bytes: usize, cores: usize) -> Self {
        let small = Queue::new(bytes / 8, 2 * cores);
        let medium = Queue::new(bytes / 4, cores);
        let large = Queue::new(bytes / 8 * 5, cores.div_ceil(2));
        Self { by_size: [small, medium, large] }
    }

    /// Waits for room to work on a request. The request may borrow spare room from a queue for larger
    /// requests, which it delays only briefly. If no queue has room, it waits in the queue for its own size.
    async fn enter(&self, request_bytes: usize, working_bytes: usize) -> OwnedSemaphorePermit {
        let index = match request_bytes >> 10 {
            ..8 => 0,
            8..256 => 1,
            256.. => 2,
        };
        let spare = self.by_size[index..].iter().find_map(|queue| {
            Arc::clone(&queue.permits).try_acquire_many_owned(queue.permits_for(working_bytes)).ok()
        });
        if let Some(permits) = spare {
            return permits;
        }
        let own = &self.by_size[index];
        let permits = Arc::clone(&own.permits).acquire_many_owned(own.permits_for(working_bytes)).await;
        permits.expect("a queue is never closed")
    }
}

/// The memory that work on an input of this size takes.
fn working_bytes(bytes: usize) -> usize {
    COPIES * bytes + TOKENIZER_BYTES_PER_BYTE * bytes.min(SLICE_BYTES)
}

impl Api {
    /// Runs `work` on a blocking thread, once there is room for an input of this `size`.
    pub(crate) async fn compute<T: Send + 'static>(
        &self,
        call: &Call,
        size: RequestSize,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let _input = call.account.charge(size.bytes);
        let bytes = size.bytes + (size.json.parsed_bytes + FILE_COPIES * size.file_bytes) / COPIES;
        // A request with many prompts queues by its whole size, not by that of one prompt.
        let permits = self.queues.enter(bytes * call.prompts, working_bytes(bytes)).await;
        let computing = tokio::task::spawn_blocking(move || {
            let _permits = permits;
            let output = work();
            // The memory is released before the permits are. The next work may run on a thread with another allocator
            // arena, which could not reuse it.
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

    #[test]
    fn work_uses_the_spare_room_of_larger_queues_within_the_memory_of_all() {
        for (mib, kib, expected) in [(128, 4, 44), (128, 16, 16), (512, 16, 35), (128, 1024, 3)] {
            let queues = WorkQueues::for_cores(mib << 20, 32);
            let bytes = kib << 10;
            let entering = || queues.enter(bytes, working_bytes(bytes)).now_or_never();
            let running: Vec<_> = std::iter::from_fn(entering).collect();
            assert_eq!(running.len(), expected, "{kib} KiB in {mib} MiB");
            assert!(running.len() * working_bytes(bytes) <= mib << 20);
        }
    }

    #[tokio::test]
    async fn work_waits_for_memory_behind_its_own_size_and_no_other() {
        let (metrics, _) = Metrics::new();
        let (fleet, _) = Fleet::new(Default::default(), Arc::clone(&metrics), Instant::now()).unwrap();
        let images = crate::api::ImageLoader::new(&Default::default()).unwrap();
        let api = Api::new(fleet, images, 128, 1 << 20);
        let call = Call::for_test(metrics);
        let release = Arc::new(Barrier::new(2));
        let released = Arc::clone(&release);
        let mut hog = Box::pin(api.compute(&call, RequestSize::plain(1 << 20), move || Ok(released.wait())));
        assert!((&mut hog).now_or_never().is_none());

        let many_prompts = Call { prompts: 128, ..call.clone() };
        let mut large = Box::pin(api.compute(&many_prompts, RequestSize::plain(4 << 10), || Ok(())));
        assert!((&mut large).now_or_never().is_none());
        for bytes in [4 << 10, 100 << 10] {
            api.compute(&call, RequestSize::plain(bytes), || Ok(())).await.unwrap();
        }
        assert!((&mut large).now_or_never().is_none());
        release.wait();
        hog.await.unwrap();
        large.await.unwrap();
    }
}
