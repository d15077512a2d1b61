//! Adding and removing adapters, and how workers and routers come to agree on them.

use baton_core::Residence;
use baton_proto::link::Version;
use baton_proto::v1::{AddAdapterRequest, GenerateRequest, ListModelsRequest};
use tonic::Code;

use crate::support::{FakeWorker, State, TestRouter, adapter, check_error, request, until};

fn of(model: &str, max_tokens: u32) -> GenerateRequest {
    GenerateRequest { model: model.into(), ..request(max_tokens) }
}

fn revision_of(source: &str) -> String {
    format!("one+{}", adapter(source).digest)
}

/// The name and revision of each adapter that a router lists.
async fn listed(router: &TestRouter) -> Vec<(String, String)> {
    let models = router.client().list_models(ListModelsRequest {}).await.unwrap().into_inner().models;
    let adapters = models.into_iter().filter(|model| !model.base_model.is_empty());
    adapters.map(|model| (model.name, model.revision)).collect()
}

/// The source that a worker's entry gives a name.
fn source_on(worker: &FakeWorker, name: &str) -> Option<String> {
    Some(worker.state().adapters.get(name)?.adapter.as_ref()?.source.clone())
}

#[tokio::test]
async fn an_added_adapter_reaches_every_worker_and_router_and_those_that_come_later() {
    let [mut first, second] = [FakeWorker::start(), FakeWorker::start()];
    let old = FakeWorker::with(|state| state.version = Version::PEER_FETCH);
    let router = TestRouter::start(&[&first, &second, &old]).await;
    let beside = TestRouter::start(&[&second]).await;
    let added = router.add_adapter("sql", "/sql").await.unwrap();
    assert_eq!((&added.revision, added.workers), (&revision_of("/sql"), 2));
    for worker in [&first, &second] {
        assert_eq!(source_on(worker, "sql").as_deref(), Some("/sql"));
        assert_eq!(worker.state().residence("/sql"), Residence::Host);
    }
    let expected = [("sql".to_owned(), added.revision)];
    until(async || listed(&beside).await == expected).await;

    first.restart(|_| {});
    until(async || source_on(&first, "sql").is_some()).await;
    assert_eq!(listed(&TestRouter::start(&[&first]).await).await, expected);
    assert_eq!(router.generate(of("", 1)).await.started().model, "tiny");

    beside.generate(of("sql", 1)).await;
    let status = &beside.fleet().await.workers[0];
    let shown = (&*status.revision, status.adapter_slots, status.device_adapters, status.host_adapters);
    assert_eq!(shown, ("one", 8, 1, 1));
}

#[tokio::test]
async fn a_router_gives_the_adapters_back_to_a_fleet_that_has_lost_them_all() {
    let mut worker = FakeWorker::start();
    let router = TestRouter::start(&[&worker]).await;
    router.add_adapter("kept", "/kept").await.unwrap();
    router.add_adapter("gone", "/gone").await.unwrap();
    router.remove_adapter("gone").await.unwrap();
    worker.restart(|state| state.configure_adapter("gone", "/gone"));
    until(async || source_on(&worker, "kept").is_some() && source_on(&worker, "gone").is_none()).await;
    assert_eq!(listed(&router).await, [("kept".to_owned(), revision_of("/kept"))]);
}

#[tokio::test]
async fn a_bad_addition_says_why_and_changes_nothing() {
    let tiny = FakeWorker::with(|state| state.unreadable = vec!["/bad"]);
    let other = FakeWorker::with(|state| {
        state.card.name = "other".into();
        state.card.revision = "two".into();
        state.configure_adapter("theirs", "/theirs");
    });
    let router = TestRouter::start(&[&tiny, &other]).await;
    let add = async |name: &str, source: &str, base_model: &str| {
        let request = AddAdapterRequest {
            name: name.into(),
            source: source.into(),
            base_model: base_model.into(),
            replace: false,
        };
        router.admin().add_adapter(request).await
    };
    for _ in 0..2 {
        add("sql", "/sql", "tiny").await.unwrap();
    }
    let invalid = (Code::InvalidArgument, "INVALID_REQUEST");
    let long = "n".repeat(257);
    for (name, source, base_model, (code, reason), words) in [
        ("", "/a", "tiny", invalid, "name is \"\""),
        (&long, "/a", "tiny", invalid, "the limit is 256"),
        ("a\nb", "/a", "tiny", invalid, "control characters"),
        ("other", "/a", "tiny", invalid, "a base model has that name"),
        ("theirs", "/a", "tiny", invalid, "an adapter of \"other\""),
        ("sql", "/a", "tiny", invalid, "set replace"),
        ("a", "", "tiny", invalid, "source has 0 bytes"),
        ("a", "/a", "", invalid, "base_model is empty"),
        ("a", "/a", "sql", invalid, "which is an adapter"),
        ("a", "/a", "huge", (Code::NotFound, "MODEL_NOT_FOUND"), "base_model is \"huge\""),
        ("a", "/bad", "tiny", (Code::FailedPrecondition, "BAD_SOURCE"), "cannot read \"/bad\""),
    ] {
        check_error(&add(name, source, base_model).await.unwrap_err(), code, reason, words);
    }
    check_error(
        &router.remove_adapter("tiny").await.unwrap_err(),
        Code::NotFound,
        "MODEL_NOT_FOUND",
        "adapter",
    );
    assert_eq!(Vec::from_iter(tiny.state().adapters.keys()), ["sql"]);
    assert_eq!(listed(&router).await[0], ("sql".to_owned(), revision_of("/sql")));
}

