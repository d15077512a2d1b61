//! Gives this worker's pages to others, from whichever tier has each.

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};

use baton_engine::PageName;
use baton_model::HostPage;
use baton_proto::link::wire::{self, pages_server};
use futures::channel::mpsc;
use futures::stream::{BoxStream, StreamExt};
use futures::{SinkExt, TryFutureExt};
use tonic::codegen::Bytes;
use tonic::{Request, Response, Status};

use super::format::PageFormat;
use super::messages::{PARALLEL_CHECKSUMS, name_from_wire};
use super::transfers::Transfers;
use super::{Page, PageStore};

type CurrentTransfers = Box<dyn Fn() -> Arc<Transfers> + Send + Sync>;

#[derive(Default)]
pub(crate) struct PageService {
    /// Set once the model has loaded.
    current_transfers: OnceLock<CurrentTransfers>,
}

struct CheckedRequest {
    transfers: Arc<Transfers>,
    format: PageFormat,
    names: Vec<PageName>,
}

impl PageService {
    /// Begins to serve pages. `current_transfers` gives the transfers of the revision that is being served.
    pub(crate) fn attach(&self, current_transfers: impl Fn() -> Arc<Transfers> + Send + Sync + 'static) {
        self.current_transfers.get_or_init(|| Box::new(current_transfers));
    }

    fn check(&self, names: Option<wire::PageNames>) -> Result<CheckedRequest, Status> {
        let transfers = self.current_transfers.get().map(|current| current());
        let transfers =
            transfers.ok_or_else(|| Status::unavailable("the worker is still loading its model"))?;
        let wire::PageNames { format, hashes, groups } = names.unwrap_or_default();
        let format = transfers.tiers.format.filter(|own| own.0[..] == format).ok_or_else(|| {
            Status::failed_precondition(
                "this worker's pages have another fingerprint or layout than the caller's",
            )
        })?;
        let own_groups = transfers.tiers.paging.snapshot_groups().end;
        let names =
            hashes.chunks(16).zip(&groups).map(|(hash, &group)| name_from_wire(hash, group, own_groups));
        let names = names.collect::<Option<Vec<_>>>().filter(|_| hashes.len() == 16 * groups.len());
        let names = names.ok_or_else(|| {
            Status::invalid_argument(format!(
                "each page needs 16 bytes of hash, and a group below {own_groups}"
            ))
        })?;
        Ok(CheckedRequest { transfers, format, names })
    }
}

#[tonic::async_trait]
impl pages_server::Pages for PageService {
    type ReadPagesStream = BoxStream<'static, Result<wire::ReadPagesResponse, Status>>;

    async fn find_pages(
        &self,
        request: Request<wire::FindPagesRequest>,
    ) -> Result<Response<wire::FindPagesResponse>, Status> {
        let CheckedRequest { transfers, names, .. } = self.check(request.into_inner().names)?;
        let in_pool = transfers.pool.find(names.clone()).await;
        let in_pool =
            in_pool.ok_or_else(|| Status::unavailable("the worker is stopping, or switching its weights"))?;
        let held =
            names.into_iter().zip(in_pool).map(|(name, in_pool)| in_pool || transfers.tiers.can_give(name));
        Ok(Response::new(wire::FindPagesResponse { held: held.collect() }))
    }

    async fn read_pages(
        &self,
        request: Request<wire::ReadPagesRequest>,
    ) -> Result<Response<Self::ReadPagesStream>, Status> {
        let CheckedRequest { transfers, format, names } = self.check(request.into_inner().names)?;
        let sent_bytes = transfers.tiers.metrics.peer.written_bytes.clone();
        let (sender, pages) = mpsc::channel(0);
        tokio::spawn(async move { read_all_tiers(&transfers, names, sender).await });
        let to_message = move |page: Page| {
            sent_bytes.inc_by(page.bytes.len() as u64);
            tokio::task::spawn_blocking(move || message(format, page))
                .map_err(|_| Status::unavailable("the worker is stopping"))
        };
        Ok(Response::new(pages.map(to_message).buffered(PARALLEL_CHECKSUMS).boxed()))
    }
}

/// Sends each page from the quickest store that has it. It fails when the caller has gone.
async fn read_all_tiers(
    transfers: &Transfers,
    mut names: Vec<PageName>,
    mut sender: mpsc::Sender<Page>,
) -> Result<(), mpsc::SendError> {
    let _reading = transfers.begin_serving();
    let Transfers { tiers, pool, .. } = transfers;
    if let Some(host) = &tiers.host {
        let rest = send_from(host, names.clone(), &mut sender).await?;
        // The peer now has these pages, so they become the first that the host tier evicts.
        host.demote(std::mem::replace(&mut names, rest));
    }
    let Some(disk) = tiers.disk.as_ref().filter(|disk| names.iter().any(|&name| disk.holds(name))) else {
        return send_from(pool, names, &mut sender).await.map(drop);
    };
    // Each batch that is read from the KV pool waits for a step to end, so first find out which of the pages it has.
    let in_pool = pool.find(names.clone()).await.unwrap_or_default();
    let (in_pool, others): (Vec<_>, Vec<_>) =
        names.into_iter().zip(in_pool).partition(|&(_, is_held)| is_held);
    let only_names = |pairs: Vec<(PageName, bool)>| pairs.into_iter().map(|(name, _)| name);
    let mut rest = send_from(pool, only_names(in_pool).collect(), &mut sender).await?;
    rest.extend(only_names(others));
    send_from(disk, rest, &mut sender).await.map(drop)
}

/// Sends the named pages that `store` has, and returns the names of the others.
async fn send_from(
    store: &dyn PageStore,
    mut names: Vec<PageName>,
    sender: &mut mpsc::Sender<Page>,
) -> Result<Vec<PageName>, mpsc::SendError> {
    let mut pages = store.read(names.clone());
    let mut sent = HashSet::new();
    while let Some(page) = pages.next().await {
        sent.insert(page.name);
        sender.send(page).await?;
    }
    names.retain(|name| !sent.contains(name));
    Ok(names)
}

/// Lets a message borrow a page's bytes instead of copying them.
struct SharedBytes(Arc<HostPage>);

impl AsRef<[u8]> for SharedBytes {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

fn message(format: PageFormat, Page { name, bytes }: Page) -> wire::ReadPagesResponse {
    wire::ReadPagesResponse {
        hash: name.hash.0.into(),
        group: name.group as u32,
        checksum: format.checksum(name, &bytes).into(),
        contents: Bytes::from_owner(SharedBytes(bytes)),
    }
}
