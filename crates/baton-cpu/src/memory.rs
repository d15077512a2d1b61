//! Zeroed memory that becomes resident only when it is touched, and the sharing of it among threads.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use memmap2::{MmapOptions, MmapRaw, UncheckedAdvice};

use crate::CpuError;

const HUGE_PAGE: usize = 2 << 20;
/// A multiple of the ordinary page size of every system.
const LARGEST_PAGE: usize = 64 << 10;

/// Allocates buffers side by side in large mappings, so that small buffers share huge pages.
#[derive(Default)]
pub(crate) struct Arena {
    /// The newest mapping, and the part of it that is not handed out yet.
    open: Option<(Arc<MmapRaw>, Range<usize>)>,
    /// Buffers that were given back, and whose memory is still resident.
    spares: Vec<Buffer>,
}

impl Arena {
    /// The usual size of a mapping. It costs only address space, except that one huge page at its end may be
    /// resident but unused.
    const MAPPING_BYTES: usize = 256 << 20;

    /// Returns a buffer of `words`. If a spare has exactly that size, it is reused with its old contents. Otherwise
    /// the buffer is zeroed.
    pub(crate) fn take(&mut self, words: usize) -> Result<Buffer, CpuError> {
        if let Some(index) = self.spares.iter().position(|spare| spare.words == words) {
            return Ok(self.spares.swap_remove(index));
        }
        let bytes = words.saturating_mul(4).next_multiple_of(64);
        let (mapping, free) = match self.open.take() {
            Some((mapping, free)) if free.len() >= bytes => (mapping, free),
            _ => map(bytes.max(Self::MAPPING_BYTES), true)?,
        };
        self.open = Some((mapping.clone(), free.start + bytes..free.end));
        Ok(Buffer { mapping, offset: free.start, words })
    }

    /// Keeps `buffer`, which came from this arena, as a spare for [`Self::take`].
    pub(crate) fn give_back(&mut self, buffer: Buffer) {
        self.spares.push(buffer);
    }

    /// Returns the spares' memory to the system. Dropping a spare would not do that, because its neighbours keep
    /// the mapping alive.
    pub(crate) fn free_spares(&mut self) {
        for Buffer { mapping, offset, words } in self.spares.drain(..) {
            let start = offset.next_multiple_of(LARGEST_PAGE);
            let end = offset + 4 * words;
            let length = end.saturating_sub(start) / LARGEST_PAGE * LARGEST_PAGE;
            // SAFETY: these whole pages belong only to this buffer, which is being dropped. A failure merely leaves
            // them resident.
            let _ = unsafe { mapping.unchecked_advise_range(UncheckedAdvice::DontNeed, start, length) };
        }
    }
}

fn map(bytes: usize, huge: bool) -> Result<(Arc<MmapRaw>, Range<usize>), CpuError> {
    let mapping = MmapOptions::new().len(bytes.saturating_add(HUGE_PAGE)).no_reserve_swap().map_anon();
    let mapping = MmapRaw::from(mapping.map_err(|source| CpuError::Map { bytes, source })?);
    #[cfg(target_os = "linux")]
    {
        // This is only advice. It fails where the kernel has no huge pages, and everything still works.
        let _ = mapping.advise(if huge { memmap2::Advice::HugePage } else { memmap2::Advice::NoHugePage });
    }
    let start = if huge { mapping.as_ptr().align_offset(HUGE_PAGE) } else { 0 };
    Ok((Arc::new(mapping), start..start + bytes))
}

/// An array of 32-bit words that starts on a cache line. A word is typed as f32, but may hold any bits.
pub(crate) struct Buffer {
    mapping: Arc<MmapRaw>,
    offset: usize,
    words: usize,
}

impl Buffer {
    /// A buffer in a mapping of its own, in huge pages if it fills one.
    pub(crate) fn new(words: usize) -> Result<Self, CpuError> {
        let bytes = words.saturating_mul(4);
        let (mapping, free) = map(bytes, bytes >= HUGE_PAGE)?;
        Ok(Self { mapping, offset: free.start, words })
    }

