//! Fetches between two workers, with the test as their router.

use std::net::SocketAddr;

use baton_check::mixed_jobs;
use baton_core::{JobSpec, PageHash};
use baton_proto::link::wire::pages_client::PagesClient;
use baton_proto::link::wire::pages_server::{Pages, PagesServer};
use baton_proto::link::{Peer, wire};
use futures::stream::{self, BoxStream, StreamExt};
use rustix::process::Signal;
use tokio::net::TcpListener;
use tokio_stream::wrappers::TcpListenerStream;
use tonic::transport::Channel;
use tonic::{Code, Request, Response, Status};

use super::start;
use crate::diffusion;
use crate::equivalence::{Plain, Workers};
use crate::link::Link;
use crate::process::{Server, tiny, worker_command};

fn peer(address: &str) -> Peer {
    Peer { address: address.parse().unwrap(), tokens: 144 }
}

/// Runs jobs on a worker with the `first` flags, and finishes them from its pages on a worker with the `second` flags.
pub(crate) async fn peers_are_equivalent(
    workers: Workers<'_>,
    plain: &Plain,
    first: &[&str],
    second: &[&str],
) {
    let (mut source, mut target) = (start(workers, first).await, start(workers, second).await);
    plain.run_whole(&mut Link::dial(&source).await).await.unwrap();
    let mut link = Link::dial(&target).await;
    link.peer = Some(peer(&source.address));
    plain.run_second_halves(&mut link).await.unwrap();
    plain.run_whole(&mut link).await.unwrap();
    let fetched = target.tier_metric("read_bytes", "peer").await;
    assert!(fetched > 0.0 && fetched == source.tier_metric("written_bytes", "peer").await);
    assert_eq!(target.tier_metric("misses", "peer").await, 0.0);
}

#[tokio::test]
async fn a_job_goes_on_from_the_pages_of_a_peer_with_another_rank_count() {
    let folder = tempfile::tempdir().unwrap();
    let disk = format!("--kv-disk={}", folder.path().display());
    let all_tiers = ["--kv-tokens=208", "--kv-host-tokens=96", &disk, "--kv-disk-tokens=4096"];
    let two_ranks = ["--tensor-parallel=2", "--cpu-kernels=portable"];
    for (model, jobs, fixed, first, second) in [
        ("llama", mixed_jobs(), &[][..], &all_tiers[..], &two_ranks[..]),
        ("qwen2-mixed", mixed_jobs(), &["--kv-bits=8"], &two_ranks, &["--kv-tokens=128"]),
        ("mistral", mixed_jobs(), &[], &[], &two_ranks),
        ("sdar", diffusion::jobs(), &[], &two_ranks, &[]),
        ("nemotron_h", mixed_jobs(), &[], &all_tiers, &["--tensor-parallel=4"]),
        ("qwen3_5", mixed_jobs(), &["--kv-bits=8"], &two_ranks, &[]),
        ("deepseek_v3", mixed_jobs(), &[], &two_ranks, &[]),
    ] {
        println!("{model}");
        let workers = |flags: &[&str]| worker_command(&tiny(model), &[fixed, flags].concat());
        peers_are_equivalent(&workers, &Plain::of_jobs(&workers, jobs).await, first, second).await;
    }
}

/// A prompt of nine whole pages, which only jobs with the same salt share.
fn long_job(salt: &str) -> [JobSpec; 1] {
    [JobSpec { cache_root: PageHash::root("", salt), ..mixed_jobs().remove(5) }]
}

#[tokio::test]
async fn a_prefetch_is_acknowledged_after_its_pages_and_jobs_that_come_together_fetch_once() {
    let workers = |flags: &[&str]| worker_command(&tiny("llama"), flags);
    let (source, mut target) = (start(&workers, &[]).await, start(&workers, &[]).await);
    let (mut to_source, mut to_target) = (Link::dial(&source).await, Link::dial(&target).await);
    let [job] = long_job("prefetched");
    let expected = to_source.run(std::slice::from_ref(&job)).await.remove(0);
    let pages = job.cache_root.chain(&job.prompt, 16).collect();
    assert_eq!(to_target.prefetch(peer(&source.address), pages).await, 9);
    let found = to_target.run(&[job]).await.remove(0);
    assert_eq!((found.cached_tokens, found.results), (144, expected.results));

    let [job] = long_job("together");
    to_source.run(std::slice::from_ref(&job)).await;
    to_target.peer = Some(peer(&source.address));
    let outcomes = to_target.run(&vec![job; 4]).await;
    assert!(outcomes.iter().all(|outcome| outcome.cached_tokens == 144));
    assert_eq!(target.tier_metric("hits", "peer").await, 18.0);
}

