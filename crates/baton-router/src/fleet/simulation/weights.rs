//! A toy worker's adapters and switches.
//!
//! The source `/N` holds adapter N, and `/rN` the revision `rN`. Any other cannot be read.

use std::collections::{BTreeMap, BTreeSet};

use baton_core::{AdapterDigest, AdapterEntry, AdapterSpec, Error, Reason, Residence, Result};
use baton_proto::link::wire::admin_command::Kind;
use baton_proto::link::{AdapterResidence, Answer, Checkpoint, Found, Hello, Update, wire};
use rand::prelude::*;

/// The revision that every worker starts with.
pub(super) const FIRST_REVISION: &str = "r0";
/// A checkpoint that passes its check, and then fails to load.
pub(super) const UNLOADABLE: &str = "r9";
/// The name that workers' settings give an adapter.
pub(super) const CONFIGURED: &str = "configured";

fn adapter(number: u8) -> AdapterSpec {
    AdapterSpec { digest: AdapterDigest([number; 16]), source: format!("/{number}"), bytes: 1 << 20 }
}

#[derive(Clone, Copy, Default)]
pub(super) struct AdapterSettings {
    pub(super) slots: usize,
    configured: Option<u8>,
    unreadable: Option<u8>,
    /// Whether the worker reads an adapter when it is registered, or only when a job needs it.
    reads_ahead: bool,
}

impl AdapterSettings {
    pub(super) fn random(random: &mut StdRng) -> Self {
        let slots = *[0, 1, 1, 1, 2, 2, 4].choose(random).unwrap();
        let configured = *[None, Some(1), Some(1), Some(2)].choose(random).unwrap();
        let unreadable = random.random_bool(0.4).then(|| random.random_range(1..=3));
        Self { slots, configured: configured.filter(|_| slots > 0), unreadable, reads_ahead: random.random() }
    }
}

struct Switch {
    link: u64,
    id: u64,
    checkpoint: Checkpoint,
    is_loading: bool,
}

pub(super) struct Weights {
    pub(super) revision: String,
    pub(super) started_at: u64,
    pub(super) entries: BTreeMap<String, AdapterEntry>,
    /// The links that hold back the worker's switch.
    pub(super) holds: BTreeSet<u64>,
    settings: AdapterSettings,
    residences: BTreeMap<AdapterDigest, Residence>,
    switch: Option<Switch>,
    switched_to: Option<Checkpoint>,
    /// What the next update of every link will say.
    news: Update,
    /// The unsent answers to admin commands, each with its link.
    answers: Vec<(u64, Answer)>,
}

impl Weights {
    pub(super) fn new(settings: AdapterSettings) -> Self {
        let (started_at, entries, holds, residences, switch, switched_to, news, answers) = Default::default();
        let revision = FIRST_REVISION.into();
        let mut weights = Self {
            revision,
            started_at,
            entries,
            holds,
            settings,
            residences,
            switch,
            switched_to,
            news,
            answers,
        };
        if let Some(spec) = settings.configured.map(adapter) {
            weights.residences.insert(spec.digest, Residence::Host);
            let entry = AdapterEntry { name: CONFIGURED.into(), stamp: 0, adapter: Some(spec) };
            weights.entries.insert(CONFIGURED.into(), entry);
        }
        weights
    }

    pub(super) fn hello(&self) -> Hello {
        let held = |(&digest, &residence)| AdapterResidence { digest, residence };
        Hello {
            adapter_slots: self.settings.slots as u32,
            adapters: self.entries.values().cloned().collect(),
            residences: self.residences.iter().map(held).collect(),
            started_at: self.started_at,
            first_revision: FIRST_REVISION.into(),
            switched_to: self.switched_to.clone(),
            ..Hello::default()
        }
    }

    /// The part of any link's next update that is about weights.
    pub(super) fn take_news(&mut self) -> impl Fn(u64) -> Update + use<> {
        let news = std::mem::take(&mut self.news);
        let answers = std::mem::take(&mut self.answers);
        move |link| {
            let own = answers.iter().filter(|(asker, _)| *asker == link);
            Update { answers: own.map(|(_, answer)| answer.clone()).collect(), ..news.clone() }
        }
    }

