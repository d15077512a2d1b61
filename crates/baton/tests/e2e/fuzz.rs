//! A real worker, sent jobs that were damaged on the link.

#[path = "../../../baton-router/tests/router/support/garble.rs"]
mod garble;

use baton_check::mixed_jobs;
use baton_core::{Reason, Report};
use baton_proto::link::wire;
use rand::prelude::*;

use crate::link::Link;
use crate::process::{Server, tiny};

#[tokio::test]
async fn a_garbled_job_runs_or_is_refused_and_changes_no_other() {
    let worker = Server::worker(&tiny("llama3"), &["--kv-tokens", "4096"]).await;
    let mut link = Link::dial(&worker).await;
    let sound = mixed_jobs();
    let expected = link.run(&sound).await;

    let random = &mut StdRng::seed_from_u64(0);
    let mut mixed = Vec::new();
    for job in sound.iter().cycle().take(600) {
        mixed.extend(garble::garbled(&wire::Start::new(0, job), random).take_job());
    }
    let middle = mixed.len() / 2;
    mixed.splice(middle..middle, sound.iter().cloned());
    let outcomes = link.run(&mixed).await;

    for (outcome, expected) in outcomes[middle..].iter().zip(expected) {
        assert_eq!(outcome.results, expected.results);
    }
    let mut refused = 0;
    for (job, outcome) in mixed.iter().zip(&outcomes) {
        if let Some(Report::Failed(error)) = outcome.results.last() {
            assert!(
                matches!(error.reason, Reason::InvalidRequest | Reason::ContextTooLong),
                "{error}: {job:?}"
            );
            refused += 1;
        }
    }
    assert!((50..mixed.len() - 50).contains(&refused), "{refused} of {} were refused", mixed.len());
}
