//! The equivalence suite for adapters, processed log-probs, and a worker that has switched its weights.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use baton_check::mixed_jobs;
use baton_core::*;
use baton_fixtures::{adapter_path, open_adapter};
use baton_hub::testing::{COMMIT, MODEL, MockHub};
use baton_proto::link::Found;
use baton_proto::link::wire::admin_command::Kind;
use tokio::process::Command;

use crate::equivalence::Plain;
use crate::link::Link;
use crate::process::{Server, fixture, tiny, worker_command};

/// Makes the command of a worker on the device under test, from its model and further flags.
pub(crate) type WorkersOf<'a> = &'a dyn Fn(&str, &[&str]) -> Command;

fn allow(folder: &Path) -> String {
    format!("--allow-source={}", folder.display())
}

fn files_of(folder: &Path) -> BTreeMap<String, Vec<u8>> {
    let file =
        |entry: fs::DirEntry| (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap());
    fs::read_dir(folder).unwrap().map(|entry| file(entry.unwrap())).collect()
}

/// The files of a tiny model in bf16, with a low bit of every weight flipped.
fn trained(model: &str) -> BTreeMap<String, Vec<u8>> {
    let mut files = files_of(Path::new(&tiny(model)));
    let bytes = files.get_mut("model.safetensors").unwrap();
    let header = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    for byte in bytes[header..].iter_mut().step_by(2) {
        *byte ^= 2;
    }
    files
}

/// [`mixed_jobs`], spread in turn over these adapters and the base model. Every second job has processed log-probs.
fn adapted_jobs(adapters: &[&str]) -> Vec<JobSpec> {
    let specs = adapters.iter().map(|name| Some(open_adapter(name).unwrap().1.spec().clone()));
    let turns: Vec<_> = specs.chain([None]).collect();
    let mut jobs = mixed_jobs();
    for (index, job) in jobs.iter_mut().enumerate() {
        job.adapter = turns[index % turns.len()].clone();
        match &mut job.task {
            Task::Generate(generation) => {
                generation.processed_logprobs = index % 2 == 0 && !generation.sampling.adaptive
            }
            Task::Score(scoring) => {
                scoring.processed = Some(Filters { temperature: 0.8, top_k: 400, top_p: 0.9, min_p: 0.0 })
            }
            Task::Embed(_) | Task::Rerank { .. } => {}
        }
    }
    jobs
}

/// The reference worker has a slot for each adapter. The other has one slot for both, and tight settings throughout.
#[tokio::test]
async fn no_neighbour_slot_preemption_draft_or_rank_changes_a_bit_of_an_adapters_results() {
    let model = tiny("llama");
    let allowed = allow(&fixture("adapters"));
    let workers = |flags: &[&str]| worker_command(&model, &[&[allowed.as_str()], flags].concat());
    let plain = Plain::of_jobs(&workers, adapted_jobs(&["lora-llama", "lora-llama+rs"])).await;
    plain.compare(workers(&["--kv-tokens=2048", "--speculate=ngram"])).await.unwrap();
    let drafts = format!("--speculate={model}");
    let pressed =
        ["--adapter-slots=1", "--kv-tokens=208", "--kv-host-tokens=2048", "--prefill-tokens=29", &drafts];
    let pressed = workers(&[&pressed[..], &["--tensor-parallel=2"]].concat());
    assert!(plain.compare(pressed).await.unwrap() > 0, "nothing was preempted");
}

/// The worker has run the same jobs before its switch, so any page that it kept would be found.
pub(crate) async fn a_switched_worker_is_equivalent_to_a_fresh_one(
    workers: WorkersOf<'_>,
    model: &str,
    flags: &[&str],
) {
    let folder = tempfile::tempdir().unwrap();
    for (name, bytes) in trained(model) {
        fs::write(folder.path().join(name), bytes).unwrap();
    }
    let source = folder.path().to_str().unwrap();
    let allowed = [allow(&fixture("adapters")), allow(folder.path())];
    let flags = [&allowed.each_ref().map(String::as_str)[..], flags].concat();
    let jobs = adapted_jobs(&[&format!("lora-{model}")]);
    let fresh =
        Plain::of_jobs(&|more: &[&str]| workers(source, &[&flags, more].concat()), jobs.clone()).await;

    let more = ["--kv-tokens=512", "--kv-host-tokens=2048", "--tensor-parallel=2"];
    let worker = Server::start(&mut workers(&tiny(model), &[&flags[..], &more].concat())).await;
    let mut link = Link::dial(&worker).await;
    link.run(&jobs).await;
    let Some(Ok(Found::Checkpoint(target))) = link.ask(Kind::ReadCheckpoint(source.into())).await else {
        panic!()
    };
    assert_eq!(link.ask(Kind::SwitchTo(target.into())).await, None);
    fresh.compare_over(Link::dial(&worker).await).await.unwrap();
}

