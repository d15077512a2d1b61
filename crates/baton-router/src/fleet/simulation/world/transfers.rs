//! Pages on their way to a worker.

use rand::prelude::*;

use super::{Event, World};
use crate::fleet::simulation::pages::{Fault, Page, Purpose, Transfer};

/// How long a worker waits for pages that do not come.
const PATIENCE: u64 = 3000;

impl World<'_> {
    pub(super) fn read(&mut self, receiver: usize, transfer: Box<Transfer>) {
        let sender = transfer.peer.map_or(receiver, |address| address.port().into());
        let mut pages = self.workers[sender].0.send(&transfer);
        let mut arrival = self.now + self.random.random_range(0..=self.longest_delay);
        if !pages.is_empty() && self.random.random_bool(self.fault_rate) {
            let fault = *Fault::ALL.choose(&mut self.random).unwrap();
            self.tally.add(fault.name(), 1);
            fault.damage(&mut pages, &mut self.random);
            match fault {
                Fault::Lost | Fault::Late => arrival += PATIENCE,
                Fault::SenderDies => self.at(self.now, Event::CrashWorker(sender)),
                Fault::ReceiverDies => self.at(self.now, Event::CrashWorker(receiver)),
                Fault::Cut | Fault::Corrupt => {}
            }
        }
        self.at(arrival, Event::Deliver(receiver, transfer, pages));
    }

    pub(super) fn deliver(&mut self, worker: usize, transfer: &Transfer, mut pages: Vec<Page>) {
        if self.workers[worker].0.instance != transfer.instance {
            return;
        }
        pages.retain(|page| page.is_sound() || !self.checks_pages);
        let counted_as = match transfer.purpose {
            Purpose::Load(_) => "loaded pages",
            Purpose::Start(_) => "fetched pages",
            Purpose::Prefetch(_) => "prefetched pages",
        };
        self.tally.add(counted_as, pages.len() as u64);
        self.workers[worker].0.receive(transfer.purpose, &pages);
        self.publish(worker);
    }
}
