//! Text to tokens and back.

mod guarded;
mod inputs;
mod slices;

use std::ops::Range;
use std::sync::Arc;

use baton_core::{Error, Reason, Result, TextFiles, TokenId};

use crate::config::{Config, text_file};
use crate::guards::ControlTokens;
use crate::utf8::Utf8Stream;
use crate::vocabulary::Vocabulary;
use crate::{Tag, model_fault};
use inputs::SpecialTokenFrame;
pub use inputs::{InputOptions, Pair, Query};
use slices::SLICE_BYTES;

/// Text of up to this many bytes is always tokenized whole, so that a refusal can give its exact number of tokens.
const QUICK_TO_TOKENIZE: usize = 64 << 10;
/// Text with up to this many bytes for each allowed token is also tokenized whole, since it may well fit.
const BYTES_PER_TOKEN: usize = 6;
/// An upper bound on the tokens that cutting a slice out of a text can add.
const SLICE_SLACK: usize = 32;

/// A model's tokenizer.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    vocabulary: Vocabulary,
    pub(crate) controls: Arc<ControlTokens>,
    /// The token that starts a prompt, if the tokenizer adds one.
    added_bos: Option<TokenId>,
    eos: Option<TokenId>,
    /// The special tokens around an input to embed.
    frame: SpecialTokenFrame,
}

impl Tokenizer {
    pub(crate) fn new(files: &TextFiles, config: &Config) -> Result<Self> {
        let broken = |error| model_fault(format!("tokenizer.json cannot be read: {error}"));
        let json = text_file(files, "tokenizer.json")?.ok_or_else(|| {
            model_fault(
                "the model has no tokenizer.json; save one with transformers' AutoTokenizer.save_pretrained",
            )
        })?;
        let mut inner = tokenizers::Tokenizer::from_bytes(json.as_bytes()).map_err(broken)?;
        // Some checkpoints still have the padding and truncation of their training run.
        inner.with_padding(None).with_truncation(None).map_err(broken)?;

        let named = |name| config.named_token(name).and_then(|spelling| inner.token_to_id(spelling));
        let probe = inner.encode("a", true).map_err(broken)?;
        let added_bos = match probe.get_special_tokens_mask().first() {
            Some(1) => probe.get_ids().first().copied(),
            _ => named("bos_token").filter(|_| config.add_bos_token),
        };
        let added_bos = added_bos.map(TokenId);

        let template = config.template_sources();
        let added = inner.get_added_vocabulary().get_added_tokens_decoder().values();
        let controls = added.filter(|token| token.special || is_plain_control(&token.content, &template));
        Ok(Self {
            controls: ControlTokens::new(controls.map(|token| token.content.clone())).into(),
            vocabulary: Vocabulary::of(&inner)?,
            added_bos,
            frame: SpecialTokenFrame::of(&inner, 1, added_bos).map_err(broken)?,
            eos: named("eos_token").map(TokenId),
            inner,
        })
    }

    /// One more than the highest token id. A model's own vocabulary may be padded beyond it.
    pub fn vocab_size(&self) -> usize {
        self.vocabulary.len()
    }

    /// The `eos_token` of `tokenizer_config.json`.
    pub fn eos(&self) -> Option<TokenId> {
        self.eos
    }

    /// The token that is spelled exactly so, such as `<think>`.
    pub fn token(&self, spelling: &str) -> Option<TokenId> {
        self.inner.token_to_id(spelling).map(TokenId)
    }

    /// A token as the vocabulary spells it, such as `Ġthe`. Empty beyond the vocabulary.
    pub fn spelling(&self, token: TokenId) -> String {
        self.inner.id_to_token(token.0).unwrap_or_default()
    }

    /// A token's bytes, which may be part of a character. Empty beyond the vocabulary.
    pub fn token_bytes(&self, token: TokenId) -> &[u8] {
        self.vocabulary.bytes(token)
    }

    /// A token as text, for showing beside its log-prob.
    pub fn token_text(&self, token: TokenId) -> String {
        String::from_utf8_lossy(self.token_bytes(token)).into_owned()
    }

