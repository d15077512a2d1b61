//! Keeps one stream open to each worker, and passes what it says to the fleet.

mod discovery;
mod liveness;
mod outgoing;
mod texts;

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use baton_dispatch::{LinkEnd, WorkerId};
use baton_edge::LinkDialler;
use baton_proto::link::wire::link_response::Message;
use baton_proto::link::wire::worker_client::WorkerClient;
use baton_proto::link::{Hello, LOADING_MODEL_KEY, MAX_MESSAGE_BYTES, wire};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Channel;
use tonic::{Code, Status, Streaming};

use crate::fleet::{DialState, Fleet, Worker};
pub(crate) use discovery::check_target;
use liveness::{SILENCE, unless_silent, until_stalled};
use outgoing::Outgoing;
use texts::{Parsed, Texts};

/// How much later than its router a worker may begin to listen, and still count as starting with it.
const STARTING_TOGETHER: Duration = Duration::from_secs(30);
/// The pause before the next dial doubles from the first of these to the second.
const REDIAL: (Duration, Duration) = (Duration::from_millis(10), Duration::from_millis(200));
/// The pause where the same would happen again.
const REDIAL_IN_VAIN: Duration = Duration::from_secs(2);
/// An unread link must leave room on its connection for the text files.
const STREAM_WINDOW: u32 = 8 << 20;

type Client = WorkerClient<InterceptedService<Channel, LinkDialler>>;

/// Why there is no link.
#[derive(Debug, PartialEq, thiserror::Error)]
enum Broken {
    #[error("{0}")]
    Unreachable(String),
    #[error("it was silent for {SILENCE:?}")]
    Silent,
    #[error("its link carried no round trip for {SILENCE:?}")]
    Stalled,
    #[error("it is still loading {0}")]
    Loading(String),
    #[error("{0}")]
    Unusable(String),
    #[error("it is linked under another address already")]
    Duplicate,
}

impl Broken {
    fn caused_by(mut error: &(dyn std::error::Error + 'static)) -> Self {
        while let Some(source) = error.source() {
            error = source;
        }
        match error.downcast_ref::<io::Error>().map(io::Error::kind) {
            // How rustls reports a certificate or a handshake that is wrong.
            Some(io::ErrorKind::InvalidData) => Self::Unusable(format!("TLS failed: {error}")),
            _ => Self::Unreachable(error.to_string()),
        }
    }
}

impl From<Status> for Broken {
    fn from(status: Status) -> Self {
        if let Some(name) = status.metadata().get_bin(LOADING_MODEL_KEY).and_then(|name| name.to_bytes().ok())
        {
            return Self::Loading(String::from_utf8_lossy(&name).into());
        }
        match (std::error::Error::source(&status), status.code()) {
            (Some(source), _) => Self::caused_by(source),
            (None, Code::Unimplemented) => Self::Unusable("what listens there is not a Baton worker".into()),
            (None, Code::Unauthenticated) => Self::Unusable(status.message().into()),
            (None, _) => Self::Unreachable(status.message().into()),
        }
    }
}

impl From<baton_core::Error> for Broken {
    fn from(error: baton_core::Error) -> Self {
        Self::Unusable(error.message)
    }
}

/// Links to every worker that `targets` name, now or later. Dropping it closes the links.
pub(crate) async fn keep_all_linked(targets: Vec<String>, security: LinkDialler, fleet: Fleet) {
    let texts = Arc::new(Texts::default());
    let stopped = CancellationToken::new();
    let _stop = stopped.clone().drop_guard();
    let expected_until = Instant::now() + STARTING_TOGETHER;
    let discovered = |addresses| fleet.discovered(addresses);
    discovery::discover(targets, discovered, |address, unlisted| {
        let (security, fleet, texts) = (security.clone(), fleet.clone(), Arc::clone(&texts));
        let dialler = Dialler { address, security, fleet, texts, expected_until };
        let stopped = stopped.clone();
        tokio::spawn(async move {
            // A worker that exits as the router stops is no loss to report.
            tokio::select! {
                biased;
                () = stopped.cancelled() => {}
                () = dialler.keep_linked(unlisted) => {}
            }
        });
    })
    .await;
}

struct Dialler {
    address: SocketAddr,
    security: LinkDialler,
    fleet: Fleet,
    texts: Arc<Texts>,
    /// Until then, a worker that has never answered is taken to be starting.
    expected_until: Instant,
}

/// A link on which the hello has come.
struct Link {
    worker: WorkerId,
    connection: Channel,
    updates: Streaming<wire::LinkResponse>,
}

impl Dialler {
    /// A link outlives its DNS record, as a pod loses that before it has handed its work off.
    async fn keep_linked(self, unlisted: CancellationToken) {
        let address = self.address;
        let (mut pause, mut last, mut was_linked) = (REDIAL.0, None, false);
        let mut reported = Some(DialState::Untried);
        self.fleet.dialling(address, reported.clone()).await;
        while !unlisted.is_cancelled() {
            let broken = match self.link().await {
                Ok(link) => {
                    let broken = self.serve(link).await;
                    (pause, was_linked, reported) = (REDIAL.0, true, Some(DialState::Down));
                    broken
                }
                Err(broken) if last.as_ref() == Some(&broken) => broken,
                Err(broken @ (Broken::Unreachable(_) | Broken::Loading(_))) => {
                    tracing::info!("waiting for a worker at {address}: {broken}");
                    broken
                }
                Err(broken) => {
                    tracing::warn!("cannot use the worker at {address}: {broken}");
                    broken
                }
            };
            let state = self.state_after(&broken, was_linked);
            if state != reported {
                self.fleet.dialling(address, state.clone()).await;
                reported = state;
            }
            let in_vain = matches!(broken, Broken::Unusable(_) | Broken::Duplicate);
            unlisted.run_until_cancelled(sleep(if in_vain { REDIAL_IN_VAIN } else { pause })).await;
            (pause, last) = (REDIAL.1.min(2 * pause), Some(broken));
        }
        self.fleet.dialling(address, None).await;
    }

