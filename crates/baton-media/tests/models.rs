use baton_core::ImageFamily::{Gemma3, Idefics3, Qwen3Vl};
use baton_core::{ImageCard, MediaSpan, OutputFormat, TextFiles, TokenId};
use baton_media::ImagePreprocessor;
use baton_text::{Chat, Message, Part, PromptImage, TextModel};
use serde_json::{Value, json};

use crate::support::{card, difference, fixture, gif_of, preprocessor, read, rows, tiles};

fn text_files(model: &str) -> TextFiles {
    let names =
        ["tokenizer.json", "tokenizer_config.json", "preprocessor_config.json", "processor_config.json"];
    let file =
        |name: &str| Some((name.into(), std::fs::read(fixture(&format!("models/{model}/{name}"))).ok()?));
    let mut files: TextFiles = names.into_iter().filter_map(file).collect();
    let template: Value =
        serde_json::from_slice(&read(&format!("models/{model}/chat_template.json"))).unwrap();
    files.insert("chat_template.jinja".into(), template["chat_template"].as_str().unwrap().into());
    files
}

#[test]
fn tokens_and_tiles_are_those_of_transformers() {
    let models = [
        ("idefics3", card(Idefics3, 8, 4), "<image>"),
        ("gemma3-images", card(Gemma3, 6, 25), "<image_soft_token>"),
        ("qwen3_vl", card(Qwen3Vl, 4, 40), "<|image_pad|>"),
        ("qwen3_5-images", card(Qwen3Vl, 4, 40), "<|image_pad|>"),
    ];
    for (name, card, placeholder) in models {
        let files = text_files(name);
        let expected = rows(&format!("expected/{name}.json")).remove(0);
        let text = TextModel::new(&files).unwrap();
        let preprocessor = ImagePreprocessor::new(&card, &files).unwrap();
        let placeholder = text.tokenizer().token(placeholder).unwrap();

        let mut chat = Chat::default();
        let mut images = Vec::new();
        for message in expected["messages"].as_array().unwrap() {
            let parts = message["content"].as_array().unwrap().iter().map(|part| {
                let Some(file) = part["file"].as_str() else {
                    return Part::Text(part["text"].as_str().unwrap().into());
                };
                let bytes = read(&format!("images/{file}"));
                let layout = preprocessor.lay_out(&bytes, u64::MAX).unwrap();
                images.push(bytes);
                Part::Image(PromptImage {
                    mark: layout.mark,
                    text: layout.text,
                    placeholder,
                    grids: layout.grids,
                })
            });
            let role = message["role"].as_str().unwrap().into();
            chat.messages.push(Message { role, parts: parts.collect(), ..Message::default() });
        }
        let prompt = text.chat(&chat, OutputFormat::default()).unwrap();
        assert_eq!(
            prompt.tokens.iter().map(|&TokenId(id)| id).collect::<Value>(),
            expected["tokens"],
            "{name}"
        );

        let mut expected_tiles = expected["tiles"].as_array().unwrap().iter();
        let floats = |key: &str| serde_json::from_value::<[f32; 3]>(expected[key].clone()).unwrap();
        for (bytes, spans) in images.iter().zip(prompt.images.iter().flatten()) {
            for (tile, span) in preprocessor.tiles(bytes, u64::MAX, spans).unwrap().iter().zip(spans) {
                let expected = expected_tiles.next().unwrap();
                assert_eq!(expected["start"], span.start, "{name}");
                assert!(difference(tile, expected) <= 1, "{name} is off by {}", difference(tile, expected));
                let own = tile.scale.into_iter().chain(tile.offset);
                let mut pairs = own.zip(floats("scale").into_iter().chain(floats("offset")));
                assert!(pairs.all(|(own, expected)| (own / expected - 1.0).abs() < 1e-6), "{name}");
            }
        }
        assert_eq!(expected_tiles.len(), 0, "{name}");
    }
}

fn published_qwen(tile_tokens: u32) -> ImagePreprocessor {
    let size = json!({ "shortest_edge": 65_536, "longest_edge": 16_777_216 });
    preprocessor(card(Qwen3Vl, 32, tile_tokens), &json!({ "size": size, "patch_size": 16 })).unwrap()
}

#[test]
fn layouts_are_those_of_transformers_under_the_published_settings() {
    let smolvlm = json!({ "size": { "longest_edge": 2048 }, "max_image_size": { "longest_edge": 512 } });
    let smolvlm = preprocessor(card(Idefics3, 64, 64), &smolvlm).unwrap();
    let gemma = json!({ "size": { "height": 896, "width": 896 }, "do_pan_and_scan": null });
    let gemma = preprocessor(card(Gemma3, 56, 256), &gemma).unwrap();
    let qwen = published_qwen(16_384);
    for row in rows("images/layouts.json") {
        let (width, height, [rows, columns], qwen_grid): (_, _, [usize; 2], Option<[u32; 2]>) =
            serde_json::from_value(row.clone()).unwrap();
        let file = gif_of(width, height);
        let grid = |[rows, columns]: [u32; 2]| MediaSpan { start: 0, rows, columns };

        let layout = smolvlm.lay_out(&file, u64::MAX).unwrap();
        assert_eq!(layout.grids, vec![grid([8, 8]); rows * columns + 1], "{row}");
        assert!(layout.text.contains(&format!("<row_{rows}_col_{columns}>")), "{row}");
        assert_eq!(gemma.lay_out(&file, u64::MAX).unwrap().grids, [grid([16, 16])]);
        match qwen.lay_out(&file, u64::MAX) {
            Ok(layout) => assert_eq!(layout.grids, [grid(qwen_grid.unwrap())], "{row}"),
            Err(error) => assert!(qwen_grid.is_none() && error.message.contains("too narrow"), "{row}"),
        }
    }
}

