//! A draw's bitmask of allowed tokens.

use baton_core::TokenId;

/// See [`LogitEdits::allowed`](baton_core::LogitEdits::allowed).
pub(crate) struct Mask<'a>(pub(crate) &'a mut Vec<u32>);

fn word_and_bit(token: TokenId) -> (usize, u32) {
    (token.index() / 32, 1 << (token.0 % 32))
}

pub(super) fn allows(words: &[u32], token: TokenId) -> bool {
    let (word, bit) = word_and_bit(token);
    words.get(word).is_some_and(|word| word & bit != 0)
}

impl Mask<'_> {
    /// Whether no bit is set.
    pub(crate) fn is_empty(&self) -> bool {
        self.0.iter().all(|&word| word == 0)
    }

    pub(crate) fn allows(&self, token: TokenId) -> bool {
        allows(self.0, token)
    }

    pub(crate) fn allow(&mut self, token: TokenId) {
        let (word, bit) = word_and_bit(token);
        self.0.resize(self.0.len().max(word + 1), 0);
        self.0[word] |= bit;
    }

    pub(crate) fn allow_only(&mut self, token: TokenId) {
        self.0.clear();
        self.allow(token);
    }

    /// Forbids a token, and says whether it had been allowed.
    pub(super) fn forbid(&mut self, token: TokenId) -> bool {
        let (word, bit) = word_and_bit(token);
        let was_allowed = self.allows(token);
        if was_allowed {
            self.0[word] &= !bit;
        }
        was_allowed
    }

    /// Forbids these tokens, unless that would leave none.
    pub(crate) fn forbid_unless_last(&mut self, tokens: impl Iterator<Item = TokenId>) {
        let forbidden: Vec<TokenId> = tokens.filter(|&token| self.forbid(token)).collect();
        if !forbidden.is_empty() && self.is_empty() {
            for token in forbidden {
                self.allow(token);
            }
        }
    }
}
