//! Keeps one stream open to each worker, and passes what it says to the fleet.

mod backoff;
mod discovery;
mod error;
mod liveness;
mod outgoing;
mod texts;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use baton_dispatch::{LinkEnd, WorkerId};
use baton_edge::LinkDialler;
use baton_proto::link::wire::link_response::Message;
use baton_proto::link::wire::worker_client::WorkerClient;
use baton_proto::link::{Hello, MAX_MESSAGE_BYTES, wire};
use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tonic::Streaming;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Channel;

use crate::fleet::{DialState, Fleet, Worker};
use backoff::Backoff;
pub(crate) use discovery::check_target;
use error::LinkError;
use liveness::{unless_silent, until_stalled};
use outgoing::Outgoing;
use texts::{ParsedText, TextCache};

/// How much later than its router a worker may begin to listen, and still count as starting with it.
const STARTING_TOGETHER: Duration = Duration::from_secs(30);
/// A link is given up after this long with no message, or with no answer to a probe.
const SILENCE: Duration = Duration::from_secs(2);
/// The HTTP/2 window of one stream. The connection's is twice this, so a link that is not being read leaves
/// room for fetching the tokenizer.
const STREAM_WINDOW: u32 = 8 << 20;

type Client = WorkerClient<InterceptedService<Channel, LinkDialler>>;

