//! A router's life: binding, serving and stopping.

mod health;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use baton_edge::{LinkDialler, Listener, metrics_route};
use prometheus_client::registry::Registry;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tonic::transport::Server;

use crate::access::Gate;
use crate::api::{Api, ImageLoader};
use crate::fleet::{Fleet, FleetTask};
use crate::http::Cors;
use crate::protocol::Protocol;
use crate::protocol::http::HttpApi;
use crate::telemetry::Metrics;
use crate::{RouterConfig, grpc, limits, link};
use health::Readiness;

/// Pings find callers that vanished without closing their connection.
const PING_EVERY: Duration = Duration::from_secs(60);
/// The HTTP/2 window of a connection. It is many times a stream's, so that a Session that is not being read
/// holds up no other call.
const CONNECTION_WINDOW: u32 = 16 << 20;
/// How long a stopping router waits for last bytes and last calls that may still be on their way.
const LINGER: Duration = Duration::from_millis(500);

/// Why a router cannot start, or cannot go on, as one whole sentence.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct RouterError(String);

fn error(sentence: impl ToString) -> RouterError {
    RouterError(sentence.to_string())
}

fn failed(cause: impl std::fmt::Display) -> RouterError {
    RouterError(format!("the router failed: {cause}"))
}

/// A router that holds its ports and has not begun to serve.
pub struct Router {
    config: RouterConfig,
    grpc: Listener,
    http: Listener,
    gate: Gate,
    cors: Cors,
    dialler: LinkDialler,
    api: Api,
    fleet_task: FleetTask,
    registry: Registry,
}

impl Router {
    /// Checks the settings, reads the files that they name, and takes both ports.
    pub async fn bind(config: RouterConfig) -> Result<Self, RouterError> {
        config.check().map_err(error)?;
        let cors = Cors::new(&config.cors_origins).map_err(error)?;
        let (metrics, registry) = Metrics::new();
        let (fleet, fleet_task) =
            Fleet::new(config.dispatch(), Arc::clone(&metrics), Instant::now()).map_err(error)?;
        let gate = Gate::new(&config, metrics).map_err(error)?;
        let images = ImageLoader::new(&config).map_err(error)?;
        let api = Api::new(fleet, images, config.max_backlog_tokens, config.half_caller_memory());
        let tls = config.tls().map_err(error)?;
        let dialler = config.link_dialler().map_err(error)?;
        let listen = |flag, address| {
            let listener = Listener::bind(flag, address).map_err(error)?;
            Ok(listener.with_limit(config.max_connections).with_tls(tls.clone()))
        };
        let grpc = listen("--listen", config.listen)?;
        let http = listen("--http-listen", config.http_listen)?;
        Ok(Self { config, grpc, http, gate, cors, dialler, api, fleet_task, registry })
    }

    /// Where gRPC is served.
    pub fn address(&self) -> SocketAddr {
        self.grpc.address()
    }

    /// Where HTTP is served.
    pub fn http_address(&self) -> SocketAddr {
        self.http.address()
    }

    /// Resolves to true once every worker has been tried and one is ready, or to false if the router stops
    /// first. Await it alongside [`Self::serve`], which is what dials the workers.
    pub fn ready(&self) -> impl Future<Output = bool> + Send + use<> {
        let mut catalog = self.api.fleet.catalog().clone();
        async move { catalog.wait_for(|catalog| catalog.is_ready()).await.is_ok() }
    }

    /// Serves until `shutdown` is cancelled. Then the router reports that it is not ready, takes no more
    /// connections, and returns when its calls have ended or the grace period is over.
    pub async fn serve(self, shutdown: CancellationToken) -> Result<(), RouterError> {
        let Self { config, grpc, http, gate, cors, dialler, api, fleet_task, registry } = self;
        let readiness = Readiness { catalog: api.fleet.catalog().clone(), shutdown: shutdown.clone() };
        let (health, reporting) = health::grpc(readiness.clone()).await;
        let grpc_routes = grpc::routes(api.clone(), health, &gate, &shutdown).map_err(failed)?;
        let http_routes =
            health::http(readiness).merge(metrics_route(registry)).merge(crate::http::routes(api.clone()));
        let http_routes = gate.guard(http_routes, &shutdown, |path| Protocol::Http(HttpApi::of(path)));
        let http_routes = cors.apply(http_routes);

        let mut work = JoinSet::new();
        work.spawn(fleet_task.run());
        work.spawn(gate.budget.clone().release_freed());
        work.spawn(link::keep_all_linked(config.workers.clone(), dialler, api.fleet));

        let mut servers = JoinSet::new();
        let grpc_closed = CancellationToken::new();
        let ended = CancellationToken::new();
        let serving_grpc = grpc.serve_grpc(grpc_server(&config), grpc_routes, reporting);
        let closed = grpc_closed.clone();
        servers.spawn(async move { serving_grpc.await.inspect(|()| closed.cancel()) });
        // HTTP goes on answering probes and scrapes while the calls finish.
        let max_age = max_connection_age(&config);
        servers.spawn(http.serve_http_with_max_age(http_routes, max_age, ended.clone().cancelled_owned()));

        let finishing = async {
            shutdown.cancelled().await;
            tracing::info!(calls = gate.calls.len(), "stopping once the open calls have ended");
            let grace = Duration::from_secs_f64(config.shutdown_grace_seconds);
            timeout(grace, wait_for_calls(&gate.calls, &grpc_closed)).await.ok();
        };
        let serving = async {
            while let Some(served) = servers.join_next().await {
                served.map_err(failed)?.map_err(error)?;
            }
            Ok(())
        };
        let mut serving = std::pin::pin!(serving);
        let served = tokio::select! {
            served = &mut serving => Some(served),
            Some(Err(panic)) = work.join_next() => return Err(failed(panic)),
            () = finishing => None,
        };
        // Stopping the fleet ends every job with an error that allows `resume`.
        work.shutdown().await;
        ended.cancel();
        match served {
            Some(served) => served,
            None => timeout(LINGER, serving).await.unwrap_or(Ok(())),
        }
    }
}

fn grpc_server(config: &RouterConfig) -> Server {
    let server = Server::builder()
        .max_concurrent_streams(limits::STREAMS_PER_CONNECTION)
        .initial_connection_window_size(CONNECTION_WINDOW)
        // The default would close a connection whose caller cancels a few dozen calls at once.
        .http2_max_pending_accept_reset_streams(Some(limits::STREAMS_PER_CONNECTION as usize))
        // tonic removes hyper's limit on how many streams a broken caller can make the router reset. This
        // restores one.
        .http2_max_local_error_reset_streams(Some(limits::STREAMS_PER_CONNECTION as usize))
        .http2_keepalive_interval(Some(PING_EVERY));
    match max_connection_age(config) {
        Some(age) => server.max_connection_age(age),
        None => server,
    }
}

fn max_connection_age(config: &RouterConfig) -> Option<Duration> {
    Some(Duration::from_secs_f64(config.max_connection_age_seconds)).filter(|age| !age.is_zero())
}

/// Waits until no call is open. It does not wait for connections, which an idle caller may take long to
/// close.
async fn wait_for_calls(calls: &TaskTracker, grpc_closed: &CancellationToken) {
    calls.close();
    loop {
        calls.wait().await;
        grpc_closed.run_until_cancelled(sleep(LINGER)).await;
        if calls.is_empty() {
            return;
        }
    }
}
