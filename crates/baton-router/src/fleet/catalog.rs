//! The models that the router has learnt from its workers, and which of them a request gets.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use baton_core::{Error, Reason, Result};
use baton_proto::v1::ModelStatus;
use tokio::time::Instant;

use super::addresses::ExpectedModels;
use super::model::{NamedAdapter, Revision, ServedModel};
use super::registry::AdaptersByModel;

/// A snapshot of the models and adapters that the fleet serves.
#[derive(Default)]
pub(crate) struct Catalog {
    /// Every revision of every base model, sorted by name, and then with the preferred revision first.
    models: Vec<Arc<ServedModel>>,
    adapters: AdaptersByModel,
    expected: ExpectedModels,
    /// Whether the router has tried every worker that it found at its start.
    has_started: bool,
    /// Counts the requests that found every revision of their model full, in order to spread them over the
    /// revisions.
    turns: AtomicU32,
}

/// What a model's or an adapter's name stands for.
struct ResolvedName<'a> {
    /// The revisions of the base model. Never empty.
    revisions: &'a [Arc<ServedModel>],
    adapter: Option<NamedAdapter>,
}

impl ResolvedName<'_> {
    fn ready_workers(&self, base: &ServedModel) -> u32 {
        if self.adapter.is_some() { base.ready_adapter_workers } else { base.ready_workers }
    }

    fn is_served_by(&self, base: &ServedModel) -> bool {
        self.adapter.is_none() || base.takes_adapters
    }

    fn on(&self, base: &Arc<ServedModel>) -> Arc<ServedModel> {
        match &self.adapter {
            Some(adapter) => Arc::new(base.with_adapter(adapter.clone())),
            None => Arc::clone(base),
        }
    }

    /// Chooses the first ready revision with room. If all are full, each gets requests in proportion to its
    /// ready workers. If none is ready, this is the one likeliest to become so. `left` is a revision that the
    /// request has just failed on, and is chosen only if no other will do.
    fn choose(&self, left: Option<&str>, turns: &AtomicU32) -> Arc<ServedModel> {
        let ready = self.revisions.iter().filter(|base| self.ready_workers(base) > 0);
        let mut ready: Vec<_> = ready.collect();
        if ready.len() > 1 {
            ready.retain(|base| Some(base.card.revision.as_str()) != left);
        }
        let with_room = ready.iter().copied().find(|base| !base.is_full());
        let others = self.revisions.iter().filter(|base| Some(base.card.revision.as_str()) != left);
        let awaited = || others.min_by_key(|base| (!self.is_served_by(base), base.ready_workers == 0));
        let chosen = with_room.or_else(|| self.in_turn(&ready, turns)).or_else(awaited);
        self.on(chosen.unwrap_or(&self.revisions[0]))
    }

    /// Weighted round robin: each of `ready` has as many turns in a round as it has ready workers.
    fn in_turn<'b>(&self, ready: &[&'b Arc<ServedModel>], turns: &AtomicU32) -> Option<&'b Arc<ServedModel>> {
        let turns_of =
            |&base: &&'b Arc<ServedModel>| std::iter::repeat_n(base, self.ready_workers(base) as usize);
        let mut round = ready.iter().flat_map(turns_of);
        let turn = (turns.fetch_add(1, Ordering::Relaxed) as usize).checked_rem(round.clone().count())?;
        round.nth(turn)
    }

    fn pinned(&self, name: &str, pinned: &str) -> Result<Arc<ServedModel>> {
        let revision = Revision::parse(pinned);
        let digest = self.adapter.as_ref().map(|adapter| adapter.spec.digest);
        let served = self.revisions.iter().filter(|base| self.is_served_by(base));
        if revision.adapter.is_none_or(|pinned| Some(pinned) == digest)
            && let Some(base) = served.clone().find(|base| base.card.revision == revision.base)
        {
            return Ok(self.on(base));
        }
        let served: Vec<_> = served.map(|base| self.on(base).revision()).collect();
        let name = if name.is_empty() { &self.revisions[0].card.name } else { name };
        let message = format!(
            "revision is {pinned:?}; the fleet serves {name:?} at {served:?}; pin one of those, or none"
        );
        Err(Error::new(Reason::RevisionNotFound, message))
    }
}

