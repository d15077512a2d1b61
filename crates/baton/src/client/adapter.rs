//! `baton adapter`, which adds, removes and lists LoRA adapters.

use std::io::Write;

use anyhow::Result;
use baton_proto::v1::admin_client::AdminClient;
use baton_proto::v1::{AddAdapterRequest, RemoveAdapterRequest};
use clap::Subcommand;
use comfy_table::{Table, presets};

use super::{ClientConfig, source};
use crate::settings::{Flags, Sources};

#[derive(Subcommand)]
pub(crate) enum AdapterCommand {
    /// Give the workers of a model an adapter, and print its revision
    Add {
        /// The name that callers will give as the model
        name: String,
        /// A folder that PEFT saved, OWNER/NAME[@REVISION] on the hub, or an s3://, gs:// or az:// URL. The
        /// workers read it
        #[arg(value_parser = source::for_workers)]
        source: String,
        /// The model that it adapts, if the router serves several
        #[arg(long, value_name = "NAME")]
        base_model: Option<String>,
        /// Replace an adapter that already has this name. Running requests keep the old adapter
        #[arg(long)]
        replace: bool,
        #[command(flatten)]
        client: Flags<ClientConfig>,
    },
    /// Refuse new requests for an adapter. Running requests finish
    Remove {
        /// The adapter's name
        name: String,
        #[command(flatten)]
        client: Flags<ClientConfig>,
    },
    /// Show the adapters that callers can name
    List(Flags<ClientConfig>),
}

pub(crate) async fn adapter(settings: &Sources, command: AdapterCommand) -> Result<()> {
    match command {
        AdapterCommand::Add { name, source, base_model, replace, client } => {
            let base_model = base_model.unwrap_or_default();
            add(&settings.extract(&client)?, &AddAdapterRequest { name, source, base_model, replace }).await
        }
        AdapterCommand::Remove { name, client } => {
            remove(&settings.extract(&client)?, &RemoveAdapterRequest { name }).await
        }
        AdapterCommand::List(client) => list(&settings.extract(&client)?).await,
    }
}

async fn add(config: &ClientConfig, request: &AddAdapterRequest) -> Result<()> {
    let client = config.client()?;
    let adding = client.call(|router| async { AdminClient::new(router).add_adapter(request.clone()).await });
    let added = adding.await.map_err(|error| config.explain(error))?;
    let plural = if added.workers == 1 { "" } else { "s" };
    eprintln!("{} is on {} worker{plural}", request.name, added.workers);
    Ok(writeln!(std::io::stdout(), "{}", added.revision)?)
}

async fn remove(config: &ClientConfig, request: &RemoveAdapterRequest) -> Result<()> {
    let client = config.client()?;
    let removing =
        client.call(|router| async { AdminClient::new(router).remove_adapter(request.clone()).await });
    removing.await.map_err(|error| config.explain(error))?;
    Ok(())
}

async fn list(config: &ClientConfig) -> Result<()> {
    let models = config.list_models(&config.client()?).await?;
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(["NAME", "BASE MODEL", "WORKERS", "REVISION"]);
    for adapter in models.into_iter().filter(|model| !model.base_model.is_empty()) {
        table.add_row([
            adapter.name,
            adapter.base_model,
            adapter.ready_workers.to_string(),
            adapter.revision,
        ]);
    }
    Ok(writeln!(std::io::stdout(), "{}", table.trim_fmt())?)
}
