//! A request's body. It is charged as soon as its length is announced, and must keep arriving.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::http::request::Parts;
use baton_core::{Error, Reason};
use http_body::{Frame, SizeHint};
use tokio::time::{Instant, Sleep, sleep};

use super::{Account, Charge, STALLED_AFTER};
use crate::protocol::Protocol;

/// How long an unfinished request may send nothing.
const SILENCE: Duration = Duration::from_secs(30);
/// A slower body counts as stalled, and so is among the first to be aborted.
const MIN_BYTES_PER_SECOND: f64 = 65_536.0;
/// A larger message takes over a millisecond to decode.
const QUICK_TO_DECODE_BYTES: usize = 1 << 20;

/// `None` is the end of the body.
type NextFrame = Option<Result<Frame<Bytes>, axum::Error>>;

pub(super) struct RequestBody {
    body: Body,
    account: Account,
    /// The charge for the buffer of whoever reads the body. That buffer grows to a message's announced
    /// length, and never shrinks.
    buffer: Charge,
    /// The size above which the reader refuses a message.
    max_bytes: usize,
    framing: Framing,
    /// When the request counts as stalled, unless more of its body arrives.
    due: Instant,
    /// A timer that runs while the body is unfinished and nothing arrives.
    silence: Option<Pin<Box<Sleep>>>,
    /// The last frame of a large message, held back until the next poll. The reader decodes the message as
    /// soon as it has this frame.
    delayed: Option<NextFrame>,
    /// Set together with `delayed`, to warn that the next poll will block. `meter` clears it.
    decodes_next: Arc<AtomicBool>,
}

enum Framing {
    Http {
        received: usize,
    },
    /// `is_stream` is set for a call that may be silent between its messages.
    Grpc {
        messages: GrpcMessages,
        is_stream: bool,
    },
}

impl RequestBody {
    pub(super) fn new(
        body: Body,
        head: &Parts,
        protocol: Protocol,
        max_bytes: usize,
        account: &Account,
    ) -> Self {
        let framing = match protocol {
            Protocol::Http(_) => Framing::Http { received: 0 },
            Protocol::Grpc => {
                let is_stream = crate::protocol::grpc::takes_a_stream(head.uri.path());
                Framing::Grpc { messages: GrpcMessages::default(), is_stream }
            }
        };
        let upload = Self {
            body,
            account: account.clone(),
            buffer: account.charge(0),
            max_bytes,
            framing,
            due: Instant::now() + STALLED_AFTER,
            silence: None,
            delayed: None,
            decodes_next: Arc::default(),
        };
        account.set_input_due(Some(upload.due));
        upload.expect(upload.body.size_hint().lower() as usize);
        upload
    }

    pub(super) fn decodes_next(&self) -> Arc<AtomicBool> {
        Arc::clone(&self.decodes_next)
    }

    /// Charges for a message of this announced size. One over the limit costs nothing, since the reader
    /// refuses it at once.
    fn expect(&self, message_bytes: usize) {
        if message_bytes <= self.max_bytes {
            self.buffer.raise_to(message_bytes);
        }
    }

    fn receive(&mut self, data: &[u8]) {
        // Each byte pushes `due` back, but never more than `STALLED_AFTER` ahead, so a fast start does not
        // excuse a later trickle.
        let now = Instant::now();
        let earned = Duration::from_secs_f64(data.len() as f64 / MIN_BYTES_PER_SECOND);
        self.due = (self.due.max(now) + earned).min(now + STALLED_AFTER);
        self.account.set_input_due(Some(self.due));
        let message_bytes = match &mut self.framing {
            Framing::Http { received } => {
                *received += data.len();
                *received
            }
            Framing::Grpc { messages, .. } => messages.read(data),
        };
        self.expect(message_bytes);
    }

    /// Whether `frame` ends a large message that is its call's only one.
    fn ends_large_message(&self, frame: &NextFrame) -> bool {
        let is_end = match &self.framing {
            Framing::Http { .. } => frame.is_none(),
            Framing::Grpc { messages, is_stream } => !is_stream && !messages.is_inside_one(),
        };
        is_end && self.buffer.bytes() > QUICK_TO_DECODE_BYTES
    }

    fn may_be_silent(&self) -> bool {
        matches!(&self.framing, Framing::Grpc { messages, is_stream: true } if !messages.is_inside_one())
    }
}

impl HttpBody for RequestBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<NextFrame> {
        if self.account.abort_error().is_some() {
            // The reader is about to be dropped.
            return Poll::Pending;
        }
        if let Some(frame) = self.delayed.take() {
            return Poll::Ready(frame);
        }
        if let Poll::Ready(frame) = Pin::new(&mut self.body).poll_frame(cx) {
            self.silence = None;
            if let Some(data) = frame.as_ref().and_then(|frame| frame.as_ref().ok()?.data_ref()) {
                self.receive(data);
            }
            if !self.ends_large_message(&frame) {
                return Poll::Ready(frame);
            }
            self.delayed = Some(frame);
            self.decodes_next.store(true, Relaxed);
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        if !self.may_be_silent() {
            ready!(self.silence.get_or_insert_with(|| Box::pin(sleep(SILENCE))).as_mut().poll(cx));
            let message =
                format!("the request is unfinished, and none of it came for {SILENCE:?}; send it again");
            self.account.abort(Error::new(Reason::SlowCaller, message));
        }
        Poll::Pending
    }

