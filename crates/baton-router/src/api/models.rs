//! The calls that need a model's card and tokenizer, and no worker.

use baton_core::{EmbeddingCard, Error, ModelDefaults, ModelKind, Reason, Result, TokenId, TokenLogprob};
use baton_proto::v1;
use baton_text::{ChatPrompt, InputOptions};
use prost::Message;

use super::context::require_kind;
use super::prompt::{Input, PromptOptions};
use super::render::public_logprob;
use super::{Api, Call, ModelSelector, RequestSize, token_ids, tools};
use crate::fleet::ServedModel;
use crate::limits;
use crate::telemetry::Operation;

/// A prompt as both text and tokens.
pub(crate) struct TokenizedPrompt {
    pub(crate) text: String,
    pub(crate) token_ids: Vec<u32>,
    /// The first token. Its log-prob is meaningless, as the model predicts nothing there.
    pub(crate) first_token: Option<v1::TokenLogprob>,
    /// The bytes of all tokens, joined. They may start with bytes that the text lacks, such as those of a
    /// BOS.
    pub(crate) token_bytes: Vec<u8>,
    /// The revision whose tokenizer was used.
    pub(crate) revision: String,
}

impl Api {
    pub(crate) async fn tokenize(
        &self,
        call: &Call,
        mut request: v1::TokenizeRequest,
    ) -> Result<v1::TokenizeResponse> {
        let model = self.choose_model(call, &request.model, &request.revision)?;
        if !request.messages.is_empty() {
            model.card.require_kind("A conversation", &[ModelKind::Generator])?;
        }
        let images = self.load_images(call, &model, &mut request.messages).await?;
        let bytes = request.encoded_len();
        let size = RequestSize::plain(bytes).with_conversation(&request.messages, request.chat.as_ref());
        let v1::TokenizeRequest { prompt, messages, chat, omit_bos, .. } = request;
        let chat = chat.unwrap_or_default();
        let input = Input::one_of("prompt and messages", prompt, messages, Vec::new())?;
        self.compute(call, size.with_images(&images), move || {
            tools::tool_use(&chat)?;
            let context_limit = model.context_limit;
            let clock = crate::time::unix_now();
            let must_fit = bytes > limits::ALWAYS_TOKENIZED_BYTES;
            let options = PromptOptions {
                chat: &chat,
                images: &images,
                omit_bos,
                max_tokens: None,
                truncate_to: None,
                context_limit,
                must_fit,
                clock,
            };
            let prompt = match (input, &model.card.embedding) {
                (Input::Text(text), Some(card)) if !omit_bos => input_to_embed(text, card, must_fit, &model)?,
                (input, _) => options.render(input, &model)?,
            };
            Ok(v1::TokenizeResponse {
                token_ids: prompt.tokens.iter().map(|token| token.0).collect(),
                text: prompt.text,
                revision: model.revision(),
            })
        })
        .await
    }

    pub(crate) async fn detokenize(
        &self,
        call: &Call,
        request: v1::DetokenizeRequest,
    ) -> Result<v1::DetokenizeResponse> {
        limits::DETOKENIZE_TOKENS.check("token_ids", request.token_ids.len())?;
        let model = self.choose_model(call, &request.model, &request.revision)?;
        let tokens = token_ids(request.token_ids);
        self.compute(call, RequestSize::plain(size_of_val(tokens.as_slice())), move || {
            model.card.check_tokens("token_ids", tokens.iter().copied())?;
            let text = decode(&model, &tokens, request.keep_special_tokens)?;
            Ok(v1::DetokenizeResponse { text, revision: model.revision() })
        })
        .await
    }

