//! Adapters on a real driver: from settings, from routers, and from starts.

use std::fs;
use std::num::NonZeroUsize;
use std::path::Path;

use baton_core::{JobSpec, Pooling, Reason, Report, Residence, Task};
use baton_proto::link::{AdapterResidence, Found};
use tempfile::TempDir;

use super::*;
use crate::WorkerConfig;
use crate::driver::{AdapterEvent, Event};
use crate::load::load;
use crate::metrics::TierMetrics;
use crate::testing::{Running, copy_fixture, fixture, job, tiny_config};

/// Saves another adapter for each `version`, as a trainer does at each step.
fn save(folder: &Path, version: u64) -> String {
    let source = copy_fixture("adapters/lora-llama", folder);
    let config = folder.join("adapter_config.json");
    let alpha = format!("\"lora_alpha\": {}", 6 + version);
    fs::write(&config, fs::read_to_string(&config).unwrap().replace("\"lora_alpha\": 6", &alpha)).unwrap();
    source
}

/// Saves an adapter of 1.125 MiB, whose weights are all zero.
fn save_large(folder: &Path) -> String {
    let mut tensors = Vec::new();
    let mut bytes = 0;
    for layer in 0..2 {
        for (name, inputs, outputs) in [("gate", 128, 256), ("up", 128, 256), ("down", 256, 128)] {
            for (side, shape) in [('A', [256, inputs]), ('B', [outputs, 256])] {
                let place = [bytes, bytes + 2 * shape[0] * shape[1]];
                let key = format!("model.layers.{layer}.mlp.{name}_proj.lora_{side}.weight");
                tensors.push(format!(
                    r#""{key}":{{"dtype":"BF16","shape":{shape:?},"data_offsets":{place:?}}}"#
                ));
                bytes = place[1];
            }
        }
    }
    let header = format!("{{{}}}", tensors.join(","));
    let file = [&(header.len() as u64).to_le_bytes()[..], header.as_bytes(), &vec![0; bytes]].concat();
    fs::create_dir_all(folder).unwrap();
    fs::write(folder.join("adapter_model.safetensors"), file).unwrap();
    fs::write(folder.join("adapter_config.json"), r#"{"peft_type":"LORA","r":256,"lora_alpha":1}"#).unwrap();
    folder.to_str().unwrap().into()
}

fn allowing(folder: &TempDir) -> WorkerConfig {
    WorkerConfig { allow_source: vec![folder.path().to_str().unwrap().into()], ..tiny_config("llama") }
}

impl Running {
    async fn read_adapter(&mut self, source: &str) -> Result<AdapterSpec> {
        let key = self.link.key();
        self.send_event(Event::Adapter(AdapterEvent::ReadSource { key, source: source.into() }));
        let Found::Adapter(spec) = self.link.answer(key).await.unwrap()? else { panic!() };
        Ok(spec)
    }

    fn register(&self, name: &str, stamp: u64, adapter: &AdapterSpec) -> AdapterEntry {
        let entry = AdapterEntry { name: name.into(), stamp, adapter: Some(adapter.clone()) };
        self.send_event(Event::Adapter(AdapterEvent::Register(vec![entry.clone()])));
        entry
    }

    async fn failure_with(&mut self, adapter: &AdapterSpec) -> String {
        let Report::Failed(error) = self.score_with(10, Some(adapter)).await.result else { panic!() };
        assert_eq!(error.reason, Reason::BadSource);
        error.message
    }
}

#[test]
fn wrong_settings_say_what_to_change() {
    let folder = tempfile::tempdir().unwrap();
    let small = fixture("adapters/lora-llama");
    let a = format!("a={small}");
    let large = format!("large={}", save_large(folder.path()));
    let unchanged: fn(&mut WorkerConfig) = |_| ();
    let cases: [(&[&str], _, &str); 11] = [
        (&[&small], unchanged, "it must be NAME=SOURCE"),
        (&["a="], unchanged, "it must be NAME=SOURCE"),
        (&[&a, &a], unchanged, r#"two adapters are named "a""#),
        (&[&format!("llama={small}")], unchanged, "as the model is"),
        (&["a=./nothing"], unchanged, "the adapter a cannot be served: there is no folder"),
        (&[&format!("a={}", fixture("adapters/lora-mixtral"))], unchanged, "the adapter a cannot be served"),
        (&[&a], |config| config.adapter_slots = Some(0), "it must be at least 1"),
        (&[], |config| config.adapter_slots = Some(2), "set adapter or allow-source too"),
        (&[&a, &large], |config| config.adapter_mib = NonZeroUsize::new(1), "raise --adapter-mib to 2"),
        (&[&large, &a], |config| config.adapter_host_mib = NonZeroUsize::new(1), "--adapter-host-mib to 2"),
        (&[&a], |config| config.adapter_host_mib = Some(NonZeroUsize::MAX), "lower it"),
    ];
    for (adapters, change, expected) in cases {
        let adapter = adapters.iter().map(|&text| text.into()).collect();
        let mut config = WorkerConfig { adapter, ..tiny_config("llama") };
        change(&mut config);
        let error = load(&config, Vec::new(), TierMetrics::default()).err().unwrap();
        assert!(format!("{error:#}").contains(expected), "{error:#}");
    }
}

#[tokio::test]
async fn the_slots_grow_to_the_largest_of_its_own_adapters_and_refuse_a_larger_one_later() {
    let folder = tempfile::tempdir().unwrap();
    let large = save_large(folder.path());
    let mut worker = Running::start(&allowing(&folder)).await;
    let error = worker.read_adapter(&large).await.unwrap_err();
    assert!(error.message.ends_with("raise --adapter-mib to 2"), "{error}");
    worker.stop().await;

    let config = WorkerConfig { adapter: vec![format!("large={large}")], ..tiny_config("llama") };
    let mut worker = Running::start(&config).await;
    let Hello { adapter_slots: 8, adapters, residences, .. } = worker.link.hello.clone() else { panic!() };
    let [AdapterEntry { stamp: 0, adapter: Some(spec), .. }] = &adapters[..] else { panic!("{adapters:?}") };
    assert_eq!(residences, [AdapterResidence { digest: spec.digest, residence: Residence::Host }]);
    assert_eq!(worker.read_adapter(&large).await.as_ref(), Ok(spec));
    assert_eq!(worker.score_with(10, Some(spec)).await, worker.score(10).await);
    worker.stop().await;
}

#[tokio::test]
async fn a_trainer_overwrites_one_folder_again_and_again_and_every_link_hears_of_it() {
    let folder = tempfile::tempdir().unwrap();
    let mut worker = Running::start(&WorkerConfig { adapter_slots: Some(2), ..allowing(&folder) }).await;
    let mut other = worker.dial().await;
    let mut results = vec![worker.score(10).await];
    let mut newest = None;
    for version in 1..=100 {
        let spec = worker.read_adapter(&save(folder.path(), version)).await.unwrap();
        newest = Some(worker.register("policy", version, &spec));
        if version % 25 == 0 {
            let scored = worker.score_with(10, Some(&spec)).await;
            assert!(scored.cached_tokens == 0 && !results.contains(&scored));
            results.push(scored);
        }
    }
    let hello = worker.dial().await.hello;
    assert_eq!(hello.adapters, Vec::from_iter(newest));
    assert!(hello.residences.len() <= 34 && hello.load.copy_rates.adapter > 0.0);

    let digest = hello.adapters[0].adapter.as_ref().unwrap().digest;
    let in_slot = AdapterResidence { digest, residence: Residence::Device };
    other.until(|update| update.residences.contains(&in_slot).then_some(())).await;
    let moves = other.heard.iter().flat_map(|update| &update.residences);
    let mut known: BTreeMap<_, _> = moves.map(|moved| (moved.digest, moved.residence)).collect();
    known.retain(|_, residence| *residence != Residence::Absent);
    assert_eq!(known, hello.residences.iter().map(|held| (held.digest, held.residence)).collect());
    assert_eq!(other.heard.iter().flat_map(|update| &update.adapters).count(), 100);
    worker.send_event(Event::Unlinked(other.id));
    worker.stop().await;
}

#[tokio::test]
async fn a_worker_gets_what_it_lacks_once_and_only_if_the_source_still_holds_it() {
    let folder = tempfile::tempdir().unwrap();
    let mut first = Running::start(&allowing(&folder)).await;
    let mut specs = Vec::new();
    for (version, name) in (1..).zip(["started", "registered", "overwritten"]) {
        specs.push(first.read_adapter(&save(&folder.path().join(name), version)).await.unwrap());
    }
    let [started, registered, overwritten] = &specs[..] else { panic!() };
    save(&folder.path().join("overwritten"), 9);

    let mut late = Running::start(&allowing(&folder)).await;
    let starts = (0..8).map(|_| {
        let job = job(Task::Embed(Pooling::Last));
        late.served.borrow().preparer.queue(JobSpec { adapter: Some(started.clone()), ..job })
    });
    assert!(futures::future::join_all(starts).await.iter().all(Result::is_ok));
    assert_eq!(late.score_with(10, Some(started)).await, first.score_with(10, Some(started)).await);
    late.register("b", 1, registered);
    let in_host = AdapterResidence { digest: registered.digest, residence: Residence::Host };
    late.link.until(|update| update.residences.contains(&in_host).then_some(())).await;
    assert_eq!(late.metrics.adapters.reads.ok.get(), 2);

    assert!(late.failure_with(overwritten).await.contains("no longer holds the adapter"));
    let outside = AdapterSpec { source: fixture("adapters/lora-llama"), ..overwritten.clone() };
    assert!(late.failure_with(&outside).await.contains("--allow-source does not cover it"));
    let mut plain = Running::start(&tiny_config("llama")).await;
    assert!(plain.failure_with(started).await.contains("no slots for adapters"));
    for worker in [first, late, plain] {
        worker.stop().await;
    }
}
