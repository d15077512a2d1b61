//! A card in use: its context and one stream, with events on that stream.

use std::sync::{Arc, LazyLock, Mutex, PoisonError};
use std::time::Duration;

use cudarc::driver::sys::{self, CUresult};

use super::Card;
use super::api::{CheckStatus, Driver, driver, output_of};
use crate::Result;
use crate::watchdog::Watchdog;

/// A card's context and one stream. Work that is queued through it runs in order.
pub(crate) struct Gpu {
    pub(crate) card: Card,
    pub(crate) watchdog: Arc<Watchdog>,
    pub(super) driver: &'static Driver,
    context: sys::CUcontext,
    pub(super) stream: sys::CUstream,
    /// Set during [`Self::time_launches`]: the name of each launch so far, with an event that was recorded after
    /// it.
    marks: Mutex<Option<Vec<(String, Event)>>>,
}

// SAFETY: the driver lets any thread use a context and its streams.
unsafe impl Send for Gpu {}
// SAFETY: as above.
unsafe impl Sync for Gpu {}

/// The time of one launch, measured from the end of the launch before it.
pub(crate) struct Interval {
    pub(crate) kernel: String,
    pub(crate) time: Duration,
}

impl Gpu {
    /// Opens `card` with a new stream, and binds it to this thread.
    pub(crate) fn open(card: &Card, watchdog: Arc<Watchdog>) -> Result<Arc<Self>> {
        let driver = driver()?;
        let action = format!("open GPU {}", card.index);
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the handles come from the driver, and each call writes its output.
        let (context, stream) = unsafe {
            let context =
                output_of(&action, |context| (driver.cuDevicePrimaryCtxRetain)(context, card.handle))?;
            (driver.cuCtxSetCurrent)(context).during(&action)?;
            (context, output_of(&action, |stream| (driver.cuStreamCreate)(stream, flags))?)
        };
        Ok(Arc::new(Self { card: card.clone(), watchdog, driver, context, stream, marks: Mutex::default() }))
    }

    /// The same card, with a stream of its own.
    pub(crate) fn with_new_stream(&self) -> Result<Arc<Self>> {
        Self::open(&self.card, self.watchdog.clone())
    }

    /// Makes all that is queued from now on wait for an event of another stream. The host does not wait.
    pub(crate) fn queue_after(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { (self.driver.cuStreamWaitEvent)(self.stream, event.handle, 0) }.during("order two streams")
    }

    pub(crate) fn bind(&self) -> Result<()> {
        // SAFETY: the context is never released.
        unsafe { (self.driver.cuCtxSetCurrent)(self.context) }.during("bind a card to a thread")
    }

    pub(crate) fn free_bytes(&self) -> Result<usize> {
        let mut total = 0;
        // SAFETY: the driver writes both numbers.
        unsafe {
            output_of("report the free memory", |free| (self.driver.cuMemGetInfo_v2)(free, &raw mut total))
        }
    }

    /// Waits for everything that is queued.
    pub(crate) fn finish(&self) -> Result<()> {
        // SAFETY: the stream lives as long as `self`.
        self.wait(|| unsafe { (self.driver.cuStreamQuery)(self.stream) })
    }

    /// Waits for what `work` queues, and returns the time of each launch after the first.
    pub(crate) fn time_launches(&self, work: impl FnOnce() -> Result<()>) -> Result<Vec<Interval>> {
        let marks = || self.marks.lock().unwrap_or_else(PoisonError::into_inner);
        *marks() = Some(Vec::new());
        let queued = work();
        let marks = marks().take().unwrap_or_default();
        queued.and_then(|()| self.finish())?;
        let interval = |[(_, start), (kernel, end)]: &[(String, Event); 2]| {
            Ok(Interval { kernel: kernel.clone(), time: end.since(start)? })
        };
        marks.array_windows().map(interval).collect()
    }

    /// Records the end of a launch if [`Self::time_launches`] is running. Every launch calls this.
    pub(super) fn mark(self: &Arc<Self>, kernel: impl FnOnce() -> String) -> Result<()> {
        if let Some(marks) = &mut *self.marks.lock().unwrap_or_else(PoisonError::into_inner) {
            let event = Event::new(self)?;
            event.record()?;
            marks.push((kernel(), event));
        }
        Ok(())
    }

    fn wait(&self, query: impl Fn() -> CUresult) -> Result<()> {
        self.bind()?;
        self.watchdog.wait(self.card.index, || match query() {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => status.during("run its queued work").map(|()| true),
        })
    }

    /// Waits for all queued work, and then calls `free`. After a failure it leaks the resource instead, because
    /// freeing would wait for a card that may never finish.
    pub(super) fn release(&self, free: impl FnOnce(&Driver) -> CUresult) {
        if self.finish().is_ok()
            && let Err(error) = free(self.driver).during("free a resource")
        {
            tracing::warn!("{error}");
        }
    }
}

impl Drop for Gpu {
    // The context stays for the life of the process, since cuBLASLt and NCCL keep state that lives in it.
    fn drop(&mut self) {
        // SAFETY: everything that uses the stream holds this `Gpu`.
        self.release(|driver| unsafe { (driver.cuStreamDestroy_v2)(self.stream) });
    }
}

/// A point in the stream. One that was never recorded counts as passed.
pub(crate) struct Event {
    gpu: Arc<Gpu>,
    handle: sys::CUevent,
}

// SAFETY: the driver lets any thread use an event.
unsafe impl Send for Event {}
// SAFETY: as above.
unsafe impl Sync for Event {}

type Elapsed = unsafe extern "C" fn(*mut f32, sys::CUevent, sys::CUevent) -> CUresult;

/// Drivers before 12.8 have only the first version of this function.
static ELAPSED: LazyLock<Option<Elapsed>> = LazyLock::new(|| {
    let library = &driver().ok()?._library;
    // SAFETY: both versions have this signature.
    let find = |name: &str| unsafe { library.get(name) }.ok().map(|symbol| *symbol);
    find("cuEventElapsedTime_v2").or_else(|| find("cuEventElapsedTime"))
});

impl Event {
    pub(crate) fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        // SAFETY: the driver writes the handle.
        let handle = unsafe { output_of("create an event", |event| (gpu.driver.cuEventCreate)(event, 0)) }?;
        Ok(Self { gpu: gpu.clone(), handle })
    }

    pub(crate) fn record(&self) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { (self.gpu.driver.cuEventRecord)(self.handle, self.gpu.stream) }.during("record an event")
    }

    pub(crate) fn wait(&self) -> Result<()> {
        // SAFETY: the handle is live.
        self.gpu.wait(|| unsafe { (self.gpu.driver.cuEventQuery)(self.handle) })
    }

    /// The time from `earlier` to this event. The stream must have passed both.
    pub(crate) fn since(&self, earlier: &Self) -> Result<Duration> {
        // SAFETY: the handles are live, and the driver writes the time.
        let milliseconds = unsafe {
            output_of("time two events", |time| match *ELAPSED {
                Some(elapsed) => elapsed(time, earlier.handle, self.handle),
                None => CUresult::CUDA_ERROR_NOT_FOUND,
            })
        }?;
        Ok(Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again.
        self.gpu.release(|driver| unsafe { (driver.cuEventDestroy_v2)(self.handle) });
    }
}
