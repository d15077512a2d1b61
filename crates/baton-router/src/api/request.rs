//! Translates the settings of a request into those of a job.

use baton_core::{
    Constraint, Dry, Error, Filters, Generation, Job, MAX_CHOICES, ModelDefaults, Reason, Result, Sampling,
    Stopping, Task, TokenId,
};
use baton_proto::link::Version;
use baton_proto::v1;
use baton_proto::v1::constraint::Kind;
use baton_text::Tokenizer;

use super::resume::PinnedSettings;
use super::{token_ids, tools};
use crate::fleet::ServedModel;
use crate::limits;

const ONLY_FILTERS: &str = "a prompt's processed log-probs take only temperature, top_k, top_p and min_p";

/// How the caller takes its results.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Delivery {
    Streamed,
    Collected,
}

/// The settings of a job that was made from a generation.
pub(super) fn generation_of(job: &Job) -> &Generation {
    let Task::Generate(generation) = &job.task else { unreachable!("the job was made from a generation") };
    generation
}

/// The number of choices to generate.
pub(super) fn choices(request: &v1::GenerateRequest, delivery: Delivery) -> Result<usize> {
    let n = request.n.unwrap_or(1);
    let problem = match request.best_of {
        _ if !(1..=MAX_CHOICES).contains(&n) => format!("n is {n}; it must be from 1 to {MAX_CHOICES}"),
        None => return Ok(n as usize),
        Some(_) if delivery == Delivery::Streamed => {
            "best_of is set, but a stream cannot wait to learn which choices are best; use Complete".into()
        }
        Some(best_of) if !(n..=MAX_CHOICES).contains(&best_of) => {
            format!("best_of is {best_of}; it must be from n, which is {n}, to {MAX_CHOICES}")
        }
        Some(_) if request.resume.is_some() => {
            "best_of cannot be resumed; send the request without resume".into()
        }
        Some(best_of) => return Ok(best_of as usize),
    };
    Err(Error::invalid(problem))
}

/// The request's settings as a generation with no choices yet. [`baton_core::Job`] checks the ranges of the
/// values.
pub(super) fn generation(
    request: &v1::GenerateRequest,
    pinned: &PinnedSettings,
    model: &ServedModel,
) -> Result<Generation> {
    // Every field is listed, so that a field added to the API cannot be overlooked.
    let v1::GenerateRequest {
        ref chat,
        ref sampling,
        max_tokens,
        min_tokens,
        ref stop,
        ref stop_token_ids,
        ignore_eos,
        stop_on_repetition,
        best_of,
        logprobs,
        top_logprobs,
        ref constraint,
        diffusion,
        keep_special_tokens,
        processed_logprobs,
        // These fields are read elsewhere: for the prompt, the choices, the grammar, the reply or the
        // request's context.
        model: _,
        revision: _,
        prompt: _,
        messages: _,
        prompt_token_ids: _,
        omit_bos: _,
        n: _,
        priority: _,
        tenant: _,
        cache_salt: _,
        request_id: _,
        resume: _,
        explain: _,
        truncate_prompt_tokens: _,
        include_stop: _,
        return_prompt_token_ids: _,
        lenient_schemas: _,
    } = *request;
    limits::check_strings("stop", stop)?;
    limits::STOP_TOKENS.check("stop_token_ids", stop_token_ids.len())?;
    if processed_logprobs {
        check_processes_logprobs(model)?;
    }

    let unset = v1::Sampling::default();
    let sampling = sampling.as_ref().unwrap_or(&unset);
    let defaults = if sampling.ignore_model_defaults { ModelDefaults::default() } else { pinned.defaults() };
    Ok(Generation {
        choices: Vec::new(),
        sampling: self::sampling(sampling, &defaults, pinned.seed, model.text.tokenizer())?,
        stopping: Stopping {
            max_tokens: max_tokens.or(defaults.max_new_tokens.map(|default| default.max(min_tokens))),
            context_limit: pinned.context_limit,
            min_tokens,
            strings: stop.iter().filter(|string| !string.is_empty()).cloned().collect(),
            tokens: token_ids(stop_token_ids.clone()),
            ignore_eos,
            on_repetition: stop_on_repetition,
        },
        logprobs: (logprobs || top_logprobs > 0 || processed_logprobs || best_of.is_some())
            .then_some(top_logprobs),
        processed_logprobs,
        constraint: constraint.as_ref().and_then(|constraint| constraint.kind.as_ref()).map(grammar),
        tools: chat.as_ref().map(tools::tool_use).transpose()?.flatten(),
        reasoning_open: false,
        thinking_budget: chat.as_ref().and_then(|chat| chat.thinking_budget),
        keep_special_tokens,
        diffusion: super::diffusion::settings(diffusion, &model.card)?,
    })
}

