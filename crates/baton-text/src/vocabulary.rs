//! The bytes that each token stands for.

use baton_core::{Result, TokenId};
use serde_json::Value;

use crate::model_fault;

/// Every token's bytes, in one allocation.
pub(crate) struct Vocabulary {
    bytes: Vec<u8>,
    /// Token `i` is `bytes[starts[i]..starts[i + 1]]`.
    starts: Vec<usize>,
    special: Vec<bool>,
    pub(crate) spelling: Spelling,
}

/// How `tokenizer.json` writes a token's bytes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Spelling {
    /// One printable character for each byte, as in GPT-2.
    byte_level: bool,
    /// `<0x0A>` stands for that byte.
    pub(crate) byte_fallback: bool,
    /// The character that stands for a space.
    space: Option<char>,
    /// Encoding puts a space before the text, so decoding a whole text takes one off.
    pub(crate) dummy_space: bool,
    /// A token starts a word unless it starts with `##`, as in BERT.
    pub(crate) word_pieces: bool,
}

impl Vocabulary {
    pub(crate) fn of(tokenizer: &tokenizers::Tokenizer) -> Result<Self> {
        let mut spelling = Spelling::default();
        spelling.read_decoder(&serde_json::to_value(tokenizer.get_decoder()).unwrap_or_default())?;

        let added = tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        let highest = tokenizer.get_vocab(false).into_values().chain(added.keys().copied()).max();
        let mut vocabulary = Self { bytes: Vec::new(), starts: vec![0], special: Vec::new(), spelling };
        for id in 0..highest.map_or(0, |id| id + 1) {
            let special = added.get(&id).filter(|token| token.special);
            match special {
                Some(token) => vocabulary.bytes.extend(token.content.as_bytes()),
                None => {
                    spelling
                        .append_bytes(&tokenizer.id_to_token(id).unwrap_or_default(), &mut vocabulary.bytes);
                }
            }
            vocabulary.starts.push(vocabulary.bytes.len());
            vocabulary.special.push(special.is_some());
        }
        Ok(vocabulary)
    }

    pub(crate) fn len(&self) -> usize {
        self.special.len()
    }

    pub(crate) fn bytes(&self, token: TokenId) -> &[u8] {
        match self.starts.get(token.0 as usize..token.0 as usize + 2) {
            Some(&[start, end]) => &self.bytes[start..end],
            _ => &[],
        }
    }

    pub(crate) fn is_special(&self, token: TokenId) -> bool {
        self.special.get(token.0 as usize) == Some(&true)
    }
}

impl Spelling {
    /// Sets the fields that a decoder of `tokenizer.json` implies.
    fn read_decoder(&mut self, decoder: &Value) -> Result<()> {
        let first_char = |text: &Value| text.as_str().and_then(|text| text.chars().next());
        match decoder["type"].as_str() {
            Some("Sequence") => {
                return decoder["decoders"]
                    .as_array()
                    .into_iter()
                    .flatten()
                    .try_for_each(|step| self.read_decoder(step));
            }
            Some("ByteLevel") => self.byte_level = true,
            Some("ByteFallback") => self.byte_fallback = true,
            Some("Fuse") => {}
            Some("Replace") if decoder["content"] == " " && decoder["pattern"]["String"].is_string() => {
                self.space = first_char(&decoder["pattern"]["String"]);
            }
            Some("Strip") if decoder["content"] == " " && decoder["stop"] == 0 => {
                self.dummy_space = decoder["start"] != 0;
            }
            Some("Metaspace") => {
                self.space = first_char(&decoder["replacement"]);
                self.dummy_space = decoder["prepend_scheme"] != "never";
            }
            Some("WordPiece") if decoder["prefix"] == "##" => {
                self.word_pieces = true;
                self.dummy_space = true;
            }
            _ => {
                return Err(model_fault(format!(
                    "tokenizer.json has the decoder {decoder}; Baton needs a byte-level, SentencePiece or \
                     WordPiece tokenizer"
                )));
            }
        }
        Ok(())
    }

    fn append_bytes(self, token: &str, bytes: &mut Vec<u8>) {
        if self.byte_level && token.chars().all(|c| byte_of(c).is_some()) {
            bytes.extend(token.chars().filter_map(byte_of));
        } else if self.word_pieces {
            let rest_of_word = token.strip_prefix("##");
            if rest_of_word.is_none() && !token.starts_with(['.', ',', '?', '!']) {
                bytes.push(b' ');
            }
            bytes.extend(rest_of_word.unwrap_or(token).as_bytes());
        } else if let Some(byte) = fallback_byte(token).filter(|_| self.byte_fallback) {
            bytes.push(byte);
        } else {
            bytes.extend(token.replace(|c| Some(c) == self.space, " ").as_bytes());
        }
    }
}

fn fallback_byte(token: &str) -> Option<u8> {
    let digits = token.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}

/// The byte that `c` spells in a byte-level vocabulary. Printable bytes stand for themselves, and the other 68 take the
/// code points from 256 on, in order.
fn byte_of(c: char) -> Option<u8> {
    match c as u32 {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => Some(code as u8),
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        code @ 0x121..=0x142 => Some((code - 0x121 + 0x7f) as u8),
        0x143 => Some(0xad),
        _ => None,
    }
}
