//! The parts of a tokenizer.json for byte-level BPE, for the models that are published without one.

use serde_json::{Value, json};

const CONTRACTION: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
const LEAD: &str = r"[^\r\n\p{L}\p{N}]?";
const SIGNS: &str = r" ?[^\s\p{L}\p{N}]+";
const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";

/// A way of cutting text into the words that BPE works on.
pub(in super::super) enum WordSplitter {
    Gpt2,
    /// As in GPT-2, once each digit has been set apart.
    SingleDigits,
    /// A word is a run of letters, and maybe of their marks. A number has up to this many digits.
    Letters {
        digits: u8,
        marks: bool,
    },
    /// A capital after a small letter begins a new word, which may take in a contraction.
    Cased {
        digits: u8,
        contractions: bool,
    },
    /// Numbers are set apart first, and then runs of Chinese and Japanese characters.
    Deepseek,
    /// Cased, and a run of Chinese characters is a word of its own.
    Kimi,
}

impl WordSplitter {
    pub(in super::super) fn pre_tokenizer(&self) -> Value {
        let steps = match *self {
            Self::Gpt2 => return byte_level(true),
            Self::SingleDigits => {
                vec![json!({"type": "Digits", "individual_digits": true}), byte_level(true)]
            }
            Self::Letters { digits, marks } => {
                let (letter, signs) =
                    if marks { (r"[\p{L}\p{M}]", r" ?[^\s\p{L}\p{M}\p{N}]+") } else { (r"\p{L}", SIGNS) };
                cut_at(&[&format!(
                    r"{CONTRACTION}|{LEAD}{letter}+|\p{{N}}{{1,{digits}}}|{signs}[\r\n]*|{SPACES}"
                )])
            }
            Self::Cased { digits, contractions } => {
                let words = cased_words("", contractions);
                cut_at(&[&format!(r"{words}|\p{{N}}{{1,{digits}}}|{SIGNS}[\r\n/]*|{SPACES}")])
            }
            Self::Deepseek => {
                let words = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+";
                let rest = format!(r"{words}| ?[\p{{P}}\p{{S}}]+[\r\n]*|{SPACES}");
                cut_at(&[r"\p{N}{1,3}", "[\u{4e00}-\u{9fa5}\u{3040}-\u{30ff}]+", &rest])
            }
            Self::Kimi => {
                let words = cased_words(r"&&[^\p{Han}]", true);
                cut_at(&[&format!(r"[\p{{Han}}]+|{words}|\p{{N}}{{1,3}}|{SIGNS}[\r\n]*|{SPACES}")])
            }
        };
        json!({"type": "Sequence", "pretokenizers": steps})
    }
}

/// The pattern of words that are split by case. `narrowing` is appended inside each class of letters, to exclude some.
fn cased_words(narrowing: &str, contractions: bool) -> String {
    let upper = format!(r"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{narrowing}]");
    let lower = format!(r"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{narrowing}]");
    let tail = if contractions { format!("{CONTRACTION}?") } else { String::new() };
    format!("{LEAD}{upper}*{lower}+{tail}|{LEAD}{upper}+{lower}*{tail}")
}

/// The pre-tokenizers that split off the matches of each pattern in turn, and then spell the words as bytes.
fn cut_at(patterns: &[&str]) -> Vec<Value> {
    let split = |pattern| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
    patterns.iter().map(split).chain([byte_level(false)]).collect()
}

fn byte_level(splits_as_gpt2: bool) -> Value {
    json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": splits_as_gpt2})
}

pub(in super::super) fn decoder() -> Value {
    byte_level(true)
}

/// The character that spells each byte, as in GPT-2. Bytes that do not print get consecutive characters from U+0100 on.
pub(super) fn alphabet() -> Vec<char> {
    let mut substitutes = '\u{100}'..;
    let spell = |byte: u8| match byte {
        b'!'..=b'~' | 0xA1..=0xAC | 0xAE.. => Some(char::from(byte)),
        _ => substitutes.next(),
    };
    (0..=u8::MAX).filter_map(spell).collect()
}
