//! BERT and XLM-RoBERTa: encoders of text, with learned positions and a norm after each addition.

use super::llama::LLAMA;
use super::{Family, Result};
use crate::Program;
use crate::config::{ClassifierTensors, Config, HostTensors};
use crate::keys::ConfigKeys;
use crate::layers::EncoderLayer;
use crate::program::{Builder, FeedBase, Scope};

pub(super) const BERT: Family = Family {
    model_type: "bert",
    defaults: r#"{
        "max_position_embeddings": 512, "type_vocab_size": 2, "layer_norm_eps": 1e-12, "hidden_act": "gelu",
        "pad_token_id": 1
    }"#,
    own_keys: &[],
    common_keys,
    renames: &[("bert.", ""), ("LayerNorm.gamma", "LayerNorm.weight"), ("LayerNorm.beta", "LayerNorm.bias")],
    // The heads of pre-training, and buffers that older releases of transformers saved.
    is_ignorable: |_, name| {
        ["cls.", "lm_head.", "pooler.", "embeddings.position_ids", "embeddings.token_type_ids"]
            .iter()
            .any(|start| name.starts_with(start))
    },
    host_tensors: Some(|config| host_tensors(config, None, ["pooler.dense", "classifier"])),
    program,
    ..LLAMA
};

pub(super) const XLM_ROBERTA: Family = Family {
    model_type: "xlm-roberta",
    renames: &[("roberta.", "")],
    host_tensors: Some(|config| {
        let padding_token = config.keys.require("pad_token_id")?;
        host_tensors(config, Some(padding_token), ["classifier.dense", "classifier.out_proj"])
    }),
    ..BERT
};

pub(super) const ROBERTA: Family = Family { model_type: "roberta", ..XLM_ROBERTA };

fn common_keys(keys: ConfigKeys) -> Result<ConfigKeys> {
    if keys.get::<String>("position_embedding_type")?.is_some_and(|kind| kind != "absolute") {
        return Err(keys.unsupported("position_embedding_type", "positions must be absolute"));
    }
    if let Some(key) = ["is_decoder", "add_cross_attention"].into_iter().find(|key| keys.is_set(key)) {
        return Err(keys.unsupported(key, "this family is served only as an encoder"));
    }
    Ok(keys)
}

fn program(config: &Config) -> Result<Program> {
    let layer = EncoderLayer::read(&config.keys, "num_attention_heads", "hidden_act")?;
    let mut p = Builder::new(config.vocab, config.hidden, config.context);
    p.allow_bidirectional(config.context);
    let table = p.vocab_matrix("embeddings.word_embeddings.weight", config.hidden);
    let words = p.embed(table);
    // The host gives each token the sum of the embeddings of its position and its type.
    let placed = p.feed(FeedBase::Added(words), 0, config.hidden);
    let mut state = p.layer_norm(placed, Scope::new("embeddings.LayerNorm"), layer.epsilon);
    p.mark_layer_bound(state);
    for index in 0..config.layer_types.len() {
        let weights = Scope::new(format!("encoder.layer.{index}"));
        let projections =
            ["query", "key", "value"].map(|name| layer.square(weights.scope("attention.self").scope(name)));
        let attended = layer.attention(
            &mut p,
            state,
            projections,
            layer.square(weights.scope("attention.output.dense")),
        );
        let sum = p.add(state, attended);
        state = p.layer_norm(sum, weights.scope("attention.output.LayerNorm"), layer.epsilon);
        let mixed =
            layer.mlp(&mut p, state, weights.scope("intermediate.dense"), weights.scope("output.dense"));
        let sum = p.add(state, mixed);
        state = p.layer_norm(sum, weights.scope("output.LayerNorm"), layer.epsilon);
        p.mark_layer_bound(state);
    }
    p.output(state);
    Ok(p.finish())
}

fn host_tensors(
    config: &Config,
    padding_token: Option<usize>,
    [dense, output]: [&str; 2],
) -> Result<HostTensors> {
    let keys = &config.keys;
    let hidden = config.hidden;
    let table =
        |name: &str, rows: usize| Scope::new("embeddings").scope(name).tensor("weight", &[rows, hidden]);
    let dense = Scope::new(dense);
    let output = Scope::new(output);
    Ok(HostTensors {
        positions: table("position_embeddings", keys.require_size("max_position_embeddings")?),
        token_types: table("token_type_embeddings", keys.require_count("type_vocab_size")?),
        padding_token,
        classifier: ClassifierTensors {
            dense: dense.tensor("weight", &[hidden, hidden]),
            dense_bias: dense.tensor("bias", &[hidden]),
            output: output.tensor("weight", &[1, hidden]),
            output_bias: output.tensor("bias", &[1]),
        },
    })
}
