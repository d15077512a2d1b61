//! What a worker tells routers about its size, speed and load.

use crate::{CopyRates, EncoderCost, Priority, StepCost, TierPages};

/// The fixed sizes of one engine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capacity {
    /// Tokens in a page.
    pub page_tokens: u32,
    /// Pages in the pool, which all cache groups share.
    pub pages: u32,
    /// The most sequences that run at once, which is also the most rows of logits in a step.
    pub slots: u32,
    /// The most tokens in a step. At least `slots`.
    pub step_tokens: u32,
}

impl Capacity {
    /// The number of positions on all pages together. A token takes one position in each cache group, so the longest
    /// sequence that fits is shorter: see [`Paging::longest_sequence`](crate::Paging::longest_sequence).
    pub fn tokens(&self) -> usize {
        self.pages as usize * self.page_tokens as usize
    }
}

/// The work that a worker holds in one priority class.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Backlog {
    /// Sequences that hold a slot and pages.
    pub running: u32,
    /// Sequences that wait for a slot, for pages, or for another to compute their prefix.
    pub waiting: u32,
    /// How many of the waiting sequences lack a slot or pages.
    pub blocked: u32,
    /// The prefill that the running and waiting sequences still need, in seconds.
    pub prefill_seconds: f64,
    /// The sum of the running sequences' lengths, each cut to the widest attention window.
    pub context_tokens: u64,
}

/// A worker's state after a step.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Load {
    /// By [`Priority`], lowest first.
    pub classes: [Backlog; 3],
    /// Pages that a live sequence holds.
    pub used_pages: u32,
    /// Pages that only the prefix cache holds.
    pub cached_pages: u32,
    /// Preemptions since the worker started.
    pub preemptions: u64,
    /// The measured speed.
    pub cost: StepCost,
    /// The time that the engine aims for in a step with prefill.
    pub step_seconds: f64,
    /// The pages that the lower tiers hold.
    pub tier_pages: TierPages,
    /// How fast pages come from those tiers, and from other workers.
    pub copy_rates: CopyRates,
    /// The speed of its image encoder, if it has one. Images that wait for it count in `prefill_seconds`.
    pub encoder_cost: EncoderCost,
}

impl Load {
    /// A worker takes on this many steps' worth of prefill, so that it never waits for a router between two steps.
    const QUEUED_STEPS: f64 = 2.0;

    /// Whether the worker would accept another job of this class. Lower classes do not count, since the job would go
    /// ahead of them.
    pub fn has_room(&self, priority: Priority) -> bool {
        let ahead = &self.classes[priority as usize..];
        ahead.iter().all(|class| class.blocked == 0)
            && ahead.iter().map(|class| class.prefill_seconds).sum::<f64>()
                <= Self::QUEUED_STEPS * self.step_seconds
    }

    /// Sequences that hold a slot and pages, in all classes.
    pub fn running(&self) -> u32 {
        self.classes.iter().map(|class| class.running).sum()
    }

    /// Sequences that wait, in all classes.
    pub fn waiting(&self) -> u32 {
        self.classes.iter().map(|class| class.waiting).sum()
    }
}
