//! Turns files into tiles, off the step loop.

use std::sync::Arc;

use baton_core::{Error, PageHash, Reason, Result, Tile};
use baton_engine::DecodeRequest;
use baton_media::ImagePreprocessor;
use tokio::sync::Semaphore;

use crate::WorkerConfig;
use crate::caller_memory::CallerMemory;
use crate::host_memory::memory_share;
use crate::model::ServedModel;
use crate::thread_pool::{FairThreadPool, PoolWidth, catch_panic};

/// An image that would take more than the worker's memory divided by this is refused, as it could end the worker.
const IMAGE_MEMORY_DIVISOR: usize = 2;

/// The answer to a [`DecodeRequest`].
pub(crate) struct Decoded {
    pub(crate) decoding: DecodeRequest,
    pub(crate) tiles: Result<Vec<Tile>>,
}

pub(crate) struct ImageDecoder {
    /// Shares its threads fairly among cache roots, and so among tenants.
    pool: FairThreadPool<PageHash>,
    budget: Arc<Budget>,
}

/// The memory of the decodings that are running. A decoding that needs more than the whole budget runs alone.
struct Budget {
    /// A permit is a MiB.
    free: Semaphore,
    permits: u32,
    /// An image whose decoding takes more memory is refused.
    max_image_bytes: usize,
}

impl ImageDecoder {
    pub(crate) fn new(config: &WorkerConfig, memory: &CallerMemory) -> Self {
        let max_image_bytes = memory_share(config, IMAGE_MEMORY_DIVISOR);
        let permits = permits_for(memory.decoding_bytes()).max(1);
        let budget = Budget { free: Semaphore::new(permits as usize), permits, max_image_bytes };
        let width = PoolWidth { cores_per_thread: 2, min_threads: 2 };
        Self { pool: FairThreadPool::new("images", width.threads()), budget: Arc::new(budget) }
    }

    /// Calls `on_done` on another thread, unless the engine stops waiting before the image has its turn.
    pub(crate) fn decode(
        &self,
        decoding: DecodeRequest,
        model: Arc<ServedModel>,
        on_done: impl FnOnce(Decoded) + Send + 'static,
    ) {
        let budget = Arc::clone(&self.budget);
        let cost = decoding.media.bytes.len() as u64;
        self.pool.spawn(decoding.priority, decoding.cache_root, cost, move || {
            let preprocessor =
                model.preprocessor.as_ref().expect("only a model that takes images is given any");
            let outcome = catch_panic(Reason::Internal, "decoding the image", || {
                budget.decode(&decoding, preprocessor)
            });
            if let Some(tiles) = outcome.transpose() {
                on_done(Decoded { decoding, tiles });
            }
        });
    }
}

impl Budget {
    /// `None` if the image is no longer wanted. Routers limit the number of pixels, so this checks only the memory.
    fn decode(
        &self,
        decoding: &DecodeRequest,
        preprocessor: &ImagePreprocessor,
    ) -> Result<Option<Vec<Tile>>> {
        if !decoding.is_wanted() {
            return Ok(None);
        }
        let layout = preprocessor.lay_out(&decoding.media.bytes, u64::MAX)?;
        if layout.decoding_bytes > self.max_image_bytes {
            return Err(Error::invalid(format!(
                "the image has {} x {} pixels, and decoding it takes {} MiB; this worker can \
                 spare {} MiB, so scale it down",
                layout.width,
                layout.height,
                layout.decoding_bytes >> 20,
                self.max_image_bytes >> 20
            )));
        }
        let permits = permits_for(layout.decoding_bytes).min(self.permits);
        let _held = futures::executor::block_on(self.free.acquire_many(permits));
        let decode = || preprocessor.tiles(&decoding.media.bytes, u64::MAX, &decoding.media.spans);
        decoding.is_wanted().then(decode).transpose()
    }
}

fn permits_for(bytes: usize) -> u32 {
    bytes.div_ceil(1 << 20).try_into().unwrap_or(u32::MAX)
}
