//! CUDA graphs: launches that are recorded once, and replayed with one call.

use std::sync::Arc;

use cudarc::driver::sys;

use super::Gpu;
use super::api::{CheckStatus, output_of};
use crate::Result;

/// While it lives, what is queued on the card is recorded instead of run. Nothing may wait or allocate.
pub(crate) struct Capture {
    gpu: Arc<Gpu>,
    is_open: bool,
}

impl Capture {
    pub(crate) fn begin(gpu: &Arc<Gpu>) -> Result<Self> {
        // In the global mode, the other ranks' threads would not be allowed to wait for their cards during the
        // capture.
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the stream is live.
        unsafe { (gpu.driver.cuStreamBeginCapture_v2)(gpu.stream, mode) }.during("start a graph")?;
        Ok(Self { gpu: gpu.clone(), is_open: true })
    }

    pub(crate) fn end(mut self) -> Result<Graph> {
        let recording = self.close()?;
        let driver = self.gpu.driver;
        let action = "build a graph";
        // SAFETY: the handles are live, and the recording is destroyed after its last use.
        unsafe {
            let executable =
                output_of(action, |graph| (driver.cuGraphInstantiateWithFlags)(graph, recording, 0));
            let destroyed = (driver.cuGraphDestroy)(recording);
            let graph = Graph { gpu: self.gpu.clone(), executable: executable? };
            destroyed.during(action)?;
            (driver.cuGraphUpload)(graph.executable, self.gpu.stream).during("upload a graph")?;
            Ok(graph)
        }
    }

    fn close(&mut self) -> Result<sys::CUgraph> {
        self.is_open = false;
        let Gpu { driver, stream, .. } = *self.gpu;
        // SAFETY: the stream is live, and the driver writes the handle.
        unsafe { output_of("record a graph", |recording| (driver.cuStreamEndCapture)(stream, recording)) }
    }
}

impl Drop for Capture {
    // After an error, the stream must leave the capture before anything can wait for it.
    fn drop(&mut self) {
        if self.is_open
            && let Ok(recording) = self.close()
        {
            // SAFETY: the handle is not used again.
            self.gpu.release(|driver| unsafe { (driver.cuGraphDestroy)(recording) });
        }
    }
}

/// Recorded launches. A replay uses the same addresses as the recording.
pub(crate) struct Graph {
    gpu: Arc<Gpu>,
    executable: sys::CUgraphExec,
}

impl Graph {
    pub(crate) fn launch(&self) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { (self.gpu.driver.cuGraphLaunch)(self.executable, self.gpu.stream) }.during("launch a graph")
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again.
        self.gpu.release(|driver| unsafe { (driver.cuGraphExecDestroy)(self.executable) });
    }
}
