//! The tokens that a request bans or allows outright.

use baton_core::{Error, Result, Sampling, TokenId};

use crate::grammar::Mask;

/// The base bitmask of a request that bans runs of tokens or allows only some tokens, before any run is banned. It is
/// empty for other requests. `vocab_size` is the number of tokens that can be drawn at all.
pub(crate) fn base_mask(sampling: &Sampling, vocab_size: u32) -> Result<Vec<u32>> {
    if let Some(token) = sampling.allowed_tokens.iter().find(|token| token.0 >= vocab_size) {
        return Err(Error::invalid(format!(
            "allowed_token_ids holds the token id {token}; the tokenizer's ids are below {vocab_size}"
        )));
    }
    let mut words = Vec::new();
    let mut mask = Mask(&mut words);
    if !sampling.allowed_tokens.is_empty() {
        for &token in &sampling.allowed_tokens {
            mask.allow(token);
        }
    } else if !sampling.banned_runs.is_empty() {
        for token in 0..vocab_size {
            mask.allow(TokenId(token));
        }
    }
    Ok(words)
}

/// The tokens that would complete a banned run after this output.
pub(crate) fn banned_next<'a>(
    sampling: &'a Sampling,
    output: &'a [TokenId],
) -> impl Iterator<Item = TokenId> {
    let runs = sampling.banned_runs.iter().filter_map(|run| run.split_last());
    runs.filter(|(_, before)| output.ends_with(before)).map(|(&last, _)| last)
}