/// The filters that a Score applies to its log-probs, if it asks for processed ones. Defaults apply as in a
/// generation.
pub(super) fn score_filters(request: &v1::ScoreRequest, model: &ServedModel) -> Result<Option<Filters>> {
    if !request.processed_logprobs {
        return match request.sampling {
            Some(_) => Err(Error::invalid("sampling is set, but applies to processed_logprobs only")),
            None => Ok(None),
        };
    }
    check_processes_logprobs(model)?;
    let unset = v1::Sampling::default();
    let asked = request.sampling.as_ref().unwrap_or(&unset);
    let defaults = if asked.ignore_model_defaults { ModelDefaults::default() } else { model.card.defaults };
    let sampling = sampling(asked, &defaults, 0, model.text.tokenizer())?;
    if sampling.repetition_penalty != 1.0 {
        let origin = if asked.repetition_penalty.is_none() { " by the model's default" } else { "" };
        return Err(Error::invalid(format!(
            "sampling.repetition_penalty is {}{origin}, but {ONLY_FILTERS}; set it to 1",
            sampling.repetition_penalty
        )));
    }
    let edits = [
        ("frequency_penalty", sampling.frequency_penalty != 0.0),
        ("presence_penalty", sampling.presence_penalty != 0.0),
        ("lz_penalty", sampling.lz_penalty != 0.0),
        ("dry", sampling.dry.as_ref().is_some_and(|dry| dry.multiplier != 0.0)),
        ("logit_bias", !sampling.logit_bias.is_empty()),
        ("adaptive", sampling.adaptive),
        ("bad_words", !sampling.banned_runs.is_empty()),
        ("allowed_token_ids", !sampling.allowed_tokens.is_empty()),
    ];
    match edits.into_iter().find(|&(_, is_set)| is_set) {
        Some((field, _)) => {
            Err(Error::invalid(format!("sampling.{field} is set, but {ONLY_FILTERS}; leave it out")))
        }
        None => Ok(Some(sampling.filters())),
    }
}

/// Refuses processed log-probs if no worker is new enough. The request would otherwise wait in the queue for
/// one.
fn check_processes_logprobs(model: &ServedModel) -> Result<()> {
    if model.link_version >= Version::ADAPTERS {
        return Ok(());
    }
    let message = format!(
        "processed_logprobs needs version {} of the link, and this model's workers have version {}; upgrade them",
        Version::ADAPTERS.0,
        model.link_version.0
    );
    Err(Error::new(Reason::Unavailable, message))
}

fn sampling(
    asked: &v1::Sampling,
    defaults: &ModelDefaults,
    seed: u64,
    tokenizer: &Tokenizer,
) -> Result<Sampling> {
    limits::ALLOWED_TOKENS.check("sampling.allowed_token_ids", asked.allowed_token_ids.len())?;
    limits::BIAS_ENTRIES.check("sampling.logit_bias", asked.logit_bias.len())?;
    let default = defaults.sampling();
    let sampling = Sampling {
        temperature: asked.temperature.unwrap_or(default.temperature),
        top_k: asked.top_k.unwrap_or(default.top_k),
        top_p: asked.top_p.unwrap_or(default.top_p),
        min_p: asked.min_p.unwrap_or(default.min_p),
        seed,
        repetition_penalty: asked.repetition_penalty.unwrap_or(default.repetition_penalty),
        frequency_penalty: asked.frequency_penalty.unwrap_or(default.frequency_penalty),
        presence_penalty: asked.presence_penalty.unwrap_or(default.presence_penalty),
        lz_penalty: asked.lz_penalty.unwrap_or(default.lz_penalty),
        dry: asked.dry.as_ref().map(dry).transpose()?,
        logit_bias: asked.logit_bias.iter().map(|(&token, &bias)| (TokenId(token), bias)).collect(),
        adaptive: asked.adaptive,
        banned_runs: banned_runs(&asked.bad_words, tokenizer)?,
        allowed_tokens: token_ids(asked.allowed_token_ids.clone()),
    };
    // A `top_p` of 0 means greedy sampling. An invalid temperature is left as it is, so that it is refused
    // later.
    let is_greedy = sampling.top_p == 0.0 && (0.0..f32::INFINITY).contains(&sampling.temperature);
    Ok(if is_greedy { Sampling { temperature: 0.0, top_p: 1.0, ..sampling } } else { sampling })
}

/// The token sequences of each bad word: one as the start of a text, and one after a space.
fn banned_runs(words: &[String], tokenizer: &Tokenizer) -> Result<Vec<Vec<TokenId>>> {
    limits::BAD_WORDS.check("sampling.bad_words", words.len())?;
    let mut runs = Vec::new();
    for word in words {
        limits::NAME_BYTES.check("sampling.bad_words[]", word.len())?;
        let word = word.trim_start_matches(' ');
        if !word.is_empty() {
            runs.push(tokenizer.encode(word, false)?);
            runs.push(tokenizer.encode(&format!(" {word}"), false)?);
        }
    }
    Ok(runs)
}

fn dry(asked: &v1::Dry) -> Result<Dry> {
    limits::check_strings("sampling.dry.sequence_breakers", &asked.sequence_breakers)?;
    let default = Dry::default();
    Ok(Dry {
        multiplier: asked.multiplier,
        base: asked.base.unwrap_or(default.base),
        allowed_length: asked.allowed_length.unwrap_or(default.allowed_length),
        sequence_breakers: match asked.sequence_breakers.as_slice() {
            [] => default.sequence_breakers,
            breakers => breakers.iter().filter(|breaker| !breaker.is_empty()).cloned().collect(),
        },
    })
}

fn grammar(kind: &Kind) -> Constraint {
    match kind.clone() {
        Kind::JsonSchema(text) => Constraint::JsonSchema(text),
        Kind::Regex(text) => Constraint::Regex(text),
        Kind::Lark(text) => Constraint::Lark(text),
    }
}
