//! A bucket's client for callers that block.

use std::sync::Arc;

use object_store::ObjectStore;
use tokio::runtime::{Builder, Runtime};

use super::connect::connect;
use super::failure::Failure;
use super::url::BucketUrl;
use crate::{HubSettings, parallel};

/// The threads that receive and decrypt responses.
const THREADS: usize = 4;

pub(super) struct Client {
    pub(super) store: Arc<dyn ObjectStore>,
    runtime: OwnRuntime,
}

impl Client {
    #[cfg_attr(not(any(test, feature = "testing")), expect(unused_variables))]
    pub(super) fn new(url: &BucketUrl, settings: &HubSettings) -> Result<Self, Failure> {
        let runtime =
            Builder::new_multi_thread().worker_threads(THREADS).thread_name("bucket").enable_all().build()?;
        let runtime = OwnRuntime(Some(runtime));
        #[cfg(any(test, feature = "testing"))]
        if let Some(store) = settings.mock_bucket.clone() {
            return Ok(Self { store, runtime });
        }
        let store = runtime.block_on(|| connect(url))?;
        Ok(Self { store, runtime })
    }

    /// Waits for the future that `start` makes.
    pub(super) fn block_on<F: Future<Output: Send>>(&self, start: impl FnOnce() -> F + Send) -> F::Output {
        self.runtime.block_on(start)
    }
}

/// A runtime that may be used and dropped on a thread of another runtime. It is `None` only while it is dropped.
struct OwnRuntime(Option<Runtime>);

impl OwnRuntime {
    fn block_on<F: Future<Output: Send>>(&self, start: impl FnOnce() -> F + Send) -> F::Output {
        let runtime = self.0.as_ref().expect("only `drop` takes the runtime");
        parallel::on_own_thread(|| runtime.block_on(start()))
    }
}

impl Drop for OwnRuntime {
    fn drop(&mut self) {
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}
