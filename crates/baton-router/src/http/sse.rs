//! Replies that are streams of server-sent events.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use baton_proto::v1;
use baton_proto::v1::generate_response::Event;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt, stream};
use tokio::time::timeout;

use super::json::Json;
use super::names::FieldNames;
use super::route::{EVENT_STREAM, RouteContext};
use crate::api::Call;
use crate::protocol::http::{Failure, Result};

/// A stream is silent during a long prefill, and proxies close a connection that is silent for a minute or
/// less. So a comment is sent after this long.
const KEEP_ALIVE_AFTER: Duration = Duration::from_secs(10);

/// How one route writes its stream.
pub(super) trait EventWriter: Send + 'static {
    /// `prompt` is the number of the request that the event belongs to.
    fn event(&mut self, prompt: usize, event: Event) -> Json;

    fn ending(self) -> Json;

    fn failure(self, failure: Failure) -> Json;
}

type Events = BoxStream<'static, baton_core::Result<(usize, Event)>>;

/// Streams the generations of `requests`, of which there must be at least one. The headers wait until a
/// worker has taken the first, so that a refusal is an HTTP status that clients can retry.
pub(super) async fn generate(
    route: &RouteContext,
    requests: Vec<v1::GenerateRequest>,
    writer: impl EventWriter,
) -> Result<Response> {
    let RouteContext { api, call, names } = route;
    let mut requests = requests.into_iter();
    let first = requests.next().unwrap_or_default();
    let _later = call.charge_requests(requests.as_slice());
    let first = api.generate(call, first).await?;
    // Only the first prompt can be refused by a quota. Later prompts wait for quota while the earlier ones
    // stream.
    let later = requests.map(|request| {
        let api = api.clone();
        let call = Call { is_admitted: true, ..call.clone() };
        async move { api.generate(&call, request).await }.try_flatten_stream().boxed()
    });
    let streams = [first.boxed()].into_iter().chain(later).enumerate();
    let events =
        stream::select_all(streams.map(|(prompt, events)| events.map_ok(move |event| (prompt, event))));
    let headers = [(CONTENT_TYPE, EVENT_STREAM), (CACHE_CONTROL, "no-cache")];
    Ok((headers, body(events.boxed(), writer, Arc::clone(names))).into_response())
}

/// The stream's body. An error ends it, which drops and so cancels the generations of all prompts.
fn body(events: Events, writer: impl EventWriter, names: Arc<FieldNames>) -> Body {
    let parts = stream::unfold(Some((events, writer, names)), |state| async {
        let (mut events, mut writer, names) = state?;
        // Most events are ready at once, and need no timer.
        let next = match events.next().now_or_never() {
            Some(next) => Ok(next),
            None => timeout(KEEP_ALIVE_AFTER, events.next()).await,
        };
        let part = match next {
            Ok(Some(Ok((prompt, event)))) => writer.event(prompt, event),
            Ok(Some(Err(error))) => return Some((writer.failure(names.apply_to(error.into())), None)),
            Ok(None) => return Some((writer.ending(), None)),
            Err(_silence) => Json::raw(": keep-alive\n\n"),
        };
        Some((part, Some((events, writer, names))))
    });
    Body::from_stream(parts.flat_map(Json::into_stream))
}

/// An event with no name.
pub(super) fn data(json: Json) -> Json {
    Json::concat([Json::raw("data: "), json, Json::raw("\n\n")])
}

pub(super) fn named(name: &'static str, json: Json) -> Json {
    Json::concat([Json::raw("event: "), Json::raw(name), Json::raw("\n"), data(json)])
}

#[cfg(test)]
mod tests {
    use http_body_util::BodyExt;

    use super::*;

    struct Plain;

    impl EventWriter for Plain {
        fn event(&mut self, _: usize, _: Event) -> Json {
            Json::raw("event;")
        }

        fn ending(self) -> Json {
            Json::raw("end")
        }

        fn failure(self, _: Failure) -> Json {
            Json::raw("failure")
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_silent_stream_sends_comments() {
        let after = |seconds| async move {
            tokio::time::sleep(Duration::from_secs(seconds)).await;
            Ok((0, Event::Delta(v1::Delta::default())))
        };
        let events = stream::iter([9, 25]).then(after).boxed();
        let text = body(events, Plain, Arc::default()).collect().await.unwrap().to_bytes();
        assert_eq!(text, "event;: keep-alive\n\n: keep-alive\n\nevent;end");
    }
}