#[test]
fn no_tile_has_more_tokens_than_the_card_allows() {
    for most in [1, 7, 64, 1000] {
        let qwen = published_qwen(most);
        for (width, height) in [(1, 1), (200, 1), (30, 6000), (50, 70), (4032, 3024)] {
            let tokens = qwen.lay_out(&gif_of(width, height), u64::MAX).unwrap().grids[0].tokens();
            assert!((1..=most as usize).contains(&tokens), "{width}x{height} has {tokens} of {most}");
        }
    }
}

#[test]
fn settings_decide_the_tiles() {
    let (idefics3, qwen, gemma) = (card(Idefics3, 8, 4), card(Qwen3Vl, 4, 40), card(Gemma3, 6, 25));
    let edge = json!({ "longest_edge": 32 });
    // The image's size, the number of tiles, and their size.
    let cases = [
        (idefics3, json!({ "size": edge }), (1, 1), 5, (16, 16)),
        (idefics3, json!({ "size": edge }), (1, 65_535), 3, (16, 16)),
        (idefics3, json!({ "size": edge, "do_image_splitting": false }), (40, 20), 1, (16, 16)),
        (idefics3, json!({ "do_resize": false }), (40, 20), 7, (16, 16)),
        (idefics3, json!({ "do_resize": false }), (9, 5), 1, (16, 16)),
        (qwen, json!({ "min_pixels": 16, "max_pixels": 128, "size": edge }), (40, 20), 1, (16, 8)),
        (qwen, json!({ "min_pixels": 64 }), (1, 1), 1, (8, 8)),
        (qwen, json!({ "do_resize": false }), (24, 20), 1, (24, 20)),
        (gemma, json!({}), (65_535, 1), 1, (30, 30)),
    ];
    for (card, config, (width, height), count, size) in cases {
        let tiles = tiles(&preprocessor(card, &config).unwrap(), &gif_of(width, height)).unwrap();
        let sizes: Vec<_> = tiles.iter().map(|tile| (tile.width, tile.height)).collect();
        assert_eq!(sizes, vec![size; count], "{config}");
        assert!(tiles.iter().all(|tile| tile.pixels.len() == 3 * size.0 * size.1));
    }
    for card in [qwen, gemma] {
        let unresized = preprocessor(card, &json!({ "do_resize": false })).unwrap();
        assert!(tiles(&unresized, &gif_of(25, 20)).unwrap_err().message.contains("do_resize"));
    }
}

#[test]
fn settings_nested_in_the_processors_file_come_first() {
    let mut files = text_files("gemma3-images");
    let nested = json!({ "image_processor": { "do_rescale": false, "image_mean": 1, "image_std": 4 } });
    files.insert("processor_config.json".into(), nested.to_string().into());
    let preprocessor = ImagePreprocessor::new(&card(Gemma3, 6, 25), &files).unwrap();
    let tile = tiles(&preprocessor, &gif_of(5, 5)).unwrap().remove(0);
    assert_eq!((tile.scale, tile.offset), ([0.25; 3], [-0.25; 3]));
}

#[test]
fn a_setting_that_cannot_be_followed_is_named() {
    let (idefics3, qwen, gemma) = (card(Idefics3, 8, 4), card(Qwen3Vl, 4, 40), card(Gemma3, 6, 25));
    let cases = [
        (gemma, json!({ "do_pan_and_scan": true }), "do_pan_and_scan"),
        (gemma, json!({ "size": { "height": 30, "width": 36 } }), "size.width"),
        (gemma, json!({ "resample": 0 }), "resample"),
        (gemma, json!({ "image_std": [1, 0, 1] }), "image_std"),
        (gemma, json!({ "image_mean": [1, 1] }), "image_mean"),
        (idefics3, json!({ "max_image_size": { "longest_edge": 32 } }), "max_image_size.longest_edge"),
        (idefics3, json!({ "size": { "height": 32, "width": 32 } }), "size"),
        (qwen, json!({ "patch_size": 14 }), "patch_size"),
        (qwen, json!({ "max_pixels": 0 }), "max_pixels"),
    ];
    for (card, config, key) in cases {
        let message = preprocessor(card, &config).unwrap_err().message;
        assert!(message.starts_with(&format!("{key} in preprocessor_config.json is ")), "{message}");
    }
    let refusal = |card, files| ImagePreprocessor::new(&card, &files).unwrap_err().message;
    assert!(refusal(gemma, TextFiles::new()).contains("no preprocessor_config.json"));
    let more_tokens = ImageCard { token_pixels: 4, tile_tokens: 16, ..idefics3 };
    assert!(refusal(more_tokens, text_files("idefics3")).contains("image_seq_len"));
}