    /// Whether output leaves this token out, unless asked to keep special tokens.
    pub fn is_special(&self, token: TokenId) -> bool {
        self.vocabulary.is_special(token)
    }

    /// The first special token that `text` spells, and where.
    pub fn find_special(&self, text: &str) -> Option<(Range<usize>, TokenId)> {
        self.controls.find(text).find_map(|(at, spelling)| {
            let token = self.token(spelling).filter(|&token| self.is_special(token))?;
            Some((at..at + spelling.len(), token))
        })
    }

    /// Tokenizes a raw prompt, in which control tokens may be spelled out.
    ///
    /// With `add_bos`, the tokenizer's BOS goes first, unless the prompt already starts with it.
    pub fn encode(&self, prompt: &str, add_bos: bool) -> Result<Vec<TokenId>> {
        let encode = |slice: &str| Ok(ids(&self.inner.encode_fast(slice, false).map_err(failed)?));
        let mut tokens = slices::encode(prompt, encode)?;
        if let Some(bos) = self.added_bos.filter(|bos| add_bos && tokens.first() != Some(bos)) {
            tokens.insert(0, bos);
        }
        Ok(tokens)
    }

    /// Refuses text that has far more than `context` tokens. Tokenizing megabytes would take seconds.
    pub fn check_fits(&self, text: &str, context: usize) -> Result<()> {
        if self.overflows(text, context)? {
            let message = format!(
                "the prompt has {} bytes, which make more tokens than the {context} that the context holds",
                text.len()
            );
            return Err(Error::new(Reason::ContextTooLong, message));
        }
        Ok(())
    }

    /// Whether `text` clearly has more than `most` tokens. Long text is counted a slice at a time, only until it is
    /// past `most`.
    fn overflows(&self, text: &str, most: usize) -> Result<bool> {
        if text.len() <= QUICK_TO_TOKENIZE.max(most.saturating_mul(BYTES_PER_TOKEN)) {
            return Ok(false);
        }
        let mut rest = text;
        let mut least = 0;
        while least <= most && !rest.is_empty() {
            let slice;
            (slice, rest) = rest.split_at(rest.floor_char_boundary(SLICE_BYTES));
            least += self.encode(slice, false)?.len().saturating_sub(SLICE_SLACK);
        }
        Ok(least > most)
    }

    /// The text of a whole sequence, without the space that SentencePiece and WordPiece put before one.
    pub fn decode(&self, tokens: &[TokenId], keep_special_tokens: bool) -> String {
        let mut stream = self.utf8_stream();
        let mut text = String::new();
        for &token in tokens.iter().filter(|&&token| keep_special_tokens || !self.is_special(token)) {
            if self.vocabulary.spelling.word_pieces && self.is_special(token) {
                stream.push(b" ", &mut text);
            }
            stream.push(self.token_bytes(token), &mut text);
        }
        stream.flush(&mut text);
        if self.vocabulary.spelling.dummy_space && text.starts_with(' ') {
            text.remove(0);
        }
        text
    }

    pub(crate) fn utf8_stream(&self) -> Utf8Stream {
        Utf8Stream::new(self.vocabulary.spelling.byte_fallback)
    }
}

/// Whether an added token that is not special is a control token all the same, as Qwen's `<tool_call>` is. Some
/// tokenizers also add HTML tags and runs of spaces, which are ordinary text.
fn is_plain_control(spelling: &str, template: &str) -> bool {
    let tags = [Tag::THINK, Tag::THINK_END, Tag::TOOL_CALL, Tag::TOOL_CALL_END, Tag::TOOL_CALLS];
    spelling.starts_with("<|")
        || tags.map(Tag::spelling).contains(&spelling)
        || spelling.starts_with(['<', '[']) && spelling.ends_with(['>', ']']) && template.contains(spelling)
}

fn ids(encoding: &tokenizers::Encoding) -> Vec<TokenId> {
    encoding.get_ids().iter().copied().map(TokenId).collect()
}

fn failed(error: tokenizers::Error) -> Error {
    Error::invalid(format!("the prompt cannot be tokenized: {error}"))
}
