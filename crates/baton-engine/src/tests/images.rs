//! What is decoded and encoded, when, and within how much memory.

use std::time::Duration;

use Priority::{Batch, Interactive, Standard};

use super::toy_images::*;
use super::*;

/// Any file from this one on has twenty tiles.
const LARGE: u8 = 100;
const TILE_BYTES: usize = TILE_TOKENS * FEATURE_WIDTH * size_of::<f32>();

/// How a run treats images.
#[derive(Clone, Copy, Debug)]
pub(super) struct ImageSetup {
    pub(super) family: ImageFamily,
    pub(super) feature_bytes: usize,
    /// The steps that decoding a file takes.
    pub(super) decoding_steps: usize,
}

const ROOMY: ImageSetup =
    ImageSetup { family: ImageFamily::Idefics3, feature_bytes: 1 << 20, decoding_steps: 1 };

/// A run's images, and all that its engine has said of them.
pub(super) struct RunImages {
    pub(super) setup: ImageSetup,
    /// The decodings that have not ended, each with the steps that it still takes.
    pub(super) decoding: Vec<(DecodeRequest, usize)>,
    /// The files that have been decoded, in order.
    decoded: Vec<u8>,
    encoded_tiles: u64,
    reused_tiles: u64,
    /// The time of the last call's slice, or zero.
    slice: Duration,
}

impl Default for RunImages {
    fn default() -> Self {
        let (decoding, decoded, encoded_tiles, reused_tiles, slice) = Default::default();
        Self { setup: ROOMY, decoding, decoded, encoded_tiles, reused_tiles, slice }
    }
}

impl RunImages {
    pub(super) fn finish_decodings(&mut self, engine: &mut Engine<Toy>) {
        for (decoding, _) in self.decoding.extract_if(.., |(_, steps)| *steps == 0) {
            if decoding.is_wanted() {
                self.decoded.push(decoding.media.bytes[0]);
                engine.finish_decoding(&decoding, decode(&decoding.media));
            }
        }
        self.decoding.iter_mut().for_each(|(_, steps)| *steps -= 1);
    }

    pub(super) fn take_output(&mut self, news: ImageOutput) {
        assert!(news.feature_bytes <= self.setup.feature_bytes + TILE_BYTES, "the features pass their bound");
        self.decoding
            .extend(news.decodings.into_iter().map(|decoding| (decoding, self.setup.decoding_steps)));
        self.encoded_tiles += news.encoded_tiles;
        self.reused_tiles += news.reused_tiles;
        self.slice = news.busy;
    }
}

impl Run {
    pub(super) fn with_images(self, setup: ImageSetup) -> Self {
        let longest_stage = Duration::from_secs(1);
        self.with_image_limits(
            setup,
            ImageLimits { feature_bytes: setup.feature_bytes, pixel_bytes: 60, longest_stage },
        )
    }

    fn with_image_limits(self, setup: ImageSetup, limits: ImageLimits) -> Self {
        let engine = self.engine.with_image_encoder(ToyEncoder::new(setup.family), limits).unwrap();
        Self { engine, images: RunImages { setup, ..RunImages::default() }, ..self }
    }

    /// Whether the pool holds a job's windows together with one of its images.
    pub(super) fn holds_spans_of(&self, job: &Job) -> bool {
        let spans = job.media.iter().flat_map(|media| &media.spans);
        let longest =
            spans.filter(|_| self.images.setup.family.attends_both_ways()).map(MediaSpan::tokens).max();
        let paging = self.engine.paging();
        let length = job.max_length();
        let of_group = |group: &GroupPaging| match group.kind {
            CacheKind::Sliding(_) => (group.most_pages(length) + paging.pages_for(longest.unwrap_or(0)))
                .min(paging.pages_for(length)),
            _ => group.most_pages(length),
        };
        paging.groups().iter().map(of_group).sum::<usize>() <= self.engine.capacity().pages as usize
    }

    fn run_alone(&mut self, job: Job) -> u32 {
        let id = self.add(job);
        self.finish();
        self.check(id);
        self.cached_tokens[&id]
    }

    fn error_of(&self, id: u64) -> &Error {
        let [Report::Failed(error)] = &self.results[&id][&0][..] else { panic!("job {id} has not failed") };
        error
    }

    fn encoder_has_tile(&mut self) -> bool {
        self.engine.image_encoder_mut::<ToyEncoder>().unwrap().has_tile()
    }
}

