//! `baton-check` compares the results of whole models with llama.cpp's.

mod blocks;
mod refusals;
mod text;

use std::collections::BTreeSet;
use std::fs;

use baton_quant::{BlockType, Encoding, Scheme};

use super::*;
use crate::Checkpoint;
use crate::checkpoint::tests::{Variant, revision};
use crate::fixtures::{open_fixture, tiny_model_path};
use crate::program::Matrix;

/// The first file of a tiny model.
fn file_of(model: &str) -> PathBuf {
    fs::read_dir(tiny_model_path(model)).unwrap().map(|entry| entry.unwrap().path()).min().unwrap()
}

fn header_at(path: PathBuf) -> Header {
    read_header(&WeightFile::open(path).unwrap()).unwrap()
}

#[test]
fn matrices_keep_the_encodings_of_their_file_also_with_random_weights() {
    use BlockType::*;
    for (model, types) in [
        ("gguf-llama", &[Q4_K, Q5_0, Q6_K][..]),
        ("gguf-qwen3", &[Q5_K, Q5_1, Q6_K, Q8_0]),
        ("gguf-gpt-oss", &[MXFP4, Q8_0]),
        ("gguf-smollm3", &[]),
    ] {
        let wanted: BTreeSet<_> = types.iter().map(|kind| kind.encoding()).collect();
        for random_weights in [false, true] {
            let options =
                ModelOptions { random_weights, ..ModelOptions::new(file_of(model).to_string_lossy()) };
            let checkpoint = Checkpoint::open(&options).unwrap();
            let found = checkpoint.program().matrices.iter().filter_map(|matrix| matrix.encoding);
            assert_eq!(found.collect::<BTreeSet<_>>(), wanted, "{model}");
        }
    }
}

#[test]
fn the_revision_follows_the_contents_and_not_the_place() {
    let copy = || Variant::of("gguf-qwen2");
    let original = open_fixture("gguf-qwen2").revision().unwrap().to_owned();
    assert_eq!(revision(&copy().options()), original);
    let changed = copy().with_bytes("qwen2-Q4_0.gguf", |bytes| *bytes.last_mut().unwrap() ^= 1);
    assert_ne!(revision(&changed.options()), original);
}

#[test]
fn only_a_file_that_is_not_quantized_can_be_quantized_as_it_loads() {
    let (floats, blocks) = (Variant::of("gguf-smollm3"), Variant::of("gguf-qwen2"));
    let in_int8 = |variant: &Variant| ModelOptions { quantize: Some(Scheme::Int8), ..variant.options() };
    let checkpoint = Checkpoint::open(&in_int8(&floats)).unwrap();
    assert!(
        checkpoint.program().matrices.iter().all(|matrix| matrix.encoding == Some(Scheme::Int8.encoding()))
    );
    assert_ne!(checkpoint.revision().unwrap(), revision(&floats.options()));
    assert!(Checkpoint::open(&in_int8(&blocks)).err().unwrap().to_string().contains("is quantized already"));
}

#[test]
fn gpt_oss_turns_as_it_was_trained_though_older_files_do_not_say_how() {
    let mut header = header_at(file_of("gguf-gpt-oss"));
    header.metadata.remove("gpt-oss.rope.scaling.yarn_truncate").unwrap();
    let program = ModelHeaders::new(vec![header]).unwrap().config(None).unwrap().program().unwrap();
    assert_eq!(program.rotations, open_fixture("gpt_oss").program().rotations);
}

#[test]
fn deepseek_v3_chooses_among_groups_though_older_files_do_not_say_so() {
    for (experts, groups) in [(256, [8, 4]), (384, [1, 1])] {
        let mut header = header_at(file_of("gguf-deepseek2"));
        header.metadata.retain(|key, _| !key.contains("expert_group"));
        header.metadata.insert("deepseek2.block_count".into(), 61.into());
        header.metadata.insert("deepseek2.expert_count".into(), experts.into());
        let model_headers = ModelHeaders::new(vec![header]).unwrap();
        let keys = config::model_keys(
            &model_headers.metadata,
            model_headers.architecture,
            &model_headers.tensors,
            None,
        )
        .unwrap();
        assert_eq!([&keys["n_group"], &keys["topk_group"]], groups);
    }
}

#[test]
fn a_matrix_whose_columns_the_converter_reordered_stays_packed() {
    let checkpoint = open_fixture("gguf-qwen35");
    let is_reordered = |matrix: &&Matrix| matrix.encoding.is_some_and(|encoding| encoding.reordered);
    let reordered: Vec<&Matrix> = checkpoint.program().matrices.iter().filter(is_reordered).collect();
    let [matrix] = reordered[..] else { panic!("{reordered:?}") };
    assert_eq!(matrix.parts[0].name, "layers.0.linear_attn.out_proj.weight");
    assert_eq!(matrix.encoding, Some(Encoding { reordered: true, ..BlockType::Q4_K.encoding() }));
}

#[test]
fn sampling_settings_become_the_defaults() {
    let mut header = header_at(file_of("gguf-qwen2"));
    header.metadata.insert("general.sampling.temp".into(), 0.5.into());
    header.metadata.insert("general.sampling.top_k".into(), 20.into());
    let keys = config::sampling_keys(&ConfigKeys::new(&header.path, header.metadata)).unwrap();
    let defaults = generation::defaults(&ConfigKeys::new(&header.path, keys)).unwrap();
    assert_eq!((defaults.temperature, defaults.top_k, defaults.top_p), (Some(0.5), Some(20), None));
}
