//! What a user of the client can set.

use std::time::Duration;

/// A client's settings. Start from the default, since later releases add fields.
#[derive(Clone)]
#[non_exhaustive]
pub struct Options {
    /// Sent with every call.
    pub api_key: Option<String>,
    /// The time that a call has for all its attempts together. By default there is no limit.
    pub timeout: Option<Duration>,
    /// How long a call keeps retrying without making progress. The default is 60 s.
    pub patience: Duration,
    /// A router that is silent for this long is pinged, and is given up on if the ping takes as long again. The default is 5 s.
    pub keepalive: Duration,
    /// Whether a call that no router has accepted yet waits and tries again. The default is true. If false,
    /// each router is asked once, and only a stream that has begun is retried.
    pub retry_refusals: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            api_key: None,
            timeout: None,
            patience: Duration::from_secs(60),
            keepalive: Duration::from_secs(5),
            retry_refusals: true,
        }
    }
}
