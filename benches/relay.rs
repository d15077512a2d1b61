//! What the router costs: its CPU time for each token over 2,000 streams, the time that it adds to a
//! first token, and its CPU use when idle.
//!
//! The router runs on one thread in a child process, so that its CPU time is its own. This process
//! holds the callers and a worker that answers at once. It reads `/proc`, so it needs Linux.

use std::collections::BTreeMap;
use std::error::Error;
use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use baton_core::{
    Capacity, Drawn, Generation, JobSpec, Load, ModelCard, PageHash, Report, StepCost, Task, TokenId,
};
use baton_proto::link::wire::link_request::Command as LinkCommand;
use baton_proto::link::wire::worker_client::WorkerClient;
use baton_proto::link::wire::worker_server::{Worker, WorkerServer};
use baton_proto::link::{HEARTBEAT, Hello, PoolScale, Update, wire};
use baton_proto::v1::generate_response::Event;
use baton_proto::v1::inference_client::InferenceClient;
use baton_proto::v1::{GenerateRequest, GenerateResponse};
use baton_router::{Router, RouterConfig};
use futures::stream::{self, BoxStream, StreamExt};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, sleep};
use tokio_stream::wrappers::{ReceiverStream, UnboundedReceiverStream};
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Endpoint, Server};
use tonic::{Request, Response, Status, Streaming};

type Result<T, E = Box<dyn Error + Send + Sync>> = std::result::Result<T, E>;

/// The environment variable that tells the child process to be the router, and gives the worker's address.
const WORKER_VARIABLE: &str = "BATON_RELAY_WORKER";
const STREAMS: usize = 2000;
const CONNECTIONS: usize = 8;
const FIRST_TOKENS: usize = 500;
const MEASURED: Duration = Duration::from_secs(3);
const TOKENIZER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/text/qwen/tokenizer.json");

/// Gives each job its first token on its start and, once all the streams are open, one more each `period`.
#[derive(Clone)]
struct InstantWorker {
    period: Duration,
}

impl InstantWorker {
    async fn run(
        self,
        mut commands: Streaming<wire::LinkRequest>,
        router: mpsc::Sender<wire::LinkResponse>,
    ) -> Result<()> {
        let card = ModelCard {
            name: "instant".into(),
            revision: "one".into(),
            context_length: 1 << 20,
            vocab_size: 448,
            ..ModelCard::default()
        };
        let capacity = Capacity { page_tokens: 16, pages: 1 << 28, slots: 1 << 16, step_tokens: 1 << 16 };
        let cost = StepCost { per_step: 1e-6, per_token: 1e-9, ..StepCost::default() };
        let load = Load { cost, step_seconds: 1.0, ..Load::default() };
        let hello = Hello { card, capacity, load, ..Hello::default() };
        let scale = PoolScale::of(&hello);
        router.send(hello.into()).await?;

        let token = |id, position: &mut u32| {
            *position += 1;
            let drawn = Drawn { token: TokenId(259 + *position % 24), ..Drawn::default() };
            (id, Report::Token { choice: 0, drawn, ending: None, unmask_step: None })
        };
        let mut positions = BTreeMap::new();
        let mut steps = tokio::time::interval(self.period);
        steps.set_missed_tick_behavior(MissedTickBehavior::Skip);
        loop {
            let reports = tokio::select! {
                biased;
                request = commands.message() => match request?.and_then(|request| request.command) {
                    Some(LinkCommand::Start(wire::Start { id, .. })) => {
                        vec![(id, Report::Accepted), token(id, positions.entry(id).or_default())]
                    }
                    Some(LinkCommand::Cancel(id)) => {
                        positions.remove(&id);
                        continue;
                    }
                    Some(_) => continue,
                    None => return Ok(()),
                },
                _ = steps.tick(), if positions.len() == STREAMS => {
                    positions.iter_mut().map(|(&id, position)| token(id, position)).collect()
                }
                () = sleep(HEARTBEAT) => Vec::new(),
            };
            router.send(scale.message(Update { reports, load, ..Update::default() })).await?;
        }
    }
}

#[tonic::async_trait]
impl Worker for InstantWorker {
    type LinkStream = BoxStream<'static, Result<wire::LinkResponse, Status>>;
    type FetchTextStream = BoxStream<'static, Result<wire::FetchTextResponse, Status>>;

    async fn link(
        &self,
        request: Request<Streaming<wire::LinkRequest>>,
    ) -> Result<Response<Self::LinkStream>, Status> {
        let (router, responses) = mpsc::channel(2);
        tokio::spawn(self.clone().run(request.into_inner(), router));
        Ok(Response::new(ReceiverStream::new(responses).map(Ok).boxed()))
    }

    async fn fetch_text(
        &self,
        _: Request<wire::FetchTextRequest>,
    ) -> Result<Response<Self::FetchTextStream>, Status> {
        let file =
            wire::FetchTextResponse { file: "tokenizer.json".into(), chunk: std::fs::read(TOKENIZER)? };
        Ok(Response::new(stream::iter([Ok(file)]).boxed()))
    }
}

/// A worker in this process, and its router in a child that ends when its standard input does.
struct Pair {
    worker: String,
    router: Endpoint,
    child: Child,
}