/// The same job with images in place of some tokens. Each file comes after its count of tokens of text, and is left
/// out if the prompt has no room for it.
pub(super) fn illustrated(job: Job, files: &[(usize, u8)]) -> Job {
    let mut spec = job.into_spec();
    let mut end = 0;
    for &(text, file) in files {
        let mut spans = Vec::new();
        end += text;
        for (rows, columns) in grids(file) {
            spans.push(MediaSpan { start: end as u32, rows, columns });
            end += (rows * columns) as usize;
        }
        let Some(tokens) = spec.prompt.get_mut(spans[0].start as usize..end) else { break };
        tokens.fill(PLACEHOLDER);
        spec.media.push(Media {
            kind: MediaKind::Image,
            digest: MediaDigest::of(&[file]),
            bytes: [file].into(),
            spans,
        });
    }
    checked(spec)
}

pub(super) fn salted(job: Job, salt: &str) -> Job {
    checked(JobSpec { cache_root: PageHash::root("", salt), ..job.into_spec() })
}

/// A prompt of `before` tokens of text, one image and five more tokens.
fn question(before: usize, file: u8, priority: Priority, task: Task) -> Job {
    let tokens: u32 = grids(file).iter().map(|(rows, columns)| rows * columns).sum();
    let prompt = (0..before as u32 + tokens + 5).map(|at| at % toy::VOCAB);
    illustrated(job(prompt, priority, task), &[(before, file)])
}

fn short(before: usize, file: u8) -> Job {
    question(before, file, Standard, generate(1, 2, None))
}

fn engine(setup: ImageSetup) -> Run {
    Run::new(2000, 16, EngineConfig::default()).with_images(setup)
}

#[test]
fn only_what_neither_pages_nor_features_cover_is_decoded_and_encoded() {
    let mut run = engine(ROOMY);
    // Each job, its cached tokens, and how many files and tiles it costs.
    for (job, cached, files, tiles) in [
        (short(3, 1), 0, 1, 3),
        (short(3, 1), 16, 0, 0),
        (short(2, 1), 0, 0, 0),
        (short(3, 5), 0, 1, 3),
        (salted(short(3, 1), "another tenant"), 0, 1, 3),
    ] {
        let before = (run.images.decoded.len(), run.images.encoded_tiles);
        assert_eq!(run.run_alone(job), cached);
        assert_eq!(
            (run.images.decoded.len() - before.0, run.images.encoded_tiles - before.1),
            (files, tiles)
        );
    }
    assert_eq!(run.images.reused_tiles, 3);

    run.engine.forget_pages();
    run.index.clear();
    run.run_alone(short(3, 1));
    assert_eq!(run.images.encoded_tiles, 12);
}

#[test]
fn a_hit_that_ends_inside_an_image_needs_only_the_later_tiles_and_starts_inside_a_span() {
    let mut run = engine(ImageSetup { family: ImageFamily::Gemma3, feature_bytes: 0, ..ROOMY });
    // The tiles lie at 3..9, 9..10 and 10..14, and only the first 12 tokens fill pages.
    let job = || illustrated(job(0..15, Standard, generate(1, 1, None)), &[(3, 1)]);
    run.run_alone(job());
    assert_eq!(run.run_alone(job()), 12);
    let last = run.steps().last().unwrap();
    assert_eq!(
        (last.bidirectional.len(), last.bidirectional[0].clone(), &last.fed[..]),
        (1, 0..2, &[0, 1][..])
    );
    assert_eq!(run.images.encoded_tiles, 4);
}

#[test]
fn choices_and_requests_that_come_together_encode_an_image_once() {
    let mut run = engine(ImageSetup { feature_bytes: TILE_BYTES, ..ROOMY });
    run.add(question(3, LARGE, Standard, generate(4, 3, None)));
    run.add(short(2, LARGE));
    let one_image = 20.0 * run.engine.load().encoder_cost.of_tile(TILE_TOKENS);
    assert!((one_image - 5.4).abs() < 1e-6);
    let backlog = run.engine.load().classes[Standard as usize].prefill_seconds;
    assert!((one_image..one_image + 1.0).contains(&backlog), "{backlog}");
    run.finish_and_check();
    assert_eq!((run.images.decoded, run.images.encoded_tiles), (vec![LARGE], 20));
}

