//! Requests with arbitrary values are served or refused as the caller's fault. A panic in their
//! validation would show as INTERNAL, or as a broken stream. Link messages are damaged too.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use baton_proto::link::wire;
use baton_proto::v1::constraint::Kind;
use baton_proto::v1::{self, GenerateRequest};
use futures::future::join_all;
use futures::{StreamExt, TryStreamExt, stream};
use rand::prelude::*;
use tonic::{Code, Status};
use tonic_types::StatusExt;

use crate::support::encoders::{asking, data_url, image, image_at, picture, serving, text};
use crate::support::{FakeWorker, TestRouter, config, garbled, request, until};

const NUMBERS: [u32; 12] = [0, 1, 2, 3, 20, 21, 128, 447, 448, 511, 512, u32::MAX];
const FLOATS: [f32; 10] = [0.0, -0.0, 1e-40, 0.5, 1.0, 2.0, -1.0, f32::MAX, f32::INFINITY, f32::NAN];
const TEXTS: [&str; 16] = [
    "",
    " ",
    "\0",
    "tiny",
    "user",
    "assistant",
    "system",
    "tool",
    "f",
    "é日\u{fffd}\u{fdd0}",
    "<|im_end|>",
    "<think>",
    "{}",
    "[",
    r#"{"type": "object", "enable_thinking": false}"#,
    r#"{"messages": 1e999}"#,
];

/// Leaves most fields unset, so that a request often gets far.
struct Fuzzer(StdRng);

impl Fuzzer {
    fn maybe<T>(&mut self, make: impl FnOnce(&mut Self) -> T) -> Option<T> {
        self.0.random_ratio(1, 7).then(|| make(self))
    }

    fn flag(&mut self) -> bool {
        self.maybe(|_| ()).is_some()
    }

    fn number(&mut self) -> u32 {
        *NUMBERS.choose(&mut self.0).unwrap()
    }

    fn count(&mut self) -> u32 {
        self.maybe(Self::number).unwrap_or(0)
    }

    fn float(&mut self) -> f32 {
        *FLOATS.choose(&mut self.0).unwrap()
    }

    fn text(&mut self) -> String {
        TEXTS.choose(&mut self.0).unwrap().repeat(if self.0.random_ratio(1, 20) { 100 } else { 1 })
    }

    fn name(&mut self) -> String {
        self.maybe(Self::text).unwrap_or_default()
    }

    fn some<T>(&mut self, make: impl Fn(&mut Self) -> T) -> Vec<T> {
        (0..self.0.random_range(1..4)).map(|_| make(self)).collect()
    }

    fn list<T>(&mut self, make: impl Fn(&mut Self) -> T) -> Vec<T> {
        self.maybe(|f| f.some(make)).unwrap_or_default()
    }

    /// A picture, which may be cut off or have a few bytes of its header changed.
    fn file(&mut self) -> Vec<u8> {
        let names = ["tall.png", "formats/turned-6.jpg", "formats/lossy.webp", "formats/animated.gif"];
        let mut file = picture(names.choose(&mut self.0).unwrap());
        for byte in self.list(Self::number) {
            file[self.0.random_range(0..40)] = byte as u8;
        }
        file.truncate(self.maybe(Self::number).map_or(usize::MAX, |length| length as usize));
        file
    }

    /// None of [`TEXTS`] is a URL, so nothing is fetched.
    fn part(&mut self) -> v1::ContentPart {
        match self.0.random_range(0..16) {
            0 => v1::ContentPart::default(),
            1 => image_at(self.text()),
            2 => image_at(format!("data:{},{}", self.name(), self.text())),
            3..6 => image_at(data_url(&self.file())),
            6..11 => image(&self.file()),
            _ => text(
                &["<image>".into(), "<|image_pad|>".into(), self.text()].choose(&mut self.0).unwrap().clone(),
            ),
        }
    }

