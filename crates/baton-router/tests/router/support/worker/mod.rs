//! A fake worker. It has a thread and a runtime of its own, so that dropping it cuts its
//! connections as a crash does.

mod admin;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::JoinHandle;
use std::time::{Duration, Instant, UNIX_EPOCH};

use baton_core::{
    AdapterEntry, CacheKind, Capacity, Error, Job, JobSpec, Load, ModelCard, PageEvent, Report, Role,
    StepCost, TextFiles, Tier, TierPages,
};
use baton_proto::link::wire::link_request::Command;
use baton_proto::link::wire::worker_server::{Worker, WorkerServer};
use baton_proto::link::{
    Hello, IncomingFiles, LOADING_MODEL_KEY, PoolScale, Prefetch, Update, Version, wire,
};
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt, stream};
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::metadata::MetadataValue;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status, Streaming};
use tonic_health::ServingStatus;
use tonic_health::server::{HealthReporter, health_reporter};

use super::model::{self, Running};
pub(crate) use admin::adapter;
use admin::{Admin, Cursor};

const PAGE_TOKENS: u32 = 16;
const HEARTBEAT: Duration = Duration::from_millis(100);

type Garble = Box<dyn FnMut(wire::LinkResponse) -> wire::LinkResponse + Send>;

/// What a test sets, and what it reads back.
#[derive(Default)]
pub(crate) struct State {
    pub(crate) version: Version,
    pub(crate) card: ModelCard,
    /// In place of [`model::FILES`].
    pub(crate) files: Option<TextFiles>,
    pub(crate) fingerprint: String,
    pub(crate) pool_tokens: u32,
    pub(crate) cache_groups: Vec<CacheKind>,
    pub(crate) role: Role,
    /// 0 if its pages do not travel.
    pub(crate) page_bytes: u64,
    /// What its hello says that its host memory holds.
    pub(crate) host_pages: Vec<u64>,
    pub(crate) cost: StepCost,
    pub(crate) script: Option<&'static str>,
    /// The steps that it may still take; `None` for no end.
    pub(crate) steps: Option<usize>,
    pub(crate) draining: bool,
    /// Refuses every start, and says so in its load.
    pub(crate) full: bool,
    /// How many starts it refuses for no reason that it shows, as when another router got there first.
    pub(crate) refusals: usize,
    /// Sends nothing and does nothing.
    pub(crate) frozen: bool,
    /// Refuses links as a worker does that has not loaded its model.
    pub(crate) loading: bool,
    /// Keeps a router that fetches its text files waiting, though never in silence.
    pub(crate) withholds_text: bool,
    /// Breaks the link that starts a job, and is a new process on the next.
    pub(crate) fragile: bool,
    /// Breaks the link that starts a job, and lives on.
    pub(crate) breaks_links: bool,
    /// Sent in place of accepting the next start.
    pub(crate) failure: Option<Error>,
    /// Changes each message before it is sent.
    pub(crate) garble: Option<Garble>,
    pub(crate) adapter_slots: u32,
    /// The sources that it fails to read.
    pub(crate) unreadable: Vec<&'static str>,
    /// Drains for a switch, and then waits.
    pub(crate) delays_switch: bool,
    /// Ends its next switch in place of the new weights.
    pub(crate) switch_failure: Option<Error>,
    pub(crate) started_at: u64,

    /// Every start that it accepted.
    pub(crate) starts: Vec<(wire::Start, JobSpec)>,
    /// Every prefetch that it was sent.
    pub(crate) prefetches: Vec<Prefetch>,
    /// The ids of the prefetches that its next update says have ended.
    pub(crate) prefetched: Vec<u64>,
    /// The header of the latest link.
    pub(crate) authorization: Option<String>,
    pub(crate) fetches: usize,
    /// The links that it refused while it was loading.
    pub(crate) refused_links: usize,
    /// Reports the health of a worker that started out loading. Any other has no health service.
    pub(crate) health: Option<HealthReporter>,
    pub(crate) links: u64,
    /// By link and id.
    pub(crate) jobs: BTreeMap<(u64, u64), Running>,
    /// In the order that they were stored.
    pages: Vec<u64>,
    pub(crate) instance: u64,
    /// By name.
    pub(crate) adapters: BTreeMap<String, AdapterEntry>,
    /// How many switches it was asked for.
    pub(crate) switches: usize,
    admin: Admin,
}

