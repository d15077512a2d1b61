//! What `/metrics` shows of images.

use baton_engine::ImageOutput;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::{ByLabel, Outcomes, Seconds, add};

/// Clones share their values.
#[derive(Clone)]
pub(crate) struct ImageMetrics {
    pub(crate) decodings: Outcomes,
    pub(crate) encoded_tiles: Counter,
    pub(crate) reused_tiles: Counter,
    encoder_busy: Seconds,
    cache_bytes: Gauge,
}

impl ImageMetrics {
    pub(super) fn new(registry: &mut Registry) -> Self {
        let tiles: ByLabel<Counter> = add(
            registry,
            "image_tiles",
            "Tiles that the encoder computed, or that came from the cache of features",
        );
        let from = |source| tiles.get_or_create(&[("source", source)]).clone();
        Self {
            decodings: Outcomes::new(registry, "image_decodings", "Image files that were decoded"),
            encoded_tiles: from("encoder"),
            reused_tiles: from("cache"),
            encoder_busy: add(registry, "image_encoder_seconds", "Time that the image encoder worked"),
            cache_bytes: add(registry, "image_cache_bytes", "The size of the cached features of images"),
        }
    }

    pub(super) fn record(&self, output: &ImageOutput) {
        self.encoded_tiles.inc_by(output.encoded_tiles);
        self.reused_tiles.inc_by(output.reused_tiles);
        self.encoder_busy.inc_by(output.busy.as_secs_f64());
        self.cache_bytes.set(output.feature_bytes as i64);
    }
}
