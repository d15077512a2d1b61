//! Which objects a bucket's URL stands for, and which of them are fetched.

use baton_hub::testing::MockBucket;

use super::*;

/// A bucket, and a machine with an empty cache.
struct BucketMachine {
    bucket: MockBucket,
    cache: TempDir,
}

impl BucketMachine {
    /// Each fixture lies under `s3://b/NAME`, beside a file that is never needed.
    fn with_models(models: &[&str]) -> Self {
        let machine = Self { bucket: MockBucket::default(), cache: tempfile::tempdir().unwrap() };
        for model in models {
            machine.upload(&tiny_model_path(model), model);
            machine.bucket.put(&format!("{model}/optimizer.pt"), "unwanted");
        }
        machine
    }

    fn upload(&self, folder: &Path, prefix: &str) {
        for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
            self.bucket
                .put(&format!("{prefix}/{}", entry.file_name().display()), fs::read(entry.path()).unwrap());
        }
    }

    fn locate(&self, options: &ModelOptions) -> Result<Location, String> {
        locate(options, &self.bucket.settings(self.cache.path())).map_err(|error| error.to_string())
    }

    fn revision(&self, options: &ModelOptions) -> Result<String, String> {
        Ok(Checkpoint::read(&self.locate(options)?, options).unwrap().revision().unwrap().to_owned())
    }
}

#[test]
fn a_model_in_a_bucket_has_the_revision_of_its_folder_and_the_name_of_its_last_segment() {
    let machine = BucketMachine::with_models(&["llama3", "gguf-qwen2", "gguf-split"]);
    for (url, fixture, name) in [
        ("s3://b/llama3", "llama3", "llama3"),
        ("gs://b/llama3/", "llama3", "llama3"),
        ("az://b/gguf-qwen2/qwen2-Q4_0.gguf", "gguf-qwen2", "qwen2-Q4_0"),
        ("s3://b/gguf-split/split-Q8_0-00002-of-00003.gguf", "gguf-split", "split-Q8_0"),
        ("s3://b/gguf-split", "gguf-split", "gguf-split"),
    ] {
        assert_eq!(machine.revision(&ModelOptions::new(url)), published(fixture), "{url}");
        assert_eq!(short_name(url), name);
    }
}

#[test]
fn only_needed_objects_are_fetched_and_random_weights_need_no_weights() {
    let machine = BucketMachine::with_models(&["mistral"]);
    machine.bucket.put("other.json", fs::read(tiny_model_path("mistral").join(files::CONFIG)).unwrap());
    for (url, random_weights) in [
        ("s3://b/mistral", true),
        ("s3://b/mistral/config.json", true),
        ("s3://b/other.json", true),
        ("s3://b/mistral", false),
    ] {
        let options = ModelOptions { random_weights, ..ModelOptions::new(url) };
        let Ok(Location::Config(config)) = machine.locate(&options) else { panic!("{url}") };
        assert_eq!(config.with_file_name(files::WEIGHTS).exists(), !random_weights, "{url}");
        assert!(!config.with_file_name("optimizer.pt").exists());
        machine.revision(&options).unwrap();
    }
}

#[test]
fn a_url_that_holds_no_one_model_is_explained() {
    let machine = BucketMachine::with_models(&["llama3", "gguf-qwen2", "gguf-split"]);
    machine.upload(&crate::fixtures::path("adapters/lora-llama"), "lora");
    machine.bucket.delete("llama3/model-00002-of-00003.safetensors");
    for (url, words) in [
        ("s3://b", "has several GGUF models; give the URL of one of gguf-qwen2/qwen2-Q4_0.gguf, gguf-split/"),
        ("s3://b/llama3", "s3://b/llama3 has no model-00002-of-00003.safetensors"),
        ("s3://b/llama3/config.json", "there are no objects under"),
        ("s3://b/absent.gguf", "there is no object s3://b/absent.gguf"),
        ("s3://b/lora", "is a LoRA adapter"),
    ] {
        let message = machine.locate(&ModelOptions::new(url)).unwrap_err();
        assert!(message.contains(words), "{message}");
    }
    let at_revision = ModelOptions { revision: Some("v1".to_owned()), ..ModelOptions::new("s3://b/llama3") };
    assert!(machine.locate(&at_revision).unwrap_err().contains("is in a bucket, so it has no revision"));
}

#[test]
fn an_adapter_is_fetched_again_once_it_has_been_overwritten() {
    let machine = BucketMachine::with_models(&[]);
    let source = Source::parse("s3://b/lora").unwrap();
    for fixture in ["adapters/lora-llama", "adapters/lora-phi3"].map(crate::fixtures::path) {
        machine.upload(&fixture, "lora");
        let (folder, pinned) =
            locate_adapter(&source, &machine.bucket.settings(machine.cache.path())).unwrap();
        assert_eq!(pinned, source);
        let weights = |folder: &Path| fs::read(folder.join(files::ADAPTER_WEIGHTS)).unwrap();
        assert!(weights(&folder) == weights(&fixture));
    }
}
