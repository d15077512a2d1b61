//! Prefetches that a product's kernel makes for the work after it, a few at a time between its own steps.
//!
//! A product of many rows leaves memory partly idle, so what is read this way costs little time. Asking for many
//! lines at once would stall the core, or lose some of them.

use std::cell::Cell;

use crate::lanes::{Line, prefetch_near};

/// A list of lines. It is empty unless the step has adapters.
#[derive(Default)]
pub(super) struct Lookahead {
    spans: Vec<Span>,
    lines: usize,
    lines_per_turn: Cell<usize>,
    /// What is left of the span that is being asked for, and the index of the one after it.
    current: Cell<Span>,
    next: Cell<usize>,
}

#[derive(Clone, Copy, Default)]
struct Span {
    /// It is never read through.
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

    /// Says how many times the kernel will call [`Self::take_turn`].
    #[inline(always)]
    pub(super) fn spread_over(&self, turns: usize) {
        self.lines_per_turn.set(if self.is_empty() { 0 } else { self.lines.div_ceil(turns) });
    }

    /// For a kernel that is bound by memory, and so gains nothing by spreading them.
    #[inline(always)]
    pub(super) fn take_all(&self) {
        self.spread_over(1);
        self.take_turn();
    }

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