impl State {
    fn load(&self) -> Load {
        let used_pages = self.jobs.len() as u32;
        let cached_pages = self.pages.len() as u32;
        let mut load =
            Load { used_pages, cached_pages, cost: self.cost, step_seconds: 1.0, ..Load::default() };
        self.jobs.values().for_each(|running| load.classes[running.job.priority as usize].running += 1);
        load.tier_pages.host = self.host_pages.len() as u64;
        load.classes[2].blocked = self.full.into();
        load
    }

    fn say(&mut self, message: impl Into<wire::LinkResponse>) -> wire::LinkResponse {
        match &mut self.garble {
            Some(garble) => garble(message.into()),
            None => message.into(),
        }
    }

    fn hello(&self) -> Hello {
        let pages = self.pool_tokens / PAGE_TOKENS;
        Hello {
            version: self.version,
            instance: self.instance,
            card: self.card.clone(),
            fingerprint: self.fingerprint.clone(),
            device: "fake".into(),
            tensor_parallel: 1,
            capacity: Capacity { page_tokens: PAGE_TOKENS, pages, slots: 4096, step_tokens: 4096 },
            cache_groups: self.cache_groups.clone(),
            load: self.load(),
            draining: self.draining,
            pages: self.pages.clone(),
            role: self.role,
            page_bytes: self.page_bytes,
            tier_capacity: TierPages { host: 2 * self.host_pages.len() as u64, disk: 0 },
            host_pages: self.host_pages.clone(),
            ..self.admin_hello()
        }
    }

    fn start(&mut self, link: u64, mut start: wire::Start) -> Vec<Report> {
        if self.full || (self.draining && !start.even_if_draining) || self.refusals > 0 {
            self.refusals = self.refusals.saturating_sub(1);
            return vec![Report::Refused];
        }
        let checked = start.take_job().and_then(|spec| Job::new(spec, &self.card));
        let checked = checked.and_then(|job| self.load_adapter_of(&job).map(|()| job));
        let job = match self.failure.take().map_or(checked, Err) {
            Ok(job) => job,
            Err(error) => return vec![Report::Failed(error)],
        };
        let known: BTreeSet<_> = self.pages.iter().copied().collect();
        let mut names = Vec::new();
        job.page_namer().extend(&mut names, &job.prompt, PAGE_TOKENS as usize);
        let pages = names.into_iter().map(|page| page.short());
        let (cached, new): (Vec<_>, Vec<_>) = pages.partition(|page| known.contains(page));
        self.pages.extend(new);
        let cached_tokens = (cached.len() as u32 * PAGE_TOKENS).min(job.cacheable_tokens() as u32);
        let id = start.id;
        let mut reports = vec![Report::Accepted, Report::Began { cached_tokens }];
        self.starts.push((start, job.clone().into_spec()));
        let running = Running::new(job, &self.card, self.script, &mut reports);
        self.jobs.extend((!running.over).then_some(((link, id), running)));
        reports
    }

    fn step(&mut self, link: u64, reports: &mut Vec<(u64, Report)>) {
        let mut jobs = self.jobs.range_mut((link, 0)..(link + 1, 0)).peekable();
        if self.steps == Some(0) || jobs.peek().is_none() {
            return;
        }
        for (&(_, id), running) in jobs {
            let mut news = Vec::new();
            running.step(&mut news);
            reports.extend(news.into_iter().map(|report| (id, report)));
        }
        self.jobs.retain(|_, running| !running.over);
        self.steps = self.steps.map(|steps| steps - 1);
    }
}

#[derive(Clone)]
struct Service(Arc<Mutex<State>>);

