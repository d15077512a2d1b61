//! The driver's part in adapters: it begins their loads into slots, and passes on what routers ask.

use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_core::AdapterEntry;
use baton_engine::{AdapterLoad, DeviceError, JobKey};
use baton_proto::link::Found;

use super::{Driver, Event};

pub(crate) enum AdapterEvent {
    Register(Vec<AdapterEntry>),
    /// A router asks what a source holds.
    ReadSource {
        key: JobKey,
        source: String,
    },
    /// A read has ended. The event only wakes the driver, whose next update tells routers of the adapter.
    Read,
    /// A load has ended, after copying `bytes` in the time that it `took`.
    Loaded {
        load: AdapterLoad,
        bytes: u64,
        took: Duration,
    },
}

impl Driver {
    pub(super) fn handle_adapter(&mut self, event: AdapterEvent) {
        match event {
            AdapterEvent::Register(entries) => self.adapters.register(entries),
            AdapterEvent::ReadSource { key, source } => {
                let events = self.events.clone();
                self.adapters.read_source(source, move |spec| {
                    events.send(Event::Answer { key, outcome: spec.map(Found::Adapter) }).ok();
                });
            }
            AdapterEvent::Read => {}
            AdapterEvent::Loaded { load, bytes, took } => {
                let now = Instant::now();
                self.adapter_rate.observe(bytes, now - took, now);
                self.adapters.entered_slot(load.adapter);
                self.engine.finish_adapter_load(load.slot);
            }
        }
    }

    /// Must be called before the resources of ended jobs are dropped, since the load may be for such a job's adapter.
    pub(super) fn start_adapter_load(&mut self, load: AdapterLoad) -> Result<(), DeviceError> {
        let mut held = self.resources.values().filter_map(|resources| resources.adapter.as_ref());
        let adapter = held.find(|adapter| adapter.spec().digest == load.adapter);
        let adapter = Arc::clone(adapter.expect("the engine asks only for the adapters of its jobs"));
        if let Some(replaced) = load.replaces {
            self.adapters.left_slot(replaced);
        }
        let events = self.events.clone();
        let bytes = adapter.spec().bytes;
        self.engine.executor_mut().load_adapter(load.slot, adapter, move |took| {
            events.send(Event::Adapter(AdapterEvent::Loaded { load, bytes, took })).ok();
        })
    }
}
