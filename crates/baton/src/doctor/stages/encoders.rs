//! The checks of whole encoders, of text and of images.

use baton_check::{Outcome, check_slices, require_close};
use baton_cpu::KernelSet;
use baton_model::{Checkpoint, ImageEncoder};

use crate::doctor::device::Device;
use crate::doctor::report::Log;

/// Does nothing for a model that has no encoder.
pub(super) fn check_bits(device: Device, layers: &Checkpoint, log: &mut Log<'_>) -> Option<()> {
    if layers.is_encoder() {
        log.check("packed inputs", || -> Outcome<String> {
            device.driver(layers, 1)?.check_packed_inputs()?;
            Ok("an input has the same bits alone and among others".into())
        });
    }
    let encoder = log.prepare("its image encoder", || layers.image_encoder())??;
    log.check("an image in slices", || -> Outcome<String> {
        let found = features(device, &encoder)?;
        let expected = features(Device::Cpu(KernelSet::Portable), &encoder)?;
        let error = require_close(&found, &expected, encoder.feature_width())?;
        Ok(format!(
            "the same bits whole and in slices, and within {:.2}% of the CPU's portable kernels",
            100.0 * error
        ))
    });
    Some(())
}

fn features(device: Device, encoder: &ImageEncoder) -> Outcome<Vec<f32>> {
    let checkpoint = encoder.checkpoint();
    check_slices(encoder, &mut device.load(checkpoint, 1, checkpoint.program().context)?.executor)
}
