//! `baton update`. The new revision goes to standard output, and the progress to standard error.

use std::io::Write;

use anyhow::{Result, anyhow};
use baton_client::ErrorKind;
use baton_proto::v1::admin_client::AdminClient;
use baton_proto::v1::{UpdateWeightsRequest, UpdateWeightsResponse};
use clap::Args;

use super::{ClientConfig, source};

#[derive(Args)]
pub(crate) struct UpdateArgs {
    /// A checkpoint of the same shape: a folder, a GGUF file, OWNER/NAME[@REVISION] on the hub, or an s3://,
    /// gs:// or az:// URL. The workers read it
    #[arg(value_parser = source::for_workers)]
    source: String,
    /// The model to update, if the router serves several
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
}

pub(crate) async fn update(config: &ClientConfig, args: UpdateArgs) -> Result<()> {
    let request = UpdateWeightsRequest { model: args.model.unwrap_or_default(), source: args.source };
    let client = config.client()?;
    let starting =
        client.call(|router| async { AdminClient::new(router).update_weights(request.clone()).await });
    let mut steps = starting.await.map_err(|error| config.explain(error))?;
    let mut revision = String::new();
    while let Some(step) =
        steps.message().await.map_err(|status| explain_interruption(config, status.into()))?
    {
        eprintln!("{}", describe(&step));
        revision = step.revision;
    }
    Ok(writeln!(std::io::stdout(), "{revision}")?)
}

fn describe(step: &UpdateWeightsResponse) -> String {
    let UpdateWeightsResponse { revision, worker, updated_workers, total_workers } = step;
    let event = match worker.as_str() {
        "" => format!("the checkpoint fits, and is revision {revision}"),
        worker => format!("{worker} has switched"),
    };
    format!("[{updated_workers}/{total_workers}] {event}")
}

fn explain_interruption(config: &ClientConfig, error: baton_client::Error) -> anyhow::Error {
    match error.kind {
        ErrorKind::Unreachable => {
            anyhow!(
                "the router was lost during the update: {error}; run this again to switch the other workers"
            )
        }
        _ => config.explain(error),
    }
}