impl Service {
    async fn run_link(
        self,
        mut commands: Streaming<wire::LinkRequest>,
        router: mpsc::UnboundedSender<wire::LinkResponse>,
    ) {
        let (link, mut sent_pages, mut sent, mut cursor) = {
            let mut state = self.0.lock().unwrap();
            state.links += 1;
            let hello = state.hello();
            router.send(state.say(hello)).ok();
            (state.links, state.pages.len(), (state.load(), state.draining), Cursor::at_hello(&state))
        };
        let scale = PoolScale::of(&self.0.lock().unwrap().hello());
        let mut ticks = tokio::time::interval(Duration::from_millis(1));
        let mut spoke = Instant::now();
        let mut files = IncomingFiles::default();
        loop {
            let command = tokio::select! {
                command = commands.message() => match command {
                    Ok(Some(request)) => request.command,
                    _ => break,
                },
                _ = ticks.tick() => None,
            };
            let mut state = self.0.lock().unwrap();
            let mut reports = Vec::new();
            match command {
                _ if state.frozen => continue,
                _ if cursor.is_before_a_switch(&state) => break,
                Some(Command::Start(_)) if state.fragile => {
                    state.instance = rand::random();
                    break;
                }
                Some(Command::Start(_)) if state.breaks_links => break,
                Some(Command::FilePiece(piece)) => files.add(piece),
                Some(Command::Start(mut start)) => {
                    files.complete(&mut start);
                    let id = start.id;
                    reports.extend(state.start(link, start).into_iter().map(|report| (id, report)));
                }
                Some(Command::Cancel(id)) => _ = state.jobs.remove(&(link, id)),
                Some(Command::Drain(draining)) => state.draining = draining,
                Some(Command::Prefetch(prefetch)) => state.prefetches.push(prefetch.try_into().unwrap()),
                Some(Command::Admin(command)) => state.handle_admin(link, command),
                Some(Command::Register(entries)) => state.register(entries),
                Some(Command::HoldSwitch(holds)) => state.hold_switch(link, holds),
                None if state.try_switch() => break,
                None => state.step(link, &mut reports),
            }
            let admin_news = cursor.advance(link, &mut state);
            let load = state.load();
            let draining = state.draining;
            let prefetched = std::mem::take(&mut state.prefetched);
            if !reports.is_empty()
                || !prefetched.is_empty()
                || admin_news != Update::default()
                || sent != (load, draining)
                || spoke.elapsed() > HEARTBEAT
            {
                let pages = state.pages[sent_pages..]
                    .iter()
                    .map(|&page| PageEvent::Stored(Tier::Device, page))
                    .collect();
                sent_pages = state.pages.len();
                sent = (load, draining);
                spoke = Instant::now();
                let update = Update { reports, pages, load, draining, prefetched, ..admin_news };
                router.send(state.say(scale.message(update))).ok();
            }
        }
        let mut state = self.0.lock().unwrap();
        state.jobs.retain(|&(owner, _), _| owner != link);
        state.hold_switch(link, false);
    }
}

#[tonic::async_trait]
impl Worker for Service {
    type LinkStream = BoxStream<'static, Result<wire::LinkResponse, Status>>;
    type FetchTextStream = BoxStream<'static, Result<wire::FetchTextResponse, Status>>;

    async fn link(
        &self,
        request: Request<Streaming<wire::LinkRequest>>,
    ) -> Result<Response<Self::LinkStream>, Status> {
        if self.0.lock().unwrap().loading {
            self.0.lock().unwrap().refused_links += 1;
            let mut status = Status::unavailable("loading");
            let name = MetadataValue::from_bytes(self.0.lock().unwrap().card.name.as_bytes());
            status.metadata_mut().insert_bin(LOADING_MODEL_KEY, name);
            return Err(status);
        }
        if self.0.lock().unwrap().frozen {
            return Err(Status::unavailable("frozen"));
        }
        let authorization = request.metadata().get("authorization");
        self.0.lock().unwrap().authorization =
            authorization.map(|header| header.to_str().unwrap().to_owned());
        let (router, responses) = mpsc::unbounded_channel();
        tokio::spawn(self.clone().run_link(request.into_inner(), router));
        Ok(Response::new(UnboundedReceiverStream::new(responses).map(Ok).boxed()))
    }

