//! Models with random weights, for checks and benchmarks: a built-in one, and variants of an open checkpoint.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use baton_core::{ModelDefaults, TextFiles};
use baton_quant::{Encoding, KvEncoding};

use super::encodings::Encodings;
use super::{Checkpoint, Contents};
use crate::config::Config;
use crate::keys::ConfigKeys;
use crate::{AttentionShape, files, models};

impl Checkpoint {
    /// A tiny model with random weights that needs no file. It is the same in every release, so a device can
    /// compare its results with known ones.
    pub fn self_test() -> Self {
        let keys = ConfigKeys::parse(Path::new(files::CONFIG), models::SELF_TEST_CONFIG);
        let config = keys.and_then(|keys| Config::new(&keys)).expect("the built-in config is valid");
        Self(Arc::new(Contents {
            program: config.program().expect("the built-in config is valid"),
            config,
            weights: None,
            encodings: Encodings::default(),
            eos: Vec::new(),
            defaults: ModelDefaults::default(),
            text_files: TextFiles::default(),
            partial_digest: blake3::Hasher::new(),
            revision: OnceLock::new(),
        }))
    }

    /// The same model with at most `count` layers, and with random weights. A recurrent hybrid instead keeps one layer
    /// of each type, since its first layers may all be alike.
    pub fn first_layers(&self, count: usize) -> Self {
        let mut config = self.0.config.clone();
        config.keep_layers(count);
        self.with_random_weights(config, self.0.encodings.clone())
    }

    /// The same model with random weights, and with one layer for each of `shapes`.
    pub fn with_layers(&self, shapes: &[AttentionShape]) -> Self {
        let mut config = self.0.config.clone();
        config.set_layers(shapes);
        self.with_random_weights(config, self.0.encodings.clone())
    }

    /// The same model with random weights. Every matrix but those of routers and gates has the encoding `weights`, or
    /// is bf16 if that is `None`.
    pub fn with_encodings(&self, weights: Option<Encoding>, kv: KvEncoding) -> Self {
        self.with_random_weights(self.0.config.clone(), Encodings::uniform(weights, kv))
    }

    /// The same model with random weights, in the same encodings.
    pub fn with_other_weights(&self) -> Self {
        self.with_random_weights(self.0.config.clone(), self.0.encodings.clone())
    }

    fn with_random_weights(&self, config: Config, encodings: Encodings) -> Self {
        // No worker serves such a variant, so its revision need only differ from that of the original.
        let mut partial_digest = self.0.partial_digest.clone();
        partial_digest.update(&config.attention_layers.len().to_le_bytes());
        Self(Arc::new(Contents {
            program: encodings
                .program(&config)
                .expect("the keys that built the whole model build any layers of it"),
            config,
            weights: None,
            encodings,
            eos: self.0.eos.clone(),
            defaults: self.0.defaults,
            text_files: self.0.text_files.clone(),
            partial_digest,
            revision: OnceLock::new(),
        }))
    }
}
