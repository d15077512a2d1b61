//! Models in which one token gives NaN, which shows whether a device reads values that it should not.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use baton_core::TokenId;
use baton_model::{Checkpoint, Window};
use baton_quant::KvEncoding;
use candle_core::Device::Cpu;
use candle_core::{DType, Tensor};
use serde_json::Value;

use crate::{CONFIG, Outcome, open_with_cache, tiny_model_path};

/// The token that gives NaN in a [`poisoned`] model. It is the last of the tiny models' vocabulary.
pub const POISON: TokenId = TokenId(511);

/// An untied copy of a tiny model in which the token [`POISON`] gives NaN, and so does every token that attends to it.
/// `alter_head` may change the values of the output head.
///
/// Baton refuses weights that are not finite, so the NaN comes from an overflow: the first norm has a huge weight in
/// column 0, and only that token's embedding uses that column.
pub fn poisoned(
    name: &str,
    window: Option<Window>,
    kv_encoding: KvEncoding,
    alter_head: impl FnOnce(&mut [f32]),
) -> Outcome<Checkpoint> {
    const EMBEDDING: &str = "model.embed_tokens.weight";
    const HEAD: &str = "lm_head.weight";
    const FIRST_NORM: &str = "model.layers.0.input_layernorm.weight";

    let source = tiny_model_path(name);
    let mut tensors = read_tensors(&source)?;
    let head = altered(tensors.get(HEAD).unwrap_or(&tensors[EMBEDDING]), alter_head)?;
    let hidden = head.dim(1)?;
    let embedding = altered(&tensors[EMBEDDING], |values| {
        for (token, row) in values.chunks_mut(hidden).enumerate() {
            row[0] = if token == POISON.index() { 100.0 } else { 0.0 };
        }
    })?;
    let first_norm = altered(&tensors[FIRST_NORM], |weights| weights[0] = 3e38)?;
    for (name, tensor) in [(HEAD, head), (EMBEDDING, embedding), (FIRST_NORM, first_norm)] {
        tensors.insert(name.to_owned(), tensor);
    }

    // The checkpoint keeps its weights open, so the folder may go.
    let folder = tempfile::tempdir()?;
    candle_core::safetensors::save(&tensors, folder.path().join("model.safetensors"))?;
    fs::copy(source.join("tokenizer.json"), folder.path().join("tokenizer.json"))?;
    let mut config: Value = serde_json::from_slice(&fs::read(source.join(CONFIG))?)?;
    config["tie_word_embeddings"] = false.into();
    fs::write(folder.path().join(CONFIG), config.to_string())?;
    open_with_cache(folder.path(), window, kv_encoding)
}

fn read_tensors(folder: &Path) -> Outcome<HashMap<String, Tensor>> {
    let mut tensors = HashMap::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "safetensors") {
            tensors.extend(candle_core::safetensors::load(path, &Cpu)?);
        }
    }
    Ok(tensors)
}

/// An f32 copy of `tensor`, after `alter` has changed its values.
fn altered(tensor: &Tensor, alter: impl FnOnce(&mut [f32])) -> Outcome<Tensor> {
    let mut values = tensor.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?;
    alter(&mut values);
    Ok(Tensor::from_vec(values, tensor.shape(), &Cpu)?)
}
