//! A reply's body, whose memory can be freed even while its caller is not reading.

use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker, ready};

use axum::body::{Body, Bytes, HttpBody};
use baton_core::Error;
use http_body::{Frame, SizeHint};
use tokio::task::AbortHandle;

use super::{Account, Charge};
use crate::limits::PIECE_BYTES;
use crate::protocol::Protocol;

type Polled = Poll<Option<Result<Frame<Bytes>, axum::Error>>>;

pub(super) struct ReplyBody {
    /// The rest of the reply. It is taken and dropped when the request is aborted.
    unsent: Arc<Mutex<Option<Unsent>>>,
    /// The task that takes `unsent` on an abort. A task is needed since the server does not poll a body whose
    /// caller is not reading.
    watcher: AbortHandle,
    account: Account,
    protocol: Protocol,
    /// Whether the bytes sent so far end with a whole gRPC message or server-sent event, so that an error may
    /// follow.
    is_between_messages: bool,
    /// Set once the caller has been given the error of an abort.
    is_over: bool,
}

struct Unsent {
    body: Body,
    /// What is left of a large frame.
    rest: Bytes,
    /// The charge for the buffer that frames are encoded in, which stays as large as the largest frame.
    buffer: Charge,
    /// Wakes the task that last polled the body.
    waker: Waker,
}

fn lock(unsent: &Mutex<Option<Unsent>>) -> MutexGuard<'_, Option<Unsent>> {
    unsent.lock().unwrap_or_else(PoisonError::into_inner)
}

impl ReplyBody {
    pub(super) fn new(body: Body, protocol: Protocol, account: &Account) -> Self {
        let unsent =
            Unsent { body, rest: Bytes::new(), buffer: account.charge(0), waker: Waker::noop().clone() };
        let unsent = Arc::new(Mutex::new(Some(unsent)));
        let aborted = account.aborted();
        let watched = Arc::downgrade(&unsent);
        let watcher = tokio::spawn(async move {
            aborted.await;
            if let Some(taken) = watched.upgrade().and_then(|unsent| lock(&unsent).take()) {
                taken.waker.wake();
            }
        });
        let is_between_messages = matches!(protocol, Protocol::Grpc);
        let watcher = watcher.abort_handle();
        let account = account.clone();
        Self { unsent, watcher, account, protocol, is_between_messages, is_over: false }
    }

    /// Tells the caller why the reply stops. In the middle of a message there is no way to, so the reply is
    /// broken off.
    fn interrupt(&mut self, error: Error) -> Polled {
        if std::mem::replace(&mut self.is_over, true) {
            return Poll::Ready(None);
        }
        Poll::Ready(Some(match (self.protocol, self.is_between_messages) {
            (Protocol::Grpc, true) => Ok(Frame::trailers(crate::protocol::grpc::trailers(error))),
            (Protocol::Http(http_api), true) => {
                Ok(Frame::data(crate::protocol::http::last_event(http_api, error).into()))
            }
            // gRPC's clients read this as RESOURCE_EXHAUSTED.
            (Protocol::Grpc, false) => Err(axum::Error::new(h2::Error::from(h2::Reason::ENHANCE_YOUR_CALM))),
            (Protocol::Http(_), false) => Err(axum::Error::new(error)),
        }))
    }
}

impl Unsent {
    fn poll_piece(&mut self, cx: &mut Context) -> Polled {
        self.waker.clone_from(cx.waker());
        if self.rest.is_empty() {
            let Some(frame) = ready!(Pin::new(&mut self.body).poll_frame(cx)?) else {
                return Poll::Ready(None);
            };
            let bytes = frame.data_ref().map_or(0, Bytes::len);
            self.buffer.raise_to(bytes);
            // A stream's frames are a little larger than one piece. They are left whole, so that an error can
            // follow any of them.
            if bytes <= 2 * PIECE_BYTES {
                return Poll::Ready(Some(Ok(frame)));
            }
            self.rest = frame.into_data().unwrap_or_default();
        }
        // The server gets a copy, as a slice would keep all of the frame from being freed.
        let piece = self.rest.split_to(PIECE_BYTES.min(self.rest.len()));
        Poll::Ready(Some(Ok(Frame::data(Bytes::copy_from_slice(&piece)))))
    }
}

impl HttpBody for ReplyBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> Polled {
        self.account.set_unread(false);
        let (polled, is_frame_whole) = match lock(&self.unsent).as_mut() {
            Some(unsent) => (unsent.poll_piece(cx), unsent.rest.is_empty()),
            None => (Poll::Pending, false),
        };
        if let Some(error) = self.account.abort_error().cloned() {
            return self.interrupt(error);
        }
        if let Poll::Ready(Some(Ok(frame))) = &polled {
            self.is_between_messages = match self.protocol {
                Protocol::Grpc => is_frame_whole,
                Protocol::Http(_) => frame.data_ref().is_some_and(|data| data.ends_with(b"\n\n")),
            };
            self.account.set_unread(true);
        }
        polled
    }

    fn is_end_stream(&self) -> bool {
        lock(&self.unsent)
            .as_ref()
            .is_some_and(|unsent| unsent.rest.is_empty() && unsent.body.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        let exact = |unsent: &Unsent| Some(unsent.body.size_hint().exact()? + unsent.rest.len() as u64);
        lock(&self.unsent).as_ref().and_then(exact).map_or_else(SizeHint::new, SizeHint::with_exact)
    }
}

impl Drop for ReplyBody {
    fn drop(&mut self) {
        self.watcher.abort();
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use baton_core::Reason;
    use futures::{StreamExt, stream};
    use http_body_util::BodyExt;
    use tokio::sync::oneshot;

    use super::*;
    use crate::memory::Budget;
    use crate::protocol::http::HttpApi;

    #[tokio::test]
    async fn an_abort_drops_a_body_that_is_not_polled_and_ends_it_as_its_protocol_allows() {
        let large = "x".repeat(3 * PIECE_BYTES);
        for (protocol, frame, ending) in [
            (Protocol::Grpc, "a message", "grpc-status"),
            (Protocol::Grpc, large.as_str(), "ENHANCE_YOUR_CALM"),
            (Protocol::Http(HttpApi::OpenAi), "data: {}\n\n", "slow_caller"),
            (Protocol::Http(HttpApi::OpenAi), "{\"choices\": [", "Err("),
        ] {
            let account = Budget::new(1 << 20, Default::default()).open();
            let (kept_by_body, body_dropped) = oneshot::channel::<()>();
            let frames = stream::iter([frame.to_owned()]).chain(stream::pending()).map(move |frame| {
                let _kept = &kept_by_body;
                Ok::<_, Infallible>(frame)
            });
            let mut download = ReplyBody::new(Body::from_stream(frames), protocol, &account);
            let first = download.frame().await.unwrap().unwrap().into_data().unwrap();
            assert_eq!(first.len(), frame.len().min(PIECE_BYTES));

            account.abort(Error::new(Reason::SlowCaller, "read on"));
            body_dropped.await.unwrap_err();
            let last = format!("{:?}", download.frame().await.unwrap());
            assert!(last.contains(ending), "{last}");
            assert!(download.frame().await.is_none());
        }
    }
}
