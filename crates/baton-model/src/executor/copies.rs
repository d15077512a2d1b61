//! Queues copies of pages on the ranks, and waits for them on a thread of its own, so that the engine never does.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

use baton_engine::DeviceError;

use super::failure::FirstFailure;
use super::messages::{Command, Reply};
use super::{ModelExecutor, Result, require, unexpected_reply};
use crate::CopyReceipt;
use crate::pages::{CopyBatch, HostPage, HostPagePool, PageCopy, RankCopies};
use crate::program::PageLayout;

/// A batch of copies that has been sent to the ranks.
pub(super) struct QueuedCopies {
    batch: Arc<CopyBatch>,
    /// Each rank sends one receipt, once it has dropped its reference to the batch.
    receipts: Receiver<CopyReceipt>,
    on_done: Box<dyn FnOnce(CopyBatch) + Send>,
}

/// Starts the thread that waits for each batch in turn. The thread ends when the sender is dropped or a rank fails.
pub(super) fn start_waiter(ranks: usize, failure: Arc<FirstFailure>) -> Result<Sender<QueuedCopies>> {
    let (sender, queue) = mpsc::channel();
    let wait_for_all = move || {
        for QueuedCopies { batch, receipts, on_done } in queue.iter() {
            let wait_for_rank = |_| receipts.recv().map_err(|_| unexpected_reply())?();
            match (0..ranks).try_for_each(wait_for_rank) {
                Ok(()) => on_done(Arc::into_inner(batch).expect("every rank has let go of the batch")),
                Err(error) => {
                    // A GPU that failed may still be copying, so this host memory must never be reused.
                    std::mem::forget(batch);
                    for later in queue.try_iter() {
                        std::mem::forget(later.batch);
                    }
                    // A rank that sent no receipt reports its own failure, which has the real cause.
                    if error != unexpected_reply() {
                        failure.report(error);
                    }
                    return;
                }
            }
        }
    };
    let spawned = thread::Builder::new().name("baton-copies".into()).spawn(wait_for_all);
    spawned.map_err(|error| DeviceError(format!("cannot start the thread for page copies: {error}")))?;
    Ok(sender)
}

/// Copies take effect in order with the steps. A device may overlap them with steps that do not touch their pages.
impl ModelExecutor {
    /// The sizes of the model's pages in host memory.
    pub fn page_layout(&self) -> &PageLayout {
        &self.page_layout
    }

    /// Allocates host memory for this many pages, and pins it if that makes the device's copies faster. No step may be
    /// in flight.
    pub fn host_pool(&mut self, pages: usize) -> Result<HostPagePool> {
        let pool = HostPagePool::new(&self.page_layout, pages)?;
        self.run_or_fail(|this| {
            this.ranks[0].send(Command::Pin(Arc::clone(&pool.0))).map_err(|_| unexpected_reply())?;
            let Reply::Pinned = this.receive()? else { return Err(unexpected_reply()) };
            Ok(())
        })?;
        Ok(pool)
    }

    /// Queues copies of whole pages to host memory, and returns at once. Unless the device fails, `on_done` gets the
    /// pages on another thread, in the order of `copies`.
    pub fn export(
        &mut self,
        copies: Vec<PageCopy<HostPage>>,
        on_done: impl FnOnce(Vec<HostPage>) + Send + 'static,
    ) -> Result<()> {
        self.queue_copies(CopyBatch::Export(copies), |batch| {
            if let CopyBatch::Export(copies) = batch {
                on_done(copies.into_iter().map(|copy| copy.host).collect());
            }
        })
    }

    /// Queues copies of whole pages into the pool, and returns at once. `on_done` is called on another thread,
    /// unless the device fails.
    pub fn import(
        &mut self,
        copies: Vec<PageCopy<Arc<HostPage>>>,
        on_done: impl FnOnce() + Send + 'static,
    ) -> Result<()> {
        self.queue_copies(CopyBatch::Import(copies), |batch| {
            drop(batch);
            on_done();
        })
    }

    fn queue_copies(
        &mut self,
        batch: CopyBatch,
        on_done: impl FnOnce(CopyBatch) + Send + 'static,
    ) -> Result<()> {
        if batch.copies().next().is_none() {
            on_done(batch);
            return Ok(());
        }
        self.run_or_fail(|this| {
            for PageCopy { page, host } in batch.copies() {
                require(page.0 < this.limits.capacity.pages, "a copy of a page outside the pool")?;
                require(*host.layout() == this.page_layout, "a copy of another model's page")?;
            }
            let batch = Arc::new(batch);
            let (receipt, receipts) = mpsc::channel();
            // The ranks get clones of the `Arc`, and the waiting thread gets the original. It takes the batch back out
            // once all clones are dropped.
            let sent = this.ranks.iter().zip(&this.strips).try_for_each(|(rank, strips)| {
                let copies = RankCopies { batch: Arc::clone(&batch), strips: Arc::clone(strips) };
                rank.send(Command::CopyPages(copies, receipt.clone())).map_err(|_| unexpected_reply())
            });
            let queued = QueuedCopies { batch, receipts, on_done: Box::new(on_done) };
            this.copies.send(queued).map_err(|_| unexpected_reply()).and(sent)
        })
    }
}