#[tokio::test]
async fn a_switched_worker_has_the_bits_of_one_that_started_from_its_weights() {
    for (model, flags) in [("llama", &["--quantize=int8"][..]), ("qwen3_next", &[])] {
        a_switched_worker_is_equivalent_to_a_fresh_one(&worker_command, model, flags).await;
    }
}

#[tokio::test]
async fn score_repeats_the_processed_log_probs_of_a_rollout() {
    let worker =
        Server::worker(&tiny("llama"), &[&allow(&fixture("adapters")), "--reasoning-format=think-tags"])
            .await;
    let mut link = Link::dial(&worker).await;
    for (temperature, top_k, top_p, min_p) in [(0.7, 40, 0.9, 0.02), (1.3, 0, 1.0, 0.0), (1e-6, 5, 0.5, 0.0)]
    {
        let mut rollout = adapted_jobs(&["lora-llama"]).swap_remove(0);
        let Task::Generate(generation) = &mut rollout.task else { panic!() };
        generation.choices.truncate(1);
        generation.stopping.ignore_eos = false;
        generation.sampling = Sampling { temperature, top_k, top_p, min_p, ..Sampling::default() };
        let processed = Some(generation.sampling.filters());
        let first_position = rollout.prompt.len() as u32;
        let generated = link.run(&[rollout.clone()]).await.remove(0).results;

        let mut expected = Vec::new();
        for (position, report) in (first_position..).zip(generated) {
            let Report::Token { drawn: Drawn { token, logprob, top, .. }, .. } = report else {
                panic!("{report:?}")
            };
            rollout.prompt.push(token);
            let token = logprob.map(|logprob| TokenLogprob { token, logprob });
            expected.push(Report::Scored(Scored { position, token, top, logits: Vec::new() }));
        }
        // A greedy draw with no edit has the raw log-probs.
        for (processed, is_equal) in [(processed, true), (None, temperature < Sampling::GREEDY_BELOW)] {
            rollout.task =
                Task::Score(Scoring { first_position, top_logprobs: 3, raw_logits: false, processed });
            let scored = link.run(&[rollout.clone()]).await.remove(0).results;
            assert_eq!(scored[..expected.len()] == expected, is_equal, "at a temperature of {temperature}");
        }
    }
}

#[tokio::test]
async fn a_hub_source_is_pinned_to_its_commit_and_nothing_is_asked_about_another_owners() {
    let mut files = trained("llama");
    files.extend(files_of(&adapter_path("lora-llama")));
    let hub = MockHub::serving(files);
    let home = tempfile::tempdir().unwrap();
    let mut command = worker_command(&tiny("llama"), &["--allow-source=acme"]);
    for name in ["HF_HUB_OFFLINE", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"] {
        command.env_remove(name);
    }
    command
        .env("HF_ENDPOINT", hub.endpoint())
        .env("HF_HOME", home.path())
        .env("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1");
    let worker = Server::start(&mut command).await;
    let mut link = Link::dial(&worker).await;

    for kind in [Kind::ReadAdapter, Kind::ReadCheckpoint] {
        let refusal = link.ask(kind("other/tiny".into())).await.unwrap().unwrap_err();
        assert_eq!((refusal.reason, hub.state().requests), (Reason::BadSource, 0));
    }
    let source = format!("{MODEL}@{COMMIT}");
    let expected =
        AdapterSpec { source: source.clone(), ..open_adapter("lora-llama").unwrap().1.spec().clone() };
    assert_eq!(link.ask(Kind::ReadAdapter(MODEL.into())).await, Some(Ok(Found::Adapter(expected))));
    let Some(Ok(Found::Checkpoint(target))) = link.ask(Kind::ReadCheckpoint(MODEL.into())).await else {
        panic!()
    };
    assert_eq!(target.source, source);
    assert_eq!(link.ask(Kind::SwitchTo(target.clone().into())).await, None);
    assert_eq!(Link::dial(&worker).await.hello.card.revision, target.revision);
}