    fn is_end_stream(&self) -> bool {
        self.delayed.is_none() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// The reader drops the body when it reaches the end. From then on, the request cannot stall for lack of
/// input.
impl Drop for RequestBody {
    fn drop(&mut self) {
        self.account.set_input_due(None);
    }
}

/// Follows gRPC's framing, in which each message comes after a flag byte and its length in four bytes.
#[derive(Default)]
struct GrpcMessages {
    prefix: [u8; 5],
    prefix_bytes: usize,
    /// The bytes that the current message still lacks.
    missing_bytes: usize,
}

impl GrpcMessages {
    /// Advances over `data`, and returns the greatest message length that it announces.
    fn read(&mut self, mut data: &[u8]) -> usize {
        let mut largest = 0;
        loop {
            let skipped = self.missing_bytes.min(data.len());
            self.missing_bytes -= skipped;
            let Some((&byte, rest)) = data[skipped..].split_first() else { return largest };
            data = rest;
            self.prefix[self.prefix_bytes] = byte;
            self.prefix_bytes = (self.prefix_bytes + 1) % self.prefix.len();
            if self.prefix_bytes == 0 {
                let [_, length @ ..] = self.prefix;
                self.missing_bytes = u32::from_be_bytes(length) as usize;
                largest = largest.max(self.missing_bytes);
            }
        }
    }

    fn is_inside_one(&self) -> bool {
        self.prefix_bytes > 0 || self.missing_bytes > 0
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use futures::{StreamExt, stream};
    use http_body_util::BodyExt;

    use super::*;
    use crate::limits::MESSAGE_BYTES;
    use crate::memory::Budget;

    const HTTP: Protocol = Protocol::Http(crate::protocol::http::HttpApi::OpenAi);

    const SESSION: &str = "/baton.v1.Inference/Session";

    #[tokio::test]
    async fn only_the_end_of_a_large_message_warns_of_its_decoding() {
        for (protocol, kib, expected) in
            [(Protocol::Grpc, 8, vec![]), (Protocol::Grpc, 2048, vec![2048, 2049]), (HTTP, 2048, vec![2049])]
        {
            let account = Budget::new(16 << 20, Default::default()).open();
            let prefix = [&[0], &(kib * 1024_u32).to_be_bytes()[..]].concat();
            let frames = stream::iter([prefix]).chain(stream::repeat(vec![7; 1024]).take(kib as usize));
            let head = axum::http::Request::new(()).into_parts().0;
            let mut upload = RequestBody::new(
                Body::from_stream(frames.map(Ok::<_, Infallible>)),
                &head,
                protocol,
                MESSAGE_BYTES,
                &account,
            );
            let mut warned = Vec::new();
            for index in 0..=kib + 1 {
                assert_eq!(upload.frame().await.is_some(), index <= kib);
                warned.extend(upload.decodes_next().swap(false, Relaxed).then_some(index));
            }
            assert_eq!(warned, expected);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn only_an_upload_that_is_too_slow_gives_way_to_a_larger_one() {
        for (kib_each_half_second, is_ended, gives_way) in [
            ([64; 4], false, false),
            ([1; 4], false, true),
            ([2048, 1, 1, 1], false, true),
            ([1; 4], true, false),
        ] {
            let budget = Budget::new(16 << 20, Default::default());
            let account = budget.open();
            let _held = account.charge(5 << 20);
            let frames =
                stream::iter(kib_each_half_second).map(|kib| Ok::<_, Infallible>(vec![7; kib << 10]));
            let head = axum::http::Request::new(()).into_parts().0;
            let mut upload =
                RequestBody::new(Body::from_stream(frames), &head, HTTP, MESSAGE_BYTES, &account);
            for _ in kib_each_half_second {
                upload.frame().await.unwrap().unwrap();
                sleep(Duration::from_millis(500)).await;
            }
            let _unfinished = (!is_ended).then_some(upload);
            let larger = budget.open();
            let _announced = larger.charge(11 << 20);
            let aborted = [&account, &larger].map(|one| one.abort_error().is_some());
            assert_eq!(aborted, [gives_way, !gives_way], "{kib_each_half_second:?}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_stream_between_its_messages_may_fall_silent() {
        let message: &[u8] = &[0, 0, 0, 0, 2, 7, 7];
        let cases: [(Protocol, &str, &'static [u8], usize, bool); 7] = [
            (HTTP, "/v1/completions", b"{\"a", 3, true),
            (Protocol::Grpc, "/baton.v1.Inference/Generate", &[], 0, true),
            (Protocol::Grpc, "/baton.v1.Inference/Generate", message, 2, true),
            (Protocol::Grpc, SESSION, &[], 0, false),
            (Protocol::Grpc, SESSION, message, 2, false),
            (Protocol::Grpc, SESSION, &[0, 0, 0, 0, 0, 0, 0], 0, true),
            (Protocol::Grpc, SESSION, &[0, 0, 0, 0, 1, 7, 0, 0, 1, 0, 0, 7], 1 << 16, true),
        ];
        for (protocol, path, sent, charged, is_aborted) in cases {
            let account = Budget::new(1 << 20, Default::default()).open();
            // Each byte comes just in time.
            let bytes = stream::iter(sent.chunks(1)).then(async |byte| {
                sleep(SILENCE - Duration::from_secs(1)).await;
                Ok::<_, Infallible>(byte)
            });
            let head = axum::http::Request::post(path).body(()).unwrap().into_parts().0;
            let body = Body::from_stream(bytes.chain(stream::pending()));
            let mut upload = RequestBody::new(body, &head, protocol, MESSAGE_BYTES, &account);
            for _ in sent {
                account.unless_aborted(upload.frame()).await.unwrap();
            }
            let silence = tokio::time::timeout(2 * SILENCE, account.unless_aborted(upload.frame())).await;
            let reason = silence.ok().map(|ended| ended.unwrap_err().reason);
            assert_eq!(reason, is_aborted.then_some(Reason::SlowCaller), "{path} {sent:?}");
            assert_eq!(upload.buffer.bytes(), charged, "{path} {sent:?}");
        }
    }
}
