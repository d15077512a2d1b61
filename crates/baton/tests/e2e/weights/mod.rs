//! Weights that reach a fleet while it serves: LoRA adapters, and new checkpoints.

mod adapters;
mod commands;
mod training;
mod updates;

use std::path::Path;

use baton_proto::v1::*;
use futures::TryStreamExt;
use tempfile::TempDir;
use tonic::Status;

use crate::caller::continue_ids;
use crate::process::{Server, eventually, patiently, tiny};

/// A folder of adapters and checkpoints for the tiny `llama`.
pub(crate) struct Sources(TempDir);

impl Sources {
    pub(crate) fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// The flag that lets a worker read this folder.
    pub(crate) fn allow(&self) -> String {
        format!("--allow-source={}", self.0.path().display())
    }

    /// Writes an adapter. Each `variant` has different weights.
    pub(crate) fn adapter(&self, variant: usize) -> String {
        let fixture = baton_fixtures::adapter_path("lora-llama");
        self.copy(&fixture, &format!("adapter-{variant}"), |file| flip_signs(file, variant))
    }

    /// Writes a checkpoint. Each `variant` has different weights, and none has the fixture's.
    pub(crate) fn checkpoint(&self, variant: usize) -> String {
        self.copy(tiny("llama").as_ref(), &format!("checkpoint-{variant}"), |file| flip_signs(file, variant))
    }

    /// A copy of the folder `original`, whose safetensors file has been through `alter`.
    fn copy(&self, original: &Path, name: &str, alter: impl Fn(&mut Vec<u8>)) -> String {
        let folder = self.0.path().join(name);
        std::fs::create_dir(&folder).unwrap();
        for entry in std::fs::read_dir(original).unwrap() {
            let path = entry.unwrap().path();
            let mut bytes = std::fs::read(&path).unwrap();
            if path.extension().is_some_and(|extension| extension == "safetensors") {
                alter(&mut bytes);
            }
            std::fs::write(folder.join(path.file_name().unwrap()), bytes).unwrap();
        }
        folder.to_str().unwrap().into()
    }
}

/// Negates some of the weights in a safetensors file. In bf16 and in f32, every fourth byte of them holds a sign.
fn flip_signs(file: &mut [u8], variant: usize) {
    let (header_length, rest) = file.split_first_chunk_mut().unwrap();
    let weights = &mut rest[u64::from_le_bytes(*header_length) as usize..];
    for bytes in weights.chunks_exact_mut(4).skip(variant).step_by(17) {
        bytes[3] ^= 0x80;
    }
}

/// Continues a prompt of two pages and a bit, with log-probs.
pub(crate) fn request(model: &str, tokens: u32) -> GenerateRequest {
    GenerateRequest { model: model.into(), logprobs: true, ..continue_ids(10..50, tokens) }
}

/// What a request gave, and the revision that it names.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Answer {
    pub(crate) revision: String,
    pub(crate) choices: Vec<Choice>,
}

impl Server {
    pub(crate) async fn answer(&self, request: GenerateRequest) -> Answer {
        let reply = self.complete(request).await.unwrap();
        Answer { revision: reply.started.unwrap().revision, choices: reply.choices }
    }

    async fn cached_tokens(&self, request: GenerateRequest) -> u32 {
        self.complete(request).await.unwrap().summary.unwrap().cached_tokens
    }

    async fn score(&self, request: ScoreRequest) -> Vec<ScoreResponse> {
        let positions = self.inference().await.score(request).await.unwrap().into_inner();
        patiently("Score", positions.try_collect()).await.unwrap()
    }

    async fn models(&self) -> Vec<Model> {
        self.inference().await.list_models(ListModelsRequest {}).await.unwrap().into_inner().models
    }

    /// Waits until `name` is listed with this revision alone, or with `None` until it is not listed.
    async fn await_listing(&self, name: &str, revision: Option<&str>) {
        let is_listed = async || {
            let models = self.models().await;
            models.iter().filter(|model| model.name == name).map(|model| &*model.revision).eq(revision)
        };
        eventually("the listing", async || is_listed().await.then_some(())).await;
    }

    /// Waits until every worker is ready with this revision.
    async fn await_revision(&self, revision: &str) {
        let has_it =
            |worker: &WorkerStatus| worker.state() == WorkerState::Ready && worker.revision == revision;
        eventually("the revision", async || self.workers().await.iter().all(has_it).then_some(())).await;
    }

    /// Adds or replaces an adapter.
    pub(crate) async fn add_adapter(&self, name: &str, source: &str) -> Result<AddAdapterResponse, Status> {
        let request = AddAdapterRequest {
            name: name.into(),
            source: source.into(),
            replace: true,
            ..Default::default()
        };
        Ok(patiently("AddAdapter", self.admin().await.add_adapter(request)).await?.into_inner())
    }

    /// Gives the last message of the update.
    pub(crate) async fn update(&self, source: &str) -> Result<UpdateWeightsResponse, Status> {
        let request = UpdateWeightsRequest { source: source.into(), ..Default::default() };
        let steps =
            patiently("UpdateWeights", self.admin().await.update_weights(request)).await?.into_inner();
        let mut steps: Vec<_> = patiently("the update", steps.try_collect()).await?;
        Ok(steps.pop().unwrap())
    }
}