#[tokio::test]
async fn a_fleet_that_takes_no_adapters_names_the_flag() {
    for (version, words) in
        [(Version::NEWEST, "; start them with --allow-source"), (Version::FIRST, "upgrade them")]
    {
        let worker = FakeWorker::with(|state| (state.version, state.adapter_slots) = (version, 0));
        let error = TestRouter::start(&[&worker]).await.add_adapter("sql", "/sql").await.unwrap_err();
        check_error(&error, Code::FailedPrecondition, "BAD_SOURCE", words);
    }
}

#[tokio::test]
async fn a_stream_whose_adapter_is_removed_finishes_on_a_worker_that_can_read_it() {
    let mut first = FakeWorker::paused();
    let [mut unable, mut able] = [(); 2].map(|()| FakeWorker::with(|state| state.draining = true));
    let router = TestRouter::start(&[&first, &unable, &able]).await;
    router.add_adapter("sql", "/sql").await.unwrap();
    let mut reader = router.open(of("sql", 8)).await.unwrap();
    router.remove_adapter("sql").await.unwrap();
    check_error(&router.refusal(of("sql", 1)).await, Code::NotFound, "MODEL_NOT_FOUND", "sql");

    // Neither has ever held it, and the one that can read it only takes what no ready worker can.
    unable.restart(|state| state.unreadable = vec!["/sql"]);
    able.restart(|state| state.draining = true);
    until(async || [&unable, &able].iter().all(|worker| worker.state().adapters.contains_key("sql"))).await;
    first.allow(3);
    reader.read(3).await;
    first.crash();
    assert_eq!(reader.finish().await.choices[0].text, "abcdefgh");
    assert_eq!(able.last_job().adapter, Some(adapter("/sql")));
}

#[tokio::test]
async fn an_adapter_is_added_and_served_if_any_worker_can_read_it() {
    for able in 0..3 {
        let unable =
            |index| move |state: &mut State| state.unreadable.extend((index != able).then_some("/sql"));
        let workers = [0, 1, 2].map(|index| FakeWorker::with(unable(index)));
        let router = TestRouter::start(&workers.each_ref()).await;
        assert_eq!(router.add_adapter("sql", "/sql").await.unwrap().workers, 1);
        let transcript = router.generate(GenerateRequest { explain: true, ..of("sql", 1) }).await;
        let candidates = &transcript.started().candidates;
        assert_eq!(candidates[0].worker, workers[able].address.to_string());
        let nanos = |index: usize| candidates[index].predicted_adapter_load.unwrap().nanos;
        assert!(0 < nanos(0) && nanos(0) < nanos(1), "{candidates:?}");
    }
}

#[tokio::test]
async fn where_settings_disagree_on_a_name_the_adapter_whose_first_worker_started_last_has_it() {
    for [older, newer] in [["/a", "/b"], ["/b", "/a"]] {
        let configured = |source, started_at| {
            FakeWorker::with(|state| {
                state.configure_adapter("sql", source);
                state.started_at = started_at;
            })
        };
        let mut workers = [configured(older, 1), configured(newer, 2), configured(older, 3)];
        let router = TestRouter::start(&workers.each_ref()).await;
        assert_eq!(listed(&router).await, [("sql".to_owned(), revision_of(newer))]);
        assert_eq!(source_on(&workers[0], "sql").as_deref(), Some(older), "settings are not passed on");

        workers[1].restart(|_| {});
        until(async || listed(&router).await == [("sql".to_owned(), revision_of(older))]).await;
    }
}

#[tokio::test]
async fn five_hundred_adapters_add_no_metric_series() {
    let worker = FakeWorker::with(|state| {
        (0..500).for_each(|index| state.configure_adapter(&format!("tuned-{index}"), &format!("/{index}")));
    });
    let router = TestRouter::start(&[&worker]).await;
    assert_eq!(listed(&router).await.len(), 500);
    assert_eq!(router.generate(of("tuned-499", 1)).await.started().revision, revision_of("/499"));
    assert!(!router.get("/metrics").await.1.contains("tuned"));
}
