//! Copies of whole pages to and from the host, on a stream of their own, so that they overlap the steps.
//!
//! Copies are queued in batches. A batch starts after everything that was queued on the steps' stream before it.
//! The steps' stream waits for a batch only if it is about to overwrite a page that the batch reads, or to use one
//! that the batch writes.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use baton_core::PageId;
use baton_engine::{Step, Transfer};
use baton_model::program::Cache;
use baton_model::{CopyReceipt, Direction, PAGE_TOKENS, RankCopies};

use crate::Result;
use crate::driver::{Event, Gpu, copy_piece};
use crate::kv_cache::KvCache;

/// The numbers of the newest batches that export and import one page. Batches count from 1, so 0 means none.
#[derive(Clone, Copy, Default)]
struct NewestBatches {
    export: u64,
    import: u64,
}

pub(crate) struct PageCopies {
    steps: Arc<Gpu>,
    copies: Arc<Gpu>,
    /// The number of cache groups that have page tables.
    groups: usize,
    /// The pages of one recurrent state.
    state_pages: usize,
    /// Recorded on the steps' stream before each batch.
    before_batch: Event,
    /// Indexed by page.
    newest: Vec<NewestBatches>,
    /// The number of batches so far.
    queued: u64,
    /// The number of the newest batch whose receipt has seen it end.
    ended: Arc<AtomicU64>,
    /// The events that mark the ends of the latest batches, oldest first. They are reused, since destroying an
    /// event waits for its stream.
    ends: VecDeque<Arc<Event>>,
}

impl PageCopies {
    pub(crate) fn new(gpu: &Arc<Gpu>, cache: &Cache, pages: usize) -> Result<Self> {
        Ok(Self {
            steps: gpu.clone(),
            copies: gpu.with_new_stream()?,
            groups: cache.groups.len(),
            state_pages: cache.state.pages(),
            before_batch: Event::new(gpu)?,
            newest: vec![NewestBatches::default(); pages],
            queued: 0,
            ended: Arc::default(),
            ends: VecDeque::new(),
        })
    }

    pub(crate) fn queue(&mut self, kv_cache: &KvCache, copies: &RankCopies) -> Result<CopyReceipt> {
        let batch = self.queued + 1;
        let direction = copies.direction();
        self.before_batch.record()?;
        self.copies.queue_after(&self.before_batch)?;
        for piece in copies.pieces() {
            copy_piece(&self.copies, direction, kv_cache.page(piece.page), piece)?;
            let newest = &mut self.newest[piece.page.index()];
            match direction {
                Direction::Export => newest.export = batch,
                Direction::Import => newest.import = batch,
            }
        }
        let end = self.spare_event()?;
        end.record()?;
        self.ends.push_back(end.clone());
        self.queued = batch;
        let ended = self.ended.clone();
        Ok(Box::new(move || end.wait().map(|()| ended.store(batch, Ordering::Release))))
    }

    fn spare_event(&mut self) -> Result<Arc<Event>> {
        let oldest_has_ended = self.ends.len() as u64 > self.queued - self.ended.load(Ordering::Acquire);
        let spare = self.ends.pop_front_if(|_| oldest_has_ended);
        spare.map_or_else(|| Event::new(&self.copies).map(Arc::new), Ok)
    }

    /// Makes the steps' stream wait for any copy that conflicts with `step`. Call it before the step's launches.
    pub(crate) fn order_step(&self, step: &Step) -> Result<()> {
        let written = step.rows.iter().flat_map(|row| {
            let first = row.position as usize / PAGE_TOKENS;
            (0..self.groups).flat_map(move |group| &step.pages[row.page_table(group)][first..])
        });
        let written_states = step
            .state_writes
            .iter()
            .flat_map(|write| &step.state_pages[write.state as usize..][..self.state_pages]);
        self.order(
            step.pages.iter().chain(&step.state_pages).copied(),
            written.chain(written_states).copied(),
        )
    }

    /// Makes the steps' stream wait for any copy that conflicts with `transfer`. Call it before the transfer's
    /// launch.
    pub(crate) fn order_transfer(&self, transfer: Transfer) -> Result<()> {
        let Transfer::Page { from, to } = transfer else { return Ok(()) };
        self.order([from, to].into_iter(), [to].into_iter())
    }

    /// Makes the steps' stream wait for imports into the `touched` pages, and for exports from the `written` ones.
    /// `touched` must include `written`.
    fn order(
        &self,
        touched: impl Iterator<Item = PageId>,
        written: impl Iterator<Item = PageId>,
    ) -> Result<()> {
        let ended = self.ended.load(Ordering::Acquire);
        if ended == self.queued {
            return Ok(());
        }
        let imports = touched.map(|page| self.newest[page.index()].import);
        let exports = written.map(|page| self.newest[page.index()].export);
        let Some(batch) = imports.chain(exports).max().filter(|&batch| batch > ended) else { return Ok(()) };
        let later_batches = (self.queued - batch) as usize;
        self.steps.queue_after(&self.ends[self.ends.len() - 1 - later_batches])
    }
}

impl Drop for PageCopies {
    fn drop(&mut self) {
        // An error can be ignored: after a failure no memory is freed, so copies that are still running do no harm.
        self.copies.finish().ok();
    }
}
