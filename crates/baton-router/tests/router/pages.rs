//! What the router tells workers about each other's pages.

use baton_core::{Job, PageHash, Role, TokenId};
use baton_proto::link::{Peer, Version};
use baton_proto::v1::{self, GenerateRequest};

use crate::support::encoders::{asking, image, picture};
use crate::support::model::letters;
use crate::support::{FakeWorker, State, TestRouter, request, until};

/// Two whole pages and 8 tokens.
const PROMPT: std::ops::Range<u32> = 100..140;

fn sharing(set_up: impl FnOnce(&mut State)) -> FakeWorker {
    FakeWorker::with(|state| {
        state.page_bytes = 1000;
        state.cost.per_token = 1e-3;
        set_up(state);
    })
}

fn long_request(max_tokens: u32) -> GenerateRequest {
    GenerateRequest { prompt: None, prompt_token_ids: PROMPT.collect(), explain: true, ..request(max_tokens) }
}

fn pages_of(root: PageHash, tokens: impl Iterator<Item = u32>) -> Vec<PageHash> {
    root.chain(&tokens.map(TokenId).collect::<Vec<_>>(), 16).collect()
}

fn last_peer(worker: &FakeWorker) -> Option<Peer> {
    worker.state().starts.last().unwrap().0.clone().take_peer()
}

/// Has `holder` cache the prompt, and leaves `other` as the only worker that takes requests.
async fn cached_on(holder: &FakeWorker, other: &FakeWorker) -> TestRouter {
    let router = TestRouter::start(&[holder, other]).await;
    router.drain(other.address, false).await.unwrap();
    router.generate(long_request(1)).await;
    router.drain(other.address, true).await.unwrap();
    router.drain(holder.address, false).await.unwrap();
    router
}

#[tokio::test]
async fn a_start_names_the_peer_that_holds_its_prompt_for_the_same_tenant_and_salt() {
    let holder = sharing(|_| {});
    let other = sharing(|_| {});
    let router = cached_on(&holder, &other).await;
    for stranger in [
        GenerateRequest { tenant: "other".into(), ..long_request(1) },
        GenerateRequest { cache_salt: "salt".into(), ..long_request(1) },
    ] {
        router.generate(stranger).await;
        assert_eq!(last_peer(&other), None);
    }
    let transcript = router.generate(long_request(1)).await;
    assert_eq!(last_peer(&other), Some(Peer { address: holder.address, tokens: 32 }));
    let chosen = &transcript.started().candidates[0];
    assert_eq!(
        (chosen.cached_tokens, chosen.peer_tokens, &chosen.peer),
        (32, 32, &holder.address.to_string())
    );
    assert!(router.get("/metrics").await.1.contains("baton_router_peer_starts_total{model=\"tiny\"} 1\n"));
}

#[tokio::test]
async fn a_worker_of_an_earlier_release_neither_fetches_nor_is_fetched_from() {
    for versions in [[Version::FIRST, Version::NEWEST], [Version::NEWEST, Version::FIRST]] {
        let [holder, other] = versions.map(|version| sharing(|state| state.version = version));
        cached_on(&holder, &other).await.generate(long_request(1)).await;
        assert_eq!((last_peer(&other), other.state().starts[0].0.version), (None, 1));
    }
}

#[tokio::test]
async fn the_pages_in_a_workers_host_memory_draw_their_prompt_and_are_listed() {
    let plain = FakeWorker::start();
    TestRouter::start(&[&plain]).await.generate(long_request(1)).await;
    let host_pages = pages_of(plain.last_job().cache_root, PROMPT).iter().map(|page| page.short()).collect();
    let cold = sharing(|_| {});
    let warm = sharing(|state| state.host_pages = host_pages);
    let router = TestRouter::start(&[&cold, &warm]).await;
    let transcript = router.generate(long_request(1)).await;
    let chosen = &transcript.started().candidates[0];
    assert_eq!((&chosen.worker, chosen.host_tokens), (&warm.address.to_string(), 32));
    let tiers: Vec<_> = router.fleet().await.workers.iter().filter_map(|worker| worker.host).collect();
    assert_eq!(tiers, [v1::TierStatus { total_pages: 4, cached_pages: 2, bytes_per_second: 0.0 }]);
}

