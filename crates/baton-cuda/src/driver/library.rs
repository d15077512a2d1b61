//! Loads NVIDIA's libraries at run time.
//!
//! cudarc provides the types, but its loader is not used: it tries unversioned names first, and a toolkit's
//! `libcuda.so` is a stub that would hide the driver.

use std::ffi::{CStr, OsStr, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use baton_engine::DeviceError;

use crate::Result;

/// The version of a loaded library, and the file that it came from.
#[derive(Clone, Debug)]
pub(crate) struct Version {
    /// Such as "13.0".
    pub(crate) number: String,
    pub(crate) file: PathBuf,
}

impl std::fmt::Display for Version {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}, from {}", self.number, self.file.display())
    }
}

/// Declares a table of a library's functions. The compiler checks each against cudarc's declaration in
/// `sys`, which is generated from NVIDIA's headers.
macro_rules! functions {
    ($table:ident { $($name:ident($($parameter:ty),*) -> $result:ty;)+ }) => {
        #[allow(non_snake_case, reason = "these are the library's own names")]
        pub(super) struct $table {
            $(pub(super) $name: unsafe extern "C" fn($($parameter),*) -> $result,)+
            pub(super) file: std::path::PathBuf,
            pub(super) _library: libloading::Library,
        }

        $(const _: unsafe fn($($parameter),*) -> $result = sys::$name;)+

        impl $table {
            /// Loads the first of `files` that can be opened, or returns `None` if none can. `name` is for error
            /// messages.
            fn load(name: &str, files: &[impl AsRef<str>]) -> Option<Result<Self>> {
                use super::library::{file_of, find, open};
                let library = open(files)?;
                let table = || {
                    let addresses = [$(find(&library, name, stringify!($name))?),+];
                    let file = file_of(addresses[0]);
                    let mut addresses = addresses.into_iter();
                    Ok(Self {
                        // SAFETY: the address is that of the function which the header declares so.
                        $($name: unsafe { std::mem::transmute_copy(&addresses.next().expect("one for each name")) },)+
                        file,
                        _library: library,
                    })
                };
                Some(table())
            }
        }
    };
}
pub(super) use functions;

/// The first of `files` that the system's loader finds.
pub(super) fn open(files: &[impl AsRef<str>]) -> Option<libloading::Library> {
    files.iter().map(AsRef::as_ref).find_map(|file| {
        // SAFETY: loading one of NVIDIA's libraries runs only its own initialisers.
        let library = unsafe { libloading::Library::new(file) };
        library.inspect_err(|error| tracing::debug!("cannot load {file}: {error:?}")).ok()
    })
}

pub(super) fn find(library: &libloading::Library, name: &str, function: &str) -> Result<*const c_void> {
    // SAFETY: only the address is taken.
    let symbol = unsafe { library.get::<*const c_void>(function) };
    let too_old = || DeviceError(format!("{name} lacks {function}; install a version for CUDA 12 or 13"));
    symbol.map(|address| *address).map_err(|_| too_old())
}

/// The file that holds a function, after following links.
pub(super) fn file_of(function: *const c_void) -> PathBuf {
    // SAFETY: all zeros are a valid `Dl_info`, and on success its name is a string that the loader keeps.
    let name = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(function, &raw mut info) != 0).then(|| CStr::from_ptr(info.dli_fname))
    };
    let path = PathBuf::from(OsStr::from_bytes(name.unwrap_or(c"an unknown file").to_bytes()));
    path.canonicalize().unwrap_or(path)
}
