//! Pages on their way to a worker.

use rand::prelude::*;

use super::{Event, Flaw, World};
use crate::fleet::simulation::pages::{Fault, Page, PageKind, Transfer, Wanted};

/// How long a worker waits for pages that do not come.
const PATIENCE: u64 = 3000;

impl World<'_> {
    pub(super) fn read(&mut self, receiver: usize, transfer: Box<Transfer>) {
        let sender = match transfer.wanted {
            Wanted::FromHost(_) => receiver,
            Wanted::FromPeer { peer, .. } => peer.port().into(),
        };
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
        let is_of_snapshot = |page: &Page| page.name.is_of_snapshot(&transfer.paging);
        let kind = |page: &Page| if is_of_snapshot(page) { PageKind::Snapshot } else { PageKind::Kv };
        pages.retain(|page| page.is_sound() || self.flaw == Some(Flaw::Unchecked(kind(page))));
        for page in &pages {
            self.tally.add(transfer.purpose.name(kind(page)), 1);
        }
        let snapshot_pages = pages.iter().filter(|page| is_of_snapshot(page)).count();
        let is_torn = !snapshot_pages.is_multiple_of(transfer.paging.state_pages());
        self.tally.add("transfers with part of a snapshot", is_torn.into());
        self.workers[worker].0.receive(transfer.purpose, &pages);
        self.publish(worker);
    }
}
