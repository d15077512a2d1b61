//! A worker's life: binding, loading, serving and draining.

use std::net::SocketAddr;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use baton_core::STATES_PER_SEQUENCE;
use baton_edge::{LinkDialler, LinkGuard, Listener, metrics_route};
use baton_engine::DeviceError;
use baton_proto::link::MAX_MESSAGE_BYTES;
use baton_proto::link::wire::pages_server::PagesServer;
use baton_proto::link::wire::worker_server::WorkerServer;
use baton_sampling::ProcessorFactory;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Server;
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use crate::WorkerConfig;
use crate::driver::{Driver, Event};
use crate::link::{Backend, LinkService};
use crate::load::{LoadedWorker, load};
use crate::metrics::Metrics;
use crate::model::NamedProcessor;
use crate::pages::PageService;
use crate::watchdog::StepWatchdog;

/// The health service that is serving for as long as the process answers, loading and draining included.
const LIVENESS_SERVICE: &str = "liveness";
/// Pings find a router that vanished without closing its link, whose jobs would otherwise run on.
const PING_EVERY: Duration = Duration::from_secs(5);
/// How many streams a broken peer may make the server reset. This is hyper's default, which tonic turns off.
const LOCAL_RESETS: usize = 1024;
/// How long a worker that ends waits for its last updates to be sent, and for aborted ranks to stop.
const LINGER: Duration = Duration::from_millis(500);
/// How long a worker that ends waits for its last writes to the disk tier.
const DISK_LINGER: Duration = Duration::from_secs(5);

/// A worker that holds its port and has not loaded its model yet.
pub struct Worker {
    config: WorkerConfig,
    guard: LinkGuard,
    dialler: LinkDialler,
    listener: Listener,
    http: Option<Listener>,
    processors: Vec<NamedProcessor>,
}

impl Worker {
    /// Checks the settings and takes the ports.
    pub async fn bind(config: WorkerConfig) -> Result<Self> {
        config.check()?;
        let guard = config.link_guard()?;
        let dialler = config.peer_dialler()?;
        let listener = Listener::bind("--listen", config.listen)?.with_tls(guard.tls());
        let http = config.http_listen.map(|address| Listener::bind("--http-listen", address)).transpose()?;
        Ok(Self { config, guard, dialler, listener, http, processors: Vec::new() })
    }

    /// Where routers dial.
    pub fn address(&self) -> SocketAddr {
        self.listener.address()
    }

    /// Where `/metrics` is served, if anywhere.
    pub fn http_address(&self) -> Option<SocketAddr> {
        self.http.as_ref().map(Listener::address)
    }

    /// Adds a custom logit processor. `name` goes into the model's revision, so that a generation
    /// moves only between workers with the same processors; change it when the processor changes.
    #[must_use]
    pub fn with_processor(
        mut self,
        name: impl Into<String>,
        factory: impl ProcessorFactory + 'static,
    ) -> Self {
        self.processors.push((name.into(), Arc::new(factory)));
        self
    }

    /// Loads the model, calls `on_ready`, and serves until `shutdown` is cancelled. Then it drains, and
    /// returns when its generations have moved or ended, or the drain time has passed.
    pub async fn serve(self, shutdown: CancellationToken, on_ready: impl FnOnce()) -> Result<()> {
        let Self { config, guard, dialler, listener, http, processors } = self;
        let (health, health_service) = tonic_health::server::health_reporter();
        health.set_service_status("", ServingStatus::NotServing).await;
        health.set_service_status(LIVENESS_SERVICE, ServingStatus::Serving).await;
        let service = Arc::new(LinkService::new(config.served_name()));
        let links = WorkerServer::from_arc(Arc::clone(&service)).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let page_service = Arc::new(PageService::default());
        let pages =
            PagesServer::from_arc(Arc::clone(&page_service)).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let closing = CancellationToken::new();
        let _close = closing.clone().drop_guard();
        let (metrics, registry) = Metrics::new(config.served_name());
        if let Some(http) = http {
            tokio::spawn(http.serve_http(metrics_route(registry), closing.clone().cancelled_owned()));
        }
        let server = Server::builder()
            .http2_max_local_error_reset_streams(Some(LOCAL_RESETS))
            .http2_keepalive_interval(Some(PING_EVERY))
            .http2_keepalive_timeout(Some(2 * PING_EVERY));
        let routes = Routes::new(health_service)
            .add_service(InterceptedService::new(links, guard.clone()))
            .add_service(InterceptedService::new(pages, guard));
        let server = listener.serve_grpc(server, routes, closing.cancelled());
        let mut server = std::pin::pin!(server);

        let serving = async {
            let began = Instant::now();
            let to_load = config.clone();
            let tier_metrics = metrics.tiers.clone();
            let loading = on_thread("load", move || load(&to_load, processors, tier_metrics));
            let Some(loaded) = shutdown.run_until_cancelled(loading).await else { return Ok(()) };
            let loaded = loaded??;
            log_ready(&loaded, began);
            let services =
                Services { links: &service, pages: &page_service, health: &health, metrics, dialler };
            drive(loaded, &config, services, &shutdown, on_ready).await
        };
        let outcome = tokio::select! {
            outcome = serving => outcome,
            served = &mut server => return served.context("the worker's server failed"),
        };
        closing.cancel();
        timeout(LINGER, server).await.ok();
        outcome
    }
}