    fn message(&mut self) -> v1::Message {
        let role = ["user", "assistant", "system", "tool"].choose(&mut self.0).unwrap().to_string();
        v1::Message {
            role: self.maybe(Self::text).unwrap_or(role),
            content: (!self.flag()).then(|| self.text()),
            parts: self.list(Self::part),
            name: self.name(),
            reasoning: self.name(),
            tool_calls: self.list(|f| v1::ToolCall { id: f.name(), name: f.text(), arguments: f.name() }),
            tool_call_id: self.name(),
        }
    }

    fn chat(&mut self) -> v1::ChatOptions {
        v1::ChatOptions {
            tools: self.list(|f| v1::Tool {
                name: f.text(),
                description: f.name(),
                parameters: f.name(),
                strict: f.flag(),
                ..Default::default()
            }),
            tool_choice: self.count() as i32,
            tool_name: self.name(),
            single_tool_call: self.flag(),
            template_variables: self.name(),
            continue_final_message: self.flag(),
            thinking_budget: self.maybe(Self::number),
            truncate_history: self.0.random(),
            allowed_tools: self.maybe(|f| f.list(Self::text)).unwrap_or_default(),
            omit_generation_prompt: self.flag(),
        }
    }

    fn sampling(&mut self) -> v1::Sampling {
        v1::Sampling {
            temperature: self.maybe(Self::float),
            top_k: self.maybe(Self::number),
            top_p: self.maybe(Self::float),
            min_p: self.maybe(Self::float),
            seed: self.maybe(|_| u64::MAX),
            repetition_penalty: self.maybe(Self::float),
            frequency_penalty: self.maybe(Self::float),
            presence_penalty: self.maybe(Self::float),
            lz_penalty: self.maybe(Self::float),
            dry: self.maybe(|f| v1::Dry {
                multiplier: f.float(),
                base: f.maybe(Self::float),
                allowed_length: f.maybe(Self::number),
                sequence_breakers: f.list(Self::text),
            }),
            logit_bias: self.list(|f| (f.number(), f.float())).into_iter().collect(),
            adaptive: self.flag(),
            ignore_model_defaults: self.flag(),
            bad_words: self.list(Self::text),
            allowed_token_ids: self.list(Self::number),
        }
    }

    fn generate(&mut self) -> GenerateRequest {
        let input = self.0.random_range(0..4);
        let kinds = [Kind::JsonSchema, Kind::Regex, Kind::Lark];
        GenerateRequest {
            model: self.maybe(Self::name).unwrap_or_default(),
            prompt: (input == 0).then(|| self.text()),
            prompt_token_ids: if input == 1 { self.some(Self::number) } else { Vec::new() },
            messages: if input > 1 { self.some(Self::message) } else { self.list(Self::message) },
            chat: (input > 2 || self.flag()).then(|| self.chat()),
            sampling: self.0.random::<bool>().then(|| self.sampling()),
            max_tokens: self.maybe(Self::number),
            min_tokens: self.count(),
            stop: self.list(Self::text),
            stop_token_ids: self.list(Self::number),
            ignore_eos: self.flag(),
            stop_on_repetition: self.flag(),
            n: self.maybe(Self::number),
            best_of: self.maybe(|f| f.maybe(Self::number)).flatten(),
            logprobs: self.flag(),
            top_logprobs: self.count(),
            constraint: self
                .maybe(|f| v1::Constraint { kind: kinds.choose(&mut f.0).map(|kind| kind(f.text())) }),
            diffusion: self.maybe(|f| f.maybe(|_| v1::Diffusion::default())).flatten(),
            omit_bos: self.flag(),
            keep_special_tokens: self.flag(),
            priority: self.count() as i32,
            tenant: self.name(),
            cache_salt: self.name(),
            request_id: self.name(),
            resume: self
                .maybe(|f| f.maybe(|f| v1::Resume { resume_token: f.text(), choices: Vec::new() }))
                .flatten(),
            explain: self.flag(),
            truncate_prompt_tokens: self.maybe(Self::number),
            include_stop: self.flag(),
            return_prompt_token_ids: self.flag(),
            lenient_schemas: self.flag(),
            revision: self.revision(),
            processed_logprobs: self.flag(),
        }
    }

