//! Pages between workers: the `client` that fetches them, and the `service` that gives them.

mod client;
mod service;

use baton_core::PageHash;
use baton_engine::PageName;
use baton_proto::link::wire;

pub(super) use self::client::PeerStore;
pub(crate) use self::service::PageService;
use super::format::PageFormat;

/// The pages of one call whose checksums are computed at once.
const PARALLEL_CHECKSUMS: usize = 4;

fn names_to_wire(format: PageFormat, names: &[PageName]) -> wire::PageNames {
    wire::PageNames {
        format: format.0.into(),
        hashes: names.iter().flat_map(|name| name.hash.0).collect(),
        groups: names.iter().map(|name| name.group as u32).collect(),
    }
}

/// `None` unless it names a page of one of `groups` cache groups.
fn name_from_wire(hash: &[u8], group: u32, groups: usize) -> Option<PageName> {
    let name = PageName { hash: PageHash(hash.try_into().ok()?), group: group as usize };
    (name.group < groups).then_some(name)
}
