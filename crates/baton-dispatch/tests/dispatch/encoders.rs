//! Requests with images, and the inputs of text encoders.

use std::time::Duration;

use baton_core::{
    EncoderCost, Generation, ImageCard, ImageFamily, Job, JobSpec, Load, Media, MediaDigest, MediaKind,
    MediaSpan, ModelCard, ModelKind, PageHash, Pooling, Priority, Reason, Role, Stopping, Task, TokenId,
};
use baton_dispatch::{Config, Request, WorkerSpec};

use crate::fleet::{Fleet, PAGE, sharing, spec};

const PLACEHOLDER: TokenId = TokenId(1);
/// What a tile of 32 tokens takes on [`encoding`] workers.
const TILE_SECONDS: f64 = 32.0 * (0.01 + 32.0 * 0.001);

fn encoding(spec: WorkerSpec) -> WorkerSpec {
    let encoder_cost = EncoderCost { per_token: 0.01, per_pair: 0.001 };
    WorkerSpec { load: Load { encoder_cost, ..spec.load }, ..spec }
}

/// A prompt of 100 tokens.
fn sized_up(media: Vec<Media>, task: Task, card: ModelCard) -> Request {
    let spec = JobSpec {
        prompt: vec![PLACEHOLDER; 100],
        media,
        cache_root: PageHash::root("", ""),
        adapter: None,
        priority: Priority::Standard,
        task,
    };
    let job = Job::new(spec, &ModelCard { context_length: 200, vocab_size: 2, ..card }).expect("a valid job");
    Request { explain: true, ..Request::new(&job, "r", PAGE) }
}

/// The image's two tiles fill the second to the fifth page.
fn with_image(file: &[u8]) -> Request {
    let spans = [PAGE, 3 * PAGE].map(|start| MediaSpan { start, rows: 4, columns: 8 }).into();
    let image = Media { kind: MediaKind::Image, digest: MediaDigest::of(file), bytes: file.into(), spans };
    let generation = Generation {
        choices: vec![Some(Vec::new())],
        stopping: Stopping { context_limit: 104, ..Stopping::default() },
        ..Generation::default()
    };
    let images =
        ImageCard { family: ImageFamily::Idefics3, token: PLACEHOLDER, token_pixels: 8, tile_tokens: 32 };
    let card = ModelCard { images: Some(images), ..ModelCard::default() };
    sized_up(vec![image], Task::Generate(Box::new(generation)), card)
}

#[test]
fn routing_follows_an_image_and_another_shares_only_the_pages_before_it() {
    let mut fleet = Fleet::new(Config::default());
    let holders = [b"cat", b"dog"].map(|file| fleet.link(encoding(spec()), &with_image(file).pages));
    for (file, holder, cached_tokens) in
        [(b"dog", Some(holders[1]), 96), (b"cat", Some(holders[0]), 96), (b"eel", None, PAGE)]
    {
        fleet.submit(with_image(file));
        let start = fleet.starts.last().unwrap();
        assert!(holder.is_none_or(|holder| start.worker == holder));
        assert_eq!(start.candidates[0].cached_tokens, cached_tokens);
    }
}

#[test]
fn the_first_token_waits_for_the_tiles_that_a_hit_does_not_cover() {
    let request = with_image(b"cat");
    for (cached_pages, tiles) in [(0, 2.0), (2, 2.0), (3, 1.0), (4, 1.0), (5, 0.0)] {
        let first_token = |spec| {
            let mut fleet = Fleet::new(Config::default());
            fleet.link(spec, &request.pages[..cached_pages]);
            fleet.submit(request.clone());
            fleet.starts[0].candidates[0].first_token.as_secs_f64()
        };
        // Each step also reads the weights, for a twentieth of its time.
        let encoding = 0.95 * (first_token(encoding(spec())) - first_token(spec()));
        assert!((encoding - tiles * TILE_SECONDS).abs() < 1e-6, "{encoding} s with {cached_pages} pages");
    }
}

#[test]
fn admission_and_a_workers_room_count_the_encoder() {
    let mut fleet = Fleet::new(Config::default());
    fleet.link(encoding(spec()), &with_image(b"cat").pages);
    let urgent = |file| Request { deadline: Some(Duration::from_secs(1)), ..with_image(file) };
    assert_eq!(fleet.try_submit(urgent(b"dog")).unwrap_err().reason, Reason::Overloaded);
    fleet.submit(urgent(b"cat"));
    // Their tokens alone would leave the worker room for both.
    fleet.submit(with_image(b"dog"));
    fleet.submit(with_image(b"eel"));
    assert_eq!(fleet.starts.len(), 2);
}

#[test]
fn an_encoders_input_has_no_pages_to_hit_promise_fetch_or_hand_off() {
    let input = |is_encoder| {
        let card = ModelCard { kind: ModelKind::Embedder, is_encoder, ..ModelCard::default() };
        sized_up(Vec::new(), Task::Embed(Pooling::Last), card)
    };
    let mut fleet = Fleet::new(Config::default());
    fleet.link(WorkerSpec { role: Role::Prefill, ..sharing() }, &[]);
    fleet.link(WorkerSpec { role: Role::Decode, ..sharing() }, &input(false).pages);
    fleet.submit(input(true));
    let start = &fleet.starts[0];
    assert_eq!((start.peer, start.candidates.len(), fleet.dispatcher.counts().credited), (None, 2, 0));
    assert!(start.candidates.iter().all(|candidate| candidate.cached_tokens == 0 && !candidate.hands_off));
}
