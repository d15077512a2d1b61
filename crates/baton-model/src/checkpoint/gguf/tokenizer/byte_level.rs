//! Byte-level BPE. A file lists the merges, but only names the way in which text is cut into words.

use serde_json::{Value, json};

use super::{Bpe, Pipeline, Vocabulary};
use crate::ModelError;
use crate::checkpoint::text::byte_level::{self, WordSplitter};
use crate::keys::ConfigKeys;

/// The settings that a value of `tokenizer.ggml.pre` stands for.
pub(super) struct TokenizerPreset {
    names: &'static [&'static str],
    words: WordSplitter,
    /// Whether a word that is a token is taken whole.
    ignores_merges: bool,
    /// Whether text is normalized to NFC, unless the file says otherwise.
    composes: bool,
    /// Whether a prompt starts with the BOS token, unless the file says otherwise.
    pub(super) adds_bos: bool,
}

const GPT2: TokenizerPreset = TokenizerPreset {
    names: &["gpt-2"],
    words: WordSplitter::Gpt2,
    ignores_merges: false,
    composes: false,
    adds_bos: false,
};
const CL100K: TokenizerPreset =
    TokenizerPreset { names: &["dbrx"], words: WordSplitter::Letters { digits: 3, marks: false }, ..GPT2 };
const PRESETS: [TokenizerPreset; 11] = [
    GPT2,
    TokenizerPreset { names: &["smollm", "refact", "starcoder"], words: WordSplitter::SingleDigits, ..GPT2 },
    CL100K,
    TokenizerPreset { names: &["smaug-bpe"], ignores_merges: true, ..CL100K },
    TokenizerPreset {
        names: &["llama-bpe", "llama3", "llama-v3"],
        ignores_merges: true,
        adds_bos: true,
        ..CL100K
    },
    TokenizerPreset {
        names: &["qwen2", "deepseek-r1-qwen"],
        words: WordSplitter::Letters { digits: 1, marks: false },
        composes: true,
        ..GPT2
    },
    TokenizerPreset {
        names: &["tekken", "pixtral"],
        words: WordSplitter::Cased { digits: 1, contractions: false },
        ignores_merges: true,
        adds_bos: true,
        ..GPT2
    },
    TokenizerPreset {
        names: &["gpt-4o"],
        words: WordSplitter::Cased { digits: 3, contractions: true },
        ignores_merges: true,
        ..GPT2
    },
    TokenizerPreset {
        names: &["qwen35"],
        words: WordSplitter::Letters { digits: 1, marks: true },
        composes: true,
        ..GPT2
    },
    TokenizerPreset { names: &["deepseek-v3"], words: WordSplitter::Deepseek, ..GPT2 },
    TokenizerPreset { names: &["kimi-k2"], words: WordSplitter::Kimi, ignores_merges: true, ..GPT2 },
];

impl TokenizerPreset {
    pub(super) fn of(metadata: &ConfigKeys) -> Result<&'static Self, ModelError> {
        const KEY: &str = "tokenizer.ggml.pre";
        let name: String = metadata.require(KEY)?;
        // The converter mistakes Granite 3's tokenizer for Refact's, but Granite's does not split off single digits.
        if name == "refact" && metadata.require::<String>("general.architecture")?.starts_with("granite") {
            return Ok(&GPT2);
        }
        PRESETS.iter().find(|preset| preset.names.contains(&name.as_str())).ok_or_else(|| {
            let known = PRESETS.map(|preset| preset.names.join(", ")).join(", ");
            metadata.unsupported(KEY, &format!("choose a file with one of these: {known}"))
        })
    }
}

pub(super) fn pipeline<'a>(
    vocabulary: &Vocabulary<'_>,
    preset: &TokenizerPreset,
) -> Result<Pipeline<'a>, ModelError> {
    let Vocabulary { metadata, ids, .. } = vocabulary;
    let listed: Vec<String> = metadata.require("tokenizer.ggml.merges")?;
    // The tokenizers library refuses a merge whose halves or result are not in the vocabulary.
    let merge = |line: &String| {
        let (left, right) = line.split_once(' ')?;
        let is_known = [left, right, &[left, right].concat()].iter().all(|text| ids.contains_key(*text));
        is_known.then(|| [left.to_owned(), right.to_owned()])
    };
    let merges = listed.iter().filter_map(merge).collect();
    let composes = metadata.get("tokenizer.ggml.normalizer.nfc")?.unwrap_or(preset.composes);
    Ok(Pipeline {
        normalizer: if composes { json!({"type": "NFC"}) } else { Value::Null },
        pre_tokenizer: preset.words.pre_tokenizer(),
        decoder: byte_level::decoder(),
        model: Bpe { ignore_merges: preset.ignores_merges, merges, ..Bpe::default() },
    })
}
