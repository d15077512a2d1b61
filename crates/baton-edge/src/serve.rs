//! Serves gRPC or HTTP on a listener. Two kinds of connection may only use the [open paths](is_open_path): those
//! beyond the listener's limit, and unencrypted ones on a port that has TLS.

use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use axum::extract::Request;
use axum::http::header::CONNECTION;
use axum::http::{HeaderValue, StatusCode};
use axum::middleware::{Next, from_fn};
use axum::response::{IntoResponse, Response};
use futures::TryFutureExt;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tonic::service::{InterceptorLayer, Routes};
use tonic::transport::Server;
use tonic::transport::server::Connected;

use crate::listener::{Connection, ConnectionInfo};
use crate::{Error, Listener, Result, root_cause};

/// How long an HTTP connection may wait for a request. Load balancers keep theirs for up to ten minutes.
const IDLE_TIMEOUT: Duration = Duration::from_secs(620);
/// The most that an HTTP connection buffers in each direction. This also limits the head of a request.
const BUFFER_BYTES: usize = 64 << 10;
const PORT_IS_FULL: &str = "this port has all the connections that it takes; connect again later";
const NEEDS_TLS: &str = "this port needs TLS; connect with https:// or your client's TLS options";

/// Whether a path needs neither TLS nor a key: gRPC health, `/healthz`, `/readyz` and `/metrics`.
pub fn is_open_path(path: &str) -> bool {
    matches!(path, "/health" | "/healthz" | "/readyz" | "/metrics")
        || path.starts_with("/grpc.health.v1.Health/")
}

/// An extension of each gRPC request, with its time of arrival. The time is taken before tonic starts its
/// timer for `grpc-timeout`, so a deadline that counts from it expires first.
#[derive(Clone, Copy, Debug)]
pub struct Arrived(pub Instant);

fn note_arrival(mut request: tonic::Request<()>) -> Result<tonic::Request<()>, tonic::Status> {
    request.extensions_mut().insert(Arrived(Instant::now()));
    Ok(request)
}

impl Listener {
    /// Serves gRPC until `shutdown` completes, and then until the open connections have closed.
    pub async fn serve_grpc(
        self,
        server: Server,
        routes: Routes,
        shutdown: impl Future<Output = ()>,
    ) -> Result<()> {
        let routes = Routes::from(self.restrict(routes.into_axum_router(), Refusal::into_grpc));
        let connections = futures::stream::unfold(self.incoming(b"h2"), |mut incoming| async {
            Some((Ok::<_, Infallible>(incoming.next().await), incoming))
        });
        let server = server.layer(InterceptorLayer::new(note_arrival));
        server.serve_with_incoming_shutdown(routes.prepare(), connections, shutdown).await.map_err(stopped)
    }

    /// Serves HTTP until `shutdown` completes, and then until the open requests have ended.
    pub async fn serve_http(
        self,
        routes: axum::Router,
        shutdown: impl Future<Output = ()> + Send + 'static,
    ) -> Result<()> {
        self.serve_http_with_max_age(routes, None, shutdown).await
    }

    /// Like [`Self::serve_http`], but once a connection is older than `max_age`, its next response is its last.
    ///
    /// That response has `Connection: close`, so the client knows to connect again. Closing the socket unannounced
    /// could fail a request that the client has just sent.
    pub async fn serve_http_with_max_age(
        self,
        routes: axum::Router,
        max_age: Option<Duration>,
        shutdown: impl Future<Output = ()> + Send + 'static,
    ) -> Result<()> {
        let routes = self.restrict(routes, Refusal::into_http);
        let mut incoming = self.incoming(b"http/1.1");
        let mut shutdown = pin!(shutdown);
        let connections = TaskTracker::new();
        let stopping = CancellationToken::new();
        loop {
            tokio::select! {
                connection = incoming.next() => {
                    connections.spawn(serve_connection(connection, routes.clone(), max_age, stopping.clone()));
                }
                () = &mut shutdown => break,
            }
        }
        drop(incoming);
        stopping.cancel();
        connections.close();
        connections.wait().await;
        Ok(())
    }

    /// Answers with `refuse` any request that its connection may not make.
    fn restrict(&self, routes: axum::Router, refuse: fn(Refusal) -> Response) -> axum::Router {
        let needs_tls = self.tls.is_some();
        routes.layer(from_fn(move |request: Request, next: Next| async move {
            match Refusal::of(&request, needs_tls) {
                Some(refusal) => refuse(refusal),
                None => next.run(request).await,
            }
        }))
    }
}

/// Serves the requests of one HTTP connection. `axum::serve` cannot do this, as it never closes an idle connection, and
/// connections that clients leak would use up the port's limit.
async fn serve_connection(
    connection: Connection,
    routes: axum::Router,
    max_age: Option<Duration>,
    stopping: CancellationToken,
) {
    let opened = Instant::now();
    let info = connection.info();
    let routes = TowerToHyperService::new(routes);
    let service = service_fn(move |mut request| {
        request.extensions_mut().insert(info);
        routes.call(request).map_ok(move |mut response| {
            if max_age.is_some_and(|max_age| opened.elapsed() >= max_age) {
                response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
            response
        })
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT).max_buf_size(BUFFER_BYTES);
    let mut serving = pin!(builder.serve_connection(TokioIo::new(connection), service));
    if stopping.run_until_cancelled(&mut serving).await.is_none() {
        serving.as_mut().graceful_shutdown();
        serving.await.ok();
    }
}

fn stopped(error: impl std::error::Error) -> Error {
    Error(format!("the server stopped: {}", root_cause(&error)))
}

/// Why a connection may not make a request.
enum Refusal {
    NeedsTls,
    PortIsFull,
}

impl Refusal {
    fn of(request: &Request, needs_tls: bool) -> Option<Self> {
        let info = request.extensions().get::<ConnectionInfo>();
        if is_open_path(request.uri().path()) {
            None
        } else if needs_tls && !info.is_some_and(|info| info.is_tls) {
            Some(Self::NeedsTls)
        } else {
            info.is_some_and(|info| info.is_for_probes).then_some(Self::PortIsFull)
        }
    }

    fn into_grpc(self) -> Response {
        match self {
            Self::NeedsTls => tonic::Status::unauthenticated(NEEDS_TLS).into_http(),
            Self::PortIsFull => tonic::Status::unavailable(PORT_IS_FULL).into_http(),
        }
    }

    fn into_http(self) -> Response {
        match self {
            Self::NeedsTls => (StatusCode::BAD_REQUEST, format!("{NEEDS_TLS}\n")).into_response(),
            Self::PortIsFull => {
                let headers = [(CONNECTION, "close")];
                (StatusCode::SERVICE_UNAVAILABLE, headers, format!("{PORT_IS_FULL}\n")).into_response()
            }
        }
    }
}

impl Connected for Connection {
    type ConnectInfo = ConnectionInfo;

    fn connect_info(&self) -> ConnectionInfo {
        self.info()
    }
}