fn log_ready(loaded: &LoadedWorker, began: Instant) {
    let hello = &loaded.hello;
    let paging = loaded.engine.paging();
    // The log counts as the `kv-tokens` setting does, which leaves out the recurrent states of one sequence.
    let kv_pages = hello.capacity.pages as usize - STATES_PER_SEQUENCE * paging.state_pages();
    tracing::info!(
        model = hello.card.name,
        device = hello.device,
        kv_tokens = kv_pages * paging.page_tokens() / paging.kv_groups().len(),
        cache_groups = hello.cache_groups.len(),
        state_tokens = paging
            .has_state()
            .then(|| paging.state_pages() * paging.page_tokens() / paging.kv_groups().len()),
        seconds = format_args!("{:.2}", began.elapsed().as_secs_f64()),
        "ready"
    );
}

/// The parts that exist before the model has loaded, and are connected to the driver once it has.
struct Services<'a> {
    links: &'a LinkService,
    pages: &'a PageService,
    health: &'a HealthReporter,
    metrics: Metrics,
    dialler: LinkDialler,
}

/// Runs the engine until it has drained, has failed or is stuck.
async fn drive(
    loaded: LoadedWorker,
    config: &WorkerConfig,
    Services { links, pages, health, metrics, dialler }: Services<'_>,
    shutdown: &CancellationToken,
    on_ready: impl FnOnce(),
) -> Result<()> {
    let abort = Arc::clone(&loaded.abort);
    let (events, inbox) = mpsc::channel();
    let driver = Driver::new(loaded, metrics.clone(), dialler, events.clone());
    let served = driver.watch_served();
    let served_to_peers = served.clone();
    pages.attach(move || Arc::clone(&served_to_peers.borrow().transfers));
    let watchdog = StepWatchdog::default();
    let drivers_watchdog = watchdog.clone();
    let driving = on_thread("engine", move || driver.run(&inbox, &drivers_watchdog));
    let backend = links.backend.get_or_init(|| Arc::new(Backend { served: served.clone(), events, metrics }));
    health.set_service_status("", ServingStatus::Serving).await;
    on_ready();

    let draining = async {
        shutdown.cancelled().await;
        tracing::info!("draining");
        health.set_service_status("", ServingStatus::NotServing).await;
        backend.send_event(Event::Stop);
        sleep(Duration::from_secs(config.drain_seconds.into())).await;
        tracing::warn!(
            "stopping after {} s with generations that no other worker took over; raise --drain-seconds to \
             let them finish",
            config.drain_seconds
        );
    };
    tokio::select! {
        driven = driving => {
            driven??;
            let transfers = Arc::clone(&served.borrow().transfers);
            timeout(DISK_LINGER, transfers.tiers.flush()).await.ok();
            Ok(())
        }
        () = draining => Ok(()),
        () = watchdog.stuck_for(config.stuck_seconds) => {
            let cause = DeviceError(format!(
                "a step has run for over {} s, so the device is taken to be stuck; raise --stuck-seconds if it is only slow",
                config.stuck_seconds
            ));
            abort(cause.clone());
            Err(cause.into())
        }
    }
}

/// Starts `work` on a thread that nothing joins, so that the process can end while it is stuck.
fn on_thread<T: Send + 'static>(
    name: &'static str,
    work: impl FnOnce() -> T + Send + 'static,
) -> impl Future<Output = Result<T>> {
    let (sender, result) = oneshot::channel();
    let spawned = thread::Builder::new().name(name.into()).spawn(move || sender.send(work()).ok());
    async move {
        spawned.with_context(|| format!("cannot start the {name} thread"))?;
        result.await.map_err(|_| anyhow!("the {name} thread panicked"))
    }
}
