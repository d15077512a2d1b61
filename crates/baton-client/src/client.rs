//! The connections to a fleet's routers.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use tokio::time::Instant;
use tonic::Status;
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Channel, Endpoint};

use crate::retry::RetryState;
use crate::v1::inference_client::InferenceClient;
use crate::{Error, ErrorKind, Options, Result, v1};

/// The HTTP/2 window of a connection. It is large because the h2 crate closes a connection whose small unread frames
/// take more than half the window, and a token's frame is small.
const CONNECTION_WINDOW: u32 = 1 << 30;

/// A connection to one router, for the generated clients in [`v1`].
pub type Connection = InterceptedService<Channel, Headers>;

/// Gives a call its API key and what is left of its deadline.
#[derive(Clone)]
pub struct Headers {
    authorization: Option<AsciiMetadataValue>,
    deadline: Option<Instant>,
}

impl Interceptor for Headers {
    fn call(&mut self, mut request: tonic::Request<()>) -> Result<tonic::Request<()>, Status> {
        if let Some(value) = &self.authorization {
            request.metadata_mut().insert("authorization", value.clone());
        }
        if let Some(deadline) = self.deadline {
            request.set_timeout(deadline.saturating_duration_since(Instant::now()));
        }
        Ok(request)
    }
}

/// Calls the routers of one fleet. Its clones share their connections, which are made when first needed.
#[derive(Clone)]
pub struct Client(Arc<Shared>);

struct Shared {
    routers: Vec<Channel>,
    /// The index of the router that all calls go to until it fails.
    current: AtomicUsize,
    authorization: Option<AsciiMetadataValue>,
    options: Options,
}

impl Client {
    /// Each address is `HOST:PORT` or `[IPV6]:PORT`, with `https://` before it for TLS under the system's authorities.
    /// This must be called within a Tokio runtime.
    pub fn new(addresses: impl IntoIterator<Item: AsRef<str>>, options: Options) -> Result<Self> {
        let endpoint = |address: &str| {
            let uri = if address.contains("://") { address.to_owned() } else { format!("http://{address}") };
            Endpoint::new(uri).map_err(|_| invalid(format!("the router {address:?} must be HOST:PORT")))
        };
        let endpoints = addresses.into_iter().map(|address| endpoint(address.as_ref()));
        Self::with_endpoints(endpoints.collect::<Result<_>>()?, options)
    }

    /// For routers that need more than an address, such as certificates.
    pub fn with_endpoints(endpoints: Vec<Endpoint>, options: Options) -> Result<Self> {
        if endpoints.is_empty() {
            return Err(invalid("the client has no routers; give at least one"));
        }
        let authorization = options.api_key.as_ref().map(|key| format!("Bearer {}", key.trim()).parse());
        let authorization =
            authorization.transpose().map_err(|_| invalid("the API key must be printable ASCII"))?;
        let channel = |endpoint: Endpoint| {
            endpoint
                .initial_connection_window_size(CONNECTION_WINDOW)
                .connect_timeout(options.keepalive)
                .http2_keep_alive_interval(options.keepalive)
                .keep_alive_timeout(options.keepalive)
                .connect_lazy()
        };
        let routers = endpoints.into_iter().map(channel).collect();
        Ok(Self(Arc::new(Shared { routers, current: AtomicUsize::new(0), authorization, options })))
    }

    /// Gives one embedding for each input, in their order.
    pub async fn embed(&self, request: v1::EmbedRequest) -> Result<v1::EmbedResponse> {
        self.call(|router| async { inference(router).embed(request.clone()).await }).await
    }

    /// Orders documents by how well they answer a query, the best first.
    pub async fn rerank(&self, request: v1::RerankRequest) -> Result<v1::RerankResponse> {
        self.call(|router| async { inference(router).rerank(request.clone()).await }).await
    }

    /// Makes any other call, with the same retries. `rpc` runs once for each attempt, as in
    /// `client.call(|router| async { InferenceClient::new(router).tokenize(request.clone()).await })`.
    pub async fn call<T, Reply>(&self, rpc: impl Fn(Connection) -> Reply) -> Result<T>
    where
        Reply: Future<Output = Result<tonic::Response<T>, Status>>,
    {
        let mut retries = self.retry_state();
        loop {
            let (router, connection) = self.connection(&retries);
            let reply = rpc(connection);
            match retries.within_deadline(async { Ok(reply.await?) }).await {
                Ok(response) => return Ok(response.into_inner()),
                Err(error) => self.fail_over(router, error, &mut retries).await?,
            }
        }
    }

    pub(crate) fn retry_state(&self) -> RetryState {
        RetryState::new(&self.0.options, self.0.routers.len())
    }

    /// The current router's index, and a connection to it.
    pub(crate) fn connection(&self, retries: &RetryState) -> (usize, Connection) {
        let router = self.0.current.load(Relaxed);
        let headers = Headers { authorization: self.0.authorization.clone(), deadline: retries.deadline };
        (router, InterceptedService::new(self.0.routers[router].clone(), headers))
    }

    /// Switches from a failed router to the next, unless another call has already done so. Then waits until the next
    /// attempt is due, or returns `error` if the call should give up.
    pub(crate) async fn fail_over(
        &self,
        router: usize,
        error: Error,
        retries: &mut RetryState,
    ) -> Result<()> {
        if matches!(error.kind, ErrorKind::Unreachable | ErrorKind::Unavailable | ErrorKind::Overloaded) {
            let next = (router + 1) % self.0.routers.len();
            self.0.current.compare_exchange(router, next, Relaxed, Relaxed).ok();
        }
        retries.pause_after(error).await
    }
}

/// A client with no limit on replies, since one with many embeddings or log-probs passes tonic's default limit.
pub(crate) fn inference(connection: Connection) -> InferenceClient<Connection> {
    InferenceClient::new(connection).max_decoding_message_size(usize::MAX)
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidRequest, message)
}
