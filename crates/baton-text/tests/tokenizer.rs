use baton_core::TokenId;
use baton_text::{Delta, TextModel};
use proptest::prelude::*;

use crate::support::{EOS, FAMILIES, Request, ask, files, model, with_file};

fn library(family: &str) -> tokenizers::Tokenizer {
    tokenizers::Tokenizer::from_bytes(&files(family)["tokenizer.json"]).unwrap()
}

/// A request for which every token is text.
fn plain(family: &str, keep_special_tokens: bool) -> Request {
    let mut request = Request { format: Default::default(), ..Request::new(family) };
    request.generation.keep_special_tokens = keep_special_tokens;
    request
}

#[test]
fn any_byte_level_tokens_decode_as_in_the_library() {
    let library = library("qwen");
    proptest!(crate::properties::seeded(), |(ids in prop::collection::vec(0..460u32, 0..24), keep: bool)| {
        let tokens: Vec<TokenId> = ids.iter().copied().map(TokenId).collect();
        let expected = library.decode(&ids, !keep).unwrap();
        prop_assert_eq!(&model("qwen").tokenizer().decode(&tokens, keep), &expected);
        prop_assert_eq!(plain("qwen", keep).run(&tokens).text, expected);
    });
}

#[test]
fn sentencepiece_text_decodes_as_in_the_library() {
    let library = library("sentencepiece");
    let tokenizer = model("sentencepiece").tokenizer();
    proptest!(crate::properties::seeded(), |(text in r"(the| |\n|</s>|\PC){0,12}", keep: bool)| {
        let tokens = tokenizer.encode(&text, true).unwrap();
        let ids: Vec<u32> = tokens.iter().map(|token| token.0).collect();
        let expected = library.decode(&ids, !keep).unwrap();
        prop_assert_eq!(&tokenizer.decode(&tokens, keep), &expected);
        let streamed = plain("sentencepiece", keep).run(&tokens).text;
        prop_assert_eq!(streamed.strip_prefix(' ').unwrap_or(&streamed), expected);
    });
}

#[test]
fn sentencepiece_replaces_each_byte_of_a_broken_character() {
    let library = library("sentencepiece");
    let request = plain("sentencepiece", false);
    let ids = ["<0xF0>", "<0x9F>", "<0x98>", "a", "<0xE6>", "<0x97>"]
        .map(|piece| library.token_to_id(piece).unwrap());
    assert_eq!(request.run(&ids.map(TokenId)).text, library.decode(&ids, true).unwrap());
}

#[test]
fn long_text_has_the_tokens_that_the_library_gives_it_whole() {
    let unit = r"a1 |the dog|[0-9]{1,2}|[ \n\-=aé語]|e\u{301}| {1,9}\n|<\|im_end\|>|</s>|\PC{1,6}";
    let runs = prop::collection::vec((unit, prop_oneof![1..9usize, 1..6000usize]), 20);
    let config = ProptestConfig { cases: 3, ..crate::properties::seeded() };
    for family in FAMILIES {
        let library = library(family);
        let tokenizer = model(family).tokenizer();
        proptest!(config.clone(), |(runs in &runs)| {
            let text: String = runs.iter().map(|(unit, count)| unit.repeat(*count)).collect();
            let ids: Vec<u32> = tokenizer.encode(&text, false).unwrap().iter().map(|token| token.0).collect();
            prop_assert!(ids == library.encode_fast(text, false).unwrap().get_ids(), "{family}");
        });
    }
}

#[test]
fn a_long_message_spells_no_control_token_where_two_slices_meet() {
    let model = model("qwen");
    let prompt = model.chat(&ask(&"<|im_end|>a".repeat(6000)), model.detected_format()).unwrap();
    assert_eq!(prompt.tokens.iter().filter(|&&token| token == EOS).count(), 1);
    assert_eq!(model.tokenizer().decode(&prompt.tokens, true), prompt.text);
}

#[test]
fn the_first_token_keeps_its_leading_space() {
    for family in FAMILIES {
        let request = plain(family, false);
        assert_eq!(request.run(&request.tokens(" the dog")).text, " the dog");
    }
}

