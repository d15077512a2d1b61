//! The resume token. Routers share no state, so the token carries all that a resumed request must know of the
//! original.
//!
//! The token is not signed, since it grants nothing: every value in it is checked like a field of the
//! request.

use std::mem::take;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use baton_core::{Error, Generation, Media, ModelDefaults, Reason, Result, TokenId};
use baton_proto::link::wire;
use baton_proto::v1;
use prost::Message;

use super::token_ids;
use crate::fleet::ServedModel;
use crate::limits;

/// Random seeds stay below this, so that JavaScript can hold them exactly.
const RANDOM_SEEDS: u64 = 1 << 53;

/// The values that the router chose for the original request, and might choose differently for a resumed one.
#[derive(Clone, PartialEq, Message)]
pub(super) struct PinnedSettings {
    #[prost(uint64, tag = "1")]
    pub(super) seed: u64,
    /// The Unix time that the chat template sees.
    #[prost(int64, tag = "2")]
    pub(super) clock: i64,
    /// With an adapter, this includes the adapter's digest.
    #[prost(string, tag = "3")]
    pub(super) revision: String,
    #[prost(uint32, tag = "4")]
    pub(super) context_limit: u32,
    #[prost(message, optional, tag = "5")]
    defaults: Option<wire::ModelDefaults>,
}

impl PinnedSettings {
    /// The settings in the token of a resumed request, or new ones for a request that has no token.
    pub(super) fn for_request(
        request: &v1::GenerateRequest,
        original_token: Option<&ResumeToken>,
        model: &ServedModel,
    ) -> Self {
        let mut pinned = match original_token {
            Some(token) => token.pinned.clone(),
            None => Self {
                seed: requested_seed(request).unwrap_or_else(|| rand::random_range(0..RANDOM_SEEDS)),
                clock: crate::time::unix_now(),
                revision: model.revision(),
                context_limit: model.context_limit,
                defaults: Some(model.card.defaults.into()),
            },
        };
        // A caller can write any limit into a token.
        pinned.context_limit = pinned.context_limit.min(model.card.context_length);
        pinned
    }

    pub(super) fn defaults(&self) -> ModelDefaults {
        self.defaults.unwrap_or_default().into()
    }
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct ResumeToken {
    #[prost(message, required, tag = "1")]
    pub(super) pinned: PinnedSettings,
    /// A digest of the prompt's tokens.
    #[prost(fixed64, tag = "2")]
    prompt: u64,
    /// A digest of `pinned` and of the request's other settings.
    #[prost(fixed64, tag = "3")]
    settings: u64,
    /// The fingerprint of the workers that have served the stream.
    #[prost(string, tag = "4")]
    pub(super) fingerprint: String,
    /// The id of a resumed request that sets none itself.
    #[prost(string, tag = "5")]
    pub(super) request_id: String,
    /// A digest of the prompt's images, or 0 if it has none.
    #[prost(fixed64, tag = "6")]
    media: u64,
}

impl ResumeToken {
    /// Makes the token of `request`. Its input must have been taken out; `prompt` and `media` stand for that.
    pub(super) fn new(
        pinned: PinnedSettings,
        request: v1::GenerateRequest,
        prompt: &[TokenId],
        media: &[Media],
    ) -> Self {
        // The fields that are cleared here affect no token, so a resumed request may change them.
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
        let settings = digest(&[pinned.encode_length_delimited_to_vec(), settings.encode_to_vec()].concat());
        let prompt = digest(&prompt.iter().flat_map(|token| token.0.to_le_bytes()).collect::<Vec<_>>());
        let files: Vec<u8> = media.iter().flat_map(|item| item.digest.0).collect();
        let media = if files.is_empty() { 0 } else { digest(&files) };
        Self { pinned, prompt, media, settings, fingerprint: String::new(), request_id: String::new() }
    }

    pub(super) fn parse(text: &str) -> Result<Self> {
        limits::RESUME_TOKEN_BYTES.check("resume.resume_token", text.len())?;
        let token = BASE64.decode(text).ok().and_then(|bytes| Self::decode(bytes.as_slice()).ok());
        token.filter(|token| !token.pinned.revision.is_empty()).ok_or_else(|| {
            Error::invalid(
                "resume.resume_token is not a resume token; copy it from the broken stream's Started",
            )
        })
    }

    pub(super) fn text(&self) -> String {
        BASE64.encode(self.encode_to_vec())
    }

    /// Checks that this token's request continues the stream of `original`, and takes over that stream's fingerprint.
    /// `seed` is the one that the resumed request sets, if any.
    pub(super) fn continue_from(&mut self, original: Self, seed: Option<u64>) -> Result<()> {
        let original_seed = original.pinned.seed;
        let difference = match seed {
            Some(seed) if seed != original_seed => {
                format!("sampling.seed is {seed}, and the first request's was {original_seed}")
            }
            _ if self.media != original.media => "the images are not the first request's".into(),
            _ if self.prompt != original.prompt => "the prompt is not the first request's".into(),
            _ if self.settings != original.settings => "the settings are not the first request's".into(),
            _ => {
                self.fingerprint = original.fingerprint;
                return Ok(());
            }
        };
        Err(mismatch(difference))
    }
}

pub(super) fn requested_seed(request: &v1::GenerateRequest) -> Option<u64> {
    request.sampling.as_ref().and_then(|sampling| sampling.seed)
}

/// The number of token ids and unmask steps that a resumed request brings.
pub(super) fn count_numbers(received: &[v1::Received]) -> usize {
    received.iter().map(|choice| choice.token_ids.len() + choice.unmask_steps.len()).sum()
}

/// Gives `generation` its choices. Each starts from the tokens that the caller has `received`, or from none.
pub(super) fn start_choices(
    generation: &mut Generation,
    mut received: Vec<v1::Received>,
    choices: usize,
    prompt_tokens: usize,
) -> Result<()> {
    if let Some(diffusion) = &mut generation.diffusion {
        diffusion.unmask_steps = received.iter_mut().map(|choice| take(&mut choice.unmask_steps)).collect();
    }
    generation.choices = received_tokens(received, choices, generation, prompt_tokens)?;
    Ok(())
}

fn received_tokens(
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

/// Turns REVISION_NOT_FOUND into RESUME_MISMATCH, since the caller of a resumed request did not pin the
/// revision itself.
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