#[test]
fn a_stream_and_a_later_prompt_go_on_beside_a_large_image() {
    let mut run = engine(ROOMY);
    let stream = run.add(job(0..9, Standard, generate(1, 300, None)));
    run.await_result(stream);
    // It shares its first page with the text that comes later.
    let large = run.add(short(6, LARGE));
    let cost = run.engine.load().cost;
    let mut text = None;
    let mut since_token = Duration::ZERO;
    let mut tokens = 0;
    while run.tokens(large) == 0 {
        run.step();
        since_token =
            if run.tokens(stream) > tokens { Duration::ZERO } else { since_token + run.images.slice };
        tokens = run.tokens(stream);
        assert!(since_token.as_secs_f64() <= run.engine.load().step_seconds);
        if text.is_none() && run.images.encoded_tiles == 1 {
            text = Some(run.add(job((0..100).map(|at| at % toy::VOCAB), Standard, generate(1, 1, None))));
        }
        assert!(run.images.encoded_tiles < 4 || run.tokens(text.unwrap()) == 1);
    }
    assert!((run.engine.load().cost.per_step / cost.per_step - 1.0).abs() < 0.2);
    run.finish_and_check();
}

#[test]
fn a_lone_image_has_long_slices_and_full_steps_and_its_engine_sleeps_while_it_is_decoded() {
    let mut run = engine(ImageSetup { decoding_steps: 5, ..ROOMY });
    let id = run.add(short(0, LARGE));
    run.step();
    assert!(run.engine.is_waiting_for_loads());
    let mut longest = Duration::ZERO;
    while run.tokens(id) == 0 {
        run.step();
        longest = longest.max(run.images.slice);
    }
    assert_eq!(longest, Duration::from_millis(225));
    assert_eq!(run.steps().iter().map(|step| step.inputs.len()).collect::<Vec<_>>(), [64, 64, 57, 1]);
    run.finish_and_check();
}

#[test]
fn images_go_by_class_and_arrival_and_none_starves() {
    let mut run = engine(ImageSetup { feature_bytes: 2 * TILE_BYTES, ..ROOMY });
    for (file, priority) in (LARGE..).zip([Batch, Standard, Interactive, Standard, Standard, Standard]) {
        run.add(question(1, file, priority, generate(1, 1, None)));
    }
    let mut order = Vec::new();
    while order.len() < run.jobs.len() {
        run.step();
        order.extend(Vec::from_iter(run.results.keys().copied().filter(|id| !order.contains(id))));
    }
    assert_eq!(order, [2, 1, 3, 0, 4, 5]);
    run.finish_and_check();
    assert_eq!(run.images.encoded_tiles, 6 * 20);
}

#[test]
fn a_cancellation_stops_the_encoder_and_the_decoding() {
    let mut run = engine(ImageSetup { decoding_steps: 20, ..ROOMY });
    run.add(short(1, LARGE));
    while !run.encoder_has_tile() {
        run.step();
    }
    run.add(short(1, LARGE + 1));
    run.step();
    run.engine.cancel(|_| true);
    assert!(run.engine.is_idle() && !run.encoder_has_tile());
    assert!(matches!(&run.images.decoding[..], [(decoding, _)] if !decoding.is_wanted()));
    run.run_alone(short(1, LARGE));
}

#[test]
fn a_broken_image_fails_only_the_jobs_that_have_it() {
    let mut run = engine(ROOMY);
    let with_both = illustrated(job(0..30, Standard, generate(2, 2, None)), &[(1, 0), (1, BROKEN)]);
    let [second, first, sound] = [with_both, short(2, BROKEN), short(1, 0)].map(|job| run.add(job));
    run.finish();
    assert_eq!(run.error_of(first), &Error::invalid("image 1 of the prompt: the image is damaged"));
    assert!(run.error_of(second).message.starts_with("image 2 "));
    run.check(sound);
}

#[test]
fn a_job_that_could_never_run_fails_with_the_cause() {
    let limits = ImageLimits { feature_bytes: 0, pixel_bytes: 0, longest_stage: Duration::from_millis(40) };
    let window = [CacheKind::Sliding(Window { size: 4, sinks: 0 })];
    let gemma = ImageSetup { family: ImageFamily::Gemma3, ..ROOMY };
    for (mut run, cause) in [
        (Run::new(50, 4, EngineConfig::default()).with_image_limits(ROOMY, limits), "--max-image-tokens"),
        (Run::with_groups(&window, 4, 4, EngineConfig::default()).with_images(gemma), "--kv-tokens"),
    ] {
        let refused = run.add(short(9, 0));
        run.run_alone(short(9, 2));
        assert!(run.error_of(refused).message.contains(cause), "{}", run.error_of(refused));
    }
}
