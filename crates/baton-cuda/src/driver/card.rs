//! The driver's version, and the cards that it sees.

use std::ffi::CStr;

use baton_engine::DeviceError;
use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::sys::{self, CUresult};

use super::Version;
use super::api::{CheckStatus, driver, explain, output_of};
use crate::Result;

const OLDEST_DRIVER: i32 = 12_000;
/// Ampere, the first with bf16 tensor cores and `cp.async`.
const OLDEST_CAPABILITY: u32 = 80;

#[derive(Clone, Debug)]
pub(crate) struct Card {
    pub(super) handle: sys::CUdevice,
    pub(crate) index: usize,
    pub(crate) name: String,
    /// The compute capability, as ten times its major version plus its minor version.
    pub(crate) capability: u32,
    pub(crate) multiprocessors: usize,
    pub(crate) bytes: usize,
    pub(crate) l2_cache_bytes: usize,
    /// The most shared memory that one block may ask for.
    pub(crate) block_shared_bytes: usize,
}

impl Card {
    pub(crate) fn require_supported(&self) -> Result<()> {
        let Self { index, name, capability, .. } = self;
        if *capability >= OLDEST_CAPABILITY {
            return Ok(());
        }
        Err(DeviceError(format!(
            "GPU {index} ({name}) has compute capability {}.{}; use a card of 8.0 (Ampere) or newer, or --device cpu",
            capability / 10,
            capability % 10
        )))
    }
}

/// The driver's CUDA version, as a thousand times its major version plus ten times its minor version.
fn version_code() -> Result<i32> {
    let driver = driver()?;
    // SAFETY: the driver writes the version.
    unsafe { output_of("report the driver's version", |version| (driver.cuDriverGetVersion)(version)) }
}

pub(super) fn driver_major() -> Option<i32> {
    version_code().ok().map(|code| code / 1000)
}

/// The newest CUDA version that the driver supports.
pub(crate) fn driver_version() -> Result<Version> {
    let code = version_code()?;
    let number = format!("{}.{}", code / 1000, code % 1000 / 10);
    if code < OLDEST_DRIVER {
        return Err(DeviceError(format!(
            "the NVIDIA driver supports CUDA {number}; update it to one for 12.0 or later, or use --device cpu"
        )));
    }
    Ok(Version { number, file: driver()?.file.clone() })
}

/// Initializes the driver, even one that is too old, and returns the number of cards that it sees.
pub(crate) fn card_count() -> Result<usize> {
    let driver = driver()?;
    // SAFETY: the call takes only flags.
    match unsafe { (driver.cuInit)(0) } {
        CUresult::CUDA_SUCCESS => {}
        CUresult::CUDA_ERROR_NO_DEVICE => return Ok(0),
        CUresult::CUDA_ERROR_STUB_LIBRARY => {
            return Err(DeviceError(format!(
                "{} is a stub that hides the NVIDIA driver; take its folder out of LD_LIBRARY_PATH, or use --device cpu",
                driver.file.display()
            )));
        }
        status => {
            let cause = explain(status);
            return Err(DeviceError(format!(
                "the NVIDIA driver did not start: {cause}; check that nvidia-smi works, or use --device cpu"
            )));
        }
    }
    // SAFETY: the driver writes the count.
    Ok(unsafe { output_of("count the cards", |count| (driver.cuDeviceGetCount)(count)) }? as usize)
}

/// All cards that the driver sees. It fails if there is none, or if the driver is too old.
pub(crate) fn cards() -> Result<Vec<Card>> {
    let count = card_count()?;
    driver_version()?;
    if count == 0 {
        let advice = "check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --device cpu";
        return Err(DeviceError(format!("the NVIDIA driver sees no GPU; {advice}")));
    }
    (0..count).map(describe).collect()
}

fn describe(index: usize) -> Result<Card> {
    let driver = driver()?;
    let action = "describe a card";
    let mut name = [0u8; 256];
    // SAFETY: the handle comes from the driver, each call writes its output, and the name has the stated room.
    unsafe {
        let handle = output_of(action, |handle| (driver.cuDeviceGet)(handle, index as i32))?;
        let attribute = |kind| output_of(action, |value| (driver.cuDeviceGetAttribute)(value, kind, handle));
        (driver.cuDeviceGetName)(name.as_mut_ptr().cast(), name.len() as i32, handle).during(action)?;
        let major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        Ok(Card {
            handle,
            index,
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
            capability: (10 * major + minor) as u32,
            multiprocessors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            bytes: output_of(action, |bytes| (driver.cuDeviceTotalMem_v2)(bytes, handle))?,
            l2_cache_bytes: attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)? as usize,
            block_shared_bytes: attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as usize,
        })
    }
}
