//! The waiting requests of one model: the highest class first, with ageing.

use std::ops::{Index, IndexMut};
use std::time::Duration;

use baton_core::Priority;

use crate::fair_queue::FairQueue;

/// Higher classes get this many starts for each start of an aged request. Without this bound, a flood that had waited
/// long enough would take over the class above it.
const STARTS_PER_PROMOTION: u32 = 3;

#[derive(Debug, Default)]
pub(crate) struct ClassQueues {
    classes: [FairQueue; 3],
    overtaken: [Overtaken; 3],
}

/// The starts of higher classes that have overtaken a waiting class since its own last start.
#[derive(Clone, Copy, Debug, Default)]
struct Overtaken {
    starts: u32,
    /// The class of the latest such start.
    by: Priority,
}

/// A request that is next in line.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Turn {
    pub(crate) serial: u64,
    /// The class that it waits in.
    pub(crate) class: Priority,
    /// The class that it would start in.
    pub(crate) priority: Priority,
}

impl ClassQueues {
    /// The turns that aged requests get in a higher class, at most one for each class. The last is to be taken first.
    pub(crate) fn promotions(&self, now: Duration, ageing: Duration) -> Vec<Turn> {
        let promotion = |class: Priority| {
            let overtaken = Some(self.overtaken[class as usize])
                .filter(|overtaken| overtaken.starts >= STARTS_PER_PROMOTION)?;
            let waited = now.saturating_sub(self[class].places().next()?.arrived);
            let aged = waited >= ageing * (overtaken.by as u32 - class as u32);
            Some(Turn { serial: self[class].next().filter(|_| aged)?, class, priority: overtaken.by })
        };

        Priority::ALL.into_iter().filter_map(promotion).collect()
    }

    /// The next turn by class alone.
    pub(crate) fn next(&self) -> Option<Turn> {
        let mut classes = Priority::ALL.into_iter().rev();
        classes.find_map(|class| Some(Turn { serial: self[class].next()?, class, priority: class }))
    }

    /// Notes that a request started, ahead of any in lower classes.
    pub(crate) fn started(&mut self, turn: Turn) {
        self.overtaken[turn.class as usize] = Overtaken::default();
        for (overtaken, lower) in self.overtaken.iter_mut().zip(&self.classes).take(turn.class as usize) {
            let starts = if lower.len() == 0 { 0 } else { overtaken.starts.saturating_add(1) };
            *overtaken = Overtaken { starts, by: turn.priority };
        }
    }

    pub(crate) fn classes(&self) -> &[FairQueue; 3] {
        &self.classes
    }

    pub(crate) fn len(&self) -> usize {
        self.classes.iter().map(FairQueue::len).sum()
    }

    pub(crate) fn tokens(&self) -> u64 {
        self.classes.iter().map(FairQueue::tokens).sum()
    }
}

impl Index<Priority> for ClassQueues {
    type Output = FairQueue;

    fn index(&self, class: Priority) -> &FairQueue {
        &self.classes[class as usize]
    }
}

impl IndexMut<Priority> for ClassQueues {
    fn index_mut(&mut self, class: Priority) -> &mut FairQueue {
        &mut self.classes[class as usize]
    }
}
