//! The driver's functions, and its errors as sentences.

use std::ffi::{CStr, c_char, c_int, c_uchar, c_uint, c_ulonglong, c_void};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::LazyLock;

use baton_engine::DeviceError;
use cudarc::driver::sys::{self, *};

use super::library::functions;
use crate::Result;

functions! { Driver {
    cuInit(c_uint) -> CUresult;
    cuDriverGetVersion(*mut c_int) -> CUresult;
    cuGetErrorString(CUresult, *mut *const c_char) -> CUresult;
    cuDeviceGetCount(*mut c_int) -> CUresult;
    cuDeviceGet(*mut CUdevice, c_int) -> CUresult;
    cuDeviceGetName(*mut c_char, c_int, CUdevice) -> CUresult;
    cuDeviceGetAttribute(*mut c_int, CUdevice_attribute, CUdevice) -> CUresult;
    cuDeviceTotalMem_v2(*mut usize, CUdevice) -> CUresult;
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice) -> CUresult;
    cuCtxSetCurrent(CUcontext) -> CUresult;

    cuMemGetInfo_v2(*mut usize, *mut usize) -> CUresult;
    cuMemAlloc_v2(*mut CUdeviceptr, usize) -> CUresult;
    cuMemFree_v2(CUdeviceptr) -> CUresult;
    cuMemHostAlloc(*mut *mut c_void, usize, c_uint) -> CUresult;
    cuMemFreeHost(*mut c_void) -> CUresult;
    cuMemHostRegister_v2(*mut c_void, usize, c_uint) -> CUresult;
    cuMemHostUnregister(*mut c_void) -> CUresult;
    cuMemsetD8Async(CUdeviceptr, c_uchar, usize, CUstream) -> CUresult;
    cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream) -> CUresult;
    cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream) -> CUresult;
    cuMemcpy2DAsync_v2(*const CUDA_MEMCPY2D, CUstream) -> CUresult;

    cuStreamCreate(*mut CUstream, c_uint) -> CUresult;
    cuStreamDestroy_v2(CUstream) -> CUresult;
    cuStreamQuery(CUstream) -> CUresult;
    cuStreamWaitEvent(CUstream, CUevent, c_uint) -> CUresult;
    cuEventCreate(*mut CUevent, c_uint) -> CUresult;
    cuEventDestroy_v2(CUevent) -> CUresult;
    cuEventRecord(CUevent, CUstream) -> CUresult;
    cuEventQuery(CUevent) -> CUresult;

    cuStreamBeginCapture_v2(CUstream, CUstreamCaptureMode) -> CUresult;
    cuStreamEndCapture(CUstream, *mut CUgraph) -> CUresult;
    cuGraphInstantiateWithFlags(*mut CUgraphExec, CUgraph, c_ulonglong) -> CUresult;
    cuGraphDestroy(CUgraph) -> CUresult;
    cuGraphUpload(CUgraphExec, CUstream) -> CUresult;
    cuGraphLaunch(CUgraphExec, CUstream) -> CUresult;
    cuGraphExecDestroy(CUgraphExec) -> CUresult;

    cuModuleLoadData(*mut CUmodule, *const c_void) -> CUresult;
    cuModuleUnload(CUmodule) -> CUresult;
    cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char) -> CUresult;
    cuFuncSetAttribute(CUfunction, CUfunction_attribute, c_int) -> CUresult;
    cuOccupancyMaxActiveBlocksPerMultiprocessor(*mut c_int, CUfunction, c_int, usize) -> CUresult;
    cuLaunchKernel(
        CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, CUstream, *mut *mut c_void, *mut *mut c_void
    ) -> CUresult;
}}

/// The driver's library is always `libcuda.so.1`. The name `libcuda.so` is for linking, and is often a stub.
static DRIVER: LazyLock<Option<Result<Driver>>> =
    LazyLock::new(|| Driver::load("the NVIDIA driver", &["libcuda.so.1"]));

/// Whether the NVIDIA driver's library is on this machine.
pub fn driver_present() -> bool {
    DRIVER.is_some()
}

pub(super) fn driver() -> Result<&'static Driver> {
    let advice = "install it (in a container, run with --gpus), or use --device cpu";
    let absent = || DeviceError(format!("the NVIDIA driver (libcuda.so.1) was not found; {advice}"));
    DRIVER.as_ref().ok_or_else(absent)?.as_ref().map_err(Clone::clone)
}

/// Turns a driver status into a `Result`, whose error says which `action` failed.
pub(super) trait CheckStatus {
    fn during(self, action: &str) -> Result<()>;
}

impl CheckStatus for CUresult {
    fn during(self, action: &str) -> Result<()> {
        if self == CUresult::CUDA_SUCCESS {
            return Ok(());
        }
        Err(DeviceError(format!("CUDA failed to {action}: {}", explain(self))))
    }
}

/// Returns the value that `call` writes.
///
/// # Safety
/// `call` writes a valid value whenever it succeeds.
pub(super) unsafe fn output_of<T>(action: &str, call: impl FnOnce(*mut T) -> CUresult) -> Result<T> {
    let mut output = MaybeUninit::uninit();
    call(output.as_mut_ptr()).during(action)?;
    // SAFETY: guaranteed by the caller.
    Ok(unsafe { output.assume_init() })
}

pub(super) fn explain(status: CUresult) -> String {
    let mut text = ptr::null();
    if let Ok(driver) = driver() {
        // SAFETY: the pointer is to a live one, which stays null if the status is unknown.
        unsafe { (driver.cuGetErrorString)(status, &raw mut text) };
    }
    // SAFETY: the driver's descriptions are static strings.
    let text = if text.is_null() { c"no description" } else { unsafe { CStr::from_ptr(text) } };
    format!("{} ({status:?})", text.to_string_lossy())
}