    /// Tokenizes the prompt of a request that has text or token ids. The prompt must fit the context.
    pub(crate) async fn tokenize_prompt(
        &self,
        call: &Call,
        request: &v1::GenerateRequest,
    ) -> Result<TokenizedPrompt> {
        let model = self.find(call, &ModelSelector::new(&request.model, &request.revision))?;
        require_kind(&model.card, Operation::TextCompletion)?;
        let size = RequestSize::of_generate(request);
        let mut request = request.clone();
        let input = match request.prompt.take() {
            Some(text) => Input::Text(text),
            None => Input::Tokens(token_ids(std::mem::take(&mut request.prompt_token_ids))),
        };
        self.compute(call, size, move || {
            let options = PromptOptions::of(&request, size.bytes, model.context_limit, 0);
            let ChatPrompt { tokens, text, .. } = options.render(input, &model)?;
            let length = tokens.len();
            let limit = model.context_limit;
            if length > limit as usize {
                let message = format!("the prompt has {length} tokens; the context holds {limit}");
                return Err(Error::new(Reason::ContextTooLong, message));
            }
            let tokenizer = model.text.tokenizer();
            Ok(TokenizedPrompt {
                text: if text.is_empty() { decode(&model, &tokens, true)? } else { text },
                first_token: tokens
                    .first()
                    .map(|&token| public_logprob(tokenizer, TokenLogprob { token, logprob: 0.0 })),
                token_bytes: tokens.iter().flat_map(|&token| tokenizer.token_bytes(token)).copied().collect(),
                token_ids: tokens.into_iter().map(|token| token.0).collect(),
                revision: model.revision(),
            })
        })
        .await
    }

    pub(crate) fn list_models(&self) -> v1::ListModelsResponse {
        v1::ListModelsResponse {
            models: self.fleet.catalog().borrow().listed().iter().map(|model| listed(model)).collect(),
        }
    }
}

/// The tokens that Embed would run for a text. A text over the model's limit is not refused, since callers
/// count its tokens to learn how much to cut.
fn input_to_embed(
    text: String,
    card: &EmbeddingCard,
    must_fit: bool,
    model: &ServedModel,
) -> Result<ChatPrompt> {
    let card = EmbeddingCard { max_tokens: u32::MAX, ..card.clone() };
    let max_tokens = if must_fit { model.input_limit() as usize } else { usize::MAX };
    let options = InputOptions { card: Some(&card), max_tokens, truncate: false };
    let tokens = model.text.tokenizer().encode_input(&text, options)?;
    Ok(ChatPrompt { tokens, text: card.prefix + &text, ..ChatPrompt::default() })
}

/// Detokenizes. One token can have a hundred bytes, so the size is checked before the text is built.
fn decode(model: &ServedModel, tokens: &[TokenId], keep_special_tokens: bool) -> Result<String> {
    let tokenizer = model.text.tokenizer();
    let most = limits::REPLY_BYTES;
    let bytes: usize = tokens.iter().map(|&token| tokenizer.token_bytes(token).len()).sum();
    if bytes > most {
        return Err(Error::invalid(format!("token_ids spell {bytes} bytes; the limit is {most}")));
    }
    Ok(tokenizer.decode(tokens, keep_special_tokens))
}

fn listed(model: &ServedModel) -> v1::Model {
    let card = &model.card;
    let ModelDefaults { temperature, top_k, top_p, min_p, repetition_penalty, .. } = card.defaults;
    let kind = match card.kind {
        ModelKind::Generator => v1::ModelKind::Generator,
        ModelKind::Embedder => v1::ModelKind::Embedder,
        ModelKind::Reranker => v1::ModelKind::Reranker,
    };
    v1::Model {
        name: model.name().to_owned(),
        architecture: card.architecture.clone(),
        context_length: model.context_limit,
        vocab_size: card.vocab_size,
        default_sampling: Some(v1::Sampling {
            temperature,
            top_k,
            top_p,
            min_p,
            repetition_penalty,
            ..Default::default()
        }),
        ready_workers: model.ready_workers,
        revision: model.revision(),
        base_model: model.adapter.as_ref().map(|_| card.name.clone()).unwrap_or_default(),
        kind: kind.into(),
        takes_images: card.images.is_some(),
        max_input_tokens: model.input_limit(),
    }
}
