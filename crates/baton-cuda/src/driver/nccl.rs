//! NCCL, which Baton uses only to copy 32-bit words. It is never asked to add, since the order of its additions
//! varies with the size of the message.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::{Arc, LazyLock, PoisonError, RwLock, mpsc};
use std::time::Duration;
use std::{ptr, thread};

use baton_engine::DeviceError;
use cudarc::nccl::sys::ncclDataType_t::{self, ncclFloat32};
use cudarc::nccl::sys::ncclResult_t::{self as Status, ncclSuccess};
use cudarc::nccl::sys::{self, cudaStream_t, ncclComm_t, ncclUniqueId};

use super::library::functions;
use super::{Address, Gpu, Version};
use crate::Result;
use crate::watchdog::Watched;

/// Version 2.19.1, in NCCL's own numbering. In older versions, an abort from another thread can hang.
const OLDEST: c_int = 21_901;
/// How long to wait for a communicator's abort to finish.
const ABORT_TIMEOUT: Duration = Duration::from_secs(5);

functions! { Functions {
    ncclGetVersion(*mut c_int) -> Status;
    ncclGetErrorString(Status) -> *const c_char;
    ncclGetUniqueId(*mut ncclUniqueId) -> Status;
    ncclCommInitRank(*mut ncclComm_t, c_int, ncclUniqueId, c_int) -> Status;
    ncclCommGetAsyncError(ncclComm_t, *mut Status) -> Status;
    ncclCommAbort(ncclComm_t) -> Status;
    ncclAllGather(*const c_void, *mut c_void, usize, ncclDataType_t, ncclComm_t, cudaStream_t) -> Status;
    ncclSend(*const c_void, usize, ncclDataType_t, c_int, ncclComm_t, cudaStream_t) -> Status;
    ncclRecv(*mut c_void, usize, ncclDataType_t, c_int, ncclComm_t, cudaStream_t) -> Status;
    ncclGroupStart() -> Status;
    ncclGroupEnd() -> Status;
}}

impl Functions {
    fn get() -> Result<&'static Self> {
        static LIBRARY: LazyLock<Result<Functions>> = LazyLock::new(|| {
            let advice = "install it for --tensor-parallel, or add its folder to LD_LIBRARY_PATH";
            let absent = || Err(DeviceError(format!("NCCL (libnccl.so.2) was not found; {advice}")));
            Functions::load("NCCL", &["libnccl.so.2", "libnccl.so"]).unwrap_or_else(absent)
        });
        LIBRARY.as_ref().map_err(Clone::clone)
    }

    fn check(&self, status: Status) -> Result<()> {
        if status == ncclSuccess {
            return Ok(());
        }
        // SAFETY: NCCL returns a static string for any code.
        let text = unsafe { CStr::from_ptr((self.ncclGetErrorString)(status)) }.to_string_lossy();
        Err(DeviceError(format!("NCCL failed: {text}; NCCL_DEBUG=WARN shows its own account")))
    }
}

pub(crate) fn nccl_version() -> Result<Version> {
    let nccl = Functions::get()?;
    let mut code = 0;
    // SAFETY: the pointer is to a live integer.
    nccl.check(unsafe { (nccl.ncclGetVersion)(&raw mut code) })?;
    if code < OLDEST {
        return Err(DeviceError(format!("NCCL's version code is {code}; install 2.19.1 or later")));
    }
    let number = format!("{}.{}.{}", code / 10_000, code / 100 % 100, code % 100);
    Ok(Version { number, file: nccl.file.clone() })
}

/// The token with which the ranks of one communicator find each other.
#[derive(Clone, Copy)]
pub(crate) struct NcclUniqueId(ncclUniqueId);

impl NcclUniqueId {
    pub(crate) fn new() -> Result<Self> {
        let nccl = Functions::get()?;
        let mut id = ncclUniqueId { internal: [0; 128] };
        // SAFETY: the pointer is to a live id.
        nccl.check(unsafe { (nccl.ncclGetUniqueId)(&raw mut id) })?;
        Ok(Self(id))
    }
}

/// One rank's end of a communicator.
pub(crate) struct Communicator {
    nccl: &'static Functions,
    gpu: Arc<Gpu>,
    ranks: usize,
    /// Null once the communicator is aborted. Collectives hold the read lock, and polls and aborts take the write
    /// lock, so that neither runs during a collective's call.
    handle: RwLock<ncclComm_t>,
}

// SAFETY: only the rank's thread queues operations, and the lock keeps other threads out meanwhile.
unsafe impl Send for Communicator {}
// SAFETY: as above.
unsafe impl Sync for Communicator {}

