//! How an engine's owner gives it an image encoder, and the pixels that it asks for.

use std::any::Any;

use baton_core::{Result, Tile};

use super::Engine;
use crate::images::TileQueue;
use crate::{DecodeRequest, DeviceError, Executor, ImageLimits, TileEncoder};

impl<E: Executor> Engine<E> {
    /// Adds an image encoder, so that jobs may have images. It runs a few short slices to warm the encoder up and
    /// measure it.
    pub fn with_image_encoder(
        mut self,
        encoder: impl TileEncoder,
        limits: ImageLimits,
    ) -> Result<Self, DeviceError> {
        self.scheduler.tile_queue = Some(TileQueue::new(Box::new(encoder), limits)?);
        Ok(self)
    }

    /// The image encoder, if it is of type `T`. Use this only to load weights, and never to run the encoder.
    pub fn image_encoder_mut<T: TileEncoder>(&mut self) -> Option<&mut T> {
        let encoder: &mut dyn Any = self.scheduler.tile_queue.as_mut()?.encoder.as_mut();
        encoder.downcast_mut()
    }

    /// Answers a [`DecodeRequest`] with a tile for each span. An error fails the jobs that wait for it.
    pub fn finish_decoding(&mut self, decoding: &DecodeRequest, tiles: Result<Vec<Tile>>) {
        let Some(queue) = self.scheduler.tile_queue.as_mut().filter(|_| decoding.is_wanted()) else { return };
        match tiles {
            Ok(tiles) => queue.take_pixels(decoding.image, tiles),
            Err(error) => self.scheduler.fail_image(decoding.image, &error),
        }
        self.scheduler.provide_tiles();
    }

    /// The seconds for which the image encoder should run before the next step, if it should run at all.
    pub(super) fn encoder_seconds_due(&self) -> Option<f64> {
        self.scheduler.tile_queue.as_ref()?;
        let cost = self.cost_model.cost();
        self.scheduler.encoder_seconds_due(&cost, self.step_seconds(&cost))
    }
}
