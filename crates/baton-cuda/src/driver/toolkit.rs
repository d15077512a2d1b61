//! Finds the libraries of the CUDA toolkit, NVRTC and cuBLASLt, in a version that suits the driver.

use baton_engine::DeviceError;

use super::Version;
use super::card::driver_major;
use crate::Result;

/// The file names to try for a library of the CUDA toolkit, the best first. The driver's own major version is
/// preferred, since a later one would not run. The unversioned name comes last, since it may be a stub.
pub(super) fn toolkit_files(stem: &str) -> Vec<String> {
    let endings = if driver_major() == Some(12) { [".12", ".13", ""] } else { [".13", ".12", ""] };
    endings.map(|ending| format!("{stem}.so{ending}")).into()
}

pub(super) fn not_found(name: &str, stem: &str) -> DeviceError {
    DeviceError(format!(
        "{name} ({stem}.so.13 or .12) was not found; install it from CUDA 12 or 13 and add its folder to \
         LD_LIBRARY_PATH, or use --device cpu"
    ))
}

pub(super) fn require_recent(name: &str, major: usize, version: Version) -> Result<Version> {
    if major >= 12 {
        return Ok(version);
    }
    let Version { number, file } = version;
    Err(DeviceError(format!(
        "{name} in {} is version {number}; install it from CUDA 12 or 13",
        file.display()
    )))
}
