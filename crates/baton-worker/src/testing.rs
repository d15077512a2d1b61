//! What the unit tests share.

use std::num::NonZeroUsize;

use baton_core::{JobSpec, PageHash, Priority, Task, TokenId};

use crate::load::{Loaded, load};
use crate::pages::TierMetrics;
use crate::{DeviceKind, WorkerConfig};

pub(crate) fn tiny_config(fixture: &str) -> WorkerConfig {
    WorkerConfig {
        model: format!("{}/../../tests/fixtures/models/{fixture}", env!("CARGO_MANIFEST_DIR")),
        device: DeviceKind::Cpu,
        threads: NonZeroUsize::new(1),
        kv_tokens: NonZeroUsize::new(1024),
        ..WorkerConfig::default()
    }
}

pub(crate) fn tiny_model() -> Loaded {
    load(&tiny_config("llama"), Vec::new(), TierMetrics::default()).unwrap()
}

pub(crate) fn job(task: Task) -> JobSpec {
    let prompt = (10..20).map(TokenId).collect();
    JobSpec { prompt, cache_root: PageHash::root("", ""), adapter: None, priority: Priority::Standard, task }
}
