//! Prefetches that a product's kernel makes for the work after it, a few at a time between its own tiles.
//!
//! A product of many rows leaves memory partly idle, so what is read this way costs almost no time. Asking for
//! all of it at once would stall the core.

use std::cell::Cell;
use std::ops::Range;

use crate::lanes::{Line, prefetch_far};

/// A list of lines. It is empty unless the step has adapters.
#[derive(Default)]
pub(super) struct Lookahead {
    /// Addresses, which are never read through.
    spans: Vec<Range<usize>>,
    lines: usize,
    lines_per_turn: Cell<usize>,
    /// The span that is being asked for, and its bytes that have been.
    span: Cell<usize>,
    offset: Cell<usize>,
}

impl Lookahead {
    pub(super) fn clear(&mut self) {
        self.spans.clear();
        self.lines = 0;
        self.span.set(0);
        self.offset.set(0);
    }

    #[inline(always)]
    pub(super) fn push(&mut self, lines: &[Line]) {
        let Range { start, end } = lines.as_ptr_range();
        self.spans.push(start.addr()..end.addr());
        self.lines += lines.len();
    }

    /// Says how many times the kernel will call [`Self::take_turn`].
    #[inline(always)]
    pub(super) fn spread_over(&self, turns: usize) {
        if self.lines > 0 {
            self.lines_per_turn.set(self.lines.div_ceil(turns));
        }
    }

    /// For a kernel that is bound by memory, and so gains nothing by spreading them.
    #[inline(always)]
    pub(super) fn take_all(&self) {
        self.spread_over(1);
        self.take_turn();
    }

    #[inline(always)]
    pub(super) fn take_turn(&self) {
        let mut left = self.lines_per_turn.get() * size_of::<Line>();
        while let Some(span) = self.spans.get(self.span.get()) {
            let start = span.start + self.offset.get();
            let end = span.end.min(start + left);
            for address in (start..end).step_by(size_of::<Line>()) {
                prefetch_far(std::ptr::without_provenance::<Line>(address));
            }
            if end < span.end {
                self.offset.set(end - span.start);
                return;
            }
            left -= end - start;
            self.span.set(self.span.get() + 1);
            self.offset.set(0);
        }
    }
}