/// Links to every worker that `targets` name, now or later. Dropping the future closes the links.
pub(crate) async fn keep_all_linked(targets: Vec<String>, security: LinkDialler, fleet: Fleet) {
    let texts = Arc::new(TextCache::default());
    let stopped = CancellationToken::new();
    let _stop = stopped.clone().drop_guard();
    let expected_until = Instant::now() + STARTING_TOGETHER;
    let discovered = |addresses| fleet.discovered(addresses);
    discovery::discover(targets, discovered, |address, unlisted| {
        let dialler = Dialler {
            address,
            security: security.clone(),
            fleet: fleet.clone(),
            texts: Arc::clone(&texts),
            expected_until,
        };
        let stopped = stopped.clone();
        tokio::spawn(async move {
            // Checking `stopped` first keeps a worker that exits along with the router from being logged as
            // lost.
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
    texts: Arc<TextCache>,
    /// Until this time, a worker that has never answered is assumed to be starting.
    expected_until: Instant,
}

/// A link on which the worker's hello has arrived.
struct Link {
    worker: WorkerId,
    connection: Channel,
    updates: Streaming<wire::LinkResponse>,
}

impl Dialler {
    /// Dials the worker again whenever its link ends, until `unlisted` is cancelled. An open link is kept
    /// even then, since a pod loses its DNS record before it has handed off its work.
    async fn keep_linked(self, unlisted: CancellationToken) {
        let address = self.address;
        let mut backoff = Backoff::default();
        let mut last_failure = None;
        let mut was_linked = false;
        let mut reported = Some(DialState::Untried);
        self.fleet.dialling(address, reported.clone()).await;
        while !unlisted.is_cancelled() {
            let connection = unless_silent(connect(address, &self.security)).await;
            let link = match &connection {
                Ok(connection) => self.link(connection.clone()).await,
                Err(failure) => Err(failure.clone()),
            };
            let failure = match link {
                Ok(link) => {
                    backoff = Backoff::default();
                    was_linked = true;
                    reported = Some(DialState::Down);
                    self.serve(link).await
                }
                Err(failure) => {
                    if last_failure.as_ref() != Some(&failure) {
                        self.log_failed_dial(&failure);
                    }
                    failure
                }
            };
            // Only a worker that is loading is waited for on its connection. Any other connection closes now.
            let loading = connection.ok().filter(|_| matches!(failure, LinkError::Loading(_)));
            let state = self.state_after(&failure, was_linked);
            if state != reported {
                self.fleet.dialling(address, state.clone()).await;
                reported = state;
            }
            match loading {
                Some(connection) => unlisted.run_until_cancelled(backoff.wait_for_load(connection)).await,
                None => unlisted.run_until_cancelled(backoff.wait_after(&failure)).await,
            };
            last_failure = Some(failure);
        }
        self.fleet.dialling(address, None).await;
    }

    fn log_failed_dial(&self, failure: &LinkError) {
        let address = self.address;
        match failure {
            LinkError::Unreachable(_) | LinkError::Loading(_) => {
                tracing::info!("waiting for a worker at {address}: {failure}");
            }
            _ => tracing::warn!("cannot use the worker at {address}: {failure}"),
        }
    }

    fn state_after(&self, failure: &LinkError, was_linked: bool) -> Option<DialState> {
        match failure {
            LinkError::Duplicate => None,
            LinkError::Loading(name) => Some(DialState::Loading(name.clone())),
            _ if !was_linked && Instant::now() < self.expected_until => Some(DialState::Expected),
            _ => Some(DialState::Down),
        }
    }

    /// Opens the link's stream, reads the worker's hello, and adds the worker to the fleet.
    async fn link(&self, connection: Channel) -> Result<Link, LinkError> {
        let mut client = WorkerClient::with_interceptor(connection.clone(), self.security.clone())
            .max_decoding_message_size(MAX_MESSAGE_BYTES);
        let (commands, outgoing) = mpsc::unbounded_channel();
        let mut updates = unless_silent(client.link(Outgoing::new(outgoing))).await?.into_inner();
        let Message::Hello(hello) = next(&mut updates).await? else {
            return Err(LinkError::Unusable("its first message is not a hello".into()));
        };
        let hello = Hello::try_from(hello)?;
        let ParsedText { text, image_preprocessor } = self.texts.get(&mut client, &hello.card).await?;
        let worker = Worker::new(self.address, hello, text, commands);
        let linked = self.fleet.linked(worker.with_image_preprocessor(image_preprocessor)).await;
        Ok(Link { worker: linked.ok_or(LinkError::Duplicate)?, connection, updates })
    }

    /// Relays a link's updates to the fleet until the link breaks, and returns why it did.
    async fn serve(&self, Link { worker, connection, updates }: Link) -> LinkError {
        let mut is_draining = false;
        let failure = tokio::select! {
            Err(failure) = self.relay(worker, updates, &mut is_draining) => failure,
            failure = until_stalled(connection) => failure,
        };
        let end =
            if matches!(failure, LinkError::Unreachable(_)) { LinkEnd::Closed } else { LinkEnd::GivenUp };
        self.fleet.unlinked(worker, end).await;
        // A draining worker closes its link when it stops, and when it has switched its weights.
        if is_draining && end == LinkEnd::Closed {
            tracing::info!("the draining worker at {} has ended its link", self.address);
        } else {
            tracing::warn!("lost the worker at {}: {failure}", self.address);
        }
        failure
    }

    async fn relay(
        &self,
        worker: WorkerId,
        mut updates: Streaming<wire::LinkResponse>,
        is_draining: &mut bool,
    ) -> Result<Infallible, LinkError> {
        loop {
            match next(&mut updates).await? {
                Message::Update(update) => {
                    *is_draining = update.draining;
                    self.fleet.updated(worker, update.try_into()?).await;
                }
                Message::Hello(_) => return Err(LinkError::Unusable("it sent a second hello".into())),
            }
        }
    }
}

async fn connect(address: SocketAddr, security: &LinkDialler) -> Result<Channel, LinkError> {
    let endpoint = security
        .endpoint(address)
        .map_err(|error| LinkError::Unusable(error.to_string()))?
        .tcp_nodelay(true)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(2 * STREAM_WINDOW);
    endpoint.connect().await.map_err(|error| LinkError::caused_by(&error))
}

/// The next message of a kind that this release knows.
async fn next(incoming: &mut Streaming<wire::LinkResponse>) -> Result<Message, LinkError> {
    loop {
        let response = unless_silent(incoming.message()).await?;
        let response = response.ok_or_else(|| LinkError::Unreachable("it closed the link".into()))?;
        if let Some(message) = response.message {
            return Ok(message);
        }
    }
}
