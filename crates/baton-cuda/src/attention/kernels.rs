//! The attention kernels of one kind of head, loaded on a card.

use std::rc::Rc;

use super::{AttentionKernel, HeadKind, PerKernel};
use crate::driver::{Card, Function, Module};
use crate::{Result, arguments};

pub(crate) struct AttentionKernels {
    /// `None` for a kernel that cannot run with this head or on this card. A narrower kernel takes its tasks.
    functions: PerKernel<Option<Function<arguments::Attend>>>,
    /// How many blocks of each kernel a multiprocessor runs at once, or 0 if the kernel cannot run.
    pub(crate) occupancy: PerKernel<usize>,
}

impl AttentionKernels {
    /// Finds the kernels in `module`, which must have been compiled for `head`.
    pub(crate) fn load(card: &Card, module: &Rc<Module>, head: HeadKind) -> Result<Self> {
        let mut kernels = Self { functions: PerKernel::default(), occupancy: PerKernel::default() };
        for kernel in AttentionKernel::ALL {
            let bytes = kernel.shared_bytes(head);
            let fits = bytes <= card.block_shared_bytes;
            let is_usable = match kernel {
                AttentionKernel::Widest => fits && head.suits_the_widest_kernel(),
                AttentionKernel::Wide => fits,
                AttentionKernel::Narrow | AttentionKernel::Merge => true,
            };
            if is_usable {
                let function = module.function(kernel.name(head))?.with_shared_memory(bytes)?;
                kernels.occupancy[kernel as usize] = function.occupancy(kernel.threads(head))?;
                kernels.functions[kernel as usize] = Some(function);
            }
        }
        Ok(kernels)
    }

    pub(crate) fn get(&self, kernel: AttentionKernel) -> Option<&Function<arguments::Attend>> {
        self.functions[kernel as usize].as_ref()
    }

    pub(crate) fn widest_fits(&self) -> bool {
        self.occupancy[AttentionKernel::Widest as usize] > 0
    }
}