#[tokio::test]
async fn a_draining_worker_streams_on_while_the_pages_of_prompt_and_output_are_copied() {
    let old = sharing(|state| state.steps = Some(10));
    let new = sharing(|_| {});
    let router = TestRouter::start(&[&old, &new]).await;
    router.drain(new.address, false).await.unwrap();
    let mut reader = router.open(long_request(20)).await.unwrap();
    reader.read(10).await;
    router.drain(new.address, true).await.unwrap();
    router.drain(old.address, false).await.unwrap();
    until(async || !new.state().prefetches.is_empty()).await;
    let prefetch = new.state().prefetches[0].clone();
    assert_eq!(prefetch.peer, Peer { address: old.address, tokens: 48 });
    assert_eq!(prefetch.pages, pages_of(old.last_job().cache_root, PROMPT.chain(letters(0, 0, 10))));

    old.allow(3);
    reader.read(13).await;
    assert!(new.state().starts.is_empty());
    new.state().prefetched.push(prefetch.id);
    let transcript = reader.finish().await;
    assert_eq!((&transcript.choices[0].tokens, transcript.summary().handoffs), (&letters(0, 0, 20), 1));
    assert_eq!(last_peer(&new).map(|peer| peer.address), Some(old.address));
}

#[tokio::test]
async fn a_prefetch_names_a_page_of_output_by_the_image_that_reaches_into_it() {
    let [old, new] = [Some(10), None].map(|steps| {
        sharing(|state| {
            state.serve("qwen3_vl");
            state.steps = steps;
        })
    });
    let router = TestRouter::start(&[&old, &new]).await;
    router.drain(new.address, false).await.unwrap();
    let request = GenerateRequest { max_tokens: Some(20), ..asking([image(&picture("wide.png"))]) };
    let mut reader = router.open(request).await.unwrap();
    reader.read(10).await;
    router.drain(new.address, true).await.unwrap();
    router.drain(old.address, false).await.unwrap();
    until(async || !new.state().prefetches.is_empty()).await;

    let card = old.state().card.clone();
    let job = Job::new(old.last_job(), &card).unwrap();
    assert!(job.media[0].spans[0].positions().contains(&32) && job.prompt.len() < 48);
    let output = letters(0, 0, 10).into_iter().map(TokenId);
    let mut pages = Vec::new();
    job.page_namer().extend(&mut pages, &Vec::from_iter(job.prompt.iter().copied().chain(output)), 16);
    assert_eq!((pages.len(), &new.state().prefetches[0].pages), (3, &pages));
}

#[tokio::test]
async fn a_prefill_worker_gives_the_first_token_and_a_decoder_the_rest() {
    let prefiller = sharing(|state| (state.role, state.steps) = (Role::Prefill, Some(1)));
    let decoder = sharing(|state| state.role = Role::Decode);
    let router = TestRouter::start(&[&prefiller, &decoder]).await;
    let reader = router.open(long_request(20)).await.unwrap();
    until(async || !decoder.state().prefetches.is_empty()).await;
    let id = decoder.state().prefetches[0].id;
    decoder.state().prefetched.push(id);
    let transcript = reader.finish().await;
    assert_eq!((&transcript.choices[0].tokens, transcript.summary().handoffs), (&letters(0, 0, 20), 1));
    assert!(transcript.started().candidates[0].hands_off);
    let mut roles: Vec<_> = router.fleet().await.workers.iter().map(|worker| worker.role()).collect();
    roles.sort();
    assert_eq!(roles, [v1::WorkerRole::Prefill, v1::WorkerRole::Decode]);
}
