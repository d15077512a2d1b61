//! A decode step as CUDA graphs.
//!
//! No graph holds an NCCL call, since NCCL warns that those can deadlock when one process drives several
//! cards. With several ranks a step is cut at each all-gather, and those run between its graphs.

use std::sync::Arc;

use crate::Result;
use crate::driver::{Capture, Gpu, Graph};
use crate::launcher::Launcher;
use crate::plan::{AllGather, Launch};

enum Piece {
    Graph(Graph),
    AllGather(AllGather),
}

pub(crate) struct Recording(Vec<Piece>);

impl Recording {
    /// Records the launcher's whole plan, for steps of the launcher's shape.
    pub(crate) fn new(gpu: &Arc<Gpu>, launcher: &Launcher<'_>) -> Result<Self> {
        let is_local = |launch: &Launch| launch.as_all_gather().is_none();
        let mut pieces = Vec::new();
        for launches in launcher.plan.launches.chunk_by(|one, next| is_local(one) && is_local(next)) {
            if let [Launch::AllGather(gather)] = launches {
                pieces.push(Piece::AllGather(*gather));
            } else {
                let capture = Capture::begin(gpu)?;
                launcher.launch_all(launches)?;
                pieces.push(Piece::Graph(capture.end()?));
            }
        }
        Ok(Self(pieces))
    }

    pub(crate) fn replay(&self, launcher: &Launcher<'_>) -> Result<()> {
        self.0.iter().try_for_each(|piece| match piece {
            Piece::Graph(graph) => graph.launch(),
            Piece::AllGather(gather) => launcher.all_gather(gather),
        })
    }
}
