//! NVRTC, the run-time compiler.

use std::ffi::{CStr, CString, c_char, c_int};
use std::ptr;
use std::sync::LazyLock;

use baton_engine::DeviceError;
use cudarc::nvrtc::sys::{self, nvrtcProgram, nvrtcResult};

use super::Version;
use super::library::functions;
use super::toolkit::{not_found, require_recent, toolkit_files};
use crate::Result;

type Strings = *const *const c_char;

functions! { Functions {
    nvrtcVersion(*mut c_int, *mut c_int) -> nvrtcResult;
    nvrtcCreateProgram(*mut nvrtcProgram, *const c_char, *const c_char, c_int, Strings, Strings) -> nvrtcResult;
    nvrtcDestroyProgram(*mut nvrtcProgram) -> nvrtcResult;
    nvrtcCompileProgram(nvrtcProgram, c_int, Strings) -> nvrtcResult;
    nvrtcGetProgramLogSize(nvrtcProgram, *mut usize) -> nvrtcResult;
    nvrtcGetProgramLog(nvrtcProgram, *mut c_char) -> nvrtcResult;
    nvrtcGetCUBINSize(nvrtcProgram, *mut usize) -> nvrtcResult;
    nvrtcGetCUBIN(nvrtcProgram, *mut c_char) -> nvrtcResult;
}}

fn library() -> Result<&'static Functions> {
    static LIBRARY: LazyLock<Result<Functions>> = LazyLock::new(|| {
        let name = "NVRTC";
        let stem = "libnvrtc";
        Functions::load(name, &toolkit_files(stem)).unwrap_or_else(|| Err(not_found(name, stem)))
    });
    LIBRARY.as_ref().map_err(Clone::clone)
}

fn check(status: nvrtcResult) -> Result<()> {
    if status == nvrtcResult::NVRTC_SUCCESS {
        return Ok(());
    }
    Err(DeviceError(format!("NVRTC failed with {status:?}")))
}

pub(crate) fn nvrtc_version() -> Result<Version> {
    let library = library()?;
    let mut major = 0;
    let mut minor = 0;
    // SAFETY: the pointers are to live integers.
    check(unsafe { (library.nvrtcVersion)(&raw mut major, &raw mut minor) })?;
    let version = Version { number: format!("{major}.{minor}"), file: library.file.clone() };
    require_recent("NVRTC", major as usize, version)
}

struct Program {
    library: &'static Functions,
    handle: nvrtcProgram,
}

impl Program {
    /// Fetches the log or the cubin, given NVRTC's functions for its `size` and its `contents`.
    fn fetch(
        &self,
        size: unsafe extern "C" fn(nvrtcProgram, *mut usize) -> nvrtcResult,
        contents: unsafe extern "C" fn(nvrtcProgram, *mut c_char) -> nvrtcResult,
    ) -> Result<Vec<u8>> {
        let mut len = 0;
        // SAFETY: the program is live.
        check(unsafe { size(self.handle, &raw mut len) })?;
        let mut bytes = vec![0u8; len];
        // SAFETY: the buffer has the size that NVRTC asked for.
        check(unsafe { contents(self.handle, bytes.as_mut_ptr().cast()) })?;
        Ok(bytes)
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again. The call fails only for a null one.
        unsafe { (self.library.nvrtcDestroyProgram)(&raw mut self.handle) };
    }
}

/// Compiles `main`, which may include `files` by name. Returns the cubin and the compiler's log.
pub(crate) fn compile(main: &str, files: &[(&str, &str)], options: &[String]) -> Result<(Vec<u8>, String)> {
    let library = library()?;
    let version = nvrtc_version()?.number;
    let terminated =
        |text: &str| CString::new(text).map_err(|_| DeviceError("a kernel's source holds a NUL".into()));
    let main = terminated(main)?;
    let names = files.iter().map(|file| terminated(file.0)).collect::<Result<Vec<_>>>()?;
    let texts = files.iter().map(|file| terminated(file.1)).collect::<Result<Vec<_>>>()?;
    let options = options.iter().map(|option| terminated(option)).collect::<Result<Vec<_>>>()?;
    let [names, texts, options] =
        [&names, &texts, &options].map(|list| list.iter().map(|text| text.as_ptr()).collect::<Vec<_>>());

    let mut handle = ptr::null_mut();
    let name = c"baton.cu".as_ptr();
    let count = files.len() as c_int;
    // SAFETY: both lists hold `count` terminated strings, which outlive the call.
    check(unsafe {
        (library.nvrtcCreateProgram)(
            &raw mut handle,
            main.as_ptr(),
            name,
            count,
            texts.as_ptr(),
            names.as_ptr(),
        )
    })?;
    let program = Program { library, handle };
    // SAFETY: the program is live, and the options are terminated strings.
    let status = unsafe { (library.nvrtcCompileProgram)(handle, options.len() as c_int, options.as_ptr()) };
    let log = program.fetch(library.nvrtcGetProgramLogSize, library.nvrtcGetProgramLog)?;
    let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
    if check(status).is_err() {
        tracing::debug!("NVRTC's log:\n{log}");
        let cause =
            log.lines().find(|line| line.contains("error")).map_or(format!("{status:?}"), str::to_owned);
        let advice =
            "check that it is new enough for this card, and that libnvrtc-builtins is on the library path";
        return Err(DeviceError(format!(
            "NVRTC {version} cannot compile the kernels ({}); {advice}",
            cause.trim()
        )));
    }
    Ok((program.fetch(library.nvrtcGetCUBINSize, library.nvrtcGetCUBIN)?, log.into_owned()))
}
