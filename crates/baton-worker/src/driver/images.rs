//! The driver's part in images: it passes the engine's requests to the decoder, and the tiles back.

use std::sync::Arc;

use baton_engine::DecodeRequest;

use super::{Driver, Event};
use crate::images::Decoded;

impl Driver {
    pub(super) fn start_decoding(&self, decoding: DecodeRequest) {
        let events = self.events.clone();
        let model = Arc::clone(&self.served.preparer.model);
        self.image_decoder.decode(decoding, model, move |decoded| {
            events.send(Event::Decoded(decoded)).ok();
        });
    }

    pub(super) fn finish_decoding(&mut self, Decoded { decoding, tiles }: Decoded) {
        self.metrics.images.decodings.count(&tiles);
        self.engine.finish_decoding(&decoding, tiles);
    }
}
