//! Uploads the data that changes with every step.

use std::sync::Arc;

use bytemuck::Pod;

use crate::Result;
use crate::driver::{Address, Buffer, Gpu, Pinned};

/// A buffer on the card, and two pinned buffers on the host, so that the host fills one while the card copies the
/// other. One buffer on the card is enough, since the stream runs each copy after the kernels that read the
/// previous one.
pub(crate) struct Staging {
    host: [Pinned<u32>; 2],
    card: Buffer<u32>,
}

impl Staging {
    pub(crate) fn new(gpu: &Arc<Gpu>, words: usize) -> Result<Self> {
        Ok(Self {
            host: [Pinned::new(gpu, words)?, Pinned::new(gpu, words)?],
            card: Buffer::new(gpu, words)?,
        })
    }

    /// Queues one copy of whatever `fill` writes.
    pub(crate) fn send<T>(&mut self, fill: impl FnOnce(&mut UploadWriter<'_>) -> T) -> Result<T> {
        self.host.swap(0, 1);
        let mut words = UploadWriter { all: self.host[0].contents()?, len: 0 };
        let outcome = fill(&mut words);
        let len = words.len;
        self.host[0].upload(&self.card, len)?;
        Ok(outcome)
    }

    pub(crate) fn at(&self, word: usize) -> Address {
        self.card.at(word)
    }
}

/// The number of words in a `T`.
pub(crate) const fn words_in<T>() -> usize {
    size_of::<T>() / size_of::<u32>()
}

/// Appends values to an upload, which is an array of 32-bit words.
pub(crate) struct UploadWriter<'a> {
    all: &'a mut [u32],
    len: usize,
}

impl UploadWriter<'_> {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn room(&self) -> usize {
        self.all.len() - self.len
    }

    /// Appends `count` values for the caller to fill in.
    pub(crate) fn extend<T: Pod>(&mut self, count: usize) -> &mut [T] {
        let start = self.len;
        self.len += count * words_in::<T>();
        bytemuck::cast_slice_mut(&mut self.all[start..self.len])
    }

    /// The values that were appended at `word`.
    pub(crate) fn get<T: Pod>(&mut self, word: usize, count: usize) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.all[word..][..count * words_in::<T>()])
    }
}