    /// Gets a job's adapter into host memory.
    pub(super) fn provide(&mut self, spec: &AdapterSpec) -> Result<()> {
        assert!(self.settings.slots > 0, "a worker with no slots was sent an adapter");
        if !self.residences.contains_key(&spec.digest) {
            self.read_adapter(&spec.source)?;
        }
        Ok(())
    }

    pub(super) fn move_adapter(&mut self, digest: AdapterDigest, residence: Residence) {
        self.residences.insert(digest, residence);
        self.news.residences.push(AdapterResidence { digest, residence });
    }

    pub(super) fn register(&mut self, entry: AdapterEntry) {
        assert!(entry.stamp > 0, "an adapter from a worker's settings was passed on");
        if self.entries.get(&entry.name).is_some_and(|own| !entry.supersedes(own)) {
            return;
        }
        if let Some(spec) =
            entry.adapter.as_ref().filter(|_| self.settings.reads_ahead && self.settings.slots > 0)
        {
            self.provide(spec).ok();
        }
        self.entries.insert(entry.name.clone(), entry.clone());
        self.news.adapters.push(entry);
    }

    pub(super) fn handle_command(&mut self, link: u64, wire::AdminCommand { id, kind }: wire::AdminCommand) {
        let outcome = match kind.unwrap() {
            Kind::ReadAdapter(source) => self.read_adapter(&source).map(Found::Adapter),
            Kind::ReadCheckpoint(source) => match source.strip_prefix("/r") {
                Some(number) => {
                    Ok(Found::Checkpoint(Checkpoint { revision: format!("r{number}"), source, stamp: 0 }))
                }
                None => Err(Error::new(Reason::BadSource, "no checkpoint is there")),
            },
            Kind::SwitchTo(_) if self.is_switching() => {
                Err(Error::new(Reason::Unavailable, "it is switching"))
            }
            Kind::SwitchTo(checkpoint) if checkpoint.revision == self.revision => {
                Ok(Found::Checkpoint(self.switched_to.insert(checkpoint.into()).clone()))
            }
            Kind::SwitchTo(checkpoint) => {
                self.switch = Some(Switch { link, id, checkpoint: checkpoint.into(), is_loading: false });
                return;
            }
        };
        self.answers.push((link, Answer { id, outcome }));
    }

    pub(super) fn is_switching(&self) -> bool {
        self.switch.is_some()
    }

    pub(super) fn is_loading(&self) -> bool {
        self.switch.as_ref().is_some_and(|switch| switch.is_loading)
    }

    /// Whether a worker that has no job begins to load its new weights now.
    pub(super) fn begin_loading(&mut self) -> bool {
        let switch = self.switch.as_mut().filter(|_| self.holds.is_empty());
        switch.is_some_and(|switch| !std::mem::replace(&mut switch.is_loading, true))
    }

    /// Returns whether the new weights loaded. If so, the worker's adapters are left only in host memory.
    pub(super) fn finish_loading(&mut self) -> bool {
        let Switch { link, id, checkpoint, .. } = self.switch.take().unwrap();
        if checkpoint.revision == UNLOADABLE {
            let outcome = Err(Error::new(Reason::BadSource, "the weights do not load"));
            self.answers.push((link, Answer { id, outcome }));
            return false;
        }
        self.revision.clone_from(&checkpoint.revision);
        self.switched_to = Some(checkpoint);
        self.holds.clear();
        for residence in self.residences.values_mut() {
            *residence = Residence::Host;
        }
        true
    }

    fn read_adapter(&mut self, source: &str) -> Result<AdapterSpec> {
        let number = source.strip_prefix('/').and_then(|number| number.parse().ok());
        let number = number.filter(|&number| Some(number) != self.settings.unreadable);
        let spec = number.map(adapter).ok_or_else(|| Error::new(Reason::BadSource, "no adapter is there"))?;
        if !self.residences.contains_key(&spec.digest) {
            self.move_adapter(spec.digest, Residence::Host);
        }
        Ok(spec)
    }
}
