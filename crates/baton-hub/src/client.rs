//! Requests to the hub: who gets the token, what an answer means, and when to ask again.

use std::error::Error;
use std::io;
use std::thread::sleep;
use std::time::Duration;

use reqwest::blocking::Response;
use reqwest::header::{HeaderMap, LOCATION, RANGE};
use reqwest::redirect::Policy;
use reqwest::{Method, StatusCode, Url};

use crate::HubSettings;
use crate::error::{Failure, Refusal};

const MOST_REDIRECTS: usize = 10;
/// The pauses between attempts that bring nothing.
const RETRY_PAUSES: [Duration; 2] = [Duration::from_millis(100), Duration::from_millis(900)];
/// The most that one call waits for rate limits in all. The hub counts in windows of five minutes.
pub(crate) const RATE_LIMIT_PATIENCE: Duration = Duration::from_secs(660);

pub(crate) struct Client<'a> {
    http: reqwest::blocking::Client,
    settings: &'a HubSettings,
    rate_limit_patience: Duration,
}

/// A request for something at the hub, which may redirect it.
pub(crate) struct Request<'a> {
    pub(crate) method: Method,
    pub(crate) url: &'a Url,
    /// Such as `bytes=100-`. A mirror may ignore it.
    pub(crate) range: Option<String>,
}

impl<'a> Client<'a> {
    /// Like the other methods, it must not be called on a thread of an async runtime.
    pub(crate) fn new(settings: &'a HubSettings, rate_limit_patience: Duration) -> Result<Self, Failure> {
        let builder = reqwest::blocking::Client::builder()
            .user_agent(concat!("baton/", env!("CARGO_PKG_VERSION")))
            // reqwest's own redirects hold the token back for one hop only, and hide the headers on the way.
            .redirect(Policy::none())
            // HTTP/2 would put all files on one connection.
            .http1_only()
            // The blocking client applies this to each read, not to the whole body.
            .timeout(settings.patience);
        let http = builder.build().map_err(|error| Failure::Network(root_cause(&error)))?;
        Ok(Self { http, settings, rate_limit_patience })
    }

    /// The URL at the hub with these path segments.
    pub(crate) fn url<'s>(&self, segments: impl IntoIterator<Item = &'s str>) -> Result<Url, Failure> {
        let invalid = || Failure::Network("it is not an HTTP URL".into());
        let mut url = Url::parse(&self.settings.endpoint).map_err(|_| invalid())?;
        url.path_segments_mut().map_err(|()| invalid())?.pop_if_empty().extend(segments);
        Ok(url)
    }

    /// Gives the first response that is a success, or a redirect that `is_enough` accepts. The token goes
    /// only to the hub itself, and not even there once another host has had a say.
    pub(crate) fn send(
        &self,
        request: &Request,
        mut is_enough: impl FnMut(&Response) -> bool,
    ) -> Result<Response, Failure> {
        let (mut url, mut at_hub) = (request.url.clone(), true);
        for _ in 0..=MOST_REDIRECTS {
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
        Err(Failure::Network(format!("it redirected more than {MOST_REDIRECTS} times")))
    }

    pub(crate) fn network_failure(&self, error: reqwest::Error) -> Failure {
        if error.is_timeout() {
            return Failure::Network(format!("nothing came for {:?}", self.settings.patience));
        }
        // A download's URL is signed, so it stays out of the logs.
        Failure::Network(root_cause(&error.without_url()))
    }

    /// The same for an error in reading a body.
    pub(crate) fn read_failure(&self, error: io::Error) -> Failure {
        match error.downcast::<reqwest::Error>() {
            Ok(error) => self.network_failure(error),
            Err(error) => Failure::Network(error.to_string()),
        }
    }

    /// Repeats `attempt` after a network failure or a rate limit. It sets its flag if it brings part of a
    /// file, which earns it a fresh set of attempts.
    pub(crate) fn retry<T>(
        &self,
        mut attempt: impl FnMut(&mut bool) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let (mut pauses, mut patience) = (RETRY_PAUSES.iter(), self.rate_limit_patience);
        loop {
            let mut advanced = false;
            let outcome = attempt(&mut advanced);
            if advanced {
                pauses = RETRY_PAUSES.iter();
            }
            match &outcome {
                Err(Failure::RateLimited(wait)) if *wait <= patience => {
                    tracing::warn!("the hub limits the rate of requests; asking again in {wait:?}");
                    patience -= *wait;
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
    let (status, headers) = (response.status(), response.headers());
    let is_limited = status == StatusCode::TOO_MANY_REQUESTS;
    let is_passing = is_limited || status == StatusCode::REQUEST_TIMEOUT || status.is_server_error();
    let code = header(headers, "x-error-code").map(str::to_owned);
    if is_limited && let Some(wait) = rate_limit_wait(headers) {
        Failure::RateLimited(wait)
    } else if is_passing {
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

/// From the hub's `RateLimit: "api";r=0;t=55`, or else from `Retry-After: 55`.
fn rate_limit_wait(headers: &HeaderMap) -> Option<Duration> {
    let mut parameters = header(headers, "ratelimit").unwrap_or_default().split([';', ',']);
    let reset = parameters.find_map(|parameter| parameter.trim().strip_prefix("t="));
    let seconds: u32 = reset.or_else(|| header(headers, "retry-after"))?.parse().ok()?;
    // The hub's figure may have been rounded down.
    Some(Duration::from_secs(u64::from(seconds) + 1))
}

fn root_cause(error: &dyn Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}
