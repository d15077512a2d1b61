//! The commands that have a worker fetch pages from another.

use std::net::SocketAddr;

use baton_core::{Error, PageHash, Result};

use super::{malformed, required, wire};

/// The worker to fetch pages from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer {
    /// The address at which the router reaches the peer.
    pub address: SocketAddr,
    /// How many leading tokens of the sequence the router expects the peer to hold.
    pub tokens: u32,
}

/// Asks a worker to copy one sequence's pages into its cache, with no job.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Prefetch {
    /// Repeated in [`Update::prefetched`](super::Update::prefetched). No job of the link has the same id.
    pub id: u64,
    /// The worker that has the pages.
    pub peer: Peer,
    /// The sequence's whole pages, from its first.
    pub pages: Vec<PageHash>,
}

impl From<Peer> for wire::Peer {
    fn from(peer: Peer) -> Self {
        Self { address: peer.address.to_string(), tokens: peer.tokens }
    }
}

impl TryFrom<wire::Peer> for Peer {
    type Error = Error;

    fn try_from(peer: wire::Peer) -> Result<Self> {
        Ok(Self { address: required(peer.address.parse().ok(), "peer address")?, tokens: peer.tokens })
    }
}

impl From<Prefetch> for wire::Prefetch {
    fn from(Prefetch { id, peer, pages }: Prefetch) -> Self {
        Self { id, peer: Some(peer.into()), pages: pages.iter().flat_map(|page| page.0).collect() }
    }
}

impl TryFrom<wire::Prefetch> for Prefetch {
    type Error = Error;

    fn try_from(prefetch: wire::Prefetch) -> Result<Self> {
        let (hashes, []) = prefetch.pages.as_chunks() else { return Err(malformed("page hashes")) };
        Ok(Self {
            id: prefetch.id,
            peer: required(prefetch.peer, "peer")?.try_into()?,
            pages: hashes.iter().copied().map(PageHash).collect(),
        })
    }
}
