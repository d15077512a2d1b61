//! Chooses the revision of a model or an adapter that serves a call. All jobs of a call run on the same
//! revision.

use std::sync::Arc;

use baton_core::{Error, Reason, Result};
use prost::Message;

use super::resume::{self, PinnedSettings};
use super::{Api, Call, RequestContext};
use crate::access::ChosenModel;
use crate::fleet::ServedModel;
use crate::limits;

/// The most times that one request is prepared. Even a second time is rare, so more than this means that the
/// fleet cannot serve it.
const MAX_TRIES: usize = 4;

/// A request's `model` and `revision`. Either may be empty.
pub(super) struct ModelSelector {
    name: String,
    pinned: String,
}

impl ModelSelector {
    pub(super) fn new(name: &str, pinned: &str) -> Self {
        Self { name: name.to_owned(), pinned: pinned.to_owned() }
    }

    fn check(&self) -> Result<()> {
        limits::check_names([("model", &self.name), ("revision", &self.pinned)])
    }
}

impl Api {
    /// The model that the call has already chosen, or else the one that the catalog gives a new request.
    pub(super) fn find(&self, call: &Call, selector: &ModelSelector) -> Result<Arc<ServedModel>> {
        if let Some(model) = call.model() {
            return Ok(Arc::clone(model));
        }
        selector.check()?;
        self.fleet.catalog().borrow().find(&selector.name, &selector.pinned)
    }

    /// Finds the model of a call that needs no worker, and fixes it for the rest of the call.
    pub(crate) fn choose_model(&self, call: &Call, name: &str, pinned: &str) -> Result<Arc<ServedModel>> {
        let model = self.find(call, &ModelSelector::new(name, pinned))?;
        Ok(Arc::clone(&call.chosen_model.get_or_init(|| ChosenModel { model, _lease: None }).model))
    }

    /// The model that the original of a resumed request ran on.
    pub(super) fn find_resumed(
        &self,
        selector: &ModelSelector,
        original: &PinnedSettings,
    ) -> Result<Arc<ServedModel>> {
        selector.check()?;
        let model = self.fleet.catalog().borrow().find_resumed(&selector.name, &original.revision)?;
        let pinned = &selector.pinned;
        let began_on = &original.revision;
        if pinned.is_empty() || pinned == began_on || *pinned == model.card.revision {
            return Ok(model);
        }
        Err(resume::mismatch(format!("revision is {pinned:?}, and the stream began on {began_on:?}")))
    }

    /// Runs `attempt`, which takes a request up to the point where the caller would first see output. If an
    /// unpinned request's revision disappears meanwhile, or is full while another has room, `attempt` runs
    /// again for another revision.
    pub(super) async fn try_revisions<Request, Begun, Attempt>(
        &self,
        context: Arc<RequestContext>,
        selector: &ModelSelector,
        request: Request,
        attempt: impl Fn(Arc<RequestContext>, Request) -> Attempt,
    ) -> Result<Begun>
    where
        Request: Message + Default,
        Attempt: Future<Output = Result<Begun>>,
    {
        if !selector.pinned.is_empty() || context.call.model().is_some() {
            let begun = attempt(Arc::clone(&context), request).await;
            return self.finish_attempts(&context, selector, begun);
        }

        let encoded = request.encode_to_vec();
        let _charge = context.call.account.charge(encoded.len());
        let mut context = context.spilling();
        let mut begun = attempt(Arc::clone(&context), request).await;
        for _ in 1..MAX_TRIES {
            let Some(model) =
                begun.as_ref().err().and_then(|error| self.next_revision(&context.model, error))
            else {
                break;
            };
            context = context.moved_to(model);
            let request = Request::decode(encoded.as_slice()).expect("the router encoded it");
            begun = attempt(Arc::clone(&context), request).await;
        }
        self.finish_attempts(&context, selector, begun)
    }

    /// The revision to try next, if `error` means that `model` has no worker for the request.
    fn next_revision(&self, model: &ServedModel, error: &Error) -> Option<Arc<ServedModel>> {
        let catalog = self.fleet.catalog().borrow();
        let is_ready = |listed: &Arc<ServedModel>| {
            listed.card.revision == model.card.revision && listed.ready_workers > 0
        };
        match error.reason {
            Reason::RevisionNotFound => catalog.find_instead(model).ok(),
            // A request whose earlier jobs had begun gets UNAVAILABLE when its revision is gone.
            Reason::Unavailable if !catalog.models().iter().any(is_ready) => {
                catalog.find_instead(model).ok().filter(|other| other.ready_workers > 0)
            }
            _ => None,
        }
    }

    /// Fixes the call's model to the revision that it has begun on, or records its failure.
    fn finish_attempts<T>(
        &self,
        context: &RequestContext,
        selector: &ModelSelector,
        begun: Result<T>,
    ) -> Result<T> {
        let RequestContext { call, model, record, .. } = context;
        let begun = begun
            .map_err(|error| self.restate_lost_revision(error, selector))
            .inspect_err(|error| record.fail(error))?;
        call.chosen_model.get_or_init(|| ChosenModel {
            model: Arc::clone(model),
            _lease: call.has_several_requests.then(|| self.fleet.lease(model)),
        });
        Ok(begun)
    }

    /// Rewords the dispatcher's error that a revision is gone, according to whether the caller pinned one.
    fn restate_lost_revision(&self, error: Error, selector: &ModelSelector) -> Error {
        if error.reason != Reason::RevisionNotFound {
            return error;
        }
        if selector.pinned.is_empty() {
            return Error::new(
                Reason::Unavailable,
                "the model's revision changed while the request waited; retry",
            );
        }
        // The catalog's error names the revisions that are served.
        self.fleet.catalog().borrow().find(&selector.name, &selector.pinned).err().unwrap_or(error)
    }
}

/// The fingerprint that callers see. An adapter changes the tokens, so its digest is mixed into the worker's
/// fingerprint.
pub(super) fn public_fingerprint(model: &ServedModel, of_worker: &str) -> String {
    match &model.adapter {
        Some(adapter) if !of_worker.is_empty() => {
            let mut hasher = blake3::Hasher::new_derive_key("baton fingerprint with adapter v1");
            hasher.update(&adapter.spec.digest.0).update(of_worker.as_bytes());
            hasher.finalize().to_hex()[..16].into()
        }
        _ => of_worker.to_owned(),
    }
}
