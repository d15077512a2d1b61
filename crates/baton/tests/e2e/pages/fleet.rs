//! Hand-offs that carry their pages, behind a real router.

use baton_proto::link::wire::pages_client::PagesClient;
use baton_proto::link::wire::{FindPagesRequest, ReadPagesRequest};
use baton_proto::v1::{Choice, GenerateRequest};
use rustix::process::Signal;
use tonic::Code;

use super::start;
use crate::access::pki::Authority;
use crate::caller::continue_ids;
use crate::handoff::drain;
use crate::process::{Server, eventually, real_model, router_command, tiny, worker_command};

const SECRET: &str = "link-0123456789abcdef";

/// A prompt of 600 tokens that no other `family` shares a page with.
fn request(family: u32, tokens: u32) -> GenerateRequest {
    GenerateRequest {
        logprobs: true,
        ..continue_ids((0..600).map(|at| 40 + (family + 7 * at) % 300), tokens)
    }
}

#[tokio::test]
async fn a_drained_stream_takes_its_pages_over_mutual_tls_and_leaves_without_them_where_the_secret_is_wrong()
{
    let files = Authority::new();
    let (cert, key) = files.issue("workers.test");
    let link_flags = |name: &str, secrets: &str| {
        let files = [
            ("tls-cert", &cert),
            ("tls-key", &key),
            ("tls-ca", &files.ca()),
            ("secret-file", &files.write(name, secrets)),
        ];
        let flags = files.iter().map(|(flag, path)| format!("--link-{flag}={}", path.display()));
        flags.chain(["--link-tls-server-name=workers.test".into()]).collect::<Vec<_>>()
    };
    let shared = link_flags("shared", SECRET);
    // This worker takes the router's secret, and sends its peers another.
    let odd = link_flags("odd", &format!("other-0123456789abcdef\n{SECRET}"));
    let shared_flags: Vec<&str> = shared.iter().map(String::as_str).collect();
    // Without drafts the stream lasts long enough to be moved.
    let workers = |flags: &[&str]| worker_command(&tiny("llama"), &[flags, &["--speculate=off"]].concat());
    let old = start(&workers, &shared_flags).await;
    for (new_flags, has_the_secret) in [(&shared, true), (&odd, false)] {
        let flags = new_flags.iter().map(String::as_str).chain(["--tensor-parallel=2"]);
        let mut new = start(&workers, &flags.collect::<Vec<_>>()).await;
        let router = Server::start(&mut router_command(&[&old, &new], &shared_flags)).await;
        drain(&router, &old, true).await;
        drain(&router, &new, false).await;
        let request = request(has_the_secret.into(), 3000);
        let mut call = router.open(request.clone()).await;
        call.read_tokens(2).await;
        drain(&router, &new, true).await;
        drain(&router, &old, false).await;
        assert_eq!(call.finish().await.handoffs, 1);
        let fetched_pages = new.tier_metric("hits", "peer").await;
        assert!(if has_the_secret { fetched_pages >= 37.0 } else { fetched_pages == 0.0 }, "{fetched_pages}");

        let uncached = GenerateRequest { cache_salt: "anew".into(), ..request };
        assert_eq!(router.complete(uncached).await.unwrap().choices, call.choices);
    }
}

#[tokio::test]
async fn a_worker_gives_no_page_without_its_secret_or_to_another_format() {
    let files = Authority::new();
    let secret = format!("--link-secret-file={}", files.write("secret", SECRET).display());
    for (flags, code) in [(&[secret.as_str()][..], Code::Unauthenticated), (&[], Code::FailedPrecondition)] {
        let worker = Server::worker(&tiny("llama"), flags).await;
        let mut pages = PagesClient::new(worker.channel().await);
        assert_eq!(pages.find_pages(FindPagesRequest::default()).await.unwrap_err().code(), code);
        assert_eq!(pages.read_pages(ReadPagesRequest::default()).await.unwrap_err().code(), code);
    }
}

#[tokio::test]
async fn roles_split_a_request_and_either_end_finishes_it_if_the_other_dies() {
    let (model, _turn) = real_model().await;
    let workers = |flags: &[&str]| worker_command(model, flags);
    let request = request(0, 160);
    let mut expected: Option<Vec<Choice>> = None;
    for victim in [None, Some("prefill"), Some("decode")] {
        let (prefill, mut decode) =
            tokio::join!(start(&workers, &["--role=prefill"]), start(&workers, &["--role=decode"]));
        let router = Server::router(&[&prefill, &decode], &[]).await;
        // Placement goes by measured speeds, and on a busy machine those may favour the decoder.
        drain(&router, &decode, false).await;
        let mut call = router.open(request.clone()).await;
        call.read_tokens(1).await;
        drain(&router, &decode, true).await;
        match victim {
            None => {}
            // The stream's pages are now being transferred, or are about to be.
            Some("prefill") => prefill.signal(Signal::KILL),
            Some(_) => {
                let has_begun = async || (decode.tier_metric("hits", "peer").await > 0.0).then_some(());
                eventually("a fetch", has_begun).await;
                decode.signal(Signal::KILL);
            }
        }
        let summary = call.finish().await;
        if victim.is_none() {
            assert_eq!(summary.handoffs, 1);
            assert!(decode.tier_metric("hits", "peer").await >= 37.0);
            // The reference run: one worker, and nothing cached.
            drain(&router, &prefill, false).await;
            let uncached = GenerateRequest { cache_salt: "anew".into(), ..request.clone() };
            expected = Some(router.complete(uncached).await.unwrap().choices);
        }
        assert_eq!(Some(call.choices), expected, "after the death of {victim:?}");
    }
}
