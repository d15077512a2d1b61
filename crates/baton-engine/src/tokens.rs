//! A sequence's tokens and page hashes.

use std::sync::Arc;

use baton_core::{Job, PageHash, PageNamer, TokenId};

/// Tokens, with the hashes of their whole pages. Clones share both until one of them is extended.
#[derive(Clone)]
pub(crate) struct Tokens {
    pub(crate) tokens: Arc<Vec<TokenId>>,
    pub(crate) hashes: Arc<Vec<PageHash>>,
    /// `None` for a text encoder's input, whose pages get no hashes and so never enter a cache.
    namer: Option<PageNamer>,
    pub(crate) page_tokens: usize,
}

impl Tokens {
    pub(crate) fn new(job: &Job, page_tokens: usize) -> Self {
        let namer = (!job.is_for_encoder()).then(|| job.page_namer());
        let mut text = Self { tokens: Arc::default(), hashes: Arc::default(), namer, page_tokens };
        text.extend(&job.prompt);
        text
    }

    pub(crate) fn len(&self) -> usize {
        self.tokens.len()
    }

    pub(crate) fn extend(&mut self, tokens: &[TokenId]) {
        if tokens.is_empty() {
            return;
        }
        Arc::make_mut(&mut self.tokens).extend_from_slice(tokens);
        let unhashed = &self.tokens[self.hashes.len() * self.page_tokens..];
        if let Some(namer) = self.namer.as_ref().filter(|_| unhashed.len() >= self.page_tokens) {
            namer.extend(Arc::make_mut(&mut self.hashes), unhashed, self.page_tokens);
        }
    }
}
