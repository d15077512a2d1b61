//! The resume token. Routers share nothing, so it carries all that a second try must know of the first.
//!
//! It is not signed, as it grants nothing: every value in it is checked like a request's own.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use baton_core::{Error, Generation, Media, ModelDefaults, Reason, Result, TokenId};
use baton_proto::link::wire;
use baton_proto::v1;
use prost::Message;

use super::token_ids;
use crate::fleet::Model;
use crate::limits;

/// JavaScript's numbers hold every seed below this.
const RANDOM_SEEDS: u64 = 1 << 53;

/// What could differ on a second try.
#[derive(Clone, PartialEq, Message)]
pub(super) struct Pins {
    #[prost(uint64, tag = "1")]
    pub(super) seed: u64,
    /// What the template reads as the time.
    #[prost(int64, tag = "2")]
    pub(super) clock: i64,
    /// With an adapter, it holds the adapter's digest too.
    #[prost(string, tag = "3")]
    pub(super) revision: String,
    #[prost(uint32, tag = "4")]
    pub(super) context_limit: u32,
    #[prost(message, optional, tag = "5")]
    defaults: Option<wire::ModelDefaults>,
}

impl Pins {
    pub(super) fn new(model: &Model, seed: Option<u64>) -> Self {
        Self {
            seed: seed.unwrap_or_else(|| rand::random_range(0..RANDOM_SEEDS)),
            clock: crate::time::unix_now(),
            revision: model.revision(),
            context_limit: model.context_limit,
            defaults: Some(model.card.defaults.into()),
        }
    }

    pub(super) fn defaults(&self) -> ModelDefaults {
        self.defaults.unwrap_or_default().into()
    }
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct ResumeToken {
    #[prost(message, required, tag = "1")]
    pub(super) pins: Pins,
    /// A digest of the prompt's tokens.
    #[prost(fixed64, tag = "2")]
    prompt: u64,
    /// A digest of the pins and the request's other settings.
    #[prost(fixed64, tag = "3")]
    settings: u64,
    /// That of the workers so far.
    #[prost(string, tag = "4")]
    pub(super) fingerprint: String,
    /// For a resumed request that gives none of its own.
    #[prost(string, tag = "5")]
    pub(super) request_id: String,
    /// A digest of the prompt's images, or 0 if it has none.
    #[prost(fixed64, tag = "6")]
    media: u64,
}

impl ResumeToken {
    /// The token of `request`, whose input has been taken out and has become `prompt` and `media`.
    pub(super) fn new(pins: Pins, request: v1::GenerateRequest, prompt: &[TokenId], media: &[Media]) -> Self {
        // What is cleared here changes no token, so a second try may change it.
        let settings = v1::GenerateRequest {
            model: String::new(),
            revision: String::new(),
            priority: 0,
            tenant: String::new(),
            cache_salt: String::new(),
            request_id: String::new(),
            resume: None,
            explain: false,
            return_prompt_token_ids: false,
            chat: Some(request.chat.unwrap_or_default()),
            sampling: Some(v1::Sampling { seed: None, ..request.sampling.unwrap_or_default() }),
            ..request
        };
        let settings = digest(&[pins.encode_length_delimited_to_vec(), settings.encode_to_vec()].concat());
        let prompt = digest(&prompt.iter().flat_map(|token| token.0.to_le_bytes()).collect::<Vec<_>>());
        let files: Vec<u8> = media.iter().flat_map(|item| item.digest.0).collect();
        let media = if files.is_empty() { 0 } else { digest(&files) };
        Self { pins, prompt, media, settings, fingerprint: String::new(), request_id: String::new() }
    }

    pub(super) fn parse(text: &str) -> Result<Self> {
        limits::RESUME_TOKEN_BYTES.check("resume.resume_token", text.len())?;
        let token = BASE64.decode(text).ok().and_then(|bytes| Self::decode(bytes.as_slice()).ok());
        token.filter(|token| !token.pins.revision.is_empty()).ok_or_else(|| {
            Error::invalid(
                "resume.resume_token is not a resume token; copy it from the broken stream's Started",
            )
        })
    }

    pub(super) fn text(&self) -> String {
        BASE64.encode(self.encode_to_vec())
    }

    /// Refuses a second try, with the token `again` and this `seed`, that would not continue this one.
    pub(super) fn check(&self, again: &Self, seed: Option<u64>) -> Result<()> {
        let pinned = self.pins.seed;
        match seed {
            Some(seed) if seed != pinned => {
                Err(mismatch(format!("sampling.seed is {seed}, and the first request's was {pinned}")))
            }
            _ if again.media != self.media => Err(mismatch("the images are not the first request's".into())),
            _ if again.prompt != self.prompt => Err(mismatch("the prompt is not the first request's".into())),
            _ if again.settings != self.settings => {
                Err(mismatch("the settings are not the first request's".into()))
            }
            _ => Ok(()),
        }
    }
}

/// The tokens that each of `choices` starts from.
pub(super) fn received(
    received: Vec<v1::Received>,
    choices: usize,
    generation: &Generation,
    prompt_tokens: usize,
) -> Result<Vec<Option<Vec<TokenId>>>> {
    if received.is_empty() {
        return Ok(vec![Some(Vec::new()); choices]);
    }
    if received.len() != choices {
        return Err(mismatch(format!("resume.choices has {} entries, and n is {choices}", received.len())));
    }
    let most = generation.stopping.max_length(prompt_tokens).saturating_sub(prompt_tokens);
    let choice = |(index, received): (usize, v1::Received)| {
        if !received.unmask_steps.is_empty() {
            return Err(Error::invalid(format!(
                "resume.choices[{index}].unmask_steps is set, but this model is not a block-diffusion model"
            )));
        }
        match received.token_ids.len() {
            count if count > most => Err(mismatch(format!(
                "resume.choices[{index}] has {count} tokens, and a choice ends at {most}"
            ))),
            _ => Ok(Some(token_ids(received.token_ids))),
        }
    };
    received.into_iter().enumerate().map(choice).collect()
}

/// A resumed request has pinned nothing itself, so it hears of the loss of its revision as a mismatch.
pub(super) fn if_revision_is_gone(error: Error) -> Error {
    if error.reason != Reason::RevisionNotFound {
        return error;
    }
    let message = "the fleet no longer serves the revision that the stream began on; send the request again \
                   without resume";
    Error::new(Reason::ResumeMismatch, message)
}

pub(super) fn mismatch(what: String) -> Error {
    let message = format!("resume does not match this request: {what}; repeat the request as it was");
    Error::new(Reason::ResumeMismatch, message)
}

fn digest(bytes: &[u8]) -> u64 {
    let hash = blake3::hash(bytes);
    u64::from_le_bytes(std::array::from_fn(|index| hash.as_bytes()[index]))
}
