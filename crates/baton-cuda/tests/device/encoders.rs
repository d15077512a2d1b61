//! Encoders of text and of images, and the language models that take features.

use std::fs;

use baton_check::check_slices;
use baton_engine::Executor;
use baton_fixtures::{open_fixture, tiny_model_path};
use baton_model::{Checkpoint, ImageEncoder, ModelOptions};

use crate::families::assert_kernels_are_right;
use crate::{kit, on_emulator, options, start};

#[test]
fn encoders_of_text_match_sentence_transformers() {
    on_emulator(&[], || {
        for (model, ranks) in [("bert", 1), ("bert-reranker", 2)] {
            kit(options(ranks, true)).matches_sentence_transformers(model).unwrap();
        }
    });
}

/// Gemma 3 has bidirectional ranges under a window. Qwen3-VL has rotary positions, and adds features to later layers.
#[test]
fn prompts_with_images_match_transformers() {
    on_emulator(&[], || {
        let one_rank = kit(options(1, true));
        for (model, ranks) in [("gemma3-images", 1), ("qwen3_vl", 2)] {
            kit(options(ranks, true)).matches_transformers_on_images(model, &one_rank).unwrap();
        }
    });
}

#[test]
fn the_kernels_are_right_for_language_models_that_take_features() {
    on_emulator(&[], || {
        for model in ["gemma3-images", "qwen3_vl"] {
            assert_kernels_are_right(&open_fixture(model).unwrap());
        }
    });
}

/// The image encoder of a fixture with random weights, and with these sizes in its `vision_config`.
fn resized_encoder(model: &str, sizes: &[(&str, usize)]) -> ImageEncoder {
    let folder = tempfile::tempdir().unwrap();
    for file in fs::read_dir(tiny_model_path(model)).unwrap().flatten() {
        fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
    }
    let path = folder.path().join("config.json");
    let mut config: serde_json::Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    for &(key, size) in sizes {
        config["vision_config"][key] = size.into();
    }
    fs::write(path, config.to_string()).unwrap();
    let options = ModelOptions { random_weights: true, ..ModelOptions::new(folder.path().to_string_lossy()) };
    Checkpoint::open(&options).unwrap().image_encoder().unwrap().unwrap()
}

#[test]
fn rotated_heads_of_72_are_right() {
    on_emulator(&[], || {
        assert_kernels_are_right(resized_encoder("qwen3_vl", &[("hidden_size", 144)]).checkpoint());
    });
}

#[test]
fn a_tile_that_is_larger_than_the_usual_step_runs_in_slices() {
    on_emulator(&[], || {
        let encoder = resized_encoder("gemma3-images", &[("hidden_size", 128), ("patch_size", 1)]);
        let patches = encoder.checkpoint().program().longest_bidirectional;
        let (_, mut executor) = start(options(1, true), encoder.checkpoint(), patches).unwrap();
        let capacity = executor.capacity();
        assert_eq!((patches, capacity.step_tokens - capacity.slots), (900, 900));
        check_slices(&encoder, &mut executor).unwrap();
    });
}
