//! Turns files into tiles, off the step loop.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use baton_core::{Error, PageHash, Reason, Result, Tile};
use baton_engine::Decoding;
use baton_media::ImagePreprocessor;
use tokio::sync::Semaphore;

use crate::memory::CallerMemory;
use crate::model::Model;
use crate::pool::{Pool, width};
use crate::{WorkerConfig, device};

/// An image that would take more than one part in so many of the worker's memory is refused. It could end the worker.
const MOST_MEMORY_SHARE: usize = 2;

/// The answer to a [`Decoding`].
pub(crate) struct Decoded {
    pub(crate) decoding: Decoding,
    pub(crate) tiles: Result<Vec<Tile>>,
}

pub(crate) struct ImageDecoder {
    /// Fair among cache roots.
    pool: Pool<PageHash>,
    budget: Arc<Budget>,
}

/// The memory of the decodings that are running. One that needs more than all of it runs alone.
struct Budget {
    /// A permit is a MiB.
    free: Semaphore,
    permits: u32,
    /// The most that any one may take.
    most_bytes: usize,
}

impl ImageDecoder {
    pub(crate) fn new(config: &WorkerConfig, memory: &CallerMemory) -> Self {
        let most_bytes = device::memory_share(config, MOST_MEMORY_SHARE);
        let permits = permits_for(memory.decoding_bytes()).max(1);
        let budget = Budget { free: Semaphore::new(permits as usize), permits, most_bytes };
        Self { pool: Pool::new("images", width(2, 2)), budget: Arc::new(budget) }
    }

    /// Calls `on_done` on another thread, unless the engine stops waiting before the image has its turn.
    pub(crate) fn decode(
        &self,
        decoding: Decoding,
        model: Arc<Model>,
        on_done: impl FnOnce(Decoded) + Send + 'static,
    ) {
        let (budget, cost) = (Arc::clone(&self.budget), decoding.media.bytes.len() as u64);
        self.pool.spawn(decoding.priority, decoding.cache_root, cost, move || {
            let preprocessor =
                model.preprocessor.as_ref().expect("only a model that takes images is given any");
            let decode = AssertUnwindSafe(|| budget.decode(&decoding, preprocessor));
            let panicked =
                |_| Err(Error::new(Reason::Internal, "decoding the image failed; the worker's log says why"));
            if let Some(tiles) = catch_unwind(decode).unwrap_or_else(panicked).transpose() {
                on_done(Decoded { decoding, tiles });
            }
        });
    }
}

impl Budget {
    /// Routers limit the pixels, so only memory counts here. `None` if the image is no longer wanted.
    fn decode(&self, decoding: &Decoding, preprocessor: &ImagePreprocessor) -> Result<Option<Vec<Tile>>> {
        if !decoding.is_wanted() {
            return Ok(None);
        }
        let layout = preprocessor.lay_out(&decoding.media.bytes, u64::MAX)?;
        if layout.decoding_bytes > self.most_bytes {
            return Err(Error::invalid(format!(
                "the image has {} x {} pixels, and decoding it takes {} MiB; this worker can \
                 spare {} MiB, so scale it down",
                layout.width,
                layout.height,
                layout.decoding_bytes >> 20,
                self.most_bytes >> 20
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
