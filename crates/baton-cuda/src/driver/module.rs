//! Compiled kernels, and their launches.

use std::ffi::{CStr, c_void};
use std::marker::PhantomData;
use std::ptr;
use std::rc::Rc;
use std::sync::Arc;

use baton_engine::DeviceError;
use cudarc::driver::sys;

use super::Gpu;
use super::api::{CheckStatus, output_of};
use crate::Result;

pub(crate) struct Module {
    gpu: Arc<Gpu>,
    handle: sys::CUmodule,
}

impl Module {
    /// Loads a `cubin`, which must be NVRTC's complete output.
    pub(crate) fn load(gpu: &Arc<Gpu>, cubin: &[u8]) -> Result<Rc<Self>> {
        // SAFETY: a cubin states its own length, and the driver writes the handle.
        let handle = unsafe {
            output_of("load the compiled kernels", |module| {
                (gpu.driver.cuModuleLoadData)(module, cubin.as_ptr().cast())
            })
        };
        let advice = "use an NVRTC whose CUDA version is no newer than the driver's";
        let handle = handle.map_err(|error| DeviceError(format!("{error}; {advice}")))?;
        Ok(Rc::new(Self { gpu: gpu.clone(), handle }))
    }

    /// Finds the kernel called `name`. `A` must be the mirror, from `arguments`, of the kernel's one parameter.
    pub(crate) fn function<A>(self: &Rc<Self>, name: &'static CStr) -> Result<Function<A>> {
        let driver = self.gpu.driver;
        let action = format!("find the kernel {name:?}");
        // SAFETY: the module is live, and the driver writes the handle.
        let handle = unsafe {
            output_of(&action, |function| (driver.cuModuleGetFunction)(function, self.handle, name.as_ptr()))
        }?;
        Ok(Function { module: self.clone(), handle, name, shared_bytes: 0, arguments: PhantomData })
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: every `Function` holds its module.
        self.gpu.release(|driver| unsafe { (driver.cuModuleUnload)(self.handle) });
    }
}

pub(crate) struct Function<A> {
    module: Rc<Module>,
    handle: sys::CUfunction,
    name: &'static CStr,
    shared_bytes: u32,
    arguments: PhantomData<A>,
}

impl<A> Function<A> {
    pub(crate) fn name(&self) -> String {
        self.name.to_string_lossy().into_owned()
    }

    /// Gives every launch this much dynamic shared memory.
    pub(crate) fn with_shared_memory(self, bytes: usize) -> Result<Self> {
        let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the handle is live.
        unsafe { (self.module.gpu.driver.cuFuncSetAttribute)(self.handle, limit, bytes as i32) }
            .during("give a kernel its shared memory")?;
        Ok(Self { shared_bytes: bytes as u32, ..self })
    }

    /// How many blocks of `threads` one multiprocessor runs at once.
    pub(crate) fn occupancy(&self, threads: usize) -> Result<usize> {
        let ask = self.module.gpu.driver.cuOccupancyMaxActiveBlocksPerMultiprocessor;
        let shared_bytes = self.shared_bytes as usize;
        // SAFETY: the handle is live, and the driver writes the count.
        let blocks = unsafe {
            output_of("report a kernel's occupancy", |blocks| {
                ask(blocks, self.handle, threads as i32, shared_bytes)
            })
        }?;
        Ok(blocks as usize)
    }

    /// Queues the kernel on `grid` blocks of `threads` threads. An empty grid launches nothing.
    pub(crate) fn launch(&self, grid: [usize; 3], threads: usize, mut arguments: A) -> Result<()> {
        // CU_LAUNCH_PARAM_END, CU_LAUNCH_PARAM_BUFFER_POINTER and CU_LAUNCH_PARAM_BUFFER_SIZE.
        let [end, buffer, size] = [0, 1, 2].map(ptr::without_provenance_mut::<c_void>);
        if grid.contains(&0) {
            return Ok(());
        }
        let mut bytes = size_of::<A>();
        let mut extra = [buffer, (&raw mut arguments).cast(), size, (&raw mut bytes).cast(), end];
        let [x, y, z] = grid.map(|blocks| blocks as u32);
        let threads = threads as u32;
        let gpu = &self.module.gpu;
        // SAFETY: the handles are live, and the driver copies the arguments before it returns.
        let status = unsafe {
            (gpu.driver.cuLaunchKernel)(
                self.handle,
                x,
                y,
                z,
                threads,
                1,
                1,
                self.shared_bytes,
                gpu.stream,
                ptr::null_mut(),
                extra.as_mut_ptr(),
            )
        };
        status.during("launch a kernel").map_err(|error| {
            DeviceError(format!(
                "{error}, for {} on {x} × {y} × {z} blocks of {threads} threads",
                self.name()
            ))
        })?;
        gpu.mark(|| self.name())
    }
}
