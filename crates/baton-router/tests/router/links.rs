//! Dialling workers, and links that are cut, stalled or slowed while both their ends live on.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tonic::Code;
use tonic_health::ServingStatus;

use crate::support::{FakeWorker, TestRouter, check_error, config, request, until};

/// How one direction of a connection carries bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Flow {
    Free,
    Stalled,
    /// Fast enough for a heartbeat every second, and too slow for all that a worker sends.
    Trickle,
    Cut,
}

#[derive(Clone, Copy, Debug)]
struct Fault {
    to_worker: Flow,
    to_router: Flow,
}

/// Stands between a router and a worker. A fault strikes the connections that are open, and no later one.
struct Proxy {
    address: SocketAddr,
    faults: watch::Sender<Fault>,
}

impl Proxy {
    async fn to(worker: &FakeWorker) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let target = worker.address;
        let faults = watch::Sender::new(Fault { to_worker: Flow::Free, to_router: Flow::Free });
        let later_faults = faults.clone();
        tokio::spawn(async move {
            while let Ok((router, _)) = listener.accept().await {
                let (from_router, to_router) = router.into_split();
                let (from_worker, to_worker) = TcpStream::connect(target).await.unwrap().into_split();
                tokio::spawn(carry(from_router, to_worker, later_faults.subscribe(), |fault| {
                    fault.to_worker
                }));
                tokio::spawn(carry(from_worker, to_router, later_faults.subscribe(), |fault| {
                    fault.to_router
                }));
            }
        });
        Self { address, faults }
    }

    async fn router(&self) -> TestRouter {
        TestRouter::with(changed!(config(&[]), workers: vec![self.address.to_string()])).await
    }
}

async fn carry(
    mut from: OwnedReadHalf,
    mut to: OwnedWriteHalf,
    mut faults: watch::Receiver<Fault>,
    direction: fn(&Fault) -> Flow,
) -> std::io::Result<()> {
    let mut flow = Flow::Free;
    let mut buffer = [0; 4096];
    while flow != Flow::Cut {
        let most = if flow == Flow::Trickle { 20 } else { buffer.len() };
        tokio::select! {
            Ok(()) = faults.changed() => flow = direction(&faults.borrow()),
            count = from.read(&mut buffer[..most]), if flow != Flow::Stalled => match count? {
                0 => break,
                count => to.write_all(&buffer[..count]).await?,
            },
            else => break,
        }
        if flow == Flow::Trickle {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
    Ok(())
}

/// The fake worker never gives a link up itself, so only the router can have noticed.
async fn check_given_up(fault: Fault) {
    let worker = FakeWorker::paused();
    let proxy = Proxy::to(&worker).await;
    let router = proxy.router().await;
    let reader = router.open(request(8)).await.unwrap();
    proxy.faults.send_replace(fault);
    until(async || worker.state().starts.len() == 2).await;
    worker.run_freely();
    let transcript = reader.finish().await;
    assert_eq!((&*transcript.choices[0].text, transcript.summary().handoffs), ("abcdefgh", 1));
}

#[tokio::test]
async fn a_link_that_stalls_one_way_or_trickles_is_given_up() {
    tokio::join!(
        check_given_up(Fault { to_worker: Flow::Stalled, to_router: Flow::Free }),
        check_given_up(Fault { to_worker: Flow::Free, to_router: Flow::Trickle }),
    );
}

#[tokio::test]
async fn cuts_during_one_prefill_are_no_deaths() {
    let worker = FakeWorker::paused();
    let proxy = Proxy::to(&worker).await;
    let router = proxy.router().await;
    let reader = router.open(request(8)).await.unwrap();
    for starts in 2..=4 {
        proxy.faults.send_replace(Fault { to_worker: Flow::Cut, to_router: Flow::Cut });
        until(async || worker.state().starts.len() == starts).await;
    }
    worker.run_freely();
    assert_eq!(reader.finish().await.choices[0].text, "abcdefgh");
}

#[tokio::test]
async fn a_request_that_breaks_every_link_is_not_tried_for_ever() {
    let worker = FakeWorker::with(|state| state.breaks_links = true);
    let router = TestRouter::start(&[&worker]).await;
    check_error(
        &router.refusal(request(8)).await,
        Code::Unavailable,
        "UNAVAILABLE",
        "broke 5 times in a row",
    );
}

#[tokio::test]
async fn a_loading_worker_is_not_dialled_again_until_its_health_changes() {
    let worker = FakeWorker::with(|state| state.loading = true);
    let router = TestRouter::unlinked(config(&[&worker])).await;
    until(async || router.fleet().await.workers.iter().any(|worker| worker.loading_model == "tiny")).await;
    // A router that did not wait would dial five times in this time.
    tokio::time::sleep(Duration::from_millis(400)).await;
    assert!(worker.state().refused_links <= 2);

    worker.state().loading = false;
    let health = worker.state().health.clone().unwrap();
    health.set_service_status("", ServingStatus::Serving).await;
    router.until_linked(1).await;
}

#[tokio::test]
async fn a_worker_at_an_ipv6_address_serves_and_drains() {
    let Ok(listener) = std::net::TcpListener::bind("[::1]:0") else {
        return eprintln!("skipped: this machine has no IPv6 loopback");
    };
    let worker = FakeWorker::on(listener, |_| {});
    let router = TestRouter::start(&[&worker]).await;
    assert_eq!(router.generate(request(3)).await.choices[0].text, "abc");
    let address = router.fleet().await.workers.remove(0).address;
    assert!(address.starts_with("[::1]:"), "{address}");
    router.drain(address, false).await.unwrap();
}
