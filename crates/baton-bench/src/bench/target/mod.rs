//! The server under load.

mod grpc;
mod openai;

use anyhow::{Result, bail};

use self::grpc::Grpc;
use self::openai::OpenAi;

/// The OpenAI API does not tell a model's vocabulary, and hardly any is smaller than this.
const SAFE_VOCAB_SIZE: u32 = 30_000;

pub(super) struct Target {
    pub(super) model: String,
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
    pub(super) async fn router(client: baton_client::Client, model: Option<&str>) -> Result<Self> {
        let client = Grpc(client);
        let models = client.models().await?;
        let model = pick(models.iter().map(|model| model.name.clone()).collect(), model)?;
        let vocab_size =
            models.iter().find(|known| known.name == model).map_or(SAFE_VOCAB_SIZE, |known| known.vocab_size);
        Ok(Self { model, vocab_size: vocab_size.max(1), client: Client::Grpc(client) })
    }

    pub(super) async fn openai(url: &str, api_key: Option<&str>, model: Option<&str>) -> Result<Self> {
        let client = OpenAi::new(url, api_key)?;
        let model = match model {
            Some(model) => model.to_owned(),
            None => pick(client.models().await?, None)?,
        };
        Ok(Self { model, vocab_size: SAFE_VOCAB_SIZE, client: Client::OpenAi(client) })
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
        prompt: Vec<u32>,
        output_tokens: u32,
        on_tokens: impl FnMut(u64),
    ) -> Result<Usage> {
        match &self.client {
            Client::Grpc(client) => client.generate(&self.model, prompt, output_tokens, on_tokens).await,
            Client::OpenAi(client) => client.generate(&self.model, &prompt, output_tokens, on_tokens).await,
        }
    }
}

fn pick(mut served: Vec<String>, wanted: Option<&str>) -> Result<String> {
    served.dedup();
    match (wanted, served.as_slice()) {
        (Some(wanted), _) => Ok(wanted.to_owned()),
        (None, [only]) => Ok(only.clone()),
        (None, []) => bail!("the server has no model yet; wait until it is ready"),
        (None, _) => bail!("the server has several models: {}; choose one with --model", served.join(", ")),
    }
}
