//! Checks the copies of pages between a device and host memory.

use std::ops::Range;
use std::sync::{Arc, mpsc};

use baton_core::PageId;
use baton_engine::{Executor, Readback, Step};
use baton_model::{HostPage, HostPagePool, ModelExecutor, PAGE_TOKENS, PageCopy, Program};

use crate::compare::digest;
use crate::sequence::{CacheShape, Sequence};
use crate::{Outcome, SeededRng, ensure, require_same_bits};

/// The number of full pages that are copied, in each cache group.
const PAGES: usize = 3;
const PROMPT: usize = PAGES * PAGE_TOKENS;

/// A prompt's pages and its state as one executor exported them, and the logits that it gave after them.
pub struct ExportedPages {
    shape: CacheShape,
    sequence: Sequence,
    /// A sequence of other tokens in the same pages, which is run to overwrite them.
    other: Sequence,
    pages: Vec<Vec<u8>>,
    logits: Vec<f32>,
}

impl ExportedPages {
    /// The size of pool that the checks need.
    pub const KV_TOKENS: usize = 2 * (PROMPT + PAGE_TOKENS);

    /// Runs a prompt and exports its pages. It checks that an export waits for the step before it, and that the step
    /// after it does not overwrite the pages too early.
    pub fn record(executor: &mut ModelExecutor, program: &Program) -> Outcome<Self> {
        let shape = CacheShape::of(program);
        let mut rng = SeededRng::new(11);
        let mut sequence_of =
            || Sequence::new(rng.tokens(PROMPT + 1, program.vocab), shape, 1, &mut (0..).map(PageId));
        let sequence = sequence_of();
        let other = sequence_of();
        let buffers = executor.host_pool(PAGES * shape.groups + shape.state_pages)?;

        executor.forward(&step(&sequence, 0..PROMPT))?;
        let pages = export(executor, &buffers, &sequence)?()?;
        finish_step(executor)?;
        let logits = last_logits(executor, &sequence)?;

        let wait_for_export = export(executor, &buffers, &sequence)?;
        executor.forward(&step(&other, 0..PROMPT))?;
        finish_step(executor)?;
        ensure!(
            wait_for_export()? == pages,
            "an export did not give the pages as they were when it was queued"
        );
        Ok(Self { shape, sequence, other, pages, logits })
    }

    /// Imports the pages into other pages of `executor`. They must give the same logits in the very next step, and
    /// export as the same bytes.
    pub fn check_import(&self, executor: &mut ModelExecutor) -> Outcome {
        let last_page = executor.capacity().pages - 1;
        let moved = |sequence: &Sequence| {
            Sequence::new(sequence.tokens.clone(), self.shape, 1, &mut (0..=last_page).rev().map(PageId))
        };
        let sequence = moved(&self.sequence);
        let other = moved(&self.other);
        let buffers = executor.host_pool(2 * self.pages.len())?;
        let mut copies = Vec::new();
        for (PageCopy { page, mut host }, bytes) in
            whole_pages(&buffers, &sequence)?.into_iter().zip(&self.pages)
        {
            host.copy_from_slice(bytes);
            copies.push(PageCopy { page, host: Arc::new(host) });
        }
        executor.forward(&step(&other, 0..PROMPT))?;
        executor.sample(&[])?;
        executor.import(copies, || ())?;
        executor.wait(&mut Readback::default())?;
        require_same_bits(&last_logits(executor, &sequence)?, &self.logits, self.logits.len())
            .map_err(|error| format!("imported pages give other logits: {error}"))?;
        ensure!(export(executor, &buffers, &sequence)?()? == self.pages, "imported pages export other bytes");
        Ok(())
    }

    /// The total size of the pages.
    pub fn bytes(&self) -> usize {
        self.pages.iter().map(Vec::len).sum()
    }

    /// A digest of the pages' bytes.
    pub fn digest(&self) -> String {
        digest(&self.pages.concat())
    }
}

fn step(sequence: &Sequence, positions: Range<usize>) -> Step {
    let mut step = Step::default();
    step.outputs = vec![sequence.add_row(&mut step, positions).end - 1];
    step
}

fn finish_step(executor: &mut ModelExecutor) -> Outcome {
    executor.sample(&[])?;
    Ok(executor.wait(&mut Readback::default())?)
}

fn last_logits(executor: &mut ModelExecutor, sequence: &Sequence) -> Outcome<Vec<f32>> {
    let mut logits = Vec::new();
    let mut step = Step { outputs: vec![0], ..Step::default() };
    sequence.add_row_with(&mut step, PROMPT..PROMPT + 1, sequence.states.first().map(Vec::as_slice), &[]);
    executor.forward(&step)?;
    executor.read_logits(0, &mut logits)?;
    finish_step(executor).map(|()| logits)
}

/// A zeroed host page for each full page of the prompt. The zeros reveal a copy that did nothing.
fn whole_pages(buffers: &HostPagePool, sequence: &Sequence) -> Outcome<Vec<PageCopy<HostPage>>> {
    let of_tables = sequence.tables.iter().map(|table| &table[..PAGES]);
    // Each page of a state is a group of its own.
    let groups = of_tables.chain(sequence.states.iter().flat_map(|state| state.chunks(1)));
    let mut copies = Vec::new();
    for (group, pages) in groups.enumerate() {
        for &page in pages {
            let mut host = buffers.allocate(group).ok_or("a finished copy has kept its host memory")?;
            host.fill(0);
            copies.push(PageCopy { page, host });
        }
    }
    Ok(copies)
}

/// Queues the export of the prompt's pages, and returns a function that waits for their bytes.
fn export(
    executor: &mut ModelExecutor,
    buffers: &HostPagePool,
    sequence: &Sequence,
) -> Outcome<impl FnOnce() -> Outcome<Vec<Vec<u8>>> + use<>> {
    let (sender, exported) = mpsc::channel();
    executor.export(whole_pages(buffers, sequence)?, move |pages| drop(sender.send(pages)))?;
    Ok(move || {
        let pages = exported.recv().map_err(|_| "the device failed during an export")?;
        Ok(pages.iter().map(|page| page.to_vec()).collect())
    })
}
