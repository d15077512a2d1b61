//! The waiting requests of one class: hand-offs, then the tenant with the least service, then arrival.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;

/// A request's entry in the queue of its class. A request that is put back gets the same position again.
#[derive(Clone, Debug)]
pub(crate) struct QueueEntry {
    pub(crate) serial: u64,
    pub(crate) tenant: Arc<str>,
    pub(crate) arrived: Duration,
    /// Its tokens, which count against the queue's bound.
    pub(crate) tokens: u64,
    /// The seconds of prefill that it was expected to need when it arrived.
    pub(crate) seconds: f64,
    /// Whether it comes from another worker, and so goes ahead of new work.
    pub(crate) hand_off: bool,
}

/// One tenant's service and waiting requests in this class. It exists while the tenant has requests in the class.
#[derive(Debug, Default)]
struct TenantShare {
    weight: f64,
    requests: u32,
    /// The tokens of service that it has had, divided by its weight.
    service: f64,
    waiting: BTreeSet<u64>,
    waiting_tokens: u64,
    waiting_seconds: f64,
}

impl TenantShare {
    /// `None` if the tenant has no waiting request.
    fn rank(&self) -> Option<TenantRank> {
        Some(TenantRank { service_bits: self.service.to_bits(), first_serial: *self.waiting.first()? })
    }
}

/// The order in which waiting tenants are served: the least service first, and then the oldest request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct TenantRank {
    /// The bits of a float that is not negative sort as the float does.
    service_bits: u64,
    first_serial: u64,
}

#[derive(Debug, Default)]
pub(crate) struct FairQueue {
    places: BTreeMap<u64, QueueEntry>,
    hand_offs: BTreeSet<u64>,
    shares: HashMap<Arc<str>, TenantShare>,
    /// One for each tenant that waits.
    ranks: BTreeSet<TenantRank>,
    /// The service of the tenant that started a request last, as it was before that start.
    last_served: f64,
    tokens: u64,
}

impl FairQueue {
    /// Counts a new request. A tenant that was not waiting is brought level with those that are,
    /// so that idle time earns no credit.
    pub(crate) fn join(&mut self, tenant: &Arc<str>, weight: f64) {
        let level = self.ranks.first().map_or(self.last_served, |rank| f64::from_bits(rank.service_bits));
        let share = self
            .shares
            .entry(tenant.clone())
            .or_insert_with(|| TenantShare { weight, ..TenantShare::default() });
        share.requests += 1;
        if share.waiting.is_empty() {
            share.service = share.service.max(level);
        }
    }

    /// Undoes [`Self::join`] for a request that no longer waits.
    pub(crate) fn leave(&mut self, tenant: &str) {
        let remaining = self.edit(tenant, |share| {
            share.requests -= 1;
            share.requests
        });
        if remaining == Some(0) {
            self.shares.remove(tenant);
        }
    }

    pub(crate) fn insert(&mut self, place: QueueEntry) {
        if place.hand_off {
            self.hand_offs.insert(place.serial);
        } else {
            self.edit(&place.tenant, |share| {
                share.waiting.insert(place.serial);
                share.waiting_tokens += place.tokens;
                share.waiting_seconds += place.seconds;
            });
        }
        self.tokens += place.tokens;
        self.places.insert(place.serial, place);
    }

    pub(crate) fn remove(&mut self, serial: u64) -> Option<QueueEntry> {
        let place = self.places.remove(&serial)?;
        self.tokens -= place.tokens;
        if !self.hand_offs.remove(&serial) {
            self.edit(&place.tenant, |share| {
                share.waiting.remove(&serial);
                share.waiting_tokens -= place.tokens;
                share.waiting_seconds =
                    if share.waiting.is_empty() { 0.0 } else { share.waiting_seconds - place.seconds };
            });
        }
        Some(place)
    }

    /// The request whose turn it is.
    pub(crate) fn next(&self) -> Option<u64> {
        self.hand_offs.first().copied().or_else(|| Some(self.ranks.first()?.first_serial))
    }

    /// Charges a tenant for the prompt tokens of a start. It also sets the service at which later tenants join an
    /// empty queue.
    pub(crate) fn serve(&mut self, tenant: &str, tokens: f64) {
        self.last_served = self.shares.get(tenant).map_or(self.last_served, |share| share.service);
        self.charge(tenant, tokens);
    }

    /// Adds to a tenant's service, or takes back what a refused start added.
    pub(crate) fn charge(&mut self, tenant: &str, tokens: f64) {
        self.edit(tenant, |share| share.service = (share.service + tokens / share.weight).max(0.0));
    }

    /// The seconds of prefill that would be served before a new request of this tenant and size.
    pub(crate) fn seconds_ahead(&self, tenant: &str, weight: f64, seconds: f64) -> f64 {
        let own = self.shares.get(tenant).map_or(0.0, |share| share.waiting_seconds) + seconds;
        self.waiting().map(|(_, share)| share.waiting_seconds.min(own * share.weight / weight)).sum()
    }

    /// The seconds of prefill that the new requests here need.
    pub(crate) fn seconds(&self) -> f64 {
        self.waiting().map(|(_, share)| share.waiting_seconds).sum()
    }

    /// What each waiting tenant has in the queue. Hand-offs are not part of it.
    pub(crate) fn tenant_backlogs(&self) -> impl Iterator<Item = TenantBacklog<'_>> {
        self.waiting().map(|(tenant, share)| TenantBacklog {
            tenant,
            weight: share.weight,
            requests: share.waiting.len(),
            tokens: share.waiting_tokens,
            serials: share.waiting.iter(),
        })
    }

    pub(crate) fn place(&self, serial: u64) -> Option<&QueueEntry> {
        self.places.get(&serial)
    }

    /// The waiting requests, oldest first.
    pub(crate) fn places(&self) -> impl Iterator<Item = &QueueEntry> {
        self.places.values()
    }

    pub(crate) fn len(&self) -> usize {
        self.places.len()
    }

    pub(crate) fn tokens(&self) -> u64 {
        self.tokens
    }

    pub(crate) fn shares(&self) -> usize {
        self.shares.len()
    }

    fn waiting(&self) -> impl Iterator<Item = (&str, &TenantShare)> {
        self.ranks.iter().filter_map(|rank| {
            let tenant = &self.places.get(&rank.first_serial)?.tenant;
            Some((&**tenant, self.shares.get(tenant)?))
        })
    }

    /// Changes a tenant's share, and keeps `ranks` up to date. Every change to `service` or `waiting` must go through
    /// here.
    fn edit<T>(&mut self, tenant: &str, change: impl FnOnce(&mut TenantShare) -> T) -> Option<T> {
        let share = self.shares.get_mut(tenant)?;
        if let Some(rank) = share.rank() {
            self.ranks.remove(&rank);
        }
        let result = change(share);
        self.ranks.extend(share.rank());
        Some(result)
    }
}

/// What one tenant has waiting in a class.
pub(crate) struct TenantBacklog<'a> {
    pub(crate) tenant: &'a str,
    pub(crate) weight: f64,
    pub(crate) requests: usize,
    pub(crate) tokens: u64,
    /// The serials of its requests, oldest first.
    pub(crate) serials: std::collections::btree_set::Iter<'a, u64>,
}
