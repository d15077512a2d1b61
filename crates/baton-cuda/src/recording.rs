//! A decode step as CUDA graphs.
//!
//! No graph holds an NCCL call, since NCCL warns that those can deadlock when one process drives several
//! cards. With several ranks a step is cut at each sum, and the sums run between its graphs.

use std::sync::Arc;

use crate::Result;
use crate::driver::{Capture, Gpu, Graph};

/// Records a forward pass.
pub(crate) struct Recorder {
    gpu: Arc<Gpu>,
    graphs: Vec<Graph>,
    capture: Capture,
}

impl Recorder {
    pub(crate) fn start(gpu: &Arc<Gpu>) -> Result<Self> {
        Ok(Self { gpu: gpu.clone(), graphs: Vec::new(), capture: Capture::begin(gpu)? })
    }

    /// Leaves room for a sum over the ranks.
    pub(crate) fn cut(self) -> Result<Self> {
        let gpu = self.gpu.clone();
        let Recording(graphs) = self.finish()?;
        Ok(Self { capture: Capture::begin(&gpu)?, gpu, graphs })
    }

    pub(crate) fn finish(mut self) -> Result<Recording> {
        self.graphs.push(self.capture.end()?);
        Ok(Recording(self.graphs))
    }
}

pub(crate) struct Recording(Vec<Graph>);

impl Recording {
    /// Launches the graphs, and calls `sum` between each two.
    pub(crate) fn replay(&self, sum: impl Fn() -> Result<()>) -> Result<()> {
        for (index, graph) in self.0.iter().enumerate() {
            if index > 0 {
                sum()?;
            }
            graph.launch()?;
        }
        Ok(())
    }
}
