//! Embeddings.

use std::sync::Arc;

use baton_core::{Error, Job, Pooling, Reason, Result, Task, TokenId};
use baton_proto::v1;
use baton_text::InputOptions;

use super::inputs::{Batch, Outputs, input_options, require_positive};
use super::prompt::{Input, plain_tokens};
use super::{Api, Call, CommonFields, ModelSelector, RequestContext, token_ids};
use crate::fleet::ServedModel;
use crate::limits;
use crate::telemetry::Operation;

impl Api {
    pub(crate) async fn embed(&self, call: &Call, request: v1::EmbedRequest) -> Result<v1::EmbedResponse> {
        let v1::EmbedRequest { priority, ref tenant, ref request_id, .. } = request;
        let fields =
            CommonFields { operation: Operation::Embeddings, priority, tenant, cache_salt: "", request_id };
        let selector = ModelSelector::new(&request.model, &request.revision);
        let context = RequestContext::begin(call, self.find(call, &selector), fields)?;
        // The caller gets nothing until all inputs are done. So if the revision disappears midway, all can
        // start again on another.
        self.try_revisions(context, &selector, request, |context, request| self.embed_on(context, request))
            .await
    }

    async fn embed_on(
        &self,
        context: Arc<RequestContext>,
        request: v1::EmbedRequest,
    ) -> Result<v1::EmbedResponse> {
        let v1::EmbedRequest { inputs, token_inputs, mean_pooling, dimensions, truncate_tokens, .. } =
            request;
        require_positive("dimensions", dimensions)?;
        require_positive("truncate_tokens", truncate_tokens)?;
        let card = context.model.card.embedding.as_ref();
        let pooling =
            if mean_pooling { Pooling::Mean } else { card.map_or(Pooling::Last, |card| card.pooling) };
        let normalizes = card.is_none_or(|card| card.normalizes);
        let finish = move |values| shortened(values, dimensions, normalizes);
        let outputs = match (inputs.is_empty(), token_inputs.is_empty()) {
            (true, true) => return Err(Error::invalid("inputs is empty; send at least one")),
            (false, false) => {
                return Err(Error::invalid("inputs and token_inputs are both set; set only one"));
            }
            (false, true) => {
                let batches = Batch::all_of("inputs", inputs, String::len)?;
                let jobs = move |context: &RequestContext, batch: Batch<String>| {
                    let options = input_options(&context.model, truncate_tokens);
                    batch.jobs(|text| {
                        job(context, tokenized(text, options, &context.model)?, options, pooling)
                    })
                };
                self.run_inputs(&context, batches, jobs, finish).await?
            }
            (true, false) => {
                let batches =
                    Batch::all_of("token_inputs", token_inputs, |one| size_of_val(&one.token_ids[..]))?;
                let jobs = move |context: &RequestContext, batch: Batch<v1::TokenIds>| {
                    let options = input_options(&context.model, truncate_tokens);
                    batch.jobs(|input| job(context, token_ids(input.token_ids), options, pooling))
                };
                self.run_inputs(&context, batches, jobs, finish).await?
            }
        };
        let Outputs { vectors, prompt_tokens } = outputs;
        let embeddings = vectors.into_iter().map(|values| v1::Embedding { values }).collect();
        Ok(v1::EmbedResponse { embeddings, prompt_tokens, revision: context.model.revision() })
    }
}

/// Tokenizes one input. A model with no embedding card reads it like a prompt, in which special tokens may be
/// spelled out.
fn tokenized(text: String, options: InputOptions, model: &ServedModel) -> Result<Vec<TokenId>> {
    let tokenizer = model.text.tokenizer();
    if options.card.is_some() {
        return tokenizer.encode_input(&text, options);
    }
    let must_fit = !options.truncate || text.len() > limits::ALWAYS_TOKENIZED_BYTES;
    let mut tokens = plain_tokens(Input::Text(text), must_fit, model)?;
    if !tokens.ends_with(tokenizer.closing_tokens()) {
        tokens.extend(tokenizer.closing_tokens());
    }
    Ok(tokens)
}

/// The job of one input, which is cut or refused if it is too long. A cut keeps the tokenizer's closing
/// tokens.
fn job(
    context: &RequestContext,
    mut tokens: Vec<TokenId>,
    options: InputOptions,
    pooling: Pooling,
) -> Result<Job> {
    let length = tokens.len();
    let limit = options.max_tokens;
    if length > limit && options.truncate {
        let closing = context.model.text.tokenizer().closing_tokens();
        let kept = if tokens.ends_with(closing) { closing.len().min(limit) } else { 0 };
        tokens.drain(limit - kept..length - kept);
        tokens.shrink_to_fit();
    } else if length > limit && options.card.is_some() {
        let message = format!("the input has {length} tokens; this model takes at most {limit}");
        return Err(Error::new(Reason::ContextTooLong, message));
    }
    context.job(tokens, Vec::new(), Task::Embed(pooling))
}

/// The first `dimensions` values of a vector. If the model `normalizes`, they are scaled to unit length again.
fn shortened(values: Vec<f32>, dimensions: Option<u32>, normalizes: bool) -> Result<Vec<f32>> {
    let Some(wanted) = dimensions.filter(|&wanted| wanted as usize != values.len()) else {
        return Ok(values);
    };
    let kept = values.get(..wanted as usize).ok_or_else(|| {
        Error::invalid(format!("dimensions is {wanted}; this model's vectors have {}", values.len()))
    })?;
    if !normalizes {
        return Ok(kept.to_vec());
    }
    let length = kept.iter().map(|value| value * value).sum::<f32>().sqrt().max(f32::MIN_POSITIVE);
    Ok(kept.iter().map(|value| value / length).collect())
}
