//! AddAdapter and RemoveAdapter, and the entries that pass from worker to worker.

use std::collections::BTreeSet;

use baton_core::{AdapterEntry, AdapterSpec, Error, Reason, Result};
use baton_dispatch::WorkerId;
use baton_proto::link::{Found, Version};
use baton_proto::v1::{AddAdapterRequest, AddAdapterResponse};
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::reading::{Read, Reading, Subject, unanswered};
use crate::fleet::model::NamedAdapter;
use crate::fleet::{FleetState, Worker};
use crate::limits;

/// An adapter that workers are reading. It has no name until they have, so a failure leaves nothing behind.
pub(super) struct Addition {
    model: String,
    name: String,
    replace: bool,
    unix_micros: u64,
    reading: Reading,
    reply: oneshot::Sender<Result<AddAdapterResponse>>,
}

/// A call that returns once the workers have taken its entry. Other routers learn it from them.
pub(super) struct Registration {
    entries: Vec<AdapterEntry>,
    awaited: BTreeSet<WorkerId>,
    finish: Box<dyn FnOnce() + Send>,
}

impl FleetState {
    pub(super) fn begin_addition(
        &mut self,
        request: AddAdapterRequest,
        reply: oneshot::Sender<Result<AddAdapterResponse>>,
        unix_micros: u64,
    ) {
        let AddAdapterRequest { name, source, base_model, replace } = request;
        let checked = self.base_model_name("base_model", &base_model).and_then(|model| {
            self.check_name(&model, &name)?;
            let reading = Reading::new(Subject::Adapter, source, self.readers(&model)?)?;
            Ok((model, reading))
        });
        match checked {
            Ok((model, reading)) => {
                self.admin.additions.push(Addition { model, name, replace, unix_micros, reading, reply });
            }
            Err(error) => _ = reply.send(Err(error)),
        }
    }

    pub(super) fn advance_additions(&mut self, now: Instant) {
        for mut addition in std::mem::take(&mut self.admin.additions) {
            if addition.reply.is_closed() {
                continue;
            }
            let Some(reads) = addition.reading.advance(&mut self.workers) else {
                self.admin.additions.push(addition);
                continue;
            };
            match self.check_addition(&addition, &reads) {
                Ok(spec) => self.register_addition(now, addition, spec, &reads),
                Err(error) => _ = addition.reply.send(Err(error)),
            }
        }
    }

    pub(super) fn remove_adapter(
        &mut self,
        now: Instant,
        name: &str,
        reply: oneshot::Sender<Result<()>>,
        unix_micros: u64,
    ) {
        let models: Vec<String> = self.registry.owners(name).map(|(model, _)| model.to_owned()).collect();
        if models.is_empty() {
            let message = format!("name is {name:?}; it must be that of an adapter that ListModels shows");
            let unknown = Err(Error::new(Reason::ModelNotFound, message));
            let checked = limits::NAME_BYTES.check("name", name.len());
            reply.send(checked.and(self.publisher.catalog().check_started()).and(unknown)).ok();
            return;
        }
        let finish = Box::new(move || _ = reply.send(Ok(())));
        let mut registration = Registration { entries: Vec::new(), awaited: BTreeSet::new(), finish };
        for model in models {
            let entry = self.registry.next_entry(&model, name, None, unix_micros);
            self.register(now, &model, entry, &mut registration);
            tracing::info!(%model, "removed the adapter {name:?}");
        }
        self.admin.registrations.push(registration);
    }

    /// Takes the entries of a worker's update.
    pub(in crate::fleet) fn take_entries(&mut self, now: Instant, id: WorkerId, entries: &[AdapterEntry]) {
        let Some(worker) = self.workers.linked.get(&id) else { return };
        for registration in &mut self.admin.registrations {
            let is_taken = |own: &AdapterEntry| {
                entries.iter().any(|entry| entry.name == own.name && !own.supersedes(entry))
            };
            if registration.entries.iter().any(is_taken) {
                registration.awaited.remove(&id);
            }
        }
        let model = &worker.hello.card.name;
        let news = self.registry.merge(model, entries);
        if !news.is_empty() {
            self.workers
                .of_model(model)
                .filter(|(other, _)| *other != id)
                .for_each(|(_, other)| other.register(&news));
            self.publish_catalog(now);
        }
    }

    pub(super) fn finish_registrations(&mut self) {
        let linked = &self.workers.linked;
        let is_over =
            |registration: &mut Registration| registration.awaited.iter().all(|id| !linked.contains_key(id));
        for registration in self.admin.registrations.extract_if(.., is_over) {
            (registration.finish)();
        }
    }