impl Pair {
    async fn start(period: Duration) -> Result<Self> {
        let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into())?.with_nodelay(Some(true));
        let worker = incoming.local_addr()?.to_string();
        tokio::spawn(
            Server::builder().serve_with_incoming(WorkerServer::new(InstantWorker { period }), incoming),
        );
        let mut command = Command::new(std::env::current_exe()?);
        let mut child =
            command.env(WORKER_VARIABLE, &worker).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let mut lines = BufReader::new(child.stdout.take().ok_or("the router has no output")?).lines();
        let address =
            tokio::task::spawn_blocking(move || lines.next()).await?.ok_or("the router did not start")??;
        Ok(Self { worker, router: Endpoint::from_shared(format!("http://{address}"))?, child })
    }

    /// The user and system time of all the router's threads, which the kernel gives in hundredths of a second.
    fn router_cpu(&self) -> Result<Duration> {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.child.id()))?;
        let fields = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
        let ticks: u64 = fields.skip(11).take(2).map(str::parse::<u64>).sum::<Result<_, _>>()?;
        Ok(Duration::from_millis(10 * ticks))
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        self.child.wait().ok();
    }
}

async fn run_router(worker: String) -> Result<()> {
    let any_port = ([127, 0, 0, 1], 0).into();
    let mut config = RouterConfig::default();
    config.listen = any_port;
    config.http_listen = any_port;
    config.workers = vec![worker];
    let router = Router::bind(config).await?;
    let ready = router.ready();
    let address = router.address();
    tokio::spawn(router.serve(Default::default()));
    if ready.await {
        println!("{address}");
        tokio::task::spawn_blocking(|| std::io::stdin().read(&mut [0])).await??;
    }
    Ok(())
}

async fn generate(channel: &Channel) -> Result<Streaming<GenerateResponse>> {
    let request = GenerateRequest { prompt: Some("The weather in Oslo is".into()), ..Default::default() };
    Ok(InferenceClient::new(channel.clone()).generate(request).await?.into_inner())
}

async fn next_tokens(stream: &mut Streaming<GenerateResponse>) -> Result<usize> {
    loop {
        if let Some(Event::Delta(delta)) = stream.message().await?.ok_or("a stream ended")?.event {
            return Ok(delta.token_ids.len());
        }
    }
}

async fn relay(period: Duration) -> Result<()> {
    let pair = Pair::start(period).await?;
    // The tokens, and the deltas that brought them.
    let counts = Arc::new([AtomicU64::new(0), AtomicU64::new(0)]);
    let mut readers = JoinSet::<Result<()>>::new();
    for _ in 0..CONNECTIONS {
        let channel = pair.router.clone().initial_connection_window_size(1 << 30).connect().await?;
        for mut stream in
            futures::future::try_join_all((0..STREAMS / CONNECTIONS).map(|_| generate(&channel))).await?
        {
            let counts = Arc::clone(&counts);
            readers.spawn(async move {
                loop {
                    counts[0].fetch_add(next_tokens(&mut stream).await? as u64, Relaxed);
                    counts[1].fetch_add(1, Relaxed);
                }
            });
        }
    }
    sleep(Duration::from_millis(500)).await;
    let take = || counts.each_ref().map(|count| count.swap(0, Relaxed) as f64);
    take();
    let began = Instant::now();
    let cpu = pair.router_cpu()?;
    sleep(MEASURED).await;
    let [tokens, deltas] = take();
    let seconds = began.elapsed().as_secs_f64();
    let cpu = (pair.router_cpu()? - cpu).as_secs_f64();
    readers.try_join_next().transpose()?.transpose()?;
    println!(
        "{STREAMS} streams, a step every {period:?}: {:.0} tokens/s, {:.2} tokens a delta; \
         the router used {:.0}% of a core, {:.2} µs a token",
        tokens / seconds,
        tokens / deltas,
        100.0 * cpu / seconds,
        1e6 * cpu / tokens,
    );
    Ok(())
}

/// Alternates a request through the router with a start sent straight down a link.
async fn first_token_and_idle() -> Result<()> {
    let pair = Pair::start(Duration::from_secs(1)).await?;
    let channel = pair.router.connect().await?;
    let (commands, sent) = mpsc::unbounded_channel();
    let mut worker = WorkerClient::connect(format!("http://{}", pair.worker)).await?;
    let mut link = worker.link(UnboundedReceiverStream::new(sent)).await?.into_inner();
    link.message().await?;
    let task = Task::Generate(Box::new(Generation { choices: vec![Some(Vec::new())], ..Default::default() }));
    let job = JobSpec {
        prompt: vec![TokenId(9); 12],
        media: Vec::new(),
        cache_root: PageHash([0; 16]),
        adapter: None,
        priority: Default::default(),
        task,
    };

    let mut routed = Vec::new();
    let mut direct = Vec::new();
    for id in 0..FIRST_TOKENS as u64 {
        sleep(Duration::from_millis(1)).await;
        let began = Instant::now();
        let mut stream = generate(&channel).await?;
        next_tokens(&mut stream).await?;
        routed.push(began.elapsed());
        drop(stream);

        sleep(Duration::from_millis(1)).await;
        let began = Instant::now();
        commands.send(LinkCommand::Start(wire::Start::new(id, &job)).into())?;
        link.message().await?;
        direct.push(began.elapsed());
        commands.send(LinkCommand::Cancel(id).into())?;
    }
    routed.sort();
    direct.sort();
    for percentile in [50, 99] {
        let [routed, direct] = [&routed, &direct].map(|times| times[FIRST_TOKENS * percentile / 100]);
        let added = routed.saturating_sub(direct);
        println!(
            "first token, p{percentile}: {routed:.1?} through the router, {direct:.1?} without; it adds {added:.1?}"
        );
    }

    let cpu = pair.router_cpu()?;
    sleep(MEASURED).await;
    println!("idle: {:?} of CPU in {MEASURED:?}, to the nearest 10ms", pair.router_cpu()? - cpu);
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    if let Ok(worker) = std::env::var(WORKER_VARIABLE) {
        return run_router(worker).await;
    }
    first_token_and_idle().await?;
    // 200,000 tokens/s, then as many as the router and the callers can take.
    relay(Duration::from_millis(10)).await?;
    relay(Duration::from_micros(1)).await
}
