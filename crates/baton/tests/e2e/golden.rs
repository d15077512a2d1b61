//! The promise across releases: workers with the same fingerprint always give the same results.
//!
//! This covers what lies between the kernels and the sampling rules, which have golden files of their own.

use baton_check::{GoldenCases, GoldenFile, digest_bits, mixed_jobs};
use baton_core::{Report, TokenLogprob};

use crate::diffusion;
use crate::link::Link;
use crate::process::{Server, tiny};

/// Every number in a result.
fn numbers(report: &Report) -> Vec<f32> {
    let entry = |entry: &TokenLogprob| [entry.token.0 as f32, entry.logprob];
    let mut numbers = Vec::new();
    match report {
        Report::Token { drawn, unmask_step, .. } => {
            numbers.push(drawn.token.0 as f32);
            numbers.extend(drawn.logprob);
            numbers.extend(drawn.top.iter().flat_map(entry));
            numbers.extend(unmask_step.map(|step| step as f32));
        }
        Report::Scored(scored) => {
            numbers.extend(scored.token.iter().chain(&scored.top).flat_map(entry));
            numbers.extend(&scored.logits);
        }
        Report::Embedded(embedding) => numbers.extend(embedding),
        other => panic!("{other:?}"),
    }
    numbers
}

#[tokio::test]
async fn a_fingerprint_gives_the_results_that_are_recorded_for_it() {
    let mut found = GoldenCases::new();
    for (model, jobs) in [("llama", mixed_jobs()), ("sdar", diffusion::jobs())] {
        let worker = Server::worker(&tiny(model), &["--threads=1"]).await;
        let mut link = Link::dial(&worker).await;
        let mut digests = Vec::new();
        for outcome in link.run(&jobs).await {
            let all: Vec<f32> = outcome.results.iter().flat_map(numbers).collect();
            digests.push(digest_bits(&all));
        }
        found.insert(format!("{model} with fingerprint {}", link.hello.fingerprint), digests.join(" "));
    }
    // The file's own version stays: a higher version of the numerics or of decoding makes new cases.
    if let Err(error) = GoldenFile::new("fingerprints", 1).check(&found) {
        panic!("{error}");
    }
}
