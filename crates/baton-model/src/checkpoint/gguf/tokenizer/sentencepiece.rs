//! SentencePiece's BPE. A file lists no merges: of all neighbouring pieces that spell a token, the pair with the best
//! score is joined first.

use std::cmp::Reverse;

use serde_json::{Value, json};

use super::{Bpe, Pipeline, TokenKind, Vocabulary};
use crate::ModelError;

/// SentencePiece's character for a space.
const SPACE: &str = "▁";
/// Far above SentencePiece's own limit. Finding a token's merges takes time in the square of its length.
const MAX_TOKEN_BYTES: usize = 1024;

pub(super) fn pipeline<'a>(vocabulary: &'a Vocabulary<'_>) -> Result<Pipeline<'a>, ModelError> {
    let metadata = vocabulary.metadata;
    let scheme: Option<String> = metadata.get("tokenizer.ggml.metaspace.prepend_scheme")?;
    let adds_space = metadata.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(true)
        && scheme.as_deref() != Some("never");
    let replace = |from, to| json!({"type": "Replace", "pattern": {"String": from}, "content": to});

    let mut normalizers = vec![replace(" ", SPACE)];
    let mut pre_tokenizer = Value::Null;
    let mut decoders = vec![replace(SPACE, " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
    if adds_space {
        match scheme {
            Some(scheme) => {
                pre_tokenizer = json!({"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": false});
            }
            // As in llama.cpp, the text gets a space at its start and after each added token.
            None => normalizers.push(json!({"type": "Prepend", "prepend": SPACE})),
        }
        decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
    }
    let unk_token = vocabulary.named("unknown")?.map(|id| vocabulary.tokens[id].text.as_str());
    Ok(Pipeline {
        normalizer: json!({"type": "Sequence", "normalizers": normalizers}),
        pre_tokenizer,
        decoder: json!({"type": "Sequence", "decoders": decoders}),
        model: Bpe { unk_token, byte_fallback: true, merges: merges(vocabulary)?, ..Bpe::default() },
    })
}

/// Every way of cutting a token into two others, from the best score down.
fn merges(vocabulary: &Vocabulary<'_>) -> Result<Vec<[String; 2]>, ModelError> {
    struct Merge<'a> {
        score: f32,
        left: &'a str,
        right: &'a str,
    }

    let Vocabulary { metadata, tokens, ids, .. } = vocabulary;
    let mut scores: Vec<f32> = metadata.list("tokenizer.ggml.scores", tokens.len())?.unwrap_or_default();
    // A file that was converted from a tokenizer.json gives all tokens the same score, but lists them in the order of
    // their merges.
    if scores.iter().all(|&score| score == scores[0]) {
        scores = (0..tokens.len()).map(|id| -(id as f32)).collect();
    }
    let mut merges = Vec::new();
    for (token, score) in tokens.iter().zip(scores) {
        if token.kind != TokenKind::Normal || token.text.len() > MAX_TOKEN_BYTES {
            continue;
        }
        for (at, _) in token.text.char_indices().skip(1) {
            let (left, right) = token.text.split_at(at);
            if ids.contains_key(left) && ids.contains_key(right) {
                merges.push(Merge { score, left, right });
            }
        }
    }
    // Among equal scores SentencePiece joins the leftmost pair, so the piece that has grown keeps growing.
    merges.sort_by_key(|merge| Reverse((merge.left.len(), merge.right.len())));
    merges.sort_by(|a, b| b.score.total_cmp(&a.score));
    Ok(merges.into_iter().map(|merge| [merge.left.to_owned(), merge.right.to_owned()]).collect())
}
