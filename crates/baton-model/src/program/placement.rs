//! Lets buffers that are never needed at the same time share a device's memory.

use std::ops::{Range, RangeInclusive};

/// A block of memory that a device needs for part of each step.
#[derive(Clone, Debug)]
pub struct Lifetime {
    /// From the kernel that first writes the block to the kernel that last reads it. Any rising numbering will do.
    pub kernels: RangeInclusive<usize>,
    /// In any unit. Offsets use the same unit and are sums of sizes, so they keep any alignment that all sizes share.
    pub size: usize,
}

/// Where each block lies in one workspace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    /// The offset of each block, in the order in which the blocks were given.
    pub offsets: Vec<usize>,
    /// The size of the workspace.
    pub size: usize,
}

impl Placement {
    /// Puts each block, in the order of first writes, into the lowest gap that is large enough.
    pub fn of(blocks: &[Lifetime]) -> Self {
        let mut order: Vec<usize> = (0..blocks.len()).collect();
        order.sort_by_key(|&index| blocks[index].kernels.start());
        let mut placement = Self { offsets: vec![0; blocks.len()], size: 0 };
        let mut occupied: Vec<Occupied> = Vec::new();
        for index in order {
            let Lifetime { kernels, size } = &blocks[index];
            occupied.retain(|block| block.last_kernel >= *kernels.start());
            occupied.sort_by_key(|block| block.memory.start);
            let mut offset = 0;
            for block in &occupied {
                if offset + size <= block.memory.start {
                    break;
                }
                offset = offset.max(block.memory.end);
            }
            occupied.push(Occupied { memory: offset..offset + size, last_kernel: *kernels.end() });
            placement.offsets[index] = offset;
            placement.size = placement.size.max(offset + size);
        }
        placement
    }
}

struct Occupied {
    memory: Range<usize>,
    last_kernel: usize,
}
