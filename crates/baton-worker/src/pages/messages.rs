//! The names of pages in the messages between workers.

use baton_core::PageHash;
use baton_engine::PageName;
use baton_proto::link::wire;

use super::format::PageFormat;

/// How many pages of one call have their checksums computed at once.
pub(super) const PARALLEL_CHECKSUMS: usize = 4;

pub(super) fn names_to_wire(format: PageFormat, names: &[PageName]) -> wire::PageNames {
    wire::PageNames {
        format: format.0.into(),
        hashes: names.iter().flat_map(|name| name.hash.0).collect(),
        groups: names.iter().map(|name| name.group as u32).collect(),
    }
}

/// `None` unless the hash has the right length and `group` is below `groups`.
pub(super) fn name_from_wire(hash: &[u8], group: u32, groups: usize) -> Option<PageName> {
    let name = PageName { hash: PageHash(hash.try_into().ok()?), group: group as usize };
    (name.group < groups).then_some(name)
}
