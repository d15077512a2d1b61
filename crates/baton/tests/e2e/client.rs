//! The Rust client library, across routers that die and freeze.

use std::time::Duration;

use baton_client::v1::GenerateRequest;
use baton_client::{Client, ErrorKind, Event, Options};
use futures::TryStreamExt;
use rustix::process::Signal;

use crate::caller::continue_ids;
use crate::process::{Server, baton, patiently, run, tiny};

fn client(routers: &[&Server], timeout: Option<Duration>) -> Client {
    let mut options = Options::default();
    options.timeout = timeout;
    options.keepalive = Duration::from_secs(1);
    Client::new(routers.iter().map(|router| &router.address), options).unwrap()
}

#[tokio::test]
async fn one_call_gives_one_stream_across_a_dead_and_a_frozen_router() {
    let worker = Server::worker(&tiny("llama"), &[]).await;
    let workers = [&worker];
    let [dying, freezing, last] = futures::future::join_all([(); 3].map(|()| Server::router(&workers, &[])))
        .await
        .try_into()
        .ok()
        .unwrap();
    let request = GenerateRequest { n: Some(2), logprobs: true, ..continue_ids(40..50, 400) };
    let expected = last.complete(request.clone()).await.unwrap().choices;

    let mut events = client(&[&dying, &freezing, &last], None).generate(request);
    let mut tokens = vec![Vec::new(); 2];
    let mut outline = Vec::new();
    while let Some(event) = patiently("an event", events.try_next()).await.unwrap() {
        match event {
            Event::Started(_) => outline.push("started"),
            Event::Delta(delta) => {
                if tokens.iter().all(Vec::is_empty) {
                    freezing.signal(Signal::STOP);
                    dying.signal(Signal::KILL);
                }
                tokens[delta.choice as usize].extend(delta.token_ids);
            }
            Event::Finished(finished) => {
                assert_eq!(Some(&finished), expected[finished.choice as usize].finished.as_ref());
                outline.push("finished");
            }
            Event::Summary(_) => outline.push("summary"),
        }
    }
    assert_eq!(outline, ["started", "finished", "finished", "summary"]);
    assert_eq!(tokens, expected.into_iter().map(|choice| choice.token_ids).collect::<Vec<_>>());

    let routers = format!("{},{}", dying.address, last.address);
    let (success, _, error) =
        run(baton(&["generate", "Hi", "--max-tokens=2", "--router", &routers]), "").await;
    assert!(success, "{error}");
    let (success, _, error) = run(baton(&["generate", "Hi", "--router", &dying.address]), "").await;
    assert!(!success && error.starts_with("error: cannot reach a router at"), "{error}");

    let kind = async |client: Client, request| client.generate(request).try_next().await.unwrap_err().kind;
    assert_eq!(kind(client(&[&last], None), continue_ids([40; 9000], 1)).await, ErrorKind::ContextTooLong);
    let hurried = client(&[&freezing], Some(Duration::from_millis(200)));
    assert_eq!(kind(hurried, continue_ids([40], 1)).await, ErrorKind::DeadlineExceeded);
}
