//! `baton.v1.Inference`.

use std::sync::Arc;

use baton_proto::v1;
use baton_proto::v1::inference_server::Inference;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status, Streaming};

use super::{complete, open, session};
use crate::api::{Api, Call};
use crate::protocol::grpc::status;

type Reply<T> = Result<Response<T>, Status>;
type Replies<T> = BoxStream<'static, Result<T, Status>>;

pub(super) struct Service {
    pub(super) api: Api,
    pub(super) shutdown: CancellationToken,
}

/// Runs `work` within the deadline. No header goes out before it is done, so gRPC's own retries apply to its
/// errors.
async fn reply<T>(call: &Call, work: impl Future<Output = baton_core::Result<T>>) -> Reply<T> {
    call.within_deadline(work).await.map(Response::new).map_err(status)
}

#[tonic::async_trait]
impl Inference for Service {
    type GenerateStream = Replies<v1::GenerateResponse>;
    type SessionStream = Replies<v1::SessionResponse>;
    type ScoreStream = Replies<v1::ScoreResponse>;

    async fn generate(&self, request: Request<v1::GenerateRequest>) -> Reply<Self::GenerateStream> {
        let (call, request) = open(request)?;
        reply(&call, async {
            let events = self.api.generate(&call, request).await?;
            Ok(events.map_ok(|event| v1::GenerateResponse { event: Some(event) }).map_err(status).boxed())
        })
        .await
    }

    async fn complete(&self, request: Request<v1::GenerateRequest>) -> Reply<v1::CompleteResponse> {
        let (call, request) = open(request)?;
        let charge = Arc::new(call.account.charge(0));
        let completed = call.within_deadline(self.api.complete(&call, request, &charge)).await;
        completed.map(complete::response).map_err(status)
    }

    async fn session(&self, request: Request<Streaming<v1::SessionRequest>>) -> Reply<Self::SessionStream> {
        let (call, requests) = open(request)?;
        Ok(Response::new(session::open(self.api.clone(), call, requests, self.shutdown.clone()).boxed()))
    }

    async fn score(&self, request: Request<v1::ScoreRequest>) -> Reply<Self::ScoreStream> {
        let (call, request) = open(request)?;
        Ok(reply(&call, self.api.score(&call, request)).await?.map(|scores| scores.map_err(status).boxed()))
    }

    async fn embed(&self, request: Request<v1::EmbedRequest>) -> Reply<v1::EmbedResponse> {
        let (call, request) = open(request)?;
        reply(&call, self.api.embed(&call, request)).await
    }

    async fn rerank(&self, request: Request<v1::RerankRequest>) -> Reply<v1::RerankResponse> {
        let (call, request) = open(request)?;
        reply(&call, self.api.rerank(&call, request)).await
    }

    async fn tokenize(&self, request: Request<v1::TokenizeRequest>) -> Reply<v1::TokenizeResponse> {
        let (call, request) = open(request)?;
        reply(&call, self.api.tokenize(&call, request)).await
    }

    async fn detokenize(&self, request: Request<v1::DetokenizeRequest>) -> Reply<v1::DetokenizeResponse> {
        let (call, request) = open(request)?;
        reply(&call, self.api.detokenize(&call, request)).await
    }

    async fn list_models(&self, _: Request<v1::ListModelsRequest>) -> Reply<v1::ListModelsResponse> {
        Ok(Response::new(self.api.list_models()))
    }
}
