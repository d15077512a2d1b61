//! Scales the KV pool of a model with several cache groups, for routers that know nothing of groups.
//!
//! Such a router assumes that a pool of N pages holds a sequence of N pages. It would send requests that
//! cannot fit, and give that length to every request without `max_tokens`. So the fields that it reads
//! describe a pool as long as the longest sequence and as full as the real pool. The real counts have fields
//! of their own.

use baton_core::Paging;

use super::{Hello, Update, wire};

/// Writes one worker's page counts for routers of any release.
#[derive(Clone, Copy, Debug)]
pub struct PoolScale {
    pool_pages: u32,
    /// The length of the longest sequence, in pages. It is never more than `pool_pages`.
    sequence_pages: u32,
}

impl PoolScale {
    /// The scale of the worker with this hello.
    pub fn of(hello: &Hello) -> Self {
        let pool_pages = hello.capacity.pages;
        if hello.cache_groups.len() < 2 {
            return Self { pool_pages, sequence_pages: pool_pages };
        }
        let paging = Paging::new(hello.capacity.page_tokens, &hello.cache_groups);
        let longest_pages = paging.longest_sequence(pool_pages) / paging.page_tokens();
        Self { pool_pages, sequence_pages: longest_pages.min(pool_pages as usize) as u32 }
    }

    /// The message that carries one of the worker's updates.
    pub fn message(self, update: Update) -> wire::LinkResponse {
        let mut update = wire::Update::from(update);
        update.load = update.load.map(|load| self.load(load));
        wire::LinkResponse { message: Some(wire::link_response::Message::Update(update)) }
    }

    pub(super) fn capacity(self, capacity: wire::Capacity) -> wire::Capacity {
        if self.sequence_pages == self.pool_pages {
            return capacity;
        }
        wire::Capacity { pages: self.sequence_pages, pool_pages: Some(self.pool_pages), ..capacity }
    }

    pub(super) fn load(self, load: wire::Load) -> wire::Load {
        if self.sequence_pages == self.pool_pages {
            return load;
        }
        let scaled = |pages: u32| {
            (u64::from(pages) * u64::from(self.sequence_pages) / u64::from(self.pool_pages)) as u32
        };
        wire::Load {
            used_pages: scaled(load.used_pages),
            cached_pages: scaled(load.cached_pages),
            pool_used_pages: Some(load.used_pages),
            pool_cached_pages: Some(load.cached_pages),
            ..load
        }
    }
}
