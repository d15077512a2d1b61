//! Session: many generations on one stream. The session is a task, and so is each of its generations.

use std::collections::HashMap;
use std::pin::pin;

use baton_core::{Error, Reason, Result};
use baton_proto::v1;
use baton_proto::v1::generate_response::Event;
use baton_proto::v1::session_request::Action;
use baton_proto::v1::session_response::Outcome;
use futures::{Stream, StreamExt};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::{Status, Streaming};

use crate::api::{Api, Call, GenerationStream, cancelling, event_bytes};
use crate::error_summary::ErrorSummary;
use crate::fleet::stopping;
use crate::limits::{NAME_BYTES, SESSION_GENERATIONS};
use crate::memory::{Account, Charge, STALLED_AFTER};
use crate::protocol::grpc::{self, session_error, status};

/// The most responses that wait for the caller. Further tokens wait in each generation's own backlog.
const WAITING_RESPONSES: usize = 64;
/// How much HTTP/2 buffers of a stream that is not being read.
const STREAM_WINDOW_BYTES: usize = 1 << 20;

pub(super) fn open(
    api: Api,
    call: Call,
    requests: Streaming<v1::SessionRequest>,
    shutdown: CancellationToken,
) -> impl Stream<Item = Result<v1::SessionResponse, Status>> {
    let (sender, receiver) = mpsc::channel(WAITING_RESPONSES);
    let responses = Responses { sender, account: call.account.clone() };
    let session = Session {
        api,
        call: call.clone(),
        shutdown,
        responses: responses.clone(),
        cancels: HashMap::new(),
        generations: JoinSet::new(),
    };
    tokio::spawn(async move {
        let ending = tokio::select! {
            () = responses.sender.closed() => return,
            ending = call.within_deadline(async { Ok(session.run(requests).await) }) => ending,
        };
        if let Err(status) = ending.map_err(status).flatten() {
            responses.queue(Err(status), 0).await;
        }
    });
    ReceiverStream::new(receiver).map(|queued| queued.response)
}

#[derive(Clone)]
struct Responses {
    sender: mpsc::Sender<Queued>,
    /// The session's account. Each generation has another, so that it can be aborted alone.
    account: Account,
}

struct Queued {
    response: Result<v1::SessionResponse, Status>,
    _charge: Charge,
}

impl Responses {
    async fn send(&self, id: String, event: Result<Event>) {
        let bytes = event.as_ref().map_or(0, event_bytes);
        let outcome = match event {
            Ok(event) => Outcome::Response(v1::GenerateResponse { event: Some(event) }),
            Err(error) => Outcome::Error(session_error(error)),
        };
        self.queue(Ok(v1::SessionResponse { id, outcome: Some(outcome) }), bytes).await;
    }

    /// Sends a generation's last event from the session's own task. That task reads no requests while it
    /// waits for room, so a long wait is charged for the requests that pile up.
    async fn send_last(&self, id: String, event: Result<Event>) {
        let mut sending = pin!(self.send(id, event));
        // The channel of a busy session is often full for a moment.
        if timeout(STALLED_AFTER, &mut sending).await.is_err() {
            let _unread_requests = self.account.charge(STREAM_WINDOW_BYTES);
            sending.await;
        }
    }

    /// Waits for room, and queues a response. If the caller has gone, the response is dropped, as the session
    /// soon is.
    async fn queue(&self, response: Result<v1::SessionResponse, Status>, bytes: usize) {
        if let Ok(room) = self.sender.reserve().await {
            room.send(Queued { response, _charge: self.account.charge(bytes) });
        }
    }
}

/// Dropping a session cancels its generations.
struct Session {
    api: Api,
    call: Call,
    shutdown: CancellationToken,
    responses: Responses,
    /// The token that cancels each running generation, by the generation's id.
    cancels: HashMap<String, CancellationToken>,
    /// Each task returns its generation's id and last event. The session sends that event only after freeing
    /// the id, so the caller may reuse the id at once.
    generations: JoinSet<(String, Result<Event>)>,
}

impl Session {
    /// Runs until no generation is running and no new one can arrive.
    async fn run(mut self, mut requests: Streaming<v1::SessionRequest>) -> Result<(), Status> {
        let mut listening = true;
        while listening || !self.generations.is_empty() {
            tokio::select! {
                request = requests.message(), if listening => match request.inspect_err(|status| self.report_unreadable(status))? {
                    Some(request) => self.handle_request(request).await?,
                    None => listening = false,
                },
                Some(ended) = self.generations.join_next() => {
                    let (id, last) = ended.map_err(|_| Status::internal("the router failed to run a generation"))?;
                    self.cancels.remove(&id);
                    self.responses.send_last(id, last).await;
                    if self.generations.is_empty() {
                        self.call.account.set_input_due(Some(Instant::now() + STALLED_AFTER));
                        self.call.account.set_served(false);
                    }
                }
                () = self.shutdown.cancelled(), if self.generations.is_empty() => return Err(status(stopping())),
            }
        }
        Ok(())
    }

