//! The router's budget for the memory that it holds for callers.
//!
//! Each request has an [`Account`], and whatever holds memory for the request keeps a [`Charge`] on that
//! account. A charge never fails and never waits. When one takes the router over its budget, the [`Budget`]
//! aborts some request, often a different one, and [`meter`] drops everything that the aborted request holds.
//! So large requests cannot keep a small one out.

mod account;
mod budget;
mod eviction;
mod reply_body;
mod request_body;
mod status;

use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;

use axum::body::Body;
use axum::extract::Request;
use axum::middleware::Next;
use axum::response::Response;
use baton_core::Result;
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::task::block_in_place;

use crate::protocol::Protocol;
pub(crate) use account::{Account, Charge};
pub(crate) use budget::Budget;
use reply_body::ReplyBody;
use request_body::RequestBody;
pub(crate) use status::STALLED_AFTER;

/// Serves a request, and charges its body and its reply's to `account`. Fails if the request is aborted
/// before its reply begins. `message_bytes` is the size above which the route refuses the request.
pub(crate) async fn meter(
    account: &Account,
    protocol: Protocol,
    message_bytes: usize,
    request: Request,
    next: Next,
) -> Result<Response> {
    let (head, body) = request.into_parts();
    let request_body = RequestBody::new(body, &head, protocol, message_bytes, account);
    let decodes_next = request_body.decodes_next();
    let mut serving = pin!(next.run(Request::from_parts(head, Body::new(request_body))));
    // Decoding a large message blocks the thread, so the thread first hands its other tasks to the runtime.
    let serving = poll_fn(|cx| {
        if decodes_next.swap(false, Relaxed)
            && Handle::current().runtime_flavor() == RuntimeFlavor::MultiThread
        {
            block_in_place(|| serving.as_mut().poll(cx))
        } else {
            serving.as_mut().poll(cx)
        }
    });
    let response = account.unless_aborted(serving).await?;
    Ok(response.map(|body| Body::new(ReplyBody::new(body, protocol, account))))
}
