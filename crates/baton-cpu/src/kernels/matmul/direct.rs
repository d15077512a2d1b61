//! The bf16 matmul for a few rows. It is bound by memory bandwidth, so weights go straight from memory to
//! registers.

use std::ops::Range;

use super::BLOCK_INPUTS;
use super::panels::{Bf16Matrix, block_bytes, read_block};
use crate::kernels::matmul_inputs::{DIRECT_ROWS, InputView};
use crate::kernels::tile::{Strided, Tile, Tiled, for_each_tile};
use crate::lanes::{LANES, Lanes, prefetch_near};

/// The prefetch distance, in blocks. The panels of a tile divide it among themselves.
const PREFETCH_DISTANCE: usize = 48;

/// Sets `sums` to the products of all `inputs` and `panels`.
///
/// # Safety
/// `sums` has a line for each row and panel, and the rows are as wide as the matrix.
pub(super) unsafe fn multiply<L: Lanes>(
    lanes: L,
    matrix: &Bf16Matrix,
    panels: Range<usize>,
    inputs: &InputView<'_>,
    sums: Strided,
) {
    let rows = inputs.rows();
    let inputs = inputs.chunk(0);
    let first_panel = panels.start;
    // SAFETY: guaranteed by the caller.
    unsafe {
        if matrix.is_coded() {
            for_each_tile(lanes, &Direct::<true> { matrix, first_panel, inputs, sums }, rows, panels);
        } else {
            for_each_tile(lanes, &Direct::<false> { matrix, first_panel, inputs, sums }, rows, panels);
        }
    }
}

/// Multiplies tiles of rows by weights that it reads from the matrix. `CODED` says whether they are in the 12-bit
/// code.
struct Direct<'a, const CODED: bool> {
    matrix: &'a Bf16Matrix,
    first_panel: usize,
    inputs: Strided,
    sums: Strided,
}

impl<const CODED: bool> Tiled for Direct<'_, CODED> {
    const MAX_ROWS: usize = DIRECT_ROWS;
    const DECODES: bool = CODED;

    #[inline(always)]
    unsafe fn tile<L: Lanes, const R: usize, const P: usize>(&self, lanes: L, first: usize) {
        let Self { matrix, inputs, .. } = *self;
        let start = matrix.panel_start(first);
        let panel_bytes = matrix.panel_bytes();
        let table = matrix.table();
        let blocks = matrix.inputs / BLOCK_INPUTS;
        let mut patches = [matrix.patches(first); P];
        for (panel, patches) in patches.iter_mut().enumerate() {
            *patches = matrix.patches(first + panel);
        }
        let mut tile = Tile::<L, R, P>::zero(lanes);
        // Multiplies one block of each panel, after `$patched` has applied its patches. This is a macro because the
        // compiler would not unroll so long a loop over the panels, and the sums would then leave their registers.
        macro_rules! add_blocks {
            ($block:expr, $ahead:expr, |$panel:ident, $vectors:ident| $patched:expr) => {
                add_blocks!($block, $ahead, |$panel, $vectors| $patched, 0 1 2 3);
            };
            ($block:expr, $ahead:expr, |$panel:ident, $vectors:ident| $patched:expr, $($index:literal)*) => {$(
                if const { $index < P } {
                    let $panel = $index % P;
                    let at = start.wrapping_add($panel * panel_bytes + $block * block_bytes(CODED));
                    prefetch_near(at.wrapping_add($ahead));
                    prefetch_near(at.wrapping_add($ahead + 64));
                    // SAFETY: `patches` has checked the panels, and the rows are as wide as the matrix.
                    unsafe {
                        let $vectors = read_block::<L, CODED>(lanes, at, &table);
                        let [early, late] = $patched;
                        tile.add_pairs($panel, early, inputs, 2 * $block);
                        tile.add_pairs($panel, late, inputs, 2 * $block + 1);
                    }
                    tile.compiler_barrier($panel);
                }
            )*};
        }
        let mut block = 0;
        // Two phases. In the first, each panel prefetches its own later blocks. Near its end, it prefetches the
        // first blocks of the panel that takes its place in the next tile, which lies `P` panels on.
        for (end, skipped) in
            [(blocks.saturating_sub(PREFETCH_DISTANCE / P), 0), (blocks, (P - 1) * panel_bytes)]
        {
            let ahead = PREFETCH_DISTANCE / P * block_bytes(CODED) + skipped;
            while block < end {
                // The blocks before the next patch of any panel take a loop that does not look for patches.
                let mut clean_end = end;
                for patches in &patches {
                    clean_end = clean_end.min(patches.next_block());
                }
                while block < clean_end {
                    add_blocks!(block, ahead, |panel, vectors| vectors);
                    block += 1;
                }
                if CODED && block < end {
                    add_blocks!(block, ahead, |panel, vectors| patches[panel]
                        .patch_vectors(lanes, block, vectors));
                    block += 1;
                }
            }
        }
        // SAFETY: guaranteed by the caller.
        unsafe { tile.store(self.sums.skip(0, (first - self.first_panel) * LANES)) };
    }
}
