//! What a worker tells routers about its model.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{BlockDiffusion, EmbeddingCard, Error, ImageCard, Result, Sampling, TokenId};

/// A model's tokenizer, chat template and image preprocessor's settings, by file name. Routers fetch them from a worker.
pub type TextFiles = BTreeMap<String, Vec<u8>>;

/// All that a router needs to know of a model, apart from its [`TextFiles`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ModelCard {
    /// What callers put in `model`.
    pub name: String,
    /// The `model_type` of its config.
    pub architecture: String,
    /// A digest of the weights, tokenizer, template, config and window flags.
    pub revision: String,
    /// The most tokens of a prompt and its output together.
    pub context_length: u32,
    /// The number of logits, which may exceed the tokenizer's vocabulary.
    pub vocab_size: u32,
    /// The tokens that end a turn, from the configs and the tokenizer, in rising order.
    pub eos: Vec<TokenId>,
    /// The values of the settings that a request leaves out.
    pub defaults: ModelDefaults,
    /// How the model marks reasoning and tool calls.
    pub format: OutputFormat,
    /// Set for a block-diffusion model.
    pub diffusion: Option<BlockDiffusion>,
    /// Which calls the model answers.
    pub kind: ModelKind,
    /// Whether the model is a text encoder, in which every token sees the whole input. Such an input is computed in
    /// one row of one step, and is never cached.
    pub is_encoder: bool,
    /// Set if it was trained to embed text. Its inputs then get all of the tokenizer's special tokens.
    pub embedding: Option<EmbeddingCard>,
    /// Set if it takes images.
    pub images: Option<ImageCard>,
}

/// Which calls a model answers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ModelKind {
    /// It has an output head, so it generates and scores. It embeds too.
    #[default]
    Generator,
    /// It only embeds.
    Embedder,
    /// A cross-encoder, which only reranks.
    Reranker,
}

impl ModelCard {
    /// Fails unless the model is of one of the `kinds`. `task` is the call's name, for the error message.
    pub fn require_kind(&self, task: &str, kinds: &[ModelKind]) -> Result<()> {
        let (what, own_task) = match self.kind {
            kind if kinds.contains(&kind) => return Ok(()),
            ModelKind::Generator => ("a language model", "Generate, Score or Embed"),
            ModelKind::Embedder => ("an embedding model", "Embed, or POST /v1/embeddings"),
            ModelKind::Reranker => ("a cross-encoder", "Rerank, or POST /v1/rerank"),
        };
        Err(Error::invalid(format!(
            "{task} does not apply to {}, which is {what}; call {own_task}",
            self.name
        )))
    }

    /// The model's [`ImageCard`], or the error for a request that sends an image to a model without one.
    pub fn require_images(&self) -> Result<&ImageCard> {
        let refusal =
            || Error::invalid(format!("the request has an image, but {} takes only text", self.name));
        self.images.as_ref().ok_or_else(refusal)
    }

    /// Refuses the first of `tokens` that lies outside the vocabulary, naming `field`.
    pub fn check_tokens(&self, field: &str, tokens: impl IntoIterator<Item = TokenId>) -> Result<()> {
        match tokens.into_iter().find(|token| token.0 >= self.vocab_size) {
            None => Ok(()),
            Some(token) => Err(Error::invalid(format!(
                "{field} holds the token id {token}; this model's ids are below {}",
                self.vocab_size
            ))),
        }
    }
}

/// The settings of `generation_config.json`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ModelDefaults {
    /// 0 when the model says `do_sample: false`.
    pub temperature: Option<f32>,
    /// See [`Sampling::top_k`].
    pub top_k: Option<u32>,
    /// See [`Sampling::top_p`].
    pub top_p: Option<f32>,
    /// See [`Sampling::min_p`].
    pub min_p: Option<f32>,
    /// See [`Sampling::repetition_penalty`].
    pub repetition_penalty: Option<f32>,
    /// The default of `max_tokens`.
    pub max_new_tokens: Option<u32>,
}

impl ModelDefaults {
    /// The sampling of a request that sets nothing.
    pub fn sampling(&self) -> Sampling {
        let neutral = Sampling::default();
        Sampling {
            temperature: self.temperature.unwrap_or(neutral.temperature),
            top_k: self.top_k.unwrap_or(neutral.top_k),
            top_p: self.top_p.unwrap_or(neutral.top_p),
            min_p: self.min_p.unwrap_or(neutral.min_p),
            repetition_penalty: self.repetition_penalty.unwrap_or(neutral.repetition_penalty),
            ..neutral
        }
    }
}

/// How a model marks reasoning and tool calls in its output.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OutputFormat {
    /// How reasoning is marked.
    pub reasoning: ReasoningFormat,
    /// How tool calls are written.
    pub tools: ToolFormat,
}

/// How a model marks reasoning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ReasoningFormat {
    /// It does not reason.
    #[default]
    None,
    /// `<think>…</think>`.
    ThinkTags,
    /// Harmony's analysis channel.
    Harmony,
    /// `[THINK]…[/THINK]`.
    Mistral,
    /// Gemma 4's thought channel.
    Gemma4,
}

/// How a model writes tool calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ToolFormat {
    /// It calls no tools.
    #[default]
    None,
    /// `<tool_call>{…}</tool_call>`, as in Hermes and Qwen.
    Hermes,
    /// A bare JSON object, as in Llama 3.
    Llama3,
    /// `[TOOL_CALLS]` and what follows.
    Mistral,
    /// A Harmony message with a recipient.
    Harmony,
    /// `<|tool_call|>` and a JSON list, as in Granite 3.
    Granite,
    /// A JSON list between `<|tool_call|>` and `<|/tool_call|>`, as in Phi-4-mini.
    Phi4,
    /// A JSON list between `TOOLCALL` tags, as in Nemotron Nano 2.
    Nemotron,
    /// `<function=f>` and `<parameter=a>`, as in Qwen3-Coder, Qwen3.5 and Nemotron 3.
    Qwen3Coder,
    /// `<arg_key>` and `<arg_value>`, as in GLM-4.5 and later.
    Glm,
    /// `<invoke>` and `<parameter>`, as in MiniMax-M2.
    Minimax,
    /// A name and fenced JSON, as in DeepSeek-V3 and R1.
    DeepseekV3,
    /// A name and JSON, as in DeepSeek-V3.1.
    DeepseekV31,
    /// DSML, as in DeepSeek-V3.2.
    DeepseekV32,
    /// DSML with another outer tag, as in DeepSeek-V4.
    DeepseekV4,
    /// `functions.f:0` and JSON, as in Kimi K2.
    Kimi,
    /// `call:f{a:1}`, as in Gemma 4.
    Gemma4,
    /// Python calls between `function_calls` tags, as in OLMo 3.
    Olmo3,
    /// A Python list of calls between tags, as in LFM2.
    Lfm2,
    /// A bare Python list of calls.
    Pythonic,
}
