//! Which revision of a model or an adapter serves a call. All of a call's jobs run on one.

use std::sync::Arc;

use baton_core::{Error, Reason, Result};
use prost::Message;

use super::resume::{self, Pins};
use super::{Api, Call, Terms};
use crate::access::Settled;
use crate::fleet::Model;
use crate::limits;

/// How often one request is prepared. A second time is rare, so more than this shows a fleet that cannot serve it.
const MOST_TRIES: usize = 4;

/// A request's `model` and `revision`. Either may be empty.
pub(super) struct Wanted {
    name: String,
    pinned: String,
}

impl Wanted {
    pub(super) fn new(name: &str, pinned: &str) -> Self {
        Self { name: name.to_owned(), pinned: pinned.to_owned() }
    }

    fn check(&self) -> Result<()> {
        limits::check_names([("model", &self.name), ("revision", &self.pinned)])
    }
}

impl Api {
    /// What the call has settled on, or else what the catalog gives a new request.
    pub(super) fn find(&self, call: &Call, wanted: &Wanted) -> Result<Arc<Model>> {
        if let Some(model) = call.model() {
            return Ok(Arc::clone(model));
        }
        wanted.check()?;
        self.fleet.catalog().borrow().find(&wanted.name, &wanted.pinned)
    }

    /// The same for a call that needs no worker, which keeps to it from then on.
    pub(crate) fn settle(&self, call: &Call, name: &str, pinned: &str) -> Result<Arc<Model>> {
        let model = self.find(call, &Wanted::new(name, pinned))?;
        Ok(Arc::clone(&call.settled.get_or_init(|| Settled { model, _lease: None }).model))
    }

    /// What the first try of a resumed request ran on.
    pub(super) fn find_resumed(&self, wanted: &Wanted, pins: &Pins) -> Result<Arc<Model>> {
        wanted.check()?;
        let model = self.fleet.catalog().borrow().find_resumed(&wanted.name, &pins.revision)?;
        let (pinned, began_on) = (&wanted.pinned, &pins.revision);
        if pinned.is_empty() || pinned == began_on || *pinned == model.card.revision {
            return Ok(model);
        }
        Err(resume::mismatch(format!("revision is {pinned:?}, and the stream began on {began_on:?}")))
    }

    /// Runs `attempt`, which takes a request as far as the caller has nothing of it yet. If the revision of an
    /// unpinned request goes in that time, or is full while another has room, it runs again for another.
    pub(super) async fn begin<Request, Begun, Attempt>(
        &self,
        terms: Arc<Terms>,
        wanted: &Wanted,
        request: Request,
        attempt: impl Fn(Arc<Terms>, Request) -> Attempt,
    ) -> Result<Begun>
    where
        Request: Message + Default,
        Attempt: Future<Output = Result<Begun>>,
    {
        if !wanted.pinned.is_empty() || terms.call.model().is_some() {
            let begun = attempt(Arc::clone(&terms), request).await;
            return self.conclude(&terms, wanted, begun);
        }

        let encoded = request.encode_to_vec();
        let _charge = terms.call.account.charge(encoded.len());
        let mut terms = terms.spilling();
        let mut begun = attempt(Arc::clone(&terms), request).await;
        for _ in 1..MOST_TRIES {
            let Some(model) = begun.as_ref().err().and_then(|error| self.successor(&terms.model, error))
            else {
                break;
            };
            terms = terms.moved_to(model);
            let request = Request::decode(encoded.as_slice()).expect("the router encoded it");
            begun = attempt(Arc::clone(&terms), request).await;
        }
        self.conclude(&terms, wanted, begun)
    }

    /// What to prepare a request for next, if it failed for want of a worker of its revision.
    fn successor(&self, model: &Model, error: &Error) -> Option<Arc<Model>> {
        let catalog = self.fleet.catalog().borrow();
        let is_ready =
            |listed: &Arc<Model>| listed.card.revision == model.card.revision && listed.ready_workers > 0;
        match error.reason {
            Reason::RevisionNotFound => catalog.find_instead(model).ok(),
            // This is how the later jobs of a request hear that their revision is gone.
            Reason::Unavailable if !catalog.models().iter().any(is_ready) => {
                catalog.find_instead(model).ok().filter(|other| other.ready_workers > 0)
            }
            _ => None,
        }
    }

    /// Settles the call on the revision that it has begun on, or records its failure.
    fn conclude<T>(&self, terms: &Terms, wanted: &Wanted, begun: Result<T>) -> Result<T> {
        let Terms { call, model, record, .. } = terms;
        let begun =
            begun.map_err(|error| self.explain(error, wanted)).inspect_err(|error| record.fail(error))?;
        call.settled.get_or_init(|| Settled {
            model: Arc::clone(model),
            _lease: call.has_several_requests.then(|| self.fleet.lease(model)),
        });
        Ok(begun)
    }

    /// Puts the dispatcher's news that a revision is gone in the terms of what the caller asked for.
    fn explain(&self, error: Error, wanted: &Wanted) -> Error {
        if error.reason != Reason::RevisionNotFound {
            return error;
        }
        if wanted.pinned.is_empty() {
            return Error::new(
                Reason::Unavailable,
                "the model's revision changed while the request waited; retry",
            );
        }
        // The catalog's error names the revisions that are served.
        self.fleet.catalog().borrow().find(&wanted.name, &wanted.pinned).err().unwrap_or(error)
    }
}

/// What callers see of a worker's fingerprint. An adapter changes the tokens, so it changes this too.
pub(super) fn shown_fingerprint(model: &Model, of_worker: &str) -> String {
    match &model.adapter {
        Some(adapter) if !of_worker.is_empty() => {
            let mut hasher = blake3::Hasher::new_derive_key("baton fingerprint with adapter v1");
            hasher.update(&adapter.spec.digest.0).update(of_worker.as_bytes());
            hasher.finalize().to_hex()[..16].into()
        }
        _ => of_worker.to_owned(),
    }
}