    async fn fetch_text(
        &self,
        _: Request<wire::FetchTextRequest>,
    ) -> Result<Response<Self::FetchTextStream>, Status> {
        self.0.lock().unwrap().fetches += 1;
        let files = self.0.lock().unwrap().files.clone().unwrap_or_else(|| model::FILES.clone());
        let chunks = files.iter().flat_map(|(file, bytes)| {
            bytes
                .chunks(1000)
                .map(|chunk| Ok(wire::FetchTextResponse { file: file.clone(), chunk: chunk.into() }))
        });
        let empty_chunks = stream::unfold(self.clone(), async |service| {
            let withholds_text = service.0.lock().unwrap().withholds_text;
            withholds_text.then(|| tokio::time::sleep(HEARTBEAT))?.await;
            Some((Ok(wire::FetchTextResponse { file: "tokenizer.json".into(), chunk: Vec::new() }), service))
        });
        Ok(Response::new(empty_chunks.chain(stream::iter(chunks.collect::<Vec<_>>())).boxed()))
    }
}

pub(crate) struct FakeWorker {
    pub(crate) address: SocketAddr,
    state: Arc<Mutex<State>>,
    /// Outlives a crash, so that no other test can take the port.
    listener: std::net::TcpListener,
    process: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl FakeWorker {
    pub(crate) fn start() -> Self {
        Self::with(|_| {})
    }

    /// One that takes only the steps that it is [allowed](Self::allow).
    pub(crate) fn paused() -> Self {
        Self::with(|state| state.steps = Some(0))
    }

    pub(crate) fn with(set_up: impl FnOnce(&mut State)) -> Self {
        Self::on(std::net::TcpListener::bind("127.0.0.1:0").unwrap(), set_up)
    }

    pub(crate) fn on(listener: std::net::TcpListener, set_up: impl FnOnce(&mut State)) -> Self {
        listener.set_nonblocking(true).unwrap();
        let address = listener.local_addr().unwrap();
        let mut worker = Self { address, state: Arc::default(), listener, process: None };
        worker.restart(set_up);
        worker
    }

    /// Comes up at the same address as a new process, with nothing cached.
    pub(crate) fn restart(&mut self, set_up: impl FnOnce(&mut State)) {
        self.crash();
        let mut state = State {
            card: model::card(),
            fingerprint: "same".into(),
            pool_tokens: 1 << 20,
            cost: StepCost { per_step: 1e-4, per_token: 1e-6, ..StepCost::default() },
            instance: rand::random(),
            adapter_slots: 8,
            started_at: UNIX_EPOCH.elapsed().unwrap().as_micros() as u64,
            ..State::default()
        };
        set_up(&mut state);
        let health = state.loading.then(|| {
            let (reporter, service) = health_reporter();
            reporter.set_service_status("", ServingStatus::NotServing).now_or_never().unwrap();
            state.health = Some(reporter);
            service
        });
        self.state = Arc::new(Mutex::new(state));
        let service = WorkerServer::new(Service(self.state.clone()));
        let listener = self.listener.try_clone().unwrap();
        let (alive, crashed) = oneshot::channel();
        let serve = async move {
            let incoming = TcpIncoming::from(tokio::net::TcpListener::from_std(listener).unwrap());
            tokio::select! {
                served = Server::builder().add_service(service).add_optional_service(health).serve_with_incoming(incoming.with_nodelay(Some(true))) => served.unwrap(),
                _ = crashed => {}
            }
        };
        let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        self.process = Some((alive, std::thread::spawn(move || runtime().block_on(serve))));
    }

    pub(crate) fn crash(&mut self) {
        if let Some((alive, thread)) = self.process.take() {
            drop(alive);
            thread.join().ok();
        }
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub(crate) fn allow(&self, steps: usize) {
        self.state().steps = Some(steps);
    }

    pub(crate) fn run_freely(&self) {
        self.state().steps = None;
    }

    pub(crate) fn jobs(&self) -> usize {
        self.state().jobs.len()
    }

    pub(crate) fn last_job(&self) -> JobSpec {
        self.state().starts.last().unwrap().1.clone()
    }
}

impl Drop for FakeWorker {
    fn drop(&mut self) {
        self.crash();
    }
}
