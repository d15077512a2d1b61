use baton_core::TokenId;
use baton_text::TextModel;
use serde::Deserialize;
use serde_json::Value;
use tempfile::TempDir;

use super::*;
use crate::fixtures;

/// The text files of the `qwen` test tokenizer, with the top-level keys of each changed file replaced.
fn read_with(changes: &[(&str, Value)]) -> TextFiles {
    let folder = TempDir::new().unwrap();
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/text/qwen");
    for name in [files::TOKENIZER, files::TOKENIZER_CONFIG] {
        std::fs::copy(source.join(name), folder.path().join(name)).unwrap();
    }
    for (name, keys) in changes {
        let path = folder.path().join(name);
        let text = std::fs::read_to_string(&path).unwrap_or_else(|_| "{}".into());
        let mut all: Map<String, Value> = serde_json::from_str(&text).unwrap();
        all.extend(keys.as_object().unwrap().clone());
        std::fs::write(path, Value::from(all).to_string()).unwrap();
    }
    read(folder.path(), &ModelOptions::default(), 512).unwrap()
}

fn encode(files: &TextFiles, text: &str) -> Vec<u32> {
    let tokenizer = tokenizers::Tokenizer::from_bytes(&files[files::TOKENIZER]).unwrap();
    tokenizer.encode(text, false).unwrap().get_ids().to_vec()
}

/// The ids are those that transformers gives for the same files.
#[test]
fn tokens_that_only_the_configs_name_are_added() {
    let decoder = |tokens: Value| (files::TOKENIZER_CONFIG, json!({ "added_tokens_decoder": tokens }));
    let none_added = (files::TOKENIZER, json!({"added_tokens": []}));
    let start = json!({"1": {"content": "<|im_start|>", "special": true}});
    let stripping = json!({"1": {"content": "<|im_start|>", "special": true, "rstrip": true}});
    let out_of_order = json!({"1000": {"content": "<y>"}, "999": {"content": "<x>"}});
    let listed = (files::TOKENIZER_CONFIG, json!({"additional_special_tokens": ["<x>"]}));
    let named = (files::SPECIAL_TOKENS, json!({"mask_token": {"content": "<x>"}}));
    for (changes, text, expected) in [
        (vec![none_added, decoder(start)], "<|im_start|>a", vec![1, 67]),
        (vec![decoder(stripping)], "<|im_start|> a", vec![1, 67]),
        (vec![decoder(out_of_order)], "<x><y>", vec![442, 443]),
        (vec![listed], "<x>", vec![442]),
        (vec![named], "<x>", vec![442]),
    ] {
        assert_eq!(encode(&read_with(&changes), text), expected, "{changes:?}");
    }
}

#[test]
fn a_tokenizer_that_agrees_with_its_config_is_passed_on_as_it_is() {
    let start = json!({"added_tokens_decoder": {"1": {"content": "<|im_start|>", "special": true}}});
    let published =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/text/qwen/tokenizer.json");
    assert!(
        read_with(&[(files::TOKENIZER_CONFIG, start)])[files::TOKENIZER] == std::fs::read(published).unwrap()
    );
}

#[test]
fn the_template_for_tools_is_read_unless_a_flag_replaces_the_models() {
    let folder = TempDir::new().unwrap();
    std::fs::create_dir(folder.path().join("additional_chat_templates")).unwrap();
    for name in [files::TOKENIZER, files::TOOL_TEMPLATE, "mine.jinja"] {
        std::fs::write(folder.path().join(name), "{}").unwrap();
    }
    let mut text = read(folder.path(), &ModelOptions::default(), 512).unwrap();
    assert!(text.contains_key(files::TOOL_TEMPLATE));
    replace_template(&mut text, &folder.path().join("mine.jinja")).unwrap();
    assert!(!text.contains_key(files::TOOL_TEMPLATE));
}

#[test]
fn kimis_tokenizer_gives_the_ids_that_tiktoken_does() {
    #[derive(Deserialize)]
    struct Case {
        text: String,
        ids: Vec<TokenId>,
    }

    let text_files = read(&fixtures::path("tiktoken"), &ModelOptions::default(), 512).unwrap();
    let model = TextModel::new(&text_files).unwrap();
    let tokenizer = model.tokenizer();
    for Case { text, ids } in fixtures::expected("tiktoken") {
        assert_eq!(tokenizer.encode(&text, true).unwrap(), ids, "{text:?}");
        assert_eq!(tokenizer.decode(&ids, true), text);
    }
    let tags = tokenizer.encode("[BOS]<think><|reserved_token_511|>", false).unwrap();
    assert_eq!(tokenizer.decode(&tags, false), "<think>");
}

#[test]
fn a_damaged_tiktoken_model_is_refused_with_what_is_wrong() {
    let source = fixtures::path("tiktoken");
    let sound = files::read_text(&source.join(files::TIKTOKEN)).unwrap();
    let first_lines = |count: usize| sound.lines().take(count).collect::<Vec<_>>().join("\n");
    for (damaged, words) in [
        (sound.replace("AQ== 1\n", "A? 1\n"), "line 2 is not a token in base 64 and the id 1"),
        (sound.replace("AQ== 1\n", ""), "line 2 is not a token in base 64 and the id 1"),
        (sound.replace("AQ== 1\n", "AA== 1\n"), "it repeats a token, or lacks a byte"),
        (first_lines(100), "it repeats a token, or lacks a byte"),
        (first_lines(300), "has no added token with the id 300"),
        (files::LFS_POINTER.to_owned(), "is a Git LFS pointer"),
    ] {
        let folder = TempDir::new().unwrap();
        std::fs::copy(source.join(files::TOKENIZER_CONFIG), folder.path().join(files::TOKENIZER_CONFIG))
            .unwrap();
        std::fs::write(folder.path().join(files::TIKTOKEN), damaged).unwrap();
        let message = read(folder.path(), &ModelOptions::default(), 512).unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    }
    let message = read(&source, &ModelOptions::default(), 300).unwrap_err().to_string();
    assert!(message.contains("below vocab_size, 300"), "{message}");
}
