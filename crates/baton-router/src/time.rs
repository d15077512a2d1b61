//! The clock, deadlines and durations, as callers see them.

use std::time::{Duration, UNIX_EPOCH};

use baton_core::{Error, Reason};

/// The current time, in seconds since 1970.
pub(crate) fn unix_now() -> i64 {
    UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs() as i64)
}

/// The current time, in microseconds since 1970.
pub(crate) fn unix_micros() -> u64 {
    UNIX_EPOCH.elapsed().map_or(0, |since| since.as_micros() as u64)
}

pub(crate) fn deadline_passed() -> Error {
    Error::new(Reason::DeadlineExceeded, "the call's deadline passed; allow more time")
}

/// A duration as protobuf. One that is too long becomes about 68 years.
pub(crate) fn wire_duration(duration: Duration) -> Option<prost_types::Duration> {
    Some(duration.try_into().unwrap_or(prost_types::Duration { seconds: i32::MAX.into(), nanos: 0 }))
}
