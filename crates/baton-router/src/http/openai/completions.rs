//! `POST /v1/completions`.

use std::collections::HashMap;

use axum::response::Response;
use baton_core::MAX_CHOICES;
use baton_proto::v1;
use prost::Message;
use serde_json::{Value, json};

use super::columns::{self, COLUMNS};
use super::echo::{self, Echo, Scores};
use super::reply::{self, ChoiceFormat};
use super::request::{self, ReplyOptions};
use crate::api::{Call, Completed, CompletedChoice, Logprobs};
use crate::http::fields::Fields;
use crate::http::json::{Json, Object};
use crate::http::route::RouteContext;
use crate::limits::MESSAGE_BYTES;
use crate::protocol::http::Result;

/// OpenAI's default on this route.
const DEFAULT_MAX_TOKENS: u32 = 16;

pub(in crate::http) struct ParsedRequest {
    /// One for each prompt.
    requests: Vec<v1::GenerateRequest>,
    reply_options: ReplyOptions,
    echo: bool,
}

pub(in crate::http) async fn respond(mut route: RouteContext, parsed: ParsedRequest) -> Result<Response> {
    let ParsedRequest { requests, reply_options, echo } = parsed;
    route.call.prompts = requests.len();
    let scores_prompts = (echo && requests[0].logprobs) || reply_options.prompt_logprobs.is_some();
    route.call.has_several_requests = requests.len() > 1 || scores_prompts;
    let mut echoes = Vec::new();
    if echo {
        let _requests = route.call.charge_requests(&requests);
        echoes = echo::of_each(&route.api, &route.call, &requests).await?;
    }
    route.call = Call { is_admitted: echoes.iter().any(|echo| echo.scores.is_some()), ..route.call };
    let n = requests[0].n() as usize;
    let max_tokens = requests[0].max_tokens();
    if !echo || max_tokens > 0 {
        return reply::generate(&route, requests, reply_options, Text { echoes, n, offsets: HashMap::new() })
            .await;
    }

    // Evaluation harnesses score a text this way, and nothing is generated.
    let request = &requests[0];
    let model = route.api.choose_model(&route.call, &request.model, &request.revision)?;
    let finished = v1::Finished { reason: v1::FinishReason::MaxTokens.into(), ..Default::default() };
    let choice = v1::Choice { finished: Some(finished), ..Default::default() };
    let scored = |echo: &Echo| Completed {
        started: v1::Started {
            model: model.name().to_owned(),
            revision: model.revision(),
            request_id: request.request_id.clone(),
            prompt_token_ids: echo.token_ids.clone(),
            ..Default::default()
        },
        choices: vec![CompletedChoice { choice: choice.clone(), logprobs: Logprobs::default() }; n],
        summary: v1::Summary { prompt_tokens: echo.token_ids.len() as u32, ..Default::default() },
        media: Vec::new(),
    };
    let replies = reply::Replies {
        completed: echoes.iter().map(scored).collect(),
        scoring: echo::scoring(request),
        charge: route.call.account.charge(0).into(),
    };
    reply::whole(&route, replies, reply_options, Text { echoes, n, offsets: HashMap::new() }).await
}

