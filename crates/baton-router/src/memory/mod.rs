//! The router's budget for the bytes that it holds for callers.
//!
//! Each request has an [`Account`], and whatever holds memory for it keeps a [`Charge`] on that. A charge never
//! fails and never waits. When it takes the router over its budget, the [`Budget`] aborts some request, often
//! another one, and [`meter`] drops all that that request holds. So hogs cannot keep a small request out.

mod account;
mod budget;
mod download;
mod eviction;
mod upload;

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
pub(crate) use account::{Account, Charge, STALLED_AFTER};
pub(crate) use budget::Budget;
use download::Download;
use upload::Upload;

/// Serves a request, and charges both its bodies to `account`. Fails if it is aborted before its reply begins.
/// `message_bytes` is the size above which its route refuses it.
pub(crate) async fn meter(
    account: &Account,
    protocol: Protocol,
    message_bytes: usize,
    request: Request,
    next: Next,
) -> Result<Response> {
    let (head, body) = request.into_parts();
    let upload = Upload::new(body, &head, protocol, message_bytes, account);
    let decodes_next = upload.decodes_next();
    let mut serving = pin!(next.run(Request::from_parts(head, Body::new(upload))));
    // Before it decodes a large message, the thread hands its other tasks over.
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
    Ok(response.map(|body| Body::new(Download::new(body, protocol, account))))
}
