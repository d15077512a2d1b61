//! Liveness and readiness, over gRPC and HTTP.

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;
use baton_proto::v1::{admin_server, inference_server};

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tonic_health::ServingStatus;
use tonic_health::pb::health_server::{Health, HealthServer};
use tonic_health::server::{HealthReporter, health_reporter};

use crate::fleet::Catalog;

/// The gRPC health service name that is serving for as long as the router takes connections,
/// whether or not it has a ready worker.
const LIVENESS_SERVICE: &str = "liveness";

const NEED_A_WORKER: [&str; 2] = ["", inference_server::SERVICE_NAME];
const ALWAYS_SERVING: [&str; 2] = [LIVENESS_SERVICE, admin_server::SERVICE_NAME];

#[derive(Clone)]
pub(super) struct Readiness {
    pub(super) catalog: watch::Receiver<Catalog>,
    pub(super) shutdown: CancellationToken,
}

impl Readiness {
    /// The error says why the router is not ready.
    fn check(&self) -> Result<(), &'static str> {
        if self.shutdown.is_cancelled() {
            Err("stopping\n")
        } else if !self.catalog.borrow().has_started() {
            Err("still finding its workers\n")
        } else if self.catalog.borrow().is_ready() {
            Ok(())
        } else {
            Err("no worker is ready\n")
        }
    }

    async fn report(&self, reporter: &HealthReporter, ready: &mut Option<bool>) {
        let now = self.check().is_ok();
        if ready.replace(now) != Some(now) {
            let status = if now { ServingStatus::Serving } else { ServingStatus::NotServing };
            for service in NEED_A_WORKER {
                reporter.set_service_status(service, status).await;
            }
        }
    }
}

/// Returns the gRPC health service, and a future that keeps its statuses current. The future ends once it has
/// reported the shutdown.
pub(super) async fn grpc(mut readiness: Readiness) -> (HealthServer<impl Health>, impl Future<Output = ()>) {
    let (reporter, service) = health_reporter();
    for service in ALWAYS_SERVING {
        reporter.set_service_status(service, ServingStatus::Serving).await;
    }
    let mut ready = None;
    readiness.report(&reporter, &mut ready).await;
    let reporting = async move {
        while !readiness.shutdown.is_cancelled() {
            tokio::select! {
                Ok(()) = readiness.catalog.changed() => {}
                () = readiness.shutdown.cancelled() => {}
            }
            readiness.report(&reporter, &mut ready).await;
        }
        readiness.report(&reporter, &mut ready).await;
    };
    (service, reporting)
}

/// `/healthz` and `/readyz`. The latter is also served as `/health`, where load tools written for vLLM look
/// for it.
pub(super) fn http(readiness: Readiness) -> axum::Router {
    let ready = |State(readiness): State<Readiness>| async move {
        readiness.check().map(|()| "ready\n").map_err(|why| (StatusCode::SERVICE_UNAVAILABLE, why))
    };
    let routes = axum::Router::new().route("/healthz", get(async || "ok\n")).route("/readyz", get(ready));
    routes.route("/health", get(ready)).with_state(readiness)
}
