//! The linear recurrence. Its state is a matrix with a column for each element of the values, and a *tile* is one
//! or two panels of those columns. A task takes one tile through all tokens of one row of the step.
//!
//! The row's first token reads the tile from the page pool. After a token for which the step wants the state, the
//! tile is written to the pool. Between other tokens it stays in the thread's scratch space. A prefill is thus
//! bound by arithmetic, and a decode reads and writes the state once.

use super::scan_inputs::{Prepared, ScanInputs, ScanRule, ScanSpace};
use super::states::{BlockIndex, StateRow, States};
use super::tile::{Blocks, MAX_PANELS, ScanScratch, Update, multiply_key};
use super::{DENORMAL_GUARD, PREFETCH_TOKENS};
use crate::kernels::Threads;
use crate::kernels::rows::{Rows, Writer};
use crate::lanes::{LANES, Lanes, TILE_ROWS, prefetch_near};

/// One [`Scan`](baton_model::program::Scan) in one step.
pub(crate) struct Recurrence<'a> {
    pub(crate) inputs: ScanInputs<'a>,
    pub(crate) values: Rows<'a>,
    /// The size of a head of the values.
    pub(crate) head_size: usize,
    /// See [`Scan::first_head`](baton_model::program::Scan::first_head).
    pub(crate) first_head: usize,
    pub(crate) states: States<'a>,
}

impl Recurrence<'_> {
    pub(crate) fn run<L: Lanes>(
        &self,
        lanes: L,
        threads: &mut Threads,
        space: &mut ScanSpace,
        to: &Writer<'_>,
    ) {
        let panels = self.values.width / LANES;
        let key_size = self.inputs.key_size;
        let job = ScanJob {
            scan: self,
            prepared: self.inputs.prepare(lanes, threads, space),
            to,
            key_head_panels: panels / (self.inputs.keys.width / key_size),
            share_panels: panels / self.states.layout.shares,
        };
        // A tile of several panels loads a key head's queries and keys only once, but each panel needs registers of
        // its own.
        if const { L::TILE_PANELS[TILE_ROWS - 1] >= MAX_PANELS }
            && job.key_head_panels.is_multiple_of(MAX_PANELS)
        {
            job.run::<L, MAX_PANELS>(lanes, threads);
        } else {
            job.run::<L, 1>(lanes, threads);
        }
    }
}

/// What all tasks of one scan share.
struct ScanJob<'a> {
    scan: &'a Recurrence<'a>,
    prepared: Prepared<'a>,
    to: &'a Writer<'a>,
    /// How many panels of sixteen values use one key head.
    key_head_panels: usize,
    /// How many panels lie in one share of the state.
    share_panels: usize,
}

#[derive(Clone, Copy)]
struct Task<'a> {
    row: &'a StateRow,
    first_panel: usize,
    key_head: usize,
}

