//! The worker's budget for the host memory that it holds for callers.
//!
//! The budget is split into thirds:
//!
//! - One is for jobs: their prompts and settings, their compiled grammars and their waiting choices. This module
//!   counts it. A job that finds no room is refused, and its router keeps it or places it elsewhere, so the budget
//!   never makes a request fail.
//! - Two are for running choices, and the engine gives them out. If the model takes images, one of these two is for
//!   images instead.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use baton_core::Priority;

pub(crate) struct CallerMemory {
    job_bytes: usize,
    image_bytes: usize,
    reserved: AtomicUsize,
}

/// One job's part of the budget. Dropping it returns the bytes.
pub(crate) struct Reservation {
    memory: Arc<CallerMemory>,
    priority: Priority,
    bytes: usize,
}

/// The memory of compiled grammars, which is counted apart because jobs share them.
#[derive(Clone, Copy, Default)]
pub(crate) struct GrammarBytes {
    /// The size of all grammars that are in use.
    pub(crate) all: usize,
    /// The size of this job's grammar, which `all` includes.
    pub(crate) own: usize,
}

impl CallerMemory {
    pub(crate) fn new(bytes: usize, takes_images: bool) -> Arc<Self> {
        let image_bytes = if takes_images { bytes / 3 } else { 0 };
        Arc::new(Self { job_bytes: bytes / 3, image_bytes, reserved: AtomicUsize::new(0) })
    }

    /// The part for running choices.
    pub(crate) fn running_bytes(&self) -> usize {
        2 * self.job_bytes - self.image_bytes
    }

    /// The part for images that are being decoded.
    pub(crate) fn decoding_bytes(&self) -> usize {
        self.image_bytes / 2
    }

    /// The part for decoded images that wait for the encoder.
    pub(crate) fn pixel_bytes(&self) -> usize {
        self.image_bytes / 2
    }

    /// Whether any job has a reservation. A job has one from before it is prepared until it ends.
    pub(crate) fn is_in_use(&self) -> bool {
        self.reserved.load(Ordering::Relaxed) > 0
    }

    /// An empty reservation.
    pub(crate) fn reservation(self: &Arc<Self>, priority: Priority) -> Reservation {
        Reservation { memory: Arc::clone(self), priority, bytes: 0 }
    }
}

impl Reservation {
    /// Changes the reservation to `bytes`, and returns whether there was room.
    ///
    /// A job must leave an eighth of the jobs' budget free for each higher class, and its own size again (up to an
    /// eighth) for smaller jobs. But a job of any size fits while the others hold at most an eighth. Otherwise a large
    /// job could starve, since routers keep sending small jobs past one that was refused.
    #[must_use]
    pub(crate) fn resize(&mut self, bytes: usize, grammars: GrammarBytes) -> bool {
        let eighth = self.memory.job_bytes / 8;
        let higher_classes = Priority::Interactive as usize - self.priority as usize;
        let spare = higher_classes * eighth + (bytes + grammars.own).min(eighth);
        let resized = self.memory.reserved.try_update(Ordering::Relaxed, Ordering::Relaxed, |reserved| {
            let others = reserved - self.bytes;
            let is_nearly_alone = others == 0 || others + grammars.all.saturating_sub(grammars.own) <= eighth;
            let fits = is_nearly_alone || others + grammars.all + bytes + spare <= self.memory.job_bytes;
            fits.then_some(others + bytes)
        });
        if resized.is_ok() {
            self.bytes = bytes;
        }
        resized.is_ok()
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.memory.reserved.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    /// As many reservations of this size as there is room for.
    fn fill(memory: &Arc<CallerMemory>, priority: Priority, bytes: usize) -> Vec<Reservation> {
        let reserve = || {
            let mut reservation = memory.reservation(priority);
            reservation.resize(bytes, GrammarBytes::default()).then_some(reservation)
        };
        std::iter::from_fn(reserve).collect()
    }

    #[test]
    fn large_jobs_leave_room_for_smaller_ones_and_for_higher_classes() {
        let memory = CallerMemory::new(192 * MIB, false);
        let kinds = [(Priority::Batch, 10 * MIB), (Priority::Batch, MIB), (Priority::Interactive, 4 * MIB)];
        let held = kinds.map(|(priority, bytes)| fill(&memory, priority, bytes));
        assert_eq!(held.each_ref().map(Vec::len), [4, 7, 3]);
        drop(held);
        assert_eq!(fill(&memory, Priority::Batch, 500 * MIB).len(), 1);
    }

    #[test]
    fn a_few_small_jobs_do_not_keep_one_of_any_size_out() {
        let memory = CallerMemory::new(192 * MIB, false);
        for (small, admitted) in [(8 * MIB, 1), (9 * MIB, 0)] {
            let mut others = memory.reservation(Priority::Standard);
            assert!(others.resize(small, GrammarBytes::default()));
            assert_eq!(fill(&memory, Priority::Standard, 58 * MIB).len(), admitted);
        }
    }

    #[test]
    fn grammars_count_and_a_refused_resize_keeps_what_it_had() {
        let memory = CallerMemory::new(192 * MIB, false);
        let mut held = fill(&memory, Priority::Interactive, 20 * MIB);
        assert!(!held[0].resize(21 * MIB, GrammarBytes { all: 16 * MIB, own: 0 }));
        assert_eq!(memory.reserved.load(Ordering::Relaxed), 40 * MIB);
    }
}
