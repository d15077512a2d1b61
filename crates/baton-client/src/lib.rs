//! A client for Baton. One call gives one unbroken stream, whichever routers die or freeze under it.
//!
//! ```no_run
//! use baton_client::{Client, Event, Options, v1};
//! use futures::TryStreamExt;
//!
//! # async fn example() -> baton_client::Result<()> {
//! let client = Client::new(["router-a:50051", "router-b:50051"], Options::default())?;
//! let request = v1::GenerateRequest { prompt: Some("Once upon a time".into()), ..Default::default() };
//! let mut events = client.generate(request);
//! while let Some(event) = events.try_next().await? {
//!     if let Event::Delta(delta) = event {
//!         print!("{}", delta.text);
//!     }
//! }
//! # Ok(())
//! # }
//! ```

mod client;
mod error;
mod generation;
mod options;
pub mod part;
mod retry;

pub use baton_proto::v1;
pub use baton_proto::v1::generate_response::Event;
pub use client::{Client, Connection, Headers};
pub use error::{Error, ErrorKind, Result};
pub use options::Options;
