//! The commands that call a router.

mod adapter;
mod batch;
mod connection;
mod generate;
mod source;
mod status;
mod update;

use anyhow::Result;
use baton_client::ErrorKind;

pub(crate) use self::adapter::{AdapterCommand, adapter};
pub(crate) use self::batch::{BatchArgs, batch};
pub(crate) use self::connection::ClientConfig;
pub(crate) use self::generate::{GenerateArgs, RequestArgs, chat, generate};
pub(crate) use self::status::{StatusArgs, status};
pub(crate) use self::update::{UpdateArgs, update};

pub(crate) async fn bench(config: &ClientConfig, args: &baton_bench::bench::Args) -> Result<()> {
    let outcome = baton_bench::bench::run(args, || config.client()).await;
    outcome.map_err(|error| match error.downcast_ref::<baton_client::Error>() {
        Some(cause) if cause.kind == ErrorKind::Unreachable => config.explain(cause.clone()),
        _ => error,
    })
}
