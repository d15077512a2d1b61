//! The operations of recurrent layers.
//!
//! A task is some columns of one row, and takes the row's tokens in order. No column depends on another, and a state
//! is stored in the f32 in which it is computed. So neither the threads, the ranks nor a cut in a prompt change a bit.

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
/// A state that got no input would decay into denormals, on which some processors are far slower. The
/// offset keeps it near 2⁻⁸⁰ instead, and rounds away in any value above 2⁻¹⁵. Flushing denormals would not do, since
/// processors differ in which results they flush.
const FLOOR: f32 = f32::from_bits((127 - 40) << 23);

/// How many tokens ahead a task asks for its inputs and outputs.
const TOKEN_LEAD: usize = 4;
