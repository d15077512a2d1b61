//! Switches of weights on a real driver.

use std::fs;
use std::num::NonZeroUsize;
use std::path::Path;

use baton_core::Reason;
use baton_proto::link::Checkpoint;
use tempfile::TempDir;

use super::*;
use crate::WorkerConfig;
use crate::testing::{Link, Running, copy_fixture, fixture, tiny_config};

/// Saves a tiny model in `folder`, after `change` has had the bytes of its weights, which are bf16.
fn save(model: &str, folder: &Path, change: impl Fn(&mut [u8])) -> String {
    let source = copy_fixture(&format!("models/{model}"), folder);
    let path = folder.join("model.safetensors");
    let mut bytes = fs::read(&path).unwrap();
    let header = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    change(&mut bytes[header..]);
    fs::write(path, bytes).unwrap();
    source
}

fn save_step(folder: &TempDir, name: &str, step: u8) -> String {
    save_step_of("llama", folder, name, step)
}

fn save_step_of(model: &str, folder: &TempDir, name: &str, step: u8) -> String {
    save(model, &folder.path().join(name), |weights| {
        weights.iter_mut().step_by(2).for_each(|low| *low ^= step)
    })
}

/// The weights of its output head, which come first, are finite and as large as can be.
fn save_overflowing(folder: &TempDir) -> String {
    save("llama", &folder.path().join("overflowing"), |weights| weights[..4096].fill(0x7f))
}

fn config(folder: &TempDir) -> WorkerConfig {
    let allow_source = vec![folder.path().to_str().unwrap().into()];
    WorkerConfig { model: save_step(folder, "start", 0), allow_source, ..tiny_config("llama") }
}

impl Running {
    async fn read_checkpoint(&mut self, source: &str, stamp: u64) -> Result<Checkpoint> {
        let key = self.link.key();
        self.send_event(Event::Switch(SwitchEvent::ReadSource { key, source: source.into() }));
        let Found::Checkpoint(found) = self.link.answer(key).await.unwrap()? else { panic!() };
        Ok(Checkpoint { stamp, ..found })
    }

    fn ask(&self, link: &Link, target: &Checkpoint) -> JobKey {
        let key = link.key();
        self.send_event(Event::Switch(SwitchEvent::Requested { key, target: target.clone() }));
        key
    }

    fn hold(&self, link: &Link, holds: bool) {
        self.send_event(Event::HoldSwitch { link: link.id, holds });
    }

    /// Gives the answer, or dials again if the link ends instead.
    async fn switch(&mut self, target: &Checkpoint) -> Option<Result<Found>> {
        self.hold(&self.link, false);
        let key = self.ask(&self.link, target);
        let answer = self.link.answer(key).await;
        if answer.is_none() {
            self.link = self.dial().await;
        }
        answer
    }
}

#[tokio::test]
async fn a_switched_worker_keeps_its_adapters_and_its_drain_and_no_page_of_any_tier() {
    let (folder, disk) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let config = WorkerConfig {
        adapter: vec![format!("a={}", fixture("adapters/lora-llama"))],
        kv_tokens: NonZeroUsize::new(112),
        kv_host_tokens: Some(112),
        ..config(&folder)
    };
    let with_disk = WorkerConfig {
        kv_disk: Some(disk.path().into()),
        kv_disk_tokens: NonZeroUsize::new(1024),
        ..config.clone()
    };
    let mut worker = Running::start(&with_disk).await;
    let first = worker.link.hello.clone();
    let adapter = first.adapters[0].adapter.as_ref();
    worker.send_event(Event::Drain(true));
    let mut before = (worker.score(10).await, worker.score_with(10, adapter).await);

    for step in 1..=2 {
        // The second step overwrites the files that are being served.
        let source = save_step(&folder, "latest", step);
        let target = worker.read_checkpoint(&source, step.into()).await.unwrap();
        let old = worker.served.borrow().clone();
        let old_instance = worker.link.hello.instance;
        assert_eq!(worker.switch(&target).await, None);

        let mut fresh = Running::start(&WorkerConfig { model: source, ..config.clone() }).await;
        let hello = &worker.link.hello;
        let expected = &fresh.link.hello;
        assert_eq!(
            (&hello.card.revision, &hello.fingerprint),
            (&expected.card.revision, &expected.fingerprint)
        );
        assert_eq!((&hello.card.name, &hello.first_revision), (&first.card.name, &first.card.revision));
        assert_eq!((hello.switched_to.as_ref(), hello.started_at), (Some(&target), first.started_at));
        assert!(hello.instance != old_instance && hello.draining);
        assert!(hello.pages.is_empty() && hello.host_pages.is_empty() && hello.disk_pages.is_empty());
        let (reply, found) = oneshot::channel();
        old.transfers.send_event(TransferEvent::Find { names: Vec::new(), reply });
        assert!(found.await.is_err(), "a transfer of the old revision reached the pool");

        let after = (worker.score(10).await, worker.score_with(10, adapter).await);
        assert_eq!(after, (fresh.score(10).await, fresh.score_with(10, adapter).await));
        assert!(after.0 != before.0 && after.1 != before.1);
        let from_a_tier = worker.score(10).await;
        assert_eq!((from_a_tier.cached_tokens, &from_a_tier.result), (96, &after.0.result));
        before = (after.0, worker.score_with(10, adapter).await);
        fresh.stop().await;
    }
    assert_eq!(disk.path().read_dir().unwrap().count(), 2, "the old revision's files were not reused");
    worker.stop().await;
}

