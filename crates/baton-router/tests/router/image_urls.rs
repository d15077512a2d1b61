//! Images that the router fetches. Every URL here is that of a server which the test runs on loopback.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::{Html, IntoResponse, Redirect, Response};
use baton_proto::v1::GenerateRequest;
use futures::{StreamExt, stream};
use tokio::net::TcpListener;
use tonic::{Code, Request};

use crate::memory::held;
use crate::support::encoders::{asking, files, image_at, padded, picture};
use crate::support::{FakeWorker, TestRouter, check_error, config, until};

/// The headers of each request that a site has had.
type Visits = Arc<Mutex<Vec<HeaderMap>>>;

struct Site {
    address: SocketAddr,
    visits: Visits,
}

impl Site {
    async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let visits = Visits::default();
        let address = listener.local_addr().unwrap();
        let pages = axum::Router::new().fallback(page).with_state(Arc::clone(&visits));
        tokio::spawn(axum::serve(listener, pages).into_future());
        Self { address, visits }
    }

    fn url(&self, path: &str) -> String {
        format!("http://{}/{path}", self.address)
    }

    fn visits(&self) -> usize {
        self.visits.lock().unwrap().len()
    }
}

async fn page(State(visits): State<Visits>, uri: Uri, headers: HeaderMap) -> Response {
    let is_first = visits.lock().unwrap().is_empty();
    visits.lock().unwrap().push(headers);
    let chunks = || stream::repeat(Ok::<_, Infallible>(Bytes::from(vec![7; 50_000])));
    match &uri.path()[1..] {
        "go" => Redirect::to(uri.query().unwrap()).into_response(),
        "loop" => Redirect::temporary("loop").into_response(),
        "wide" => picture("wide.png").into_response(),
        "chunked" => {
            Body::from_stream(stream::iter([Ok::<_, Infallible>(picture("tall.png"))])).into_response()
        }
        "changing" => picture(if is_first { "wide.png" } else { "tall.png" }).into_response(),
        "large" => padded(600_000).into_response(),
        "endless" => Body::from_stream(chunks()).into_response(),
        "announced" => {
            ([("content-length", "2000000")], Body::from_stream(chunks().take(1).chain(stream::pending())))
                .into_response()
        }
        "stalled" => Body::from_stream(chunks().take(1).chain(stream::pending())).into_response(),
        "login" => Html("<html>").into_response(),
        _ => StatusCode::NOT_FOUND.into_response(),
    }
}

/// A router that takes 1 MiB of images from these hosts, within this time.
async fn fetching(image_hosts: Vec<String>, image_fetch_seconds: f64) -> (FakeWorker, TestRouter) {
    let worker = FakeWorker::with(|state| state.serve("gemma3-images"));
    let settings = changed!(config(&[&worker]), image_hosts, image_fetch_seconds, max_image_mib: 1);
    let router = TestRouter::with(settings).await;
    (worker, router)
}

fn of(urls: &[String]) -> GenerateRequest {
    asking(Vec::from_iter(urls.iter().map(image_at)))
}

async fn check_refusal(router: &TestRouter, urls: &[String], words: &str) {
    check_error(&router.refusal(of(urls)).await, Code::InvalidArgument, "INVALID_REQUEST", words);
}

#[tokio::test]
async fn a_listed_hosts_images_are_fetched_in_order_and_nothing_of_the_caller_is_sent() {
    let site = Site::start().await;
    let other = Site::start().await;
    let (worker, router) = fetching(vec!["127.0.0.1".into()], 60.0).await;
    let urls = [site.url(&format!("go?{}", other.url("wide"))), site.url("chunked"), site.url("go?/wide")];
    let mut request = Request::new(of(&urls));
    request.metadata_mut().insert("authorization", "Bearer the-callers-own-key".parse().unwrap());
    router.open(request).await.unwrap().finish().await;
    assert_eq!(files(&worker.last_job()), ["wide.png", "tall.png", "wide.png"].map(picture));
    assert_eq!([site.visits(), other.visits()], [4, 1]);
    for headers in site.visits.lock().unwrap().iter().chain(other.visits.lock().unwrap().iter()) {
        assert!(
            headers.keys().all(|name| ["host", "accept", "user-agent"].contains(&name.as_str())),
            "{headers:?}"
        );
    }
}

#[tokio::test]
async fn no_other_host_is_reached_directly_or_by_a_redirect() {
    let listed = Site::start().await;
    let unlisted = Site::start().await;
    let (_worker, by_default) = fetching(Vec::new(), 60.0).await;
    check_refusal(&by_default, &[unlisted.url("wide")], "which the router does not list in --image-host")
        .await;

    let (_worker, router) = fetching(vec![listed.address.to_string()], 60.0).await;
    let not_listed = format!("one on {}, which the router does not list in --image-host", unlisted.address);
    for (url, problem) in [
        (unlisted.url("wide"), not_listed.as_str()),
        (format!("http://{}@{}/wide", listed.address, unlisted.address), "one with a user or a password"),
        (format!("http://user:secret@{}/wide", listed.address), "one with a user or a password"),
        (format!("ftp://{}/wide", listed.address), "a ftp: URL; only http, https and data: URLs are read"),
    ] {
        let redirected = listed.url(&format!("go?{}", listed.url(&format!("go?{url}"))));
        check_refusal(&router, &[url], &format!("messages[0].parts[0]: the image's URL is {problem}")).await;
        check_refusal(&router, &[redirected], &format!("the image's URL redirects to {problem}")).await;
    }
    assert_eq!([listed.visits(), unlisted.visits()], [8, 0]);
}

#[tokio::test]
async fn a_fetch_is_bounded_in_bytes_redirects_and_time() {
    let site = Site::start().await;
    let (worker, router) = fetching(vec![site.address.to_string()], 60.0).await;
    let too_large = "past 1048576 bytes, which is all that the router's --max-image-mib allows";
    for (paths, words) in [
        (&["endless"][..], too_large),
        (&["announced"], too_large),
        (&["large", "large"], too_large),
        (&["loop"], "redirects more than 5 times"),
        (&["wide", "missing"], "messages[0].parts[1]: the image's URL gave the status 404 Not Found"),
        (&["login"], "the image is an HTML page"),
    ] {
        check_refusal(&router, &Vec::from_iter(paths.iter().map(|path| site.url(path))), words).await;
    }
    assert!(worker.state().starts.is_empty());
    until(async || held(&router).await == 0).await;
    let without_tls = format!("https://{}/wide", site.address);
    check_refusal(&router, &[without_tls], "the image could not be fetched").await;

    let (_worker, impatient) = fetching(vec![site.address.to_string()], 0.1).await;
    check_refusal(
        &impatient,
        &[site.url("stalled")],
        "within the 100ms of the router's --image-fetch-seconds",
    )
    .await;
}

#[tokio::test]
async fn a_resume_finds_that_a_urls_picture_has_changed() {
    let site = Site::start().await;
    let (_worker, router) = fetching(vec![site.address.to_string()], 60.0).await;
    let request = of(&[site.url("changing")]);
    let (again, _) = router.generate(request.clone()).await.resumed(&request);
    check_error(&router.refusal(again).await, Code::FailedPrecondition, "RESUME_MISMATCH", "the images");
}
