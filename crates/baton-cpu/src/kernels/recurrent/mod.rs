//! The operations of recurrent layers.
//!
//! A task is some columns of one row of the step, and takes that row's tokens in order. No column depends on
//! another, and a state is stored in f32, as it is computed. So the results do not depend on the threads, on the
//! ranks, or on where a prompt is cut into steps.

mod conv;
mod scan;
mod scan_inputs;
mod states;
#[cfg(test)]
mod tests;
mod tile;

pub(crate) use self::conv::Convolution;
pub(crate) use self::scan::Recurrence;
pub(crate) use self::scan_inputs::{ScanInputs, ScanRule, ScanSpace};
pub(crate) use self::states::{StateTable, States};
pub(crate) use self::tile::ScanScratch;

/// 2⁻⁴⁰, which is added to every query, key and update of a scan, and is its least decay.
///
/// Without it, a state that gets no input would decay into denormals, on which some processors are far slower. With
/// it, such a state stays near 2⁻⁸⁰. Adding it changes no value above 2⁻¹⁵. Flushing denormals to zero is not an
/// option, since processors differ in which results they flush.
const DENORMAL_GUARD: f32 = f32::from_bits((127 - 40) << 23);

/// The prefetch distance for a task's inputs and outputs, in tokens.
const PREFETCH_TOKENS: usize = 4;
