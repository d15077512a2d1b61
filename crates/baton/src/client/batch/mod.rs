//! `baton batch`, which runs a file in OpenAI's batch format over a router's HTTP routes.

mod http;
mod input;
mod output;

use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use futures::{StreamExt, TryStreamExt, stream};
use indicatif::{ProgressBar, ProgressStyle};

use super::ClientConfig;
use super::connection::loopback_server;
use http::HttpRouter;
use input::Line;
use output::Output;

const DEFAULT_HTTP_PORT: u16 = 8000;

#[derive(Args)]
pub(crate) struct BatchArgs {
    /// The requests, one JSON object on each line
    #[arg(value_name = "IN")]
    input: PathBuf,
    /// Where the results go. Requests whose results it already holds are skipped
    #[arg(value_name = "OUT")]
    output: PathBuf,
    /// The router's HTTP address [default: http://127.0.0.1:8000, or `[::1]` if a router listens only there]
    #[arg(long)]
    url: Option<String>,
    /// The most requests that are open at once
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = clap::value_parser!(u16).range(1..))]
    concurrency: u16,
}

pub(crate) async fn batch(config: &ClientConfig, args: BatchArgs) -> Result<()> {
    let url = args.url.unwrap_or_else(|| format!("http://{}", loopback_server(DEFAULT_HTTP_PORT)));
    let router = HttpRouter::new(&url, config)?;
    let total = input::count(&args.input)?;
    let (mut output, earlier) = Output::open(&args.output)?;
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} requests, {eta} left")?;
    let progress = ProgressBar::new(total).with_style(style);

    let mut seen_ids = HashSet::new();
    let lines = input::lines(&args.input)?.map(|line| line.map(|line| line.reject_duplicate(&mut seen_ids)));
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
            Ok(request) => output::answered(&line, router.send(request).await?),
            Err(problem) => output::invalid(&line, problem),
        })
    };
    let mut results = stream::iter(missing).map(run).buffer_unordered(args.concurrency.into());
    let mut written = 0;
    let mut failed = 0;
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
