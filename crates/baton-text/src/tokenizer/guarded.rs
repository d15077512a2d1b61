//! Tokenizes what a chat template wrote, in which the caller's text has [guards](crate::guards).

use std::collections::HashMap;

use baton_core::{Error, Result, TokenId};
use tokenizers::{Model as _, OffsetType, PreTokenizer as _};

use super::{Tokenizer, failed, ids, slices};
use crate::guards;

impl Tokenizer {
    /// Tokenizes a template's output. No control token starts at a guarded character.
    pub(crate) fn encode_guarded(&self, guarded: &str) -> Result<Vec<TokenId>> {
        let (text, places) = unguard_with_offsets(guarded);
        let mut spelled =
            places.into_iter().filter(|&at| self.controls.at_start(&text[at..]).is_some()).peekable();
        if spelled.peek().is_none() {
            return self.encode(&text, false);
        }

        // The caller's text spells a control token. A separator inside that spelling hides it while added tokens are
        // matched, and is removed before the rest is tokenized.
        let separator = ('\u{fdd1}'..='\u{fdef}').find(|&c| !text.contains(c)).ok_or_else(|| {
            Error::invalid("the messages hold every noncharacter from U+FDD1 to U+FDEF; remove them")
        })?;
        let mut separated = String::with_capacity(guarded.len());
        for (at, c) in text.char_indices() {
            separated.push(c);
            if spelled.next_if_eq(&at).is_some() {
                separated.push(separator);
            }
        }
        slices::encode(&separated, |slice| self.encode_separated(slice, separator).map_err(failed))
    }

    fn encode_separated(&self, text: &str, separator: char) -> tokenizers::Result<Vec<TokenId>> {
        let mut pieces =
            self.inner.get_added_vocabulary().extract_and_normalize(self.inner.get_normalizer(), text);
        pieces.normalize(|piece| {
            piece.filter(|c| c != separator);
            Ok(())
        })?;
        if let Some(pre_tokenizer) = self.inner.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut pieces)?;
        }
        let model = self.inner.get_model();
        pieces.tokenize(|piece| {
            let mut tokens = Vec::new();
            for token in model.tokenize(piece.get())? {
                // Some vocabularies also have a control token among their ordinary pieces. It is then tokenized
                // character by character.
                if self.controls.contains(&token.value) && piece.get().contains(&token.value) {
                    for c in token.value.chars() {
                        tokens.extend(model.tokenize(c.encode_utf8(&mut [0; 4]))?);
                    }
                } else {
                    tokens.push(token);
                }
            }
            Ok(tokens)
        })?;
        Ok(ids(&pieces.into_encoding(None, 0, OffsetType::None)?))
    }

    /// The number of tokens in a template's output, or some number above `most`. `counts` caches the count of each
    /// stretch between control tokens, across calls.
    pub(crate) fn count_guarded(
        &self,
        guarded: &str,
        most: usize,
        counts: &mut HashMap<String, usize>,
    ) -> Result<usize> {
        let mut start = 0;
        let mut total = 0;
        for end in self.controls.find(guarded).map(|(at, _)| at).chain([guarded.len()]) {
            let stretch = &guarded[start..end];
            start = end;
            total += match counts.get(stretch) {
                Some(&count) => count,
                None if self.overflows(stretch, most)? => {
                    *counts.entry(stretch.to_owned()).or_insert(most + 1)
                }
                None => *counts.entry(stretch.to_owned()).or_insert(self.encode_guarded(stretch)?.len()),
            };
            if total > most {
                break;
            }
        }
        Ok(total)
    }
}

/// The text without its guards, and the byte offsets in it of the characters that had one.
fn unguard_with_offsets(guarded: &str) -> (String, Vec<usize>) {
    let mut text = String::with_capacity(guarded.len());
    let mut places = Vec::new();
    for (c, is_guarded) in guards::characters(guarded) {
        if is_guarded {
            places.push(text.len());
        }
        text.push(c);
    }
    (text, places)
}
