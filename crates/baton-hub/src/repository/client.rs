//! Requests to the hub: who gets the token, what an answer means, and when to ask again.

use std::io;
use std::thread::sleep;
use std::time::Duration;

use reqwest::blocking::Response;
use reqwest::header::{HeaderMap, LOCATION, RANGE};
use reqwest::redirect::Policy;
use reqwest::{Method, StatusCode, Url};

use super::failure::{Failure, Refusal};
use crate::HubSettings;
use crate::error::root_cause;

const MAX_REDIRECTS: usize = 10;
/// The pauses between attempts that bring nothing.
const RETRY_PAUSES: [Duration; 2] = [Duration::from_millis(100), Duration::from_millis(900)];

pub(crate) struct Client<'a> {
    http: reqwest::blocking::Client,
    settings: &'a HubSettings,
    max_rate_limit_wait: Duration,
}

/// A request to the hub, before any redirect.
pub(crate) struct Request<'a> {
    pub(crate) method: Method,
    pub(crate) url: &'a Url,
    /// Such as `bytes=100-`. A mirror may ignore it.
    pub(crate) range: Option<String>,
}

impl<'a> Client<'a> {
    /// Like the other methods, it must not be called on a thread of an async runtime.
    pub(crate) fn new(settings: &'a HubSettings, max_rate_limit_wait: Duration) -> Result<Self, Failure> {
        let builder = reqwest::blocking::Client::builder()
            .user_agent(concat!("baton/", env!("CARGO_PKG_VERSION")))
            // reqwest's own redirects hold the token back for one hop only, and hide the headers on the way.
            .redirect(Policy::none())
            // HTTP/2 would put all files on one connection.
            .http1_only()
            // The blocking client applies this to each read, not to the whole body.
            .timeout(settings.timeout);
        let http = builder.build().map_err(|error| Failure::Network(root_cause(&error)))?;
        Ok(Self { http, settings, max_rate_limit_wait })
    }

    /// The URL at the hub with these path segments.
    pub(crate) fn url<'s>(&self, segments: impl IntoIterator<Item = &'s str>) -> Result<Url, Failure> {
        let invalid = || Failure::Network("it is not an HTTP URL".into());
        let mut url = Url::parse(&self.settings.endpoint).map_err(|_| invalid())?;
        url.path_segments_mut().map_err(|()| invalid())?.pop_if_empty().extend(segments);
        Ok(url)
    }

    /// Gives the first response that is a success, or a redirect that `is_enough` accepts. The token goes
    /// only to the hub itself, and to no one after a redirect has led to another host.
    pub(crate) fn send(
        &self,
        request: &Request,
        mut is_enough: impl FnMut(&Response) -> bool,
    ) -> Result<Response, Failure> {
        let mut url = request.url.clone();
        let mut at_hub = true;
        for _ in 0..=MAX_REDIRECTS {
            at_hub &= url.origin() == request.url.origin();
            let mut hop = self.http.request(request.method.clone(), url.clone());
            if let Some(token) = self.settings.token.as_ref().filter(|_| at_hub) {
                hop = hop.bearer_auth(token);
            }
            if let Some(range) = &request.range {
                hop = hop.header(RANGE, range);
            }
            let response = hop.send().map_err(|error| self.network_failure(error))?;
            let status = response.status();
            if !status.is_success() && !status.is_redirection() {
                return Err(failure_of(&response, at_hub));
            }
            if status.is_success() || is_enough(&response) {
                return Ok(response);
            }
            let next = header(response.headers(), LOCATION.as_str()).and_then(|place| url.join(place).ok());
            url = next.ok_or_else(|| Failure::Network(format!("it answered {status} with no location")))?;
        }
        Err(Failure::Network(format!("it redirected more than {MAX_REDIRECTS} times")))
    }

    pub(crate) fn network_failure(&self, error: reqwest::Error) -> Failure {
        if error.is_timeout() {
            return Failure::Network(format!("nothing came for {:?}", self.settings.timeout));
        }
        // A download's URL is signed, so it stays out of the logs.
        Failure::Network(root_cause(&error.without_url()))
    }

    /// The failure for an error in reading a response's body.
    pub(crate) fn read_failure(&self, error: io::Error) -> Failure {
        match error.downcast::<reqwest::Error>() {
            Ok(error) => self.network_failure(error),
            Err(error) => Failure::Network(error.to_string()),
        }
    }

    /// Repeats `attempt` after a network failure or a rate limit. An attempt that brings part of a file
    /// sets the flag that it is given, and the count of attempts then starts again.
    pub(crate) fn retry<T>(
        &self,
        mut attempt: impl FnMut(&mut bool) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let mut pauses = RETRY_PAUSES.iter();
        let mut wait_left = self.max_rate_limit_wait;
        loop {
            let mut advanced = false;
            let outcome = attempt(&mut advanced);
            if advanced {
                pauses = RETRY_PAUSES.iter();
            }
            match &outcome {
                Err(Failure::RateLimited(wait)) if *wait <= wait_left => {
                    tracing::warn!("the hub limits the rate of requests; asking again in {wait:?}");
                    wait_left -= *wait;
                    sleep(*wait);
                }
                Err(Failure::Network(cause)) if let Some(&pause) = pauses.next() => {
                    tracing::debug!(cause, "asking the hub again");
                    sleep(pause);
                }
                _ => return outcome,
            }
        }
    }
}

pub(crate) fn header<'h>(headers: &'h HeaderMap, name: &str) -> Option<&'h str> {
    headers.get(name)?.to_str().ok()
}

fn failure_of(response: &Response, at_hub: bool) -> Failure {
    let status = response.status();
    let headers = response.headers();
    let is_limited = status == StatusCode::TOO_MANY_REQUESTS;
    let is_temporary = is_limited || status == StatusCode::REQUEST_TIMEOUT || status.is_server_error();
    let code = header(headers, "x-error-code").map(str::to_owned);
    if is_limited && let Some(wait) = rate_limit_wait(headers) {
        Failure::RateLimited(wait)
    } else if is_temporary {
        Failure::Network(format!("it answered {status}"))
    } else if at_hub || code.is_some() {
        Failure::Refused(Refusal {
            status,
            code,
            message: header(headers, "x-error-message").map(str::to_owned),
        })
    } else {
        // The hub has just allowed the file, so this is a fault of its store or of a proxy.
        Failure::Network(format!("the file's host answered {status}"))
    }
}

/// How long to wait, from the hub's `RateLimit: "api";r=0;t=55`, or else from `Retry-After: 55`.
fn rate_limit_wait(headers: &HeaderMap) -> Option<Duration> {
    let mut parameters = header(headers, "ratelimit").unwrap_or_default().split([';', ',']);
    let reset = parameters.find_map(|parameter| parameter.trim().strip_prefix("t="));
    let seconds: u32 = reset.or_else(|| header(headers, "retry-after"))?.parse().ok()?;
    // The hub's figure may have been rounded down.
    Some(Duration::from_secs(u64::from(seconds) + 1))
}