impl Communicator {
    /// Joins the communicator `id` as `rank`. It blocks until all `ranks` have joined.
    pub(crate) fn join(gpu: &Arc<Gpu>, id: NcclUniqueId, rank: usize, ranks: usize) -> Result<Arc<Self>> {
        let nccl = Functions::get()?;
        let mut handle = ptr::null_mut();
        // SAFETY: the pointer is to a live handle.
        nccl.check(unsafe { (nccl.ncclCommInitRank)(&raw mut handle, ranks as c_int, id.0, rank as c_int) })?;
        Ok(Arc::new(Self { nccl, gpu: gpu.clone(), ranks, handle: RwLock::new(handle) }))
    }

    fn call(&self, name: &str, call: impl FnOnce(ncclComm_t, cudaStream_t) -> Status) -> Result<()> {
        match self.handle.read() {
            Ok(handle) if !handle.is_null() => {
                self.nccl.check(call(*handle, self.gpu.stream.cast()))?;
                self.gpu.mark(|| name.to_owned())
            }
            _ => self.gpu.watchdog.check().and(Err(DeviceError("the NCCL communicator was aborted".into()))),
        }
    }

    /// Puts rank r's `count` values at `all + r × count`.
    pub(crate) fn all_gather(&self, own: Address, all: Address, count: usize) -> Result<()> {
        // SAFETY: `call` passes live handles.
        self.call("NCCL all-gather", |handle, stream| unsafe {
            (self.nccl.ncclAllGather)(own.pointer(), all.pointer(), count, ncclFloat32, handle, stream)
        })
    }

    /// Sends `count` values to each rank r from `from(r)`, and receives as many from it at `to(r)`.
    pub(crate) fn all_to_all(
        &self,
        from: impl Fn(usize) -> Address,
        to: impl Fn(usize) -> Address,
        count: usize,
    ) -> Result<()> {
        // SAFETY: `call` passes live handles, and the group is closed whatever fails inside it.
        self.call("NCCL all-to-all", |handle, stream| unsafe {
            let first_error =
                |earlier: Status, later: Status| if earlier == ncclSuccess { later } else { earlier };
            let mut status = (self.nccl.ncclGroupStart)();
            for rank in 0..self.ranks {
                let peer = rank as c_int;
                status = first_error(
                    status,
                    (self.nccl.ncclSend)(from(rank).pointer(), count, ncclFloat32, peer, handle, stream),
                );
                status = first_error(
                    status,
                    (self.nccl.ncclRecv)(to(rank).pointer(), count, ncclFloat32, peer, handle, stream),
                );
            }
            first_error(status, (self.nccl.ncclGroupEnd)())
        })
    }

    /// Ends the operations in flight, and frees the communicator. NCCL's abort waits for the other ranks, so it
    /// runs on a thread of its own. Calling the returned function waits for that thread, for up to
    /// [`ABORT_TIMEOUT`].
    pub(crate) fn abort(self: Arc<Self>) -> impl FnOnce() {
        let (running, ended) = mpsc::channel::<()>();
        let abort = move || {
            // With no context on this thread, NCCL would open one on the first card.
            if let Err(error) = self.gpu.bind() {
                tracing::warn!("{error}");
            }
            let mut locked = self.handle.write().unwrap_or_else(PoisonError::into_inner);
            let handle = std::mem::replace(&mut *locked, ptr::null_mut());
            drop(locked);
            // SAFETY: no call uses the handle, and none can get it again.
            let abort = || unsafe { (self.nccl.ncclCommAbort)(handle) };
            if !handle.is_null()
                && let Err(error) = self.nccl.check(abort())
            {
                tracing::warn!("{error}");
            }
            drop(self);
            drop(running);
        };
        if let Err(error) = thread::Builder::new().name("baton-nccl-abort".into()).spawn(abort) {
            tracing::warn!("cannot start a thread to abort NCCL: {error}");
        }
        move || ended.recv_timeout(ABORT_TIMEOUT).unwrap_or_default()
    }
}

impl Watched for Communicator {
    /// Fails if a queued operation has failed. It succeeds if the communicator is aborted or in use.
    fn check(&self) -> Result<()> {
        let Some(handle) = self.handle.try_write().ok().filter(|handle| !handle.is_null()) else {
            return Ok(());
        };
        let mut error = ncclSuccess;
        // SAFETY: the handle is live while it is locked.
        self.nccl.check(unsafe { (self.nccl.ncclCommGetAsyncError)(*handle, &raw mut error) })?;
        self.nccl.check(error)
    }

    fn start_abort(self: Arc<Self>) {
        drop(self.abort());
    }
}
