//! A list of picks whose buffers outlive each step.

use baton_core::{Draw, SlotId};

use crate::Pick;

/// The picks of one step.
#[derive(Default)]
pub struct Picks {
    /// The entries from `len` on are unused, and are kept for their buffers.
    picks: Vec<Pick>,
    len: usize,
}

impl Picks {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// The picks, in the order that they were added.
    pub fn as_slice(&self) -> &[Pick] {
        &self.picks[..self.len]
    }

    /// Empties the list. It also frees each large buffer that the last picks did not need, which would otherwise
    /// outlive the request that grew it.
    pub(crate) fn clear(&mut self) {
        const USUAL_EDITS: usize = 1024;
        for (index, pick) in self.picks.iter_mut().enumerate() {
            let sparse = &mut pick.draw.edits.sparse;
            let used = if index < self.len { sparse.len() } else { 0 };
            if sparse.capacity() > USUAL_EDITS.max(4 * used) {
                *sparse = Vec::new();
            }
        }
        self.len = 0;
    }

    /// Adds a greedy pick, and returns its draw to be changed.
    pub(crate) fn add(&mut self, output: u32, slot: Option<SlotId>) -> &mut Draw {
        if self.len == self.picks.len() {
            self.picks.push(Pick::default());
        }
        let pick = &mut self.picks[self.len];
        self.len += 1;
        pick.output = output;
        pick.slot = slot;
        pick.draw.reset();
        &mut pick.draw
    }

    /// Replaces the picks with copies of these.
    pub fn copy_from(&mut self, picks: &[Pick]) {
        self.clear();
        for pick in picks {
            self.add(pick.output, pick.slot).copy_from(&pick.draw);
        }
    }

    pub(crate) fn drop_last(&mut self) {
        self.len -= 1;
    }
}
