//! Makes a tokenizer.json of Kimi K2's `tiktoken.model`, which lists only each token's bytes and id.
//!
//! The rest is in Python code that comes with the model: how it cuts text into words, and its reserved tokens.

use std::collections::HashMap;
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Map, Value, json};

use super::added_token;
use super::byte_level::{self, WordSplitter};
use crate::keys::ConfigKeys;
use crate::{ModelError, files};

const CLASS: &str = "TikTokenTokenizer";
/// The special tokens that follow those of the file. tokenizer_config.json names some of them.
const RESERVED_TOKENS: usize = 256;

/// `config` is the folder's tokenizer_config.json, and `vocab` is the number of the model's logits.
pub(super) fn convert(
    folder: &Path,
    config: &Map<String, Value>,
    vocab: usize,
) -> Result<String, ModelError> {
    let config_path = folder.join(files::TOKENIZER_CONFIG);
    let config = ConfigKeys::new(&config_path, config.clone());
    if config.get::<String>("tokenizer_class")?.is_none_or(|class| class != CLASS) {
        let advice = format!("only Kimi's {CLASS} is read from a {}; add a tokenizer.json", files::TIKTOKEN);
        return Err(config.unsupported("tokenizer_class", &advice));
    }
    let tokens = read_tokens(&folder.join(files::TIKTOKEN))?;
    let ids: HashMap<&[u8], usize> = tokens.iter().enumerate().map(|(id, token)| (&token[..], id)).collect();
    if ids.len() < tokens.len() || (0..=u8::MAX).any(|byte| !ids.contains_key(&[byte][..])) {
        return Err(ModelError::corrupt(
            &folder.join(files::TIKTOKEN),
            "it repeats a token, or lacks a byte",
        ));
    }

    let alphabet = byte_level::alphabet();
    let spell = |bytes: &[u8]| bytes.iter().map(|&byte| alphabet[usize::from(byte)]).collect::<String>();
    let merges: Vec<[String; 2]> =
        tokens.iter().filter_map(|token| last_merge(token, &ids)).map(|halves| halves.map(spell)).collect();
    let mut spellings: Vec<String> = tokens.iter().map(|token| spell(token)).collect();
    let mut added_tokens = Vec::new();
    for content in reserved_tokens(&config_path, &config, tokens.len(), vocab)? {
        added_tokens.push(added_token(spellings.len(), &content, true));
        spellings.push(content);
    }
    let by_spelling: Map<String, Value> = spellings.into_iter().zip((0..).map(Value::from)).collect();
    let tokenizer = json!({
        "version": "1.0",
        "added_tokens": added_tokens,
        "pre_tokenizer": WordSplitter::Kimi.pre_tokenizer(),
        "decoder": byte_level::decoder(),
        "model": {"type": "BPE", "ignore_merges": true, "vocab": by_spelling, "merges": merges},
    });
    Ok(tokenizer.to_string())
}

/// By id. Each line has a token in base 64, and then its id.
fn read_tokens(path: &Path) -> Result<Vec<Vec<u8>>, ModelError> {
    let parse = |(id, line): (usize, &str)| {
        let own = line.split_once(' ').filter(|(_, listed)| listed.parse() == Ok(id));
        own.and_then(|(token, _)| STANDARD.decode(token).ok()).ok_or_else(|| {
            ModelError::corrupt(path, format!("line {} is not a token in base 64 and the id {id}", id + 1))
        })
    };
    files::read_text(path)?.trim_end().lines().enumerate().map(parse).collect()
}

/// The spellings of the tokens from id `first` on, as far as the model has logits for them.
fn reserved_tokens(
    config_path: &Path,
    config: &ConfigKeys,
    first: usize,
    vocab: usize,
) -> Result<Vec<String>, ModelError> {
    let ids = first..vocab.min(first + RESERVED_TOKENS);
    let named = config.nested("added_tokens_decoder")?;
    if let Some(id) = named.names().find(|id| !id.parse().is_ok_and(|id| ids.contains(&id))) {
        let advice = format!(
            "its id must be one of the {RESERVED_TOKENS} after the {first} of {}, and below vocab_size, {vocab}",
            files::TIKTOKEN
        );
        return Err(named.invalid(id, &advice));
    }
    // The first reserved token is the BOS token, so it must be named. This detects a tiktoken.model that is cut off at
    // the end of a line.
    if !named.is_set(&first.to_string()) {
        let problem = format!(
            "has no added token with the id {first}, which follows the last of {}; download both again",
            files::TIKTOKEN
        );
        return Err(ModelError::file(config_path, problem));
    }
    let spelling = |id: usize| {
        let content = named.nested(&id.to_string())?.get("content")?;
        Ok(content.unwrap_or_else(|| format!("<|reserved_token_{id}|>")))
    };
    ids.map(spelling).collect()
}

/// The two tokens that tiktoken joins into `token`, unless it is a byte or no merges lead to it.
///
/// tiktoken repeatedly joins the neighbours that give the lowest id. In any text where that produces this token, its
/// bytes are joined in the same order as when they stand alone. So this one merge can replace all the ways to cut the
/// token in two.
fn last_merge<'a>(token: &'a [u8], ids: &HashMap<&[u8], usize>) -> Option<[&'a [u8]; 2]> {
    let mut bounds: Vec<usize> = (0..=token.len()).collect();
    while bounds.len() > 3 {
        let joined = |at: usize| Some((ids.get(&token[bounds[at - 1]..bounds[at + 1]])?, at));
        let (_, lowest) = (1..bounds.len() - 1).filter_map(joined).min()?;
        bounds.remove(lowest);
    }
    let [_, middle, _] = bounds[..] else { return None };
    Some(token.split_at(middle).into())
}
