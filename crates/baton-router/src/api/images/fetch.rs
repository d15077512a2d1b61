//! Fetches images from the hosts that the operator lists. A caller chooses the URL, so nothing else may be reached,
//! and nothing of the router's own may be sent.

use std::time::Duration;

use baton_core::{Error, Reason, Result};
use reqwest::header::{ACCEPT, LOCATION};
use reqwest::redirect::Policy;
use reqwest::{Client, Response, Url};
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout_at};

const MAX_REDIRECTS: usize = 5;
/// The limit on concurrent fetches over all requests. Each takes a file descriptor that a link may need.
const MAX_FETCHES: usize = 64;
const IDLE_CONNECTIONS_PER_HOST: usize = 4;
/// Servers refuse longer URLs, and parsing them would hold up the threads that relay tokens.
const MAX_URL_BYTES: usize = 16 << 10;
/// The `Accept` header. Without it, image servers may send AVIF, which workers cannot decode.
const FORMATS: &str = "image/png, image/jpeg, image/webp, image/gif, */*;q=0.1";

/// One `--image-host`.
struct Host {
    /// In the normalized spelling of [`Url`].
    name: String,
    /// `None` allows any port.
    port: Option<u16>,
}

impl Host {
    fn parse(text: &str) -> Option<Self> {
        if text.contains(['/', '\\', '@', '?', '#', '*']) {
            return None;
        }
        // `Url` drops a port that is its scheme's default. Parsing under both schemes keeps 80 and 443.
        let [http, https] = ["http", "https"].map(|scheme| Url::parse(&format!("{scheme}://{text}")).ok());
        let http = http?;
        let https = https?;
        Some(Self { name: http.host_str()?.to_owned(), port: http.port().or(https.port()) })
    }

    fn serves(&self, url: &Url) -> bool {
        url.host_str() == Some(&self.name)
            && self.port.is_none_or(|port| url.port_or_known_default() == Some(port))
    }
}

pub(super) struct Fetcher {
    hosts: Vec<Host>,
    /// `None` if no host is listed. Making a client reads the system's certificates, which may be missing.
    client: Option<Client>,
    timeout: Duration,
    permits: Semaphore,
}

impl Fetcher {
    pub(super) fn new(hosts: &[String], seconds: f64) -> Result<Self, String> {
        let parse = |text: &String| {
            Host::parse(text).ok_or_else(|| {
                format!(
                    "image-host is {text:?}; it must be HOST or HOST:PORT, with no scheme, path or wildcard"
                )
            })
        };
        let hosts: Vec<_> = hosts.iter().map(parse).collect::<Result<_, _>>()?;
        let builder = Client::builder()
            .no_proxy()
            .redirect(Policy::none())
            .pool_max_idle_per_host(IDLE_CONNECTIONS_PER_HOST)
            .user_agent(concat!("baton/", env!("CARGO_PKG_VERSION")));
        let client = (!hosts.is_empty()).then(|| builder.build()).transpose();
        let client = client.map_err(|error| format!("cannot fetch from image-host: {}", cause(error)))?;
        Ok(Self {
            hosts,
            client,
            timeout: Duration::from_secs_f64(seconds),
            permits: Semaphore::new(MAX_FETCHES),
        })
    }

    /// Fetches the file at `url`. The time limit runs from `began`, when the request's first fetch started.
    /// `count` is called with the size of each part before it is kept, and may refuse it.
    pub(super) async fn fetch(
        &self,
        url: &str,
        began: Instant,
        count: impl Fn(usize) -> Result<()>,
    ) -> Result<Vec<u8>> {
        let parsed = Some(url).filter(|url| url.len() <= MAX_URL_BYTES).and_then(|url| Url::parse(url).ok());
        let url = parsed.ok_or_else(|| {
            Error::invalid(format!(
                "the image's URL is neither a data: URL nor a whole URL of at most {MAX_URL_BYTES} bytes; write \
                 data:image/png;base64, before a file in base64"
            ))
        })?;
        let client = self.client_for(&url, "is")?;
        let deadline = began + self.timeout;
        let _permit = timeout_at(deadline, self.permits.acquire()).await.map_err(|_| {
            Error::new(Reason::Overloaded, "the router is fetching too many images; retry, or send the file")
        })?;
        let fetching = async { read_body(self.follow(client, url).await?, count).await };
        timeout_at(deadline, fetching).await.map_err(|_| {
            Error::invalid(format!(
                "the image was not fetched within the {:?} of the router's --image-fetch-seconds",
                self.timeout
            ))
        })?
    }

