//! Which GGUF files a name stands for, and which of them are fetched.

use super::*;

const SPLIT: [&str; 3] =
    ["split-Q8_0-00001-of-00003.gguf", "split-Q8_0-00002-of-00003.gguf", "split-Q8_0-00003-of-00003.gguf"];

fn contents(model: &str, name: &str) -> Vec<u8> {
    fs::read(tiny_model_path(model).join(name)).unwrap()
}

/// A repository with a single file, a split set in a subfolder, and files that are no models.
fn machine() -> Machine {
    let mut files: BTreeMap<String, Vec<u8>> =
        SPLIT.iter().map(|name| (format!("Q8_0/{name}"), contents("gguf-split", name))).collect();
    files.insert("tiny-Q4_0.gguf".into(), contents("gguf-qwen2", "qwen2-Q4_0.gguf"));
    for unwanted in
        ["README.md", "config.json", "mmproj-tiny-Q8_0.gguf", "mtp-tiny-Q8_0.gguf", "imatrix.gguf"]
    {
        files.insert(unwanted.into(), unwanted.into());
    }
    Machine { hub: MockHub::serving(files), cache: tempfile::tempdir().unwrap() }
}

fn tagged(tag: &str) -> ModelOptions {
    ModelOptions::new(format!("{MODEL}:{tag}"))
}

fn revision_at(model: &str) -> Result<String, String> {
    let checkpoint = Checkpoint::open(&ModelOptions::new(model)).map_err(|error| error.to_string())?;
    Ok(checkpoint.revision().unwrap().to_owned())
}

#[test]
fn a_tag_picks_one_model_by_the_ways_in_which_publishers_name_them() {
    let models = GgufModels::among([
        "Llama-3.2-1B-Instruct-Q4_K_M.gguf",
        "Llama-3.2-1B-Instruct-Q4_K_S.gguf",
        "Llama-3.2-1B-Instruct-IQ4_NL.gguf",
        "Qwen3-4B-UD-Q4_K_XL.gguf",
        "Qwen3-4B-Q6_K.gguf",
        "Qwen3-4B-UD-Q6_K.gguf",
        "mistral-7b.Q5_K_M.gguf",
        "qwen2.5-7b-q8_0-00002-of-00002.gguf",
        "BF16/model-BF16-00001-of-00009.gguf",
        "mmproj-F16.gguf",
        "a-Q4_0.gguf",
        "b-Q4_0.gguf",
    ]);
    for (tag, stem) in [
        ("q4_k_m", Some("Llama-3.2-1B-Instruct-Q4_K_M")),
        ("Q4_K_XL", Some("Qwen3-4B-UD-Q4_K_XL")),
        ("Q6_K", Some("Qwen3-4B-Q6_K")),
        ("UD-Q6_K", Some("Qwen3-4B-UD-Q6_K")),
        ("Q5_K_M", Some("mistral-7b.Q5_K_M")),
        ("Q8_0", Some("qwen2.5-7b-q8_0")),
        ("BF16", Some("BF16/model-BF16")),
        ("b-Q4_0.gguf", Some("b-Q4_0")),
        ("Q4_0", None),
        ("Q4_K", None),
        ("Q4_NL", None),
        ("F16", None),
        ("", None),
    ] {
        assert_eq!(models.choose(tag).map(|model| model.stem.as_str()), stem, "{tag}");
    }
}

#[test]
fn a_local_model_opens_by_any_of_its_files_or_by_its_folder() {
    let folder = tiny_model_path("gguf-split").to_str().unwrap().to_owned();
    let by_file = SPLIT.map(|name| (format!("{folder}/{name}"), "split-Q8_0"));
    for (model, name) in by_file.into_iter().chain([(format!("{folder}:q8_0"), "gguf-split:q8_0")]) {
        assert_eq!(revision_at(&model), published("gguf-split"));
        assert_eq!(short_name(&model), name);
    }
    assert!(revision_at(&format!("{folder}:Q4_0")).unwrap_err().ends_with("with one of Q8_0"));
    assert!(revision_at(&format!("{folder}/absent.gguf")).unwrap_err().starts_with("there is no file"));

    let store = tempfile::tempdir().unwrap();
    let blob = store.path().join("sha256-0123");
    fs::write(&blob, contents("gguf-qwen2", "qwen2-Q4_0.gguf")).unwrap();
    assert_eq!(revision_at(blob.to_str().unwrap()), published("gguf-qwen2"));
}

#[test]
fn only_the_files_of_the_tag_are_fetched_and_then_the_network_is_left_alone() {
    let machine = machine();
    assert_eq!(machine.fetch_with(&tagged("Q4_0")), published("gguf-qwen2"));
    assert_eq!(machine.hub.state().sent, ["tiny-Q4_0.gguf"]);
    assert_eq!(machine.fetch_with(&tagged("q8_0")), published("gguf-split"));
    assert_eq!(machine.hub.state().sent.len(), 4);

    machine.hub.state().requests = 0;
    assert_eq!(machine.fetch_with(&tagged("Q4_0")), published("gguf-qwen2"));
    assert_eq!(machine.fetch_with(&tagged("Q8_0")), published("gguf-split"));
    assert_eq!(machine.hub.state().requests, 0);

    let part = format!("Q8_0/{}", SPLIT[1]);
    fs::remove_file(machine.blob(&part)).unwrap();
    assert_eq!(machine.fetch_with(&tagged("Q8_0")), published("gguf-split"));
    assert_eq!(machine.hub.state().sent[4..], [part]);
}

#[test]
fn nothing_is_fetched_for_a_model_that_is_refused() {
    let machine = machine();
    let mut foreign = contents("gguf-qwen2", "qwen2-Q4_0.gguf");
    let architecture = foreign.windows(5).position(|bytes| bytes == b"qwen2").unwrap();
    foreign[architecture..][..5].copy_from_slice(b"mamba");
    machine.hub.state().files.insert("tiny-Q6_K.gguf".into(), foreign);
    machine.hub.state().files.remove(&format!("Q8_0/{}", SPLIT[2]));
    let in_int8 = ModelOptions { quantize: Some(baton_quant::Scheme::Int8), ..tagged("Q4_0") };
    for (options, words) in [
        (ModelOptions::new(MODEL), "give acme/tiny:TAG, with one of Q8_0, Q4_0, Q6_K"),
        (tagged("Q2_K"), "has no GGUF model with the tag \"Q2_K\""),
        (tagged("Q6_K"), "general.architecture = \"mamba\""),
        (tagged("Q8_0"), "lacks its part Q8_0/split-Q8_0-00003-of-00003.gguf"),
        (in_int8, "is quantized already"),
    ] {
        let message = machine.fetch_with(&options).unwrap_err();
        assert!(message.contains(words), "{message}");
    }
    assert_eq!(machine.hub.state().weight_bytes, 0);
}
