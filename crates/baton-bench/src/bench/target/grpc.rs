//! Sends requests to a router's gRPC method `Generate`.

use anyhow::{Context, Result};
use baton_client::v1::inference_client::InferenceClient;
use baton_client::v1::{GenerateRequest, ListModelsRequest, Model, Sampling};
use baton_client::{Client, Event};
use futures::TryStreamExt;

use super::Usage;

pub(super) struct Grpc(pub(super) Client);

impl Grpc {
    pub(super) async fn models(&self) -> Result<Vec<Model>> {
        let list = self
            .0
            .call(|router| async { InferenceClient::new(router).list_models(ListModelsRequest {}).await });
        Ok(list.await?.models)
    }

    pub(super) async fn generate(
        &self,
        model: &str,
        prompt: Vec<u32>,
        output_tokens: u32,
        mut on_tokens: impl FnMut(u64),
    ) -> Result<Usage> {
        let mut events = self.0.generate(GenerateRequest {
            model: model.into(),
            prompt_token_ids: prompt,
            max_tokens: Some(output_tokens),
            ignore_eos: true,
            sampling: Some(Sampling { temperature: Some(0.0), ..Sampling::default() }),
            ..GenerateRequest::default()
        });
        let mut usage = None;
        while let Some(event) = events.try_next().await? {
            match event {
                Event::Delta(delta) => on_tokens(delta.token_ids.len() as u64),
                Event::Summary(summary) => {
                    usage = Some(Usage {
                        output_tokens: Some(summary.completion_tokens.into()),
                        cached_tokens: Some(summary.cached_tokens.into()),
                    });
                }
                Event::Started(_) | Event::Finished(_) => {}
            }
        }
        usage.context("the stream ended before its summary")
    }
}
