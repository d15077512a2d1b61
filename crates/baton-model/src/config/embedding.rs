//! Whether a model embeds or reranks, and how: from config.json, and from the files of sentence-transformers.

use std::path::Path;

use baton_core::{EmbeddingCard, ModelKind, Pooling};
use baton_hub::stays_inside;
use serde::Deserialize;
use serde_json::Value;

use super::Config;
use crate::keys::ConfigKeys;
use crate::{ModelError, files};

/// Each way of pooling: its name in newer files, its flag in older files, and Baton's equivalent if there is one.
const POOLINGS: [(&str, &str, Option<Pooling>); 6] = [
    ("cls", "pooling_mode_cls_token", Some(Pooling::First)),
    ("mean", "pooling_mode_mean_tokens", Some(Pooling::Mean)),
    ("lasttoken", "pooling_mode_lasttoken", Some(Pooling::Last)),
    ("max", "pooling_mode_max_tokens", None),
    ("mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens", None),
    ("weightedmean", "pooling_mode_weightedmean_tokens", None),
];

/// An entry of modules.json.
#[derive(Deserialize)]
struct Module {
    path: String,
    /// The Python class, with its package.
    #[serde(rename = "type")]
    class: String,
}

/// Reads a folder's JSON files, and collects their texts, which the model's revision digests.
struct Reader<'a> {
    folder: &'a Path,
    texts: String,
}

impl Reader<'_> {
    /// A file that is not there has no keys.
    fn keys(&mut self, name: &str) -> Result<ConfigKeys, ModelError> {
        let path = self.folder.join(name);
        let text = files::read_optional_text(&path)?.unwrap_or_else(|| "{}".to_owned());
        self.texts.push_str(&text);
        ConfigKeys::parse(&path, &text)
    }
}

impl Config {
    /// Decides from config.json whether an encoder embeds or reranks, and what its context is. Unless other files say
    /// otherwise, it embeds by the normalized mean.
    pub(super) fn set_up_encoder(&mut self) -> Result<(), ModelError> {
        let host_tensors = self.family.host_tensors.expect("it is an encoder");
        let unused_positions = host_tensors(self)?.padding_token.map_or(0, |token| token.saturating_add(1));
        if unused_positions >= self.context {
            return Err(self.keys.invalid("pad_token_id", "it must leave some of max_position_embeddings"));
        }
        self.context -= unused_positions;

        let classes: Vec<String> = self.keys.get("architectures")?.unwrap_or_default();
        if !classes.iter().any(|class| class.ends_with("ForSequenceClassification")) {
            self.kind = ModelKind::Embedder;
            self.embedding = Some(EmbeddingCard {
                pooling: Pooling::Mean,
                normalizes: true,
                max_tokens: self.context as u32,
                prefix: String::new(),
                lowercases: false,
            });
            return Ok(());
        }
        let labels = self.keys.nested("id2label")?.names().count();
        if self.keys.get::<usize>("num_labels")?.unwrap_or(labels) != 1 {
            let key = self.keys.first_set(["num_labels", "id2label"]);
            return Err(self.keys.unsupported(key, "a cross-encoder must give one score"));
        }
        self.kind = ModelKind::Reranker;
        Ok(())
    }

