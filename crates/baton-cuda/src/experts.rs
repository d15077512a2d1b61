//! The host's view of the kernels for a mixture of experts. Routing happens on the card, so the host never learns
//! which experts a token chose.

use std::ffi::CStr;
use std::sync::Arc;

use half::bf16;

use crate::driver::{Function, Gpu, Module};
use crate::grid::WARP;
use crate::source::KernelSource;
use crate::{Result, arguments};

/// The routing kernel gives each expert one thread of a single block, which limits their number.
pub(crate) const MAX_EXPERTS: usize = 1024;

/// The two sizes of block that multiply by an expert's matrix. Both give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ExpertKernel {
    Narrow,
    Wide,
}

impl ExpertKernel {
    pub(crate) const THREADS: usize = 4 * WARP;

    pub(crate) fn name(self) -> &'static CStr {
        match self {
            Self::Narrow => c"experts_narrow",
            Self::Wide => c"experts_wide",
        }
    }

    /// The rows of a matrix that one block takes.
    pub(crate) fn outputs(self) -> usize {
        match self {
            Self::Narrow => 64,
            Self::Wide => 128,
        }
    }

    /// The most choices in a tile.
    pub(crate) fn choices(self) -> usize {
        match self {
            Self::Narrow => 16,
            Self::Wide => 64,
        }
    }

    /// The kernel's dynamic shared memory. Each pipeline stage holds 64 columns of the weights and of the inputs,
    /// in padded rows.
    fn shared_bytes(self) -> usize {
        let stages = match self {
            Self::Narrow => 4,
            Self::Wide => 3,
        };
        stages * (self.outputs() + self.choices()) * (64 + 8) * size_of::<bf16>()
    }
}

/// How a step's choices of experts are cut into tiles. It depends only on the step's bucket, so a graph can record
/// it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Tiling {
    pub(crate) kernel: ExpertKernel,
    /// The number of tiles to launch. It is enough for any routing, and never more than the number of choices.
    pub(crate) tiles: usize,
}

impl Tiling {
    /// Uses the narrow kernel as long as an average expert's choices fit one of its tiles, unless a check has
    /// `forced` a kernel.
    pub(crate) fn new(choices: usize, experts: usize, forced: Option<ExpertKernel>) -> Self {
        let are_few = choices <= experts * ExpertKernel::Narrow.choices();
        let kernel = forced.unwrap_or(if are_few { ExpertKernel::Narrow } else { ExpertKernel::Wide });
        Self { kernel, tiles: max_tiles(choices, experts, kernel.choices()) }
    }
}

/// The most tiles that `rows` can need, if each is multiplied by one of these `matrices` and no tile mixes two.
pub(crate) fn max_tiles(rows: usize, matrices: usize, tile_rows: usize) -> usize {
    // In the worst case, each matrix that is used ends in a tile of one row, and all other tiles are full.
    let used = matrices.min(rows);
    used + (rows - used) / tile_rows
}

pub(crate) struct ExpertKernels {
    pub(crate) route: Function<arguments::Route>,
    pub(crate) sort_choices: Function<arguments::SortChoices>,
    pub(crate) combine: Function<arguments::Combine>,
    narrow: Function<arguments::ExpertMatMul>,
    wide: Function<arguments::ExpertMatMul>,
}

impl ExpertKernels {
    pub(crate) fn source(capability: u32) -> KernelSource {
        KernelSource::new(capability, &["route.cu", "experts.cu"], Vec::new())
    }

    pub(crate) fn load(gpu: &Arc<Gpu>) -> Result<Self> {
        let module = Module::load(gpu, &Self::source(gpu.card.capability).cubin()?)?;
        let matmul =
            |kernel: ExpertKernel| module.function(kernel.name())?.with_shared_memory(kernel.shared_bytes());
        Ok(Self {
            route: module.function(c"route")?,
            sort_choices: module.function(c"sort_choices")?,
            combine: module.function(c"combine")?,
            narrow: matmul(ExpertKernel::Narrow)?,
            wide: matmul(ExpertKernel::Wide)?,
        })
    }

    pub(crate) fn matmul(&self, kernel: ExpertKernel) -> &Function<arguments::ExpertMatMul> {
        match kernel {
            ExpertKernel::Narrow => &self.narrow,
            ExpertKernel::Wide => &self.wide,
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn there_are_tiles_enough_however_the_choices_fall() {
        let mut random = StdRng::seed_from_u64(1);
        for _ in 0..2000 {
            let experts = random.random_range(1..40);
            // One more than a whole number of tiles is the worst case.
            let counts: Vec<usize> =
                (0..experts).map(|_| [0, 1, 16, 17, 65, 129][random.random_range(0..6)]).collect();
            let choices = counts.iter().sum();
            let Tiling { kernel, tiles } = Tiling::new(choices, experts, None);
            let needed: usize = counts.iter().map(|count| count.div_ceil(kernel.choices())).sum();
            assert!((needed..=choices).contains(&tiles), "{counts:?}");
        }
    }
}