impl ScanJob<'_> {
    fn run<L: Lanes, const P: usize>(&self, lanes: L, threads: &mut Threads) {
        let rows = self.scan.states.rows();
        let tiles = self.scan.values.width / LANES / P;
        let task = |number: usize| {
            let row = rows.get(number / tiles)?;
            let first_panel = number % tiles * P;
            Some(Task { row, first_panel, key_head: first_panel / self.key_head_panels })
        };
        let is_delta = matches!(self.scan.inputs.rule, ScanRule::Delta { .. });
        threads.run(rows.len() * tiles, 1, &|scratch, claim| {
            let own = task(claim.start).expect("the job has this task");
            let next = task(claim.start + 1);
            // SAFETY: the pool gives each task to one thread.
            unsafe {
                if is_delta {
                    self.run_task::<L, P, true>(lanes, own, next, &mut scratch.scan);
                } else {
                    self.run_task::<L, P, false>(lanes, own, next, &mut scratch.scan);
                }
            }
        });
    }

    /// Where a task's tile lies in `state`.
    fn locate<const P: usize>(&self, task: Task<'_>, state: Option<u32>) -> Blocks<P> {
        let panel_blocks = self.scan.inputs.key_size / LANES;
        let mut tile: Blocks<P> = [[std::ptr::null_mut(); P]; _];
        for (within_tile, panel) in (task.first_panel..task.first_panel + P).enumerate() {
            let share = panel / self.share_panels;
            let first_block = panel % self.share_panels * panel_blocks;
            for (block, to) in (first_block..).zip(&mut tile[..panel_blocks]) {
                to[within_tile] = self.scan.states.locate(state, BlockIndex { share, block });
            }
        }
        tile
    }

    /// Runs `task`. It prefetches for `next`, the task that this thread will probably run afterwards.
    ///
    /// # Safety
    /// No other thread does the same task.
    unsafe fn run_task<L: Lanes, const P: usize, const DELTA: bool>(
        &self,
        lanes: L,
        task: Task<'_>,
        next: Option<Task<'_>>,
        scratch: &mut ScanScratch,
    ) {
        let states = &self.scan.states;
        let tokens = task.row.tokens.clone();
        let heads: [usize; P] = std::array::from_fn(|panel| {
            self.scan.first_head + (task.first_panel + panel) * LANES / self.scan.head_size
        });
        // Pages are scattered in memory, so the hardware prefetcher cannot predict the next task's tiles.
        let ahead = next.map(|next| {
            let written = states.writes(next.row).first().map(|write| write.state);
            [next.row.read, written].map(|state| self.locate::<P>(next, state))
        });
        let read = self.locate::<P>(task, task.row.read);
        let between = scratch.blocks::<P>();
        lanes.enter(
            #[inline(always)]
            || {
                let mut recalled = [lanes.splat(0.0); P];
                if DELTA && !tokens.is_empty() {
                    // SAFETY: `StateTable::begin` has checked that no other row writes this state.
                    recalled =
                        unsafe { multiply_key(lanes, &read, self.prepared.key(task.key_head, tokens.start)) };
                }
                let mut writes = states.writes(task.row).iter().peekable();
                let mut from = read;
                for (count, token) in (1..).zip(tokens.clone()) {
                    self.prefetch_token::<L, P>(task, token + PREFETCH_TOKENS, heads[0]);
                    let written = writes.next_if(|write| write.tokens == count);
                    let written = written.map(|write| self.locate::<P>(task, Some(write.state)));
                    let to = written.as_ref().unwrap_or(&between);
                    let is_last = token + 1 == tokens.end;
                    let update = self.update::<L, P, DELTA>(lanes, task, token, &heads, recalled);
                    let ahead = ahead.as_ref().filter(|_| is_last).map_or(&[][..], |tiles| tiles);
                    // SAFETY: no other row uses a state that this row writes, and no other task of this row has
                    // this tile.
                    let readout = unsafe { update.apply::<DELTA>(lanes, &from, to, ahead) };
                    recalled = readout.of_next_key;
                    // SAFETY: guaranteed by the caller.
                    unsafe { self.write_outputs(lanes, task, token, &heads, readout.of_query) };
                    from = *to;
                }
            },
        );
    }

    #[inline(always)]
    fn prefetch_token<L: Lanes, const P: usize>(&self, task: Task<'_>, token: usize, head: usize) {
        if token >= task.row.tokens.end {
            return;
        }
        for line in self.prepared.key(task.key_head, token) {
            prefetch_near(line);
        }
        for line in self.prepared.query(task.key_head, token) {
            prefetch_near(line);
        }
        for panel in task.first_panel..task.first_panel + P {
            prefetch_near(self.scan.values.address(token, panel * LANES));
            self.to.prefetch::<L>(token, panel * LANES);
        }
        prefetch_near(self.prepared.decays.address(token, head));
        prefetch_near(self.prepared.gains.address(token, head));
    }

    /// Prepares one token's update of the tile. `recalled` is the product of the token's key and the tile, before
    /// the tile decays.
    #[inline(always)]
    fn update<L: Lanes, const P: usize, const DELTA: bool>(
        &self,
        lanes: L,
        task: Task<'_>,
        token: usize,
        heads: &[usize; P],
        recalled: [L::Vector; P],
    ) -> Update<'_, L, P> {
        let prepared = &self.prepared;
        let key_head = task.key_head;
        let mut decays = [lanes.splat(0.0); P];
        let mut changes = [lanes.splat(0.0); P];
        for (panel, &head) in heads.iter().enumerate() {
            decays[panel] = lanes.splat(prepared.decays.row(token)[head]);
            let mut values = lanes.load(&self.scan.values.lines(token)[task.first_panel + panel]);
            if DELTA {
                values = lanes.sub(values, lanes.mul(decays[panel], recalled[panel]));
            }
            let gain = lanes.splat(prepared.gains.row(token)[head]);
            changes[panel] = lanes.mul_then_add(values, gain, lanes.splat(DENORMAL_GUARD));
        }
        let key = prepared.key(key_head, token);
        let next_key = if token + 1 < task.row.tokens.end { prepared.key(key_head, token + 1) } else { key };
        Update { decays, changes, key, query: prepared.query(key_head, token), next_key }
    }

    /// # Safety
    /// No other thread does the same task.
    #[inline(always)]
    unsafe fn write_outputs<L: Lanes, const P: usize>(
        &self,
        lanes: L,
        task: Task<'_>,
        token: usize,
        heads: &[usize; P],
        outputs: [L::Vector; P],
    ) {
        for (panel, (mut output, &head)) in (task.first_panel..).zip(outputs.into_iter().zip(heads)) {
            if let ScanRule::Mamba { skips, .. } = self.scan.inputs.rule {
                let values = lanes.load(&self.scan.values.lines(token)[panel]);
                output = lanes.mul_then_add(values, lanes.splat(skips[head]), output);
            }
            // SAFETY: guaranteed by the caller.
            unsafe { self.to.write(lanes, token, panel * LANES, output) };
        }
    }
}
