//! Keeps a revision in the fleet between the jobs of one request.

use tokio::sync::mpsc;

use super::Order;

/// Tells the fleet, for as long as it lives, that a request has more jobs to come on this revision.
pub(crate) struct Lease {
    orders: mpsc::UnboundedSender<Order>,
    revision: String,
}

impl Lease {
    pub(super) fn new(orders: mpsc::UnboundedSender<Order>, revision: String) -> Self {
        orders.send(Order::BeginLease(revision.clone())).ok();
        Self { orders, revision }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.orders.send(Order::EndLease(std::mem::take(&mut self.revision))).ok();
    }
}
