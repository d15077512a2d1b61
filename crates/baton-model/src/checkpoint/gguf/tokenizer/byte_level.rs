//! Byte-level BPE. A file lists the merges, but only names the way in which text is cut into words.

use serde_json::{Value, json};

use super::{Bpe, Pipeline, Vocabulary};
use crate::ModelError;
use crate::checkpoint::text::byte_level::{self, Words};
use crate::config::Keys;

/// The settings that a value of `tokenizer.ggml.pre` stands for.
pub(super) struct Split {
    names: &'static [&'static str],
    words: Words,
    /// Whether a word that is a token is taken whole.
    ignores_merges: bool,
    /// Whether text is normalized to NFC, unless the file says otherwise.
    composes: bool,
    /// Whether a prompt starts with the BOS token, unless the file says otherwise.
    pub(super) adds_bos: bool,
}

const GPT2: Split =
    Split { names: &["gpt-2"], words: Words::Gpt2, ignores_merges: false, composes: false, adds_bos: false };
const CL100K: Split = Split { names: &["dbrx"], words: Words::Letters { digits: 3, marks: false }, ..GPT2 };
const SPLITS: [Split; 11] = [
    GPT2,
    Split { names: &["smollm", "refact", "starcoder"], words: Words::SingleDigits, ..GPT2 },
    CL100K,
    Split { names: &["smaug-bpe"], ignores_merges: true, ..CL100K },
    Split { names: &["llama-bpe", "llama3", "llama-v3"], ignores_merges: true, adds_bos: true, ..CL100K },
    Split {
        names: &["qwen2", "deepseek-r1-qwen"],
        words: Words::Letters { digits: 1, marks: false },
        composes: true,
        ..GPT2
    },
    Split {
        names: &["tekken", "pixtral"],
        words: Words::Cased { digits: 1, contractions: false },
        ignores_merges: true,
        adds_bos: true,
        ..GPT2
    },
    Split {
        names: &["gpt-4o"],
        words: Words::Cased { digits: 3, contractions: true },
        ignores_merges: true,
        ..GPT2
    },
    Split { names: &["qwen35"], words: Words::Letters { digits: 1, marks: true }, composes: true, ..GPT2 },
    Split { names: &["deepseek-v3"], words: Words::Deepseek, ..GPT2 },
    Split { names: &["kimi-k2"], words: Words::Kimi, ignores_merges: true, ..GPT2 },
];

impl Split {
    pub(super) fn of(metadata: &Keys) -> Result<&'static Self, ModelError> {
        const KEY: &str = "tokenizer.ggml.pre";
        let name: String = metadata.require(KEY)?;
        // The converter mistakes Granite 3's tokenizer for Refact's, but Granite's does not split off single digits.
        if name == "refact" && metadata.require::<String>("general.architecture")?.starts_with("granite") {
            return Ok(&GPT2);
        }
        SPLITS.iter().find(|split| split.names.contains(&name.as_str())).ok_or_else(|| {
            let known = SPLITS.map(|split| split.names.join(", ")).join(", ");
            metadata.unsupported(KEY, &format!("choose a file with one of these: {known}"))
        })
    }
}

pub(super) fn pipeline<'a>(vocabulary: &Vocabulary<'_>, split: &Split) -> Result<Pipeline<'a>, ModelError> {
    let Vocabulary { metadata, ids, .. } = vocabulary;
    let listed: Vec<String> = metadata.require("tokenizer.ggml.merges")?;
    // The tokenizers library refuses a merge whose halves or result are not in the vocabulary.
    let merge = |line: &String| {
        let (left, right) = line.split_once(' ')?;
        let is_known = [left, right, &[left, right].concat()].iter().all(|text| ids.contains_key(*text));
        is_known.then(|| [left.to_owned(), right.to_owned()])
    };
    let merges = listed.iter().filter_map(merge).collect();
    let composes = metadata.get("tokenizer.ggml.normalizer.nfc")?.unwrap_or(split.composes);
    Ok(Pipeline {
        normalizer: if composes { json!({"type": "NFC"}) } else { Value::Null },
        pre_tokenizer: split.words.pre_tokenizer(),
        decoder: byte_level::decoder(),
        model: Bpe { ignore_merges: split.ignores_merges, merges, ..Bpe::default() },
    })
}