    async fn handle_request(&mut self, request: v1::SessionRequest) -> Result<(), Status> {
        let v1::SessionRequest { id, action } = request;
        let log = self.call.log.for_session_message();
        let report = |error: &Error| log.report_refusal(&ErrorSummary::of(error));
        NAME_BYTES.check("id", id.len()).inspect_err(report).map_err(status)?;
        let handled = match action {
            Some(Action::Generate(request)) => {
                log.set_request_id(&request.request_id);
                self.start(&id, request)
            }
            Some(Action::Cancel(cancel)) => {
                // An unknown id is no error: its generation may have ended while the cancel was on its way.
                if cancel && let Some(token) = self.cancels.get(&id) {
                    token.cancel();
                }
                Ok(())
            }
            None => Err(Error::invalid("the request has no action; set generate or cancel")),
        };
        if let Err(error) = handled {
            report(&error);
            self.responses.send_last(id, Err(error)).await;
        }
        Ok(())
    }

    /// Reports a message that tonic has turned down. A status with a source is a broken connection instead.
    fn report_unreadable(&self, status: &Status) {
        if std::error::Error::source(status).is_none()
            && let Some(error) = grpc::summary(status)
        {
            self.call.log.for_session_message().report_refusal(&error);
        }
    }

    fn start(&mut self, id: &str, request: v1::GenerateRequest) -> Result<()> {
        if self.cancels.contains_key(id) {
            let message =
                format!("id is {id:?}, which a running generation has; that one goes on, so choose another");
            return Err(Error::invalid(message));
        }
        if self.shutdown.is_cancelled() {
            return Err(stopping());
        }
        if self.cancels.len() >= SESSION_GENERATIONS {
            let message =
                format!("the session runs {SESSION_GENERATIONS} generations, the limit; wait for one to end");
            return Err(Error::new(Reason::Overloaded, message));
        }
        let id = id.to_owned();
        let cancel = CancellationToken::new();
        self.cancels.insert(id.clone(), cancel.clone());
        self.call.account.set_served(true);
        let call = self.call.for_session_generation();
        let api = self.api.clone();
        let responses = self.responses.clone();
        self.generations.spawn(async move {
            let running = async {
                let events = api.generate_unless(&call, request, &cancel).await?;
                relay(events, &call.account, &id, &responses, &cancel).await
            };
            let last = call.account.unless_aborted(running).await.flatten();
            (id, last)
        });
        Ok(())
    }
}

/// Sends every event but the Summary, which it returns.
async fn relay(
    mut events: GenerationStream,
    account: &Account,
    id: &str,
    responses: &Responses,
    cancel: &CancellationToken,
) -> Result<Event> {
    let canceller = events.canceller();
    let relaying = async {
        loop {
            match events.next().await.ok_or_else(stopping)?? {
                summary @ Event::Summary(_) => return Ok(summary),
                event => {
                    account.set_unread(true);
                    responses.send(id.to_owned(), Ok(event)).await;
                    account.set_unread(false);
                }
            }
        }
    };
    // The cancel must get through while a send waits for the caller.
    cancelling(Some(cancel), canceller, relaying).await
}

#[cfg(test)]
mod tests {
    use prometheus_client::metrics::gauge::Gauge;

    use super::*;
    use crate::memory::Budget;

    #[tokio::test(start_paused = true)]
    async fn unread_requests_are_charged_only_once_the_session_has_stalled() {
        let held = Gauge::<i64>::default();
        let (sender, mut receiver) = mpsc::channel(1);
        let responses = Responses { sender, account: Budget::new(16 << 20, held.clone()).open() };
        let before = held.get();
        responses.send_last("a".into(), Err(stopping())).await;
        let mut sending = pin!(responses.send_last("b".into(), Err(stopping())));
        timeout(STALLED_AFTER / 2, &mut sending).await.unwrap_err();
        assert_eq!(held.get(), before);
        timeout(STALLED_AFTER, &mut sending).await.unwrap_err();
        assert_eq!(held.get(), before + STREAM_WINDOW_BYTES as i64);
        receiver.recv().await.unwrap();
        sending.await;
        assert_eq!(held.get(), before);
    }
}
