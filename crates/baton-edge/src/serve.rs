//! Serves gRPC or HTTP on a listener, and holds some connections to the open paths: those beyond its limit,
//! and plain ones where TLS is on.

use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::CONNECTION;
use axum::middleware::{Next, from_fn};
use axum::response::{IntoResponse, Response};
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tonic::service::{InterceptorLayer, Routes};
use tonic::transport::Server;
use tonic::transport::server::Connected;

use crate::listener::{Connection, ConnectionInfo};
use crate::{Error, Listener, Result, root_cause};

/// How long an HTTP connection may wait for a request. Load balancers keep theirs for up to ten minutes.
const IDLE: Duration = Duration::from_secs(620);
/// The most that an HTTP connection buffers each way, and so the longest head of a request.
const BUFFER_BYTES: usize = 64 << 10;
const PORT_IS_FULL: &str = "this port has all the connections that it takes; connect again later";
const NEEDS_TLS: &str = "this port needs TLS; connect with https:// or your client's TLS options";

/// Whether a path needs neither TLS nor a key: gRPC health, `/healthz`, `/readyz` and `/metrics`.
pub fn is_open_path(path: &str) -> bool {
    matches!(path, "/health" | "/healthz" | "/readyz" | "/metrics")
        || path.starts_with("/grpc.health.v1.Health/")
}

/// An extension of each gRPC request: when it came. It is taken before tonic starts the timer of
/// `grpc-timeout`, so a deadline that is counted from it ends first.
#[derive(Clone, Copy, Debug)]
pub struct Arrived(pub tokio::time::Instant);

fn stamp(mut request: tonic::Request<()>) -> Result<tonic::Request<()>, tonic::Status> {
    request.extensions_mut().insert(Arrived(tokio::time::Instant::now()));
    Ok(request)
}

impl Listener {
    /// Serves gRPC until `shutdown` ends, and then until the open connections have.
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
        let server = server.layer(InterceptorLayer::new(stamp));
        server.serve_with_incoming_shutdown(routes.prepare(), connections, shutdown).await.map_err(stopped)
    }

    /// Serves HTTP until `shutdown` ends, and then until the open requests have.
    pub async fn serve_http(
        self,
        routes: axum::Router,
        shutdown: impl Future<Output = ()> + Send + 'static,
    ) -> Result<()> {
        let routes = self.restrict(routes, Refusal::into_http);
        let (mut incoming, mut shutdown) = (self.incoming(b"http/1.1"), pin!(shutdown));
        let (connections, stopping) = (TaskTracker::new(), CancellationToken::new());
        loop {
            tokio::select! {
                connection = incoming.next() => {
                    connections.spawn(converse(connection, routes.clone(), stopping.clone()));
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

/// `axum::serve` has no timer, so connections that their callers leak would use the port's limit up.
async fn converse(connection: Connection, routes: axum::Router, stopping: CancellationToken) {
    let (info, routes) = (connection.info(), TowerToHyperService::new(routes));
    let service = service_fn(move |mut request| {
        request.extensions_mut().insert(info);
        routes.call(request)
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(IDLE).max_buf_size(BUFFER_BYTES);
    let mut conversation = pin!(builder.serve_connection(TokioIo::new(connection), service));
    if stopping.run_until_cancelled(&mut conversation).await.is_none() {
        conversation.as_mut().graceful_shutdown();
        conversation.await.ok();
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
