//! A fake worker's adapters and switches. An adapter's digest follows from its source, and a checkpoint's revision
//! is the last part of its source.

use std::collections::{BTreeMap, BTreeSet};

use baton_core::{AdapterDigest, AdapterEntry, AdapterSpec, Error, Job, Reason, Residence, Result};
use baton_proto::link::wire::admin_command::Kind;
use baton_proto::link::{AdapterResidence, Answer, Checkpoint, Found, Hello, Update, Version, wire};

use super::State;

/// The adapter that a fake worker finds at `source`.
pub(crate) fn adapter(source: &str) -> AdapterSpec {
    let digest = AdapterDigest(*blake3::hash(source.as_bytes()).as_bytes().first_chunk().unwrap());
    AdapterSpec { digest, source: source.into(), bytes: 1 << 20 }
}

#[derive(Default)]
pub(super) struct Admin {
    residences: BTreeMap<AdapterDigest, Residence>,
    /// All that has changed, for each link to pass on.
    entry_log: Vec<AdapterEntry>,
    residence_log: Vec<AdapterResidence>,
    /// By link.
    answers: BTreeMap<u64, Vec<Answer>>,
    /// The links that hold a switch back.
    holds: BTreeSet<u64>,
    switch: Option<Switch>,
    /// Both are set by its first switch.
    first_revision: Option<String>,
    switched_to: Option<Checkpoint>,
    finished_switches: usize,
}

struct Switch {
    link: u64,
    id: u64,
    checkpoint: Checkpoint,
    was_draining: bool,
}

/// How much a link has passed on.
pub(super) struct Cursor {
    entries: usize,
    residences: usize,
    finished_switches: usize,
}

impl Cursor {
    pub(super) fn at_hello(State { admin, .. }: &State) -> Self {
        let entries = admin.entry_log.len();
        let residences = admin.residence_log.len();
        Self { entries, residences, finished_switches: admin.finished_switches }
    }

    pub(super) fn is_before_a_switch(&self, state: &State) -> bool {
        self.finished_switches < state.admin.finished_switches
    }

    pub(super) fn advance(&mut self, link: u64, state: &mut State) -> Update {
        let update = Update {
            adapters: state.admin.entry_log[self.entries..].to_vec(),
            residences: state.admin.residence_log[self.residences..].to_vec(),
            answers: state.admin.answers.remove(&link).unwrap_or_default(),
            ..Update::default()
        };
        *self = Self::at_hello(state);
        update
    }
}

impl State {
    /// Gives it an adapter as `--adapter` does.
    pub(crate) fn configure_adapter(&mut self, name: &str, source: &str) {
        let entry = AdapterEntry { name: name.into(), stamp: 0, adapter: Some(adapter(source)) };
        self.adapters.insert(name.into(), entry);
        self.move_adapter(adapter(source).digest, Residence::Host);
    }

    pub(crate) fn residence(&self, source: &str) -> Residence {
        self.admin.residences.get(&adapter(source).digest).copied().unwrap_or_default()
    }

    pub(super) fn admin_hello(&self) -> Hello {
        if self.version < Version::ADAPTERS {
            return Hello::default();
        }
        let residences = self.admin.residences.iter();
        Hello {
            adapter_slots: self.adapter_slots,
            adapters: self.adapters.values().cloned().collect(),
            residences: residences
                .map(|(&digest, &residence)| AdapterResidence { digest, residence })
                .collect(),
            started_at: self.started_at,
            first_revision: self.admin.first_revision.as_ref().unwrap_or(&self.card.revision).clone(),
            switched_to: self.admin.switched_to.clone(),
            ..Hello::default()
        }
    }

    pub(super) fn load_adapter_of(&mut self, job: &Job) -> Result<()> {
        let Some(spec) = &job.adapter else { return Ok(()) };
        assert!(self.version >= Version::ADAPTERS && self.adapter_slots > 0, "the worker takes no adapters");
        if !self.admin.residences.contains_key(&spec.digest) {
            self.check_readable(&spec.source)?;
        }
        self.move_adapter(spec.digest, Residence::Device);
        Ok(())
    }

