//! Copies of pages between a card and host memory that the card did not allocate.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use baton_model::{Direction, HostMemory, Piece, PinGuard};
use cudarc::driver::sys::{self, CUmemorytype};

use super::api::CheckStatus;
use super::{Address, Gpu};
use crate::{Result, gibibytes};

/// Host memory that is pinned until this is dropped.
struct Registration {
    gpu: Arc<Gpu>,
    start: *mut c_void,
}

// SAFETY: the pointer only names the memory to the driver, which any thread may call.
unsafe impl Send for Registration {}
// SAFETY: as above.
unsafe impl Sync for Registration {}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: the memory was registered once, and is still mapped.
        self.gpu.release(|driver| unsafe { (driver.cuMemHostUnregister)(self.start) });
    }
}

/// Pins `memory` for all cards. The guard must be dropped before the memory is unmapped.
pub(crate) fn pin(gpu: &Arc<Gpu>, memory: &HostMemory) -> Result<PinGuard> {
    let start = memory.start().cast();
    let bytes = memory.bytes();
    // SAFETY: the range is one live mapping.
    unsafe { (gpu.driver.cuMemHostRegister_v2)(start, bytes, sys::CU_MEMHOSTREGISTER_PORTABLE) }
        .during(&format!("pin {} of host memory", gibibytes(bytes)))?;
    Ok(Box::new(Registration { gpu: gpu.clone(), start }))
}

/// One side of a copy, in the driver's terms.
struct Side {
    memory: CUmemorytype,
    host: *mut c_void,
    card: u64,
    pitch: usize,
}

/// Queues one copy between a `piece` of a host page and this rank's page at `page`.
pub(crate) fn copy_piece(gpu: &Gpu, direction: Direction, page: Address, piece: Piece) -> Result<()> {
    let strip = piece.strip;
    let host = Side {
        memory: CUmemorytype::CU_MEMORYTYPE_HOST,
        host: piece.host.wrapping_add(strip.whole_offset).cast(),
        card: 0,
        pitch: strip.whole_pitch,
    };
    let card = Side {
        memory: CUmemorytype::CU_MEMORYTYPE_DEVICE,
        host: ptr::null_mut(),
        card: page.0 + strip.rank_offset as u64,
        pitch: strip.width,
    };
    let (from, to) = if direction == Direction::Export { (card, host) } else { (host, card) };
    let copy = sys::CUDA_MEMCPY2D {
        srcXInBytes: 0,
        srcY: 0,
        srcMemoryType: from.memory,
        srcHost: from.host,
        srcDevice: from.card,
        srcArray: ptr::null_mut(),
        srcPitch: from.pitch,
        dstXInBytes: 0,
        dstY: 0,
        dstMemoryType: to.memory,
        dstHost: to.host,
        dstDevice: to.card,
        dstArray: ptr::null_mut(),
        dstPitch: to.pitch,
        WidthInBytes: strip.width,
        Height: strip.rows,
    };
    // SAFETY: the strip lies within the host page, which its batch keeps until the receipt has been waited for.
    unsafe { (gpu.driver.cuMemcpy2DAsync_v2)(&raw const copy, gpu.stream) }.during("copy a KV page")
}