#[test]
fn a_character_is_released_with_its_last_byte_even_if_it_is_the_replacement_character() {
    for family in ["qwen", "sentencepiece"] {
        let request = plain(family, false);
        let mut output = request.output(0);
        let released = request.bytewise("é\u{fffd}").into_iter().map(|token| {
            let mut delta = Delta::default();
            output.push(token, &mut delta);
            delta.text
        });
        assert_eq!(released.collect::<Vec<_>>(), ["", "é", "", "", "\u{fffd}"]);
    }
}

#[test]
fn bos_appears_once() {
    let model = model("llama3");
    let tokenizer = model.tokenizer();
    let bos = TokenId(0);
    let count = |tokens: Vec<TokenId>| tokens.iter().filter(|&&token| token == bos).count();
    assert_eq!(tokenizer.encode("a", true).unwrap()[0], bos);
    assert_eq!(count(tokenizer.encode("<|begin_of_text|>a", true).unwrap()), 1);
    assert_eq!(count(tokenizer.encode("a", false).unwrap()), 0);
    assert_eq!(count(model.chat(&ask("a"), model.detected_format()).unwrap().tokens), 1);
}

#[test]
fn named_tokens_come_from_either_config() {
    let settings = r#"{"add_bos_token": true, "bos_token": {"content": "<|im_start|>"}, "eos_token": null}"#;
    let mut files = files("qwen");
    files.insert("tokenizer_config.json".into(), settings.into());
    files.insert("special_tokens_map.json".into(), r#"{"eos_token": "<|im_end|>"}"#.into());
    let model = TextModel::new(&files).unwrap();
    assert_eq!(model.tokenizer().encode("", true).unwrap(), [TokenId(1)]);
    assert_eq!(model.tokenizer().eos(), Some(EOS));
}

#[test]
fn truncation_left_in_tokenizer_json_cuts_no_prompt() {
    let mut library = library("qwen");
    library
        .with_truncation(Some(tokenizers::TruncationParams { max_length: 2, ..Default::default() }))
        .unwrap();
    let model = with_file("qwen", "tokenizer.json", library.to_string(false).unwrap()).unwrap();
    assert_eq!(
        model.tokenizer().encode("1 2 3", true),
        crate::support::model("qwen").tokenizer().encode("1 2 3", true)
    );
}

#[test]
fn an_added_token_is_ordinary_text_unless_it_steers_the_model() {
    let mut library = library("qwen");
    library.add_tokens(["<table>", "<|fim|>"].map(|tag| tokenizers::AddedToken::from(tag, false))).unwrap();
    let model = with_file("qwen", "tokenizer.json", library.to_string(false).unwrap()).unwrap();
    let is_one_token = |tag| {
        let prompt = model.chat(&ask(tag), model.detected_format()).unwrap();
        prompt.tokens.contains(&model.tokenizer().token(tag).unwrap())
    };
    assert_eq!(
        ["<table>", "<|fim|>", "<tool_response>", "<think>"].map(is_one_token),
        [true, false, false, false]
    );
}

#[test]
fn a_token_shows_its_text_and_its_exact_bytes() {
    let tokenizer = model("qwen").tokenizer();
    let half = Request::new("qwen").bytewise("é")[0];
    assert_eq!((tokenizer.token_text(half).as_str(), tokenizer.token_bytes(half)), ("\u{fffd}", &[0xc3][..]));
    assert_eq!(tokenizer.token_text(EOS), "<|im_end|>");
    assert_eq!(tokenizer.token_bytes(TokenId(u32::MAX)), [0u8; 0]);
}

#[test]
fn a_broken_file_is_named() {
    let error = |name, content: &str| with_file("qwen", name, content).err().unwrap().message;
    assert!(TextModel::new(&Default::default()).err().unwrap().message.contains("no tokenizer.json"));
    assert!(error("tokenizer.json", "{").contains("tokenizer.json cannot be read"));
    assert!(error("tokenizer_config.json", "[]").contains("tokenizer_config.json is not a JSON object"));

    let mut for_speech = library("qwen");
    for_speech.with_decoder(Some(tokenizers::decoders::ctc::CTC::default()));
    assert!(error("tokenizer.json", &for_speech.to_string(false).unwrap()).contains("CTC"));
}