#[tokio::test]
async fn a_bad_checkpoint_leaves_the_worker_as_it_was() {
    let folder = tempfile::tempdir().unwrap();
    let mut worker =
        Running::start(&WorkerConfig { speculate: fixture("models/llama"), ..config(&folder) }).await;
    let before = worker.score(10).await;
    let edited = |file: &str, from: &str, to: &str| {
        let source = save_step(&folder, file, 1);
        let path = Path::new(&source).join(file);
        fs::write(&path, fs::read_to_string(&path).unwrap().replace(from, to)).unwrap();
        source
    };
    for (source, expected) in [
        (fixture("models/llama"), "--allow-source does not cover it"),
        (edited("config.json", "10000.0", "20000.0"), "in its RoPE"),
        (save("llama", &folder.path().join("nan"), |weights| weights.fill(0xff)), "NaN"),
        (edited("tokenizer.json", "<tool_call>", "<tool_cell>"), "has another tokenizer"),
    ] {
        let error = worker.read_checkpoint(&source, 1).await.unwrap_err();
        assert!(error.reason == Reason::BadSource && error.message.contains(expected), "{error}");
    }

    let overflowing = worker.read_checkpoint(&save_overflowing(&folder), 1).await.unwrap();
    let overwritten = worker.read_checkpoint(&save_step(&folder, "latest", 1), 1).await.unwrap();
    save_step(&folder, "latest", 2);
    for (target, expected) in [
        (&overwritten, "its files were overwritten"),
        (&overwritten, "its files have changed"),
        (&overflowing, "its logits are not finite"),
    ] {
        let error = worker.switch(target).await.unwrap().unwrap_err();
        assert!(error.reason == Reason::BadSource && error.message.contains(expected), "{error}");
        assert!(!worker.link.heard.last().unwrap().draining);
        let after = worker.score(10).await;
        assert_eq!((after.cached_tokens, &after.result), (96, &before.result));
    }
    assert_eq!(worker.dial().await.hello.instance, worker.link.hello.instance);
    worker.stop().await;
}

#[tokio::test]
async fn a_worker_that_cannot_go_back_to_its_old_weights_ends() {
    let folder = tempfile::tempdir().unwrap();
    let mut worker = Running::start(&config(&folder)).await;
    let target = worker.read_checkpoint(&save_overflowing(&folder), 1).await.unwrap();
    save_step(&folder, "start", 1);
    worker.ask(&worker.link, &target);
    let error = worker.exit().await.unwrap_err().0;
    assert!(error.contains("so did loading the old ones again: its files were overwritten"), "{error}");
}

#[tokio::test]
async fn the_latest_of_two_routers_updates_waits_for_every_hold_and_outlives_its_router() {
    let folder = tempfile::tempdir().unwrap();
    let mut worker = Running::start(&config(&folder)).await;
    let before = worker.score(10).await;
    let earlier = worker.read_checkpoint(&save_step(&folder, "1", 1), 1).await.unwrap();
    let later = worker.read_checkpoint(&save_step(&folder, "2", 2), 2).await.unwrap();
    let mut other = worker.dial().await;
    worker.hold(&worker.link, true);

    let (ours, theirs) = (worker.ask(&worker.link, &earlier), worker.ask(&other, &earlier));
    worker.link.until(|update| update.draining.then_some(())).await;
    worker.ask(&other, &later);
    let too_late = worker.ask(&worker.link, &earlier);
    for answer in
        [worker.link.answer(ours).await, worker.link.answer(too_late).await, other.answer(theirs).await]
    {
        assert!(answer.unwrap().unwrap_err().message.ends_with(&later.revision));
    }
    worker.send_event(Event::Unlinked(other.id));
    assert_eq!(worker.score(10).await.result, before.result);

    worker.hold(&worker.link, false);
    worker.link.until(|_| None::<()>).await;
    worker.link = worker.dial().await;
    assert_eq!(worker.link.hello.switched_to.as_ref(), Some(&later));
    let again = Checkpoint { stamp: 3, ..later };
    assert_eq!(worker.switch(&again).await, Some(Ok(Found::Checkpoint(again.clone()))));
    assert_eq!(worker.dial().await.hello.switched_to, Some(again));
    worker.stop().await;
}

#[tokio::test]
async fn a_stop_ends_a_switch_that_has_not_begun_to_load() {
    let folder = tempfile::tempdir().unwrap();
    let mut worker = Running::start(&config(&folder)).await;
    let target = worker.read_checkpoint(&save_step(&folder, "1", 1), 1).await.unwrap();
    worker.hold(&worker.link, true);
    let key = worker.ask(&worker.link, &target);
    worker.send_event(Event::Stop);
    assert_eq!(worker.link.answer(key).await.unwrap().unwrap_err().reason, Reason::Unavailable);
    assert_eq!(worker.exit().await, Ok(()));
}

#[tokio::test]
async fn a_switch_reloads_the_image_encoder_and_drops_its_features() {
    let folder = tempfile::tempdir().unwrap();
    let file = fs::read(fixture("images/wide.png")).unwrap();
    let [old, new] =
        [("old", 0), ("new", 1)].map(|(name, step)| save_step_of("idefics3", &folder, name, step));
    let mut worker = Running::start(&WorkerConfig { model: old, ..config(&folder) }).await;
    let before = worker.score_image(10, &file).await;
    let target = worker.read_checkpoint(&new, 1).await.unwrap();
    assert_eq!(worker.switch(&target).await, None);

    let mut fresh = Running::start(&WorkerConfig { model: new, ..config(&folder) }).await;
    let after = worker.score_image(10, &file).await;
    assert_ne!(after, before);
    assert_eq!(after, fresh.score_image(10, &file).await);
    worker.stop().await;
    fresh.stop().await;
}
