//! Sizing the thread blocks and the grids of launches.

use crate::driver::Function;
use crate::{Result, arguments};

/// The threads in a warp.
pub(crate) const WARP: usize = 32;

/// The bytes in one thread's widest load.
pub(crate) const LOAD_BYTES: usize = 16;

/// The threads of a block that has one for each of `items`: rounded up to whole warps, and at most `most`.
pub(crate) fn threads_for(items: usize, most: usize) -> usize {
    items.next_multiple_of(WARP).min(most)
}

/// Launches a kernel in which each thread stores four columns of one of the `rows` of `output`.
pub(crate) fn launch_on_rows<A>(
    kernel: &Function<A>,
    rows: usize,
    output: arguments::Target,
    arguments: A,
) -> Result<()> {
    let fours = output.fours as usize;
    let threads = threads_for(fours, 256);
    kernel.launch([rows, fours.div_ceil(threads), 1], threads, arguments)
}
