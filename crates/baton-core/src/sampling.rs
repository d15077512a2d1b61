//! A request's sampling settings, with every default filled in.

use crate::TokenId;

/// How logits become a token. The default changes nothing.
#[derive(Clone, Debug, PartialEq)]
pub struct Sampling {
    /// Divides the logits. Under 1e-5 is greedy.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens; 0 keeps all.
    pub top_k: u32,
    /// Keeps the fewest likeliest tokens whose probabilities reach this sum.
    pub top_p: f32,
    /// Keeps the tokens with at least this share of the likeliest one's probability.
    pub min_p: f32,
    /// Decides the noise.
    pub seed: u64,
    /// Scales the logits of tokens in the prompt or output away from being drawn.
    pub repetition_penalty: f32,
    /// Subtracted once for each time that a token stands in the output.
    pub frequency_penalty: f32,
    /// Subtracted from every token that stands in the output.
    pub presence_penalty: f32,
    /// Penalises tokens that would repeat a recent 3- to 5-gram.
    pub lz_penalty: f32,
    /// Penalises tokens by the length of the earlier run that they would extend.
    pub dry: Option<Dry>,
    /// Values added to logits, in rising order of token.
    pub logit_bias: Vec<(TokenId, f32)>,
    /// Lowers the temperature in tool calls and under grammars, and raises it when the output repeats itself.
    pub adaptive: bool,
    /// Token sequences that the output may not contain. The last token of each is masked once the others have been
    /// drawn.
    pub banned_runs: Vec<Vec<TokenId>>,
    /// The only tokens that may be drawn. Empty allows all.
    pub allowed_tokens: Vec<TokenId>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 1.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            seed: 0,
            repetition_penalty: 1.0,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            lz_penalty: 0.0,
            dry: None,
            logit_bias: Vec::new(),
            adaptive: false,
            banned_runs: Vec::new(),
            allowed_tokens: Vec::new(),
        }
    }
}

/// The settings of a [`Sampling`] that treat every token alike, whatever came before it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Filters {
    /// See [`Sampling::temperature`].
    pub temperature: f32,
    /// See [`Sampling::top_k`].
    pub top_k: u32,
    /// See [`Sampling::top_p`].
    pub top_p: f32,
    /// See [`Sampling::min_p`].
    pub min_p: f32,
}

/// The "don't repeat yourself" penalty.
#[derive(Clone, Debug, PartialEq)]
pub struct Dry {
    /// The penalty for a match of `allowed_length`. 0 turns it off.
    pub multiplier: f32,
    /// The factor for each further token of the match.
    pub base: f32,
    /// The shortest match that is penalised.
    pub allowed_length: u32,
    /// A match never runs over a token whose text holds one of these.
    pub sequence_breakers: Vec<String>,
}

impl Default for Dry {
    fn default() -> Self {
        let sequence_breakers = ["\n", ":", "\"", "*"].map(String::from).into();
        Self { multiplier: 0.0, base: 1.75, allowed_length: 2, sequence_breakers }
    }
}

impl Sampling {
    /// Temperatures below this are greedy.
    pub const GREEDY_BELOW: f32 = 1e-5;

    /// Whether it bans runs of tokens, or allows only some tokens.
    pub fn is_restricted(&self) -> bool {
        !self.banned_runs.is_empty() || !self.allowed_tokens.is_empty()
    }

    /// Its temperature and filters.
    pub fn filters(&self) -> Filters {
        Filters { temperature: self.temperature, top_k: self.top_k, top_p: self.top_p, min_p: self.min_p }
    }
}
