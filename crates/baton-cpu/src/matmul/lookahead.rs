//! Prefetches of adapter weights, which a matmul kernel issues a few at a time while it multiplies the base
//! weights.
//!
//! A matmul of many rows leaves memory partly idle, so these reads cost little time. Prefetching many lines at once
//! would stall the core, or the processor would drop some of the requests.

use std::cell::Cell;

use crate::lanes::{Line, prefetch_near};

/// The cache lines to prefetch. The queue is empty unless the step has adapters.
#[derive(Default)]
pub(super) struct Lookahead {
    spans: Vec<Span>,
    lines: usize,
    lines_per_turn: Cell<usize>,
    /// The rest of the range that is being prefetched. `next` is the index of the range after it.
    current: Cell<Span>,
    next: Cell<usize>,
}

#[derive(Clone, Copy, Default)]
struct Span {
    /// The address of the first line. It is never dereferenced.
    address: usize,
    lines: usize,
}

impl Lookahead {
    pub(super) fn clear(&mut self) {
        self.spans.clear();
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
            self.spans.push(Span { address: start.addr(), lines });
            self.lines += lines;
        }
    }

    /// Divides the queue evenly among this many calls of [`Self::issue_some`].
    #[inline(always)]
    pub(super) fn spread_over(&self, turns: usize) {
        self.lines_per_turn.set(if self.is_empty() { 0 } else { self.lines.div_ceil(turns) });
    }

    /// Prefetches the whole queue. A kernel that is bound by memory does this, since spreading the reads gains it
    /// nothing.
    #[inline(always)]
    pub(super) fn take_all(&self) {
        self.spread_over(1);
        self.take_turn();
    }

    /// Prefetches the next part of the queue. See [`Self::spread_over`].
    #[inline(always)]
    pub(super) fn take_turn(&self) {
        for _ in 0..self.lines_per_turn.get() {
            let mut span = self.current.get();
            if span.lines == 0 {
                let Some(&next) = self.spans.get(self.next.get()) else { return };
                self.next.set(self.next.get() + 1);
                span = next;
            }
            prefetch_near(std::ptr::without_provenance::<Line>(span.address));
            self.current.set(Span { address: span.address + size_of::<Line>(), lines: span.lines - 1 });
        }
    }
}
