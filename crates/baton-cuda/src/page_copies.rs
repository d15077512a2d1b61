//! Copies of whole pages to and from the host, on a stream of their own, so that they overlap the steps.
//!
//! A batch starts after all that the steps' stream was given before it. That stream waits for a batch only if it
//! is about to overwrite a page that the batch reads, or to touch one that the batch writes.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use baton_core::PageId;
use baton_engine::{Step, Transfer};
use baton_model::program::Cache;
use baton_model::{CopyReceipt, Direction, PAGE_TOKENS, RankCopies};

use crate::Result;
use crate::driver::{Event, Gpu, copy_piece};
use crate::pool::Pool;

/// The newest batches that name one page. Batches count from 1.
#[derive(Clone, Copy, Default)]
struct NewestBatches {
    export: u64,
    import: u64,
}

pub(crate) struct PageCopies {
    steps: Arc<Gpu>,
    copies: Arc<Gpu>,
    /// The cache groups that have page tables.
    groups: usize,
    /// The pages of one recurrent state.
    state_pages: usize,
    /// Recorded on the steps' stream before each batch.
    before_batch: Event,
    /// By page.
    newest: Vec<NewestBatches>,
    /// The number of batches so far.
    queued: u64,
    /// How many of those their receipts have seen end.
    ended: Arc<AtomicU64>,
    /// The ends of the last batches, oldest first. An event is reused, since destroying one waits for its stream.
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

    pub(crate) fn queue(&mut self, pool: &Pool, copies: &RankCopies) -> Result<CopyReceipt> {
        let (batch, direction) = (self.queued + 1, copies.direction());
        self.before_batch.record()?;
        self.copies.queue_after(&self.before_batch)?;
        for piece in copies.pieces() {
            copy_piece(&self.copies, direction, pool.page(piece.page), piece)?;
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

    /// Comes before the launches of `step`.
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

    /// Comes before the launch of `transfer`.
    pub(crate) fn order_transfer(&self, transfer: Transfer) -> Result<()> {
        let Transfer::Page { from, to } = transfer else { return Ok(()) };
        self.order([from, to].into_iter(), [to].into_iter())
    }

    /// `touched` includes `written`.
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
        // After a failure nothing is freed, so copies that go on do no harm.
        self.copies.finish().ok();
    }
}
