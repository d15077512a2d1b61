mod bucket;
mod gguf;

use std::collections::BTreeMap;
use std::fs;

use baton_hub::testing::{COMMIT, MODEL, MockHub, TAG};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::gguf_names::GgufModels;
use super::*;
use crate::Checkpoint;
use crate::fixtures::{open_fixture, tiny_model_path};

/// A machine with an empty cache, and a hub with a tiny model for it.
struct Machine {
    hub: MockHub,
    cache: TempDir,
}

impl Machine {
    fn with_hub(model: &str) -> Self {
        Self::publishing(&tiny_model_path(model))
    }

    fn publishing(folder: &Path) -> Self {
        let mut published = BTreeMap::new();
        for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
            published.insert(entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap());
        }
        for unwanted in ["README.md", "consolidated.safetensors", "onnx/model.onnx", "pytorch_model.bin"] {
            published.insert(unwanted.to_owned(), unwanted.into());
        }
        Self { hub: MockHub::serving(published), cache: tempfile::tempdir().unwrap() }
    }

    /// Fetches the model, and returns its revision as read from the cache.
    fn fetch_with(&self, options: &ModelOptions) -> Result<String, String> {
        let settings = self.hub.settings(self.cache.path());
        let location = locate(options, &settings).map_err(|error| error.to_string())?;
        Ok(Checkpoint::read(&location, options).unwrap().revision().unwrap().to_owned())
    }

    fn fetch(&self) -> Result<String, String> {
        self.fetch_with(&ModelOptions::new(MODEL))
    }

    fn link(&self, name: &str) -> PathBuf {
        self.cache.path().join("models--acme--tiny/snapshots").join(COMMIT).join(name)
    }

    fn blob(&self, name: &str) -> PathBuf {
        self.link(name).canonicalize().unwrap()
    }
}

fn published(model: &str) -> Result<String, String> {
    Ok(open_fixture(model).revision().unwrap().to_owned())
}

#[test]
fn only_needed_files_are_fetched_and_then_the_network_is_left_alone() {
    let machine = Machine::with_hub("llama3");
    assert_eq!(machine.fetch(), published("llama3"));
    assert_eq!(machine.hub.state().sent.len(), fs::read_dir(tiny_model_path("llama3")).unwrap().count());
    machine.hub.state().requests = 0;
    assert_eq!(machine.fetch(), published("llama3"));
    let by_commit = ModelOptions { revision: Some(COMMIT.to_owned()), ..ModelOptions::new(MODEL) };
    assert_eq!(machine.fetch_with(&by_commit), published("llama3"));
    assert_eq!(machine.hub.state().requests, 0);
}

#[test]
fn a_cache_that_lacks_an_optional_file_gets_it() {
    let machine = Machine::with_hub("llama3");
    machine.fetch().unwrap();
    fs::remove_file(machine.link(files::TOKENIZER_CONFIG)).unwrap();
    assert_eq!(machine.fetch(), published("llama3"));
}

#[test]
fn a_tiktoken_model_is_fetched_only_where_there_is_no_tokenizer_json() {
    let contents = |name: &str| fs::read(crate::fixtures::path("tiktoken").join(name)).unwrap();
    let with_both = || {
        let machine = Machine::with_hub("kimi_k2");
        machine.hub.state().files.insert(files::TIKTOKEN.to_owned(), contents(files::TIKTOKEN));
        machine
    };
    let machine = with_both();
    assert_eq!(machine.fetch(), published("kimi_k2"));
    assert!(!machine.link(files::TIKTOKEN).exists());

    // Its tokenizer_config.json is still that of another kind of tokenizer.
    let machine = with_both();
    machine.hub.state().files.remove(files::TOKENIZER);
    assert!(machine.fetch().unwrap_err().contains("tokenizer_class = \"PreTrainedTokenizerFast\""));
    assert_eq!(machine.hub.state().weight_bytes, 0);

    let machine = with_both();
    machine.hub.state().files.remove(files::TOKENIZER);
    machine.hub.state().files.insert(files::TOKENIZER_CONFIG.to_owned(), contents(files::TOKENIZER_CONFIG));
    let revision = machine.fetch().unwrap();
    machine.hub.state().requests = 0;
    assert_eq!(machine.fetch(), Ok(revision));
    assert_eq!(machine.hub.state().requests, 0);
}

