//! Pages in host memory, and their copies to and from the ranks' pools.
#![allow(unsafe_code, reason = "pages share one mapping, and ranks write disjoint parts of a page at once")]

mod batch;
mod host;

pub(crate) use self::batch::CopyBatch;
pub use self::batch::{Direction, PageCopy, Piece, RankCopies};
pub use self::host::{HostMemory, HostPage, HostPagePool, PinGuard};
