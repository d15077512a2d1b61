//! Sends the large files of a start in pieces, and joins them again. One photo as one message would hold up every
//! other command of its link, and both ends would keep a buffer of its size.

use std::collections::BTreeMap;

use prost::bytes::Bytes;

use super::wire::media::File;
use super::{MAX_MESSAGE_BYTES, wire};

/// A piece of this size takes a millisecond at one gigabit per second.
const PIECE_BYTES: usize = 128 << 10;

impl wire::Start {
    /// Takes the start's files out, and returns the pieces to send before it. If the files are small in
    /// total, they stay in the start.
    pub fn take_file_pieces(&mut self) -> Vec<wire::FilePiece> {
        let id = self.id;
        let mut pieces = Vec::new();
        if self.files().map(|(_, file)| file.len()).sum::<usize>() <= PIECE_BYTES {
            return pieces;
        }
        for (media, file) in self.files() {
            let file = std::mem::take(file);
            let piece = |part| wire::FilePiece { id, media, contents: file.slice_ref(part) };
            pieces.extend(file.chunks(PIECE_BYTES).map(piece));
        }
        pieces
    }

    /// The start's files, each with its index in the job's media.
    fn files(&mut self) -> impl Iterator<Item = (u32, &mut Bytes)> {
        let all = self.job.iter_mut().flat_map(|job| &mut job.media);
        (0..).zip(all).filter_map(|(index, media)| media.file.as_mut().map(|File::Image(file)| (index, file)))
    }
}

/// The pieces that have arrived on one link, and whose start has not.
#[derive(Default)]
pub struct IncomingFiles {
    /// The id of the start that the pieces belong to.
    id: u64,
    /// The files so far, by their index in the job's media.
    files: BTreeMap<u32, Vec<u8>>,
    bytes: usize,
}

impl IncomingFiles {
    /// Stores a piece. Files that together exceed the limit of one message are dropped, so their job fails.
    pub fn add(&mut self, wire::FilePiece { id, media, contents }: wire::FilePiece) {
        if id != self.id {
            *self = Self { id, ..Self::default() };
        }
        self.bytes += contents.len();
        if self.bytes > MAX_MESSAGE_BYTES {
            return self.files.clear();
        }
        self.files.entry(media).or_default().extend_from_slice(&contents);
    }

    /// Gives a start the files that came ahead of it, if any did.
    pub fn complete(&mut self, start: &mut wire::Start) {
        if start.id != self.id {
            return;
        }
        let mut joined = std::mem::take(self).files;
        for (media, file) in start.files() {
            if let Some(contents) = joined.remove(&media) {
                *file = contents.into();
            }
        }
    }

    /// Drops the pieces of a job that was cancelled before its start was sent.
    pub fn cancel(&mut self, id: u64) {
        if id == self.id {
            *self = Self::default();
        }
    }
}
