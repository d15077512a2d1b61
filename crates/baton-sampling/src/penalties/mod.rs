//! Logit bias, and the penalties that follow from the tokens so far.

mod dry;
mod lz;

use std::collections::HashMap;

use baton_core::{LogitEdit, Sampling, TokenId};
use baton_text::Tokenizer;

use crate::edits::{EditTable, Edits, PersistentEdits};
use dry::DryPenalty;
use lz::LzPenalty;

/// The penalties of one choice. Clones share what follows from the settings and the prompt.
///
/// A penalty takes the prompt in `new`, each token of the output in `accept`, and adds to the next draw in `edits`.
#[derive(Clone)]
pub(crate) struct Penalties {
    repetition: f32,
    frequency: f32,
    presence: f32,
    /// The edits for logit bias and the three penalties above, which are updated token by token.
    persistent: PersistentEdits,
    output_counts: HashMap<TokenId, u32>,
    dry: Option<DryPenalty>,
    lz: Option<LzPenalty>,
}

impl Penalties {
    pub(crate) fn new(sampling: &Sampling, prompt: &[TokenId], tokenizer: &Tokenizer) -> Self {
        let mut shared = EditTable::default();
        for &(token, bias) in &sampling.logit_bias {
            shared.of(token).bias = bias;
        }
        if sampling.repetition_penalty != 1.0 {
            for &token in prompt {
                shared.of(token).repetition = sampling.repetition_penalty;
            }
        }
        let dry = sampling.dry.as_ref().filter(|dry| dry.multiplier > 0.0);
        Self {
            repetition: sampling.repetition_penalty,
            frequency: sampling.frequency_penalty,
            presence: sampling.presence_penalty,
            persistent: PersistentEdits::new(shared),
            output_counts: HashMap::new(),
            dry: dry.map(|settings| DryPenalty::new(settings, prompt, tokenizer)),
            lz: (sampling.lz_penalty > 0.0).then(|| LzPenalty::new(sampling.lz_penalty, prompt)),
        }
    }

    /// An estimate of the memory that clones share.
    pub(crate) fn shared_bytes(&self) -> usize {
        self.persistent.shared_bytes() + self.dry.as_ref().map_or(0, DryPenalty::shared_bytes)
    }

    /// How many edits every draw has.
    pub(crate) fn persistent_edits(&self) -> usize {
        self.persistent.len()
    }

    /// Takes a token of the output.
    pub(crate) fn accept(&mut self, token: TokenId, tokenizer: &Tokenizer) {
        if self.repetition != 1.0 {
            self.persistent.of(token).repetition = self.repetition;
        }
        if self.frequency != 0.0 || self.presence != 0.0 {
            let count = self.output_counts.entry(token).or_default();
            *count += 1;
            self.persistent.of(token).penalty = *count as f32 * self.frequency + self.presence;
        }
        if let Some(dry) = &mut self.dry {
            dry.push(token, tokenizer);
        }
        if let Some(lz) = &mut self.lz {
            lz.push(token);
        }
    }

    /// Writes the next token's edits to `list`, and returns them for more to be added.
    pub(crate) fn edits<'a>(&'a self, list: &'a mut Vec<LogitEdit>) -> Edits<'a> {
        let mut edits = Edits::new(&self.persistent, list);
        if let Some(dry) = &self.dry {
            dry.apply(&mut edits);
        }
        if let Some(lz) = &self.lz {
            lz.apply(&mut edits);
        }
        edits
    }
}
