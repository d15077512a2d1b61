//! Gives `tokenizer.json` the added tokens that only its configs name, as transformers does when it loads.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// The keys of a config that name one special token, in the order in which transformers adds them.
const NAMED_TOKENS: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
const TOKEN_LISTS: [&str; 2] = ["extra_special_tokens", "additional_special_tokens"];

/// What is read of `tokenizer.json`.
#[derive(Deserialize)]
pub(super) struct Tokenizer {
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct AddedToken {
    /// Only a hint: the tokenizer gives a token its id in the vocabulary, or else the next free one.
    id: u32,
    content: String,
    single_word: bool,
    lstrip: bool,
    rstrip: bool,
    /// If this is not set, a token is normalized unless it is special.
    normalized: Option<bool>,
    special: bool,
}

impl AddedToken {
    /// With every field that `tokenizer.json` needs.
    fn completed(self) -> Self {
        Self { normalized: self.normalized.or(Some(!self.special)), ..self }
    }
}

/// The new text of `tokenizer.json`, or `None` if it already agrees with `config`. A model's revision digests that
/// text, so an unchanged file must not be written again in another form.
pub(super) fn merge(tokenizer: &str, config: &Map<String, Value>) -> serde_json::Result<Option<String>> {
    let published = serde_json::from_str::<Tokenizer>(tokenizer)?.added_tokens;
    let mut tokens = published.clone();
    let mut places: HashMap<String, usize> =
        tokens.iter().enumerate().map(|(place, token)| (token.content.clone(), place)).collect();
    for token in decoder_tokens(config)? {
        let place = *places.entry(token.content.clone()).or_insert(tokens.len());
        match tokens.get_mut(place) {
            Some(known) => *known = AddedToken { id: known.id, ..token.completed() },
            None => tokens.push(token.completed()),
        }
    }
    for token in special_tokens(config) {
        if places.insert(token.content.clone(), tokens.len()).is_none() {
            tokens.push(token.completed());
        }
    }
    if tokens == published {
        return Ok(None);
    }
    let mut whole: Map<String, Value> = serde_json::from_str(tokenizer)?;
    whole.insert("added_tokens".into(), serde_json::to_value(tokens)?);
    serde_json::to_string(&whole).map(Some)
}

/// The tokens of `added_tokens_decoder`, by rising id.
fn decoder_tokens(config: &Map<String, Value>) -> serde_json::Result<Vec<AddedToken>> {
    let mut tokens = Vec::new();
    for (id, token) in config.get("added_tokens_decoder").and_then(Value::as_object).into_iter().flatten() {
        tokens.push(AddedToken { id: serde_json::from_str(id)?, ..AddedToken::deserialize(token)? });
    }
    tokens.sort_by_key(|token| token.id);
    Ok(tokens)
}

/// The tokens that the config names or lists as special. Each is a spelling, or an object that holds one.
fn special_tokens(config: &Map<String, Value>) -> impl Iterator<Item = AddedToken> {
    let named = NAMED_TOKENS.into_iter().filter_map(|key| config.get(key));
    let listed = TOKEN_LISTS.into_iter().filter_map(|key| config.get(key)?.as_array()).flatten();
    named.chain(listed).filter_map(|token| {
        let token = match token.as_str() {
            Some(content) => AddedToken { content: content.into(), ..AddedToken::default() },
            None => AddedToken::deserialize(token).ok()?,
        };
        (!token.content.is_empty()).then_some(AddedToken { special: true, ..token })
    })
}
