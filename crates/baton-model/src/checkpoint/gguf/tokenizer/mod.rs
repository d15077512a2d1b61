//! Builds a model's tokenizer.json, tokenizer_config.json and templates from its metadata.

mod byte_level;
mod sentencepiece;

use std::collections::HashMap;

use baton_core::TextFiles;
use serde::Serialize;
use serde_json::{Map, Value, json};

use self::byte_level::TokenizerPreset;
use crate::checkpoint::text::added_token;
use crate::keys::ConfigKeys;
use crate::{ModelError, files};

const MODEL: &str = "tokenizer.ggml.model";
/// Ways of changing the text that none of the supported families has.
const REFUSED_FLAGS: [&str; 3] = [
    "tokenizer.ggml.remove_extra_whitespaces",
    "tokenizer.ggml.normalizer.lowercase",
    "tokenizer.ggml.normalizer.strip_accents",
];
/// Each token that templates may use: its name in transformers, its name in GGUF, and SentencePiece's default id for
/// it.
const NAMED_TOKENS: [(&str, &str, Option<usize>); 4] = [
    ("bos_token", "bos", Some(1)),
    ("eos_token", "eos", Some(2)),
    ("unk_token", "unknown", Some(0)),
    ("pad_token", "padding", None),
];
/// A file names one EOS token, whereas a generation_config.json may list several. The others are recognized by these
/// spellings.
const END_TOKENS: [&str; 9] = [
    "<|im_end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<end_of_turn>",
    "<eos>",
    "<|return|>",
    "<|call|>",
];
const TEMPLATES: [(&str, &str); 2] = [
    ("tokenizer.chat_template", files::CHAT_TEMPLATE),
    ("tokenizer.chat_template.tool_use", files::TOOL_TEMPLATE),
];

#[derive(Clone, Copy, PartialEq, Eq)]
enum TokenKind {
    /// A token that merges produce.
    Normal,
    /// A special token: matched before the text is split, and left out of the output.
    Control,
    /// An added token that is not special: matched before the text is split, but shown in the output.
    UserDefined,
    /// Padding of the vocabulary.
    Unused,
    /// SentencePiece's fallback token for one byte of a character that has no token.
    Byte,
}

struct Token {
    text: String,
    kind: TokenKind,
}

enum Algorithm {
    ByteLevel(&'static TokenizerPreset),
    SentencePiece,
}

/// The parts of tokenizer.json that differ between the algorithms.
struct Pipeline<'a> {
    normalizer: Value,
    pre_tokenizer: Value,
    decoder: Value,
    model: Bpe<'a>,
}

#[derive(Serialize, Default)]
#[serde(tag = "type", rename = "BPE")]
struct Bpe<'a> {
    unk_token: Option<&'a str>,
    byte_fallback: bool,
    /// Whether a word that is a token is taken whole.
    ignore_merges: bool,
    vocab: Map<String, Value>,
    merges: Vec<[String; 2]>,
}

pub(super) struct Vocabulary<'a> {
    metadata: &'a ConfigKeys,
    algorithm: Algorithm,
    /// By id.
    tokens: Vec<Token>,
    /// The id of each token that is not [`TokenKind::Unused`].
    ids: HashMap<String, usize>,
}

impl<'a> Vocabulary<'a> {
    pub(super) fn read(metadata: &'a ConfigKeys) -> Result<Self, ModelError> {
        let algorithm = match metadata.require::<String>(MODEL)?.as_str() {
            "gpt2" => Algorithm::ByteLevel(TokenizerPreset::of(metadata)?),
            "llama" => Algorithm::SentencePiece,
            _ => return Err(metadata.unsupported(MODEL, "choose a file whose tokenizer is gpt2 or llama")),
        };
        if let Some(flag) = REFUSED_FLAGS.into_iter().find(|flag| metadata.is_set(flag)) {
            return Err(metadata.unsupported(flag, "choose a model without it"));
        }
        let texts: Vec<String> = metadata.require("tokenizer.ggml.tokens")?;
        let types: Vec<i32> = metadata.list("tokenizer.ggml.token_type", texts.len())?.unwrap_or_default();
        let mut vocabulary = Self { metadata, algorithm, tokens: Vec::new(), ids: HashMap::new() };
        for (id, text) in texts.into_iter().enumerate() {
            let kind = match types.get(id) {
                // tokenizer.json cannot give one spelling two ids.
                _ if text.is_empty() || vocabulary.ids.contains_key(&text) => TokenKind::Unused,
                Some(2 | 3) => TokenKind::Control,
                Some(4) => TokenKind::UserDefined,
                Some(5) => TokenKind::Unused,
                Some(6) => TokenKind::Byte,
                _ => TokenKind::Normal,
            };
            if kind != TokenKind::Unused {
                vocabulary.ids.insert(text.clone(), id);
            }
            vocabulary.tokens.push(Token { text, kind });
        }
        Ok(vocabulary)
    }

