//! Which images are decoded, and which tile the encoder works on.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use baton_core::{EncoderCost, Error, Job, Priority, Result, Tile};

use super::cache::FeatureCache;
use super::keys::{ImageKey, TileKey};
use super::prompt::{HeldTiles, PromptImages, PromptTile};
use super::speed::{EncoderSpeed, tile_flops};
use super::{DecodeRequest, ImageLimits, ImageOutput, TileEncoder};
use crate::DeviceError;

/// This many images are decoded ahead whatever their size, so that the encoder need not wait for the next one.
const FEWEST_DECODED: usize = 2;
/// The most images that are decoded ahead.
const MOST_DECODED: usize = 16;

/// A runner that lacks the features of a tile.
pub(crate) struct TileRequest<'a> {
    pub(crate) priority: Priority,
    pub(crate) images: &'a PromptImages,
    pub(crate) held: &'a HeldTiles,
}

impl TileRequest<'_> {
    /// The runner's tiles, from the first one that it lacks.
    fn tiles(&self) -> &[PromptTile] {
        self.images.tiles_from(self.held.first_missing)
    }
}

/// An image whose decoding has been requested.
struct Pixels {
    /// Set once it has been decoded.
    tiles: Option<Vec<Tile>>,
    /// Its [`DecodeRequest`] is wanted for as long as this lives.
    _wanted: Arc<()>,
}

pub(crate) struct TileQueue {
    pub(crate) encoder: Box<dyn TileEncoder>,
    limits: ImageLimits,
    tile_flops: EncoderCost,
    speed: EncoderSpeed,
    cache: FeatureCache,
    pixels: HashMap<ImageKey, Pixels>,
    /// The tile that the next slice works on, if one can run.
    next: Option<TileKey>,
    /// Whether the encoder has that tile already.
    has_begun: bool,
    output: ImageOutput,
}

impl TileQueue {
    pub(crate) fn new(mut encoder: Box<dyn TileEncoder>, limits: ImageLimits) -> Result<Self, DeviceError> {
        Ok(Self {
            speed: EncoderSpeed::measure(encoder.as_mut())?,
            tile_flops: tile_flops(encoder.as_ref()),
            encoder,
            limits,
            cache: FeatureCache::new(limits.feature_bytes),
            pixels: HashMap::new(),
            next: None,
            has_begun: false,
            output: ImageOutput::default(),
        })
    }

    pub(crate) fn cost(&self) -> EncoderCost {
        let EncoderCost { per_token, per_pair } = self.tile_flops;
        let rate = self.speed.seconds_per_flop();
        EncoderCost { per_token: per_token * rate, per_pair: per_pair * rate }
    }

