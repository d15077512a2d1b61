//! The server under load.

mod grpc;
mod openai;

use anyhow::{Result, bail};

use self::grpc::Grpc;
use self::openai::OpenAi;

/// The OpenAI API does not tell a model's vocabulary, and hardly any is smaller than this.
const SAFE_VOCAB_SIZE: u32 = 30_000;

pub(super) struct Target {
    /// The models that callers take in turn. There is at least one.
    pub(super) models: Vec<String>,
    pub(super) vocab_size: u32,
    client: Client,
}

enum Client {
    Grpc(Grpc),
    OpenAi(OpenAi),
}

/// What a server says of a request that it completed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Usage {
    pub(super) output_tokens: Option<u64>,
    pub(super) cached_tokens: Option<u64>,
}

impl Target {
    pub(super) async fn router(client: baton_client::Client, wanted: &[String]) -> Result<Self> {
        let client = Grpc(client);
        let served = client.models().await?;
        let base_models = served.iter().filter(|model| model.base_model.is_empty());
        let models = match wanted {
            [] => vec![only_model(base_models.map(|model| model.name.clone()).collect())?],
            wanted => wanted.to_vec(),
        };
        let known = served.iter().filter(|model| models.contains(&model.name));
        let vocab_size = known.map(|model| model.vocab_size).min().unwrap_or(SAFE_VOCAB_SIZE);
        Ok(Self { models, vocab_size: vocab_size.max(1), client: Client::Grpc(client) })
    }

    pub(super) async fn openai(url: &str, api_key: Option<&str>, wanted: &[String]) -> Result<Self> {
        let client = OpenAi::new(url, api_key)?;
        let models = match wanted {
            [] => vec![only_model(client.base_models().await?)?],
            wanted => wanted.to_vec(),
        };
        Ok(Self { models, vocab_size: SAFE_VOCAB_SIZE, client: Client::OpenAi(client) })
    }

    pub(super) fn protocol(&self) -> &'static str {
        match self.client {
            Client::Grpc(_) => "gRPC",
            Client::OpenAi(_) => "HTTP",
        }
    }

    /// Asks for exactly `output_tokens` greedy tokens, and tells `on_tokens` how many each event holds.
    pub(super) async fn generate(
        &self,
        model: &str,
        prompt: Vec<u32>,
        output_tokens: u32,
        on_tokens: impl FnMut(u64),
    ) -> Result<Usage> {
        match &self.client {
            Client::Grpc(client) => client.generate(model, prompt, output_tokens, on_tokens).await,
            Client::OpenAi(client) => client.generate(model, &prompt, output_tokens, on_tokens).await,
        }
    }
}

fn only_model(mut served: Vec<String>) -> Result<String> {
    served.dedup();
    match served.as_slice() {
        [only] => Ok(only.clone()),
        [] => bail!("the server has no model yet; wait until it is ready"),
        _ => bail!("the server has several models: {}; choose one with --model", served.join(", ")),
    }
}