#[tokio::test]
async fn no_page_crosses_salts_or_fingerprints() {
    let source = Server::worker(&tiny("llama"), &[]).await;
    Link::dial(&source).await.run(&long_job("ours")).await;
    for (flags, salt, cached_tokens) in
        [(&[][..], "ours", 144), (&[], "theirs", 0), (&["--kv-bits=8"], "ours", 0)]
    {
        let target = Server::worker(&tiny("llama"), flags).await;
        let mut link = Link::dial(&target).await;
        link.peer = Some(peer(&source.address));
        assert_eq!(link.run(&long_job(salt)).await[0].cached_tokens, cached_tokens, "{flags:?} {salt}");
    }
}

/// What becomes of the fourth page of a read.
#[derive(Clone, Copy, Debug)]
enum Fault {
    Lost,
    Corrupt,
    Short,
    /// The page has the valid contents and checksum of the page before it.
    Swapped,
    /// It names a cache group that the model lacks.
    Misnamed,
    Cut,
    /// It never comes, nor does any after it.
    Late,
}

/// A proxy between two workers, which damages the pages that pass through it.
struct FaultyPeer {
    source: PagesClient<Channel>,
    fault: Fault,
}

impl FaultyPeer {
    async fn serve(self) -> SocketAddr {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let mut server = tonic::transport::Server::builder();
        tokio::spawn(
            server.add_service(PagesServer::new(self)).serve_with_incoming(TcpListenerStream::new(listener)),
        );
        address
    }
}

#[tonic::async_trait]
impl Pages for FaultyPeer {
    type ReadPagesStream = BoxStream<'static, Result<wire::ReadPagesResponse, Status>>;

    async fn find_pages(
        &self,
        request: Request<wire::FindPagesRequest>,
    ) -> Result<Response<wire::FindPagesResponse>, Status> {
        // Only a worker knows the format that a request needs, so the refusal of a bad name is checked here.
        let mut misnamed = request.get_ref().clone();
        misnamed.names.as_mut().unwrap().groups[0] = 7;
        assert_eq!(self.source.clone().find_pages(misnamed).await.unwrap_err().code(), Code::InvalidArgument);
        self.source.clone().find_pages(request.into_inner()).await
    }

    async fn read_pages(
        &self,
        request: Request<wire::ReadPagesRequest>,
    ) -> Result<Response<Self::ReadPagesStream>, Status> {
        let pages = self.source.clone().read_pages(request.into_inner()).await?.into_inner();
        let mut pages: Vec<_> = pages.map(Result::unwrap).collect().await;
        let mut end = stream::empty().boxed();
        match self.fault {
            Fault::Lost => drop(pages.remove(3)),
            Fault::Corrupt => pages[3].contents = pages[3].contents.iter().map(|byte| byte ^ 1).collect(),
            Fault::Short => pages[3].contents.truncate(100),
            Fault::Swapped => {
                pages[3] = wire::ReadPagesResponse { hash: pages[3].hash.clone(), ..pages[2].clone() }
            }
            Fault::Misnamed => pages[3].group = 7,
            Fault::Cut => pages.truncate(3),
            Fault::Late => {
                pages.truncate(3);
                end = stream::pending().boxed();
            }
        }
        Ok(Response::new(stream::iter(pages).map(Ok).chain(end).boxed()))
    }
}

#[tokio::test]
async fn a_fetch_that_fails_in_any_way_is_only_a_miss() {
    use Fault::*;
    let mut source = Server::worker(&tiny("llama"), &[]).await;
    let target = Server::worker(&tiny("llama"), &[]).await;
    let (mut to_source, mut to_target) = (Link::dial(&source).await, Link::dial(&target).await);
    for fault in [Lost, Corrupt, Short, Swapped, Misnamed, Cut, Late] {
        let job = long_job(&format!("{fault:?}"));
        let expected = to_source.run(&job).await.remove(0);
        let faulty = FaultyPeer { source: PagesClient::new(source.channel().await), fault }.serve().await;
        to_target.peer = Some(peer(&faulty.to_string()));
        let found = to_target.run(&job).await.remove(0);
        assert_eq!((found.cached_tokens, found.results), (48, expected.results), "{fault:?}");
    }

    // A frozen worker keeps its port, so this cannot reach the server of another test.
    let job = long_job("frozen");
    let expected = to_source.run(&job).await.remove(0);
    source.signal(Signal::STOP);
    to_target.peer = Some(peer(&source.address));
    let kill = async {
        tokio::time::sleep(std::time::Duration::from_millis(300)).await;
        source.signal(Signal::KILL);
        source.exit().await;
    };
    let found = tokio::join!(to_target.run(&job), kill).0.remove(0);
    assert_eq!((found.cached_tokens, found.results), (0, expected.results));
}