    pub(super) fn register(&mut self, entries: wire::AdapterEntries) {
        assert!(self.version >= Version::ADAPTERS, "entries need a later version");
        for entry in entries.entries {
            let entry = AdapterEntry::try_from(entry).unwrap();
            if self.adapters.get(&entry.name).is_some_and(|own| !entry.supersedes(own)) {
                continue;
            }
            if let Some(spec) = entry.adapter.as_ref().filter(|_| self.adapter_slots > 0) {
                self.read_adapter(&spec.source).ok();
            }
            self.adapters.insert(entry.name.clone(), entry.clone());
            self.admin.entry_log.push(entry);
        }
    }

    pub(super) fn handle_admin(&mut self, link: u64, wire::AdminCommand { id, kind }: wire::AdminCommand) {
        assert!(self.version >= Version::ADAPTERS, "an admin command needs a later version");
        let outcome = match kind.unwrap() {
            Kind::ReadAdapter(source) => self.read_adapter(&source).map(Found::Adapter),
            Kind::ReadCheckpoint(source) => self.read_checkpoint(&source).map(Found::Checkpoint),
            Kind::SwitchTo(checkpoint) => {
                self.switches += 1;
                let checkpoint = Checkpoint::from(checkpoint);
                match self.read_checkpoint(&checkpoint.source) {
                    Err(error) => Err(error),
                    Ok(_) if self.admin.switch.is_some() => Err(Error::invalid("it is switching already")),
                    Ok(found) if found.revision == self.card.revision => {
                        self.admin.switched_to = Some(checkpoint.clone());
                        Ok(Found::Checkpoint(checkpoint))
                    }
                    Ok(_) => {
                        let was_draining = std::mem::replace(&mut self.draining, true);
                        self.admin.switch = Some(Switch { link, id, checkpoint, was_draining });
                        return;
                    }
                }
            }
        };
        self.admin.answers.entry(link).or_default().push(Answer { id, outcome });
    }

    pub(super) fn hold_switch(&mut self, link: u64, holds: bool) {
        if holds {
            self.admin.holds.insert(link)
        } else {
            self.admin.holds.remove(&link)
        };
    }

    /// Whether it has switched just now.
    pub(super) fn try_switch(&mut self) -> bool {
        let is_free = self.jobs.is_empty() && self.admin.holds.is_empty() && !self.delays_switch;
        let Some(Switch { link, id, checkpoint, was_draining }) = self.admin.switch.take_if(|_| is_free)
        else {
            return false;
        };
        self.draining = was_draining;
        if let Some(error) = self.switch_failure.take() {
            self.admin.answers.entry(link).or_default().push(Answer { id, outcome: Err(error) });
            return false;
        }
        let old_revision = std::mem::replace(&mut self.card.revision, checkpoint.revision.clone());
        self.admin.first_revision.get_or_insert(old_revision);
        self.admin.switched_to = Some(checkpoint);
        self.admin.finished_switches += 1;
        self.instance = rand::random();
        self.pages.clear();
        true
    }

    fn check_readable(&self, source: &str) -> Result<()> {
        if source.is_empty() || self.unreadable.contains(&source) {
            return Err(Error::new(Reason::BadSource, format!("cannot read {source:?}")));
        }
        Ok(())
    }

    fn read_adapter(&mut self, source: &str) -> Result<AdapterSpec> {
        self.check_readable(source)?;
        self.move_adapter(adapter(source).digest, self.residence(source).max(Residence::Host));
        Ok(adapter(source))
    }

    fn read_checkpoint(&self, source: &str) -> Result<Checkpoint> {
        self.check_readable(source)?;
        Ok(Checkpoint {
            source: source.into(),
            revision: source.rsplit('/').next().unwrap().into(),
            stamp: 0,
        })
    }

    fn move_adapter(&mut self, digest: AdapterDigest, residence: Residence) {
        if self.admin.residences.insert(digest, residence) != Some(residence) {
            self.admin.residence_log.push(AdapterResidence { digest, residence });
        }
    }
}
