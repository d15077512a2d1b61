//! A model's cache groups on the wire.

use baton_core::{CacheKind, Capacity, Error, Result, STATES_PER_SEQUENCE, Window};

use super::{malformed, wire};

/// More than any model has layers.
const MAX_CACHE_GROUPS: usize = 1024;

/// Checks the groups of a hello against each other, and against the worker's pool.
pub(super) fn cache_kinds(groups: Vec<wire::CacheGroup>, capacity: Capacity) -> Result<Vec<CacheKind>> {
    if groups.len() > MAX_CACHE_GROUPS {
        return Err(malformed("cache groups"));
    }
    let kinds: Vec<CacheKind> = groups.into_iter().map(TryInto::try_into).collect::<Result<_>>()?;
    for (index, kind) in kinds.iter().enumerate() {
        let &CacheKind::State { pages } = kind else { continue };
        if index == 0 || index + 1 < kinds.len() {
            return Err(malformed(
                "order of cache groups, in which a state comes last and after a group of KV",
            ));
        }
        if pages == 0 || STATES_PER_SEQUENCE * pages >= capacity.pages as usize {
            let pool_pages = capacity.pages;
            return Err(malformed(&format!("state size: it is {pages} pages, in a pool of {pool_pages}")));
        }
    }
    Ok(kinds)
}

impl From<CacheKind> for wire::CacheGroup {
    fn from(kind: CacheKind) -> Self {
        // A larger number changes nothing: no sequence has more positions than fit a `u32`, and no pool has
        // more pages.
        let narrowed = |count: usize| u32::try_from(count).unwrap_or(u32::MAX);
        match kind {
            CacheKind::Full => Self::default(),
            CacheKind::Sliding(Window { size: span, sinks }) => {
                let window = wire::Window { span: narrowed(span), sinks: narrowed(sinks) };
                Self { window: Some(window), state_pages: None }
            }
            CacheKind::State { pages } => Self { window: None, state_pages: Some(narrowed(pages)) },
        }
    }
}

impl TryFrom<wire::CacheGroup> for CacheKind {
    type Error = Error;

    fn try_from(group: wire::CacheGroup) -> Result<Self> {
        match (group.window, group.state_pages) {
            (None, None) => Ok(Self::Full),
            (None, Some(pages)) => Ok(Self::State { pages: pages as usize }),
            (Some(_), Some(_)) => Err(malformed("cache group: one has both a window and a state")),
            (Some(wire::Window { span: 0, .. }), None) => Err(malformed("window")),
            (Some(wire::Window { span, sinks }), None) => {
                Ok(Self::Sliding(Window { size: span as usize, sinks: sinks as usize }))
            }
        }
    }
}
