//! A file's tokenizer gives llama.cpp's tokens.

use std::collections::BTreeMap;

use baton_core::TokenId;
use baton_text::TextModel;
use serde::Deserialize;

use super::*;
use crate::fixtures;

#[derive(Deserialize)]
struct Case {
    eos: Vec<TokenId>,
    texts: BTreeMap<String, Vec<TokenId>>,
}

#[test]
fn every_tiny_model_has_the_tokens_and_the_ends_that_llama_cpp_finds() {
    let names = fs::read_dir(fixtures::path("models")).unwrap().map(|entry| entry.unwrap().file_name());
    let models: Vec<String> =
        names.map(|name| name.into_string().unwrap()).filter(|name| name.starts_with("gguf-")).collect();
    assert!(!models.is_empty());
    for model in models {
        let checkpoint = open_fixture(&model);
        let case = fixtures::expected::<Case>(&model).remove(0);
        assert_eq!(checkpoint.eos(), case.eos, "{model}");
        assert!(checkpoint.text_files()[crate::files::CHAT_TEMPLATE].starts_with(b"{%- if tools -%}"));
        let text_model = TextModel::new(checkpoint.text_files()).unwrap();
        let tokenizer = text_model.tokenizer();
        for (text, wanted) in case.texts {
            assert_eq!(tokenizer.encode(&text, true).unwrap(), wanted, "{model}: {text:?}");
            // SentencePiece may put a space after each control token.
            if !text.contains("<|") {
                assert_eq!(tokenizer.decode(&wanted, false), text, "{model}");
            }
        }
    }
}

#[test]
#[ignore = "needs llama.cpp's source in LLAMA_CPP_SOURCE"]
fn published_vocabularies_pass_the_cases_of_llama_cpp() {
    let folder = Path::new(&std::env::var_os("LLAMA_CPP_SOURCE").unwrap()).join("models");
    for name in ["gpt-2", "llama-bpe", "llama-spm", "qwen2", "qwen35", "refact", "starcoder"] {
        let path = |ending: &str| folder.join(format!("ggml-vocab-{name}.gguf{ending}"));
        // Qwen's originals compose accents, but the cases expect them as they are.
        let metadata = ConfigKeys::new(&path(""), header_at(path("")).metadata)
            .with("tokenizer.ggml.normalizer.nfc", false);
        let text_model = TextModel::new(&Vocabulary::read(&metadata).unwrap().text_files().unwrap()).unwrap();
        let [texts, lines] = [".inp", ".out"].map(|ending| fs::read_to_string(path(ending)).unwrap());
        assert!(lines.lines().count() > 40);
        for (text, line) in texts.split("\n__ggml_vocab_test__\n").zip(lines.lines()) {
            let wanted: Vec<TokenId> =
                line.split_whitespace().map(|id| TokenId(id.parse().unwrap())).collect();
            assert_eq!(text_model.tokenizer().encode(text, false).unwrap(), wanted, "{name}: {text:?}");
        }
    }
}