#[test]
fn a_folder_has_no_revision() {
    let folder = ModelOptions { revision: Some("v1".to_owned()), ..ModelOptions::new(".") };
    let error = Checkpoint::open(&folder).err().unwrap();
    assert!(error.to_string().ends_with("give a revision only with a hub id"));
}

#[test]
fn a_file_lost_from_the_cache_is_fetched_again() {
    let machine = Machine::with_hub("llama3");
    machine.fetch().unwrap();
    for name in [files::GENERATION_CONFIG, "model-00002-of-00003.safetensors"] {
        fs::remove_file(machine.blob(name)).unwrap();
        machine.hub.state().sent.clear();
        assert_eq!(machine.fetch(), published("llama3"));
        assert_eq!(machine.hub.state().sent, [name]);
    }
    // The error for a damaged file says to delete it, which removes only the link to its blob.
    let shard = "model-00001-of-00003.safetensors";
    fs::write(machine.blob(shard), "damaged").unwrap();
    fs::remove_file(machine.link(shard)).unwrap();
    assert_eq!(machine.fetch(), published("llama3"));
}

#[test]
fn weights_are_not_fetched_for_a_model_that_is_refused_or_random() {
    for (key, value, words) in [
        ("model_type", json!("gpt2"), "model_type = \"gpt2\""),
        ("num_hidden_layers", json!(3), "has no tensor model.layers.2."),
        ("intermediate_size", json!(256), "with the shape [128, 128]"),
    ] {
        let machine = Machine::with_hub("llama3");
        let mut config: Value = serde_json::from_slice(&machine.hub.state().files[files::CONFIG]).unwrap();
        config[key] = value;
        machine.hub.state().files.insert(files::CONFIG.to_owned(), config.to_string().into());
        assert!(machine.fetch().unwrap_err().contains(words), "{key}");
        assert_eq!(machine.hub.state().weight_bytes, 0);
    }

    let machine = Machine::with_hub("mistral");
    machine.fetch_with(&ModelOptions { random_weights: true, ..ModelOptions::new(MODEL) }).unwrap();
    assert_eq!(machine.hub.state().weight_bytes, 0);
    machine.hub.state().files.remove(files::WEIGHTS);
    assert!(machine.fetch().unwrap_err().contains("acme/tiny has no model.safetensors"));
}

#[test]
fn an_adapter_on_the_hub_is_fetched_once_and_named_by_its_commit() {
    let machine = Machine::publishing(&crate::fixtures::path("adapters/lora-llama"));
    let settings = machine.hub.settings(machine.cache.path());
    assert!(machine.fetch().unwrap_err().contains("acme/tiny is a LoRA adapter"));

    let tagged = Source::parse(&format!("{MODEL}@{TAG}")).unwrap();
    let (folder, pinned) = locate_adapter(&tagged, &settings).unwrap();
    assert_eq!(pinned.to_string(), format!("{MODEL}@{COMMIT}"));
    assert_eq!(tagged.at_newest_commit_on(&settings).unwrap(), pinned);
    let mut sent = machine.hub.state().sent.clone();
    sent.sort();
    assert_eq!(sent, [files::ADAPTER_CONFIG, files::ADAPTER_WEIGHTS]);

    machine.hub.state().requests = 0;
    assert_eq!(locate_adapter(&pinned, &settings).unwrap(), (folder, pinned));
    assert_eq!(machine.hub.state().requests, 0);
}

#[test]
fn a_source_prints_as_it_is_parsed_but_with_its_path_resolved() {
    let folder = tiny_model_path("llama").canonicalize().unwrap().display().to_string();
    for text in [
        "s3://b/run:1@2",
        "acme/tiny",
        "acme/tiny@v1",
        "acme/tiny:Q4_K_M@v1",
        &folder,
        &format!("{folder}:Q8_0"),
    ] {
        assert_eq!(Source::parse(text).unwrap().to_string(), text);
    }
    assert_eq!(Source::parse(&format!("{folder}/../llama/")).unwrap().to_string(), folder);
    for text in ["", "/no/such/folder", "../acme/tiny", "acme/tiny@../v1", "s3://b/../c"] {
        assert!(Source::parse(text).is_err(), "{text}");
    }
}
