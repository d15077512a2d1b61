//! A hub on loopback and a bucket in memory, for tests.
#![allow(clippy::unwrap_used, reason = "it is test code")]

mod bucket;
mod hub;

pub use bucket::MockBucket;
pub use hub::{COMMIT, MODEL, Mishap, MockHub, State, TAG};
