//! Fake workers with the tokenizers and processors of the tiny models that embed, rerank and take images.

use std::path::PathBuf;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use baton_core::{EmbeddingCard, ImageCard, ImageFamily, JobSpec, ModelKind, Pooling, TextFiles, TokenId};
use baton_proto::v1;
use baton_proto::v1::content_part::Kind;
use baton_proto::v1::image::Source;
use serde_json::Value;

use super::{FakeWorker, State, TestRouter, request};

fn fixture(path: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "../../tests/fixtures", path].iter().collect()
}

fn json(path: &str) -> Option<Value> {
    Some(serde_json::from_slice(&std::fs::read(fixture(path)).ok()?).unwrap())
}

/// What transformers or sentence-transformers gave for a model's cases.
pub(crate) fn expected(model: &str) -> Vec<Value> {
    serde_json::from_value(json(&format!("expected/{model}.json")).unwrap()).unwrap()
}

impl State {
    /// Takes the card and the text files of a model in `tests/fixtures/models`.
    pub(crate) fn serve(&mut self, model: &str) {
        let names =
            ["tokenizer.json", "tokenizer_config.json", "preprocessor_config.json", "processor_config.json"];
        let file =
            |name: &str| Some((name.into(), std::fs::read(fixture(&format!("models/{model}/{name}"))).ok()?));
        let mut files: TextFiles = names.into_iter().filter_map(file).collect();
        if let Some(template) = json(&format!("models/{model}/chat_template.json")) {
            files.insert("chat_template.jinja".into(), template["chat_template"].as_str().unwrap().into());
        }
        self.files = Some(files);

        let images = |family, token, token_pixels, tile_tokens| {
            Some(ImageCard { family, token: TokenId(token), token_pixels, tile_tokens })
        };
        let embedding = |pooling, normalizes, max_tokens, prefix: &str| {
            Some(EmbeddingCard { pooling, normalizes, max_tokens, prefix: prefix.into(), lowercases: false })
        };
        let card = &mut self.card;
        card.vocab_size = 512;
        match model {
            "idefics3" => card.images = images(ImageFamily::Idefics3, 504, 8, 4),
            "gemma3-images" => card.images = images(ImageFamily::Gemma3, 509, 6, 25),
            "qwen3_vl" => card.images = images(ImageFamily::Qwen3Vl, 508, 4, 40),
            "bert" => card.embedding = embedding(Pooling::Mean, true, 48, ""),
            "xlm-roberta" => card.embedding = embedding(Pooling::First, false, 48, "a question: "),
            "qwen3-embedder" => card.embedding = embedding(Pooling::Last, true, 48, ""),
            _ => card.embedding = embedding(Pooling::First, false, 64, ""),
        }
        if card.embedding.is_some() {
            card.kind = if model.ends_with("reranker") { ModelKind::Reranker } else { ModelKind::Embedder };
            card.is_encoder = model != "qwen3-embedder";
        }
    }
}

/// A worker of that model, and its router.
pub(crate) async fn serving(model: &str) -> (FakeWorker, TestRouter) {
    let worker = FakeWorker::with(|state| state.serve(model));
    let router = TestRouter::start(&[&worker]).await;
    (worker, router)
}

pub(crate) fn ids(job: &JobSpec) -> Vec<u32> {
    job.prompt.iter().map(|token| token.0).collect()
}

pub(crate) fn files(job: &JobSpec) -> Vec<Vec<u8>> {
    job.media.iter().map(|item| item.bytes.to_vec()).collect()
}

/// A file in `tests/fixtures/images`.
pub(crate) fn picture(name: &str) -> Vec<u8> {
    std::fs::read(fixture(&format!("images/{name}"))).unwrap()
}

/// A picture with other data after it, as a phone's motion photo has, and this many bytes in all.
pub(crate) fn padded(bytes: usize) -> Vec<u8> {
    let mut file = picture("formats/lossy.webp");
    file.extend((0..251).collect::<Vec<u8>>().repeat(bytes.div_ceil(251)));
    file.truncate(bytes);
    file
}

pub(crate) fn data_url(file: &[u8]) -> String {
    format!("data:image/png;base64,{}", BASE64_STANDARD.encode(file))
}

pub(crate) fn text(text: &str) -> v1::ContentPart {
    v1::ContentPart { kind: Some(Kind::Text(text.into())) }
}

pub(crate) fn image(file: &[u8]) -> v1::ContentPart {
    v1::ContentPart {
        kind: Some(Kind::Image(v1::Image { source: Some(Source::Data(file.to_vec().into())) })),
    }
}

pub(crate) fn image_at(url: impl Into<String>) -> v1::ContentPart {
    v1::ContentPart { kind: Some(Kind::Image(v1::Image { source: Some(Source::Url(url.into())) })) }
}

pub(crate) fn turn(role: &str, parts: impl Into<Vec<v1::ContentPart>>) -> v1::Message {
    v1::Message { role: role.into(), parts: parts.into(), ..Default::default() }
}

/// A request for 6 tokens in answer to one message of a user's.
pub(crate) fn asking(parts: impl Into<Vec<v1::ContentPart>>) -> v1::GenerateRequest {
    v1::GenerateRequest { prompt: None, messages: vec![turn("user", parts)], ..request(6) }
}
