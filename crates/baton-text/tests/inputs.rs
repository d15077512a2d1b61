use baton_core::{EmbeddingCard, Pooling, Reason, TokenId};
use baton_text::{InputOptions, TextModel};
use serde_json::Value;
use tokenizers::TruncationParams;

use crate::support::{checkpoint_files, fixture};

const WHOLE: InputOptions = InputOptions { card: None, max_tokens: usize::MAX, truncate: false };

fn model(name: &str) -> TextModel {
    TextModel::new(&checkpoint_files(name)).unwrap()
}

fn card(prefix: &str) -> EmbeddingCard {
    let prefix = prefix.into();
    EmbeddingCard { pooling: Pooling::Mean, normalizes: true, max_tokens: 48, prefix, lowercases: false }
}

fn ids(tokens: &[TokenId]) -> Vec<u32> {
    tokens.iter().map(|token| token.0).collect()
}

#[test]
fn inputs_have_the_tokens_that_sentence_transformers_gives() {
    for name in ["bert", "bert-reranker", "xlm-roberta", "xlm-roberta-reranker", "qwen3-embedder"] {
        let model = model(name);
        let card = card(if name == "xlm-roberta" { "a question: " } else { "" });
        let options = InputOptions {
            card: Some(&card).filter(|_| !name.ends_with("reranker")),
            max_tokens: 64,
            truncate: true,
        };
        let expected = std::fs::read(fixture(&format!("expected/{name}.json"))).unwrap();
        for case in serde_json::from_slice::<Vec<Value>>(&expected).unwrap() {
            let first = case["texts"][0].as_str().unwrap();
            let tokens = match case["texts"][1].as_str() {
                None => model.tokenizer().encode_input(first, options).unwrap(),
                Some(document) => {
                    let pair =
                        model.tokenizer().encode_query(first, options).unwrap().pair_with(document).unwrap();
                    assert_eq!(Value::from(pair.second_segment), case["second_segment"], "{name}");
                    pair.tokens
                }
            };
            assert_eq!(Value::from(ids(&tokens)), case["tokens"], "{name}: {}", case["texts"]);
        }
    }
}

#[test]
fn texts_are_cut_where_the_library_cuts_them() {
    let texts = [0, 1, 9, 10, 11, 60, 1500].map(|words| "the ".repeat(words));
    for name in ["bert-reranker", "xlm-roberta-reranker"] {
        let model = model(name);
        let mut library =
            tokenizers::Tokenizer::from_bytes(&checkpoint_files(name)["tokenizer.json"]).unwrap();
        for max_tokens in [8, 23, 24] {
            library
                .with_truncation(Some(TruncationParams { max_length: max_tokens, ..Default::default() }))
                .unwrap();
            let options = InputOptions { card: None, max_tokens, truncate: true };
            for first in &texts {
                let tokens = model.tokenizer().encode_input(first, options).unwrap();
                assert_eq!(ids(&tokens), library.encode(first.as_str(), true).unwrap().get_ids());
                let query = model.tokenizer().encode_query(first, options).unwrap();
                for second in &texts[..6] {
                    let expected = library.encode((first.as_str(), second.as_str()), true).unwrap();
                    let case = format!("{name}: {} and {} bytes in {max_tokens}", first.len(), second.len());
                    assert_eq!(ids(&query.pair_with(second).unwrap().tokens), expected.get_ids(), "{case}");
                }
            }
        }
    }
}

#[test]
fn too_long_an_input_is_refused_with_its_size() {
    let model = model("bert");
    let tokenizer = model.tokenizer();
    let within = |max_tokens| InputOptions { max_tokens, ..WHOLE };
    assert_eq!(tokenizer.encode_input("the the", within(4)).unwrap().len(), 4);
    let error = tokenizer.encode_input("the the", within(3)).unwrap_err();
    assert!(error.reason == Reason::ContextTooLong && error.message.contains("has 4 tokens"), "{error}");
    let query = tokenizer.encode_query("the", within(5)).unwrap();
    assert_eq!(query.pair_with("the").unwrap().tokens.len(), 5);
    assert!(query.pair_with("the the").unwrap_err().message.contains("have 6 tokens"));
    assert!(tokenizer.encode_input("", InputOptions { truncate: true, ..within(1) }).is_err());

    // The size is in bytes because most of the text was never tokenized.
    for unit in ["the ", "    ", "aaaa"] {
        let huge = unit.repeat(5_000_000);
        let error = tokenizer.encode_input(&huge, within(48)).unwrap_err();
        assert!(error.message.contains("20000000 bytes"), "{error}");
        let cut = tokenizer.encode_input(&huge, InputOptions { truncate: true, ..within(48) });
        assert_eq!(cut, tokenizer.encode_input(&unit.repeat(46), WHOLE));
    }
}

#[test]
fn the_card_can_ask_for_lower_case() {
    let model = model("qwen3-embedder");
    let card = EmbeddingCard { lowercases: true, ..card("Query: ") };
    let tokens = model.tokenizer().encode_input("Hello", InputOptions { card: Some(&card), ..WHOLE });
    assert_eq!(tokens, model.tokenizer().encode_input("query: hello", WHOLE));
}

#[test]
fn word_pieces_and_unigrams_turn_back_into_text() {
    let text = "the runners pass the capitals, what is that?";
    for (name, framed) in
        [("bert", format!("[CLS] {text} [SEP]")), ("xlm-roberta", format!("<s> {text}</s>"))]
    {
        let model = model(name);
        let tokens = model.tokenizer().encode_input(text, WHOLE).unwrap();
        assert_eq!(model.tokenizer().decode(&tokens, false), text);
        assert_eq!(model.tokenizer().decode(&tokens, true), framed);
    }
}

#[test]
fn long_text_has_the_tokens_that_the_library_gives() {
    let text =
        ["What is the capital? ".repeat(900), " ".repeat(40_000), "x".repeat(20_000), " of France".into()]
            .concat();
    for name in ["bert", "xlm-roberta"] {
        let library = tokenizers::Tokenizer::from_bytes(&checkpoint_files(name)["tokenizer.json"]).unwrap();
        let tokens = model(name).tokenizer().encode_input(&text, WHOLE).unwrap();
        assert!(ids(&tokens) == library.encode_fast(text.as_str(), true).unwrap().get_ids(), "{name}");
    }
}
