//! AddAdapter and RemoveAdapter, and the passing of adapter entries between workers.

use std::collections::BTreeSet;

use baton_core::{AdapterEntry, AdapterSpec, Error, Reason, Result};
use baton_dispatch::WorkerId;
use baton_proto::link::{Found, Version};
use baton_proto::v1::{AddAdapterRequest, AddAdapterResponse};
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::source_check::{SourceCheck, Subject, WorkerAnswer, unanswered};
use crate::fleet::model::NamedAdapter;
use crate::fleet::{FleetState, Worker};
use crate::limits;

/// An AddAdapter whose source the workers are reading. The name is registered only afterwards, so a failure
/// leaves nothing behind.
pub(super) struct Addition {
    model: String,
    name: String,
    replace: bool,
    unix_micros: u64,
    source_check: SourceCheck,
    reply: oneshot::Sender<Result<AddAdapterResponse>>,
}

/// An admin call that returns once the workers have stored its entries. Other routers learn the entries from
/// the workers.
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
            let source_check = SourceCheck::new(Subject::Adapter, source, self.readers(&model)?)?;
            Ok((model, source_check))
        });
        match checked {
            Ok((model, source_check)) => {
                self.admin.additions.push(Addition {
                    model,
                    name,
                    replace,
                    unix_micros,
                    source_check,
                    reply,
                });
            }
            Err(error) => {
                reply.send(Err(error)).ok();
            }
        }
    }

    pub(super) fn advance_additions(&mut self, now: Instant) {
        for mut addition in std::mem::take(&mut self.admin.additions) {
            if addition.reply.is_closed() {
                continue;
            }
            let Some(answers) = addition.source_check.advance(&mut self.workers) else {
                self.admin.additions.push(addition);
                continue;
            };
            match self.check_addition(&addition, &answers) {
                Ok(spec) => self.register_addition(now, addition, spec, &answers),
                Err(error) => {
                    addition.reply.send(Err(error)).ok();
                }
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

    /// Handles the adapter entries in a worker's update, and forwards new ones to the model's other workers.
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
        let new_entries = self.registry.merge(model, entries);
        if !new_entries.is_empty() {
            for (other_id, other) in self.workers.of_model(model) {
                if other_id != id {
                    other.register(&new_entries);
                }
            }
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

    /// The model's ready workers that have adapter slots. If all those with slots are draining, the draining
    /// ones.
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
            "no worker of {model:?} takes adapters; {advice} them with --allow-source and the folder, hub owner \
             or bucket that adapters come from"
        );
        Err(Error::new(Reason::BadSource, message))
    }

    /// Returns the adapter that the workers have read. The name is checked again, since other calls may have
    /// taken it meanwhile.
    fn check_addition(&self, addition: &Addition, answers: &[WorkerAnswer]) -> Result<AdapterSpec> {
        let Addition { model, name, replace, .. } = addition;
        let Some(spec) = answers.iter().find_map(adapter_of) else {
            return Err(answers
                .iter()
                .find_map(|answer| answer.outcome.clone().err())
                .unwrap_or_else(unanswered));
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

    fn register_addition(
        &mut self,
        now: Instant,
        addition: Addition,
        spec: AdapterSpec,
        answers: &[WorkerAnswer],
    ) {
        let Addition { model, name, unix_micros, reply, .. } = addition;
        let mut workers = 0;
        for answer in answers {
            if adapter_of(answer).is_some_and(|found| found.digest == spec.digest) {
                workers += 1;
                continue;
            }
            let cause =
                answer.outcome.as_ref().err().map_or("its source holds another", |error| &error.message);
            tracing::warn!(%model, "the worker at {} lacks the adapter {name:?}: {cause}", answer.address);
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
        let new_entries = self.registry.merge(model, &[entry]);
        for (_, worker) in self.workers.of_model(model) {
            worker.register(&new_entries);
        }
        registration.awaited.extend(self.adapter_workers(model));
        registration.entries.extend(new_entries);
        self.publish_catalog(now);
    }
}

fn adapter_of(answer: &WorkerAnswer) -> Option<&AdapterSpec> {
    match &answer.outcome {
        Ok(Found::Adapter(spec)) => Some(spec),
        Ok(Found::Checkpoint(_)) | Err(_) => None,
    }
}