    #[inline(always)]
    fn start(&self) -> *mut f32 {
        self.mapping.as_mut_ptr().wrapping_add(self.offset).cast()
    }
}

impl Deref for Buffer {
    type Target = [f32];

    #[inline(always)]
    fn deref(&self) -> &[f32] {
        // SAFETY: this part of the mapping belongs to this buffer alone, and any bits are a valid f32.
        unsafe { std::slice::from_raw_parts(self.start(), self.words) }
    }
}

impl DerefMut for Buffer {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [f32] {
        // SAFETY: as for `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.words) }
    }
}

/// A slice that several threads write at the same time, each in its own parts.
pub(crate) struct SharedSlice<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: it only hands out `&mut T`, each to one thread.
unsafe impl<T: Send> Sync for SharedSlice<'_, T> {}

impl<'a, T> SharedSlice<'a, T> {
    pub(crate) fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len(), borrow: PhantomData }
    }

    /// The address of an item, for a prefetch. `index` may lie past the end.
    #[inline(always)]
    pub(crate) fn address(&self, index: usize) -> *const T {
        self.start.wrapping_add(index)
    }

    /// The `len` items from `start`.
    ///
    /// # Safety
    /// No other part that overlaps them is in use while this one is.
    #[inline(always)]
    pub(crate) unsafe fn part(&self, start: usize, len: usize) -> &'a mut [T] {
        assert!(start <= self.len && len <= self.len - start);
        // SAFETY: in bounds by the assertion, and exclusive as the caller guarantees.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), len) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_arenas_buffers_are_zeroed_aligned_and_apart() {
        let mut arena = Arena::default();
        let mut buffers =
            [3, 0, 1000, Arena::MAPPING_BYTES / 4 + 1, 17].map(|words| arena.take(words).unwrap());
        for buffer in buffers.iter_mut().filter(|buffer| !buffer.is_empty()) {
            assert_eq!(buffer.as_ptr().addr() % 64, 0);
            for end in [0, buffer.len() - 1] {
                assert_eq!(std::mem::replace(&mut buffer[end], 1.0), 0.0);
            }
        }
    }

    #[cfg(target_os = "linux")]
    #[test]
    fn a_spare_is_taken_again_or_freed_without_its_neighbours() {
        const WORDS: usize = 100_016;
        let mut arena = Arena::default();
        let mut buffers = [WORDS; 3].map(|words| arena.take(words).unwrap());
        buffers.iter_mut().for_each(|buffer| buffer.fill(1.0));
        let [before, middle, after] = buffers;
        let start = middle.as_ptr();
        arena.give_back(middle);
        assert_ne!(arena.take(WORDS - 16).unwrap().as_ptr(), start);
        let again = arena.take(WORDS).unwrap();
        assert_eq!(again.as_ptr(), start);

        arena.give_back(again);
        arena.free_spares();
        // SAFETY: its neighbours keep the mapping. A page that has been freed reads as zeros.
        assert_eq!(unsafe { start.add(WORDS / 2).read_volatile() }, 0.0);
        assert!(before.iter().chain(after.iter()).all(|word| *word == 1.0));
    }

    #[cfg(target_os = "linux")]
    #[test]
    fn only_what_is_touched_becomes_resident() {
        let mut buffer = Buffer::new(1 << 28).unwrap();
        buffer[1 << 27] = 1.0;
        // SAFETY: the buffer starts on a page, and there is a flag for each page of the smallest size.
        let resident = unsafe {
            let mut flags = vec![0; 1 << 18];
            assert_eq!(libc::mincore(buffer.as_mut_ptr().cast(), 1 << 30, flags.as_mut_ptr()), 0);
            flags.iter().filter(|flag| *flag & 1 != 0).count() * libc::sysconf(libc::_SC_PAGESIZE) as usize
        };
        assert!((1..=HUGE_PAGE).contains(&resident), "{resident}");
    }

    #[test]
    fn a_mapping_that_cannot_exist_is_an_error() {
        assert!(matches!(Buffer::new(1 << 60), Err(CpuError::Map { .. })));
    }
}
