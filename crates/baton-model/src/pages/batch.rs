//! Copies between the pools and host memory, which all ranks make together.

use std::sync::Arc;

use baton_core::PageId;

use super::HostPage;
use crate::program::{RankStrips, Strip};

/// A page of the pool, and the host memory that it is copied to or from.
pub struct PageCopy<Host> {
    /// The page in the devices' pool.
    pub page: PageId,
    /// A [`HostPage`], which is shared if it is only read.
    pub host: Host,
}

/// The direction of a batch of copies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the pool to host memory.
    Export,
    /// From host memory to the pool.
    Import,
}

/// A batch of copies. It owns its host pages until every rank's copies have ended, so that nothing else touches them.
pub(crate) enum CopyBatch {
    Export(Vec<PageCopy<HostPage>>),
    Import(Vec<PageCopy<Arc<HostPage>>>),
}

impl CopyBatch {
    pub(crate) fn copies(&self) -> impl Iterator<Item = PageCopy<&HostPage>> {
        let (exports, imports) = match self {
            Self::Export(copies) => (&copies[..], &[][..]),
            Self::Import(copies) => (&[][..], &copies[..]),
        };
        let exports = exports.iter().map(|copy| PageCopy { page: copy.page, host: &copy.host });
        exports.chain(imports.iter().map(|copy| PageCopy { page: copy.page, host: &*copy.host }))
    }
}

/// The copy of one [`Strip`] of one page.
#[derive(Clone, Copy)]
pub struct Piece {
    /// The page in the rank's pool.
    pub page: PageId,
    /// The start of the whole page in host memory. In an export, only this rank writes the strip's bytes.
    pub host: *mut u8,
    /// Which bytes are copied. They lie within both pages.
    pub strip: Strip,
}

/// One rank's part of a batch. The host memory stays valid until the rank's receipt has been waited for.
pub struct RankCopies {
    pub(crate) batch: Arc<CopyBatch>,
    pub(crate) strips: Arc<RankStrips>,
}

impl RankCopies {
    /// The direction of all the copies.
    pub fn direction(&self) -> Direction {
        match *self.batch {
            CopyBatch::Export(_) => Direction::Export,
            CopyBatch::Import(_) => Direction::Import,
        }
    }

    /// Every strip that this rank copies.
    pub fn pieces(&self) -> impl Iterator<Item = Piece> {
        let strips = match self.direction() {
            Direction::Export => &self.strips.exported,
            Direction::Import => &self.strips.imported,
        };
        self.batch.copies().flat_map(|PageCopy { page, host }| {
            strips[host.group()].iter().map(move |&strip| Piece { page, host: host.start(), strip })
        })
    }

    /// Makes the copies now, for a pool in ordinary memory whose pages are `page_stride` bytes apart.
    pub fn copy_with(self, pool: &mut [u8], page_stride: usize) {
        let direction = self.direction();
        for Piece { page, host, strip } in self.pieces() {
            let own = &mut pool[page.index() * page_stride + strip.rank_offset..][..strip.rows * strip.width];
            for (row, own) in own.chunks_exact_mut(strip.width).enumerate() {
                // SAFETY: the strip lies within the host page, which the batch owns. An import only reads it, and in
                // an export no other rank has these bytes.
                unsafe {
                    let host = host.add(strip.whole_offset + row * strip.whole_pitch);
                    match direction {
                        Direction::Export => host.copy_from_nonoverlapping(own.as_ptr(), own.len()),
                        Direction::Import => host.copy_to_nonoverlapping(own.as_mut_ptr(), own.len()),
                    }
                }
            }
        }
    }
}
