//! Models with a recurrent state, in real workers: through the cache, drafts, preemption and a crash.

use std::fs;

use baton_check::mixed_jobs;
use baton_core::{JobSpec, PageHash, Report, Task, TokenId};
use baton_proto::v1::GenerateRequest;
use rustix::process::Signal;
use tempfile::TempDir;

use crate::caller::continue_ids;
use crate::equivalence::Plain;
use crate::handoff::drain;
use crate::link::Link;
use crate::process::{Server, tiny, worker_command};
use crate::telemetry::total;

const PAGE: usize = 16;

#[tokio::test]
async fn no_draft_chunk_size_pool_or_rank_count_changes_a_bit() {
    for (model, draft) in [("qwen3_5", "qwen3_5"), ("nemotron_h", "granitemoehybrid")] {
        let workers = |flags: &[&str]| worker_command(&tiny(model), flags);
        let plain = Plain::record(&workers).await;
        let draft = format!("--speculate={}", tiny(draft));
        for flags in [[&draft[..], "--tensor-parallel=4"], ["--prefill-tokens=1", "--speculate=off"]] {
            assert_eq!(plain.compare(workers(&flags)).await, Ok(0), "{model} {flags:?}");
        }
        // There is room for one sequence with its two states, so nearly nothing stays cached.
        let worker = Server::start(&mut workers(&["--kv-tokens=208", "--prefill-tokens=7"])).await;
        plain.run_whole(&mut Link::dial(&worker).await).await.unwrap();
    }
}

/// A greedy generation of `tokens` tokens.
fn job(prompt: Vec<TokenId>, salt: &str, tokens: u32) -> JobSpec {
    let mut job = JobSpec { prompt, cache_root: PageHash::root("", salt), ..mixed_jobs().remove(0) };
    let Task::Generate(generation) = &mut job.task else { panic!() };
    generation.choices = vec![Some(vec![])];
    generation.stopping.max_tokens = Some(tokens);
    generation.stopping.context_limit = 512;
    job
}

fn text(family: u32, length: u32) -> Vec<TokenId> {
    (0..length).map(|at| TokenId(40 + (31 * family + at * at) % 300)).collect()
}

#[tokio::test]
async fn a_second_turn_computes_at_most_two_pages_before_its_first_changed_token() {
    let worker = Server::worker(&tiny("qwen3_next"), &[]).await;
    let mut link = Link::dial(&worker).await;
    let prompt = text(1, 101);
    let token =
        |report: &Report| if let Report::Token { drawn, .. } = report { Some(drawn.token) } else { None };
    let first = link.run(&[job(prompt.clone(), "", 70)]).await.remove(0);
    let whole_turn: Vec<TokenId> =
        prompt.iter().copied().chain(first.results.iter().filter_map(token)).collect();
    // A template may keep the reply, or rewrite it from within the prompt's end.
    for kept in [whole_turn.len(), prompt.len(), prompt.len() - 9] {
        let second = [&whole_turn[..kept], &text(kept as u32, 40)].concat();
        let cached = link.run(&[job(second.clone(), "", 8)]).await.remove(0);
        let computed = kept - cached.cached_tokens as usize;
        assert!(computed <= 2 * PAGE, "{computed} tokens before token {kept} were computed again");
        assert_eq!(cached.results, link.run(&[job(second, &kept.to_string(), 8)]).await.remove(0).results);
    }
}

#[tokio::test]
async fn requests_that_share_a_system_prompt_compute_it_at_most_twice() {
    let worker = Server::worker(&tiny("granitemoehybrid"), &[]).await;
    let mut link = Link::dial(&worker).await;
    let jobs =
        |salt| (2..8).map(move |user| job([text(1, 10 * PAGE as u32), text(user, 70)].concat(), salt, 4));
    let together = link.run(&jobs("together").collect::<Vec<_>>()).await;
    let mut in_turn = Vec::new();
    for job in jobs("in turn") {
        in_turn.extend(link.run(&[job]).await);
    }
    for outcomes in [&together, &in_turn] {
        let cached: Vec<usize> = outcomes.iter().map(|outcome| outcome.cached_tokens as usize).collect();
        assert!(cached.iter().filter(|&&tokens| tokens < 10 * PAGE).count() <= 2, "{cached:?}");
    }
    assert!(together.iter().zip(&in_turn).all(|(one, other)| one.results == other.results));
}

/// A tiny model with a context in which a stream lasts long enough to be moved.
fn with_long_context(model: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for file in fs::read_dir(tiny(model)).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
    }
    let path = folder.path().join("config.json");
    let longer = fs::read_to_string(&path).unwrap().replace("embeddings\": 512", "embeddings\": 4096");
    fs::write(path, longer).unwrap();
    folder
}

#[tokio::test]
async fn a_stream_takes_its_cache_along_in_a_drain_and_keeps_its_bits_after_a_kill() {
    for model in ["nemotron_h", "deepseek_v3"] {
        let folder = with_long_context(model);
        let model = folder.path().to_str().unwrap();
        let old = Server::worker(model, &["--speculate=off"]).await;
        let flags = ["--speculate=off", "--tensor-parallel=2", "--http-listen=127.0.0.1:0"];
        let mut new = Server::worker(model, &flags).await;
        let router = Server::router(&[&old, &new], &[]).await;
        let request = |salt: &str| GenerateRequest {
            logprobs: true,
            cache_salt: salt.into(),
            ..continue_ids((0..600).map(|at| 40 + 7 * at % 300), 3000)
        };
        let begin_on_old = async |new: &Server, salt: &str| {
            drain(&router, &old, true).await;
            drain(&router, new, false).await;
            let mut call = router.open(request(salt)).await;
            call.read_tokens(2).await;
            drain(&router, new, true).await;
            call
        };
        let expected = router.complete(request("plain")).await.unwrap().choices;

        let mut drained = begin_on_old(&new, "drained").await;
        drain(&router, &old, false).await;
        assert_eq!(drained.finish().await.handoffs, 1);
        assert_eq!(drained.choices, expected);
        // A hit counts only if a snapshot came with the pages.
        assert!(total(&new.metrics().await, "baton_worker_cached_tokens") >= 592.0);

        let mut killed = begin_on_old(&new, "killed").await;
        old.signal(Signal::KILL);
        assert_eq!(killed.finish().await.handoffs, 1);
        assert_eq!(killed.choices, expected);
    }
}
