//! Tokenizes long text in slices. The tokenizer needs up to 400 bytes of memory for each byte that it is given.
//!
//! A slice may be tokenized wrongly near both its ends, where it lacks context. So each slice overlaps the text before
//! it, and the two are joined at a token of the overlap that both agree on. With BPE such a join is exact: a list of
//! tokens is the encoding of its text if and only if each neighbouring pair is the encoding of its own text.

use baton_core::{Result, TokenId};

/// The bytes of new text in a slice.
pub(super) const SLICE_BYTES: usize = 16 << 10;
/// The least overlap.
const OVERLAP_BYTES: usize = 1 << 10;
/// In a run such as `aaaa`, the tokens depend on where the overlap starts. So this many starting points are tried,
/// which is more than any token has bytes. After that the overlap doubles.
const STARTS: usize = 256;

/// What `encode` would give for all of `text`.
pub(super) fn encode(
    text: &str,
    mut encode: impl FnMut(&str) -> Result<Vec<TokenId>>,
) -> Result<Vec<TokenId>> {
    // `tokens` is always the encoding of the text up to `end`.
    let mut end = slice_end(text, SLICE_BYTES);
    let mut tokens = encode(&text[..end])?;
    let mut overlap = OVERLAP_BYTES;
    while end < text.len() {
        let start = text.floor_char_boundary(end.saturating_sub(overlap));
        let shared = encode(&text[start..end])?;
        let like_before = matching(shared.iter().rev(), tokens.iter().rev());
        // WordPiece makes no tokens of white space, and text can be joined anywhere in that.
        let must_agree = start > 0 && !shared.is_empty();
        if must_agree && 2 * like_before <= shared.len() {
            overlap = if overlap < OVERLAP_BYTES + STARTS { end - start + 1 } else { 2 * overlap };
            continue;
        }
        let next_end = slice_end(text, end + SLICE_BYTES.max(overlap));
        let slice = encode(&text[start..next_end])?;
        let like_after = matching(shared.iter(), slice.iter());
        if must_agree && 2 * like_after <= shared.len() {
            overlap *= 2;
            continue;
        }
        tokens.truncate(tokens.len() - (shared.len() - like_after));
        tokens.extend(&slice[like_after..]);
        end = next_end;
        overlap = OVERLAP_BYTES;
    }
    Ok(tokens)
}

/// Where to end a slice, from `least` on. Pre-tokenizers split a run of white space by how it ends, so the
/// slice takes in the rest of the run, up to another slice's length.
fn slice_end(text: &str, least: usize) -> usize {
    let least = text.ceil_char_boundary(least);
    let most = text.ceil_char_boundary(least + SLICE_BYTES);
    let past_space = most - text[least..most].trim_start().len();
    text.ceil_char_boundary(past_space + 1)
}

/// How many tokens the two start with in common.
fn matching<'a>(one: impl Iterator<Item = &'a TokenId>, other: impl Iterator<Item = &'a TokenId>) -> usize {
    one.zip(other).take_while(|(one, other)| one == other).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Like a pre-tokenizer's groups of digits: where a token starts depends on where the run did.
    fn in_sevens(text: &str) -> Vec<TokenId> {
        let words = text.split_inclusive(' ').flat_map(|word| word.as_bytes().chunks(7));
        words.map(|piece| TokenId(piece.len() as u32)).collect()
    }

    #[test]
    fn the_tokenizer_is_never_given_more_than_a_few_slices_and_does_linear_work() {
        for unit in ["a1 ", "1", " ", "é"] {
            let text = unit.repeat(200_000);
            let mut given = Vec::new();
            let tokens = encode(&text, |slice| {
                given.push(slice.len());
                Ok(in_sevens(slice))
            });
            assert_eq!(tokens.unwrap(), in_sevens(&text));
            assert!(given.iter().all(|&bytes| bytes < 3 * SLICE_BYTES), "{unit:?}: {given:?}");
            assert!(given.iter().sum::<usize>() < 2 * text.len(), "{unit:?}: {given:?}");
        }
    }

    #[test]
    fn tokens_that_depend_on_far_text_widen_the_overlap() {
        let text = "x".repeat(100_000);
        let from_the_start = |text: &str| Ok((0..text.len() as u32 / 100).map(TokenId).collect());
        let from_the_end = |text: &str| Ok((0..text.len() as u32 / 100).rev().map(TokenId).collect());
        assert_eq!(encode(&text, from_the_start), from_the_start(&text));
        assert_eq!(encode(&text, from_the_end), from_the_end(&text));
    }
}
