//! A router in this process, and the calls that tests make of it.

pub(crate) mod encoders;
pub(crate) mod extremes;
mod garble;
pub(crate) mod model;
mod reader;
mod worker;

use std::net::SocketAddr;
use std::time::Duration;

use baton_proto::v1;
use baton_proto::v1::admin_client::AdminClient;
use baton_proto::v1::inference_client::InferenceClient;
use baton_router::{Router, RouterConfig, RouterError};
use futures::TryStreamExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, IntoRequest, Status};
use tonic_types::StatusExt;

pub(crate) use garble::garbled;
pub(crate) use reader::{Reader, Transcript};
pub(crate) use worker::{FakeWorker, State, adapter};

/// Makes a hang fail its test. It is far beyond what a loaded machine needs.
pub(crate) async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(60), future).await.expect("it took over a minute")
}

pub(crate) async fn until(mut holds: impl AsyncFnMut() -> bool) {
    soon(async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    })
    .await;
}

/// A request for `max_tokens` of the alphabet.
pub(crate) fn request(max_tokens: u32) -> v1::GenerateRequest {
    v1::GenerateRequest {
        prompt: Some("Hello".into()),
        sampling: Some(v1::Sampling { seed: Some(0), ..Default::default() }),
        max_tokens: Some(max_tokens),
        ..Default::default()
    }
}

pub(crate) fn message(role: &str, content: &str) -> v1::Message {
    v1::Message { role: role.into(), content: Some(content.into()), ..Default::default() }
}

/// Checks an error's code, the reason in its details, and a part of its message.
#[track_caller]
pub(crate) fn check_error(status: &Status, code: Code, reason: &str, words: &str) {
    let info = status.get_details_error_info().map(|info| info.reason);
    assert_eq!((status.code(), info.as_deref()), (code, Some(reason)), "{status:?}");
    assert!(status.message().contains(words), "{:?} lacks {words:?}", status.message());
}

pub(crate) fn config(workers: &[&FakeWorker]) -> RouterConfig {
    let any_port = SocketAddr::from(([127, 0, 0, 1], 0));
    let workers = workers.iter().map(|worker| worker.address.to_string()).collect();
    changed!(RouterConfig::default(), listen: any_port, http_listen: any_port, workers)
}

pub(crate) struct TestRouter {
    pub(crate) endpoint: Endpoint,
    pub(crate) http_address: SocketAddr,
    pub(crate) channel: Channel,
    pub(crate) shutdown: CancellationToken,
    pub(crate) serving: JoinHandle<Result<(), RouterError>>,
}

impl TestRouter {
    /// A router that is linked to all of `workers`.
    pub(crate) async fn start(workers: &[&FakeWorker]) -> Self {
        Self::with(config(workers)).await
    }

    pub(crate) async fn with(config: RouterConfig) -> Self {
        let workers = config.workers.len();
        let router = Self::unlinked(config).await;
        router.until_linked(workers).await;
        router
    }

    pub(crate) async fn unlinked(config: RouterConfig) -> Self {
        let router = Router::bind(config).await.unwrap();
        let shutdown = CancellationToken::new();
        let endpoint = Endpoint::from_shared(format!("http://{}", router.address())).unwrap();
        let http_address = router.http_address();
        let serving = tokio::spawn(router.serve(shutdown.clone()));
        Self { channel: endpoint.connect().await.unwrap(), endpoint, http_address, shutdown, serving }
    }

    pub(crate) async fn until_linked(&self, workers: usize) {
        let linked = |worker: &&v1::WorkerStatus| worker.state() != v1::WorkerState::Connecting;
        until(async || self.fleet().await.workers.iter().filter(linked).count() == workers).await;
    }

    /// The status and the whole text of an HTTP response.
    pub(crate) async fn get(&self, path: &str) -> (u16, String) {
        let mut socket = TcpStream::connect(self.http_address).await.unwrap();
        let mut response = String::new();
        socket.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await.unwrap();
        socket.read_to_string(&mut response).await.unwrap();
        (response.split(' ').nth(1).unwrap().parse().unwrap(), response)
    }

    pub(crate) fn client(&self) -> InferenceClient<Channel> {
        InferenceClient::new(self.channel.clone())
    }

    pub(crate) async fn fleet(&self) -> v1::ListWorkersResponse {
        self.admin().list_workers(v1::ListWorkersRequest {}).await.unwrap().into_inner()
    }

    pub(crate) async fn drain(&self, address: impl ToString, undo: bool) -> Result<(), Status> {
        let request = v1::DrainWorkerRequest { address: address.to_string(), undo };
        self.admin().drain_worker(request).await.map(drop)
    }

    pub(crate) fn admin(&self) -> AdminClient<Channel> {
        AdminClient::new(self.channel.clone())
    }

    /// Adds or replaces an adapter of the only base model.
    pub(crate) async fn add_adapter(
        &self,
        name: &str,
        source: &str,
    ) -> Result<v1::AddAdapterResponse, Status> {
        let request = v1::AddAdapterRequest {
            name: name.into(),
            source: source.into(),
            replace: true,
            ..Default::default()
        };
        Ok(soon(self.admin().add_adapter(request)).await?.into_inner())
    }

    pub(crate) async fn remove_adapter(&self, name: &str) -> Result<(), Status> {
        soon(self.admin().remove_adapter(v1::RemoveAdapterRequest { name: name.into() })).await.map(drop)
    }

    /// Moves the only base model to the revision that ends `source`, as in `/checkpoints/two`.
    pub(crate) async fn update(&self, source: &str) -> Result<Vec<v1::UpdateWeightsResponse>, Status> {
        let request = v1::UpdateWeightsRequest { source: source.into(), ..Default::default() };
        soon(async { self.admin().update_weights(request).await?.into_inner().try_collect().await }).await
    }

    /// Returns with the response's headers.
    pub(crate) fn open<R: IntoRequest<v1::GenerateRequest>>(
        &self,
        request: R,
    ) -> impl Future<Output = Result<Reader, Status>> + use<R> {
        let mut client = self.client();
        let request = request.into_request();
        async move {
            let stream = soon(client.generate(request)).await?.into_inner();
            Ok(Reader { stream, transcript: Transcript::default() })
        }
    }

    pub(crate) async fn generate(&self, request: v1::GenerateRequest) -> Transcript {
        self.open(request).await.unwrap().finish().await
    }

    /// Goes on with `request` after what `transcript` has of it.
    pub(crate) async fn resume(&self, request: &v1::GenerateRequest, transcript: Transcript) -> Reader {
        let (request, transcript) = transcript.resumed(request);
        Reader { transcript, ..self.open(request).await.unwrap() }
    }

    /// The error of a request that fails before any header is sent.
    pub(crate) async fn refusal(&self, request: impl IntoRequest<v1::GenerateRequest>) -> Status {
        self.open(request).await.err().expect("the request was accepted")
    }
}