    /// Returns the client if `url` may be fetched. `verb` is "is" or "redirects to", for the error message.
    fn client_for(&self, url: &Url, verb: &str) -> Result<&Client> {
        let problem = if !["http", "https"].contains(&url.scheme()) {
            format!("a {:.20}: URL; only http, https and data: URLs are read", url.scheme())
        } else if !url.username().is_empty() || url.password().is_some() {
            "one with a user or a password, which Baton does not send".to_owned()
        } else if let Some(client) =
            self.client.as_ref().filter(|_| self.hosts.iter().any(|host| host.serves(url)))
        {
            return Ok(client);
        } else {
            format!(
                "one on {:.300}, which the router does not list in --image-host; send the file itself, as in a \
                 data: URL",
                url.authority()
            )
        };
        Err(Error::invalid(format!("the image's URL {verb} {problem}")))
    }

    /// Follows redirects to the final response. Each redirect's URL must pass the same checks as the
    /// caller's.
    async fn follow(&self, client: &Client, mut url: Url) -> Result<Response> {
        for _ in 0..=MAX_REDIRECTS {
            let response = client.get(url.clone()).header(ACCEPT, FORMATS).send().await.map_err(failed)?;
            let status = response.status();
            if status.is_success() {
                return Ok(response);
            }
            let location = response.headers().get(LOCATION).filter(|_| status.is_redirection());
            let next = location.and_then(|location| url.join(str::from_utf8(location.as_bytes()).ok()?).ok());
            url = next.ok_or_else(|| Error::invalid(format!("the image's URL gave the status {status}")))?;
            self.client_for(&url, "redirects to")?;
        }
        Err(Error::invalid(format!("the image's URL redirects more than {MAX_REDIRECTS} times")))
    }
}

async fn read_body(mut response: Response, count: impl Fn(usize) -> Result<()>) -> Result<Vec<u8>> {
    let announced = usize::try_from(response.content_length().unwrap_or(0)).unwrap_or(usize::MAX);
    count(announced)?;
    let mut file = Vec::with_capacity(announced);
    while let Some(chunk) = response.chunk().await.map_err(failed)? {
        let counted = file.len().max(announced);
        count((file.len() + chunk.len()).saturating_sub(counted))?;
        file.extend_from_slice(&chunk);
    }
    Ok(file)
}

fn failed(error: reqwest::Error) -> Error {
    Error::invalid(format!("the image could not be fetched: {}", cause(error)))
}

/// The innermost cause of an error. The URL is left out, since a redirect's query may hold a signature.
fn cause(error: reqwest::Error) -> String {
    let error = error.without_url();
    let mut cause: &dyn std::error::Error = &error;
    while let Some(source) = cause.source() {
        cause = source;
    }
    cause.to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// This test fetches nothing.
    #[test]
    fn a_listed_host_is_matched_whole_and_by_its_port_if_it_names_one() {
        for (host, url, is_served) in [
            ("Images.Example", "https://IMAGES.example:8443/a.png", true),
            ("images.example", "https://images.example.test/", false),
            ("images.example", "https://cdn.images.example/", false),
            ("images.example", "https://other.example/@images.example", false),
            ("images.example:443", "https://images.example/", true),
            ("images.example:443", "http://images.example/", false),
            ("images.example:80", "http://images.example:81/", false),
            ("[::1]:8080", "http://[0::1]:8080/", true),
        ] {
            assert_eq!(Host::parse(host).unwrap().serves(&url.parse().unwrap()), is_served, "{host} {url}");
        }
        for host in ["", "*", "*.example", "https://images.example", "images.example/a", "a@b", "a:99999"] {
            assert!(Fetcher::new(&[host.into()], 1.0).is_err(), "{host}");
        }
    }
}