    fn revision(&mut self) -> String {
        let revisions = ["one", "two", "one+", "+", "one+ff", "one+é"];
        self.maybe(|f| revisions.choose(&mut f.0).unwrap().to_string()).unwrap_or_default()
    }
}

#[track_caller]
fn is_served<T>(seed: u64, result: Result<T, Status>) -> bool {
    let callers_fault = [Code::InvalidArgument, Code::NotFound, Code::FailedPrecondition];
    result
        .inspect_err(|status| assert!(callers_fault.contains(&status.code()), "seed {seed}: {status:?}"))
        .is_ok()
}

#[tokio::test]
async fn arbitrary_requests_are_served_or_refused_as_the_callers_fault() {
    let worker = FakeWorker::with(|state| (state.card.context_length, state.steps) = (512, Some(0)));
    let router = TestRouter::start(&[&worker]).await;
    let mut client = router.client();
    let mut served = 0;
    for seed in 0..1500 {
        let request = Fuzzer(StdRng::seed_from_u64(seed)).generate();
        let GenerateRequest { model, revision, prompt, messages, chat, omit_bos, .. } = request.clone();
        served += usize::from(is_served(seed, router.open(request).await));
        is_served(
            seed,
            client.tokenize(v1::TokenizeRequest { model, revision, prompt, messages, chat, omit_bos }).await,
        );
    }
    assert!((100..1400).contains(&served), "{served} were served, so few cases came near the edge");

    worker.run_freely();
    for seed in 0..200 {
        let f = &mut Fuzzer(StdRng::seed_from_u64(seed));
        let first_position = f.count();
        let top_logprobs = f.count();
        let raw_logits = f.flag();
        let prompt = f.maybe(Fuzzer::text);
        let prompt_token_ids = f.some(Fuzzer::number);
        let sampling = f.maybe(Fuzzer::sampling);
        let score = v1::ScoreRequest {
            prompt,
            prompt_token_ids,
            first_position,
            top_logprobs,
            raw_logits,
            processed_logprobs: sampling.is_some() || f.flag(),
            sampling,
            ..Default::default()
        };
        is_served(
            seed,
            async { client.score(score).await?.into_inner().try_collect::<Vec<_>>().await }.await,
        );
        is_served(
            seed,
            client.embed(v1::EmbedRequest { inputs: f.some(Fuzzer::text), ..Default::default() }).await,
        );
        let token_ids = f.some(Fuzzer::number);
        let keep_special_tokens = f.flag();
        is_served(
            seed,
            client
                .detokenize(v1::DetokenizeRequest {
                    token_ids,
                    keep_special_tokens,
                    model: f.name(),
                    revision: f.revision(),
                })
                .await,
        );
    }
}

#[tokio::test]
async fn arbitrary_images_are_served_or_refused_as_the_callers_fault() {
    for model in ["idefics3", "qwen3_vl", "gemma3-images"] {
        let (_worker, router) = serving(model).await;
        let mut served = 0;
        for seed in 0..100 {
            let f = &mut Fuzzer(StdRng::seed_from_u64(seed));
            let mut request = asking(f.some(Fuzzer::part));
            request.messages.extend(f.list(Fuzzer::message));
            request.chat = f.maybe(Fuzzer::chat);
            request.truncate_prompt_tokens = f.maybe(Fuzzer::number);
            served += usize::from(is_served(seed, router.open(request).await));
        }
        assert!((20..90).contains(&served), "{model} served {served}, so few cases came near the edge");
    }
}