    /// Refuses a job with a tile that cannot be cut into short enough slices.
    pub(crate) fn check(&self, job: &Job) -> Result<()> {
        let spans = job.media.iter().flat_map(|media| &media.spans);
        let Some(tokens) = spans.map(|span| span.tokens()).max() else { return Ok(()) };
        let flops = self.encoder.stage_flops(tokens).into_iter().fold(0.0, f64::max);
        let seconds = flops * self.speed.seconds_per_flop();
        if seconds <= self.limits.longest_stage.as_secs_f64() {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "an image of {tokens} tokens would hold this worker's device for {seconds:.0} s at a time; send a smaller \
             one, or have the operator lower --max-image-tokens or raise --stuck-seconds"
        )))
    }

    /// The encoder's time for those `tiles` that are neither cached nor in `counted`. It adds them to `counted`.
    pub(crate) fn seconds_for(&self, tiles: &[PromptTile], counted: &mut HashSet<TileKey>) -> f64 {
        let lacking = tiles.iter().filter(|tile| !self.cache.has(tile.key) && counted.insert(tile.key));
        lacking.map(|tile| self.cost().of_tile(tile.span.tokens())).sum()
    }

    /// Updates the tiles that a runner holds, given that its next row starts at `position`.
    pub(crate) fn refill(&mut self, held: &mut HeldTiles, images: &PromptImages, position: usize) {
        held.refill(images, position, &mut self.cache);
    }

    /// Decides what to decode and what to encode. `requests` are in the order in which they should be served.
    pub(crate) fn plan(&mut self, requests: &[TileRequest]) {
        self.ask_for_pixels(requests);
        let is_within_bound = self.cache.make_room(0);
        if self.has_begun {
            if requests.iter().any(|request| Some(request.tiles()[0].key) == self.next) {
                return;
            }
            self.encoder.abandon();
            self.has_begun = false;
        }
        self.next = None;
        let Some(first) = requests.first() else { return };
        let tile = &first.tiles()[0];
        if self.pixels[&tile.key.image].tiles.is_none() {
            return;
        }
        let bytes = tile.span.tokens() * self.encoder.feature_width() * size_of::<f32>();
        // A runner that holds no tile may exceed the cache's limit. Otherwise a tile that is larger than the cache
        // would never run.
        if self.cache.make_room(bytes) || (is_within_bound && first.held.is_empty()) {
            self.next = Some(tile.key);
        }
    }

    /// Asks for the first few images that have a tile to encode, and drops the pixels of all others.
    fn ask_for_pixels(&mut self, requests: &[TileRequest]) {
        let token_bytes = 3 * (self.encoder.card().token_pixels as usize).pow(2);
        let mut kept = HashMap::new();
        let mut bytes = 0;
        for (request, tile) in
            requests.iter().flat_map(|request| request.tiles().iter().map(move |tile| (request, tile)))
        {
            let image = tile.key.image;
            if self.cache.touch(tile.key) || kept.contains_key(&image) {
                continue;
            }
            let media = &request.images.media[tile.media];
            bytes += token_bytes * media.spans.iter().map(|span| span.tokens()).sum::<usize>();
            if kept.len() == MOST_DECODED || (kept.len() >= FEWEST_DECODED && bytes > self.limits.pixel_bytes)
            {
                break;
            }
            let pixels = self.pixels.remove(&image).unwrap_or_else(|| {
                let wanted = Arc::new(());
                self.output.decodings.push(DecodeRequest {
                    image,
                    media: media.clone(),
                    priority: request.priority,
                    cache_root: image.cache_root,
                    wanted: Arc::downgrade(&wanted),
                });
                Pixels { tiles: None, _wanted: wanted }
            });
            kept.insert(image, pixels);
        }
        self.pixels = kept;
    }

    /// Keeps the tiles of an image that is still wanted.
    pub(crate) fn take_pixels(&mut self, image: ImageKey, tiles: Vec<Tile>) {
        self.pixels.get_mut(&image).expect("a wanted image has an entry").tiles = Some(tiles);
    }

    pub(crate) fn can_encode(&self) -> bool {
        self.next.is_some()
    }

    /// Runs a slice of about `seconds`.
    pub(crate) fn encode(&mut self, seconds: f64) -> Result<SliceProgress, DeviceError> {
        let tile = self.next.expect("a slice runs only while there is a tile for it");
        if !self.has_begun {
            let tiles = self.pixels[&tile.image].tiles.as_ref().expect("the next tile has been decoded");
            self.encoder.begin(&tiles[tile.index]);
            self.has_begun = true;
        }
        let slice = self.encoder.advance(seconds / self.speed.seconds_per_flop())?;
        self.speed.observe(&slice);
        self.output.busy += slice.took;
        let progress =
            SliceProgress { seconds: slice.took.as_secs_f64(), has_ended: slice.features.is_some() };
        if let Some(features) = slice.features {
            self.cache.insert(tile, features);
            self.output.encoded_tiles += 1;
            self.next = None;
            self.has_begun = false;
        }
        Ok(progress)
    }

    /// Empties the cache of features. No runner may hold a tile.
    pub(crate) fn forget_features(&mut self) {
        self.cache.clear();
    }

    pub(crate) fn take_output(&mut self) -> ImageOutput {
        ImageOutput {
            reused_tiles: std::mem::take(&mut self.cache.reuses),
            feature_bytes: self.cache.bytes,
            ..std::mem::take(&mut self.output)
        }
    }
}

/// The result of one slice.
pub(crate) struct SliceProgress {
    pub(crate) seconds: f64,
    /// Whether it ended its tile.
    pub(crate) has_ended: bool,
}