    /// The name of the base model that an admin call's `field` stands for.
    pub(super) fn base_model_name(&self, field: &str, name: &str) -> Result<String> {
        limits::NAME_BYTES.check(field, name.len())?;
        let catalog = self.publisher.catalog();
        catalog.check_started()?;
        if let Some((model, _)) = self.registry.owners(name).next().filter(|_| !catalog.is_base_model(name)) {
            let message = format!("{field} is {name:?}, which is an adapter; name its base model, {model:?}");
            return Err(Error::invalid(message));
        }
        let model = &catalog.base_model(field, name)?[0].card.name;
        if self.workers.of_model(model).next().is_none() {
            let message = format!("no worker of the model {model:?} is linked; retry once one is");
            return Err(Error::new(Reason::Unavailable, message));
        }
        Ok(model.clone())
    }

    fn check_name(&self, model: &str, name: &str) -> Result<()> {
        limits::NAME_BYTES.check("name", name.len())?;
        let fault = if name.is_empty() {
            "it must be what callers are to put in model".to_owned()
        } else if name.contains(char::is_control) || name.trim() != name {
            "it must have no control characters, and no space at either end".to_owned()
        } else if self.publisher.catalog().is_base_model(name) {
            "a base model has that name, so choose another".to_owned()
        } else if let Some((other, _)) = self.registry.owners(name).find(|(owner, _)| *owner != model) {
            format!("an adapter of {other:?} has that name, so remove it or choose another")
        } else {
            return Ok(());
        };
        Err(Error::invalid(format!("name is {name:?}; {fault}")))
    }

    /// The model's ready workers with slots or, if all of those drain, the draining ones.
    fn adapter_workers(&self, model: &str) -> Vec<WorkerId> {
        let with_slots = || self.workers.of_model(model).filter(|(_, worker)| worker.takes_adapters());
        let any_is_ready = with_slots().any(|(_, worker)| !worker.hello.draining);
        with_slots()
            .filter(|(_, worker)| !(any_is_ready && worker.hello.draining))
            .map(|(id, _)| id)
            .collect()
    }

    fn readers(&self, model: &str) -> Result<Vec<WorkerId>> {
        let readers = self.adapter_workers(model);
        if !readers.is_empty() {
            return Ok(readers);
        }
        let is_current = |(_, worker): (_, &Worker)| worker.hello.version >= Version::ADAPTERS;
        let advice =
            if self.workers.of_model(model).any(is_current) { "start" } else { "upgrade them, and start" };
        let message = format!(
            "no worker of {model:?} takes adapters; {advice} them with --allow-source and the folder or hub owner \
             that adapters come from"
        );
        Err(Error::new(Reason::BadSource, message))
    }

    /// The adapter that the workers have read. The name is checked again, as other calls may have come meanwhile.
    fn check_addition(&self, addition: &Addition, reads: &[Read]) -> Result<AdapterSpec> {
        let Addition { model, name, replace, .. } = addition;
        let Some(spec) = reads.iter().find_map(adapter_of) else {
            return Err(reads.iter().find_map(|read| read.outcome.clone().err()).unwrap_or_else(unanswered));
        };
        self.check_name(model, name)?;
        match self.registry.owners(name).next() {
            Some((_, present)) if present.digest != spec.digest && !replace => Err(Error::invalid(format!(
                "name is {name:?}, which another adapter has, from {}; set replace, or choose another name",
                present.source
            ))),
            _ => Ok(spec.clone()),
        }
    }

    fn register_addition(&mut self, now: Instant, addition: Addition, spec: AdapterSpec, reads: &[Read]) {
        let Addition { model, name, unix_micros, reply, .. } = addition;
        let mut workers = 0;
        for read in reads {
            if adapter_of(read).is_some_and(|found| found.digest == spec.digest) {
                workers += 1;
                continue;
            }
            let cause =
                read.outcome.as_ref().err().map_or("its source holds another", |error| &error.message);
            tracing::warn!(%model, "the worker at {} lacks the adapter {name:?}: {cause}", read.address);
        }
        tracing::info!(%model, digest = %spec.digest, "added the adapter {name:?} from {}", spec.source);
        let entry = self.registry.next_entry(&model, &name, Some(spec.clone()), unix_micros);
        let revision = self.publisher.catalog().preferred_revision(&model, NamedAdapter { name, spec });
        let finish = Box::new(move || _ = reply.send(Ok(AddAdapterResponse { revision, workers })));
        let mut registration = Registration { entries: Vec::new(), awaited: BTreeSet::new(), finish };
        self.register(now, &model, entry, &mut registration);
        self.admin.registrations.push(registration);
    }

    fn register(&mut self, now: Instant, model: &str, entry: AdapterEntry, registration: &mut Registration) {
        let news = self.registry.merge(model, &[entry]);
        self.workers.of_model(model).for_each(|(_, worker)| worker.register(&news));
        registration.awaited.extend(self.adapter_workers(model));
        registration.entries.extend(news);
        self.publish_catalog(now);
    }
}

fn adapter_of(read: &Read) -> Option<&AdapterSpec> {
    match &read.outcome {
        Ok(Found::Adapter(spec)) => Some(spec),
        Ok(Found::Checkpoint(_)) | Err(_) => None,
    }
}
