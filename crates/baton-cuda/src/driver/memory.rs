//! Memory on the card, and pinned memory on the host.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use baton_engine::DeviceError;
use bytemuck::Pod;
use cudarc::driver::sys::CUresult;

use super::api::{CheckStatus, output_of};
use super::{Event, Gpu};
use crate::{Result, gibibytes};

/// A pointer on the card, as a kernel takes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct Address(pub(super) u64);

impl Address {
    pub(crate) const NULL: Self = Self(0);

    /// The address as a pointer, to pass to a library. The host never dereferences it.
    pub(super) fn pointer(self) -> *mut c_void {
        std::ptr::without_provenance_mut(self.0 as usize)
    }

    /// The address of the f32 at `index`, in an array that starts here.
    pub(crate) fn float(self, index: usize) -> Self {
        Self(self.0 + (index * size_of::<f32>()) as u64)
    }
}

/// An array on the card. Its contents start undefined.
pub(crate) struct Buffer<T> {
    gpu: Arc<Gpu>,
    start: u64,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Pod> Buffer<T> {
    pub(crate) fn new(gpu: &Arc<Gpu>, len: usize) -> Result<Self> {
        let bytes = len.max(1) * size_of::<T>();
        let mut start = 0;
        // SAFETY: the pointer is to a live number.
        match unsafe { (gpu.driver.cuMemAlloc_v2)(&raw mut start, bytes) } {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(DeviceError(format!(
                "GPU {} has {} free, too little for another {}; use a smaller model or a higher --tensor-parallel",
                gpu.card.index,
                gibibytes(gpu.free_bytes()?),
                gibibytes(bytes)
            ))),
            other => other.during("allocate memory"),
        }?;
        Ok(Self { gpu: gpu.clone(), start, len, element: PhantomData })
    }

    pub(crate) fn zeroed(gpu: &Arc<Gpu>, len: usize) -> Result<Self> {
        let buffer = Self::new(gpu, len)?;
        buffer.clear()?;
        Ok(buffer)
    }

    pub(crate) fn holding(gpu: &Arc<Gpu>, values: &[T]) -> Result<Self> {
        let buffer = Self::new(gpu, values.len())?;
        buffer.write(values)?;
        Ok(buffer)
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn address(&self) -> Address {
        Address(self.start)
    }

    pub(crate) fn at(&self, index: usize) -> Address {
        assert!(index <= self.len, "element {index} of a buffer of {}", self.len);
        Address(self.start + (index * size_of::<T>()) as u64)
    }

    pub(crate) fn clear(&self) -> Result<()> {
        self.clear_first(self.len)
    }

    pub(crate) fn clear_first(&self, len: usize) -> Result<()> {
        self.at(len);
        let bytes = len.max(1) * size_of::<T>();
        // SAFETY: the range lies in this allocation.
        unsafe { (self.gpu.driver.cuMemsetD8Async)(self.start, 0, bytes, self.gpu.stream) }
            .during("clear memory")
    }

    /// Overwrites the first elements, and waits for the copy. Steps must not wait, so they use [`Pinned`] instead.
    pub(crate) fn write(&self, values: &[T]) -> Result<()> {
        self.write_at(0, values)
    }

    /// Replaces the elements from `start` on, and waits.
    pub(crate) fn write_at(&self, start: usize, values: &[T]) -> Result<()> {
        if values.is_empty() {
            return Ok(());
        }
        self.at(start + values.len());
        // SAFETY: the driver stages pageable memory before it returns.
        unsafe {
            (self.gpu.driver.cuMemcpyHtoDAsync_v2)(
                self.at(start).0,
                values.as_ptr().cast(),
                size_of_val(values),
                self.gpu.stream,
            )
        }
        .during("copy to the card")?;
        self.gpu.finish()
    }

    /// Waits for the card, and returns these elements.
    pub(crate) fn to_vec(&self, range: Range<usize>) -> Result<Vec<T>> {
        let mut values = bytemuck::zeroed_vec(range.len());
        self.read(range, &mut values).map(|()| values)
    }

    /// Waits for the card, and replaces the contents of `values` with the elements in `range`. Steps must not wait,
    /// so they use [`Pinned`] instead.
    pub(crate) fn read(&self, range: Range<usize>, values: &mut Vec<T>) -> Result<()> {
        self.at(range.end);
        values.resize(range.len(), T::zeroed());
        // Wait here first: the copy itself may block, and the watchdog could not interrupt it.
        self.gpu.finish()?;
        let from = self.at(range.start).0;
        let bytes = size_of_val(&values[..]);
        // SAFETY: the vector is left alone until the copy has ended, and is leaked if it may not have.
        unsafe {
            (self.gpu.driver.cuMemcpyDtoHAsync_v2)(values.as_mut_ptr().cast(), from, bytes, self.gpu.stream)
        }
        .during("copy from the card")?;
        self.gpu.finish().inspect_err(|_| std::mem::forget(std::mem::take(values)))
    }
}

impl<T> Drop for Buffer<T> {
    fn drop(&mut self) {
        // SAFETY: the allocation is freed once.
        self.gpu.release(|driver| unsafe { (driver.cuMemFree_v2)(self.start) });
    }
}

/// An array in pinned host memory, which the card can copy to or from while the host goes on. Access from the host
/// first waits for the newest copy to end.
pub(crate) struct Pinned<T> {
    gpu: Arc<Gpu>,
    start: *mut T,
    len: usize,
    copied: Event,
}

// SAFETY: it owns its memory.
unsafe impl<T: Send> Send for Pinned<T> {}

impl<T: Pod> Pinned<T> {
    pub(crate) fn new(gpu: &Arc<Gpu>, len: usize) -> Result<Self> {
        let copied = Event::new(gpu)?;
        // SAFETY: the memory is page-aligned and is zeroed before any use. With no flags it is cached,
        // and so fast to read.
        let start = unsafe {
            let bytes = len.max(1) * size_of::<T>();
            let start = output_of("pin host memory", |start| (gpu.driver.cuMemHostAlloc)(start, bytes, 0))?
                .cast::<T>();
            start.write_bytes(0, len);
            start
        };
        Ok(Self { gpu: gpu.clone(), start, len, copied })
    }

    /// Waits until the newest copy has ended.
    pub(crate) fn wait(&self) -> Result<()> {
        self.copied.wait()
    }

    pub(crate) fn contents(&mut self) -> Result<&mut [T]> {
        self.wait()?;
        // SAFETY: no copy is in flight, and none starts during this borrow.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.start, self.len) })
    }

    /// Queues a copy of the first `len` elements to the card.
    pub(crate) fn upload(&mut self, to: &Buffer<T>, len: usize) -> Result<()> {
        self.upload_at(to, 0, len)
    }

    /// Queues a copy of the first `len` elements to the card, where they go to the elements from `start` on.
    pub(crate) fn upload_at(&mut self, to: &Buffer<T>, start: usize, len: usize) -> Result<()> {
        assert!(len <= self.len && start + len <= to.len);
        // SAFETY: both ranges were checked, and the event keeps the host away until the copy ends.
        let status = unsafe {
            (self.gpu.driver.cuMemcpyHtoDAsync_v2)(
                to.at(start).0,
                self.start.cast(),
                len * size_of::<T>(),
                self.gpu.stream,
            )
        };
        status.during("copy to the card")?;
        self.copied.record()
    }

    /// Queues a copy of the first `len` elements from the card.
    pub(crate) fn download(&mut self, from: &Buffer<T>, len: usize) -> Result<()> {
        assert!(len <= self.len.min(from.len));
        // SAFETY: both ranges were checked, and the event keeps the host away until the copy ends.
        let status = unsafe {
            (self.gpu.driver.cuMemcpyDtoHAsync_v2)(
                self.start.cast(),
                from.start,
                len * size_of::<T>(),
                self.gpu.stream,
            )
        };
        status.during("copy from the card")?;
        self.copied.record()
    }
}

impl<T> Drop for Pinned<T> {
    fn drop(&mut self) {
        // SAFETY: the allocation is freed once, after every copy has ended.
        self.gpu.release(|driver| unsafe { (driver.cuMemFreeHost)(self.start.cast()) });
    }
}