impl Catalog {
    pub(super) fn new(
        mut models: Vec<ServedModel>,
        adapters: AdaptersByModel,
        expected: ExpectedModels,
        has_started: bool,
    ) -> Self {
        models.sort_by(|one, other| {
            let by_name = one.card.name.cmp(&other.card.name);
            by_name.then(other.preference.cmp(&one.preference)).then(one.key().cmp(&other.key()))
        });
        let models = models.into_iter().map(Arc::new).collect();
        let catalog = Self { models, adapters, expected, has_started, turns: AtomicU32::new(0) };
        for revisions in catalog.by_name() {
            let ready_workers = revisions.iter().map(|model| i64::from(model.ready_workers)).sum();
            revisions[0].metrics.ready_workers.set(ready_workers);
        }
        catalog
    }

    /// Every revision of every base model.
    pub(crate) fn models(&self) -> &[Arc<ServedModel>] {
        &self.models
    }

    /// What ListModels shows: the base models, and then each adapter in order of name, on each revision that
    /// takes adapters.
    pub(crate) fn listed(&self) -> Vec<Arc<ServedModel>> {
        let names: BTreeSet<&str> = self.adapters.values().flat_map(|adapters| adapters.names()).collect();
        let mut listed = self.models.clone();
        for name in names.into_iter().filter(|name| self.revisions_of(name).is_none()) {
            let Some(named) = self.adapter(name) else { continue };
            let served = named.revisions.iter().filter(|base| named.is_served_by(base));
            listed.extend(served.map(|base| named.on(base)));
        }
        listed
    }

    /// The traffic of each base model, in order of name.
    pub(super) fn statuses(&self, now: Instant) -> Vec<ModelStatus> {
        self.by_name().map(|revisions| revisions[0].metrics.status(&revisions[0].card.name, now)).collect()
    }

    pub(crate) fn has_started(&self) -> bool {
        self.has_started
    }

    /// Whether the router has started, and a worker takes new requests.
    pub(crate) fn is_ready(&self) -> bool {
        self.has_started && self.models.iter().any(|model| model.ready_workers > 0)
    }

    /// The model for a new request. An unpinned request gets the preferred revision that has room.
    pub(crate) fn find(&self, name: &str, pinned_revision: &str) -> Result<Arc<ServedModel>> {
        let named = self.named(name)?;
        if pinned_revision.is_empty() {
            return Ok(named.choose(None, &self.turns));
        }
        named.pinned(name, pinned_revision).or_else(|error| self.check_started().and(Err(error)))
    }

    /// Another revision for an unpinned request that had not begun when `left` disappeared or turned out to
    /// be full. The request has been admitted, so it keeps its adapter even if the adapter's name has since
    /// changed hands.
    pub(crate) fn find_instead(&self, left: &ServedModel) -> Result<Arc<ServedModel>> {
        let named = ResolvedName {
            revisions: self.base_model("model", &left.card.name)?,
            adapter: left.adapter.clone(),
        };
        Ok(named.choose(Some(&left.card.revision), &self.turns))
    }

    /// The model that a resumed request began on. `revision` is what [`ServedModel::revision`] gave at the
    /// time.
    pub(crate) fn find_resumed(&self, name: &str, revision: &str) -> Result<Arc<ServedModel>> {
        let Revision { base, adapter } = Revision::parse(revision);
        for model in self.models.iter().filter(|model| model.card.revision == base) {
            let Some(digest) = adapter else {
                if name.is_empty() || name == model.card.name {
                    return Ok(Arc::clone(model));
                }
                continue;
            };
            let adapters = self.adapters.get(&model.card.name);
            if let Some(adapter) = adapters.and_then(|adapters| adapters.former(name, digest)) {
                return Ok(Arc::new(model.with_adapter(adapter)));
            }
        }
        if !name.is_empty() || self.models.is_empty() {
            self.named(name)?;
        }
        self.check_started()?;
        let message = format!(
            "resume is for the model revision {revision:?}, which the fleet does not serve under this name; \
             send the request again without resume"
        );
        Err(Error::new(Reason::ResumeMismatch, message))
    }

    /// The revisions of each base model.
    pub(super) fn by_name(&self) -> impl Iterator<Item = &[Arc<ServedModel>]> {
        self.models.chunk_by(|one, other| one.card.name == other.card.name)
    }