    fn state_after(&self, broken: &Broken, was_linked: bool) -> Option<DialState> {
        match broken {
            Broken::Duplicate => None,
            Broken::Loading(name) => Some(DialState::Loading(name.clone())),
            _ if !was_linked && Instant::now() < self.expected_until => Some(DialState::Expected),
            _ => Some(DialState::Down),
        }
    }

    async fn link(&self) -> Result<Link, Broken> {
        let connection = unless_silent(connect(self.address, &self.security)).await?;
        let mut client = WorkerClient::with_interceptor(connection.clone(), self.security.clone())
            .max_decoding_message_size(MAX_MESSAGE_BYTES);
        let (commands, outgoing) = mpsc::unbounded_channel();
        let mut updates = unless_silent(client.link(Outgoing::new(outgoing))).await?.into_inner();
        let Message::Hello(hello) = next(&mut updates).await? else {
            return Err(Broken::Unusable("its first message is not a hello".into()));
        };
        let hello = Hello::try_from(hello)?;
        let Parsed { text, image_preprocessor } = self.texts.get(&mut client, &hello.card).await?;
        let worker = Worker::new(self.address, hello, text, commands);
        let linked = self.fleet.linked(worker.with_image_preprocessor(image_preprocessor)).await;
        Ok(Link { worker: linked.ok_or(Broken::Duplicate)?, connection, updates })
    }

    /// Keeps the fleet told of a link until it breaks, and says why it did.
    async fn serve(&self, Link { worker, connection, updates }: Link) -> Broken {
        let mut is_draining = false;
        let broken = tokio::select! {
            Err(broken) = self.relay(worker, updates, &mut is_draining) => broken,
            broken = until_stalled(connection) => broken,
        };
        let end = if matches!(broken, Broken::Unreachable(_)) { LinkEnd::Closed } else { LinkEnd::GivenUp };
        self.fleet.unlinked(worker, end).await;
        // That is how a worker stops, and how it ends a switch.
        if is_draining && end == LinkEnd::Closed {
            tracing::info!("the draining worker at {} has ended its link", self.address);
        } else {
            tracing::warn!("lost the worker at {}: {broken}", self.address);
        }
        broken
    }

    async fn relay(
        &self,
        worker: WorkerId,
        mut updates: Streaming<wire::LinkResponse>,
        is_draining: &mut bool,
    ) -> Result<Infallible, Broken> {
        loop {
            match next(&mut updates).await? {
                Message::Update(update) => {
                    *is_draining = update.draining;
                    self.fleet.updated(worker, update.try_into()?).await;
                }
                Message::Hello(_) => return Err(Broken::Unusable("it sent a second hello".into())),
            }
        }
    }
}

async fn connect(address: SocketAddr, security: &LinkDialler) -> Result<Channel, Broken> {
    let endpoint = security
        .endpoint(address)
        .map_err(|error| Broken::Unusable(error.to_string()))?
        .tcp_nodelay(true)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(2 * STREAM_WINDOW);
    endpoint.connect().await.map_err(|error| Broken::caused_by(&error))
}

/// The next message of a kind that this release knows.
async fn next(incoming: &mut Streaming<wire::LinkResponse>) -> Result<Message, Broken> {
    loop {
        let response = unless_silent(incoming.message()).await?;
        let response = response.ok_or_else(|| Broken::Unreachable("it closed the link".into()))?;
        if let Some(message) = response.message {
            return Ok(message);
        }
    }
}