pub(in crate::http) fn translate(fields: &mut Fields) -> Result<ParsedRequest> {
    fields.names.rename("top_logprobs", "logprobs");
    let (mut shared, reply_options) = request::translate(fields)?;
    let echo = fields.take_or_default("echo")?;
    let n = *shared.n.get_or_insert(1);
    let logprobs = fields.take::<u32>("logprobs")?;
    shared.logprobs = logprobs.is_some() || shared.processed_logprobs;
    shared.top_logprobs = logprobs.unwrap_or(0);
    shared.best_of = fields.take("best_of")?.filter(|&best_of| best_of != n);
    shared.omit_bos = fields.take("add_special_tokens")? == Some(false);
    let max_tokens = *shared.max_tokens.get_or_insert(DEFAULT_MAX_TOKENS.max(shared.min_tokens));
    if max_tokens == 0 && reply_options.is_streamed {
        return Err(fields.error_at("max_tokens", "is 0, so there is nothing to stream"));
    }
    if shared.best_of.is_some() && reply_options.is_streamed {
        return Err(
            fields.error_at("best_of", "is set, but a stream cannot wait to learn which choices are best")
        );
    }
    if !fields.take_or_default::<String>("suffix")?.is_empty() {
        return Err(
            fields.error_at("suffix", "is not supported; write the model's infill tokens in the prompt")
        );
    }

    let mut texts = Vec::new();
    let mut ids = Vec::<Vec<u32>>::new();
    match fields.peek("prompt")[0] {
        Value::Number(_) => ids.push(fields.require("prompt")?),
        Value::Array(_) => ids = fields.require("prompt")?,
        _ => texts = fields.one_or_many("prompt")?,
    }
    let prompts = texts.len() + ids.len();
    if prompts == 0 {
        return Err(fields.error_at("prompt", "is missing; send text, token ids, or a list of either"));
    }
    let each = shared.best_of.unwrap_or(n).max(n);
    if n == 0 || prompts * each as usize > MAX_CHOICES as usize {
        let problem =
            format!("times the number of prompts is {each} × {prompts}; it must be from 1 to {MAX_CHOICES}");
        return Err(fields.error_at(if each > n { "best_of" } else { "n" }, &problem));
    }
    if prompts * shared.encoded_len() > MESSAGE_BYTES {
        let problem =
            format!("has {prompts} entries, whose copies of the settings take over {MESSAGE_BYTES} bytes");
        return Err(fields.error_at("prompt", &problem));
    }
    let of_text = |text| v1::GenerateRequest { prompt: Some(text), ..shared.clone() };
    let of_ids = |prompt_token_ids| v1::GenerateRequest { prompt_token_ids, ..shared.clone() };
    let requests = texts.into_iter().map(of_text).chain(ids.into_iter().map(of_ids)).collect();
    Ok(ParsedRequest { requests, reply_options, echo })
}

struct Text {
    /// One for each prompt, or empty without `echo`.
    echoes: Vec<Echo>,
    n: usize,
    /// For each choice that has begun, the text offset of its next token.
    offsets: HashMap<usize, usize>,
}

impl ChoiceFormat for Text {
    const ID_PREFIX: &str = "cmpl";
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = "text_completion";
    const HAS_PROMPT_IN_CHOICES: bool = true;

    fn whole(&mut self, index: usize, choice: v1::Choice, logprobs: Logprobs) -> Object {
        let echo = self.echoes.get(index / self.n);
        choice_json(echo, choice.text, choice.reasoning, logprobs, first_offset(echo))
    }

    fn piece(&mut self, index: usize, delta: v1::Delta) -> Object {
        let echo = self.echoes.get(index / self.n).filter(|_| !self.offsets.contains_key(&index));
        let next_offset = self.offsets.entry(index).or_insert(first_offset(echo));
        let offset = *next_offset;
        *next_offset += delta.logprobs.iter().map(|score| columns::characters(&score.bytes)).sum::<usize>();
        choice_json(echo, delta.text, delta.reasoning, delta.logprobs.into(), offset)
    }
}

/// The offset of a choice's first generated token.
fn first_offset(echo: Option<&Echo>) -> usize {
    echo.and_then(|echo| echo.scores.as_ref()).map_or(0, |scores| scores.characters)
}

fn choice_json(
    echo: Option<&Echo>,
    text: String,
    reasoning: String,
    logprobs: Logprobs,
    offset: usize,
) -> Object {
    let fields = if reasoning.is_empty() { json!({}) } else { json!({ "reasoning_content": reasoning }) };
    let text = match echo {
        Some(echo) => echo.text_with(text),
        None => Json::Value(text.into()),
    };
    let prompt = echo.and_then(|echo| echo.scores.as_ref());
    Object::new(fields).with("text", text).with("logprobs", logprobs_json(prompt, &logprobs, offset))
}

/// `offset` is the text offset of the first generated token.
fn logprobs_json(prompt: Option<&Scores>, generated: &Logprobs, offset: usize) -> Json {
    if prompt.is_none() && generated.is_empty() {
        return Json::Value(Value::Null);
    }
    let mut object = Object::new(json!({}));
    for (index, column) in COLUMNS.into_iter().enumerate() {
        let shared = prompt.map(|scores| Json::Raw(scores.columns[index].clone()));
        let own = generated.clone().scan(offset, move |offset, score| {
            let cell = (column.cell)(&score, *offset);
            *offset += columns::characters(&score.bytes);
            Some(Json::Value(cell))
        });
        object = object.with(column.name, Json::list(shared.into_iter().chain(own)));
    }
    object.into()
}
