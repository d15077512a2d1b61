//! The task that owns the fleet's state.

use std::pin::pin;

use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use super::{FleetState, LinkEvent, Order};

/// The most orders taken before the dispatcher plans again.
const ORDERS_AT_ONCE: usize = 256;

pub(crate) struct FleetTask {
    pub(super) orders: mpsc::UnboundedReceiver<Order>,
    pub(super) link_events: mpsc::Receiver<LinkEvent>,
    pub(super) state: FleetState,
}

impl FleetTask {
    /// Runs until it is dropped, which fails every job.
    pub(crate) async fn run(mut self) {
        let mut timer = pin!(sleep_until(Instant::now()));
        let mut orders = Vec::new();
        loop {
            let wakeup = self.state.next_wakeup();
            if let Some(at) = wakeup.filter(|&at| at != timer.deadline() || timer.is_elapsed()) {
                timer.as_mut().reset(at);
            }
            tokio::select! {
                1.. = self.orders.recv_many(&mut orders, ORDERS_AT_ONCE) => {
                    for order in orders.drain(..) { self.state.handle_order(Instant::now(), order); }
                }
                Some(event) = self.link_events.recv() => self.state.handle_link_event(Instant::now(), event),
                () = &mut timer, if wakeup.is_some() => {}
                else => return,
            }
            self.state.decide(Instant::now());
        }
    }
}
