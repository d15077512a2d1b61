//! Another worker as a [`PageStore`].

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use baton_edge::LinkDialler;
use baton_engine::PageName;
use baton_model::{HostPage, HostPagePool};
use baton_proto::link::MAX_MESSAGE_BYTES;
use baton_proto::link::wire::{self, pages_client::PagesClient};
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Channel;

use super::format::PageFormat;
use super::messages::{PARALLEL_CHECKSUMS, name_from_wire, names_to_wire};
use super::{Page, PageStore, buffer_for};

/// HTTP/2's default window and frames would keep a fast network idle.
const WINDOW_BYTES: u32 = 8 << 20;
const FRAME_BYTES: u32 = 1 << 20;

/// Each fetch has a connection of its own, so it uses the newest certificates and shares no window.
pub(super) struct PeerStore {
    address: SocketAddr,
    client: PagesClient<InterceptedService<Channel, LinkDialler>>,
    format: PageFormat,
    buffers: HostPagePool,
}

impl PeerStore {
    pub(super) async fn connect(
        address: SocketAddr,
        dialler: &LinkDialler,
        format: PageFormat,
        buffers: &HostPagePool,
    ) -> Result<Self> {
        let endpoint = dialler
            .endpoint(address)?
            .tcp_nodelay(true)
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(WINDOW_BYTES)
            .max_frame_size(FRAME_BYTES);
        let client = PagesClient::with_interceptor(endpoint.connect().await?, dialler.clone())
            .max_decoding_message_size(MAX_MESSAGE_BYTES);
        Ok(Self { address, client, format, buffers: buffers.clone() })
    }

    /// Asks which of the named pages the peer holds.
    pub(super) async fn find(&self, names: &[PageName]) -> Result<Vec<PageName>> {
        let request = wire::FindPagesRequest { names: Some(names_to_wire(self.format, names)) };
        let held = self.client.clone().find_pages(request).await?.into_inner().held;
        ensure!(held.len() == names.len(), "it answered for {} pages of {}", held.len(), names.len());
        Ok(names.iter().zip(held).filter_map(|(&name, is_held)| is_held.then_some(name)).collect())
    }

    /// Waits for a buffer, and returns the work of checking the page and copying it there.
    async fn receive(&self, message: wire::ReadPagesResponse) -> Result<impl Future<Output = Result<Page>>> {
        let name = name_from_wire(&message.hash, message.group, self.buffers.layout().groups());
        let name = name.ok_or_else(|| anyhow!("it sent a page with no valid name"))?;
        let buffer = buffer_for(&self.buffers, name).await;
        let format = self.format;
        let checked = tokio::task::spawn_blocking(move || check(format, name, &message, buffer));
        Ok(async { checked.await? })
    }
}

fn check(
    format: PageFormat,
    name: PageName,
    message: &wire::ReadPagesResponse,
    mut buffer: HostPage,
) -> Result<Page> {
    let wire::ReadPagesResponse { contents, checksum, .. } = message;
    ensure!(
        contents.len() == buffer.len(),
        "it sent a page of {} bytes, not {}",
        contents.len(),
        buffer.len()
    );
    ensure!(
        format.checksum(name, contents)[..] == checksum[..],
        "it sent a page that does not match its checksum"
    );
    buffer.copy_from_slice(contents);
    Ok(Page { name, bytes: Arc::new(buffer) })
}

impl PageStore for PeerStore {
    /// It ends at the first fault, since a prefix is of no use beyond a missing page.
    fn read(&self, names: Vec<PageName>) -> BoxStream<'_, Page> {
        let request = wire::ReadPagesRequest { names: Some(names_to_wire(self.format, &names)) };
        let call =
            async move { self.client.clone().read_pages(request).await.map(tonic::Response::into_inner) };
        let log_failure = move |error: &anyhow::Error| {
            tracing::warn!(peer = %self.address, "a fetch of KV pages broke off, so the rest is computed: {error:#}");
        };
        stream::once(call)
            .try_flatten()
            .take(names.len())
            .then(move |message| async move { self.receive(message?).await })
            .map(|received| async { received?.await })
            .buffered(PARALLEL_CHECKSUMS)
            .inspect_err(log_failure)
            .scan((), |(), page| std::future::ready(page.ok()))
            .boxed()
    }
}
