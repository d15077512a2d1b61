//! Pages that come back from host memory and from disk.

use std::fs;

use baton_check::mixed_jobs;
use baton_fixtures::HYBRIDS;
use rustix::process::Signal;

use super::start;
use crate::diffusion;
use crate::equivalence::Plain;
use crate::link::Link;
use crate::process::{Server, eventually, run, tiny, worker_command};

#[tokio::test]
async fn evicted_and_preempted_pages_come_back_from_host_memory() {
    let draft = format!("--speculate={}", tiny("llama"));
    for (model, jobs, fixed, pressed) in [
        ("llama", mixed_jobs(), &[][..], &["--kv-tokens=208", &draft][..]),
        ("qwen2-mixed", mixed_jobs(), &["--kv-bits=8"], &["--kv-tokens=128", "--tensor-parallel=2"]),
        ("sdar", diffusion::jobs(), &[], &["--kv-tokens=208"]),
        ("qwen3_next", mixed_jobs(), &[], &["--kv-tokens=208", "--tensor-parallel=2"]),
        ("kimi_k2", mixed_jobs(), &[], &["--kv-tokens=208"]),
    ] {
        let workers = |flags: &[&str]| worker_command(&tiny(model), &[fixed, flags].concat());
        let plain = Plain::of_jobs(&workers, jobs).await;
        let mut worker = start(&workers, &[pressed, &["--kv-host-tokens=4096"]].concat()).await;
        let preemptions = plain.compare_over(Link::dial(&worker).await).await.unwrap();
        // This pool has room for the states of only one sequence at a time.
        assert!(preemptions > 0 || HYBRIDS.contains(&model), "{model}: nothing was preempted");
        assert!(worker.tier_metric("hits", "host").await > 0.0, "{model}");
        assert_eq!(worker.tier_metric("misses", "host").await, 0.0, "{model}");
        assert!(!Link::dial(&worker).await.hello.host_pages.is_empty());
    }
}

#[tokio::test]
async fn tiers_that_are_too_small_for_a_prompt_change_nothing() {
    let workers = |flags: &[&str]| worker_command(&tiny("llama"), flags);
    let folder = tempfile::tempdir().unwrap();
    let disk = format!("--kv-disk={}", folder.path().display());
    let cramped = workers(&["--kv-tokens=208", "--kv-host-tokens=32", &disk, "--kv-disk-tokens=80"]);
    Plain::record(&workers).await.compare(cramped).await.unwrap();
}

#[tokio::test]
async fn a_disk_serves_a_restarted_worker_of_another_rank_count_unless_it_is_damaged_or_foreign() {
    let folder = tempfile::tempdir().unwrap();
    let disk = format!("--kv-disk={}", folder.path().display());
    let plain_workers = |flags: &[&str]| worker_command(&tiny("qwen2-mixed"), flags);
    let workers = |flags: &[&str]| plain_workers(&[flags, &[&disk, "--kv-disk-tokens=4096"]].concat());
    let plain = Plain::record(&plain_workers).await;
    let run_and_stop = async |flags: &[&str]| {
        let mut worker = start(&workers, flags).await;
        plain.run_whole(&mut Link::dial(&worker).await).await.unwrap();
        let counts = [worker.tier_metric("hits", "disk").await, worker.tier_metric("misses", "disk").await];
        worker.signal(Signal::TERM);
        assert!(worker.exit().await.success());
        counts.map(|count| count > 0.0)
    };
    assert_eq!(run_and_stop(&[]).await, [false, false]);
    assert_eq!(run_and_stop(&["--tensor-parallel=2"]).await, [true, false]);

    let pages = folder.path().join("kv-0.pages");
    let mut bytes = fs::read(&pages).unwrap();
    for byte in bytes.iter_mut().step_by(20_011) {
        *byte ^= 1;
    }
    fs::write(&pages, bytes).unwrap();
    assert_eq!(run_and_stop(&[]).await, [true, true]);

    let foreign = Server::start(&mut workers(&["--kv-bits=8"])).await;
    assert!(Link::dial(&foreign).await.hello.disk_pages.is_empty());
}

#[tokio::test]
async fn a_worker_that_was_killed_finds_its_pages_on_disk() {
    let folder = tempfile::tempdir().unwrap();
    let flags = [&format!("--kv-disk={}", folder.path().display()), "--kv-disk-tokens=4096"];
    let job = [mixed_jobs().remove(5)];
    let mut worker = Server::worker(&tiny("llama"), &flags).await;
    let before = Link::dial(&worker).await.run(&job).await.remove(0);
    // A header, and a record for each of the prompt's nine whole pages.
    let is_written = || fs::metadata(folder.path().join("kv-0.index")).unwrap().len() >= 10 * 64;
    eventually("the writes", async || is_written().then_some(())).await;
    worker.signal(Signal::KILL);
    worker.exit().await;

    let restarted = Server::worker(&tiny("llama"), &flags).await;
    let after = Link::dial(&restarted).await.run(&job).await.remove(0);
    assert_eq!((after.cached_tokens, after.results), (144, before.results));
}

#[tokio::test]
async fn a_tier_that_cannot_be_is_refused_by_name() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let not_a_folder = format!("--kv-disk={}", file.path().display());
    for (flags, words) in [
        (&[not_a_folder.as_str()][..], "set kv-disk-tokens too"),
        (&["--kv-disk-tokens=64"], "kv-disk-tokens is 64, but there is no folder"),
        (&[&not_a_folder, "--kv-disk-tokens=64"], "which is no folder"),
        (&["--kv-host-tokens=1000000000000000"], "kv-host-tokens is 1000000000000000, which takes"),
        (&["--role=either"], "role"),
    ] {
        let (success, _, error) = run(worker_command(&tiny("llama"), flags), "").await;
        assert!(!success && error.contains(words), "{flags:?}: {error}");
    }
}