#[tokio::test]
async fn arbitrary_inputs_of_encoders_are_served_or_refused_as_the_callers_fault() {
    let (_one, embedder) = serving("xlm-roberta").await;
    let (_other, reranker) = serving("bert-reranker").await;
    let mut served = 0;
    for seed in 0..150 {
        let f = &mut Fuzzer(StdRng::seed_from_u64(seed));
        let token_inputs = f.list(|f| v1::TokenIds { token_ids: f.list(Fuzzer::number) });
        let embed = v1::EmbedRequest {
            inputs: if token_inputs.is_empty() { f.some(Fuzzer::text) } else { f.list(Fuzzer::text) },
            token_inputs,
            mean_pooling: f.flag(),
            dimensions: f.maybe(Fuzzer::number),
            truncate_tokens: f.0.random::<bool>().then(|| f.number()),
            ..Default::default()
        };
        let rerank = v1::RerankRequest {
            query: f.text(),
            documents: f.some(Fuzzer::text),
            top_n: f.count(),
            return_documents: f.flag(),
            truncate_tokens: f.0.random::<bool>().then(|| f.number()),
            max_tokens_per_document: f.maybe(Fuzzer::number),
            priority: f.count() as i32,
            revision: f.revision(),
            ..Default::default()
        };
        served += usize::from(is_served(seed, embedder.client().embed(embed).await));
        served += usize::from(is_served(seed, reranker.client().rerank(rerank).await));
    }
    assert!((60..270).contains(&served), "{served} were served, so few cases came near the edge");
}

#[tokio::test]
async fn a_damaged_resume_token_is_refused_or_changes_no_token() {
    let worker = FakeWorker::start();
    let router = TestRouter::start(&[&worker]).await;
    let request = GenerateRequest { sampling: None, ..request(2) };
    let mut whole = router.generate(request.clone()).await;
    let expected = std::mem::take(&mut whole.choices);
    let (again, _) = whole.resumed(&request);
    let token = BASE64.decode(&again.resume.as_ref().unwrap().resume_token).unwrap();
    for (place, bits) in (0..token.len()).flat_map(|place| [(place, 0x01), (place, 0x80), (place, 0x7f)]) {
        let mut token = token.clone();
        let mut again = again.clone();
        token[place] ^= bits;
        again.resume.as_mut().unwrap().resume_token = BASE64.encode(token);
        match router.open(again).await {
            Ok(reader) => assert_eq!(reader.finish().await.choices, expected, "byte {place}"),
            refusal => _ = is_served(place as u64, refusal),
        }
    }
}

#[tokio::test]
async fn garbled_link_messages_fail_calls_but_never_the_router() {
    let run = async |seed| {
        let mut random = StdRng::seed_from_u64(seed);
        let mut messages = 0;
        let garble = move |message: wire::LinkResponse| {
            messages += 1;
            // The hello, or one of the first updates.
            if messages == 1 + seed % 4 { garbled(&message, &mut random) } else { message }
        };
        let damaged = FakeWorker::with(|state| state.garble = Some(Box::new(garble)));
        let sound = FakeWorker::start();
        let router = TestRouter::unlinked(config(&[&damaged, &sound])).await;
        until(async || router.fleet().await.workers.iter().any(|w| w.state() == v1::WorkerState::Ready))
            .await;
        let attempts = (0..6).map(|_| async {
            let reply = router
                .client()
                .complete(GenerateRequest { explain: true, logprobs: true, ..request(4) })
                .await;
            // This is how a panic in the call's own task shows.
            let is_reset = |status: &Status| status.get_details_error_info().is_none();
            assert!(!reply.as_ref().is_err_and(is_reset), "seed {seed}: {reply:?}");
        });
        // A call whose last token was lost waits for its worker to go.
        tokio::time::timeout(Duration::from_millis(200), join_all(attempts)).await.ok();

        drop(damaged);
        let is_left = |w: &v1::WorkerStatus| {
            (w.state() == v1::WorkerState::Ready) == (w.address == sound.address.to_string())
        };
        until(async || router.fleet().await.workers.iter().all(is_left)).await;
        let named = GenerateRequest { model: "tiny".into(), ..request(3) };
        assert_eq!(router.generate(named).await.choices[0].text, "abc", "seed {seed}");
        assert!(!router.serving.is_finished(), "seed {seed}");
        router.shutdown.cancel();
    };
    stream::iter(0..200).for_each_concurrent(4, run).await;
}
