//! `baton batch`, which runs a file in OpenAI's batch format over a router's HTTP routes.

mod input;
mod output;
mod server;

use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use futures::{StreamExt, TryStreamExt, stream};
use indicatif::{ProgressBar, ProgressStyle};

use super::ClientConfig;
use input::Line;
use output::Output;
use server::Server;

#[derive(Args)]
pub(crate) struct BatchArgs {
    /// The requests, one JSON object on each line
    #[arg(value_name = "IN")]
    input: PathBuf,
    /// Where the results go. Those that it already has are not asked for again
    #[arg(value_name = "OUT")]
    output: PathBuf,
    /// The router's HTTP address
    #[arg(long, default_value = "http://127.0.0.1:8000")]
    url: String,
    /// The most requests that are open at once
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = clap::value_parser!(u16).range(1..))]
    concurrency: u16,
}

pub(crate) async fn batch(config: &ClientConfig, args: BatchArgs) -> Result<()> {
    let (server, total) = (Server::new(&args.url, config)?, input::count(&args.input)?);
    let (mut output, earlier) = Output::open(&args.output)?;
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} requests, {eta} left")?;
    let progress = ProgressBar::new(total).with_style(style);

    let mut seen = HashSet::new();
    let lines = input::lines(&args.input)?.map(|line| line.map(|line| line.checked_against(&mut seen)));
    let missing = lines.filter(|line| {
        let is_done = line.as_ref().is_ok_and(|line| earlier.has(line));
        if is_done {
            progress.inc(1);
            progress.reset_eta();
        }
        !is_done
    });
    let run = async |line: Result<Line>| {
        let line = line?;
        anyhow::Ok(match &line.request {
            Ok(request) => output::answered(&line, server.send(request).await?),
            Err(problem) => output::unreadable(&line, problem),
        })
    };
    let mut results = stream::iter(missing).map(run).buffer_unordered(args.concurrency.into());
    let (mut written, mut failed) = (0, 0);
    while let Some(result) = results.try_next().await? {
        output.append(&result)?;
        written += 1;
        failed += u64::from(result["response"]["status_code"] != 200);
        progress.inc(1);
    }
    output.finish()?;
    progress.finish_and_clear();
    eprintln!(
        "{} answered, {failed} failed, {} done before",
        written - failed,
        total.saturating_sub(written)
    );
    Ok(())
}