    /// The revision that unpinned requests for this adapter get while it has room. Empty if the base model is
    /// not listed.
    pub(super) fn preferred_revision(&self, base_model: &str, adapter: NamedAdapter) -> String {
        let revisions = self.revisions_of(base_model).unwrap_or_default();
        let preferred = revisions.iter().find(|base| base.ready_adapter_workers > 0).or(revisions.first());
        preferred.map(|base| base.with_adapter(adapter).revision()).unwrap_or_default()
    }

    /// The revisions of the base model `name`, or of the only base model if `name` is empty. `field` is for
    /// error messages.
    pub(super) fn base_model(&self, field: &str, name: &str) -> Result<&[Arc<ServedModel>]> {
        if self.models.is_empty() {
            return Err(Error::new(Reason::Unavailable, "no worker is ready yet; retry shortly"));
        }
        let name = if name.is_empty() { self.only_name(field)? } else { name };
        self.revisions_of(name).ok_or_else(|| self.unknown(field, name))
    }

    /// Whether a base model has this name, or is expected to.
    pub(super) fn is_base_model(&self, name: &str) -> bool {
        self.revisions_of(name).is_some() || self.expected.names.contains(name)
    }

    /// Resolves a request's `model`. If a base model and an adapter share the name, the base model wins.
    fn named(&self, name: &str) -> Result<ResolvedName<'_>> {
        if self.revisions_of(name).is_none()
            && let Some(named) = self.adapter(name)
        {
            return Ok(named);
        }
        Ok(ResolvedName { revisions: self.base_model("model", name)?, adapter: None })
    }

    fn revisions_of(&self, name: &str) -> Option<&[Arc<ServedModel>]> {
        self.by_name().find(|revisions| revisions[0].card.name == name)
    }

    /// Finds an adapter by name. If workers' settings give the name to adapters of two base models, the first
    /// base model wins.
    fn adapter(&self, name: &str) -> Option<ResolvedName<'_>> {
        self.by_name().find_map(|revisions| {
            let spec = self.adapters.get(&revisions[0].card.name)?.get(name)?.clone();
            Some(ResolvedName { revisions, adapter: Some(NamedAdapter { name: name.to_owned(), spec }) })
        })
    }

    /// The error for a name that is not listed.
    fn unknown(&self, field: &str, name: &str) -> Error {
        if let Err(error) = self.check_started() {
            return error;
        }
        let has_it = |base: &String| self.adapters.get(base).is_some_and(|known| known.get(name).is_some());
        if self.expected.names.iter().any(|base| base == name || has_it(base)) {
            let message = format!("no worker of the model {name:?} is ready; retry once one is");
            return Error::new(Reason::Unavailable, message);
        }
        let served = self.served_names();
        let adapters = served.iter().filter_map(|&base| self.adapters.get(base));
        let served = match adapters.flat_map(|adapters| adapters.names()).next() {
            Some(_) => format!("{served:?} and the adapters that it lists"),
            None => format!("{served:?}"),
        };
        if self.expected.any_name {
            let known = format!("the fleet serves {served} so far, and some workers have not answered yet");
            let message = format!("{field} is {name:?}; {known}; check the name, or retry shortly");
            return Error::new(Reason::Unavailable, message);
        }
        Error::new(Reason::ModelNotFound, format!("{field} is {name:?}; the fleet serves {served}"))
    }

    /// Fails until the router has tried every worker. Before that, a name missing from the catalog may only
    /// be late.
    pub(super) fn check_started(&self) -> Result<()> {
        if self.has_started {
            return Ok(());
        }
        Err(Error::new(Reason::Unavailable, "the router is still finding its workers; retry shortly"))
    }

    fn only_name(&self, field: &str) -> Result<&str> {
        self.check_started()?;
        match *self.served_names() {
            [name] => Ok(name),
            ref names => Err(Error::invalid(format!("{field} is empty; it must be one of {names:?}"))),
        }
    }

    /// The names of the base models that have workers or, if none has, of all that are listed.
    fn served_names(&self) -> Vec<&str> {
        let any = self.models.iter().any(|model| model.has_workers);
        let served = self.models.iter().filter(|model| model.has_workers == any);
        served.map(|model| model.card.name.as_str()).collect::<BTreeSet<_>>().into_iter().collect()
    }
}
