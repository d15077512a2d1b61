//! Prefetches of adapter weights, which a matmul kernel issues a few at a time while it multiplies the base
//! weights.
//!
//! A matmul of many rows leaves memory partly idle, so these reads cost little time. Prefetching many lines at once
//! would stall the core, or the processor would drop some of the requests.

use std::cell::Cell;

use crate::lanes::{Line, prefetch_near};

/// The cache lines to prefetch. The queue is empty unless the step has adapters.
#[derive(Default)]
pub(super) struct PrefetchQueue {
    ranges: Vec<LineRange>,
    lines: usize,
    lines_per_call: Cell<usize>,
    /// The rest of the range that is being prefetched. `next` is the index of the range after it.
    current: Cell<LineRange>,
    next: Cell<usize>,
}

#[derive(Clone, Copy, Default)]
struct LineRange {
    /// The address of the first line. It is never dereferenced.
    address: usize,
    lines: usize,
}

impl PrefetchQueue {
    pub(super) fn clear(&mut self) {
        self.ranges.clear();
        self.lines = 0;
        self.current.take();
        self.next.take();
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.lines == 0
    }

    #[inline(always)]
    pub(super) fn push(&mut self, start: *const Line, lines: usize) {
        if lines > 0 {
            self.ranges.push(LineRange { address: start.addr(), lines });
            self.lines += lines;
        }
    }

    /// Divides the queue evenly among this many calls of [`Self::issue_some`].
    #[inline(always)]
    pub(super) fn spread_over(&self, calls: usize) {
        self.lines_per_call.set(if self.is_empty() { 0 } else { self.lines.div_ceil(calls) });
    }

    /// Prefetches the whole queue. A kernel that is bound by memory does this, since spreading the reads gains it
    /// nothing.
    #[inline(always)]
    pub(super) fn issue_all(&self) {
        self.spread_over(1);
        self.issue_some();
    }

    /// Prefetches the next part of the queue. See [`Self::spread_over`].
    #[inline(always)]
    pub(super) fn issue_some(&self) {
        for _ in 0..self.lines_per_call.get() {
            let mut range = self.current.get();
            if range.lines == 0 {
                let Some(&next) = self.ranges.get(self.next.get()) else { return };
                self.next.set(self.next.get() + 1);
                range = next;
            }
            prefetch_near(std::ptr::without_provenance::<Line>(range.address));
            self.current
                .set(LineRange { address: range.address + size_of::<Line>(), lines: range.lines - 1 });
        }
    }
}