    /// Applies the files of sentence-transformers, if `folder` has them, and returns their texts.
    pub(crate) fn read_sentence_files(&mut self, folder: &Path) -> Result<Option<String>, ModelError> {
        let path = folder.join(files::MODULES);
        let Some(texts) = files::read_optional_text(&path)? else { return Ok(None) };
        let modules: Vec<Module> = files::parse_json(&path, &texts)?;
        let mut reader = Reader { folder, texts };
        let input = reader.keys(files::SENTENCE_INPUT)?;
        let model = reader.keys(files::SENTENCE_MODEL)?;
        let max_tokens =
            input.size("max_seq_length")?.map_or(self.context, |length| length.min(self.context));
        if self.is_encoder() {
            self.context = max_tokens;
        }
        if self.kind == ModelKind::Reranker {
            if let Some(activation) = model.get::<Value>("activation_fn")? {
                self.keys = self
                    .keys
                    .clone()
                    .with("sentence_transformers", serde_json::json!({"activation_fn": activation}));
            }
            return Ok(Some(reader.texts));
        }

        let classes: Vec<&str> =
            modules.iter().filter_map(|module| module.class.rsplit('.').next()).collect();
        let normalizes = match classes[..] {
            ["Transformer", "Pooling"] => false,
            ["Transformer", "Pooling", "Normalize"] => true,
            // A decoder with no pooling, such as one that reranks by its logits, is served as an ordinary language
            // model.
            _ if !self.is_encoder() && !classes.contains(&"Pooling") => return Ok(None),
            _ => {
                return Err(ModelError::Unsupported(format!(
                    "{} lists the modules {classes:?}, but Baton runs only a Transformer, a Pooling and maybe a Normalize",
                    path.display()
                )));
            }
        };
        let pooling_file = format!("{}/{}", modules[1].path, files::CONFIG);
        if !stays_inside(&pooling_file) || !files::is_listed(&folder.join(&pooling_file)) {
            let problem =
                format!("names {pooling_file}, which its folder lacks; download the whole model again");
            return Err(ModelError::file(&path, problem));
        }
        let pooling_keys = reader.keys(&pooling_file)?;
        let prefix = default_prompt(&model)?;
        if !prefix.is_empty() && pooling_keys.get("include_prompt")? == Some(false) {
            return Err(
                pooling_keys.unsupported("include_prompt", "the default prompt must be pooled with the text")
            );
        }
        self.embedding = Some(EmbeddingCard {
            pooling: read_pooling(&pooling_keys)?,
            normalizes,
            max_tokens: max_tokens as u32,
            prefix,
            lowercases: input.flag("do_lower_case")?,
        });
        Ok(Some(reader.texts))
    }

    /// Whether a cross-encoder's score goes through a sigmoid, as it does in sentence-transformers by default.
    pub(crate) fn has_sigmoid(&self) -> Result<bool, ModelError> {
        let newer = self.keys.nested("sentence_transformers")?;
        let (keys, key) = match newer.is_set("activation_fn") {
            true => (&newer, "activation_fn"),
            false => (&self.keys, "sbert_ce_default_activation_function"),
        };
        match keys.get::<String>(key)?.as_deref().and_then(|class| class.rsplit('.').next()) {
            None | Some("Sigmoid") => Ok(true),
            Some("Identity") => Ok(false),
            Some(_) => Err(keys.unsupported(key, "it must be Sigmoid or Identity")),
        }
    }
}

fn default_prompt(keys: &ConfigKeys) -> Result<String, ModelError> {
    let Some(name) = keys.get::<String>("default_prompt_name")? else { return Ok(String::new()) };
    keys.nested("prompts")?.require(&name)
}

fn read_pooling(keys: &ConfigKeys) -> Result<Pooling, ModelError> {
    const NAMED: &str = "pooling_mode";
    let names: Vec<String> = match keys.get::<Value>(NAMED)? {
        None => Vec::new(),
        Some(Value::String(name)) => vec![name],
        Some(_) => keys.require(NAMED)?,
    };
    let is_chosen = |name: &str, flag: &str| names.iter().any(|chosen| chosen == name) || keys.is_set(flag);
    let chosen: Vec<_> = POOLINGS.into_iter().filter(|(name, flag, _)| is_chosen(name, flag)).collect();
    match chosen[..] {
        [(_, _, Some(pooling))] => Ok(pooling),
        _ => {
            let key =
                chosen.last().map(|&(_, flag, _)| flag).filter(|flag| keys.is_set(flag)).unwrap_or(NAMED);
            Err(keys
                .unsupported(key, "pooling must be just one of the class token, the mean and the last token"))
        }
    }
}