    /// The ids that end a generation.
    pub(super) fn end_tokens(&self) -> Result<Vec<usize>, ModelError> {
        let added = |text: &str| self.ids.get(text).copied().filter(|&id| self.tokens[id].is_added());
        let mut ids: Vec<usize> = END_TOKENS.into_iter().filter_map(added).collect();
        for name in ["eos", "eot", "eom"] {
            ids.extend(self.named(name)?);
        }
        // In a vocabulary with `<|return|>`, `<|end|>` ends only one message of an answer that may have several.
        let end = added("<|end|>");
        if added("<|return|>").is_some() {
            ids.retain(|&id| Some(id) != end);
        } else {
            ids.extend(end);
        }
        Ok(ids)
    }

    pub(super) fn text_files(&self) -> Result<TextFiles, ModelError> {
        let mut text = TextFiles::from([
            (files::TOKENIZER.to_owned(), self.tokenizer_json()?),
            (files::TOKENIZER_CONFIG.to_owned(), self.config_json()?),
        ]);
        for (key, name) in TEMPLATES {
            if let Some(template) = self.metadata.get::<String>(key)? {
                text.insert(name.to_owned(), template.into_bytes());
            }
        }
        Ok(text)
    }

    /// The id that the metadata gives a token such as `bos`, if the vocabulary has it.
    fn named(&self, name: &str) -> Result<Option<usize>, ModelError> {
        let mut id =
            self.metadata.get::<i64>(&format!("tokenizer.ggml.{name}_token_id"))?.map(|id| id as usize);
        if let Algorithm::SentencePiece = self.algorithm {
            id = id.or_else(|| NAMED_TOKENS.iter().find(|(_, known, _)| *known == name)?.2);
        }
        Ok(id.filter(|&id| self.tokens.get(id).is_some_and(|token| token.kind != TokenKind::Unused)))
    }

    fn config_json(&self) -> Result<Vec<u8>, ModelError> {
        let usually_adds_bos = match self.algorithm {
            Algorithm::ByteLevel(preset) => preset.adds_bos,
            Algorithm::SentencePiece => true,
        };
        let adds_bos = self.metadata.get("tokenizer.ggml.add_bos_token")?.unwrap_or(usually_adds_bos);
        let mut config = json!({"add_bos_token": adds_bos});
        // A file may name gpt-oss's `<|end|>` as its EOS token. That is left out, since a worker also stops at the EOS
        // token of tokenizer_config.json.
        let ends = self.end_tokens()?;
        for (key, name, _) in NAMED_TOKENS {
            if let Some(id) = self.named(name)?.filter(|id| name != "eos" || ends.contains(id)) {
                config[key] = self.tokens[id].text.clone().into();
            }
        }
        Ok(config.to_string().into_bytes())
    }

    fn tokenizer_json(&self) -> Result<Vec<u8>, ModelError> {
        #[derive(Serialize)]
        struct Tokenizer<'a> {
            version: &'static str,
            added_tokens: Vec<Value>,
            normalizer: Value,
            pre_tokenizer: Value,
            decoder: Value,
            model: Bpe<'a>,
        }

        let Pipeline { normalizer, pre_tokenizer, decoder, mut model } = match self.algorithm {
            Algorithm::ByteLevel(preset) => byte_level::pipeline(self, preset)?,
            Algorithm::SentencePiece => sentencepiece::pipeline(self)?,
        };
        let mut added_tokens = Vec::new();
        for (id, token) in self.tokens.iter().enumerate().filter(|(_, token)| token.kind != TokenKind::Unused)
        {
            // An added token keeps its id only if the model's own vocabulary has it too.
            model.vocab.insert(token.text.clone(), id.into());
            if token.is_added() {
                added_tokens.push(added_token(id, &token.text, token.kind == TokenKind::Control));
            }
        }
        let tokenizer = Tokenizer { version: "1.0", added_tokens, normalizer, pre_tokenizer, decoder, model };
        Ok(serde_json::to_vec(&tokenizer).expect("all its keys are strings"))
    }
}

impl Token {
    fn is_added(&self) -> bool {
        matches!(self.kind, TokenKind::Control | TokenKind::UserDefined)
    }
}
